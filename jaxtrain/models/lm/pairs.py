"""The likelihoods of two answers to one prompt, which the model reads only once."""

from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import jax

from jaxtrain.models.blocks import make_attend
from jaxtrain.models.lm.loss import language_model_loss
from jaxtrain.models.lm.transformer import Transformer
from jaxtrain.models.mixers import Mixer
from jaxtrain.models.wide_sums import at_positions


def answer_logprobs(
    model: Transformer, batch: Mapping[str, jax.Array], key: jax.Array | None = None
) -> jax.Array:
    """The log-probability of each answer after its prompt, `[pairs, 2]`, the chosen one first.

    Args:
        batch: rows of `prepare(config, layout="paired")`.
        key: draws the dropout masks.
    """
    pairs, _, length = batch["inputs"].shape
    origins, places = batch["origins"], batch["places"].reshape(pairs, -1)
    causal = make_attend(causal=True)

    def by_side(x: jax.Array) -> jax.Array:
        return x.reshape(2 * pairs, -1, *x.shape[2:])

    def merged(x: jax.Array) -> jax.Array:
        return at_positions(x.reshape(pairs, 2 * length, *x.shape[2:]), origins)

    def attend(mixer: Mixer, *inputs: jax.Array) -> jax.Array:
        """Splits the merged row into its two sides to mix them, so neither sees the other."""
        return merged(causal(mixer, *(by_side(at_positions(x, places)) for x in inputs)))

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
