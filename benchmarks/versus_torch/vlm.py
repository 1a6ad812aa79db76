"""`recipe: vlm` against `transformers` with PEFT, with LoRA in float32 and the encoder frozen.

python -m benchmarks.versus_torch.vlm train.jsonl [--model NAME] [--steps N] [key=value ...]

The file has records of `image`, `prefix` and `suffix`. Both sides start from the same adapters, and
take each step in turn, for two epochs of the same records. jaxtrain's cache starts empty. The
losses must agree before the times count.
"""

import argparse
import json
import os
import statistics
import sys
import tempfile
from pathlib import Path

import jaxtrain
from jaxtrain.tools.benchmark.turns import Side, turns_override

ROOT = Path(__file__).parents[2]
JOB = {"batch_size": 4, "lr": 2e-4}
LARGEST_GAP = 1e-3


def adapter_exporter(out: str) -> "jaxtrain.Callback":
    """A callback that writes the first adapters, for the other side to start from."""
    from jaxtrain.recipes.building import make_recipe

    @jaxtrain.on("on_train_begin")
    def export(trainer: jaxtrain.Trainer) -> None:
        _, recipe = make_recipe(trainer.config.with_purpose("load"))
        Path(out).mkdir()
        recipe.export_adapter_fn(trainer.state.model, Path(out), "float32")

    return export


def compare(file: Path, model: str, steps: int, overrides: list[str], folder: Path) -> bool:
    """Prints the gap between the curves and, if they agree, the times. Says whether they do."""
    lines = file.read_text("utf-8").splitlines()[: steps * JOB["batch_size"]]
    records = [{k: json.loads(line)[k] for k in ("image", "prefix", "suffix")} for line in lines]
    (folder / "train.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    (folder / "job.json").write_text(json.dumps(JOB | {"model": model, "root": str(file.parent)}))
    exporter = {"target": f"{__package__}.vlm:adapter_exporter", "out": str(folder / "adapter")}
    arguments = [
        *("-m", "jaxtrain.main", turns_override("trainer", folder, exporter)),
        *("--config", str(ROOT / "configs/vision_language.yaml")),
        *("--data", str(folder / "train.jsonl"), f"data.tasks.train.image_root={file.parent}"),
        *(f"run_dir={folder / 'run'}", f"model.pretrained={model}", "samples.every=0"),
        f"data={{batch_size: {JOB['batch_size']}, shuffle: false, val_fraction: 0}}",
        f"optimizer={{lr: {JOB['lr']}, schedule: constant}}",
        f"train={{steps: {2 * steps + 1}, log_every: 1, precision: float32, tensorboard: false}}",
        "checkpoint={every: 0, every_minutes: 0, keep_best: 0}",
        *overrides,
    ]
    empty_cache = os.environ | {"JAXTRAIN_CACHE": str(folder / "cache")}
    peft_side = ["-m", f"{__package__}.peft_vlm_side", str(folder)]
    with (
        Side(arguments, empty_cache, folder / "jaxtrain.log") as ours,
        Side(peft_side, os.environ, folder / "peft.log") as theirs,
    ):
        sides = {"jaxtrain": ours, "PEFT": theirs}
        turns = [[side.ask("steps", 1) for side in sides.values()] for _ in range(2 * steps - 1)]
        peaks = {name: side.ask("memory")["peak_mb"] for name, side in sides.items()}

    curves = [(ours.first_loss, theirs.first_loss), *((a["loss"], b["loss"]) for a, b in turns)]
    gaps = [abs(a - b) / b for a, b in curves]
    print(f"The loss goes from {curves[0][0]:.4f} to {curves[-1][0]:.4f}.")
    print(f"The largest relative gap is {max(gaps):.1e}.")
    if not all(gap <= LARGEST_GAP for gap in gaps):
        print(f"The curves differ, so the times say nothing: {curves}")
        return False
    for name, side in sides.items():
        print(f"{name}: {side.first_step_s:.0f} s to the first step, {peaks[name]:,.0f} MB")
    for epoch, taken in {"First": turns[: steps - 1], "Second": turns[steps - 1 :]}.items():
        seconds = [statistics.median(turn[side]["seconds"] for turn in taken) for side in (0, 1)]
        print("  ".join(f"{a['seconds']:.1f}/{b['seconds']:.1f}" for a, b in taken))
        ratios = [b["seconds"] / a["seconds"] for a, b in taken]
        print(
            f"{epoch} epoch: jaxtrain {seconds[0]:.2f} s a step, PEFT {seconds[1]:.2f}; jaxtrain's "
            f"speed {statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
        )
    return True


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("overrides", nargs="*", help="config keys for jaxtrain's side")
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--steps", type=int, default=6, help="of an epoch")
    given = parser.parse_intermixed_args()
    with tempfile.TemporaryDirectory() as scratch:
        job = given.file.absolute(), given.model, given.steps, given.overrides, Path(scratch)
        sys.exit(0 if compare(*job) else 1)
