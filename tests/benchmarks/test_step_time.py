import json

import pytest

from benchmarks.step_time import main


def test_both_sides_train_the_same_model_and_are_measured(capsys):
    pytest.importorskip("torch")
    shape = "--batch-size 2 --seq-len 8 --vocab-size 20 --d-model 8 --num-layers 1 --d-ff 8"
    main(f"{shape} --dropout 0 --rounds 2 --steps 1 --json".split())
    ours, theirs = json.loads(capsys.readouterr().out).values()
    assert ours["loss"] == pytest.approx(theirs["loss"], abs=1e-5)
    for side in (ours, theirs):
        assert 0 < side["ms_low"] <= side["ms"] <= side["ms_high"]
        assert side["peak_mb"] > 50
