"""The likelihoods of many answers to one prompt, token by token. The model reads it only once."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp

from jaxtrain.core import tuning
from jaxtrain.core.sharding import current_mesh
from jaxtrain.models.blocks import make_attend
from jaxtrain.models.lm.transformer import Transformer
from jaxtrain.models.mixers import Mixer
from jaxtrain.models.wide_sums import at_positions

_MIN_CHUNK = 128


def token_logprobs(
    model: Transformer,
    batch: Mapping[str, jax.Array],
    *,
    temperature: float = 1.0,
    vocab_limit: int | None = None,
) -> tuple[jax.Array, jax.Array]:
    """The log-probability of each token of each answer, and the entropy that it was drawn with.

    Both are float32 `[prompts, group, length]`. The entropy has no gradient. The logits are
    computed a few positions at a time.

    Args:
        batch: `prompt`, `[prompts, width]`, its `prompt_length`, `[prompts]`, and the `answers`,
            `[prompts, group, length]`. Padding may be any id.
        temperature, vocab_limit: as the answers were sampled with.
    """
    (prompts, group, length), width = batch["answers"].shape, batch["prompt"].shape[1]
    ends, steps = batch["prompt_length"][:, None, None], jnp.arange(length)
    # One merged row holds the prompt and then every answer. Mixers get a row for each answer.
    starts = width + length * jnp.arange(group)[:, None]
    at = jnp.arange(width + length)
    places = jnp.where(at < ends, at, starts + jnp.minimum(at - ends, length - 1))
    in_rows = (width + length) * jnp.arange(group)[:, None] + ends + steps

    def merged(of_prompt: jax.Array, of_answers: jax.Array) -> jax.Array:
        of_answers = jnp.broadcast_to(of_answers, (prompts, group, length)).reshape(prompts, -1)
        return jnp.hstack([jnp.broadcast_to(of_prompt, (prompts, width)), of_answers])

    def attend(mixer: Mixer, *inputs: jax.Array) -> jax.Array:
        rows = (at_positions(x, places.reshape(prompts, -1)) for x in inputs)
        rows = (x.reshape(prompts * group, -1, *x.shape[2:]) for x in rows)
        out = make_attend(causal=True)(mixer, *rows)
        return at_positions(out.reshape(prompts, -1, *out.shape[2:]), merged(at[:width], in_rows))

    tokens, positions = merged(batch["prompt"], batch["answers"]), merged(at[:width], ends + steps)
    hidden = model.hidden(tokens, positions=positions, attends=attend)
    before = jnp.where(steps == 0, ends - 1, starts + steps - 1).reshape(prompts, -1)

    @jax.checkpoint
    def of_chunk(chunk: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        flat, ids = chunk[0].reshape(-1, hidden.shape[-1]), chunk[1].reshape(-1, 1)
        logits = tuning.stored(model.logits(flat, jnp.float32)[:, :vocab_limit] / temperature)
        logits -= jax.lax.stop_gradient(logits.max(-1, keepdims=True))
        weights = jnp.exp(logits)
        total = weights.sum(-1)
        chosen = jnp.where(jnp.arange(logits.shape[1]) == ids, logits, 0).sum(-1)
        entropy = jnp.log(total) - (weights * logits).sum(-1) / total
        return chosen - jnp.log(total), jax.lax.stop_gradient(entropy)

    budget = tuning.logits_per_device() * (mesh.size if (mesh := current_mesh()) else 1)
    most = max(budget // model.config.vocab_size, _MIN_CHUNK) // prompts
    size = max(n for n in range(1, max(most, 1) + 1) if group * length % n == 0)
    parts = at_positions(hidden, before), batch["answers"].reshape(prompts, -1)
    chunks = [x.reshape(prompts, -1, size, *x.shape[2:]).swapaxes(0, 1) for x in parts]
    logprobs, entropy = (
        x.reshape(-1, prompts, size).swapaxes(0, 1).reshape(prompts, group, length)
        for x in jax.lax.map(of_chunk, tuple(chunks))
    )
    return logprobs, entropy
