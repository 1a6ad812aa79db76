"""The figures of a run folder, of `eval --json`, or of a log that another trainer wrote."""

import contextlib
import dataclasses
import json
import logging
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from jaxtrain.config.keys import walk
from jaxtrain.config.sources import read_stored
from jaxtrain.data.files.paths import format_suffix
from jaxtrain.data.records.lines import BadRecord, Row
from jaxtrain.data.records.readers import RECORD_SUFFIXES, read_rows
from jaxtrain.errors import ConfigError, DataError, one_line
from jaxtrain.storage.paths import as_path, is_remote
from jaxtrain.training.checkpoints.layout import INFO, saved_folders
from jaxtrain.training.metrics_file import Curves, read_curves
from jaxtrain.training.run_folder import is_run

logger = logging.getLogger(__name__)

# In the order of preference.
_STEPS = (
    "global_step",
    "trainer_global_step",
    "current_steps",
    "step",
    "steps",
    "iter",
    "iteration",
    "epoch",
)
_STAGES = {"train": "train", "training": "train"} | dict.fromkeys(
    ("val", "valid", "validation", "eval"), "val"
)
_FIGURES = {"acc": "accuracy", "ppl": "perplexity", "mean_token_accuracy": "token_accuracy"}
# What trainers log of their own progress.
_BOOKKEEPING = re.compile(
    r"(total|max)_(steps|flos|tokens)|num_(input_)?tokens(_seen)?|percentage|throughput"
    r"|(elapsed|remaining)_time|.*_(runtime|(samples|steps)_per_second|model_preparation_time)"
)
_USUAL_FILES = ("trainer_state.json", "trainer_log.jsonl", "metrics.csv")
_ALONE = {
    "loss": "train/loss",
    "mean_token_accuracy": "train/token_accuracy",
    "lr": "train/lr",
    "learning_rate": "train/lr",
    "grad_norm": "train/grad_norm",
    "step_ms": "perf/step_ms",
    "tokens_per_second": "perf/tokens_per_second",
}
_ALWAYS_NUMBERS = ("/loss", "/accuracy", "/perplexity")
_KEY_OF_A_TASK = re.compile(r"(train|val)/[a-z_]+/.+")
# What `print` and `csv` make of a loss that was not turned into a float.
_TENSOR = re.compile(r"tensor\(([^,()]+)(,.*)?\)")


@dataclasses.dataclass(frozen=True)
class Log:
    """One side of a comparison.

    Attributes:
        axis: what its curves go by, `step` or `epoch`. None for the results of `eval`, whose
            curves have one value each.
        config: a run's keys by their dotted names, if it has a config.
        validation: the hashes of a run's validation data, if its recipe gives any.
        monitors: the keys that a run monitors, each with `min` or `max` if the run says which.
        results_file: the file's name without its folder, for the results of `eval`.
    """

    name: str
    curves: Curves
    axis: str | None = "step"
    config: dict[str, Any] | None = None
    validation: list[str] | None = None
    monitors: dict[str, str | None] = dataclasses.field(default_factory=dict)
    results_file: str | None = None


def open_log(name: str) -> Log:
    """It only reads, so the run may be going on."""
    path = as_path(name).expanduser()
    if is_run(path):
        config, states = _config(path), _callback_states(path)
        monitors = _monitors(config or {}, states)
        return Log(name, read_curves(path), "step", config, _validation(states), monitors)
    if results := _eval_results(path):
        config = _config(path.parent) if is_run(path.parent) else None
        return Log(name, results, axis=None, config=config, results_file=path.name)
    if not is_remote(path) and path.is_dir():
        path = next((path / file for file in _USUAL_FILES if (path / file).is_file()), path)
    if is_remote(path) or not path.is_file() or format_suffix(path) not in RECORD_SUFFIXES:
        raise ConfigError(
            f"{one_line(name)} is no run folder, and no log on a disk. Give a run's folder, a "
            ".json file of `eval --json`, or a .csv or .jsonl file that has a step and figures in "
            "each row."
        )
    return _foreign_log(name, path)


