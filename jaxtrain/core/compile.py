"""The steps compiled: `jit`, buffer donation and sharding around the pure functions."""

import contextlib
import functools
import warnings
from collections.abc import Callable
from concurrent import futures
from typing import Any

import jax
import numpy as np
from jax._src.core import trace_state_clean
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.typing import DTypeLike

from jaxtrain.core import step as pure
from jaxtrain.core import tuning
from jaxtrain.core.custom_step import StepFn, custom_step, ignoring_lr_scale
from jaxtrain.core.loss import Batch, LossFn, is_scalar, metric_names
from jaxtrain.core.model_def import Parts, cast_floats, named_leaves
from jaxtrain.core.packing import pack
from jaxtrain.core.placement import (
    array_form,
    is_plain,
    needs_no_placing,
    place_batch,
    place_plain_batch,
    without_text,
)
from jaxtrain.core.sharding import mesh_of, shard_state, state_shardings, use_mesh
from jaxtrain.core.state import TrainState, check_state
from jaxtrain.core.states import States, check_states
from jaxtrain.core.step import Gradients, Metrics
from jaxtrain.core.target import shapes_of

_MANY_SHAPES = 12


class _CompiledStep:
    """What the compiled steps share: they place their inputs, and explain common mistakes."""

    def __init__(
        self, loss_fn: LossFn, mesh: Mesh | None, dtype: DTypeLike | None, *, train: bool
    ) -> None:
        self._loss_fn, self._mesh, self._dtype, self._train = loss_fn, mesh, dtype, train
        self._result: Any = None
        self._shapes: set[tuple] = set()
        self._ready_forms: set[tuple] = set()  # Such batches go to `jit` as they are.

    def metric_names(self, state: TrainState, batch: Batch) -> list[str]:
        """The names of the loss's own metrics, found without computing anything."""
        return metric_names(self._abstract_result(state, without_text(batch)))

    def _abstract_result(self, state: TrainState, batch: Batch) -> Any:
        def result(state: TrainState, batch: Batch) -> Any:
            params, frozen = cast_floats((state.params, state.frozen), self._dtype)
            parts = Parts(params, frozen, state.model_state)
            key = jax.random.key(0)
            return pure.call_loss(state, parts, batch, key, self._loss_fn, train=self._train)[1]

        if self._result is None:
            self._result = shapes_of(result, state, batch)
        return self._result

    def _is_maskable(self, state: TrainState, batch: Batch) -> bool:
        return not is_scalar(self._abstract_result(state, batch))

    def _place_state(self, state: TrainState) -> tuple[TrainState, Mesh | None]:
        check_state(state)
        if isinstance(state.step, jax.core.Tracer):
            return state, None
        mesh = self._mesh or mesh_of(state)
        scalars = (state.step, state.lr_scale, state.skip_streak)
        on_mesh = all(getattr(getattr(x, "sharding", None), "mesh", None) == mesh for x in scalars)
        if mesh is not None and not on_mesh:
            state = shard_state(state, mesh)
        return state, mesh

    def _place(self, state: TrainState, batch: Batch) -> tuple[TrainState, Batch, Mesh | None]:
        state, mesh = self._place_state(state)
        form = array_form(batch)
        if (mesh, form) in self._ready_forms:
            return state, batch, mesh
        if mesh is not None and form and is_plain(batch, mesh):
            maskable = self._is_maskable(state, batch)
            if maskable and needs_no_placing(batch, mesh) and len(self._shapes) <= _MANY_SHAPES:
                self._ready_forms.add((mesh, form))
            batch = place_plain_batch(batch, mesh, maskable=maskable)
        else:
            batch = jax.tree.map(_as_array, without_text(batch))
            batch = place_batch(batch, mesh, maskable=self._is_maskable(state, batch))
        shapes = tuple(map(np.shape, jax.tree.leaves(batch)))
        if shapes not in self._shapes and len(self._shapes) <= _MANY_SHAPES:
            self._shapes.add(shapes)
            if len(self._shapes) == _MANY_SHAPES:
                latest = {name: np.shape(leaf) for name, leaf in named_leaves(batch).items()}
                warnings.warn(
                    f"The step has been compiled for {_MANY_SHAPES} batch shapes, the latest "
                    f"{latest}. Pad to a few lengths, for example with TaskLoader(pad_to=...).",
                    stacklevel=3,
                )
        return state, batch, mesh


def _as_array(leaf: Any) -> Any:
    """Converts tensors, such as those of a PyTorch DataLoader."""
    return leaf.numpy() if hasattr(leaf, "numpy") else leaf


