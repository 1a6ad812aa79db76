"""The estimate and the reader of programs, on small functions whose cost is known by hand."""

import jax
import jax.numpy as jnp
import pytest

from jaxtrain.core import tuning
from jaxtrain.models.attention import kernels
from jaxtrain.tools.planning.absent import COMPILER_OPTIONS, absent_cards
from jaxtrain.tools.planning.cards import CARDS
from jaxtrain.tools.planning.estimate import estimate
from jaxtrain.tools.planning.program import Program
from tests.planning import programs

pytestmark = programs.needs_compiler

N = 4096
PRODUCT_MS, PASS_MS, KERNEL_MS = 2 * N**3 / 650e9, 2 * N * N / 2.8e9, 0.002


def compiled(function, *shapes):
    with absent_cards(CARDS["h100"], 1) as (device,):
        where = jax.sharding.SingleDeviceSharding(device)
        arrays = [jax.ShapeDtypeStruct(shape, jnp.bfloat16, sharding=where) for shape in shapes]
        options = tuning.compiler_options() | COMPILER_OPTIONS
        return Program(jax.jit(function).lower(*arrays).compile(options).as_text())


def times(function, *shapes):
    return estimate(compiled(function, *shapes), CARDS["h100"].rates)


def test_a_product_costs_its_arithmetic_and_another_kernel_its_bytes():
    found = times(lambda a, b: jnp.sin(a @ b.T), (N, N), (N, N))
    assert found["products"] == pytest.approx(PRODUCT_MS)
    assert found["other"] == pytest.approx(2 * PASS_MS + KERNEL_MS)


def test_a_thin_product_costs_its_bytes():
    found = times(jnp.matmul, (N, N), (N, 8))
    assert found["products"] == pytest.approx(PASS_MS * (1 + 16 / N))


def test_a_loop_counts_each_turn_and_only_the_slice_that_it_reads():
    def layers(x, stack):
        return jax.lax.scan(lambda x, matrix: (x @ matrix, None), x, stack)[0]

    found = times(layers, (N, N), (20, N, N))
    assert found["products"] == pytest.approx(20 * PRODUCT_MS)
    assert found["other"] < 20 * (5 * PASS_MS + 4 * KERNEL_MS)


def test_causal_attention_costs_half_of_seven_products():
    def total(q):
        return kernels.cudnn(q, q, q, causal=True, segment_ids=None).astype(jnp.float32).sum()

    found = times(jax.grad(total), (2, N, 8, 64))
    assert found["attention"] == pytest.approx(7 * 2 * 8 * N * N * 64 / 350e9)


def test_a_convolution_counts_as_products_in_both_passes():
    def total(x, kernel):
        layout = ("NHWC", "HWIO", "NHWC")
        y = jax.lax.conv_general_dilated(x, kernel, (1, 1), "SAME", dimension_numbers=layout)
        return jnp.sin(y).sum()

    found = times(jax.grad(total, (0, 1)), (32, 64, 64, 256), (3, 3, 256, 512))
    assert found["products"] == pytest.approx(3 * 2 * 32 * 64 * 64 * 9 * 256 * 512 / 650e9)


@pytest.mark.parametrize(
    "function, waits",
    [
        (lambda x: jax.lax.fori_loop(0, 5, lambda _, x: x @ x, x), 0),
        (lambda x: jax.lax.fori_loop(0, x.argmax(), lambda _, x: x @ x, x), 1),
        (lambda x: jax.lax.cond(x.sum() > 0, lambda: x @ x, lambda: x), 1),
    ],
    ids=["known length", "unknown length", "branch"],
)
def test_waits_for_the_host_are_found(function, waits):
    assert len(compiled(function, (64, 64)).host_waits()) == waits
