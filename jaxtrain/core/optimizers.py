"""AdamW, SGD and Muon, with clipping and a schedule that follows `state.step`."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxtrain.core.model_def import Tree, path_name
from jaxtrain.core.schedules import make_schedule
from jaxtrain.errors import ConfigError


class ScheduledState(NamedTuple):
    """The count of updates, the rate of the last one, and the moments."""

    updates: jax.Array
    rate: jax.Array
    moments: optax.OptState


class Elementwise(optax.GradientTransformationExtraArgs):
    """An optimizer that updates arrays of one shape the same, whether they are joined or apart."""


def optimizer(
    name: str = "adamw",
    lr: float = 3e-4,
    *,
    weight_decay: float = 0.01,
    decay_on: str = "matrices",
    clip_norm: float | None = 1.0,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    momentum: float | None = None,
    schedule: str = "constant",
    warmup_steps: int = 0,
    decay_steps: int | None = None,
    min_lr: float = 0.0,
    decay_fraction: float = 0.2,
) -> optax.GradientTransformationExtraArgs:
    """An Optax optimizer whose rate the step reports as `lr`.

    Args:
        name: `adamw`, `sgd` or `muon`. Muon takes the matrices with neither `embed` nor `head`
            in their path and leaves the rest to AdamW. Its updates are scaled to the size of
            AdamW's, so one `lr` serves both.
        lr: the peak rate.
        weight_decay: decoupled; each step takes `lr * weight_decay` of a weight away.
        decay_on: `matrices` (two or more axes), or `all` as in PyTorch.
        clip_norm: the largest global gradient norm; None for no clipping.
        betas: AdamW's decay rates.
        eps: AdamW's epsilon.
        momentum: of SGD (default 0) or Muon (default 0.95).
        schedule: `constant`, `cosine`, `linear` or `wsd` (warm-up, stable, linear decay).
        warmup_steps: the length of the linear warm-up.
        decay_steps: the step, warm-up included, at which the rate reaches `min_lr` and stays.
        min_lr: the final rate.
        decay_fraction: the share of `decay_steps` that `wsd` spends falling.
    """
    if decay_on not in ("matrices", "all"):
        raise ConfigError(f"decay_on is {decay_on!r}. Choose matrices or all.")
    sizes = {"lr": lr, "min_lr": min_lr, "weight_decay": weight_decay, "clip_norm": clip_norm}
    for key, value in {**sizes, "warmup_steps": warmup_steps, "decay_steps": decay_steps}.items():
        if value is not None and value < 0:
            raise ConfigError(f"{key} is {value}. It must be at least 0.")
    rate_at = make_schedule(
        schedule,
        lr,
        warmup_steps=warmup_steps,
        decay_steps=decay_steps,
        min_lr=min_lr,
        decay_fraction=decay_fraction,
    )
    direction = _direction(name, betas, eps, momentum)

    def init(params: Tree) -> ScheduledState:
        count = jnp.zeros((), jnp.int32)
        return ScheduledState(count, jnp.asarray(rate_at(count)), direction.init(params))

    def update(
        grads: Tree, state: Any, params: Tree = None, *, step: Any = None, **_: Any
    ) -> tuple[Tree, ScheduledState]:
        # Clipping and decay keep no state, so changing them leaves checkpoints loadable.
        if clip_norm:
            norm = optax.tree.norm(grads)
            grads = optax.tree.scale(clip_norm / jnp.maximum(norm, clip_norm), grads)
        updates, moments = direction.update(grads, state.moments, params)
        if weight_decay:
            updates = jax.tree.map(
                lambda u, p: u + weight_decay * p if decay_on == "all" or p.ndim > 1 else u,
                updates,
                params,
            )
        rate = jnp.asarray(rate_at(state.updates if step is None else step))
        return optax.tree.scale(-rate, updates), ScheduledState(state.updates + 1, rate, moments)

    return (optax.GradientTransformationExtraArgs if name == "muon" else Elementwise)(init, update)


def logged_rates(opt_state: optax.OptState) -> dict[str, jax.Array]:
    """The rates of the last update: `lr` if there is one, and `lr/GROUP` for each of several.

    A group has its label in `optax.partition` as its name, or else its number.
    """
    rates, labels = [], []
    for path, node in jax.tree.leaves_with_path(opt_state, lambda x: _rate(x) is not None):
        if (rate := _rate(node)) is not None:
            rates.append(rate)
            labels.append(path_name([k for k in path if isinstance(k, jax.tree_util.DictKey)]))
    if len(rates) == 1:
        return {"lr": rates[0]}
    if not all(labels) or len(set(labels)) < len(labels):
        labels = [str(number) for number in range(len(rates))]
    return {f"lr/{label}": rate for label, rate in zip(labels, rates, strict=True)}


def is_rate(name: str) -> bool:
    """Whether a step's metric is one of `logged_rates`."""
    return name == "lr" or name.startswith("lr/")


def _rate(node: Any) -> Any:
    if isinstance(node, optax.InjectStatefulHyperparamsState):
        rate = node.hyperparams.get("learning_rate")
        return rate if getattr(rate, "shape", None) == () else None
    return node.rate if isinstance(node, ScheduledState) else None


def _direction(
    name: str, betas: tuple[float, float], eps: float, momentum: float | None
) -> optax.GradientTransformation:
    adam = optax.scale_by_adam(*betas, eps=eps)
    if name == "adamw":
        return adam
    if name == "sgd":
        return optax.trace(momentum) if momentum else optax.identity()
    if name == "muon":
        orthogonalize = optax.contrib.scale_by_muon(
            beta=0.95 if momentum is None else momentum,
            weight_dimension_numbers=lambda tree: jax.tree.map(
                lambda _: optax.contrib.MuonDimensionNumbers(), tree
            ),
        )
        # An orthogonal matrix has an RMS of 1 / sqrt(longer side); AdamW's updates have about 0.2.
        resize = optax.stateless_with_tree_map(lambda u, _: 0.2 * max(u.shape) ** 0.5 * u)
        return optax.partition({"muon": optax.chain(orthogonalize, resize), "adam": adam}, _label)
    raise ConfigError(f"The optimizer is {name!r}. Choose one of: adamw, sgd, muon.")


def _label(params: Tree) -> Tree:
    def label(path: Any, leaf: jax.Array) -> str:
        name = path_name(path).lower()
        return "muon" if leaf.ndim == 2 and "embed" not in name and "head" not in name else "adam"

    return jax.tree.map_with_path(label, params)
