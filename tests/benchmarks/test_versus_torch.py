import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxtrain
from benchmarks.versus_torch import job
from benchmarks.versus_torch.__main__ import main
from benchmarks.versus_torch.measure import Mismatch, require_close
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


def exporter(folder):
    class Exporter(jaxtrain.Callback):
        def on_train_begin(self, trainer):
            job.export(trainer, Path(folder))

    return Exporter()


def test_peft_follows_a_lora_run_on_packed_and_on_padded_rows(
    command, logged, tmp_path, quick_compilation
):
    pytest.importorskip("peft")
    from benchmarks.versus_torch import torch_pretrained, torch_side, torch_step

    sizes = np.random.default_rng(0).integers(1, 9, (60, 2))
    records = [json.dumps({"prompt": "ab" * a, "completion": "cde"[a % 3] * b}) for a, b in sizes]
    (data := tmp_path / "records.jsonl").write_text("\n".join(records))
    (tmp_path / "job.json").write_text("{}")
    command(
        *("--data", data, f"run_dir={tmp_path}/run", "tokenizer.kind=byte", "model.lora={rank: 2}"),
        *("model.d_model=16", "model.num_layers=1", "model.init_std=0.3", "data.seq_len=48"),
        *("data.batch_size=4", "data.val_fraction=0", "optimizer.schedule=constant"),
        *("optimizer.lr=0.02", "train.steps=4", "train.log_every=1", "samples.every=0"),
        f"callbacks=[{{target: '{__name__}:exporter', folder: '{tmp_path}'}}]",
    )
    ours = list(logged(tmp_path / "run", "train/loss").values())
    settings = json.loads((tmp_path / "job.json").read_text())
    columns = {path.stem: np.load(path) for path in (tmp_path / "batches").iterdir()}
    packed = [jax.tree.map(lambda rows, n=n: rows[n], columns) for n in range(4)]
    padded = [torch_pretrained.padded(batch) for batch in packed]
    assert len(padded[0]["inputs"]) == packed[0]["segment_ids"].max(1).sum() > 4
    assert [batch["mask"].sum() for batch in padded] == settings["targets"]
    for batches in (packed, padded):
        step = torch_step.make_torch_step(*torch_side.build(settings, tmp_path), **settings["step"])
        np.testing.assert_allclose([float(step(batch)) for batch in batches], ours, rtol=1e-4)


@pytest.mark.parametrize("name", WORKLOADS)
def test_every_workload_is_a_valid_config_that_pytorch_can_follow(name):
    assert WORKLOADS[name].read_config().optimizer.name == "adamw"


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


@pytest.mark.parametrize("theirs", [[4.0, 2.1], [4.0, float("nan")]])
def test_curves_that_part_are_refused(theirs):
    with pytest.raises(Mismatch, match="curves differ"):
        require_close("The curves", [4.0, 2.0], theirs, 1e-3)
