"""Whether a stored run's data is still what it was trained on.

A checkpoint holds the recipe's fingerprints, and the number of the rules by which files were read.
"""

import contextlib
import logging
from collections.abc import Mapping
from pathlib import Path

from jaxtrain.config.changes import refusal
from jaxtrain.config.schema import Config
from jaxtrain.errors import CheckpointError, ConfigError
from jaxtrain.pretrained.tokenizer_files import tokenizer_in
from jaxtrain.recipes.origins import is_resume
from jaxtrain.recipes.recipe import Recipe
from jaxtrain.recipes.run_files import read_record
from jaxtrain.storage.paths import as_path
from jaxtrain.training.checkpoints import store
from jaxtrain.training.checkpoints.checkpoint import read_info
from jaxtrain.training.checkpoints.layout import saved_folders

logger = logging.getLogger(__name__)

Fingerprints = Mapping[str, str | None]

_RULES_KEY = "jaxtrain.reading_rules"
# Rules 1 passed over fields that are now read. Rules 2 hash a task's records across its files, and
# rules 3 one by one. Raise the number when new runs read, split or hash their data differently.
_RULES = 3


def rules_of(config: Config) -> int:
    """The version of the reading rules for the config's run. A run of version 1 counts as 2."""
    run_dir = as_path(config.run_dir)
    for folder in reversed(saved_folders(run_dir).values()) if is_resume(config.run_dir) else ():
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
            if (rules := _stored_in(folder).get(_RULES_KEY) or "2") in ("2", "3"):  # Else damaged.
                return int(rules)
    return _RULES


def is_format_2(config: Config) -> bool:
    """Whether the config's run reads, splits and trains as the runs of formats 1 and 2 did."""
    return rules_of(config) < 3


def to_store(recipe: Recipe, rules: int) -> Fingerprints:
    """The fingerprints to keep in a checkpoint, with the number of the run's rules."""
    return {**recipe.fingerprints, _RULES_KEY: str(rules)}


def check_resume(config: Config, recipe: Recipe, stored: Fingerprints) -> None:
    """Refuses to go on with other data."""
    changed = _changed(recipe, stored)
    if not any(task.val_path for task in config.data.tasks.values()):
        changed = list(dict.fromkeys(key.replace(".val_path", ".path") for key in changed))
    if changed:
        reasons = [f"{key}: the content is not what the run has used" for key in changed]
        raise refusal(config.run_dir, reasons)


def check_evaluation(recipe: Recipe, checkpoint: Path) -> None:
    """Refuses a held-out part that has changed, unless only the rules of reading may have."""
    stored = _stored_in(checkpoint)
    if not (changed := ", ".join(_changed(recipe, stored))):
        return
    if not _had_old_rules(stored):
        raise ConfigError(
            f"The content of {changed} has changed since the run, so its held-out part is no "
            "longer the same. Pass --data PATH to evaluate on a whole file."
        )
    logger.warning(
        "The content of %s is not what the run used, so these figures differ from its own, and "
        "it may have been trained on some of what is scored.",
        changed,
    )


def check_unrecorded_tokenizer(config: Config) -> None:
    """Checks a run's tokenizer against the hash in its checkpoints, if it has no sealed record."""
    run_dir = as_path(config.run_dir)
    if not is_resume(config.run_dir) or read_record(run_dir, quiet=True):
        return
    tokenizer = tokenizer_in(run_dir)
    found = tokenizer.fingerprint if tokenizer else None
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError, CheckpointError):
        if _stored_in(_newest(config)).get("tokenizer", found) == found:
            return
    # The newest checkpoint may be what is damaged.
    if _stored_in(store.find(run_dir)).get("tokenizer", found) != found:
        raise ConfigError(
            f"{run_dir / 'tokenizer.json'}, or the tokenizer_config.json beside it, is missing or "
            "is not what the run was trained with. Restore them from a backup, or from a new run "
            "of the same config and data."
        )


def _changed(recipe: Recipe, stored: Fingerprints) -> list[str]:
    return [key for key, old in stored.items() if recipe.fingerprints.get(key, old) != old]


def _had_old_rules(stored: Fingerprints) -> bool:
    return bool(stored) and _RULES_KEY not in stored


def _stored_in(checkpoint: Path) -> Fingerprints:
    return read_info(checkpoint)["callbacks"].get("RunRecord", {})


def _newest(config: Config) -> Path:
    return list(saved_folders(as_path(config.run_dir)).values())[-1]
