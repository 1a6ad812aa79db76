"""Adapters, against the same model with each adapter added to its kernel by NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxtrain
from jaxtrain.core.model_def import named_leaves
from jaxtrain.models.diffusion.transformer import DiffusionTransformer
from jaxtrain.models.lm.transformer import Transformer
from jaxtrain.models.lora import ADAPTERS, add_lora
from jaxtrain.models.transformer_config import TransformerConfig

KEY = jax.random.key(0)
X = np.random.default_rng(0).normal(size=(2, 3, 4)).astype("float32")


class Squashed(nnx.Linear):
    def __call__(self, x):
        return jnp.tanh(super().__call__(2 * x))


class ByHand(nnx.Linear):
    def __call__(self, x):
        return x @ self.kernel[...]


class EveryKind(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.first = self.shared = nnx.Linear(4, 4, rngs=rngs)
        self.subclasses = nnx.Sequential(Squashed(4, 4, rngs=rngs), ByHand(4, 4, rngs=rngs))
        self.attention = nnx.MultiHeadAttention(2, 4, decode=False, rngs=rngs)
        self.stack = nnx.vmap(lambda key: nnx.Linear(4, 4, rngs=nnx.Rngs(key)))(
            jax.random.split(KEY, 3)
        )
        self.across = nnx.LinearGeneral(3, 5, axis=1, rngs=rngs)

    def __call__(self, x):
        x = self.attention(self.subclasses(self.shared(self.first(x))))
        x, _ = jax.lax.scan(lambda x, layer: (layer(x), None), x, self.stack)
        return self.across(x)


def arrays(model):
    return named_leaves(nnx.to_pure_dict(nnx.state(model, nnx.Param)))


def adapted_paths(build, **options):
    model = nnx.eval_shape(lambda: add_lora(build(), KEY, **options))
    return {path.removesuffix("/lora_a") for path in arrays(model) if path.endswith("lora_a")}


def randomize(model):
    rng = np.random.default_rng(0)
    for _, variable in nnx.to_flat_state(nnx.state(model, nnx.Param)):
        variable.set_value(jnp.asarray(rng.normal(0, 0.4, variable.shape), jnp.float32))
    return model


def test_every_kind_of_layer_computes_as_if_its_adapter_were_in_its_kernel():
    model = randomize(nnx.eval_shape(lambda: add_lora(EveryKind(), KEY, rank=2, alpha=3)))
    merged, values = nnx.eval_shape(EveryKind), jax.device_get(arrays(model))
    for path, variable in nnx.to_flat_state(nnx.state(merged, nnx.Param)):
        layer, value = "/".join(map(str, path[:-1])), values["/".join(map(str, path))]
        if path[-1] == "kernel":
            change = 1.5 * values[f"{layer}/lora_a"] @ values[f"{layer}/lora_b"]
            value = value + change.reshape(value.shape)
        variable.set_value(jnp.asarray(value))

    def forward(model, dtype=jnp.float32):
        graph, state = nnx.split(model)
        state = jax.tree.map(lambda x: x.astype(dtype), state)
        return nnx.merge(graph, state)(X.astype(dtype))

    np.testing.assert_allclose(nnx.jit(forward)(model), nnx.jit(forward)(merged), atol=1e-4)
    assert nnx.eval_shape(lambda m: forward(m, jnp.bfloat16), model).dtype == jnp.bfloat16


def test_a_bare_layer_starts_unchanged_and_trains_its_adapter_alone():
    layer = nnx.Linear(4, 4, rngs=nnx.Rngs(0))
    before = layer(X)
    np.testing.assert_array_equal(add_lora(layer, KEY)(X), before)
    state = jaxtrain.TrainState.create(layer, optax.sgd(0.01), trainable=ADAPTERS)
    assert list(named_leaves(state.params)) == ["lora_a", "lora_b"]
    step = jaxtrain.make_train_step(lambda model, batch, key: jnp.square(model(batch["x"])).mean())
    state, first = step(state, {"x": X})
    state, second = step(state, {"x": X})
    assert second["loss"] < first["loss"]


def transformer(**options):
    return Transformer(TransformerConfig(16, 8, 8, 2, 2, 8, tie_embeddings=False, **options), KEY)


def test_targets_are_names_or_patterns_and_a_transformers_head_is_never_one():
    targets = ["first", "query", "subclasses/*/1"]
    expected = {"first", "attention/query", "subclasses/layers/1"}
    assert adapted_paths(EveryKind, targets=targets) == expected
    names = ["q", "k", "v", "out", "gate", "up", "down"]
    assert adapted_paths(transformer) == {f"blocks/{n}/{name}" for n in "01" for name in names}


def test_a_diffusion_transformer_takes_adapters():
    context = {"text_tokens": np.zeros(4, "int32"), "text_mask": np.ones(4, bool)}
    config = TransformerConfig(16, 4, 8, 2, 2, 8, scan_layers=True)

    def build():
        return DiffusionTransformer(
            config, KEY, shape=(4, 4, 1), patch_size=2, unconditional=context
        )

    assert {"head", "blocks/1/block/q", "text_encoder/blocks/0/up"} < adapted_paths(build)
    x, rows = np.zeros((1, 4, 4, 1)), jax.tree.map(lambda x: x[None], context)
    assert jax.eval_shape(lambda: add_lora(build(), KEY)(x, np.zeros(1), rows)).shape == x.shape


@pytest.mark.parametrize("targets", [None, ["blocks/0/q"]])
def test_frozen_weights_are_never_stacked_for_a_scan(targets):
    def scans(model):
        return "scan[" in str(jax.make_jaxpr(lambda: model()(np.zeros((1, 4), "int32")))())

    assert scans(lambda: transformer(scan_layers=True))
    assert not scans(lambda: add_lora(transformer(scan_layers=True), KEY, targets=targets))


def test_remat_gives_the_adapters_the_same_gradients():
    def gradients(remat):
        model = randomize(nnx.eval_shape(lambda: add_lora(transformer(remat=remat), KEY)))
        graph, adapters, rest = nnx.split(model, nnx.LoRAParam, ...)

        def loss(adapters):
            return nnx.merge(graph, adapters, rest)(np.arange(8).reshape(2, 4)).var()

        return np.concatenate(jax.tree.leaves(jax.jit(jax.grad(loss))(adapters)), axis=None)

    plain = gradients(False)
    assert np.abs(plain).max() > 0.01
    np.testing.assert_allclose(gradients(True), plain, atol=1e-5)


def einsum():
    return nnx.Einsum("ab,bc->ac", (4, 4), rngs=nnx.Rngs(0))


def test_layers_that_cannot_be_adapted_are_named_in_one_warning():
    def build():
        batched = nnx.LinearGeneral(4, 4, batch_axis={0: 2}, rngs=nnx.Rngs(0))
        return nnx.Sequential(einsum(), batched, nnx.Linear(4, 4, rngs=nnx.Rngs(0)))

    with pytest.warns(UserWarning, match=r"layers/0 \(Einsum\), layers/1 \(LinearGeneral\)"):
        assert adapted_paths(build) == {"layers/2"}


@pytest.mark.parametrize(
    "build, options, message",
    [
        (lambda: {"w": X}, {}, "model.lora needs an NNX module, but the model is a dict"),
        (lambda: nnx.LayerNorm(4, rngs=nnx.Rngs(0)), {}, "model.lora .* the model has none"),
        (einsum, {}, "model.lora cannot adapt .*Einsum"),
        (lambda: add_lora(transformer(), KEY), {}, "adapters already. Remove model.lora"),
        (transformer, {"targets": ["q_proj"]}, "'q_proj'.*down, gate, k, out, q, up, v"),
        (transformer, {"targets": []}, "model.lora.targets is empty"),
        (einsum, {"rank": 0}, "model.lora.rank is 0"),
        (einsum, {"alpha": 0}, "model.lora.alpha is 0"),
    ],
)
def test_what_cannot_work_is_refused(build, options, message):
    with pytest.raises(jaxtrain.ConfigError, match=message):
        adapted_paths(build, **options)


@pytest.mark.parametrize("is_ours", [False, True])
def test_dropout_zeroes_only_the_adapters_input_anew_at_each_step_and_call(is_ours):
    from jaxtrain.models.layers import Linear

    layer = Linear(jnp.zeros((1, 1)), bias=False) if is_ours else nnx.Linear(1, 1, rngs=nnx.Rngs(0))
    model = add_lora(nnx.Sequential(layer), jax.random.key(0), rank=1, alpha=1, dropout=0.25)
    layer.kernel[...], layer.lora_a[...], layer.lora_b[...] = jnp.ones((3, 1, 1))
    state = jaxtrain.TrainState.create(model, optax.sgd(0.0), trainable=nnx.LoRAParam)
    ones = np.ones((4000, 1), "f")

    def loss_fn(model, batch, key):
        return model(batch)[:, 0], {"again": model(batch)[:, 0]}

    step = jaxtrain.make_train_step(loss_fn, donate=False, per_row=True)
    outputs = [
        np.asarray(step(state.replace(step=number), ones)[1]["rows"].sums[name][0])
        for number, name in [(0, "loss"), (0, "loss"), (0, "again"), (1, "loss")]
    ]
    np.testing.assert_allclose(np.unique(outputs[0]), [1, 1 + 4 / 3], 1e-6)
    assert np.mean(outputs[0] == 1) == pytest.approx(0.25, abs=0.03)
    agreements = [np.mean(outputs[0] == other) for other in outputs[1:]]
    assert agreements == pytest.approx([1, 10 / 16, 10 / 16], abs=0.03)
    np.testing.assert_array_equal(state.model(ones), 2)
