"""Runs `jaxtrain benchmark` on fixed workloads, and writes their tables, JSON and a plot."""

import argparse
import dataclasses
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from benchmarks.versus_torch.workloads import DEFAULTS, WORKLOADS, Fixed
from jaxtrain.cli import benchmark, console
from jaxtrain.cli.parser import add_timing_options
from jaxtrain.errors import ConfigError, JaxtrainError
from jaxtrain.tools.benchmark import report
from jaxtrain.tools.benchmark.workload import Workload


def _backend() -> str:
    """Asked of another process, so that this one holds no memory on the device."""
    ask = [sys.executable, "-c", "import jax; print(jax.default_backend())"]
    return subprocess.run(ask, capture_output=True, text=True, check=True).stdout.strip()


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m benchmarks.versus_torch", description=__doc__)
    add = parser.add_argument
    add("words", nargs="*", metavar="WORKLOAD | KEY=VALUE", help=f"of {', '.join(WORKLOADS)}")
    add("--config", metavar="FILE", help="a config of yours, as one more workload")
    add("--data", metavar="PATH", help="for the workloads that generate none")
    add("--baseline", type=Path, metavar="DIR", help="another checkout of jaxtrain, as a side")
    add("--out", type=Path, default=Path("runs/benchmark"), help="(%(default)s)")
    add_timing_options(parser, sides="bare,eager,compiled,default")
    return parser


def _workloads(args: argparse.Namespace) -> dict[str, Fixed]:
    names = [word for word in args.words if "=" not in word]
    overrides = [word for word in args.words if "=" in word]
    if unknown := set(names) - set(WORKLOADS):
        raise ConfigError(f"no such workload: {', '.join(sorted(unknown))}")
    if not (names or args.config or (names := DEFAULTS.get(_backend()))):
        raise ConfigError("the PyTorch side runs on a CPU or a GPU only")
    chosen = {name: WORKLOADS[name] for name in names}
    if not args.data and (lacking := [name for name in names if not chosen[name].generate]):
        raise ConfigError(f"{lacking[0]} needs records to train on: give them with --data")
    if args.config:
        name = Path(args.config).name
        chosen[name] = Fixed(Workload(name, args.config))
    if args.data and all(fixed.generate for fixed in chosen.values()):
        raise ConfigError("these workloads generate their data: leave --data out")
    for name, fixed in chosen.items():
        workload = benchmark.with_options(fixed.workload, args)
        workload = dataclasses.replace(workload, overrides=(*workload.overrides, *overrides))
        chosen[name] = dataclasses.replace(fixed, workload=workload)
    return chosen


def _baseline(checkout: Path | None) -> list[str]:
    """Python's arguments that run the other checkout's command."""
    if checkout is None:
        return []
    if not (checkout / "jaxtrain" / "main.py").is_file():
        raise ConfigError(f"--baseline {checkout} is no checkout: it has no jaxtrain/main.py")
    return ["-P", str(Path(__file__).with_name("other_checkout.py")), str(checkout)]


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    args = parser.parse_intermixed_args(argv)
    try:
        baseline, workloads = _baseline(args.baseline), _workloads(args)
        modes = benchmark.chosen_sides(args, *(["baseline"] if baseline else []))
        out, results = benchmark.prepare_folder(args.out), {}
        for name, fixed in workloads.items():
            print(fixed.workload.title, file=sys.stderr)
            with tempfile.TemporaryDirectory() as folder:
                workload = fixed.with_data(args.data, Path(folder))
                results[name] = benchmark.run_workload(workload, modes, args.start_once, baseline)
            print(report.table(results[name]), flush=True)
            shared = {key: results[name][key] for key in ("machine", "versions")}
            benchmark.write_results(out, list(results.values()), shared | {"workloads": results})
    except ConfigError as error:
        parser.error(str(error))
    except JaxtrainError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    console.show_notices()
    sys.exit(main())
