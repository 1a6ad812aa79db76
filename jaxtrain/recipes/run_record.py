"""Keeps a run's config and files in its folder, and its data's hashes in its checkpoints."""

import logging
from typing import Any

import jax

from jaxtrain.config import changes, trust, yaml_text
from jaxtrain.config.schema import Config
from jaxtrain.config.sources import as_plain, parse_stored
from jaxtrain.errors import ConfigError
from jaxtrain.recipes import run_files, same_data
from jaxtrain.recipes.recipe import Recipe
from jaxtrain.recipes.run_files import CONFIG, StoredFiles
from jaxtrain.storage.paths import as_path
from jaxtrain.training.callbacks.callback import Callback
from jaxtrain.training.checkpoints.layout import saved_steps
from jaxtrain.training.trainer import Trainer

logger = logging.getLogger(__name__)

_LENGTHS = ("train.steps", "train.epochs")
_NEEDING_NO_STEP = ("cpu.", "train.trackers")
_TRAINING_SECTIONS = ("optimizer", "model", "diffusion", "recipe_args")


class RunRecord(Callback):
    """Writes only once the folder is locked, and on a resume only once a step has run."""

    def __init__(self, config: Config, recipe: Recipe) -> None:
        self._config, self._recipe = config, recipe
        self._folder = as_path(config.run_dir)
        self._text = yaml_text.dump(as_plain(config))
        self._resumed: StoredFiles | None = None  # What the folder says, until a step has run.
        self._first_step, self._rules = 0, same_data.rules_of(config)

    def on_load_checkpoint(self, trainer: Trainer, state: Any) -> None:
        same_data.check_resume(self._config, self._recipe, state)

    def on_train_begin(self, trainer: Trainer) -> None:
        self._first_step = trainer.step
        trust.remember(self._config)
        if trainer.is_main_process:
            record = run_files.read_record(self._folder, quiet=True)
            if saved_steps(self._folder):
                self._resumed = record or self._record_from_files()
                run_files.write_earlier_configs(self._folder, self._resumed)
            else:
                self._begin_anew(record)
        if trainer.step == 0:
            trainer.log_text("config", self._text)

    def on_train_batch_end(self, trainer: Trainer, metrics: dict[str, Any]) -> None:
        if (resumed := self._resumed) is not None:
            jax.block_until_ready(metrics)  # The step is only launched, and may yet fail.
            self._write(resumed, self._earlier_configs(resumed))
            self._resumed = None

    def on_train_end(self, trainer: Trainer) -> None:
        """Notes where a finished run's data has moved, or that its length was cut to its step."""
        if (resumed := self._resumed) is None or trainer.exception is not None:
            return
        changed = self._changes_from(resumed.files[CONFIG])
        lengths = _LENGTHS if trainer.step == trainer.total_steps else ()
        is_still_true = all(changes.is_path(key) or key in lengths for key in changed)
        if changed and is_still_true and self._first_step > max(resumed.earlier, default=-1):
            self._write(resumed, dict(resumed.earlier))
            self._resumed = None

    def on_save_checkpoint(self, trainer: Trainer) -> dict[str, str | None]:
        return dict(same_data.to_store(self._recipe, self._rules))

    def report_unused_changes(self, trainer: Trainer) -> None:
        """After a `fit` that took no step, names the changes that therefore never ran.

        Raises:
            ConfigError: if they ask for other weights than the finished run has.
        """
        changed = self._changes_from(self._resumed.files[CONFIG]) if self._resumed else {}
        lines = [line for key, line in changed.items() if not key.startswith(_NEEDING_NO_STEP)]
        if not lines:
            return
        message = "\n  ".join(
            [
                f"{self._config.run_dir} has already ended, at step {trainer.step}, so nothing was "
                "trained with these changes, and the folder is as it was:",
                *lines,
            ]
        )
        message += "\nTo train with them, choose a new run_dir, or make this run longer."
        # A script that trains in stages passes its earlier ones when it is run again.
        is_earlier_stage = trainer.step > trainer.total_steps
        if not is_earlier_stage and any(key.startswith(_TRAINING_SECTIONS) for key in changed):
            raise ConfigError(message)
        logger.warning("%s", message)

    def _record_from_files(self) -> StoredFiles:
        """A damaged record is replaced at once. A run that never had one waits for a step."""
        found = run_files.record_from_files(self._folder)
        record = StoredFiles({**self._recipe.files, **found.files}, found.earlier)
        if (self._folder / run_files.RECORD).exists():
            run_files.write_record(self._folder, record)
        return record

    def _begin_anew(self, abandoned: StoredFiles | None) -> None:
        """A start that died before its first checkpoint leaves none of its files."""
        for name in abandoned.files.keys() - {CONFIG, *self._recipe.files} if abandoned else ():
            (self._folder / name).unlink(missing_ok=True)
        sample = changes.folder_sample(self._config.model.pretrained)
        self._write(StoredFiles({changes.SOURCE_SAMPLE: sample} if sample else {}), {})

    def _write(self, before: StoredFiles, earlier: dict[int, str]) -> None:
        files = {**before.files, **self._recipe.files, CONFIG: self._text}
        run_files.write_record(self._folder, StoredFiles(files, earlier))

    def _earlier_configs(self, resumed: StoredFiles) -> dict[int, str]:
        """The run's earlier configs, by the last step that each was used for.

        A resume from an older checkpoint drops those of the steps that it takes again.
        """
        step = self._first_step
        earlier = {until: text for until, text in resumed.earlier.items() if until < step}
        later = [until for until in resumed.earlier if until >= step]
        last = resumed.earlier[min(later)] if later else resumed.files[CONFIG]
        if step and (changed := self._changes_from(last)):
            earlier[step] = last
            if later and min(later) > step:
                logger.warning(
                    "What was changed at step %d now holds from step %d, where the run goes on: %s",
                    *(min(later), step, "; ".join(changed.values())),
                )
        return earlier

    def _changes_from(self, text: str) -> dict[str, str]:
        return changes.by_key(parse_stored(text, self._folder), self._config)
