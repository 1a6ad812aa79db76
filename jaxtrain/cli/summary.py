"""What `jaxtrain train` says at its end: where the results are, and what to type next."""

import importlib.util
import shlex

from jaxtrain.config.schema import Config
from jaxtrain.errors import one_line
from jaxtrain.recipes.recipe import Recipe, has_validation
from jaxtrain.storage.paths import as_path
from jaxtrain.training.callbacks.model_checkpoint import ModelCheckpoint
from jaxtrain.training.trainer import Trainer


def closing_summary(config: Config, recipe: Recipe, trainer: Trainer) -> list[str]:
    """The lines for a run whose `fit` has returned."""
    loss = trainer.val_results.get("val/loss")
    figure = "" if loss is None else f", val/loss {loss:.4f}"
    ending = "stopped early" if trainer.step < trainer.total_steps else "is finished"
    lines = [f"The run {ending} at step {trainer.step}{figure}: {config.run_dir}"]

    source, saver = shlex.quote(config.run_dir), trainer.callbacks.of_type(ModelCheckpoint)[0]
    places = ["metrics.jsonl", "checkpoints/"]
    if recipe.sample_fn and config.samples.every:
        places.append(config.samples.dir or "samples/")
    lines.append(f"  Results: {', '.join(places)}")
    if config.train.tensorboard:
        folder = shlex.quote(str(as_path(config.run_dir) / "tensorboard"))
        lines.append(f"  Curves: tensorboard --logdir {folder}")
        if importlib.util.find_spec("tensorboard") is None:
            lines.append('  Viewer: pip install "jaxtrain[tensorboard]"')
    is_past_best = saver.is_past_best(trainer)
    if saver.best_steps and saver.best is not None:
        lines.append(f"  Best: step {saver.best_steps[0]}, with {saver.monitor} {saver.best:.4f}")
    if "reward" in str(saver.monitor) and loss is None:
        pass  # A run that learns from rewards has no loss to judge overfitting by.
    elif not has_validation(recipe):
        lines.append("  Overfitting: unknown, as there is no validation data")
    elif is_past_best:
        lines.append(f"  Overfitting: likely; {saver.monitor} ended clearly worse than its best")
    elif saver.monitor in trainer.val_results:
        lines.append(f"  Overfitting: no sign; {saver.monitor} ended at or near its best")
    lines.append(f"  Next: {_next_command(recipe, source)}")
    return [one_line(line) for line in lines]


def _next_command(recipe: Recipe, source: str) -> str:
    if recipe.sample_fn is None:
        return f"jaxtrain eval {source}{'' if has_validation(recipe) else ' --data PATH'}"
    return f"jaxtrain generate {source} {getattr(recipe.sample_fn, 'usage', '')}".rstrip()
