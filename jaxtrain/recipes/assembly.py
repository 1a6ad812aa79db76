"""From a config and its recipe to a `Trainer`. The same for every recipe."""

import functools
import inspect
import logging
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.sharding import Mesh

from jaxtrain.config.schema import Config
from jaxtrain.config.targets import call_target, import_target
from jaxtrain.core import target
from jaxtrain.core.compile import create_sharded, loop_steps
from jaxtrain.core.model_def import cast_floats
from jaxtrain.core.optimizers import optimizer
from jaxtrain.core.sharding import bare_state, check_batch_size, use_mesh
from jaxtrain.core.state import TrainState
from jaxtrain.data.loader.loader import TaskLoader
from jaxtrain.data.loader.seeding import seed_globals
from jaxtrain.errors import ConfigError
from jaxtrain.recipes import same_data
from jaxtrain.recipes.origins import is_resume
from jaxtrain.recipes.recipe import LOADER_KEYS, Recipe, has_validation, is_loader
from jaxtrain.recipes.run_record import RunRecord
from jaxtrain.training.callbacks.callback import Callback
from jaxtrain.training.callbacks.defaults import default_callbacks
from jaxtrain.training.callbacks.handler import uses_gradients
from jaxtrain.training.devices import data_parallel_mesh
from jaxtrain.training.iterables.loader import ENDLESS, Loader, as_loader
from jaxtrain.training.trackers.logger import TrackerLogger
from jaxtrain.training.trainer import Trainer

logger = logging.getLogger(__name__)


def make_trainer(config: Config, recipe: Recipe, mesh: Mesh, accumulation: int) -> Trainer:
    """A trainer with the config's callbacks, whose state was created on `mesh`."""
    loader = train_loader(config, recipe)
    if is_loader(recipe.tasks) and config.mesh == Config().mesh:
        mesh = data_parallel_mesh(loader.batch_size, accumulation)
    check_batch_size(loader.batch_size, accumulation, mesh)
    config = _with_sparse_intervals(with_schedule_lengths(config, len(loader)), len(loader))
    _tell_of_floor(config, len(loader))
    callbacks, is_validated = _callbacks(config, recipe), has_validation(recipe)
    step = step_arguments(config, recipe, accumulation)
    if recipe.step_fn:
        step["step_fn"] = _bound_step(config, recipe, accumulation)
    with use_mesh(mesh):
        bare = bare_state(functools.partial(initial_state, config, recipe), mesh)
    early_step = None
    if _can_compile_ahead(config, recipe, callbacks):
        early_step, _ = loop_steps(recipe.loss_fn, mesh, **step)
        early_step.compile_ahead(bare, loader.batch(0))
    trainer = Trainer(
        first_state(config, recipe, mesh, bare),
        recipe.loss_fn if is_validated or not recipe.step_fn else None,
        loader,
        val_loader(config, recipe) if is_validated else None,
        callbacks,
        config.run_dir,
        mesh=mesh,
        predict_fn=recipe.predict_fn,
        metrics=recipe.metrics,
        perplexity=recipe.perplexity,
        batch_fn=recipe.batch_fn,
        batch_shapes_fn=recipe.batch_shapes_fn,
        config=config,
        **step,
        **config.train.model_dump(include={"log_every", "eval_every", "max_skipped"}),
    )
    trainer.train_step = early_step or trainer.train_step
    return trainer


def _can_compile_ahead(config: Config, recipe: Recipe, callbacks: list[Callback]) -> bool:
    """Whether the first step's program is known before the weights load and validation is tried."""
    if recipe.step_fn or recipe.batch_fn or is_loader(recipe.tasks) or is_resume(config.run_dir):
        return False
    return jax.process_count() == 1 and not uses_gradients(callbacks)


def step_arguments(config: Config, recipe: Recipe, accumulation: int) -> dict[str, Any]:
    """A `Trainer`'s `accumulation` and `compute_dtype`. It takes none beside a `step_fn`."""
    if recipe.step_fn:
        return {}
    return {"accumulation": accumulation, "compute_dtype": compute_dtype(config)}


