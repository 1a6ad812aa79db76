"""`recipe: dpo` against TRL's `DPOTrainer`, with LoRA in float32. It needs `pip install trl`.

python -m benchmarks.versus_torch.dpo banking77_train.csv [--model NAME] [key=value ...]

Both start from the same adapters, and take each step in turn, on the same pairs. The losses must
agree before the times count.
"""

import argparse
import json
import os
import statistics
import sys
import tempfile
from pathlib import Path

from benchmarks.intent_pairs import intent_pairs, write_pairs
from jaxtrain.pretrained.source import open_source
from jaxtrain.pretrained.tokenizer_files import tokenizer_in
from jaxtrain.tools.benchmark.turns import Side, turns_override

JOB = {"steps": 20, "batch_size": 4, "lr": 2e-4, "beta": 0.1}
LARGEST_GAP = 1e-3


def compare(table: Path, model: str, seq_len: int, overrides: list[str], folder: Path) -> bool:
    """Prints both curves and, if they agree, the times. Says whether they do."""
    tokenizer = tokenizer_in(open_source(model).folder)

    def fits(pair: dict[str, str]) -> bool:  # TRL would cut the pairs that jaxtrain leaves out.
        sides = (pair["prompt"] + pair[side] for side in ("chosen", "rejected"))
        return all(len(tokenizer.encode(side)) <= seq_len for side in sides)

    count = JOB["steps"] * JOB["batch_size"]
    write_pairs(folder / "pairs.jsonl", list(filter(fits, intent_pairs(table)))[:count])
    (folder / "job.json").write_text(json.dumps(JOB | {"model": model}))
    arguments = [
        *("-m", "jaxtrain.main", turns_override("trainer", folder)),
        *("--data", str(folder / "pairs.jsonl"), f"run_dir={folder / 'run'}"),
        *("recipe=dpo", f"dpo.beta={JOB['beta']}", f"model.pretrained={folder / 'adapter'}"),
        f"data={{batch_size: {JOB['batch_size']}, shuffle: false, val_fraction: 0}}",
        f"optimizer={{lr: {JOB['lr']}, schedule: constant}}",
        f"train={{steps: {JOB['steps']}, log_every: 1, precision: float32, tensorboard: false}}",
        *(f"data.seq_len={seq_len}", "samples.every=0", *overrides),
    ]
    with (
        Side(
            ["-m", f"{__package__}.trl_side", str(folder)], os.environ, folder / "trl.log"
        ) as theirs,
        Side(arguments, os.environ, folder / "jaxtrain.log") as ours,
    ):
        sides = {"jaxtrain": ours, "TRL": theirs}
        losses = {name: [side.first_loss] for name, side in sides.items()}
        seconds: dict[str, list[float]] = {name: [] for name in sides}
        for _ in range(JOB["steps"] - 1):
            for name, side in sides.items():
                reply = side.ask("steps", 1)
                losses[name].append(reply["loss"])
                seconds[name].append(reply["seconds"])
        peaks = {name: side.ask("memory")["peak_mb"] for name, side in sides.items()}

    curves = list(zip(*losses.values(), strict=True))
    print("step  jaxtrain       TRL")
    for step, (a, b) in enumerate(curves, 1):
        print(f"{step:4}  {a:.6f}  {b:.6f}")
    gaps = [abs(a - b) / b for a, b in curves]
    print(f"The largest relative gap is {max(gaps):.1e}.")
    if not all(gap <= LARGEST_GAP for gap in gaps):
        print("The curves differ, so the times say nothing.")
        return False
    for name, side in sides.items():
        times = seconds[name]
        print(
            f"{name}: {statistics.mean(times):.3f} s a step ({min(times):.3f} to {max(times):.3f}),"
            f" {side.first_step_s:.0f} s to the first, {peaks[name]:,.0f} MB at the peak"
        )
    print(f"jaxtrain's speed over TRL's: {sum(seconds['TRL']) / sum(seconds['jaxtrain']):.2f}")
    return True


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", type=Path)
    parser.add_argument("overrides", nargs="*", help="config keys for jaxtrain's side")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--seq-len", type=int, default=48)
    given = parser.parse_intermixed_args()
    with tempfile.TemporaryDirectory() as scratch:
        agree = compare(given.table, given.model, given.seq_len, given.overrides, Path(scratch))
    sys.exit(0 if agree else 1)
