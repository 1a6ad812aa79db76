import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxtrain.core.target import building_for
from jaxtrain.models.attention.attend import attention
from tests.targets import T4

pytestmark = pytest.mark.usefixtures("optimized_compilation")


def inputs(length, kv_heads):
    rng = np.random.default_rng(0)
    return [rng.normal(size=(2, length, n, 8)).astype("f") for n in (4, kv_heads, kv_heads, 4)]


def with_gradients(function, q, k, v, cotangent):
    def run(q, k, v):
        out, backward = jax.vjp(function, q, k, v)
        return out, *backward(cotangent.astype(out.dtype))

    return jax.jit(run)(q, k, v)


@pytest.mark.parametrize(
    ("length", "kv_heads", "causal", "packed"),
    [
        (7, 2, True, True),
        (7, 4, False, False),
        (16, 4, True, False),
        (15, 2, True, True),
        (30, 1, True, True),
        (30, 2, False, True),
        (43, 2, True, True),
        (43, 4, True, False),
        (43, 1, False, False),
        (43, 4, False, True),
    ],
)
def test_values_and_gradients_equal_jax_attention(length, kv_heads, causal, packed):
    segments = mask = None
    if packed:
        segments = np.sort(np.random.default_rng(1).integers(1, 5, (2, length))) % 4
        mask = (segments[:, :, None] == segments[:, None, :])[:, None]
    arrays = inputs(length, kv_heads)
    found = with_gradients(
        lambda *qkv: attention(*qkv, causal=causal, segment_ids=segments, block=8), *arrays
    )
    expected = with_gradients(
        lambda *qkv: jax.nn.dot_product_attention(*qkv, mask=mask, is_causal=causal), *arrays
    )
    for a, b in zip(found, expected, strict=True):
        np.testing.assert_allclose(a, b, atol=1e-5)


@pytest.mark.parametrize("causal, packed", [(True, True), (True, False), (False, True)])
def test_so_do_those_of_an_accelerators_single_loop(causal, packed):
    with building_for(T4):
        test_values_and_gradients_equal_jax_attention(43, 2, causal, packed)


@pytest.mark.parametrize("length", [20, 43])
def test_bfloat16_stays_bfloat16_and_near_float32(length):
    def blocked(*qkv):
        return attention(*qkv, causal=True, block=8)

    arrays = inputs(length, 2)
    halves = with_gradients(blocked, *(x.astype(jnp.bfloat16) for x in arrays))
    for half, full in zip(halves, with_gradients(blocked, *arrays), strict=True):
        assert half.dtype == jnp.bfloat16
        np.testing.assert_allclose(half.astype(np.float32), full, atol=0.1)


def test_backward_memory_is_linear_and_the_program_does_not_grow():
    def cost(length):
        x = jax.ShapeDtypeStruct((1, length, 2, 16), jnp.float32)
        gradient = jax.grad(lambda *qkv: attention(*qkv, causal=True).sum(), argnums=(0, 1, 2))
        lowered = jax.jit(gradient).lower(x, x, x)
        return lowered.compile().memory_analysis().temp_size_in_bytes, lowered.as_text().count("\n")

    (short_bytes, short_lines), (long_bytes, long_lines) = cost(4099), cost(4 * 4099)
    assert long_bytes < 4.5 * short_bytes
    assert long_lines < 1.1 * short_lines