class TrainStep(_CompiledStep):
    """`train_step`, compiled whole and as its two halves. See `make_train_step`.

    With `packed` and `per_row`, the metrics' `rows` is a `Packed` table for the trainer's meter.
    """

    def __init__(
        self, loss_fn: LossFn, mesh: Mesh | None, donate: bool, packed: bool = False, **options: Any
    ) -> None:
        super().__init__(loss_fn, mesh, options["compute_dtype"], train=True)
        self.loss_fn = options["loss_fn"] = loss_fn
        self.accumulation: int = options["accumulation"]
        self._whole = _jit(functools.partial(pure.train_step, **options), donate, packed)
        self._first_half = _jit(functools.partial(pure.compute_gradients, **options), False)
        self._second_half = _jit(pure.apply_gradients, donate, packed)
        self._compiling: futures.Future | None = None

    def compile_ahead(self, state: TrainState, batch: Batch) -> None:
        """Traces the step, and compiles it in a thread. The state may hold bare shapes.

        The first call waits for that, and finds the program in JAX's caches. It also raises any
        error again, where the trainer's hooks can see it.
        """
        with contextlib.suppress(Exception):
            lowered = self.trace(state, batch).lower()
            pool = futures.ThreadPoolExecutor(1, "jaxtrain-compile")
            self._compiling = pool.submit(lowered.compile)
            pool.shutdown(wait=False)

    def __call__(self, state: TrainState, batch: Batch) -> tuple[TrainState, Metrics]:
        if self._compiling is not None:
            futures.wait([self._compiling])
            self._compiling = None
        state, batch, mesh = self._place(state, batch)
        return tuning.finished_on_cpus(self._whole()(mesh, state, batch), mesh)

    def compute_gradients(self, state: TrainState, batch: Batch) -> Gradients:
        """Computes the gradients, as the first half of a step. It donates nothing."""
        state, batch, mesh = self._place(state, batch)
        return tuning.finished_on_cpus(self._first_half()(mesh, state, batch), mesh)

    def apply_gradients(
        self, state: TrainState, gradients: Gradients
    ) -> tuple[TrainState, Metrics]:
        """The second half. It donates the state, and not the gradients."""
        state, mesh = self._place_state(state)
        return tuning.finished_on_cpus(self._second_half()(mesh, state, gradients), mesh)

    def trace(self, state: TrainState, batch: Batch) -> Any:
        """The whole step traced and not run, to `.lower()` it or read its costs."""
        state, batch, mesh = self._place(state, batch)
        return self._whole().trace(mesh, state, batch)


class CustomStep(_CompiledStep):
    """A user's `step_fn`, compiled for the trainer, which keeps the states on `mesh`."""

    def __init__(self, step_fn: StepFn, mesh: Mesh) -> None:
        super().__init__(step_fn, mesh, None, train=True)
        self._step_fn = step_fn
        self._whole = _jit(functools.partial(custom_step, step_fn=step_fn), True, packed=True)

    def __call__(self, states: States, batch: Batch) -> tuple[States, Metrics]:
        states, batch, mesh = self._place(states, batch)
        return tuning.finished_on_cpus(self._whole()(mesh, states, batch), mesh)

    def metric_names(self, state: States, batch: Batch) -> list[str]:
        """The names of all that is logged of the step, `loss` too if it has one."""
        states, batch, mesh = self._place(state, batch)
        metrics = self._whole().eval_shape(mesh, states, batch)[1]
        return sorted(metrics.keys() - {"weight", "skipped", "skip_streak", "rows"})

    def ignoring_lr_scale(self, states: States, batch: Batch) -> list[str]:
        """The names of the states whose `lr_scale` has no effect."""
        states, batch, _ = self._place(states, batch)
        return ignoring_lr_scale(states, batch, self._step_fn)

    def _is_maskable(self, state: States, batch: Batch) -> bool:
        return False  # Nothing says that the step masks padding, so it gets none.

    def _place_state(self, state: States) -> tuple[States, Mesh | None]:
        check_states(state)
        return state, self._mesh


class EvalStep(_CompiledStep):
    """`eval_step`, compiled. See `make_eval_step`."""

    def __init__(self, loss_fn: LossFn, mesh: Mesh | None, **options: Any) -> None:
        super().__init__(loss_fn, mesh, options["compute_dtype"], train=False)
        self.accumulation: int = options["accumulation"]
        self._step = _jit(functools.partial(pure.eval_step, loss_fn=loss_fn, **options), False)

    def __call__(self, state: TrainState, batch: Batch, index: int = 0) -> Metrics:
        state, batch, mesh = self._place(state, batch)
        return tuning.finished_on_cpus(self._step()(mesh, state, batch, index), mesh)

    def trace(self, state: TrainState, batch: Batch) -> Any:
        """The step traced and not run, as `TrainStep.trace`."""
        state, batch, mesh = self._place(state, batch)
        return self._step().trace(mesh, state, batch, 0)


