"""The training and evaluation steps: pure functions of a state and a batch."""

import functools
import inspect
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import DTypeLike

from jaxtrain.core.accumulation import accumulate, map_microbatches
from jaxtrain.core.loss import Batch, LossFn, RowSums, to_sums
from jaxtrain.core.model_def import Parts, Tree, cast_floats
from jaxtrain.core.optimizers import logged_rates
from jaxtrain.core.stacking import Stacking
from jaxtrain.core.state import TrainState
from jaxtrain.core.tuning import either
from jaxtrain.core.value_fn import NeedsValueFn, ValueFn, missing_value_fn, to_value_fn

Metrics = dict[str, Any]
_TRAINING, _EVALUATION = 0, 1


class Gradients(NamedTuple):
    """What `compute_gradients` hands to `apply_gradients`.

    Attributes:
        grads: the gradient of the batch's mean loss, shaped like `state.params`.
        model_state: the model's state after the forward pass.
        metrics: `loss`, `weight`, `grad_norm` and the loss's own metrics.
    """

    grads: Tree
    model_state: Tree
    metrics: Metrics


def train_step(
    state: TrainState,
    batch: Batch,
    *,
    loss_fn: LossFn,
    accumulation: int = 1,
    compute_dtype: DTypeLike | None = None,
    axis_name: str | None = None,
    per_row: bool = False,
) -> tuple[TrainState, Metrics]:
    """One optimizer step. Works under `jit`, `pmap`, `shard_map`, `vmap` and `scan`.

    Args:
        state: the state before the step.
        batch: a pytree of `[rows, ...]` arrays. Rows whose `task_id` is -1 get no weight.
        loss_fn: `loss_fn(model, batch, key)` gives `[rows]` losses, a scalar mean or a `Loss`,
            alone or with a dict of metrics. If it has a parameter named `train`, that is True
            here and False in evaluation.
        accumulation: how many microbatches the rows are split into, to save memory.
        compute_dtype: the dtype that `loss_fn` gets the parameters in, such as bfloat16.
        axis_name: the `pmap` or `shard_map` axis that the rows are split over.
        per_row: adds the undivided `RowSums` to the metrics, as `rows`.

    Returns:
        The next state, and scalars: `loss`, `weight`, `grad_norm`, `skipped`, `skip_streak`,
        the loss's own metrics, and `lr`, or each group's `lr/GROUP`, if the optimizer tells it.
    """
    gradients_of = functools.partial(
        _stacked_gradients,
        batch=batch,
        loss_fn=loss_fn,
        accumulation=accumulation,
        compute_dtype=compute_dtype,
        axis_name=axis_name,
        per_row=per_row,
    )
    gradients = gradients_of(state)
    try:
        return _apply(state, gradients, _updated)
    except NeedsValueFn:  # The optimizer calls the loss itself, as in a line search.
        value_fn = to_value_fn(lambda params: gradients_of(state.replace(params=params)))
        return _apply(state, gradients, functools.partial(_update, value_fn=value_fn))


def compute_gradients(
    state: TrainState,
    batch: Batch,
    *,
    loss_fn: LossFn,
    accumulation: int = 1,
    compute_dtype: DTypeLike | None = None,
    axis_name: str | None = None,
    per_row: bool = False,
) -> Gradients:
    """The first half of `train_step`, with the same arguments."""
    options = accumulation, compute_dtype, axis_name, per_row
    gradients = _stacked_gradients(state, batch, loss_fn, *options)
    return gradients._replace(grads=Stacking.of(state).unstack(gradients.grads))


