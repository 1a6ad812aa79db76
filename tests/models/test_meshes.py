"""One step function on every kind of mesh."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxtrain
from jaxtrain.core.memory import activation_bytes, memory_advice, state_memory
from jaxtrain.core.model_def import named_leaves
from jaxtrain.core.sharding import check_batch_size
from jaxtrain.models.lm.generate import generate
from jaxtrain.models.lm.loss import language_model_loss
from jaxtrain.models.lm.transformer import Transformer
from jaxtrain.models.transformer_config import TransformerConfig
from jaxtrain.training.devices import choose_mesh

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
    plan = state_memory(jax.eval_shape(new_state), mesh, None)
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
        return activation_bytes(state, language_model_loss, packed_batch(0), None)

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


@dataclasses.dataclass(frozen=True)
class Chip:
    """What JAX reads of a chip of a TPU v5e-8 to lay out a mesh."""

    id: int
    platform, device_kind, process_index, core_on_chip = "tpu", "TPU v5 lite", 0, 0

    @property
    def coords(self):
        return self.id % 2, self.id // 2, 0


@pytest.mark.parametrize("batch_size, count", [(10, 2), (50, 2), (100, 4), (7, 1), (16, 8)])
def test_the_trainer_takes_a_number_of_tpu_chips_that_makes_a_mesh(monkeypatch, batch_size, count):
    state = jaxtrain.TrainState.create({"w": jnp.ones(())}, jaxtrain.optimizer())
    monkeypatch.setattr(jax, "devices", lambda: [Chip(number) for number in range(8)])
    monkeypatch.setattr(jax, "device_count", lambda: 8)
    assert choose_mesh(None, state, batch_size, 1).size == count
    with pytest.raises(jaxtrain.ConfigError, match="first 5 of these TPU v5 lite chips"):
        jaxtrain.make_mesh(5)
