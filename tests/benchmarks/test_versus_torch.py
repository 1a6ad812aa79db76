import json

import pytest

from benchmarks.versus_torch.__main__ import main
from benchmarks.versus_torch.measure import Mismatch, require_close


def test_a_tiny_run_measures_every_side_and_writes_its_three_files(tmp_path):
    pytest.importorskip("torch")
    pytest.importorskip("matplotlib")
    assert main(["tiny", "--no-compile", "--out", str(tmp_path)]) == 0
    result = json.loads((tmp_path / "results.json").read_text())["workloads"]["tiny"]
    assert len(result["loss_curves"]["pytorch"]) == 5
    assert result["loss_gap"] < 1e-5
    assert result["flops"] == 6 * 64 * (6 * 16 * 16 + 16 * 50 + 16 * 16)
    assert list(result["sides"]) == ["trainer", "bare", "eager", "default"]
    for side in result["sides"].values():
        assert side["tokens_per_second"] == pytest.approx(64_000 / side["step_ms"]["median"])
        assert side["peak_mb"] > 50
    assert "PyTorch default" in (tmp_path / "results.md").read_text()
    assert (tmp_path / "speed.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("theirs", [[4.0, 2.1], [4.0, float("nan")]])
def test_curves_that_part_are_refused(theirs):
    with pytest.raises(Mismatch, match="curves differ"):
        require_close("The curves", [4.0, 2.0], theirs, 1e-3)
