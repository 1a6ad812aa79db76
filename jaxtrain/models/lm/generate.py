"""Sampling from a `Transformer` with a KV cache, several tokens to a compiled call."""

import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxtrain.core import tuning
from jaxtrain.errors import ConfigError, DataError
from jaxtrain.models.lm.beams import BeamSearch, search
from jaxtrain.models.lm.cached import (
    Cache,
    PromptTree,
    StaticModel,
    bucket,
    encode,
    prefill,
    read_token,
)
from jaxtrain.models.lm.encoder_decoder import EncoderDecoder
from jaxtrain.models.lm.transformer import Transformer

_TOKENS_A_CALL = 4
FIRST_ROOM = 16
"""Every token reads the whole cache, so it starts with room for only so many, and then grows."""
_FEWEST_ROWS = 16

Step = tuple[np.ndarray, np.ndarray]
"""Each row's token, which is -1 after its stop token, and its log-probability."""


class Completion(NamedTuple):
    """What a model wrote after one prompt.

    Attributes:
        ids: without the token that it stopped on.
        stop_id: that token, or None if `max_new_tokens` cut it.
        logprobs: on request, of each of `ids`, and then of any `stop_id`. They are those of
            the logits over the temperature (over 1 if greedy), before `top_k` and `top_p`.
    """

    ids: list[int]
    stop_id: int | None
    logprobs: list[float]


class Generation(Iterator[np.ndarray]):
    """Gives int32 `[rows]` for each new position, with -1 for ended rows, until all have ended."""

    def __init__(
        self, rows: int, stop_ids: Sequence[int], steps: Iterator[Step], has_logprobs: bool = False
    ) -> None:
        self._stop_ids, self._steps, self._has_logprobs = list(stop_ids), steps, has_logprobs
        self._written = [Completion([], None, []) for _ in range(rows)]

    def __next__(self) -> np.ndarray:
        tokens, logprobs = next(self._steps)
        has_stopped = np.isin(tokens, self._stop_ids)
        for row in np.flatnonzero(tokens >= 0):
            if self._has_logprobs:
                self._written[row].logprobs.append(float(logprobs[row]))
            if has_stopped[row]:
                self._written[row] = self._written[row]._replace(stop_id=int(tokens[row]))
            else:
                self._written[row].ids.append(int(tokens[row]))
        if (has_stopped | (tokens < 0)).all():
            raise StopIteration
        return np.where(has_stopped, np.int32(-1), tokens)

    def completions(self) -> list[Completion]:
        """Runs to the end, and gives what each row wrote."""
        for _ in self:
            pass
        return self._written