def _config(run_dir: Path) -> dict[str, Any] | None:
    if not (run_dir / "config.yaml").exists():
        return None
    return {key: value for key, _, value in walk(read_stored(run_dir))}


def _callback_states(run_dir: Path) -> dict[str, dict[str, Any]]:
    """What the callbacks saved in the newest checkpoint that can be read."""
    for folder in reversed(saved_folders(run_dir).values()):
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
            states = json.loads((folder / INFO).read_bytes())["callbacks"]
            return {name: state for name, state in states.items() if isinstance(state, dict)}
    return {}


def _validation(states: dict[str, dict[str, Any]]) -> list[str] | None:
    hashes = states.get("RunRecord", {})
    return sorted(str(x) for key, x in hashes.items() if key.endswith(".val_path") and x) or None


def _monitors(config: dict[str, Any], states: dict[str, dict[str, Any]]) -> dict[str, str | None]:
    """A checkpoint knows every monitor; the config knows its own before the first checkpoint.

    Where two monitors of one key disagree, the one that ranks the checkpoints counts.
    """
    monitors: dict[str, str | None] = {}
    for state in sorted(states.values(), key=lambda state: "ranking" in state):
        match state.get("watching"):
            case [str(key), "min" | "max" as mode]:
                monitors[key] = mode
    for section in ("checkpoint", "early_stopping"):
        if key := config.get(f"{section}.monitor", ""):
            monitors[key] = monitors.get(key) or config[f"{section}.mode"]
    return monitors


def _eval_results(path: Path) -> Curves:
    """The figures of a .json file that is one object of numbers with no step. Else nothing."""
    if path.suffix.lower() != ".json":
        return {}
    try:
        found = json.loads(path.read_bytes(), parse_int=float)
    except (OSError, ValueError, RecursionError):  # The reader of logs says what is wrong.
        return {}
    if not isinstance(found, dict) or any(_plain(key) in _STEPS for key in found):
        return {}
    if not all(isinstance(value, float | None) for value in found.values()):
        return {}
    return {key: {0: math.nan if value is None else value} for key, value in found.items()}


class _AnyWithStep:
    """Tells the reader of tables which line is the header."""

    by_number = False

    def fits(self, names: Iterable[Any]) -> bool:
        return len(found := list(map(_plain, names))) > 1 and not set(found).isdisjoint(_STEPS)

    def used(self, names: Sequence[str]) -> list[str]:
        return [name for name in names if name.strip()]

    def describe(self) -> str:
        return "step"


def _plain(name: object) -> str:
    return "_".join(re.findall(r"[^\W_]+", str(name).lower()))


def _key(name: str) -> str:
    """jaxtrain's key for `val_loss`, `Loss/train` and the like. Other names stay as they are."""
    if _KEY_OF_A_TASK.fullmatch(name):
        return name
    words = _plain(name).removeprefix("perf_").split("_")
    for stage, rest in ((words[0], words[1:]), (words[-1], words[:-1])):
        if rest and stage in _STAGES:
            figure = "_".join(rest)
            return f"{_STAGES[stage]}/{_FIGURES.get(figure, figure)}"
    return _ALONE.get("_".join(words), name.strip())


def _keys(columns: Sequence[str]) -> dict[str, str]:
    """Each column's key. Lightning logs a figure by step and by epoch, under two names."""
    keys = {}
    for column in columns:
        name, _, period = column.rpartition("_")
        is_twin = period in ("step", "epoch") and {f"{name}_step", f"{name}_epoch"} <= {*columns}
        stage, slash, figure = (key := _key(name if is_twin else column)).partition("/")
        if is_twin and period == "epoch" and stage != "val":
            keys[column] = f"{stage}/epoch_{figure}" if slash else column
        elif not (is_twin and period == "step" and stage == "val"):  # That has steps of its own.
            keys[column] = key
    return keys


