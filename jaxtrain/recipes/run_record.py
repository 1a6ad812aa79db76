"""Keeps a run's config and files in its folder, and its data's hashes in its checkpoints."""

from typing import Any

from jaxtrain.config import yaml_text
from jaxtrain.config.changes import compare
from jaxtrain.config.schema import Config
from jaxtrain.config.sources import as_plain, read_stored
from jaxtrain.recipes import same_data
from jaxtrain.recipes.recipe import Recipe
from jaxtrain.storage import as_path
from jaxtrain.training.callbacks.callback import Callback
from jaxtrain.training.run_folder import write_file
from jaxtrain.training.trainer import Trainer


class RunRecord(Callback):
    """Writes only once the folder is locked and the resume is accepted."""

    def __init__(self, config: Config, recipe: Recipe) -> None:
        self._config, self._recipe = config, recipe
        self._text = yaml_text.dump(as_plain(config))

    def on_load_checkpoint(self, trainer: Trainer, state: Any) -> None:
        same_data.check_resume(self._config, self._recipe, state)

    def on_train_begin(self, trainer: Trainer) -> None:
        if trainer.is_main_process:
            self._keep_earlier_config(trainer.step)
            for name, text in {**self._recipe.files, "config.yaml": self._text}.items():
                write_file(as_path(self._config.run_dir) / name, text)
        if trainer.step == 0:
            trainer.log_text("config", self._text)

    def _keep_earlier_config(self, step: int) -> None:
        """The steps so far were trained under it, whatever the run is told from now on."""
        folder = as_path(self._config.run_dir)
        kept = folder / f"config-until-{step}.yaml"
        if step and (folder / "config.yaml").exists() and not kept.exists():
            earlier = read_stored(folder)
            if compare(earlier, self._config):
                write_file(kept, yaml_text.dump(as_plain(earlier)))

    def on_save_checkpoint(self, trainer: Trainer) -> dict[str, str | None]:
        return dict(same_data.to_store(self._recipe))