def generate(
    model: Transformer,
    prompts: Sequence[Sequence[int]],
    *,
    max_new_tokens: int,
    key: jax.Array,
    temperature: float = 1.0,
    top_k: int | None = None,
    top_p: float | None = None,
    stop_ids: Sequence[int] = (),
    vocab_limit: int | None = None,
    soft_tokens: jax.Array | None = None,
    logprobs: bool = False,
    beams: BeamSearch | None = None,
    repeats: int = 1,
    pad_to: int | None = None,
) -> Generation:
    """Continues each prompt, without dropout. With several processes, all make the same call.

    A prompt longer than the model's `max_len` is cut to its end. A row that outgrows `max_len`
    goes on from the most recent three quarters of that many tokens. An opening that prompts share
    is read once. The devices of a sharded model share the rows, if their number divides those.
    A model with an encoder reads the prompts there.

    Args:
        prompts: token ids, at least one a prompt; lengths may differ.
        max_new_tokens: the most tokens that a row gains.
        key: draws the samples.
        temperature: divides the logits; 0 is greedy.
        top_k: samples only from the `top_k` likeliest tokens.
        top_p: then only from the fewest likeliest tokens whose probabilities reach `top_p`.
        stop_ids: tokens that end a row, and are not yielded.
        vocab_limit: ids from here on, such as a padded vocabulary's, are never sampled.
        soft_tokens: `[len(prompts), count, d_model]`, which the ids -1 to `-count` stand for.
        logprobs: gives each `Completion` its tokens' log-probabilities.
        beams: searches for each prompt's best answer, within `max_len`, in place of sampling.
        repeats: each prompt gets so many rows, one after another.
        pad_to: a length that no prompt exceeds. Other prompts then compile nothing new.

    Returns:
        An iterator. It has int32 `[len(prompts)]` for each new position, with -1 for rows that have
        ended, and stops when all have. Its `completions()` gives a `Completion` for each row.

    Raises:
        ConfigError: a sampling setting is out of range.
        DataError: a prompt is empty, or has an id that the model lacks.

    Example:
        >>> from jaxtrain.models.transformer_config import TransformerConfig
        >>> config = TransformerConfig(256, 64, d_model=32, num_heads=2, num_layers=1, d_ff=64)
        >>> model, key = Transformer(config, jax.random.key(0)), jax.random.key(1)
        >>> steps = generate(model, [[1, 2, 3], [4]], max_new_tokens=5, key=key)
        >>> np.stack(list(steps), axis=1).shape
        (2, 5)
        >>> (first,) = generate(model, [[1]], max_new_tokens=5, key=key).completions()
        >>> len(first.ids), first.stop_id
        (5, None)
    """
    config = model.config
    for name, value, holds, advice in (
        ("max_new_tokens", max_new_tokens, max_new_tokens >= 0, "0 or more"),
        ("temperature", temperature, 0 <= temperature < math.inf, "0 (greedy) or more"),
        ("top_k", top_k, top_k is None or top_k >= 1, "1 or more"),
        ("top_p", top_p, top_p is None or 0 < top_p <= 1, "above 0 and at most 1"),
        ("repeats", repeats, repeats >= 1, "1 or more"),
        (
            "pad_to",
            pad_to,
            not pad_to or all(len(p) <= pad_to for p in prompts),
            "no shorter than a prompt",
        ),
        ("vocab_limit", vocab_limit, vocab_limit is None or vocab_limit >= 1, "1 or more"),
    ):
        if not holds:
            raise ConfigError(f"{name} is {value}, but it must be {advice}.")
    contexts = [[int(token) for token in prompt[-config.max_len :]] for prompt in prompts]
    given: dict[str, Any] = {} if soft_tokens is None else {"soft_tokens": soft_tokens}
    lowest = 0 if soft_tokens is None else -soft_tokens.shape[1]
    for number, context in enumerate(contexts, 1):
        if not context:
            raise DataError(f"Prompt {number} has no tokens. Give at least one, such as a newline.")
        if unknown := [token for token in context if not lowest <= token < config.vocab_size]:
            raise DataError(
                f"Prompt {number} has token id {unknown[0]}, but the model's ids are 0 to "
                f"{config.vocab_size - 1}. Use the tokenizer that the model was trained with."
            )

    contexts = [list(context) for context in contexts for _ in range(repeats)]
    given = {name: x.repeat(repeats, axis=0) if repeats > 1 else x for name, x in given.items()}
    (static, arrays), count = StaticModel.split(model), max_new_tokens if contexts else 0
    forced = 0
    if isinstance(model, EncoderDecoder) and contexts:
        given = {"encoded": encode(static, arrays, *_padded(contexts, config.max_len), **given)}
        contexts, forced = [list(model.start_ids) for _ in contexts], len(model.start_ids) - 1
    if beams and count:
        if logprobs:
            raise ConfigError("A beam search gives no logprobs. Ask for one of the two.")
        count = max(1, min(count, config.max_len - max(map(len, contexts))))
        limits: dict[str, Any] = {"stop_ids": stop_ids, "vocab_limit": vocab_limit}
        found = search(static, arrays, contexts, given, beams, count=count, forced=forced, **limits)
        return Generation(len(contexts), stop_ids, zip(found.T, 0 * found.T, strict=True))
    # Greedy decoding samples from the one likeliest token.
    temperature, top_k = (temperature, top_k) if temperature else (1.0, 1)
    stops = np.array(stop_ids, np.int32)
    rule = _Rule(key, temperature, top_p, stops, top_k, vocab_limit, logprobs)
    fixed = (pad_to, pad_to * len(prompts)) if pad_to and not given else None
    steps = _steps(static, arrays, config.max_len, contexts, given, rule, count, fixed)
    return Generation(len(contexts), stop_ids, steps, logprobs)


