"""Kills a real run with SIGKILL at random moments, then compares it with the unbroken run.

    python benchmarks/kill_resume.py [--kills 50] [--seed 0]

Each attempt runs `jaxtrain.main` in a process forked from this one, which has imported the
libraries but never starts JAX. That spares the imports; everything else is the real command.
Exits with 1 if anything differs.
"""

import argparse
import contextlib
import importlib
import json
import multiprocessing
import os
import random
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
from tensorboard.compat.proto.event_pb2 import Event

from jaxtrain.main import main as jaxtrain_main
from jaxtrain.training.checkpoints.layout import saved_steps

SETTINGS = [
    "tokenizer.kind=char",
    "data={batch_size: 4, seq_len: 16}",
    "model={d_model: 16, num_heads: 2, num_layers: 1, dropout: 0.1}",
    "train={ema_decay: 0.9, log_every: 3, eval_every: 8, progress_bar: false}",
    "checkpoint.every=5",
    "early_stopping={patience: 1000, min_delta: 0.05}",
    "samples.every=0",
    "cpu.devices=1",
]
SAVE_EVERY = 5
MEASURED = ("perf/", "memory/")


def start(run: Path, steps: int) -> Any:
    """Starts the training command in a process of its own."""

    def train() -> None:
        with open(run.with_suffix(".log"), "a") as log:
            os.dup2(log.fileno(), 1)
            os.dup2(log.fileno(), 2)
        data = ["--data", str(run.parent / "text.txt")]
        status = jaxtrain_main([*data, *SETTINGS, f"train.steps={steps}", f"run_dir={run}"])
        sys.stdout.flush()
        os._exit(status)

    process = multiprocessing.get_context("fork").Process(target=train)
    process.start()
    return process


def finish(run: Path, steps: int) -> None:
    """Runs the command to its end."""
    process = start(run, steps)
    process.join()
    if process.exitcode:
        sys.exit(run.with_suffix(".log").read_text())


def unfinished_saves(run: Path) -> set[tuple[str, int]]:
    """The folders that exist only while a checkpoint is written or deleted, with their times."""
    found = set()
    for path in run.glob("checkpoints/*.*"):
        with contextlib.suppress(FileNotFoundError):
            found.add((path.name, path.stat().st_mtime_ns))
    return found


def kill_once(run: Path, steps: int, target: int, delay: float) -> str:
    """Starts the run, and kills it `delay` seconds after it logs step `target` or a later one.

    A `target` of 0 counts from the start of the process. Gives what the run was doing.
    """
    leftovers, config, metrics = unfinished_saves(run), run / "config.yaml", run / "metrics.jsonl"
    written = config.exists() and config.stat().st_mtime_ns
    process = start(run, steps)

    def has_begun() -> bool:  # The config is written anew once the resume is accepted.
        return config.exists() and config.stat().st_mtime_ns != written

    def logged_step() -> int:
        with contextlib.suppress(OSError, ValueError, IndexError):
            if has_begun() and metrics.stat().st_mtime_ns > config.stat().st_mtime_ns:
                return json.loads(metrics.read_bytes()[-2000:].splitlines()[-1])["step"]
        return 0

    while process.is_alive() and logged_step() < target:
        time.sleep(0.005)
    time.sleep(delay)
    process.kill()
    process.join()
    if process.exitcode != -9:
        sys.exit(f"The run ended before its kill:\n{run.with_suffix('.log').read_text()[-2000:]}")
    if unfinished_saves(run) - leftovers:
        return "inside a save"
    return "between saves" if has_begun() else "during start-up"


def outcome(run: Path) -> dict[str, list[Any]]:
    """All that two runs of one config must have in common."""
    steps = saved_steps(run)
    last = run / "checkpoints" / str(steps[-1])
    info = json.loads((last / "checkpoint.json").read_text())
    del info["callbacks"]["TensorBoardLogger"]  # The names and sizes of its files.
    numpy = {name: ocp.RestoreArgs(np.ndarray) for name in info["arrays"]}
    arrays = ocp.PyTreeCheckpointer().restore(last / "arrays", restore_args=numpy)
    lines = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return {
        "kept checkpoints": steps,
        "arrays": [(key, np.asarray(arrays[key]).tobytes()) for key in sorted(arrays)],
        "callback states": list(info["callbacks"].items()),
        "unlogged sums": [info["progress"][name] for name in ("window", "epoch", "counts")],
        "values in metrics.jsonl": [
            (line["step"], key, value)
            for line in lines
            for key, value in line.items()
            if key != "step" and not key.startswith(MEASURED)
        ],
        "values in TensorBoard": tensorboard_values(run),
    }


def tensorboard_values(run: Path) -> list[tuple[int, str, float]]:
    """Every record of the raw files, of which a viewer would hide the repeated ones."""
    values = []
    for path in sorted((run / "tensorboard").iterdir()):
        data, place = path.read_bytes(), 0
        while place < len(data):
            size = int.from_bytes(data[place : place + 8], "little")
            event = Event.FromString(data[place + 12 : place + 12 + size])
            values += [(event.step, v.tag, v.simple_value) for v in event.summary.value]
            place += size + 16
    return [value for value in values if not value[1].startswith(MEASURED)]


def main() -> int:
    """Prints where the kills landed, and what is identical."""
    parser = argparse.ArgumentParser(description="Kill a run again and again, and compare it.")
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    chance, steps = random.Random(options.seed), 50 + 5 * options.kills
    for module in ("jaxtrain.cli.train", "jaxtrain.recipes.assembly", "jaxtrain.recipes.lm.recipe"):
        importlib.import_module(module)

    with tempfile.TemporaryDirectory() as scratch:
        os.environ["JAXTRAIN_CACHE"] = f"{scratch}/cache"
        jax.config.update("jax_compilation_cache_dir", f"{scratch}/compiled")
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        words = chance.choices(["the", "cat", "sat", "on", "a", "mat", "and", "slept."], k=700)
        Path(scratch, "text.txt").write_text(" ".join(words))
        unbroken, killed = Path(scratch, "unbroken"), Path(scratch, "killed")

        finish(unbroken, steps)
        lines = map(json.loads, (unbroken / "metrics.jsonl").read_text().splitlines())
        step_ms = [line["perf/step_ms"] for line in lines if "perf/step_ms" in line]
        seconds_between_saves = float(np.mean(step_ms[4:])) / 1000 * SAVE_EVERY
        # Start-up takes far longer than the steps do, so moments are drawn by step, not by clock.
        targets = sorted(chance.sample(range(1, steps - 40), options.kills))
        landed = []
        for number, target in enumerate(targets, 1):
            delay = chance.random() * seconds_between_saves
            if chance.random() < 0.1:
                target, delay = 0, 5 * delay
            landed.append(kill_once(killed, steps, target, delay))
            print(f"kill {number}: {landed[-1]}, saved {saved_steps(killed)}", file=sys.stderr)
        finish(killed, steps)
        expected, found = outcome(unbroken), outcome(killed)

    places = ", ".join(f"{landed.count(place)} {place}" for place in sorted(set(landed)))
    print(f"{options.kills} kills in a run of {steps} steps: {places}")
    for name, values in expected.items():
        print(f"{len(values):6} {name}: {'identical' if found[name] == values else 'DIFFERENT'}")
    return int(found != expected)


if __name__ == "__main__":
    sys.exit(main())
