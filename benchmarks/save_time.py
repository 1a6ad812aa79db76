"""How long a save blocks the loop, and how long it then takes to reach the disk.

    python benchmarks/save_time.py [--millions 100] [--saves 3] [--folder DIR]
    python benchmarks/save_time.py --against OTHER_CHECKOUT [--rounds 3]

The model is float32 matrices under AdamW, so a checkpoint holds 12 bytes a parameter.
With `--against`, the two checkouts take turns, each in a process of its own.
"""

import argparse
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import jax
import numpy as np

import jaxtrain

WIDTH = 1000


def start_save(trainer: jaxtrain.Trainer) -> None:
    """The call that the loop makes when a save is due, in this checkout or the first release."""
    if hasattr(trainer, "_run"):
        from jaxtrain.training.resume import save_run

        save_run(trainer._run, trainer.loader, trainer.saver)
    else:
        trainer.saver.save()


class TimeSave(jaxtrain.Callback):
    """Saves after each step."""

    def on_train_batch_end(self, trainer: jaxtrain.Trainer, metrics: dict) -> None:
        jax.block_until_ready(trainer.state)
        start = time.perf_counter()
        start_save(trainer)
        blocked = time.perf_counter() - start
        trainer.saver.wait()
        whole = time.perf_counter() - start
        print(f"save {trainer.step}: blocks for {blocked:.3f} s, on the disk after {whole:.2f} s")


def loss_fn(model: list[jax.Array], batch: dict, key: jax.Array) -> jax.Array:
    """Gives every matrix a dense gradient, so that the moments are not all zeros."""
    return sum((batch["x"] @ matrix) ** 2 for matrix in model).mean(-1)


def compare(options: argparse.Namespace) -> None:
    """Prints the times of both checkouts, without the first save of each process."""
    checkouts = {"this checkout": Path(__file__).resolve().parents[1], "the other": options.against}
    arguments = [f"--millions={options.millions}", f"--saves={options.saves}"]
    arguments += [f"--folder={options.folder}"] if options.folder else []
    times: dict[str, list[tuple[str, str]]] = {name: [] for name in checkouts}
    for number in range(options.rounds):
        for name in sorted(checkouts, reverse=number % 2 == 1):
            variables = {**os.environ, "PYTHONPATH": str(checkouts[name].resolve())}
            said = subprocess.check_output(
                [sys.executable, __file__, *arguments], env=variables, text=True
            )
            if f"from {checkouts[name].resolve() / 'jaxtrain'}\n" not in said:
                sys.exit(f"jaxtrain was not imported from {checkouts[name]}:\n{said}")
            print(f"round {number + 1}: {said}", flush=True)
            times[name] += re.findall(r"blocks for (\S+) s, on the disk after (\S+) s", said)[1:]
    for name, pairs in times.items():
        blocked, whole = ([float(x) for x in column] for column in zip(*pairs, strict=True))
        print(
            f"{name}: blocks for {statistics.median(blocked):.3f} s ({min(blocked):.3f} to "
            f"{max(blocked):.3f}), on the disk after {statistics.median(whole):.2f} s; "
            f"medians of {len(pairs)} saves"
        )


def main() -> None:
    """Prints one line for each save. The first includes compiling and Orbax's start."""
    parser = argparse.ArgumentParser(description="Time checkpoints of a large model.")
    parser.add_argument("--millions", type=int, default=100, help="of parameters")
    parser.add_argument("--saves", type=int, default=3)
    parser.add_argument("--folder", help="where to write; by default the temporary folder")
    parser.add_argument("--against", type=Path, help="another checkout, to compare with")
    parser.add_argument("--rounds", type=int, default=3, help="turns that each checkout gets")
    options = parser.parse_args()
    if options.against:
        if options.saves < 2 or options.rounds < 1:
            parser.error("--against needs two saves or more, and a round or more")
        return compare(options)
    chance = np.random.default_rng(0)
    model = [chance.random((WIDTH, WIDTH), np.float32) - 0.5 for _ in range(options.millions)]
    state = jaxtrain.TrainState.create(model, jaxtrain.optimizer("adamw"))
    rows = [{"x": chance.standard_normal(WIDTH, np.float32)} for _ in range(8)]
    device, code = jax.devices()[0].device_kind, Path(jaxtrain.__file__).parent
    print(f"{options.millions}M parameters on {device}, with jaxtrain from {code}")
    with tempfile.TemporaryDirectory(dir=options.folder) as run_dir:
        callbacks = [TimeSave(), jaxtrain.ModelCheckpoint(0, keep_last=1, keep_best=0)]
        loader = jaxtrain.TaskLoader(rows, 4)
        trainer = jaxtrain.Trainer(state, loss_fn, loader, None, callbacks, run_dir)
        del model, state
        trainer.fit(options.saves)


if __name__ == "__main__":
    main()
