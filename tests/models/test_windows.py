"""Sliding windows in each path of attention."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxtrain.core.target import building_for
from jaxtrain.models.attention import kernels
from jaxtrain.models.attention.attend import attention
from tests.targets import CPU, H100


def formula(q, k, v, segment_ids, window):
    back = np.arange(q.shape[1])[:, None] - np.arange(q.shape[1])
    visible = (back >= 0) & (back < window) & (segment_ids[:, :, None] == segment_ids[:, None])
    scores = jnp.einsum("bihd,bjd->bhij", q, k[:, :, 0]) / q.shape[-1] ** 0.5
    return jnp.einsum("bhij,bjd->bihd", jax.nn.softmax(scores, where=visible[:, None]), v[:, :, 0])


def inputs(length):
    rng = np.random.default_rng(0)
    return [rng.normal(size=(2, length, heads, 8)).astype("f") for heads in (2, 1, 1)]


def assert_is_the_formula(attend, window, is_packed, length=30):
    segments = np.stack([np.arange(length) // 13 * is_packed, np.zeros(length, int)])
    arrays, given = inputs(length), {"segment_ids": segments if is_packed else None}

    def passes(function):
        out, backward = jax.vjp(function, *arrays)
        return out, *backward(arrays[0])

    found = jax.jit(
        lambda: passes(functools.partial(attend, causal=True, window=window, **given))
    )()
    expected = jax.jit(lambda: passes(lambda *x: formula(*x, segments, window)))()
    for a, b in zip(found, expected, strict=True):
        np.testing.assert_allclose(a, b, atol=2e-5)


@pytest.mark.parametrize(("block", "target"), [(8, CPU), (4, CPU), (4, H100)])
@pytest.mark.parametrize(("window", "is_packed"), [(1, False), (3, True), (5, False), (10, True)])
def test_strips_and_blocks_keep_to_the_window(block, target, window, is_packed):
    with building_for(target):
        assert_is_the_formula(functools.partial(attention, block=block), window, is_packed)


@pytest.mark.parametrize("is_packed", [False, True])
def test_cudnn_is_asked_for_the_window(monkeypatch, is_packed):
    plain = jax.nn.dot_product_attention
    monkeypatch.setattr(
        jax.nn, "dot_product_attention", lambda *x, implementation, **rest: plain(*x, **rest)
    )
    assert_is_the_formula(kernels.cudnn, 5, is_packed)


def test_splash_keeps_to_the_window():
    assert_is_the_formula(functools.partial(kernels.splash, interpret=True), 5, True)


@pytest.mark.parametrize("block", [64, 8], ids=["strips", "blocks"])
def test_scores_outside_the_window_are_not_computed(block):
    q, k, v = inputs(256)
    v[:, :32] = np.nan  # A weight of zero would not stop it.
    out = attention(q, k, v, causal=True, window=8, block=block)
    assert np.isnan(out[:, :32]).all() and np.isfinite(out[:, 64:]).all()
