"""bfloat16 against float32, on enough tokens that a sum in 16 bits would show."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxtrain
from benchmarks.bfloat16_gradients import batch_of, build, gradient_errors
from jaxtrain.core.target import building_for
from tests.targets import CPU, T4


def made_up_text():
    """As in real text, a few letters are most of it."""
    odds = 1 / np.arange(1, 66)
    letters = np.random.default_rng(0).choice(len(odds), 20_000, p=odds / odds.sum())
    return (32 + letters).astype(np.uint8).tobytes()


@pytest.mark.parametrize(
    "name, target",
    [("gpt2", CPU), ("qwen", CPU), ("lora", CPU), ("diffusion", CPU), ("gpt2", T4), ("qwen", T4)],
)
def test_every_gradient_is_close_to_float32s(name, target):
    """Between them, the models have every layer."""
    state, loss_fn = build(name, width=64, layers=1)
    # Few pictures, or all the tokens in short rows, keep attention cheap.
    batch = {
        key: rows[:4] if name == "diffusion" else rows.reshape(-1, 128)
        for key, rows in batch_of(made_up_text()).items()
    }
    with building_for(target):
        errors = gradient_errors(state, loss_fn, batch)
    for path, error in errors.items():
        # Rounding alone takes these to about 1%: queries, keys, and what sees 128 tokens here.
        is_noisy = re.search("/[qk](_norm)?/|^text_", path)
        assert 0 < error < (0.015 if is_noisy else 0.01), path


@pytest.mark.parametrize("dtype, is_close", [(None, True), (jnp.bfloat16, False)])
def test_a_users_own_embedding_behaves_as_the_manual_says(dtype, is_close):
    def loss_fn(model, batch, key):
        return model(batch).astype(jnp.bfloat16).sum((1, 2))

    model = nnx.Embed(256, 2, dtype=dtype, rngs=nnx.Rngs(0))
    state, tokens = jaxtrain.TrainState.create(model, optax.sgd(1)), batch_of(made_up_text())
    found = jaxtrain.compute_gradients(
        state, tokens["inputs"], loss_fn=loss_fn, compute_dtype=jnp.bfloat16
    )
    [gradient] = jax.tree.leaves(found.grads)
    counts = np.bincount(tokens["inputs"].ravel(), minlength=256) / len(tokens["inputs"])
    assert np.allclose(gradient[:, 0], counts, rtol=0.01) == is_close
