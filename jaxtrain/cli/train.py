"""`jaxtrain train`."""

import argparse
import logging
from typing import TYPE_CHECKING

from jaxtrain.cli import interrupts, runtime, settings
from jaxtrain.config.schema import Config
from jaxtrain.recipes.origins import is_resume
from jaxtrain.training.determinism import make_repeatable

if TYPE_CHECKING:
    from jaxtrain.recipes.recipe import Recipe
    from jaxtrain.training.trainer import Trainer

logger = logging.getLogger(__name__)


def run(arguments: argparse.Namespace) -> None:
    """Trains to the config's length, and prints a summary."""
    runtime.collect_garbage_rarely()
    config = runtime.tune_cpu(settings.training_config(arguments))
    if config.train.deterministic:
        make_repeatable()
    runtime.set_matmul_precision(config)
    runtime.start_jax()
    # Imported only now, so that a wrong config is reported without waiting for JAX.
    from jaxtrain.cli.summary import closing_summary
    from jaxtrain.core import kernel_choices
    from jaxtrain.core.memory import memory_advice
    from jaxtrain.core.sharding import make_mesh
    from jaxtrain.recipes import assembly, fitting, loading
    from jaxtrain.recipes.building import make_recipe, warn_of_unread_keys
    from jaxtrain.recipes.run_record import RunRecord

    mesh = make_mesh(**config.mesh.model_dump())
    config, recipe = make_recipe(config)
    warn_of_unread_keys(config, recipe)
    kernel_choices.begin_run(deterministic=config.train.deterministic)
    with memory_advice():
        accumulation, recipe = fitting.choose_accumulation(config, recipe, mesh)
        trainer = assembly.make_trainer(config, recipe, mesh, accumulation)
    _announce(config, recipe, trainer, accumulation)
    if config.model.pretrained and not is_resume(config.run_dir):
        loading.start_from(trainer, config, recipe)

    with interrupts.exit_on_second_interrupt():
        trainer.fit(steps=config.train.steps, epochs=config.train.epochs)
    for record in trainer.callbacks.of_type(RunRecord):
        record.report_unused_changes(trainer)
    if trainer.is_main_process:
        print("\n".join(closing_summary(config, recipe, trainer)))


def _announce(config: Config, recipe: "Recipe", trainer: "Trainer", accumulation: int) -> None:
    import numpy as np

    from jaxtrain.data.loader.loader import TaskLoader
    from jaxtrain.recipes.assembly import compute_dtype
    from jaxtrain.training.iterables.loader import ENDLESS

    devices = trainer.mesh.devices
    precision = np.dtype(compute_dtype(config) or "float32").name
    if config.train.precision == "tf32" and devices.flat[0].platform != "cpu":
        precision += " with TF32 products"
    logger.info("Devices: %d x %s, in %s", devices.size, devices.flat[0].device_kind, precision)
    trained, frozen = trainer.state.sizes().values()
    logger.info(
        "Model: %s parameters%s", f"{trained:,}", f", and {frozen:,} frozen" if frozen else ""
    )
    for line in recipe.summary:
        logger.info("Data: %s", line)
    loader = trainer.loader
    rows = f" of {loader.sampler.total_rows:,}" if isinstance(loader, TaskLoader) else ""
    epoch = "" if len(loader) == ENDLESS else f"; {len(loader):,} steps an epoch"
    logger.info(
        "Batches: %d%s rows a step, in %d microbatch(es)%s",
        loader.batch_size,
        rows,
        accumulation,
        epoch,
    )
