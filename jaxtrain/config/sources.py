"""Builds one config from its sources: the stored run, the file, `--data`, and overrides."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jaxtrain.config import yaml_text
from jaxtrain.config.keys import has_mark, names_with
from jaxtrain.config.marks import Mark
from jaxtrain.config.paths import BUILTIN, HUB, with_absolute_paths
from jaxtrain.config.schema import Config, Section
from jaxtrain.config.typos import advice
from jaxtrain.config.validation import validate
from jaxtrain.errors import ConfigError
from jaxtrain.storage.paths import as_path

Keys = dict[str, Any]

# By their last names alone, so that a path among `recipe_args` stays text in an override too.
_PATH_NAMES = names_with(Mark.PATH, Mark.PATH_OR_HUB_NAME)
_TEXT_NAMES = _PATH_NAMES | names_with(Mark.AS_SPELLED)


def read_settings(file: str | None, data: str | None = None, overrides: Sequence[str] = ()) -> Keys:
    """The keys that the user has set, not yet validated. A later source wins."""
    settings = _read(as_path(file)) if file is not None else {}
    if data is not None:
        settings = _merge(settings, {"data": {}})
        settings["data"]["tasks"] = {task_name(data): {"path": data}}
    given: Keys = {}
    for override in overrides:
        given = _merge(given, _parse_override(override), lengths_clear=False)
    settings = _merge(settings, _one_length(given, "The command line"))
    if settings.get("run_dir") is None and (named := data or file):
        settings["run_dir"] = f"runs/{task_name(named)}"
    return settings


def task_name(path: str) -> str:
    """A short name for a file, folder or glob, fit for a key and for a folder."""
    if path.startswith(HUB):  # The data set's name, and what is chosen of it.
        path = (
            "-".join(path.removeprefix(HUB).strip("/").split("/")[2:]).replace("@", "-") or "data"
        )
    stem = Path(path.removeprefix(BUILTIN).replace("\\", "/")).absolute().name.split(".")[0]
    return "".join(c for c in stem if c.isalnum() or c in "_- ").strip() or "data"


def resolve(settings: Keys, under: Config | None = None) -> Config:
    """A validated config with absolute paths. Keys that are not set come from `under`."""
    base = as_plain(under) if under else {}
    merged = _merge(base, settings, keep_derived=True)
    data = settings.get("data")
    tasks = data.get("tasks") if isinstance(data, dict) else None
    # Tasks given with their paths are the whole list, though their other keys may come from
    # `under`. Without paths, as in `data.tasks.a.weight=2`, they only adjust that list.
    if isinstance(tasks, dict) and any(isinstance(t, dict) and "path" in t for t in tasks.values()):
        merged["data"]["tasks"] = {name: merged["data"]["tasks"][str(name)] for name in tasks}
    return with_absolute_paths(validate(merged), under)


def with_settings(config: Config, settings: Keys) -> Config:
    """As `resolve`, but the keys that `config` leaves open stay so, for a recipe to choose."""

    def updated(old: Any, new: Any, given: Any) -> Any:
        if isinstance(old, dict) and isinstance(new, dict) and isinstance(given, dict):
            return {key: updated(old.get(key), x, given.get(key, {})) for key, x in new.items()}
        if not (isinstance(old, Section) and isinstance(new, Section) and isinstance(given, dict)):
            return new
        changes = {
            key: updated(getattr(old, key), value, given.get(key, {}))
            for key, value in new
            if key in given or as_values(value) != as_values(getattr(old, key))
        }
        return old.model_copy(update=changes)

    def as_values(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: as_values(inner) for key, inner in value.items()}
        return value.model_dump() if isinstance(value, Section) else value

    return updated(config, resolve(settings, under=config), settings)


def read_stored(run_dir: Path) -> Config:
    """The config of a run, wherever its folder has been moved."""
    if not (run_dir / "config.yaml").exists():
        raise ConfigError(
            f"{run_dir} has no config.yaml: it was trained from Python. Build its model there, and "
            "pass it to jaxtrain.load(run_dir, model=...) or to a Trainer."
        )
    return validate({**_read(run_dir / "config.yaml"), "run_dir": str(run_dir.absolute())})


def parse_stored(text: str, run_dir: Path) -> Config:
    """As `read_stored`, for the text of a config that the run has written."""
    settings = yaml_text.parse(text, f"A config of {run_dir}", _is_text)
    return validate({**settings, "run_dir": str(run_dir.absolute())})


def as_plain(config: Config) -> Keys:
    """The config as dicts, lists, numbers and text."""
    plain = config.model_dump()
    plain["optimizer"]["betas"] = list(plain["optimizer"]["betas"])
    return plain


def _read(path: Path) -> Keys:
    settings = yaml_text.read_file(path, _is_text)
    if not isinstance(settings, dict | None):
        slip = advice(settings) if isinstance(settings, str) else ""
        raise ConfigError(f"{path} is not a config: it must hold `key: value` lines.{slip}")
    # A section whose keys are all commented out reads as null.
    sections = {name for name, f in Config.model_fields.items() if f.default is not None}
    kept = {k: v for k, v in (settings or {}).items() if v is not None or k not in sections}
    return _one_length(kept, str(path))


def _is_text(keys: Sequence[Any]) -> bool:
    """Whether a number under these keys is a name or a prompt: `run_dir: 1.10` is not 1.1."""
    return keys[0] not in ("recipe_args", "callbacks") and keys[-1] in _TEXT_NAMES


def _one_length(settings: Keys, source: str) -> Keys:
    train = settings.get("train")
    if isinstance(train, dict) and None not in (train.get("steps"), train.get("epochs")):
        raise ConfigError(f"{source} sets both train.steps and train.epochs. Keep one.")
    return settings


def _parse_override(override: str) -> Keys:
    dotted, equals, text = override.partition("=")
    path = dotted.strip().split(".")
    if not equals or not all(path) or len(path) > yaml_text.MAX_DEPTH:
        raise ConfigError(f"{override!r:.200} is not an override. Write it as key.path=value.")
    is_literal = path[-1] in _PATH_NAMES and text != "null" and not text.startswith(("[", '"', "'"))
    source = f"The override {dotted:.200}"
    value: Any = text if is_literal else yaml_text.parse(text, source, _is_text, under=path)
    for key in reversed(path):
        value = {key: value}
    return value


def _merge(
    base: Keys,
    later: Keys,
    at: tuple[str, ...] = (),
    *,
    lengths_clear: bool = True,
    keep_derived: bool = False,
) -> Keys:
    merged = dict(base)
    if lengths_clear and at == ("train",) and (later.get("steps") or later.get("epochs")):
        merged = {key: value for key, value in merged.items() if key not in ("steps", "epochs")}
    if keep_derived and later.get("monitor", merged.get("monitor")) != merged.get("monitor"):
        merged.pop("mode", None)  # It was the direction of the stored run's monitor.
    if at == ("data",) and isinstance(asked := later.get("seq_len"), int):
        if "truncate" not in later:  # `seq_len` alone resets `truncate` to its default.
            merged.pop("truncate", None)
        elif keep_derived and later["truncate"] is False and asked < (merged.get("seq_len") or 0):
            later = later | {"seq_len": None}  # The stored run's rows have grown from it.
    for key, value in later.items():
        path = (*at, str(key))
        in_task = path[3:] if path[:2] == ("data", "tasks") else ()
        is_task_weight = in_task[:-1] == ("task_weights",)
        is_schedule = has_mark(path, Mark.SCHEDULE) or is_task_weight
        if at == ("data", "tasks") or is_task_weight:
            key = str(key)
        if isinstance(value, dict) and not is_schedule:
            inner = merged.get(key)
            merged[key] = _merge(
                inner if isinstance(inner, dict) else {},
                value,
                path,
                lengths_clear=lengths_clear,
                keep_derived=keep_derived,
            )
        elif not (keep_derived and value is None and has_mark(path, Mark.DERIVED)):
            merged[key] = value
    return merged