def _padded(prompts: list[list[int]], max_len: int) -> tuple[np.ndarray, np.ndarray]:
    """The prompts as a matrix of one of few widths, and its mask."""
    lengths = np.array(list(map(len, prompts)))
    width = min(-(-int(lengths.max()) // 16) * 16, max_len)
    tokens = np.array([prompt + [0] * (width - len(prompt)) for prompt in prompts], np.int32)
    return tokens, np.arange(width) < lengths[:, None]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Rule:
    """How a token is chosen, and which ones end a row."""

    key: jax.Array
    temperature: Any
    top_p: Any
    stop_ids: Any
    top_k: int | None = dataclasses.field(metadata={"static": True})
    vocab_limit: int | None = dataclasses.field(metadata={"static": True})
    logprobs: bool = dataclasses.field(metadata={"static": True})

    def sample(self, logits: jax.Array, step: Any) -> tuple[jax.Array, jax.Array]:
        """A token for each row of `logits`, and its log-probability, or 0 if that is not wanted."""
        logits = whole = tuning.stored(logits[:, : self.vocab_limit])
        ids = jnp.broadcast_to(jnp.arange(logits.shape[1]), logits.shape)
        if self.top_k is not None or self.top_p is not None:
            logits, ids = jax.lax.top_k(logits, min(self.top_k or ids.shape[1], ids.shape[1]))
        # With the peak at 0 and a floor on the divisor, no temperature is small enough to give NaN.
        peak, divisor = logits.max(-1, keepdims=True), jnp.maximum(self.temperature, 1e-20)
        logits = (logits - peak) / divisor
        if self.top_p is not None:
            shares = jax.nn.softmax(logits)
            logits = jnp.where(shares.cumsum(-1) - shares <= self.top_p, logits, -jnp.inf)
        choice = jax.random.categorical(jax.random.fold_in(self.key, step), logits)[:, None]
        tokens, chosen = (jnp.take_along_axis(x, choice, axis=-1)[:, 0] for x in (ids, logits))
        if not self.logprobs:
            return tokens, jnp.zeros_like(chosen)
        return tokens, chosen - jnp.log(jnp.exp((whole - peak) / divisor).sum(-1))

    def goes_on(self, tokens: Any) -> Any:
        """Whether each row's last token is neither a stop token nor -1."""
        return (tokens >= 0) & (tokens[:, None] != self.stop_ids).all(-1)


def _steps(
    static: StaticModel,
    arrays: list[jax.Array],
    max_len: int,
    contexts: list[list[int]],
    given: dict[str, Any],
    rule: _Rule,
    count: int,
    fixed: tuple[int, int] | None,
) -> Iterator[Step]:
    """Up to `count` steps. The first `PromptTree` may have a `fixed` width and number of nodes.

    `rows` are the numbers of those that the cache holds.
    """
    is_running, latest = np.ones(len(contexts), bool), np.zeros(len(contexts), np.int32)
    cache: Cache = []
    rows, step, capacity = np.arange(len(contexts)), 0, 0
    while step < count and is_running.any():
        lengths = np.where(is_running, list(map(len, contexts)), 1).astype(np.int32)
        if (room := min(capacity + 1 - int(lengths.max()), count - step, _TOKENS_A_CALL)) > 0:
            # A draw depends on its row's place, so only greedy rows move up.
            if rule.top_k == 1 and len(kept := _worth_keeping(is_running[rows])) < len(rows):
                rows, cache = rows[kept], _rows_of(cache, kept)
            inputs = latest[rows], lengths[rows] - 1
            found, cache = _write(static, arrays, cache, *inputs, rule, step, room)
            capacity = capacity if room == _TOKENS_A_CALL else 0
        else:
            for context, length in zip(contexts, lengths, strict=True):
                del context[length:]
                if length > max_len:
                    del context[: -max(1, max_len * 3 // 4)]
            longest, rows, cache, room = max(map(len, contexts)), np.arange(len(contexts)), [], 1
            capacity = bucket(longest + min(count - step, max(FIRST_ROOM, 3 * step)), max_len)
            width, nodes = bucket(longest, max_len), None
            if fixed and not step:
                (width, nodes), capacity = fixed, min(fixed[0] + count, max_len)
            tree = PromptTree.of(contexts, width, given, nodes)
            logits, cache = prefill(static, capacity, arrays, tree, given)
            found = _first(static, logits, is_running, rule, step)
        tokens, logprobs = (
            np.full((room, len(contexts)), -1, np.int32),
            np.zeros((room, len(contexts))),
        )
        tokens[:, rows], logprobs[:, rows] = (np.asarray(x)[:room] for x in found)
        for latest, logprob in zip(tokens, logprobs, strict=True):
            is_running = rule.goes_on(latest)
            for row in np.flatnonzero(is_running):
                contexts[row].append(int(latest[row]))
            yield latest, logprob
        step += room


def _worth_keeping(is_running: np.ndarray) -> np.ndarray:
    """The rows that run, and others up to a power of two, if that leaves out a third or more."""
    count = max(_FEWEST_ROWS, 1 << (int(is_running.sum()) - 1).bit_length())
    count = count if 3 * count <= 2 * len(is_running) else len(is_running)
    return np.argsort(~is_running, kind="stable")[:count]


@jax.jit
def _rows_of(cache: Cache, rows: jax.Array) -> Cache:
    return jax.tree.map(lambda state: state[rows], cache)


@functools.partial(jax.jit, static_argnames="static")
def _first(
    static: StaticModel, logits: jax.Array, is_running: jax.Array, rule: _Rule, step: int
) -> tuple[jax.Array, jax.Array]:
    tokens, logprobs = rule.sample(logits, step)
    return static.everywhere((jnp.where(is_running, tokens, -1)[None], logprobs[None]))


@functools.partial(jax.jit, static_argnames="static", donate_argnames="cache")
def _write(
    static: StaticModel,
    arrays: list[jax.Array],
    cache: Cache,
    latest: jax.Array,
    positions: jax.Array,
    rule: _Rule,
    step: int,
    room: int,
) -> tuple[tuple[jax.Array, jax.Array], Cache]:
    """Tokens and log-probabilities, `[_TOKENS_A_CALL, rows]`, of which the first `room` count.

    With less room than that, the cache is of no further use.
    """

    def advance(carry: tuple) -> tuple:
        turn, latest, cache, tokens, logprobs = carry
        is_running = rule.goes_on(latest) & (turn < room)
        places = jnp.where(is_running, positions + turn, 0)
        logits, cache = read_token(static, static.merge(arrays), cache, latest.clip(0), places)
        latest, logprob = rule.sample(logits, step + turn)
        latest = jnp.where(is_running, latest, -1)
        return turn + 1, latest, cache, tokens.at[turn].set(latest), logprobs.at[turn].set(logprob)

    shape = _TOKENS_A_CALL, len(latest)
    start = jnp.int32(0), latest, cache, jnp.full(shape, -1), jnp.zeros(shape)
    if tuning.on_cpu():
        end = jax.lax.while_loop(lambda c: (c[0] < room) & rule.goes_on(c[1]).any(), advance, start)
    else:  # In a loop of unknown length, a GPU waits for the host at every turn.
        end = jax.lax.fori_loop(0, _TOKENS_A_CALL, lambda _, carry: advance(carry), start)
    return static.everywhere(end[3:]), end[2]
