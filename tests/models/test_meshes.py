"""One step function on every kind of mesh, and on accelerators as far as a CPU can show."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxtrain
from jaxtrain.core.memory import memory_advice, plan_memory
from jaxtrain.core.model_def import named_leaves
from jaxtrain.core.sharding import check_batch_size, use_mesh
from jaxtrain.models.attention import kernels
from jaxtrain.models.attention.attend import attention
from jaxtrain.models.attention.kernels import choose_kernel, fused_attention
from jaxtrain.models.lm.generate import generate
from jaxtrain.models.lm.loss import language_model_loss
from jaxtrain.models.lm.transformer import Transformer, TransformerConfig

pytestmark = pytest.mark.usefixtures("quick_compilation")

SHAPE = TransformerConfig(
    64, 16, d_model=32, num_heads=4, num_layers=2, d_ff=64, bias=True, dropout=0.1
)


def new_state(shape=SHAPE):
    model = Transformer(shape, jax.random.key(0))
    return jaxtrain.TrainState.create(model, jaxtrain.optimizer(lr=1e-2, eps=1e-6), ema_decay=0.9)


def packed_batch(seed, rows=8, length=16):
    random = np.random.default_rng(seed)
    tokens = random.integers(0, 8, (rows, length + 1), np.int32)
    index, cut = np.arange(length, dtype=np.int32), random.integers(1, length, (rows, 1), np.int32)
    return {
        "inputs": tokens[:, :-1],
        "targets": tokens[:, 1:],
        "mask": random.random((rows, length)) < 0.8,
        "segment_ids": 1 + (index >= cut).astype(np.int32),
        "positions": np.where(index >= cut, index - cut, index),
    }


@functools.cache
def trained(sizes, **options):
    shape = dataclasses.replace(SHAPE, **options)
    state = jaxtrain.create_sharded(lambda: new_state(shape), jaxtrain.make_mesh(*sizes))
    step, losses = jaxtrain.make_train_step(language_model_loss, accumulation=2), []
    for seed in range(6):
        state, metrics = step(state, packed_batch(seed))
        losses.append(float(metrics["loss"]))
    return state, losses


def share_on_one_device(tree):
    leaves = jax.tree.leaves(tree)
    return sum(x.addressable_shards[0].data.nbytes for x in leaves) / sum(x.nbytes for x in leaves)


@pytest.mark.parametrize(
    "sizes, options",
    [
        ((4, 1, 1), {}),
        ((1, 4, 1), {}),
        ((1, 1, 4), {}),
        ((1, 2, 2), {"remat": True, "scan_layers": True}),
        ((2, 1, 2), {"remat": True}),
    ],
    ids=["data", "fsdp", "tensor", "fsdp-tensor-scanned", "data-tensor-remat"],
)
def test_every_mesh_gives_the_losses_of_one_device(sizes, options):
    expected = trained((1, 1, 1))[1]
    np.testing.assert_allclose(trained(sizes, **options)[1], expected, atol=1e-4, rtol=0)
    assert expected[-1] < expected[0] - 0.5


def test_under_fsdp_each_device_holds_a_quarter_of_the_state_as_planned():
    state, _ = trained((1, 4, 1))
    for part in (state.params, state.opt_state, state.ema):
        assert share_on_one_device(part) == pytest.approx(0.25, abs=0.01)
    mesh = jax.sharding.AbstractMesh((1, 4, 1), ("data", "fsdp", "tensor"))
    plan = plan_memory(
        jax.eval_shape(new_state),
        language_model_loss,
        packed_batch(0),
        mesh,
        rows=2,
        compute_dtype=None,
    )
    held = sum(x.addressable_shards[0].data.nbytes for x in jax.tree.leaves(state.opt_state))
    assert plan["optimizer"] == held


def test_the_tensor_axis_splits_heads_and_samples_as_one_device_does():
    def greedy(state):
        tokens = generate(
            state.model, [[1, 2]], max_new_tokens=6, key=jax.random.key(0), temperature=0
        )
        return np.array(list(tokens)).tolist()

    state, _ = trained((1, 1, 4))
    shards = {n: x.addressable_shards[0].data.shape for n, x in named_leaves(state.params).items()}
    assert (shards["blocks/0/q/kernel"], shards["blocks/1/down/kernel"]) == ((32, 8), (16, 32))
    assert greedy(state) == greedy(trained((1, 1, 1))[0])


def test_a_users_own_model_gets_fsdp_with_no_annotations():
    def run(mesh):
        model = nnx.Sequential(
            nnx.Linear(8, 16, rngs=nnx.Rngs(0)), nnx.BatchNorm(16, rngs=nnx.Rngs(0))
        )
        state = jaxtrain.TrainState.create(model, jaxtrain.optimizer("sgd", 0.1, momentum=0.9))
        step = jaxtrain.make_train_step(
            lambda m, x, key: ((m(x) - x[:, :1]) ** 2).mean(-1), mesh=mesh
        )
        for x in np.random.default_rng(0).normal(size=(3, 8, 8)).astype(np.float32):
            state, metrics = step(state, x)
        return share_on_one_device(state.params), float(metrics["loss"])

    assert run(jaxtrain.make_mesh(fsdp=4)) == (0.25, pytest.approx(run(None)[1], abs=1e-5))


def test_remat_keeps_far_fewer_activations():
    def activations(remat):
        state = jax.eval_shape(lambda: new_state(dataclasses.replace(SHAPE, remat=remat)))
        mesh = jaxtrain.make_mesh(data=1)
        plan = plan_memory(
            state, language_model_loss, packed_batch(0), mesh, rows=8, compute_dtype=None
        )
        return plan["activations"]

    assert 0 < activations(True) < activations(False) / 3


def test_sizes_that_do_not_divide_are_refused_with_values_that_would():
    with pytest.raises(jaxtrain.ConfigError, match="such as 8 or 16"):
        check_batch_size(10, 2, jaxtrain.make_mesh())
    with pytest.raises(jaxtrain.ConfigError, match=r"mesh.tensor is 4.*one of 1, 2\."):
        shape = dataclasses.replace(SHAPE, num_kv_heads=2)
        jaxtrain.create_sharded(lambda: new_state(shape), jaxtrain.make_mesh(tensor=4))
    with pytest.raises(jaxtrain.ConfigError, match="fit: 1, 2, 4"):
        jaxtrain.make_mesh(fsdp=3)


def test_a_real_failed_allocation_gets_advice():
    with pytest.raises(Exception, match=r"train\.accumulation"), memory_advice():
        jax.jit(lambda x: jnp.broadcast_to(x, (2**30, 2**28)))(1.0).block_until_ready()


@pytest.mark.parametrize(
    "platform, kernel, sign",
    [("cuda", "portable", "stablehlo.dot_general"), ("tpu", "splash", "tpu_custom_call")],
)
def test_the_sharded_train_step_lowers_for_accelerators(platform, kernel, sign):
    options = {"head_dim": 64, "num_kv_heads": 2, "remat": True, "scan_layers": True}
    shape = dataclasses.replace(SHAPE, max_len=2048, attention=kernel, **options)
    mesh = jaxtrain.make_mesh(1, 2, 2)

    def step(state, batch):
        with use_mesh(mesh):
            return jaxtrain.train_step(
                state,
                batch,
                loss_fn=language_model_loss,
                accumulation=2,
                compute_dtype=jnp.bfloat16,
            )

    state = jax.eval_shape(lambda: new_state(shape))
    layout = jaxtrain.core.sharding.state_shardings(state, mesh)
    compiled = jax.jit(step, in_shardings=(layout, None))
    text = jax.export.export(compiled, platforms=[platform])(
        state, packed_batch(0, 4, 2048)
    ).mlir_module()
    assert sign in text and "bf16" in text
    assert "2048x2048" not in text


def attention_and_gradients(attend, dtype=jnp.float32, length=256):
    keys = jax.random.split(jax.random.key(0), 4)
    q, d_out = (jax.random.normal(key, (2, length, 4, 64), dtype) for key in keys[:2])
    k, v = (jax.random.normal(key, (2, length, 2, 64), dtype) for key in keys[2:])
    out, pull = jax.vjp(attend, q, k, v)
    return [x.astype(jnp.float32) for x in (out, *pull(d_out))]


@pytest.mark.parametrize("packed", [False, True])
def test_the_tpu_kernel_matches_the_portable_path_with_gradients(packed):
    options = {
        "causal": True,
        "segment_ids": packed_batch(0, 2, 384)["segment_ids"] if packed else None,
    }

    mesh = jaxtrain.make_mesh(2, 1, 2) if packed else jaxtrain.make_mesh(1)

    def splash(q, k, v):
        with use_mesh(mesh):
            return fused_attention("splash", q, k, v, interpret=True, **options)

    whole = jax.NamedSharding(mesh, jax.P())
    found = jax.jit(lambda: attention_and_gradients(splash, length=384), out_shardings=whole)()
    expected = attention_and_gradients(functools.partial(attention, **options), length=384)
    for a, b in zip(found, expected, strict=True):
        np.testing.assert_allclose(a, b, atol=1e-4)


@pytest.mark.parametrize(
    "native, call, chosen",
    [
        ("cudnn", (4096, 64, jnp.bfloat16, False), "cudnn"),
        ("cudnn", (1024, 64, jnp.bfloat16, True), "cudnn"),
        ("cudnn", (4096, 64, jnp.bfloat16, True), "portable"),
        ("cudnn", (512, 64, jnp.float32, False), "portable"),
        ("cudnn", (512, 256, jnp.bfloat16, False), "portable"),
        ("splash", (4096, 128, jnp.bfloat16, True), "splash"),
        ("splash", (100, 128, jnp.bfloat16, False), "portable"),
    ],
)
def test_a_kernel_is_chosen_only_within_its_limits_and_said_aloud(
    monkeypatch, caplog, native, call, chosen
):
    monkeypatch.setattr(kernels, "_native_kernel", lambda: native)
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    kernels._log_once.cache_clear()
    with caplog.at_level("INFO", "jaxtrain"):
        assert choose_kernel("auto", *call) == chosen
    assert f"Attention: {chosen}" in caplog.text
    if chosen == "portable":
        with pytest.raises(jaxtrain.ConfigError, match=f"{native} needs"):
            choose_kernel(native, *call)


needs_gpu = pytest.mark.skipif(jax.default_backend() != "gpu", reason="needs an NVIDIA card")


@pytest.mark.gpu
@needs_gpu
@pytest.mark.parametrize("packed", [False, True])
def test_cudnn_matches_the_portable_path_with_gradients(packed):
    options = {
        "causal": True,
        "segment_ids": packed_batch(0, 2, 256)["segment_ids"] if packed else None,
    }
    paths = functools.partial(fused_attention, "cudnn"), attention
    found, expected = (
        attention_and_gradients(functools.partial(p, **options), jnp.bfloat16) for p in paths
    )
    for a, b in zip(found, expected, strict=True):
        assert jnp.linalg.norm(a - b) < 0.02 * jnp.linalg.norm(b)


@pytest.mark.gpu
@needs_gpu
def test_bfloat16_training_on_a_gpu_uses_cudnn_and_follows_float32():
    def losses(dtype):
        state = jaxtrain.create_sharded(new_state, jaxtrain.make_mesh())
        step, found = jaxtrain.make_train_step(language_model_loss, compute_dtype=dtype), []
        text = step.trace(state, packed_batch(0)).lower().as_text()
        assert ("cudnn" in text) == (dtype is not None)
        for seed in range(6):
            state, metrics = step(state, packed_batch(seed))
            found.append(float(metrics["loss"]))
        return found

    np.testing.assert_allclose(losses(jnp.bfloat16), losses(None), atol=0.05)
