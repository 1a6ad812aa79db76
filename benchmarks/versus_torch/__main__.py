"""Times jaxtrain against PyTorch on the device at hand, and writes a table, JSON and a plot."""

import argparse
import importlib.metadata
import json
import platform
import re
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from benchmarks.versus_torch import report
from benchmarks.versus_torch.measure import JAX_SIDES, TORCH_SIDES, Mismatch, measure
from benchmarks.versus_torch.workloads import DEFAULTS, WORKLOADS


def _backend() -> str:
    """Asked of another process, so that this one holds no memory on the device."""
    ask = [sys.executable, "-c", "import jax; print(jax.default_backend())"]
    return subprocess.run(ask, capture_output=True, text=True, check=True).stdout.strip()


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    name = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return name[1] if name else platform.processor()


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.versus_torch", description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"of {', '.join(WORKLOADS)} (by device)")
    parser.add_argument("--out", type=Path, default=Path("runs/benchmark"), help="(%(default)s)")
    parser.add_argument("--no-compile", action="store_true", help="leave torch.compile out")
    args = parser.parse_args(argv)
    if unknown := set(args.workloads) - set(WORKLOADS):
        parser.error(f"no such workload: {', '.join(sorted(unknown))}")
    if not (names := args.workloads or DEFAULTS.get(_backend())):
        parser.error("the PyTorch side runs on a CPU or a GPU only")
    modes = tuple(m for m in JAX_SIDES + TORCH_SIDES if m != "compiled" or not args.no_compile)
    versions = {name: importlib.metadata.version(name) for name in ("jax", "torch")}

    args.out.mkdir(parents=True, exist_ok=True)
    results = {}
    for name in names:
        print(WORKLOADS[name].title, file=sys.stderr)
        with tempfile.TemporaryDirectory() as folder:
            try:
                results[name] = result = measure(WORKLOADS[name], Path(folder), modes)
            except Mismatch as error:
                print(f"error: {error}", file=sys.stderr)
                return 1
        print(report.table(result), flush=True)
        on_cpu = result["device"] == "cpu"
        machine = f"{result['cores']} cores of {_processor()}" if on_cpu else result["device"]
        everything = {"machine": machine, "versions": versions, "workloads": results}
        (args.out / "results.json").write_text(json.dumps(everything, indent=1))
        (args.out / "results.md").write_text("\n".join(map(report.table, results.values())))
        report.plot(results, machine, args.out / "speed.png")
    return 0


if __name__ == "__main__":
    sys.exit(main())
