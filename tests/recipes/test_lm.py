import json
from pathlib import Path

import numpy as np
import pytest

from jaxtrain.data.tokenizer.vocabulary import byte_tokenizer

NOVEL = Path(__file__).parents[2] / "configs/novel.yaml"
SMALL = ["model={d_model: 8, num_heads: 1, num_layers: 1, d_ff: 8}", "train.tensorboard=false"]


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_the_novel_config_runs_from_a_padded_matrix_and_a_tokenizer(command, tmp_path):
    torch = pytest.importorskip("torch")
    rows = np.random.default_rng(0).integers(1, 200, (10, 9))
    rows[:, 6:] = 0
    torch.save(torch.tensor(rows), "rows.pt")
    Path("given.json").write_text(byte_tokenizer().to_json(), encoding="utf-8")
    keys = ["tokenizer.path=given.json", "train.epochs=2", "samples.max_new_tokens=2"]
    command("--config", NOVEL, "--data", "rows.pt", *SMALL, *keys, "model.max_len=16")
    run = tmp_path / "runs/novel"
    assert {"2", "4"} <= {path.name for path in (run / "checkpoints").iterdir()}
    assert (run / "samples/step_00000004.txt").exists()
    Path("given.json").unlink()
    assert json.loads(command("eval", run, "--data", "rows.pt", "--json").out)["val/tokens"] == 50


def test_bare_tokens_train_without_validation_and_never_get_a_made_up_tokenizer(
    command, logged, tmp_path
):
    np.save("ids.npy", np.arange(65) % 50)
    Path("text.txt").write_text("some text " * 20)
    command("--data", "ids.npy", *SMALL, "data={seq_len: 8, val_fraction: 0}", "train.steps=2")
    run = tmp_path / "runs/ids"
    assert len(logged(run, "train/epoch_loss")) == 2 and not logged(run, "val/loss")
    assert "no validation data" in command("eval", run, "--checkpoint", "best", status=2).err
    assert "needs a tokenizer" in command("eval", run, "--data", "text.txt", status=2).err
    assert "no tokenizer" in command("generate", run, status=2).err
