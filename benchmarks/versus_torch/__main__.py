"""Times jaxtrain against PyTorch on the device at hand, and writes a table, JSON and a plot."""

import argparse
import dataclasses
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
from benchmarks.versus_torch.turns import SideFailed
from benchmarks.versus_torch.workloads import DEFAULTS, WORKLOADS, Workload
from jaxtrain.errors import JaxtrainError


def _backend() -> str:
    """Asked of another process, so that this one holds no memory on the device."""
    ask = [sys.executable, "-c", "import jax; print(jax.default_backend())"]
    return subprocess.run(ask, capture_output=True, text=True, check=True).stdout.strip()


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    name = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return name[1] if name else platform.processor()


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m benchmarks.versus_torch", description=__doc__)
    add = parser.add_argument
    add("words", nargs="*", metavar="WORKLOAD | KEY=VALUE", help=f"of {', '.join(WORKLOADS)}")
    add("--config", type=Path, metavar="FILE", help="a config of yours, as one more workload")
    add("--data", type=Path, metavar="PATH", help="for the workloads that generate none")
    add("--padded", action="store_true", default=None, help="PyTorch pads records, one a row")
    add("--sides", default="bare,eager,compiled,default", help="beside jaxtrain (%(default)s)")
    add("--no-compile", action="store_true", help="leave torch.compile out")
    add("--baseline", type=Path, metavar="DIR", help="another checkout of jaxtrain, as a side")
    add("--rounds", type=int, metavar="N", help="timed turns of each side")
    add("--turn", type=int, metavar="N", help="steps in a turn")
    add("--check-steps", type=int, metavar="N", help="length of the compared loss curves")
    add("--start-once", action="store_true", help="time the processes that started cold")
    add("--out", type=Path, default=Path("runs/benchmark"), help="(%(default)s)")
    return parser


def _workloads(parser: argparse.ArgumentParser, args: argparse.Namespace) -> dict[str, Workload]:
    names = [word for word in args.words if "=" not in word]
    overrides = [word for word in args.words if "=" in word]
    if unknown := set(names) - set(WORKLOADS):
        parser.error(f"no such workload: {', '.join(sorted(unknown))}")
    if not (names or args.config or (names := DEFAULTS.get(_backend()))):
        parser.error("the PyTorch side runs on a CPU or a GPU only")
    chosen = {name: WORKLOADS[name] for name in names}
    if not args.data and (lacking := [name for name in names if not chosen[name].generate]):
        parser.error(f"the workload {lacking[0]} needs records to train on: give them with --data")
    if args.config:
        chosen[args.config.name] = Workload(args.config.name, args.config)
    if args.data and all(workload.generate for workload in chosen.values()):
        parser.error("these workloads generate their data: leave --data out")
    for name, least in {"rounds": 1, "turn": 1, "check_steps": 2}.items():
        if vars(args)[name] is not None and vars(args)[name] < least:
            parser.error(f"--{name.replace('_', '-')} must be {least} or more")
    keys = ("data", "padded", "rounds", "turn", "check_steps")
    given = {key: vars(args)[key] for key in keys if vars(args)[key] is not None}
    return {
        name: dataclasses.replace(workload, overrides=(*workload.overrides, *overrides), **given)
        for name, workload in chosen.items()
    }


def _modes(parser: argparse.ArgumentParser, args: argparse.Namespace) -> list[str]:
    wanted = set(args.sides.split(",")) - ({"compiled"} if args.no_compile else set())
    if not wanted <= {"bare", *TORCH_SIDES} or wanted.isdisjoint(TORCH_SIDES):
        parser.error(f"--sides takes one or more of {','.join(TORCH_SIDES)}, and perhaps bare")
    if args.baseline and not (args.baseline / "jaxtrain" / "main.py").is_file():
        parser.error(f"--baseline {args.baseline} is no checkout: it has no jaxtrain/main.py")
    wanted |= {"trainer", "baseline"} if args.baseline else {"trainer"}
    return [mode for mode in JAX_SIDES + TORCH_SIDES if mode in wanted]


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    args = parser.parse_intermixed_args(argv)
    modes, workloads = _modes(parser, args), _workloads(parser, args)
    options = {"baseline": args.baseline, "start_once": args.start_once}
    versions = {name: importlib.metadata.version(name) for name in ("jax", "torch")}

    args.out.mkdir(parents=True, exist_ok=True)
    results = {}
    for name, workload in workloads.items():
        print(workload.title, file=sys.stderr)
        with tempfile.TemporaryDirectory() as folder:
            try:
                results[name] = result = measure(workload, Path(folder), modes, **options)
            except (Mismatch, SideFailed, JaxtrainError) as error:
                print(f"error: {error}", file=sys.stderr)
                return 1
        on_cpu = result["device"] == "cpu"
        machine = f"{result['cores']} cores of {_processor()}" if on_cpu else result["device"]
        tables = [report.table(each, machine) for each in results.values()]
        print(tables[-1], flush=True)
        everything = {"machine": machine, "versions": versions, "workloads": results}
        (args.out / "results.json").write_text(json.dumps(everything, indent=1))
        (args.out / "results.md").write_text("\n".join(tables))
        report.plot(results, machine, args.out / "speed.png")
    return 0


if __name__ == "__main__":
    sys.exit(main())