def _bound_step(config: Config, recipe: Recipe, accumulation: int) -> Any:
    """The recipe's `step_fn`, with those of the config's settings that it takes."""
    assert recipe.step_fn is not None
    taken = inspect.signature(recipe.step_fn).parameters
    asked = {
        "accumulation": ("accumulation", accumulation > 1),
        "compute_dtype": ("precision", config.train.precision in ("bfloat16", "bf16")),
    }
    for name, (key, is_set) in asked.items():
        if is_set and name not in taken:
            raise ConfigError(
                f"train.{key} cannot reach into the recipe's step_fn. Give that a parameter {name} "
                "and pass it to jaxtrain.train_step, or leave the key out."
            )
    values = {"accumulation": accumulation, "compute_dtype": compute_dtype(config)}
    return functools.partial(recipe.step_fn, **{n: x for n, x in values.items() if n in taken})


def train_loader(config: Config, recipe: Recipe) -> Loader:
    """The recipe's own loader, or its tasks, mixed as the config says."""
    if is_loader(recipe.tasks):
        seed_globals(config.seed, 1)  # The recipe may only now have imported PyTorch.
        return as_loader(recipe.tasks)
    data = config.data
    names = recipe.tasks if isinstance(recipe.tasks, Mapping) else ()
    options = data.model_dump(include=set(LOADER_KEYS))
    options["weights"] = {name: task.weight for name, task in data.tasks.items() if name in names}
    options |= recipe.loader_options
    return TaskLoader(recipe.tasks, data.batch_size, seed=config.seed, **options)


def val_loader(config: Config, recipe: Recipe) -> Any:
    """The recipe's own loaders for evaluation, or one that collates as the training loader does."""
    if is_loader(tasks := recipe.val_tasks):
        return tasks
    shared = recipe.loader_options.keys() & {"collate_fn", "pad_to", "pad_value"}
    return TaskLoader(
        tasks, config.data.batch_size, **{k: recipe.loader_options[k] for k in shared}
    )


def total_steps(config: Config, steps_per_epoch: int) -> int:
    """The run's length in steps."""
    if steps_per_epoch == ENDLESS and not config.train.steps:
        raise ConfigError(
            "The recipe's loader has no length, so it has no epochs. Set train.steps."
        )
    return config.train.steps or (config.train.epochs or 1) * steps_per_epoch


