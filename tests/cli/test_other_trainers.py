"""`compare` reads the logs of `transformers`, Lightning and LlamaFactory, and misleads no one."""

import csv
import json

import pytest

HISTORY = [
    {"epoch": 0.0, "loss": 3.0, "step": 5, "learning_rate": 1e-4, "num_tokens": 90},
    {"epoch": 0.01, "loss": 1.25, "step": 10},
    {"epoch": 0.01, "eval_loss": 1.5, "eval_runtime": 2, "eval_steps_per_second": 4, "step": 10},
    {"epoch": 0.01, "loss": 2.0, "step": 15},
    {"epoch": 0.01, "train_loss": 0.5, "train_runtime": 9, "total_flos": 1e9, "step": 15},
]
LIGHTNING = [
    {"epoch": 0, "step": 5, "train_loss_step": 3.0},
    {"epoch": 0, "step": 10, "train_loss_step": 1.25},
    {"epoch": 0, "step": 0, "val_loss_step": 0.1},
    {"epoch": 0, "step": 10, "val_loss_epoch": 1.5},
    {"epoch": 0, "step": 10, "train_loss_epoch": 0.5},
    {"epoch": 1, "step": 15, "train_loss_step": 2.0},
]
FACTORY = [
    {"current_steps": row["step"], "total_steps": 15, "elapsed_time": "0:00:05", "percentage": 9}
    | {key: row[key] for key in ("epoch", "loss", "eval_loss") if key in row}
    for row in HISTORY
]


def as_table(file, rows):
    with file.open("w", newline="") as out:
        writer = csv.DictWriter(out, sorted({key for row in rows for key in row}))
        writer.writeheader()
        writer.writerows(rows)


WRITERS = {
    "trainer_state.json": lambda file: file.write_text(
        json.dumps({"global_step": 15, "log_history": HISTORY, "max_steps": 15}, indent=2)
    ),
    "history.csv": lambda file: as_table(file, HISTORY),
    "metrics.csv": lambda file: as_table(file, LIGHTNING),
    "trainer_log.jsonl": lambda file: file.write_text("\n".join(map(json.dumps, FACTORY))),
}


@pytest.mark.parametrize("name", WRITERS)
def test_each_log_gives_its_losses_by_step_and_none_of_its_bookkeeping(command, tmp_path, name):
    WRITERS[name](tmp_path / name)
    result = command("compare", tmp_path / name if name == "history.csv" else tmp_path, "--json")
    figures = json.loads(result.out)["runs"][0]["figures"]
    assert figures["train/loss"] == {
        "best": {"step": 10, "value": 1.25},
        "last": {"step": 15, "value": 2.0},
    }
    assert figures["val/loss"]["best"] == {"step": 10, "value": 1.5}
    assert figures.keys() <= {"train/loss", "val/loss", "train/lr", "train/epoch_loss"}
    assert result.err == ""


def test_a_plot_replaces_only_an_earlier_plot(command, tmp_path):
    pytest.importorskip("matplotlib")
    as_table(log := tmp_path / "a.csv", HISTORY)
    for suffix in ("png", "svg", "pdf"):
        command("compare", log, "--plot", tmp_path / f"own.{suffix}")
        command("compare", log, "--plot", tmp_path / f"own.{suffix}")
    (photo := tmp_path / "photo.png").write_bytes(b"mine")
    command("compare", log, "--plot", photo, status=2)
    assert photo.read_bytes() == b"mine"


def test_compare_says_when_validation_data_differ(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    lines = [json.dumps({"prompt": f"{n}", "completion": "a"}) for n in range(60)]
    keys = ["model={d_model: 16, num_heads: 2, num_layers: 1}", "tokenizer.kind=byte"]
    for seed, rows in enumerate([lines, lines[::-1], lines[:30]]):
        (tmp_path / f"r{seed}.jsonl").write_text("\n".join(rows))
        command(
            "--data", f"r{seed}.jsonl", f"seed={seed}", "train.steps=1", "samples.every=0", *keys
        )
    assert "validation data differ" not in command("compare", "runs/r0", "runs/r1").out
    assert "validation data differ" in command("compare", "runs/r0", "runs/r2").out
