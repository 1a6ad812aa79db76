"""The immutable state that a training step maps to the next one."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxtrain.core.model_def import ModelDef, Parts, Trainable, Tree, describe
from jaxtrain.errors import ConfigError

_STATIC = {"static": True}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class TrainState:
    """Everything on the device that training needs. A pytree; build one with `create`.

    Attributes:
        step: int32, the number of batches consumed.
        params: the trained arrays, at least float32.
        frozen: parameters that `trainable` left out. They keep their dtype.
        model_state: arrays that the forward pass may change, such as batch statistics.
        opt_state: the state of `tx`.
        key: uint32 data of the base key. It never changes: each step folds `step` into it.
        ema: a float32 moving average of `params`, or None.
        lr_scale: float32; multiplies every update.
        skip_streak: int32, how many steps in a row have been skipped as non-finite.
    """

    step: jax.Array
    params: Tree
    frozen: Tree
    model_state: Tree
    opt_state: optax.OptState
    key: jax.Array
    ema: Tree | None
    lr_scale: jax.Array
    skip_streak: jax.Array
    tx: optax.GradientTransformation = dataclasses.field(metadata=_STATIC, repr=False)
    model_def: ModelDef = dataclasses.field(metadata=_STATIC, repr=False)
    ema_decay: float | None = dataclasses.field(metadata=_STATIC)
    ema_warmup: bool = dataclasses.field(metadata=_STATIC)

    @classmethod
    def create(
        cls,
        model: Any,
        tx: optax.GradientTransformation,
        *,
        seed: int | jax.Array = 0,
        ema_decay: float | None = None,
        ema_warmup: bool = False,
        trainable: Trainable = None,
        freeze: Sequence[str] = (),
    ) -> "TrainState":
        """The state before the first step. Copies the model's arrays, so donation spares them.

        Args:
            model: an NNX module, or any pytree of arrays.
            tx: an Optax optimizer. It may take the batch's loss as `value`, `grad` and `value_fn`.
            seed: the source of every key that `loss_fn` and the model's own streams get.
            ema_decay: keeps an average of the parameters, which evaluation then uses.
            ema_warmup: caps that decay at `(1 + step) / (10 + step)`.
            trainable: glob patterns over paths such as `blocks/0/mlp/kernel`, a function of
                such a path, or an NNX variable type. Other parameters are frozen.
            freeze: glob patterns of parameters that are frozen even so. A submodule that is
                wholly frozen and in `eval()` mode, such as a teacher, stays in that mode.
        """
        if ema_decay is not None and not 0 <= ema_decay < 1:
            raise ConfigError(f"ema_decay is {ema_decay}. It must be at least 0 and less than 1.")
        if not (hasattr(tx, "init") and hasattr(tx, "update")):
            raise ConfigError(
                f"tx is a {type(tx).__name__}. Pass an Optax optimizer, such as optax.adamw(1e-3) "
                'or jaxtrain.optimizer("adamw", 1e-3).'
            )
        model_def = describe(model, trainable, freeze)
        parts = model_def.split(model)
        params = _copy(parts.params, at_least=jnp.float32)
        return cls(
            step=jnp.zeros((), jnp.int32),
            params=params,
            frozen=_copy(parts.frozen),
            model_state=_copy(parts.model_state),
            # Some optimizers keep the parameters themselves, and no buffer may be donated twice.
            opt_state=_copy(tx.init(params)),
            key=jax.random.key_data(jax.random.key(seed)),
            ema=None if ema_decay is None else _copy(params),
            lr_scale=jnp.ones((), jnp.float32),
            skip_streak=jnp.zeros((), jnp.int32),
            tx=tx,
            model_def=model_def,
            ema_decay=ema_decay,
            ema_warmup=ema_warmup,
        )

    def replace(self, **changes: Any) -> "TrainState":
        """A state with some fields changed. Numbers become arrays like the old: no recompiling."""
        for name in changes.keys() & {"step", "lr_scale", "skip_streak"}:
            if isinstance(changes[name], int | float | np.number):
                changes[name] = jnp.full_like(getattr(self, name), changes[name])
        return dataclasses.replace(self, **changes)

    def sizes(self) -> dict[str, int]:
        """How many numbers are `trained`, and how many `frozen`."""
        # Not `optax.tree.size`, which is deprecated for the bare shapes that `inspect` has.
        numbers = {"uint8": 2, "uint32": 0}  # In a packed weight's codes, and in its scales.
        return {
            name: sum(
                math.prod(leaf.shape) * numbers.get(leaf.dtype.name, 1)
                for leaf in jax.tree.leaves(tree)
            )
            for name, tree in (("trained", self.params), ("frozen", self.frozen))
        }

    @property
    def model(self) -> Any:
        """The model in the form that `create` got it, in eval mode, sharing this state's arrays."""
        return self._model_with(self.params)

    @property
    def ema_model(self) -> Any:
        """Like `model`, with the averaged parameters if there are any."""
        return self._model_with(self.params if self.ema is None else self.ema)

    def _model_with(self, params: Tree) -> Any:
        check_state(self)
        parts = Parts(params, self.frozen, self.model_state)
        return self.model_def.merge(parts, jax.random.wrap_key_data(self.key), train=False)


def check_state(state: Any) -> None:
    """Explains the two usual ways of passing something other than a live `TrainState`."""
    if not isinstance(state, TrainState):
        raise TypeError(
            f"The state is a {type(state).__name__}. Make one with jaxtrain.TrainState.create("
            "model, tx), and unpack each step's result: `state, metrics = step(state, batch)`."
        )
    step = state.step
    if isinstance(step, jax.Array) and not isinstance(step, jax.core.Tracer) and step.is_deleted():
        raise RuntimeError(
            "This state was donated to an earlier step, and its arrays are gone. Go on with "
            "the state that the step returned: `state, metrics = step(state, batch)`. To keep "
            "an old one, copy it first with `jax.tree.map(jnp.copy, state)`."
        )


def _copy(tree: Tree, at_least: Any = None) -> Tree:
    def copy(leaf: Any) -> jax.Array:
        # An explicit dtype drops weak typing, which would compile the second step again.
        dtype = jnp.result_type(leaf)
        return jnp.array(leaf, dtype if at_least is None else jnp.promote_types(dtype, at_least))

    return jax.tree.map(copy, tree)
