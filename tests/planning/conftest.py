import json

import numpy as np
import pytest

from jaxtrain.tools.planning.program import Program


@pytest.fixture(scope="session")
def inputs(tmp_path_factory):
    """A folder with `tokens.bin`, `records.jsonl` and `pairs.jsonl`."""
    folder = tmp_path_factory.mktemp("inputs")
    np.random.default_rng(0).integers(0, 250, 2**20).astype(np.uint16).tofile(folder / "tokens.bin")
    for name, answers in (
        ("records", {"completion": "Yes."}),
        ("pairs", {"chosen": "Yes, it is.", "rejected": "No."}),
    ):
        rows = (json.dumps({"prompt": f"Is {n} a number?", **answers}) for n in range(2000))
        (folder / f"{name}.jsonl").write_text("\n".join(rows))
    return folder


@pytest.fixture
def plan(command, tmp_path):
    """`plan(*arguments)` runs `inspect --card`, and gives its `card` and the training step."""

    def run(*arguments, card="h100", devices=1):
        flags = ["--card", card, "--devices", devices, "--json", "--out", tmp_path / "plan"]
        out = command("inspect", *arguments, f"run_dir={tmp_path / 'run'}", *flags).out
        return json.loads(out)["card"], Program((tmp_path / "plan/train_step.hlo").read_text())

    return run
