"""What the command costs the host: its time a step over a bare loop's, on a tiny model.

    python -m benchmarks.host_overhead [--checkout DIR] [--rounds N] [key=value ...]

The real `jaxtrain train` runs with its default callbacks and one more, which holds it up every
`TURN` steps. A bare loop then takes the same steps from a copy of the state: it calls the same
compiled step on batches that are on the devices already, and reads nothing until its turn ends.
"""

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

TURN = 100
WARM_UP_TURNS = 3
QUEUED = 4  # Steps that the bare loop may run ahead. With no bound, XLA's CPU devices deadlock.
CONFIG = {
    "data": {"batch_size": 8, "seq_len": 16, "stride": 1, "val_fraction": 0.001},
    "tokenizer": {"kind": "char"},
    "model": {"d_model": 16, "num_heads": 2, "num_layers": 1, "d_ff": 32},
    "cpu": {"devices": 1},  # As with one accelerator. Several make the bare step far slower.
    "samples": {"every": 0},
}


def take_turns(results: str) -> Any:
    """The callback. It writes each side's seconds, turn by turn, to the file `results`."""
    import jax
    import numpy as np

    import jaxtrain
    from jaxtrain.core.placement import place_batch

    class Turns(jaxtrain.Callback):
        def on_train_begin(self, trainer: Any) -> None:
            self.state = jax.tree.map(jax.numpy.copy, trainer.state)
            self.step = trainer.train_step.trace(self.state, self.batch(trainer, 0)).lower()
            self.step = self.step.compile()
            self.seconds: dict[str, list[float]] = {"command": [], "bare": []}
            self.losses: list[jax.Array] = []
            self.began = time.perf_counter()

        def on_train_batch_end(self, trainer: Any, metrics: dict[str, Any]) -> None:
            self.losses.append(metrics["loss"])
            if len(self.losses) < TURN:
                return
            jax.block_until_ready(trainer.state)
            self.seconds["command"].append(time.perf_counter() - self.began)
            bare_losses = self.run_bare(trainer)
            np.testing.assert_array_equal(self.losses, bare_losses, "The loss curves differ.")
            Path(results).write_text(json.dumps(self.seconds))
            self.losses = []
            self.began = time.perf_counter()

        def run_bare(self, trainer: Any) -> list[jax.Array]:
            steps = range(trainer.step - TURN, trainer.step)
            batches = jax.block_until_ready([self.batch(trainer, step) for step in steps])
            losses, began = [], time.perf_counter()
            for batch in batches:
                self.state, metrics = self.step(self.state, batch)
                losses.append(metrics["loss"])
                if len(losses) > QUEUED:
                    losses[-1 - QUEUED].block_until_ready()
            jax.block_until_ready(self.state)
            self.seconds["bare"].append(time.perf_counter() - began)
            return losses

        def batch(self, trainer: Any, step: int) -> Any:
            return place_batch(trainer.loader.batch(step), trainer.mesh, maskable=True)

    return Turns()


def measure(checkout: Path, rounds: int, overrides: list[str]) -> dict[str, list[float]]:
    """Each side's milliseconds a step, round by round, with the jaxtrain of `checkout`."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        letters = random.Random(0).choices("abcdefghijklmnopqrstuvwxyz \n", k=500_000)
        (folder / "text.txt").write_text("".join(letters))
        config = CONFIG | {
            "run_dir": "run",
            "train": {"steps": TURN * (WARM_UP_TURNS + rounds)},
            "callbacks": [{"target": "host_overhead:take_turns", "results": "seconds.json"}],
        }
        (folder / "config.yaml").write_text(json.dumps(config))
        command = [sys.executable, "-m", "jaxtrain.main", "--config", "config.yaml"]
        path = os.pathsep.join([str(checkout.resolve()), str(Path(__file__).resolve().parent)])
        done = subprocess.run(
            [*command, "--data", "text.txt", *overrides],
            cwd=folder,
            env=os.environ | {"PYTHONPATH": path},
            capture_output=True,
            text=True,
        )
        if done.returncode:
            sys.exit(done.stderr)
        seconds = json.loads((folder / "seconds.json").read_text())
    return {
        side: [1000 * turn / TURN for turn in turns[WARM_UP_TURNS:]]
        for side, turns in seconds.items()
    }


def main() -> None:
    """Prints medians, with quartiles in brackets."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--checkout", type=Path, default=Path(__file__).parents[1])
    parser.add_argument("--rounds", type=int, default=50)
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    arguments = parser.parse_args()
    if not (arguments.checkout / "jaxtrain").is_dir():
        parser.error(f"{arguments.checkout} has no jaxtrain folder. Give the root of a checkout.")
    if arguments.rounds < 2:
        parser.error("Quartiles need --rounds of 2 or more.")
    ms = measure(arguments.checkout, arguments.rounds, arguments.overrides)
    ratios = [ours / bare for ours, bare in zip(ms["command"], ms["bare"], strict=True)]
    print("The loss curves are equal.")
    rows = {"Command, ms a step": ms["command"], "Bare loop": ms["bare"], "Ratio": ratios}
    for label, values in rows.items():
        low, median, high = statistics.quantiles(values, method="inclusive")
        print(f"{label:<20}{median:.2f} ({low:.2f} to {high:.2f})")


if __name__ == "__main__":
    main()
