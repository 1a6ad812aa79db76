"""The GPU's and the TPU's paths, as far as a CPU can show them; and the checks for a real card."""

import dataclasses
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src.cudnn import fused_attention_stablehlo as jax_cudnn

import jaxtrain
from jaxtrain.core import kernel_choices
from jaxtrain.core.sharding import bare_state, state_shardings, use_mesh
from jaxtrain.core.target import building_for
from jaxtrain.models.attention import kernels, trial
from jaxtrain.models.attention.attend import attention
from jaxtrain.models.attention.choice import chosen_attention
from jaxtrain.models.attention.kernels import Kernel, Shape
from jaxtrain.models.diffusion.objective import diffusion_loss
from jaxtrain.models.diffusion.transformer import DiffusionTransformer
from tests.models.test_meshes import SHAPE, new_state, packed_batch
from tests.targets import CPU, H100, T4, TPU

SIGNS = {"portable": "stablehlo.dot_general", "cudnn": "__cudnn$fmha", "splash": "tpu_custom_call"}


@pytest.fixture
def on_an_accelerator(monkeypatch, platform):
    """What is traced is planned for an accelerator, and JAX finds cuDNN on a Hopper card."""
    monkeypatch.setattr(jax_cudnn, "check_cudnn_version", lambda: 91300)
    monkeypatch.setattr(jax_cudnn, "check_compute_capability", lambda least: float(least) <= 9)
    with building_for(dataclasses.replace(TPU if platform == "tpu" else H100, is_planned=True)):
        yield


def lowered(function, platform, *arguments):
    return function.trace(*arguments).lower(lowering_platforms=(platform,)).as_text()


def lowered_step(platform, mesh, state, loss_fn, batch):
    def step(state, batch):
        with use_mesh(mesh):
            options = {"accumulation": 2, "compute_dtype": jnp.bfloat16}
            return jaxtrain.train_step(state, batch, loss_fn=loss_fn, **options)

    step = jax.jit(step, in_shardings=(state_shardings(state, mesh), None))
    return lowered(step, platform, state, batch)


@pytest.mark.usefixtures("on_an_accelerator")
@pytest.mark.parametrize(
    "platform, kernel", [("cuda", "portable"), ("cuda", "cudnn"), ("tpu", "splash")]
)
def test_the_sharded_step_lowers_with_long_packed_rows_and_wide_heads(platform, kernel):
    options = {"head_dim": 256, "num_kv_heads": 2, "remat": True, "scan_layers": True}
    shape = dataclasses.replace(SHAPE, max_len=2048, attention=kernel, **options)
    state = jax.eval_shape(lambda: new_state(shape))
    mesh, batch = jaxtrain.make_mesh(1, 2, 2), packed_batch(0, 4, 2048)
    text = lowered_step(platform, mesh, state, jaxtrain.language_model_loss, batch)
    assert SIGNS[kernel] in text and "bf16" in text
    assert ("fmhaScaleBiasSoftmaxBackward" in text) == (kernel == "cudnn")
    # Nothing grows with the square of the length but cuDNN's mask: a device's row, for all heads.
    # Between the passes, `shard_map` shows the masks of the four devices as one array.
    squares = set(re.findall(r"<([\dx]*)2048x2048x(?:bf16|f32)>", text))
    assert squares <= ({"1x1x", "4x1x"} if kernel == "cudnn" else set())


@pytest.mark.usefixtures("on_an_accelerator")
@pytest.mark.parametrize("platform, kernel", [("cuda", "cudnn"), ("tpu", "splash")])
def test_the_diffusion_step_lowers_with_an_odd_length(platform, kernel):
    context = {"text_tokens": np.zeros((4, 5), np.int32), "text_mask": np.ones((4, 5), bool)}
    config = dataclasses.replace(SHAPE, num_layers=1, attention=kernel)

    def create():
        empty = {name: rows[0] for name, rows in context.items()}
        options = {"shape": (8, 8, 3), "patch_size": 2, "unconditional": empty}
        model = DiffusionTransformer(config, jax.random.key(0), **options)
        return jaxtrain.TrainState.create(model, jaxtrain.optimizer("muon"))

    def loss(model, batch, key):
        return diffusion_loss(model, batch["images"], batch["context"], key)

    batch = {"images": np.zeros((4, 8, 8, 3), np.float32), "context": context}
    text = lowered_step(platform, jaxtrain.make_mesh(2), jax.eval_shape(create), loss, batch)
    assert SIGNS[kernel] in text


