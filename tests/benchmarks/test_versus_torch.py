import json
import shutil
from pathlib import Path

import pytest

import jaxtrain
from benchmarks.versus_torch.__main__ import main
from benchmarks.versus_torch.workloads import WORKLOADS


def test_a_tiny_run_measures_its_sides_and_writes_its_three_files(tmp_path):
    pytest.importorskip("torch")
    pytest.importorskip("matplotlib")
    other = shutil.copytree(Path(jaxtrain.__file__).parent, tmp_path / "other" / "jaxtrain")
    with (other / "main.py").open("a") as source:
        source.write(f"\nopen({str(tmp_path / 'ran')!r}, 'a').write('once')\n")
    options = ["--sides", "bare,eager", "--baseline", str(other.parent), "--start-once"]
    assert main(["tiny", "model.dropout=0", *options, "--out", str(tmp_path)]) == 0

    assert (tmp_path / "ran").read_text() == "once"
    result = json.loads((tmp_path / "results.json").read_text())["workloads"]["tiny"]
    assert len(result["loss_curves"]["eager"]) == 5
    assert result["loss_gap"] < 1e-5
    assert result["flops"] == 6 * 64 * (6 * 16 * 16 + 16 * 50 + 16 * 16)
    assert list(result["sides"]) == ["trainer", "bare", "baseline", "eager"]
    for side in result["sides"].values():
        assert side["tokens_per_second"] == pytest.approx(64_000 / side["step_ms"]["median"])
        assert side["peak_mb"] > 50
    assert "Other checkout" in (tmp_path / "results.md").read_text()
    assert (tmp_path / "speed.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("name", WORKLOADS)
def test_every_workload_is_a_valid_config_that_pytorch_can_follow(name):
    assert WORKLOADS[name].workload.read_config().optimizer.name == "adamw"


@pytest.mark.parametrize(
    ("words", "advice"),
    [
        ("lora", "give them with --data"),
        ("tiny --data x", "leave --data out"),
        ("tiny --sides bare", "one or more of eager"),
        ("tiny --baseline nowhere", "is no checkout"),
        ("tiny --check-steps 1", "must be 2 or more"),
    ],
)
def test_options_that_cannot_work_are_refused(words, advice, capsys):
    with pytest.raises(SystemExit):
        main(words.split())
    assert advice in capsys.readouterr().err
