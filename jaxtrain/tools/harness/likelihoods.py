"""The log-likelihoods of continuations, in batches of a few fixed shapes."""

import collections
from collections.abc import Iterator, Sequence

import jax
import numpy as np

from jaxtrain.core import tuning
from jaxtrain.models.lm.loss import cross_entropy
from jaxtrain.models.lm.transformer import Transformer

Pair = tuple[list[int], list[int]]
"""The ids of a context and of its continuation. Neither is empty."""

_MIN_WIDTH = 32
_CPU_BATCH_TOKENS, _ACCELERATOR_BATCH_TOKENS = 1024, 8192
# So many positions get their logits at once, however large the vocabulary is.
_MIN_POSITIONS = 128


def log_likelihoods(model: Transformer, pairs: Sequence[Pair]) -> Iterator[tuple[int, float, bool]]:
    """Yields each pair's index, log-likelihood, and whether greedy decoding would write it.

    The longest pairs come first, so that a lack of memory shows at once. A pair that is too long
    for the model loses the start of its context.
    """
    max_len = model.config.max_len
    by_width = collections.defaultdict(list)
    for index, (context, continuation) in enumerate(pairs):
        length = len(context) + len(continuation) - 1
        by_width[min(max_len, max(_MIN_WIDTH, 1 << (length - 1).bit_length()))].append(index)
    batch_tokens = _CPU_BATCH_TOKENS if tuning.on_cpu() else _ACCELERATOR_BATCH_TOKENS
    for width, indices in sorted(by_width.items(), reverse=True):
        rows = min(len(indices), max(1, batch_tokens // width))
        for start in range(0, len(indices), rows):
            chosen = indices[start : start + rows]
            batch = _padded([pairs[index] for index in chosen], rows, width)
            totals, are_greedy = jax.device_get(_score(model, *batch))
            yield from zip(chosen, totals.tolist(), are_greedy.tolist(), strict=False)


def _padded(pairs: Sequence[Pair], rows: int, width: int) -> tuple[np.ndarray, np.ndarray]:
    """The tokens, `[rows, width + 1]`, and the weights of their targets, `[rows, width]`."""
    tokens, weights = np.zeros((rows, width + 1), np.int32), np.zeros((rows, width), np.float32)
    for row, (context, continuation) in enumerate(pairs):
        ids = (context + continuation)[-(width + 1) :]
        tokens[row, : len(ids)] = ids
        weights[row, len(ids) - 1 - len(continuation) : len(ids) - 1] = 1
    return tokens, weights


@jax.jit
def _score(
    model: Transformer, tokens: jax.Array, weights: jax.Array
) -> tuple[jax.Array, jax.Array]:
    config = model.config
    positions = max(_MIN_POSITIONS, tuning.logits_per_device() // config.vocab_size)
    _, losses, correct = cross_entropy(
        model.hidden(tokens[:, :-1]),
        model.output_matrix(),
        tokens[:, 1:],
        weights,
        max(1, positions // len(tokens)),
        config.tie_embeddings,
        config.logit_cap,
    )
    return -losses, correct == weights.sum(1)