@pytest.mark.usefixtures("on_an_accelerator")
@pytest.mark.parametrize(
    "platform, kernel", [("cuda", "cudnn"), ("tpu", "splash"), ("tpu", "portable")]
)
def test_a_kernel_lowers_for_rows_that_are_not_packed(platform, kernel):
    def total(q, k, v):
        return chosen_attention(kernel, q, k, v, causal=True).sum()

    x = jax.ShapeDtypeStruct((2, 2048, 2, 64), jnp.bfloat16)
    for function in (total, jax.grad(total, (0, 1, 2))):
        text = lowered(jax.jit(function), platform, x, x, x)
        assert SIGNS[kernel] in text and "2048x2048" not in text


@pytest.mark.usefixtures("on_an_accelerator")
@pytest.mark.parametrize("platform", ["tpu"])
@pytest.mark.parametrize("precision", ["tensorfloat32", "float32"])
def test_splash_lowers_in_each_precision_of_float32(platform, precision):
    mesh = jaxtrain.make_mesh(1)
    step = jaxtrain.make_train_step(jaxtrain.language_model_loss, mesh=mesh)
    with jax.default_matmul_precision(precision):
        traced = step.trace(bare_state(new_state, mesh), packed_batch(0))
        assert SIGNS["splash"] in traced.lower(lowering_platforms=(platform,)).as_text()


