"""What is timed: a config with its overrides, and how long each side runs."""

import dataclasses
from pathlib import Path

from jaxtrain.config.schema import Config
from jaxtrain.config.sources import read_settings, resolve

OWN_WEIGHTS = "own_weights"
"""The saved model, in the job's folder, that holds the weights of the user's PyTorch model."""

LONGEST_TURN = 50


def steps_needed(check_steps: int, turn: int, rounds: int) -> int:
    """Enough for the check, a turn of warm-up and the rounds."""
    return check_steps + turn * (1 + rounds)


@dataclasses.dataclass(frozen=True)
class Workload:
    """A config to train on every side.

    Attributes:
        config, data, overrides: as for `jaxtrain train`.
        turn: the steps that a side takes each time that it is timed. By default, about a second's.
        check_steps: the length of the loss curves that are compared.
        padded: PyTorch gets each record of a batch as a row, padded to the longest.
        torch: `module:function`, which gives the user's own model for PyTorch's side.
        hand_written: PyTorch runs the model written here, even if `transformers` has one that fits.
    """

    title: str
    config: str | None = None
    data: str | None = None
    overrides: tuple[str, ...] = ()
    turn: int | None = None
    rounds: int = 7
    check_steps: int = 5
    padded: bool = False
    torch: str | None = None
    hand_written: bool = False

    @property
    def steps(self) -> int:
        """The most steps that a side may be asked for."""
        return steps_needed(self.check_steps, self.turn or LONGEST_TURN, self.rounds)

    def read_config(self) -> Config:
        """The config as it is written, before a recipe works anything out."""
        return resolve(read_settings(self.config, self.data, self.overrides))

    def arguments(self, run_dir: Path) -> list[str]:
        """The command line of `jaxtrain train`."""
        log_every = min(self.turn or LONGEST_TURN, LONGEST_TURN)
        return [
            *(("--config", self.config) if self.config else ()),
            *(("--data", self.data) if self.data else ()),
            *self.overrides,
            f"run_dir={run_dir}",
            *("optimizer.schedule=constant", "optimizer.warmup_steps=0", "train.epochs=null"),
            *(f"train.steps={self.steps + 1}", f"train.log_every={log_every}"),
            # What comes every few hundred steps is left out on all sides.
            *("train.eval_every=0", "samples.every=0", "early_stopping=null"),
            *("checkpoint.every=0", "checkpoint.every_minutes=0", "checkpoint.keep_every=0"),
            *(("train.trackers=[]",) if self.read_config().train.trackers else ()),
        ]
