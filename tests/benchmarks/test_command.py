import json
import os
from pathlib import Path

import pytest

from jaxtrain.errors import ConfigError
from jaxtrain.tools.benchmark.measure import Mismatch, require_close
from jaxtrain.tools.benchmark.turns import Side, SideFailed

ROOT = Path(__file__).parents[2]


def test_the_example_of_a_users_own_model_is_checked_and_timed(command, tmp_path, monkeypatch):
    pytest.importorskip("torch")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(ROOT)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    result = command(
        *("benchmark", "--config", ROOT / "examples/own_torch_model.yaml", "--json"),
        *("--torch", "examples.own_torch_model:make", "--no-compile", "--start-once"),
        *("--rounds=2", "--turn=1", "model={d_model: 16, num_layers: 1}"),
        *("data={batch_size: 4, seq_len: 16}", "run_dir=mine"),
    )
    found = json.loads(result.out)
    assert found["library"] == "examples.own_torch_model:make"
    assert len(found["loss_curves"]["eager"]) == 5
    assert found["loss_gap"] < 1e-5
    ours, theirs = found["sides"]["trainer"], found["sides"]["eager"]
    assert found["speed_over_pytorch"] == theirs["time_over_trainer"]["median"]
    assert 0 < ours["step_ms"]["low"] < 1000 * ours["cold_start_s"]

    out = tmp_path / "runs/benchmarks/mine"
    assert json.loads((out / "results.json").read_text()) == found
    assert (out / "speed.png").read_bytes().startswith(b"\x89PNG")
    assert not (tmp_path / "mine").exists()


@pytest.mark.parametrize(
    ("words", "advice"),
    [
        ("--sides bare", "one or more of eager"),
        ("--rounds 0", "must be 1 or more"),
        ("--torch nowhere:make", "there is no module nowhere"),
        ("model.d_modle=8", "Did you mean"),
        ("--config missing.yaml", "missing.yaml"),
    ],
)
def test_mistakes_are_reported_before_anything_starts(words, advice, command):
    result = command("benchmark", *words.split(), status=2)
    assert advice in result.err
    assert "starting" not in result.err


@pytest.mark.parametrize(
    ("program", "kind", "message"),
    [
        ("print('a notice\\nerror: no such file'); exit(2)", ConfigError, "^no such file$"),
        ("1 / 0", SideFailed, "ZeroDivisionError"),
        ("import os; os.kill(os.getpid(), 9)", SideFailed, "lack of memory"),
    ],
)
def test_a_side_that_ends_is_explained(program, kind, message, tmp_path):
    with pytest.raises(kind, match=message):
        Side(["-c", program], os.environ, tmp_path / "side.log")


@pytest.mark.parametrize("theirs", [[4.0, 2.1], [4.0, float("nan")]])
def test_curves_that_part_are_refused(theirs):
    with pytest.raises(Mismatch, match="curves differ"):
        require_close("The curves", [4.0, 2.0], theirs, 1e-3)