@pytest.mark.parametrize(
    "target, sizes, deterministic",
    [(T4, (1, 1, 1), True), (T4, (1, 2, 2), False), (TPU, (1, 4, 1), False)],
)
def test_an_accelerators_program_gives_a_cpus_gradients(monkeypatch, target, sizes, deterministic):
    options = {"norm": "layernorm", "activation": "gelu_tanh", "positions": "learned", "bias": True}
    shape = dataclasses.replace(SHAPE, attention="portable", **options)
    monkeypatch.setattr(kernel_choices, "_deterministic", deterministic)

    def gradients(target, mesh):
        with building_for(target):
            state = jaxtrain.create_sharded(lambda: new_state(shape), mesh)
            step = jaxtrain.make_train_step(jaxtrain.language_model_loss)
            found = step.compute_gradients(state, packed_batch(0))
        return jax.tree.leaves((found.grads, found.metrics))

    expected = gradients(CPU, jaxtrain.make_mesh(1))
    for a, b in zip(gradients(target, jaxtrain.make_mesh(*sizes)), expected, strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("deterministic", [False, True])
def test_a_gpus_program_works_under_shard_map(monkeypatch, deterministic):
    monkeypatch.setattr(kernel_choices, "_deterministic", deterministic)
    shape = dataclasses.replace(SHAPE, num_layers=1, dropout=0)  # Replicas draw their own masks.
    state, batch = new_state(shape), packed_batch(0)
    step = functools.partial(jaxtrain.train_step, loss_fn=jaxtrain.language_model_loss)
    layout = {"mesh": jax.make_mesh((2,), ("rows",), (jax.sharding.AxisType.Auto,))}
    layout |= {"in_specs": (jax.P(), jax.P("rows")), "out_specs": jax.P()}
    with building_for(T4):
        found = jax.jit(jax.shard_map(functools.partial(step, axis_name="rows"), **layout))
        metrics = found(state, batch)[1]
    expected = jax.jit(step)(state, batch)[1]
    np.testing.assert_allclose(metrics["grad_norm"], expected["grad_norm"], rtol=1e-4)


def by_the_formula(q, k, v, *, causal, segment_ids):
    ids = segment_ids
    mask = None if ids is None else ids[:, None, :, None] == ids[:, None, None]
    return jax.nn.dot_product_attention(q, k, v, mask=mask, is_causal=causal)


def both_passes(attend, length, head_dim, dtype=jnp.float32):
    values = jax.random.normal(jax.random.key(0), (2, length, 12, head_dim), dtype)
    q, d_out, k, v = jnp.split(values, [4, 8, 10], axis=2)
    out, backward = jax.vjp(attend, q, k, v)
    return [x.astype(jnp.float32) for x in (out, *backward(d_out))]


def assert_matches_the_formula(attend, length, head_dim, causal, packed, mesh=None):
    ids = packed_batch(0, 2, length)["segment_ids"] if packed else None

    def results(attend):
        with use_mesh(mesh):
            attend = functools.partial(attend, causal=causal, segment_ids=ids)
            return both_passes(attend, length, head_dim)

    layout = {"out_shardings": jax.NamedSharding(mesh, jax.P())} if mesh else {}
    found, expected = jax.jit(lambda: [results(attend), results(by_the_formula)], **layout)()
    for a, b in zip(found, expected, strict=True):
        np.testing.assert_allclose(a, b, atol=1e-4)


@pytest.mark.parametrize(
    "length, head_dim, causal, packed, sizes",
    [(300, 64, True, True, (2, 1, 2)), (100, 192, True, False, (1,)), (77, 36, False, False, (1,))],
)
def test_splash_in_interpret_mode_matches_the_formula(
    monkeypatch, length, head_dim, causal, packed, sizes
):
    interpreted = Kernel(functools.partial(kernels.splash, interpret=True))
    monkeypatch.setitem(trial.FUSED["tpu"], "splash", interpreted)
    attend, mesh = functools.partial(chosen_attention, "splash"), jaxtrain.make_mesh(*sizes)
    assert_matches_the_formula(attend, length, head_dim, causal, packed, mesh)


@pytest.mark.parametrize("causal, packed", [(True, True), (True, False), (False, False)])
def test_cudnn_is_given_the_right_mask_scale_and_padding(monkeypatch, causal, packed):
    plain = jax.nn.dot_product_attention

    def stand_in(q, k, v, implementation=None, **options):
        assert implementation is None or (q.shape[1] % 2, q.shape[3] % 8) == (0, 0)
        return plain(q, k, v, **options)

    monkeypatch.setattr(jax.nn, "dot_product_attention", stand_in)
    assert_matches_the_formula(kernels.cudnn, 13, 6, causal, packed)


@pytest.mark.parametrize(
    "generation, changes, need",
    [
        (8, {"length": 16384}, None),
        (8, {"length": 16386}, "2 GiB"),
        (8, {"length": 65536, "packed": False}, None),
        (9, {"head_dim": 256}, None),
        (8, {"head_dim": 256}, "Hopper"),
        (9, {"dtype": "float32"}, "16-bit"),
        (7, {}, "Ampere"),
    ],
)
def test_cudnns_limits(generation, changes, need):
    shape = dataclasses.replace(Shape(4, 4096, 8, 2, 64, "bfloat16", packed=True), **changes)
    with building_for(dataclasses.replace(H100, capability=generation)):
        found = kernels.cudnn_needs(shape)
    assert found is None if need is None else need in found


needs_gpu = pytest.mark.skipif(jax.default_backend() != "gpu", reason="needs an NVIDIA card")


@pytest.mark.gpu
@needs_gpu
@pytest.mark.parametrize("length, packed", [(256, False), (256, True), (2048, True), (197, False)])
def test_cudnn_matches_the_portable_path_with_gradients(length, packed):
    ids = packed_batch(0, 2, length)["segment_ids"] if packed else None
    found, expected = (
        both_passes(functools.partial(path, causal=True, segment_ids=ids), length, 64, jnp.bfloat16)
        for path in (kernels.cudnn, attention)
    )
    for a, b in zip(found, expected, strict=True):
        assert jnp.linalg.norm(a - b) < 0.02 * jnp.linalg.norm(b)


@pytest.mark.gpu
@needs_gpu
def test_bfloat16_training_with_cudnn_follows_float32():
    def losses(kernel, dtype):
        shape = dataclasses.replace(SHAPE, attention=kernel)
        state = jaxtrain.create_sharded(lambda: new_state(shape), jaxtrain.make_mesh())
        step = jaxtrain.make_train_step(jaxtrain.language_model_loss, compute_dtype=dtype)
        text, found = step.trace(state, packed_batch(0)).lower().as_text(), []
        assert (SIGNS["cudnn"] in text) == (kernel == "cudnn")
        for seed in range(6):
            state, metrics = step(state, packed_batch(seed))
            found.append(float(metrics["loss"]))
        return found

    np.testing.assert_allclose(losses("cudnn", jnp.bfloat16), losses("auto", None), atol=0.05)
