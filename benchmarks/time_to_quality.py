"""Times whole commands that reach nanoGPT's loss on tiny Shakespeare, seed by seed, in turn.

    python -m benchmarks.time_to_quality tinyshakespeare.txt

jaxtrain runs `configs/shakespeare_fast.yaml` with empty caches. PyTorch runs nanoGPT's recipe.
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

from jaxtrain.tools.benchmark.launcher import KEEP_FREED_MEMORY

ROOT = Path(__file__).parents[1]


def run(*arguments: str) -> tuple[float, float]:
    """The seconds that a module takes, and the loss that it prints. `{}` names an empty folder."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", *(part.replace("{}", folder) for part in arguments)]
        environment = os.environ | KEEP_FREED_MEMORY | {"JAXTRAIN_CACHE": f"{folder}/cache"}
        environment.pop("JAX_COMPILATION_CACHE_DIR", None)
        started = time.perf_counter()
        done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
        seconds = time.perf_counter() - started
    if done.returncode:
        sys.exit(done.stderr)
    return seconds, float(re.findall(r"\d+\.\d+", done.stdout)[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text", type=lambda path: str(Path(path).absolute()))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    args = parser.parse_args()

    fast = ["jaxtrain.main", "--config", "configs/shakespeare_fast.yaml", "--data", args.text]
    print("| Seed | jaxtrain, s | Loss | PyTorch, s | Loss |\n|---|---|---|---|---|")
    row, results = "| {} | {:.1f} | {:.4f} | {:.1f} | {:.4f} |", []
    for seed in args.seeds:
        ours = run(*fast, "run_dir={}/run", f"seed={seed}")
        theirs = run("benchmarks.versus_torch.nanogpt_recipe", args.text, str(seed))
        results.append((*ours, *theirs))
        print(row.format(seed, *results[-1]), flush=True)
    means = [statistics.mean(column) for column in zip(*results, strict=True)]
    print(row.format("Mean", *means), f"\n\n{means[2] / means[0]:.2f} times sooner")


if __name__ == "__main__":
    main()
