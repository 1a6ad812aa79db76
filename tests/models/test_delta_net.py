"""The chunked delta rule against its definition, one position at a time."""

import jax
import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxtrain.models.delta_net import delta_rule


def inputs(seed, length):
    rng = np.random.default_rng(seed)
    q, k = rng.normal(size=(2, 2, length, 3, 4)).astype("f")
    k = (k + 2) / np.linalg.norm(k + 2, axis=-1, keepdims=True)  # Alike keys are the hard case.
    gates = -rng.exponential(0.3, (2, length, 3)), rng.random((2, length, 3))
    return q, k, rng.normal(size=(2, length, 3, 5)).astype("f"), *(x.astype("f") for x in gates)


@settings(max_examples=15)
@given(st.integers(0, 99), st.lists(st.integers(1, 20), max_size=6))
def test_chunks_give_the_recurrence_and_each_record_starts_anew(seed, starts):
    q, k, v, log_decay, strength = arrays = inputs(seed, 21)
    records = np.isin(np.arange(21), starts).cumsum() * np.array([[1], [0]])
    state, expected = np.zeros((2, 3, 4, 5)), []
    for t in range(21):
        state[records[:, t] != records[:, t - 1]] = 0
        state *= np.exp(log_decay[:, t, :, None, None])
        change = strength[:, t, :, None] * (v[:, t] - np.einsum("bhk,bhkv->bhv", k[:, t], state))
        state += np.einsum("bhk,bhv->bhkv", k[:, t], change)
        expected.append(np.einsum("bhk,bhkv->bhv", q[:, t], state))
    out, last = delta_rule(*arrays, records, size=8)
    np.testing.assert_allclose(out, np.stack(expected, 1), atol=1e-4)
    np.testing.assert_allclose(last, state, atol=1e-4)


def test_what_the_backward_pass_keeps_grows_as_the_length_does():
    def kept(length):
        saved = jax.eval_shape(lambda *x: jax.vjp(delta_rule, *x)[1], *inputs(0, length))
        return sum(leaf.size for leaf in jax.tree.leaves(saved))

    assert kept(4096) <= 16 * kept(256)
