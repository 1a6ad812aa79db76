"""The runs that are broken, and what each must come to."""

import hashlib
import random
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.faults import judge, process
from benchmarks.faults.places import Place

FIXTURES = Path(__file__).resolve().parents[2] / "tests/fixtures"
SAVE_EVERY = 4

_ALWAYS = (
    "callbacks=[{target: 'benchmarks.faults.probe:callback'}]",
    # Saves fall inside logging windows, whose sums must then survive.
    f"train={{log_every: 3, eval_every: {SAVE_EVERY}, progress_bar: true}}",
    f"checkpoint.every={SAVE_EVERY}",
    "samples.every=0",
)
_TEXT = (
    *("data.tasks.story.path=story.txt", "tokenizer.kind=char", "optimizer.lr=5e-2"),
    "data={batch_size: 4, seq_len: 16}",
    "model={d_model: 8, num_heads: 2, num_layers: 1, d_ff: 8, dropout: 0.1}",
    *("train.ema_decay=0.9", "early_stopping={patience: 1000, min_delta: 0.05}", "cpu.devices=1"),
)
_LORA = (
    "data.tasks={chats: {path: chats.jsonl}, sums: {path: sums.jsonl, weight: 2}}",
    "data={batch_size: 4, seq_len: 64, val_fraction: 0.2}",
    *("model={pretrained: base, lora: {rank: 2}}", "optimizer.lr=5e-2", "cpu.devices=1"),
)

_ADAPTED = (
    *("data.tasks.records.path=data.jsonl", "data={batch_size: 4, val_fraction: 0.4}"),
    *("model={pretrained: base, lora: {rank: 2}}", "optimizer.lr=5e-2", "cpu.devices=1"),
)
_GRPO = (
    *("recipe=grpo", "data.tasks.sums.path=sums.jsonl", *_ADAPTED[1:]),
    "grpo={rewards: ['benchmarks.faults.probe:reward'], group_size: 4, max_new_tokens: 4}",
    "grpo.beta=0.1",
)


@dataclass(frozen=True)
class Scenario:
    """A run that starts from a copy of `fixture`, which holds its data, or an old run too."""

    name: str
    fixture: str
    settings: tuple[str, ...] = ()
    steps: int = 64
    faults: int = 12
    old_step: int = 0
    in_bucket: bool = False
    processes: int = 1
    figure: str = "val/loss"

    def arguments(self, run_dir: str, *, from_stored: bool = False) -> list[str]:
        """The whole command; or one that leaves the model and data to the stored config."""
        own = () if from_stored else self.settings
        return [f"run_dir={run_dir}", *own, *_ALWAYS, f"train.steps={self.steps}"]

    def set_up(self, work: Path) -> None:
        for path in work.iterdir():
            shutil.rmtree(path) if path.is_dir() else path.unlink()
        shutil.copytree(FIXTURES / self.fixture, work, dirs_exist_ok=True)
        if not self.old_step:
            shutil.rmtree(work / "run", ignore_errors=True)
        # The unbroken run takes the stored steps as they are. Taken again from an earlier
        # checkpoint, they would be logged at other intervals and round differently.
        for step in range(self.old_step):
            shutil.rmtree(work / f"run/checkpoints/{step}", ignore_errors=True)


SCENARIOS = {
    scenario.name: scenario
    for scenario in (
        Scenario("text", "curves", _TEXT),
        Scenario("lora", "curves", _LORA),
        Scenario("dpo", "format_2/dpo", ("recipe=dpo", *_ADAPTED)),
        Scenario("grpo", "curves", _GRPO, figure="val/reward"),
        Scenario("vlm", "format_2/vlm", ("recipe=vlm", "train.exact_match=1", *_ADAPTED)),
        Scenario("format_1", "format_1", steps=32, faults=6, old_step=4),
        Scenario("format_1_lora", "format_1_lora", steps=32, faults=6, old_step=4),
        Scenario("bucket", "curves", _TEXT, steps=48, faults=6, in_bucket=True),
        Scenario("two_processes", "curves", _TEXT, steps=28, faults=3, processes=2),
    )
}
_MIX = {"text": 15, "lora": 9, "dpo": 4, "grpo": 4, "vlm": 4, "bucket": 5, "two_processes": 2}
_MIX |= {"format_1": 5, "format_1_lora": 2}


def scenario_of(seed: int) -> Scenario:
    """Any 50 seeds in a row have the same mix."""
    names = [name for name, count in _MIX.items() for _ in range(count)]
    random.Random(0).shuffle(names)
    return SCENARIOS[names[seed % len(names)]]


def read_outcome(run: Place, log: Path) -> judge.Outcome:
    files = read_files(run)
    # Not NAME.damaged, which keeps what a restored file had held.
    kept = {
        n: data for n, data in files.items() if n.startswith("tokenizer") and ".damaged" not in n
    }
    weights = process.compute(lambda: {w: _hashes(run.address, w) for w in ("latest", "best")}, log)
    return judge.Outcome(weights, judge.read_logs(files), kept)


def read_files(run: Place) -> dict[str, bytes]:
    """All but the checkpoints."""
    return {name: run.read(name) for name in run.names() if not name.startswith("checkpoints/")}


def _hashes(run_dir: str, which: str) -> Any:
    import jax
    import numpy as np
    from flax import nnx

    import jaxtrain
    from jaxtrain.errors import JaxtrainError

    try:
        # The last step's average is compared too, through its validation loss.
        model = jaxtrain.load(run_dir, which, ema=which == "best")
    except JaxtrainError as error:
        return f"error: {error}"
    return {
        jax.tree_util.keystr(path): hashlib.sha256(np.asarray(array).tobytes()).hexdigest()
        for path, array in jax.tree.leaves_with_path(nnx.state(model, nnx.Param))
    }
