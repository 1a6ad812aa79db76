"""How long a save blocks the loop, and how long it then takes to reach the disk.

    python benchmarks/save_time.py [--millions 100] [--saves 3] [--folder DIR]

The model is float32 matrices under AdamW, so a checkpoint holds 12 bytes a parameter.
"""

import argparse
import tempfile
import time

import jax
import numpy as np

import jaxtrain
from jaxtrain.training.resume import save_run

WIDTH = 1000


class TimeSave(jaxtrain.Callback):
    """Makes after each step the call that the loop makes when a save is due."""

    def on_train_batch_end(self, trainer: jaxtrain.Trainer, metrics: dict) -> None:
        jax.block_until_ready(trainer.state)
        start = time.perf_counter()
        save_run(trainer._run, trainer.loader, trainer.saver)
        blocked = time.perf_counter() - start
        trainer.saver.wait()
        whole = time.perf_counter() - start
        print(f"save {trainer.step}: blocks for {blocked:.2f} s, on the disk after {whole:.2f} s")


def loss_fn(model: list[jax.Array], batch: dict, key: jax.Array) -> jax.Array:
    """Gives every matrix a dense gradient, so that the moments are not all zeros."""
    return sum((batch["x"] @ matrix) ** 2 for matrix in model).mean(-1)


def main() -> None:
    """Prints one line for each save. The first includes compiling and Orbax's start."""
    parser = argparse.ArgumentParser(description="Time checkpoints of a large model.")
    parser.add_argument("--millions", type=int, default=100, help="of parameters")
    parser.add_argument("--saves", type=int, default=3)
    parser.add_argument("--folder", help="where to write; by default the temporary folder")
    options = parser.parse_args()
    chance = np.random.default_rng(0)
    model = [chance.random((WIDTH, WIDTH), np.float32) - 0.5 for _ in range(options.millions)]
    state = jaxtrain.TrainState.create(model, jaxtrain.optimizer("adamw"))
    rows = [{"x": chance.standard_normal(WIDTH, np.float32)} for _ in range(8)]
    print(f"{options.millions}M parameters on {jax.devices()[0].device_kind}")
    with tempfile.TemporaryDirectory(dir=options.folder) as run_dir:
        callbacks = [TimeSave(), jaxtrain.ModelCheckpoint(0, keep_last=1, keep_best=0)]
        loader = jaxtrain.TaskLoader(rows, 4)
        trainer = jaxtrain.Trainer(state, loss_fn, loader, None, callbacks, run_dir)
        del model, state
        trainer.fit(options.saves)


if __name__ == "__main__":
    main()
