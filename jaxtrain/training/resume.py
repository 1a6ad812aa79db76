"""What a checkpoint must hold for a run to go on exactly, and the hooks around saving it."""

import dataclasses
from pathlib import Path
from typing import Any

from jaxtrain.core import kernel_choices
from jaxtrain.data.loader.content import is_other
from jaxtrain.errors import ConfigError
from jaxtrain.training.callbacks.model_checkpoint import ModelCheckpoint
from jaxtrain.training.checkpoints import checkpoint, plain_data
from jaxtrain.training.checkpoints.saver import Saver
from jaxtrain.training.checkpoints.writer import Retention
from jaxtrain.training.iterables.loader import IterableLoader, Loader
from jaxtrain.training.progress import Progress
from jaxtrain.training.run import Run


def describe_run(run: Run, loader: Loader) -> dict[str, Any]:
    """The JSON part of a checkpoint. It fires the saving hooks, which may replace `run.state`."""
    callback_states = run.callbacks.collect_state()
    run.callbacks.fire("on_save_model")
    position = loader.position(run.progress.step) if isinstance(loader, IterableLoader) else None
    return {
        "step": run.progress.step,
        "progress": dataclasses.asdict(run.progress),
        "loader": loader.describe() | ({"position": position} if position else {}),
        "content": loader.content,
        "results": plain_data.encode([run.epoch_metrics, run.val_results]),
        "callbacks": callback_states,
        "kernels": dict(kernel_choices.kept),
    }


def save_run(run: Run, loader: Loader, saver: Saver, *, prune: bool = True) -> None:
    """Starts a checkpoint in the run folder, if any. What any `ModelCheckpoint` keeps is kept."""
    run.save_requested = run.save_is_due = False
    if saver.run_dir is None:
        return
    policies = run.callbacks.of_type(ModelCheckpoint)
    for policy in policies:
        policy.note_save(run.progress.step)
    info = describe_run(run, loader) | {"best": policies[0].best_steps}
    retention = Retention(
        keep_last=max(policy.keep_last for policy in policies),
        steps={step for policy in policies for step in policy.kept_steps},
    )
    saver.save(run.state, info, retention if prune else None)


def restore_run(run: Run, loader: Loader, folder: Path) -> None:
    """Puts `run` where a checkpoint was taken, unless `loader` would give other batches."""
    info = checkpoint.read_info(folder)
    if "progress" not in info:
        raise ConfigError(f"{folder} holds weights alone. Load it with load_model.")
    if ("position" in info["loader"]) != isinstance(loader, IterableLoader):
        differences = ["Only one of the two loaders is a TaskLoader."]
    else:
        differences = loader.differences(info["loader"], info["step"])
    if not differences and any(map(is_other, loader.content, info.get("content", ()))):
        differences = ["The rows hold other values."]
    if differences:
        raise ConfigError(
            "\n  ".join([f"{folder} was trained on other batches:", *differences])
            + "\nTo change these, start a new run from its weights: choose another run_dir, "
            "and set model.pretrained to this run or call trainer.load_model."
        )
    run.replace_state(checkpoint.restore(folder, run.state))
    if isinstance(loader, IterableLoader):
        loader.restore(info["loader"]["position"])
    kernel_choices.restore(info.get("kernels", {}))
    run.progress = Progress.from_dict(info["progress"])
    run.epoch, run.batch_idx = divmod(max(run.progress.step - 1, 0), len(loader))
    run.epoch_metrics, run.val_results = plain_data.decode(info["results"])
    run.save_requested = run.save_is_due = False
    run.callbacks.fire("on_load_model")
    run.callbacks.restore_state(info["callbacks"])
