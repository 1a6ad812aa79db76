"""The loss of Rafailov et al. (2023), "Direct Preference Optimization"."""

from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import jax

from jaxtrain.core.loss import Loss
from jaxtrain.models.blocks import make_attend
from jaxtrain.models.lm.loss import language_model_loss
from jaxtrain.models.lm.transformer import Transformer
from jaxtrain.models.wide_sums import at_positions
from jaxtrain.recipes.dpo.reference import reference_of

Batch = Mapping[str, jax.Array]


def dpo_loss(model: Transformer, batch: Batch, key: jax.Array | None, *, beta: float) -> Loss:
    """Each pair's `-log sigmoid(margin)`, `[pairs]`.

    An answer's reward is `beta` times the log of how much likelier the model finds it than its
    reference does. The margin is the chosen answer's reward less the rejected one's.

    Args:
        batch: rows of `PairRows`.
        key: draws the model's dropout masks. The reference has no dropout.
    """
    likelihoods = _log_likelihoods(model, batch, key)
    at_start = _log_likelihoods(reference_of(model), batch, None)
    rewards = beta * (likelihoods - at_start)
    margin = rewards[:, 0] - rewards[:, 1]
    metrics = {
        "margin": margin,
        "accuracy": margin > 0,
        "chosen_reward": rewards[:, 0],
        "rejected_reward": rewards[:, 1],
        "chosen_likelier": likelihoods[:, 0] > likelihoods[:, 1],
        "chosen_likelier_at_start": at_start[:, 0] > at_start[:, 1],
    }
    return Loss(-jax.nn.log_sigmoid(margin), metrics=metrics)


def _log_likelihoods(model: Transformer, batch: Batch, key: jax.Array | None) -> jax.Array:
    """Of each answer after its prompt, `[pairs, 2]`. The model reads a pair's prompt only once."""
    pairs, _, length = batch["inputs"].shape
    origins, places = batch["origins"], batch["places"].reshape(pairs, -1)
    causal = make_attend(model.config, causal=True)

    def by_side(x: jax.Array) -> jax.Array:
        return x.reshape(2 * pairs, -1, *x.shape[2:])

    def merged(x: jax.Array) -> jax.Array:
        return at_positions(x.reshape(pairs, 2 * length, *x.shape[2:]), origins)

    def attend(*qkv: jax.Array) -> jax.Array:
        """Splits the merged row into its two sides for attention, so neither sees the other."""
        return merged(causal(*(by_side(at_positions(x, places)) for x in qkv)))

    tokens = merged(batch["inputs"].reshape(-1, length))
    hidden = model.hidden(tokens, positions=origins % length, key=key, attends=attend)

    def at_answers(name: str) -> jax.Array:
        answers = batch["answers"].reshape(2 * pairs, -1)
        return at_positions(batch[name].reshape(-1, length), answers)

    hidden = by_side(at_positions(hidden, at_answers("places").reshape(pairs, -1)))
    # What is left for the language model's loss is the output layer, at the answers' positions.
    head: Any = SimpleNamespace(
        hidden=lambda *_, **__: hidden, output_matrix=model.output_matrix, config=model.config
    )
    rows = {name: at_answers(name) for name in ("inputs", "targets", "mask")}
    return -language_model_loss(head, rows, None).total.reshape(pairs, 2)
