"""`jaxtrain benchmark`. It imports neither JAX nor PyTorch: each side is a process of its own."""

import argparse
import dataclasses
import importlib.metadata
import importlib.util
import json
import logging
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jaxtrain.config.targets import check_module
from jaxtrain.cores import usable_cores
from jaxtrain.errors import ConfigError
from jaxtrain.tools.benchmark import report
from jaxtrain.tools.benchmark.launcher import JAX_SIDES, TORCH_SIDES
from jaxtrain.tools.benchmark.measure import measure
from jaxtrain.tools.benchmark.workload import Workload
from jaxtrain.training.run_folder import is_run

logger = logging.getLogger(__name__)

_SAMPLE_DATA = "builtin:python-manual"
_LEAST = {"rounds": 1, "turn": 1, "check_steps": 2}


def run(arguments: argparse.Namespace) -> None:
    """Prints the table, and writes it, the JSON and the plot."""
    modes, overrides = chosen_sides(arguments), tuple(arguments.overrides)
    workload = Workload("", arguments.config, arguments.data, overrides, torch=arguments.torch)
    if not arguments.config and not workload.read_config().data.tasks:
        logger.info("No data is given, so the model trains on %s.", _SAMPLE_DATA)
        workload = dataclasses.replace(workload, data=_SAMPLE_DATA)
    config = workload.read_config()
    if arguments.torch:
        check_module(arguments.torch, "--torch")
    if config.callbacks or config.train.trackers:
        logger.warning("The config's callbacks and train.trackers are left out of a benchmark.")
    name = Path(config.run_dir).name
    workload = with_options(dataclasses.replace(workload, title=name), arguments)

    out = prepare_folder(Path(arguments.out or Path("runs", "benchmarks", name)))
    result = run_workload(workload, modes, arguments.start_once)
    print(json.dumps(result) if arguments.json else report.table(result))
    write_results(out, [result], result)


def chosen_sides(arguments: argparse.Namespace, *more: str) -> list[str]:
    """jaxtrain, the sides of `--sides`, and `more`, in the order of the table."""
    wanted = {name.strip() for name in arguments.sides.split(",")}
    wanted -= {"compiled"} if arguments.no_compile else set()
    if not wanted <= {"bare", *TORCH_SIDES} or wanted.isdisjoint(TORCH_SIDES):
        raise ConfigError(
            f"--sides takes one or more of {','.join(TORCH_SIDES)}, and perhaps bare."
        )
    return [mode for mode in JAX_SIDES + TORCH_SIDES if mode in {"trainer", *wanted, *more}]


def with_options(workload: Workload, arguments: argparse.Namespace) -> Workload:
    """`workload` with the lengths and the padding that the command line sets."""
    given = {key: vars(arguments)[key] for key in (*_LEAST, "padded")}
    for key, least in _LEAST.items():
        if given[key] is not None and not least <= given[key] <= 10_000:
            raise ConfigError(f"--{key.replace('_', '-')} must be {least} or more, up to 10,000.")
    return dataclasses.replace(workload, **{k: v for k, v in given.items() if v is not None})


def prepare_folder(out: Path) -> Path:
    """Checks that the output folder can be written, before any time is spent measuring."""
    needed = ("torch", "transformers", "peft", "matplotlib")
    if missing := [name for name in needed if not importlib.util.find_spec(name)]:
        raise ConfigError(
            f"The benchmark needs {', '.join(missing)}. Install jaxtrain with its bench extra, "
            "as in pip install 'jaxtrain[bench]'."
        )
    if is_run(out := out.expanduser()):
        raise ConfigError(f"--out {out} is a run's folder. Choose another.")
    try:
        out.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=out).close()
    except OSError as error:
        raise ConfigError(f"--out {out} cannot be written: {error.strerror}.") from None
    return out


def run_workload(
    workload: Workload, modes: Sequence[str], start_once: bool, baseline: Sequence[str] = ()
) -> dict[str, Any]:
    """What `measure` gives, with the frameworks' versions. Nothing is left on the disk."""
    with tempfile.TemporaryDirectory(prefix="jaxtrain-benchmark-") as folder:
        options: Any = {"cores": usable_cores(), "baseline": baseline, "start_once": start_once}
        result = measure(workload, Path(folder), modes, **options)
    versions = {name: importlib.metadata.version(name) for name in ("jax", "torch")}
    return result | {"versions": versions}


def write_results(out: Path, results: Sequence[dict[str, Any]], as_json: Any) -> None:
    """Writes `results.json`, `results.md` and `speed.png`."""
    (out / "results.json").write_text(json.dumps(as_json, indent=1))
    (out / "results.md").write_text("\n".join(map(report.table, results)), "utf-8")
    report.plot(results, out / "speed.png")
    logger.info("The table, its JSON and a plot are in %s.", out)
