"""`jaxtrain eval`."""

import argparse
import json
import math
from typing import Any

from jaxtrain.cli import harness, runtime, settings
from jaxtrain.cli.parser import ALL_RECORDS
from jaxtrain.config.sources import read_settings, with_settings
from jaxtrain.errors import ConfigError, one_line
from jaxtrain.pretrained.families import SEARCH_KEYS
from jaxtrain.recipes.registry import source_config
from jaxtrain.storage.paths import as_path

# The keys that bear on an evaluation. None stands for all of a section.
_KEYS = {
    "data": None,
    "samples": {"max_new_tokens", "format", *SEARCH_KEYS},
    "train": {"exact_match", "max_answers", "precision", "accumulation"},
    "model": {"attention"},
    "grpo": {"max_new_tokens", "temperature", "group_size"},
    "vlm": {"max_size", "max_tiles"},
    "cpu": None,
}
_HARNESS_KEYS = {"train": {"precision"}, "model": {"attention"}, "cpu": None}


def run(arguments: argparse.Namespace) -> None:
    """Prints the `val/` figures of a checkpoint."""
    _check_options(arguments)
    words = arguments.score or []  # The option takes the settings that follow it, too.
    scores = [word for word in words if "=" not in word]
    keys = read_settings(None, None, [*arguments.overrides, *(w for w in words if "=" in w)])
    _check_keys(keys, _HARNESS_KEYS if arguments.harness else _KEYS)
    tasks = keys.get("data", {}).pop("tasks", {}) if arguments.data else {}
    config = source_config(arguments.source)
    if not arguments.harness:
        keys["train"] = _counts(arguments, keys.get("train", {}))
    config = runtime.tune_cpu(with_settings(config, keys))
    runtime.set_matmul_precision(config)
    runtime.start_jax()
    import jax

    from jaxtrain.recipes.scoring import evaluate, with_only

    if arguments.data:
        config = with_only(config, arguments.data, arguments.task, tasks)
    out = None if arguments.predictions is None else as_path(arguments.predictions).expanduser()
    if arguments.harness:
        results = harness.figures(arguments, config)
    else:
        results = evaluate(config, settings.checkpoint_of(arguments), out, scores)
    if jax.process_index() != 0:
        return
    if arguments.json:
        print(json.dumps({k: v if math.isfinite(v) else None for k, v in results.items()}))
    else:
        for key, value in results.items():
            print(one_line(f"{key}  {value if isinstance(value, int) else f'{value:.6g}'}"))


def _check_options(arguments: argparse.Namespace) -> None:
    if arguments.data == "":
        raise ConfigError("--data is empty. Give a file, a folder or a glob.")
    if arguments.task is not None and arguments.data is None:
        raise ConfigError("--task says how to read --data. Pass both, or neither.")
    if arguments.limit is not None and arguments.limit < 1:
        raise ConfigError(f"--limit is {arguments.limit}, but it must be 1 or more.")
    others = ("data", "predictions", "score", "exact_match") if arguments.harness else ()
    for name in others or ("shots", "chat"):
        if (value := getattr(arguments, name)) is not None and value is not False:
            how = "does not go" if arguments.harness else "goes only"
            raise ConfigError(f"--{name.replace('_', '-')} {how} with --harness.")


def _check_keys(keys: dict[str, Any], taken: dict[str, Any]) -> None:
    for section, given in keys.items():
        names = given if isinstance(given, dict) else {}
        others = [name for name in names if name not in (taken.get(section, ()) or names)]
        if section not in taken or others or not names:
            takes = [f"{s}.{key}" for s, own in taken.items() for key in sorted(own or "*")]
            key = one_line(".".join([section, *map(str, others[:1] or list(names)[:1])]))
            raise ConfigError(f"{key} has no bearing on eval. It takes: {', '.join(takes)}.")


def _counts(arguments: argparse.Namespace, given: dict[str, Any]) -> dict[str, Any]:
    """The keys of `train`. Every record is answered, unless this command says otherwise."""
    if arguments.exact_match is not None:
        given = given | {"exact_match": arguments.exact_match}
    count = arguments.limit or given.get("max_answers") or given.get("exact_match") or ALL_RECORDS
    is_off = given.get("exact_match") == 0 and count == ALL_RECORDS
    return given | {"max_answers": None if is_off else count}