def make_train_step(
    loss_fn: LossFn,
    accumulation: int = 1,
    *,
    mesh: Mesh | None = None,
    compute_dtype: DTypeLike | None = None,
    donate: bool = True,
    per_row: bool = False,
) -> TrainStep:
    """Compiles `train_step` into `step(state, batch) -> (state, metrics)`.

    The state passed in is donated: its arrays are gone after the call, unless `donate` is False.
    The state and the rows are laid out on `mesh`, by default the one that the state is on.
    With several processes, each passes its own rows. String fields stay on the host.
    """
    options = {"accumulation": accumulation, "compute_dtype": compute_dtype, "per_row": per_row}
    return TrainStep(loss_fn, mesh, donate, packed=False, **options)


def make_eval_step(
    loss_fn: LossFn,
    accumulation: int = 1,
    *,
    mesh: Mesh | None = None,
    compute_dtype: DTypeLike | None = None,
    per_row: bool = False,
) -> EvalStep:
    """Compiles `eval_step` into `step(state, batch, index=0) -> metrics`."""
    options = {"accumulation": accumulation, "compute_dtype": compute_dtype, "per_row": per_row}
    return EvalStep(loss_fn, mesh, **options)


def loop_steps(
    loss_fn: LossFn, mesh: Mesh, accumulation: int, compute_dtype: DTypeLike | None
) -> tuple[TrainStep, EvalStep]:
    """The two steps as the trainer runs them, and so as a plan must compile them."""
    options = {"accumulation": accumulation, "compute_dtype": compute_dtype, "per_row": True}
    train = TrainStep(loss_fn, mesh, donate=True, packed=True, **options)
    return train, EvalStep(loss_fn, mesh, **options)


def _jit(function: Callable[..., Any], donate: bool, packed: bool = False) -> Callable[[], Any]:
    """A getter of `function(state, ...)` as a jitted function of `(mesh, state, ...)`."""

    def call(state: TrainState, *arguments: Any) -> Any:
        if not packed:
            return function(state, *arguments)
        state, metrics = function(state, *arguments)
        return state, {**metrics, "rows": pack(metrics)}

    def on_mesh(mesh: Mesh | None, state: TrainState, *arguments: Any) -> Any:
        if mesh is None:
            return call(state, *arguments)
        with use_mesh(mesh):
            return _pin(call(state, *arguments), state_shardings(state, mesh), mesh)

    on_mesh.__name__ = getattr(function, "func", function).__name__
    donated = (1,) if donate else ()
    jit = functools.partial(jax.jit, on_mesh, static_argnums=0, donate_argnums=donated)
    outermost = functools.cache(lambda: jit(compiler_options=tuning.compiler_options() or None))
    nested = jit()  # JAX refuses options within a user's own `jit` or `scan`.
    return lambda: outermost() if trace_state_clean() else nested


def _pin(result: Any, layout: TrainState, mesh: Mesh) -> Any:
    """Keeps the state's layout from step to step, and gives every process all of the metrics."""
    # One process can read its metrics wherever they lie, and gathering them makes devices wait.
    whole = NamedSharding(mesh, PartitionSpec()) if mesh.is_multi_process else None
    shardings: Any = whole
    if isinstance(result, Gradients):
        shardings = Gradients(layout.params, layout.model_state, whole)  # type: ignore[arg-type]
    elif isinstance(result, tuple):
        shardings = (layout, whole)

    def pin(sharding: Any, part: Any) -> Any:
        return part if sharding is None else jax.lax.with_sharding_constraint(part, sharding)

    return jax.tree.map(pin, shardings, result, is_leaf=lambda node: node is None)


def create_sharded(create: Callable[[], TrainState], mesh: Mesh) -> TrainState:
    """Runs `create` so that each device only ever holds its own part of the state."""

    def placed() -> TrainState:
        with use_mesh(mesh):
            state = create()
        return jax.lax.with_sharding_constraint(state, state_shardings(state, mesh))

    options = tuning.compiler_options() if trace_state_clean() else None
    return shard_state(jax.jit(placed, compiler_options=options or None)(), mesh)
