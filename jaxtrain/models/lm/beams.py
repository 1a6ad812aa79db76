"""Beam search with a cache, by the rules of `transformers`."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxtrain.core import tuning
from jaxtrain.models.lm.cached import (
    Cache,
    PromptTree,
    StaticModel,
    bucket,
    prefill,
    read_token,
)
from jaxtrain.models.mixers import OfPrompt

_NEVER = -1e9
_TOKENS_A_CALL, _FIRST_LIMIT = 4, 48


@dataclasses.dataclass(frozen=True)
class BeamSearch:
    """How `generate` searches, under the names of `transformers`.

    Attributes:
        num_beams: how many continuations of a prompt are kept.
        no_repeat_ngram_size: no sequence of so many tokens comes twice; 0 allows all.
        length_penalty: a whole answer's log-probability is divided by its length to this power.
        early_stopping: a prompt is done once `num_beams` answers have ended. Otherwise it goes on
            while a beam is ahead of the worst of those.
    """

    num_beams: int = 1
    no_repeat_ngram_size: int = 0
    length_penalty: float = 1.0
    early_stopping: bool = False


class _Beams(NamedTuple):
    """`tokens`, `[prompts, beams, capacity]`, each with its prompt, and their log-probabilities.

    `best` is each prompt's best answer that has ended, and is filled up with -1. `ended` has the
    scores of as many such answers as there are beams.
    """

    tokens: Any
    scores: Any
    best: Any
    ended: Any
    is_open: Any


def search(
    static: StaticModel,
    arrays: list[jax.Array],
    contexts: list[list[int]],
    given: Mapping[str, Any],
    how: BeamSearch,
    *,
    count: int,
    stop_ids: Sequence[int],
    vocab_limit: int | None,
    forced: int = 0,
) -> np.ndarray:
    """`[prompts, up to count]`: the best answers with their stop tokens, and then -1.

    The last `forced` tokens of each context count towards its answer's length. Every token moves
    the whole cache, so a short one is tried first.
    """
    lengths, width = np.array(list(map(len, contexts)), np.int32), how.num_beams
    how = dataclasses.replace(how, early_stopping=how.early_stopping or width == 1)
    settings, limit = (how, tuple(stop_ids), vocab_limit, forced), min(count, _FIRST_LIMIT)
    while True:
        capacity = bucket(int(lengths.max()) + limit + 1)
        tree = PromptTree.of(contexts, bucket(int(lengths.max())), given)
        logits, cache = prefill(static, capacity, arrays, tree, given)
        rows = np.array([one + [-1] * (capacity - len(one)) for one in contexts], np.int32)
        scores = np.tile(np.array([0] + [_NEVER] * (width - 1), np.float32), (len(rows), 1))
        unended, is_open = np.full_like(scores, _NEVER), np.ones(len(rows), bool)
        beams = _Beams(rows[:, None].repeat(width, 1), scores, rows, unended, is_open)
        state = beams, logits.repeat(width, axis=0), _spread(cache, width)
        for step in range(0, limit, _TOKENS_A_CALL):
            state = _advance(static, settings, arrays, state, lengths, step, limit)
            if not np.asarray(state[0].is_open).any():
                break
        beams = jax.device_get(state[0])
        if limit == count or not beams.is_open.any():
            break
        limit = min(count, 4 * limit)
    # At the limit, the best beam ends as if a stop token had been certain.
    cut = beams.scores[:, 0] / (limit + 1 + forced) ** how.length_penalty
    is_cut = beams.is_open & (cut > beams.ended[:, 0])
    chosen = np.where(is_cut[:, None], beams.tokens[:, 0], beams.best)
    return np.take_along_axis(chosen, lengths[:, None] + np.arange(limit), axis=1)


def _of_beams(function: Any, cache: Cache) -> Cache:
    """Applies `function` to the states that each beam has to itself."""
    return [one if isinstance(one, OfPrompt) else jax.tree.map(function, one) for one in cache]


@functools.partial(jax.jit, static_argnames="width")
def _spread(cache: Cache, width: int) -> Cache:
    return _of_beams(lambda state: state.repeat(width, axis=0), cache)


@functools.partial(jax.jit, static_argnames=("static", "settings"), donate_argnames="state")
def _advance(
    static: StaticModel,
    settings: tuple,
    arrays: list[jax.Array],
    state: tuple[_Beams, jax.Array, Cache],
    lengths: jax.Array,
    first: int,
    limit: int,
) -> tuple[_Beams, jax.Array, Cache]:
    """Takes the beams `_TOKENS_A_CALL` tokens further, but not past `limit`."""

    def advance(turn: jax.Array, state: tuple) -> tuple:
        (old, logits, cache), step = state, first + turn
        beams, parents, tokens = _extend(old, logits, lengths, step, *settings)
        beams = jax.tree.map(functools.partial(jnp.where, step < limit), beams, old)
        rows = (parents + parents.shape[1] * jnp.arange(len(parents))[:, None]).ravel()
        positions = (lengths + jnp.minimum(step, limit - 1)).repeat(parents.shape[1])
        cache = _of_beams(lambda state: state[rows], cache)
        return beams, *read_token(static, static.merge(arrays), cache, tokens.ravel(), positions)

    beams, logits, cache = jax.lax.fori_loop(0, _TOKENS_A_CALL, advance, state)
    return static.everywhere(beams), logits, cache


def _extend(
    beams: _Beams,
    logits: jax.Array,
    lengths: jax.Array,
    step: jax.Array,
    how: BeamSearch,
    stop_ids: tuple[int, ...],
    vocab_limit: int | None,
    forced: int,
) -> tuple[_Beams, jax.Array, jax.Array]:
    """The beams with one more token, and the parent and that token of each, `[prompts, beams]`."""
    (prompts, width, capacity), at = beams.tokens.shape, lengths + step
    logprobs = jax.nn.log_softmax(tuning.stored(logits[:, :vocab_limit]))
    if how.no_repeat_ngram_size:
        rows, size = beams.tokens.reshape(-1, capacity), how.no_repeat_ngram_size
        logprobs = jax.vmap(_without_repeats, (0, 0, 0, None))(
            logprobs, rows, at.repeat(width), size
        )
    totals = logprobs.reshape(prompts, width, -1) + beams.scores[..., None]
    scores, choices = jax.lax.top_k(
        totals.reshape(prompts, -1), (1 + max(len(stop_ids), 1)) * width
    )
    parents, tokens = jnp.divmod(choices, totals.shape[-1])
    candidates = jnp.take_along_axis(beams.tokens, parents[..., None], axis=1)
    candidates = jnp.where(jnp.arange(capacity) == at[:, None, None], tokens[..., None], candidates)
    stops = jnp.isin(tokens, np.array(stop_ids, np.int32))

    divisor = (step + 1.0 + forced) ** how.length_penalty
    whole = jnp.where(stops & beams.is_open[:, None], scores / divisor, _NEVER)[:, :width]
    leader = candidates[jnp.arange(prompts), whole.argmax(1)]
    best = jnp.where((whole.max(1) > beams.ended[:, 0])[:, None], leader, beams.best)
    ended = jax.lax.top_k(jnp.hstack([beams.ended, whole]), width)[0]

    scores, kept = jax.lax.top_k(jnp.where(stops, _NEVER, scores), width)
    worst = ended[:, -1]
    is_open = beams.is_open & (
        worst <= _NEVER if how.early_stopping else scores[:, 0] / divisor > worst
    )
    running = jnp.take_along_axis(candidates, kept[..., None], axis=1)
    parents, tokens = (jnp.take_along_axis(x, kept, axis=1) for x in (parents, tokens))
    return _Beams(running, scores, best, ended, is_open), parents, tokens


def _without_repeats(logprobs: jax.Array, row: jax.Array, at: jax.Array, size: int) -> jax.Array:
    """Rules out each token that has followed the last `size - 1` of the first `at` before."""
    places = jnp.arange(len(row))
    repeats = (places >= size - 1) & (places < at)
    for back in range(1, size):
        repeats &= row[places - back] == row[at - back]
    return logprobs.at[jnp.where(repeats, row, len(logprobs))].set(-jnp.inf, mode="drop")