def with_schedule_lengths(config: Config, steps_per_epoch: int) -> Config:
    """Fixes the schedule's lengths, so that extending the run later never lifts the rate."""
    settings, steps = config.optimizer, total_steps(config, steps_per_epoch)
    decay_steps = settings.decay_steps or steps
    if settings.schedule != "constant" and steps > decay_steps and not _final_ratio(config):
        raise ConfigError(
            f"The learning rate reaches 0 at step {decay_steps} (optimizer.decay_steps), so the "
            f"steps from there to {steps} would learn nothing. Set optimizer.decay_steps={steps} "
            "to stretch the schedule, or optimizer.min_lr_ratio above 0."
        )
    warmup = settings.warmup_steps
    if warmup is None:
        warmup = 0 if settings.schedule == "constant" else min(decay_steps // 20, 1000)
    return config.changed(optimizer={"decay_steps": decay_steps, "warmup_steps": warmup})


def _with_sparse_intervals(config: Config, steps_per_epoch: int) -> Config:
    """A run of very many epochs evaluates and saves about 20 times, and not after each."""
    epochs = total_steps(config, steps_per_epoch) // steps_per_epoch
    if epochs <= 50:
        return config
    every = f"{epochs // 20} epochs"
    return config.with_defaults(train={"eval_every": every}, checkpoint={"every": every})


def _tell_of_floor(config: Config, steps_per_epoch: int) -> None:
    floor_from = config.optimizer.decay_steps or 0
    if (
        config.optimizer.schedule != "constant"
        and total_steps(config, steps_per_epoch) > floor_from
    ):
        logger.info("From step %d (optimizer.decay_steps) the rate stays at its floor.", floor_from)


def _final_ratio(config: Config) -> float:
    ratio = config.optimizer.min_lr_ratio
    return (0.1 if config.optimizer.schedule == "cosine" else 0.0) if ratio is None else ratio


def initial_state(config: Config, recipe: Recipe) -> TrainState:
    """The state at step 0, of a config whose schedule has been worked out."""
    settings = config.optimizer.model_dump(exclude={"min_lr_ratio"})
    tx: optax.GradientTransformation = optimizer(
        min_lr=settings["lr"] * _final_ratio(config), **settings
    )
    # Steps fold 0 and 1 into the seed's key; the initial weights must not share those streams.
    key = jax.random.fold_in(jax.random.key(config.seed), 2)
    state = TrainState.create(
        recipe.init_model(key),
        tx,
        seed=config.seed,
        ema_decay=config.train.ema_decay,
        ema_warmup=config.train.ema_warmup,
        trainable=recipe.trainable,
        freeze=config.model.freeze,
    )
    frozen = jax.tree.map(functools.partial(_as_frozen, config), state.frozen)
    if config.model.frozen_dtype and "reference" in frozen and not same_data.is_format_2(config):
        frozen["reference"] = state.frozen["reference"]  # It must equal the trained weights.
    return state.replace(frozen=frozen)


def _as_frozen(config: Config, array: jax.Array) -> jax.Array:
    """A frozen array in the dtype that `model.frozen_dtype` stores it in."""
    model = config.model
    # Vectors are small, and Qwen3.5 keeps some in float32. A plain model's are still rounded under
    # bfloat16, because existing checkpoints hold them so.
    is_exact = array.ndim < 2 and (model.variant or model.frozen_dtype == "nf4")
    return cast_floats(array, "bfloat16" if model.frozen_dtype and not is_exact else None)


def first_state(config: Config, recipe: Recipe, mesh: Mesh, bare: TrainState) -> TrainState:
    """The `initial_state` on `mesh`. In a new run, it has been through the `pretrained_fn`.

    `bare` is that state as shapes alone. Both share one optimizer object, so that a step compiled
    for `bare` is reused.
    """

    def create() -> TrainState:
        return initial_state(config, recipe).replace(tx=bare.tx)

    if not config.model.pretrained or recipe.pretrained_fn is None or is_resume(config.run_dir):
        return create_sharded(create, mesh)
    # Drawing weights takes long to compile, so frozen ones are only drawn if nothing replaces them.
    state = create_sharded(lambda: create().replace(frozen=None), mesh)
    state = state.replace(frozen=bare.frozen)
    state = recipe.pretrained_fn(state, str(config.model.pretrained))
    if all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(state.frozen)):
        return state

    def fill(given: Any, drawn: jax.Array) -> Any:
        return drawn if isinstance(given, jax.ShapeDtypeStruct) else given

    drawn = create_sharded(create, mesh).frozen
    return state.replace(frozen=jax.tree.map(fill, state.frozen, drawn))


def compute_dtype(config: Config) -> Any:
    """The dtype in which the config's loss gets the parameters; None if all are float32 already."""
    precision = config.train.precision
    if precision == "auto":
        precision = "bfloat16" if target.current().has_bfloat16 else "float32"
    if precision in ("bfloat16", "bf16"):
        return jnp.bfloat16
    return jnp.float32 if config.model.frozen_dtype else None


def _callbacks(config: Config, recipe: Recipe) -> list[Callback]:
    own = list(recipe.callbacks)
    for number, entry in enumerate(config.callbacks):
        arguments = {key: value for key, value in entry.items() if key != "target"}
        for key, value in arguments.items():
            if key.endswith("_fn") and isinstance(value, str):
                arguments[key] = import_target(value, f"callbacks.{number}.{key}")
        own.append(call_target(entry["target"], f"callbacks.{number}", arguments=arguments))
    samples = None
    if recipe.sample_fn and config.samples.every:
        samples = config.samples.model_dump(include={"every", "count"})
        prompts = config.samples.prompts or recipe.prompts
        samples |= {"sample_fn": recipe.sample_fn, "prompts": prompts, "seed": config.seed}
        samples["sample_dir"] = config.samples.dir
    defaults = default_callbacks(
        checkpoint=config.checkpoint.model_dump(),
        early_stopping=config.early_stopping.model_dump() if config.early_stopping else None,
        samples=samples,
        tensorboard=config.train.tensorboard,
        progress_bar=config.train.progress_bar,
    )
    trackers = map(TrackerLogger, dict.fromkeys(config.train.trackers))
    return [RunRecord(config, recipe), *defaults, *own, *trackers]