def _stacked_gradients(
    state: TrainState,
    batch: Batch,
    loss_fn: LossFn,
    accumulation: int,
    compute_dtype: DTypeLike | None,
    axis_name: str | None,
    per_row: bool,
) -> Gradients:
    """`compute_gradients`, with small gradients joined as `Stacking` does."""
    stack = Stacking.of(state).stack
    step_key = _key(state, _TRAINING, state.step, axis_name)
    params, frozen = cast_floats((state.params, state.frozen), compute_dtype)
    model_state = state.model_state
    if axis_name is not None:
        params, model_state = _per_replica((params, model_state), axis_name)

    def microbatch(model_state: Tree, rows: Batch, index: Any) -> tuple[Tree, Tree, RowSums]:
        def objective(params: Tree) -> tuple[jax.Array, tuple[Tree, RowSums]]:
            key = jax.random.fold_in(step_key, index)
            parts = Parts(params, frozen, model_state)
            model, result = call_loss(state, parts, rows, key, loss_fn, train=True)
            total, sums = to_sums(result, rows)
            # Whatever depends on `params` is the same kind of tracer as they are.
            depends_on_params = type(total) is type(jax.tree.leaves(params)[0])
            if not depends_on_params:
                warnings.warn(
                    "The loss does not depend on the trained parameters, so nothing will learn. "
                    "Compute it with loss_fn's first argument, not with a model from outside.",
                    stacklevel=1,
                )
            changed = state.model_def.split(model).model_state
            return total, (_cast_like(changed, model_state), sums)

        grads, (changed, sums) = jax.grad(objective, has_aux=True)(params)
        grads = stack(_cast_like(grads, state.params))
        # A microbatch or replica of no weight, such as all padding, adds nothing, not even a NaN.
        grads, changed = optax.tree.where(
            sums.sums["loss"][1].sum() == 0,
            (optax.tree.zeros_like(grads), model_state),
            (grads, changed),
        )
        return grads, changed, _without_weightless_loss(sums)

    grads, model_state, sums = accumulate(
        microbatch, stack(params), model_state, batch, accumulation
    )
    if axis_name is not None:
        grads = jax.lax.psum(grads, axis_name)
        model_state = jax.tree.map(lambda x: _same_on_all_replicas(x, axis_name), model_state)
    metrics = _summarize(sums, axis_name, per_row)
    grads = jax.tree.map(lambda grad: _mean(grad, metrics["weight"]), grads)
    return Gradients(grads, model_state, {**metrics, "grad_norm": optax.tree.norm(grads)})


within_one_step = jax.make_user_context(False)
"""On while a `step_fn` is traced, where a later update must not hide that an earlier one failed."""


def apply_gradients(state: TrainState, gradients: Gradients) -> tuple[TrainState, Metrics]:
    """The second half of `train_step`.

    A non-finite loss or gradient, or a batch of no weight, advances `step` and leaves the
    parameters, the model's state, the optimizer and the average as they were.
    """
    grads = Stacking.of(state).stack(gradients.grads)
    return _apply(state, gradients._replace(grads=grads), _updated)


def _apply(
    state: TrainState, gradients: Gradients, update: Callable[..., TrainState]
) -> tuple[TrainState, Metrics]:
    grads, model_state, metrics = gradients
    # The norm is taken again because the caller may have replaced the gradients.
    finite = jnp.isfinite(metrics["loss"] + metrics["weight"] + optax.tree.norm(grads))
    empty = metrics["weight"] == 0
    after_success = state.skip_streak if within_one_step.value else 0
    streak = jnp.where(finite, after_success, state.skip_streak + 1)
    streak = jnp.where(empty, state.skip_streak, streak)

    metrics = {**metrics, "skipped": ~finite & ~empty, "skip_streak": streak}
    stacking = Stacking.of(state)
    # Frozen weights stay out, so that nothing copies them.
    moving = stacking.stack(state.replace(frozen=None, model_state=None))
    moving = moving.replace(model_state=state.model_state)
    arguments = (moving, grads, model_state, metrics["loss"])
    if logged_rates(state.opt_state):
        # A skipped step has a rate too. The compiler drops the rest of this call.
        rates = logged_rates(update(*arguments).opt_state)
        metrics |= {name: rate * state.lr_scale for name, rate in rates.items()}
    moved = stacking.unstack(either(finite & ~empty, update, _unchanged, *arguments))
    return moved.replace(step=state.step + 1, frozen=state.frozen, skip_streak=streak), metrics


def _update(
    state: TrainState,
    grads: Tree,
    model_state: Tree,
    loss: jax.Array,
    value_fn: ValueFn = missing_value_fn,
) -> TrainState:
    tx = optax.with_extra_args_support(state.tx)
    extras = {"step": state.step, "value": loss, "grad": grads, "value_fn": value_fn}
    updates, opt_state = tx.update(grads, state.opt_state, state.params, **extras)
    params = optax.apply_updates(state.params, optax.tree.scale(state.lr_scale, updates))
    opt_state, ema = _cast_like(opt_state, state.opt_state), _average(state, params)
    return state.replace(params=params, model_state=model_state, opt_state=opt_state, ema=ema)


_updated = jax.jit(_update)  # `_apply` calls it twice; under `jit` it is traced once.


def _unchanged(state: TrainState, *_: Any) -> TrainState:
    return state


