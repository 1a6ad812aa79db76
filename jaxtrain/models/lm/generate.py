"""Sampling from a `Transformer` with a KV cache, one compiled call a token."""

import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import NamedSharding, PartitionSpec

from jaxtrain.errors import ConfigError, DataError
from jaxtrain.models.lm.transformer import Transformer
from jaxtrain.models.mixers import Mixer

Cache = list[Any]
"""The state of each layer's mixer."""

_MIN_BUCKET = 64
# A cache has room for about this many new tokens at most, and grows when they are used up.
_MAX_NEW_CACHED = 1024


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
) -> Iterator[np.ndarray]:
    """Continues each prompt, without dropout. With several processes, all make the same call.

    A prompt longer than the model's `max_len` is cut to its end. A row that outgrows `max_len`
    goes on from the most recent three quarters of that many tokens.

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

    Returns:
        For each new position, int32 `[len(prompts)]`, with -1 for rows that have ended. It stops
        when all have.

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
    """
    config = model.config
    for name, value, holds, advice in (
        ("max_new_tokens", max_new_tokens, max_new_tokens >= 0, "0 or more"),
        ("temperature", temperature, 0 <= temperature < math.inf, "0 (greedy) or more"),
        ("top_k", top_k, top_k is None or top_k >= 1, "1 or more"),
        ("top_p", top_p, top_p is None or 0 < top_p <= 1, "above 0 and at most 1"),
        ("vocab_limit", vocab_limit, vocab_limit is None or vocab_limit >= 1, "1 or more"),
    ):
        if not holds:
            raise ConfigError(f"{name} is {value}, but it must be {advice}.")
    contexts = [[int(token) for token in prompt[-config.max_len :]] for prompt in prompts]
    soft = {} if soft_tokens is None else {"soft_tokens": soft_tokens}
    lowest = 0 if soft_tokens is None else -soft_tokens.shape[1]
    for number, context in enumerate(contexts, 1):
        if not context:
            raise DataError(f"Prompt {number} has no tokens. Give at least one, such as a newline.")
        if unknown := [token for token in context if not lowest <= token < config.vocab_size]:
            raise DataError(
                f"Prompt {number} has token id {unknown[0]}, but the model's ids are 0 to "
                f"{config.vocab_size - 1}. Use the tokenizer that the model was trained with."
            )

    static, arrays = _StaticModel.split(model)
    if temperature == 0:  # Greedy decoding samples from the one likeliest token.
        temperature, top_k = 1.0, 1
    sample = functools.partial(_sample, top_k=top_k, limit=vocab_limit, sharding=static.replicated)

    def stream() -> Iterator[np.ndarray]:
        is_running = np.ones(len(contexts), bool)
        cache: Cache = []
        capacity = 0
        for step in range(max_new_tokens):
            if max(map(len, contexts)) > capacity:
                for context in contexts:
                    if len(context) > config.max_len:
                        del context[: -max(1, config.max_len * 3 // 4)]
                tokens, last = _padded(contexts, config.max_len)
                new_tokens = min(max_new_tokens - step, _MAX_NEW_CACHED)
                capacity = _bucket(int(last.max()) + new_tokens, config.max_len)
                logits, cache = _prefill(static, capacity, arrays, tokens, last, soft)
            else:
                tokens = np.array([context[-1] for context in contexts], np.int32)
                last = np.array([len(context) - 1 for context in contexts], np.int32)
                logits, cache = _decode(static, arrays, cache, tokens, last)
            sampled = np.asarray(sample(logits, key, step, temperature, top_p))
            is_running &= ~np.isin(sampled, list(stop_ids))
            if not is_running.any():
                return
            for row in np.flatnonzero(is_running):
                contexts[row].append(int(sampled[row]))
            yield np.where(is_running, sampled, -1).astype(np.int32)

    return stream() if contexts else iter(())


@dataclasses.dataclass(frozen=True)
class _StaticModel:
    """All of a model but its arrays: the static argument under which compiled code is reused."""

    graphdef: nnx.GraphDef
    treedef: jax.tree_util.PyTreeDef
    replicated: NamedSharding | None

    @classmethod
    def split(cls, model: Transformer) -> tuple["_StaticModel", list[jax.Array]]:
        graphdef, state = nnx.split(model)
        leaves, treedef = jax.tree.flatten(state)
        arrays = [jnp.asarray(leaf) for leaf in leaves]
        meshes = [x.sharding.mesh for x in arrays if isinstance(x.sharding, NamedSharding)]
        replicated = NamedSharding(meshes[0], PartitionSpec()) if meshes else None
        return cls(graphdef, treedef, replicated), arrays

    def merge(self, arrays: list[jax.Array]) -> Transformer:
        return nnx.merge(self.graphdef, jax.tree.unflatten(self.treedef, arrays))


def _bucket(length: int, max_len: int) -> int:
    """`length` rounded up to a power of two, so that few shapes are compiled."""
    return min(max_len, max(_MIN_BUCKET, 1 << (length - 1).bit_length()))


def _padded(contexts: list[list[int]], max_len: int) -> tuple[np.ndarray, np.ndarray]:
    """The contexts as one matrix, padded on the right, and the index of each one's last token."""
    width = _bucket(max(map(len, contexts)), max_len)
    tokens = [context + [0] * (width - len(context)) for context in contexts]
    return np.array(tokens, np.int32), np.array([len(c) - 1 for c in contexts], np.int32)


@functools.partial(jax.jit, static_argnames=("static", "capacity"))
def _prefill(
    static: _StaticModel,
    capacity: int,
    arrays: list[jax.Array],
    tokens: jax.Array,
    last: jax.Array,
    soft: dict[str, jax.Array],
) -> tuple[jax.Array, Cache]:
    """The logits after `tokens[row, last[row]]`, and a new cache."""
    model = static.merge(arrays)
    cache: Cache = []

    def attend(mixer: Mixer, *inputs: jax.Array) -> jax.Array:
        out, state = mixer.prefill(inputs, last, capacity)
        cache.append(state)
        return out

    hidden = model.hidden(tokens, attends=[attend] * model.config.num_layers, **soft)
    return model.logits(hidden[jnp.arange(len(last)), last], jnp.float32), cache


@functools.partial(jax.jit, static_argnames="static", donate_argnames="cache")
def _decode(
    static: _StaticModel,
    arrays: list[jax.Array],
    cache: Cache,
    tokens: jax.Array,
    positions: jax.Array,
) -> tuple[jax.Array, Cache]:
    """Adds one token a row to the cache, and gives the logits after it."""
    model = static.merge(arrays)
    updated: Cache = []

    def attend(old: Any, mixer: Mixer, *inputs: jax.Array) -> jax.Array:
        out, state = mixer.decode(inputs, old, positions)
        updated.append(state)
        return out

    attends = [functools.partial(attend, layer) for layer in cache]
    hidden = model.hidden(tokens[:, None], positions=positions[:, None], attends=attends)
    return model.logits(hidden[:, 0], jnp.float32), updated


@functools.partial(jax.jit, static_argnames=("top_k", "limit", "sharding"))
def _sample(
    logits: jax.Array,
    key: jax.Array,
    step: int,
    temperature: float,
    top_p: float | None,
    *,
    top_k: int | None,
    limit: int | None,
    sharding: NamedSharding | None,
) -> jax.Array:
    """One token for each row of `logits`. Compiled apart, so new settings compile quickly."""
    logits = logits[:, :limit]
    ids = jnp.broadcast_to(jnp.arange(logits.shape[1]), logits.shape)
    if top_k is not None or top_p is not None:
        logits, ids = jax.lax.top_k(logits, min(top_k or ids.shape[1], ids.shape[1]))
    # With the peak at 0 and a floor on the divisor, no temperature is small enough to give NaN.
    logits = (logits - logits.max(-1, keepdims=True)) / jnp.maximum(temperature, 1e-20)
    if top_p is not None:
        shares = jax.nn.softmax(logits)
        logits = jnp.where(shares.cumsum(-1) - shares <= top_p, logits, -jnp.inf)
    choice = jax.random.categorical(jax.random.fold_in(key, step), logits)
    tokens = jnp.take_along_axis(ids, choice[:, None], axis=-1)[:, 0]
    return tokens if sharding is None else jax.lax.with_sharding_constraint(tokens, sharding)