def _entries(path: Path) -> Iterator[Row]:
    """The file's rows. Those of `transformers`' trainer_state.json are in its `log_history`."""
    advice = "Name the columns, such as step,train_loss,val_loss."
    for place, row in read_rows(path, "auto", _AnyWithStep(), advice):
        if isinstance(row, dict) and isinstance(history := row.get("log_history"), list):
            yield from (Row(f"entry {number}", one) for number, one in enumerate(history, 1))
        else:
            yield Row(place, row)


def _rows(path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each row's place, and its cells that have a name and a value."""
    broken = None
    for place, row in _entries(path):
        if broken:
            raise DataError(broken)
        if isinstance(row, dict):
            cells = {name: x for name, x in row.items() if isinstance(name, str) and x is not None}
            yield f"{path} {place}", {name: x for name, x in cells.items() if str(x).strip()}
        else:
            broken = f"{path} {place} {row if isinstance(row, BadRecord) else 'is no object.'}"
    if broken:
        logger.warning("The last row is left out, as it may be unfinished: %s", broken)


def _number(cell: Any) -> float | None:
    text = str(cell).strip()
    try:
        return float(tensor[1] if (tensor := _TENSOR.fullmatch(text)) else text)
    except ValueError:
        return None


def _foreign_log(name: str, path: Path) -> Log:
    # The row with `train_runtime` sums the run up: its `train_loss` is the mean over all steps.
    rows = [row for row in _rows(path) if row[1] and "train_runtime" not in map(_plain, row[1])]
    columns = list(dict.fromkeys(column for _, cells in rows for column in cells))
    counters = [column for step in _STEPS for column in columns if _plain(column) == step]
    if not counters and path.suffix.lower() == ".json":
        raise DataError(
            f"{path} is neither one object of numbers, as `eval --json` prints, nor rows with a "
            f"step, named one of {_STEPS}. If `eval` failed and left it empty, run that again."
        )
    if not counters:
        raise DataError(f"{path} has no rows with a step. Name that column one of {_STEPS}.")
    keys = _keys([c for c in columns if not (c in counters or _BOOKKEEPING.fullmatch(_plain(c)))])
    first_with: dict[str, str] = {}
    for column, key in keys.items():
        if (first := first_with.setdefault(key, column)) != column:
            raise DataError(f"{path} has both {first!r} and {column!r} for {key}. Rename one.")

    axis = "epoch" if _plain(counters[0]) == "epoch" else "step"
    curves: Curves = {}
    unused, repeats = set(), 0
    for place, cells in rows:
        step = _number(cells.get(counters[0]))
        if step is None or not 0 <= step < 2**53 or (axis == "step" and not step.is_integer()):
            found = cells.get(counters[0], "")
            raise DataError(f"{place} has the {axis} {found!r:.60}. Write a plain whole number.")
        for column in cells.keys() & keys.keys():
            if (value := _number(cells[column])) is not None:
                curve = curves.setdefault(keys[column], {})
                repeats += step in curve
                curve[int(step) if step.is_integer() else step] = value
            elif keys[column].endswith(_ALWAYS_NUMBERS):
                raise DataError(
                    f"{place} has {cells[column]!r:.60} for {column!r}. Write a plain number, "
                    "with a decimal point, or leave the cell empty."
                )
            else:
                unused.add(column)
    if unused:
        names = one_line(", ".join(sorted(unused)))
        logger.warning("%s: these columns hold no plain numbers, and are unused: %s", path, names)
    if repeats:
        logger.warning("%s repeats a %s %d time(s); its last value is used.", path, axis, repeats)
    left_out = {keys[column] for column in unused}
    kept = {key: dict(sorted(curves[key].items())) for key in sorted(curves.keys() - left_out)}
    if not kept:
        raise DataError(f"{path} has no figures beside its {axis}s.")
    return Log(name, kept, axis)