def eval_step(
    state: TrainState,
    batch: Batch,
    index: int | jax.Array = 0,
    *,
    loss_fn: LossFn,
    accumulation: int = 1,
    compute_dtype: DTypeLike | None = None,
    axis_name: str | None = None,
    per_row: bool = False,
) -> Metrics:
    """The `loss`, `weight` and metrics of a batch: in eval mode, with the EMA if there is one.

    The key depends on the seed and on `index`, the batch's number, and not on the step, so a
    loss that draws noise draws the same at every evaluation. Each microbatch has a key of its own.
    To draw the same whatever `accumulation` is, a loss takes a parameter `eval_microbatches`: it
    then gets that count and the whole batch, to split itself. Other arguments: see `train_step`.
    """
    key = _key(state, _EVALUATION, index, axis_name)
    params = state.params if state.ema is None else state.ema
    params, frozen = cast_floats((params, state.frozen), compute_dtype)
    parts = Parts(params, frozen, state.model_state)
    if accumulation > 1 and "eval_microbatches" in inspect.signature(loss_fn).parameters:
        loss_fn, accumulation = functools.partial(loss_fn, eval_microbatches=accumulation), 1

    def microbatch(rows: Batch, number: Any) -> RowSums:
        own_key = key if accumulation == 1 else jax.random.fold_in(key, number)
        _, result = call_loss(state, parts, rows, own_key, loss_fn, train=False)
        return _without_weightless_loss(to_sums(result, rows)[1])

    return _summarize(map_microbatches(microbatch, batch, accumulation), axis_name, per_row)


def call_loss(
    state: TrainState, parts: Parts, batch: Batch, key: jax.Array, loss_fn: LossFn, *, train: bool
) -> tuple[Any, Any]:
    """Assembles the model and calls `loss_fn`. Gives the model, as the call left it, too."""
    streams_key, loss_key = jax.random.split(key)
    model = state.model_def.merge(parts, streams_key, train=train)
    signature = inspect.signature(loss_fn)
    mode = {"train": train} if "train" in signature.parameters else {}
    try:
        signature.bind(model, batch, loss_key, **mode)
    except TypeError:
        raise TypeError(
            f"loss_fn takes ({', '.join(signature.parameters)}). It must take (model, batch, key), "
            "even if it draws nothing from the key."
        ) from None
    return model, loss_fn(model, batch, loss_key, **mode)


def _key(state: TrainState, purpose: int, number: Any, axis_name: str | None) -> jax.Array:
    key = jax.random.fold_in(jax.random.wrap_key_data(state.key), purpose)
    key = jax.random.fold_in(key, number)
    return key if axis_name is None else jax.random.fold_in(key, jax.lax.axis_index(axis_name))


def _without_weightless_loss(rows: RowSums) -> RowSums:
    """Rows that have no weight between them get a loss of 0, where `loss_fn` may give NaN."""
    total, weight = rows.sums["loss"]
    total = jnp.where(weight.sum() == 0, 0, total)
    return rows._replace(sums={**rows.sums, "loss": (total, weight)})


def _summarize(rows: RowSums, axis_name: str | None, per_row: bool) -> Metrics:
    sums = jax.tree.map(jnp.sum, rows.sums)
    if axis_name is not None:
        sums = jax.lax.psum(sums, axis_name)
    metrics: Metrics = {name: _mean(total, weight) for name, (total, weight) in sums.items()}
    metrics["weight"] = sums["loss"][1]
    return {**metrics, "rows": rows} if per_row else metrics


def _mean(total: jax.Array, weight: jax.Array) -> jax.Array:
    return jnp.where(weight == 0, 0, total / jnp.where(weight == 0, 1, weight))


def _average(state: TrainState, params: Tree) -> Tree:
    if state.ema_decay is None:
        return None
    rate: Any = 1 - state.ema_decay
    if state.ema_warmup:
        rate = jnp.maximum(rate, 9 / (10 + state.step))
    return jax.tree.map(lambda mean, new: mean + rate * (new - mean), state.ema, params)


def _cast_like(tree: Tree, like: Tree) -> Tree:
    return jax.tree.map(lambda leaf, other: jnp.asarray(leaf, other.dtype), tree, like)


def _per_replica(tree: Tree, axis_name: str) -> Tree:
    """Marks values as varying over `axis_name`, so that their gradients are each replica's own."""
    if axis_name not in jax.sharding.get_abstract_mesh().manual_axes:
        return tree  # A `vmap` axis.
    return jax.lax.pcast(tree, axis_name, to="varying")


def _same_on_all_replicas(leaf: jax.Array, axis_name: str) -> jax.Array:
    """One value for all replicas, whose batch statistics would otherwise drift apart."""
    is_float = jnp.issubdtype(leaf.dtype, jnp.inexact)
    return jax.lax.pmean(leaf, axis_name) if is_float else jax.lax.pmax(leaf, axis_name)
