import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxtrain
from jaxtrain.core.model_def import named_leaves
from jaxtrain.models.block_parts import BlockParts, CrossAttention, EncoderOutput, FeedForward
from jaxtrain.models.blocks import Block, make_attend, run_blocks
from jaxtrain.models.hashed_random import key_stream
from jaxtrain.models.layers import Linear
from jaxtrain.models.transformer_config import block_config

SIZES = {"d_model": 6, "num_heads": 2, "num_layers": 1, "d_ff": 10}


def random_block(config, parts=None):
    """A block with every norm and bias moved from its start, and its weights by path."""
    shapes = jax.eval_shape(lambda: Block(config, key_stream(jax.random.key(0)), parts))
    rng = np.random.default_rng(0)
    block = jax.tree.map(lambda x: jnp.asarray(rng.normal(0, 0.5, x.shape), x.dtype), shapes)
    return block, jax.device_get(named_leaves(nnx.to_pure_dict(nnx.state(block))))


def test_an_encoder_block_agrees_with_numpy():
    """SigLIP's block: LayerNorm, biases, tanh GELU, and attention that sees every position."""
    config = block_config(**SIZES, norm="layernorm", activation="gelu_tanh", bias=True)
    block, weights = random_block(config)
    patches = np.random.default_rng(1).normal(size=(2, 5, 6)).astype("float32")

    def linear(name, x):
        return x @ weights[f"{name}/kernel"] + weights[f"{name}/bias"]

    def norm(name, x):
        x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)
        return x * weights[f"{name}/scale"] + weights[f"{name}/bias"]

    q, k, v = (linear(n, norm("attention_norm", patches)).reshape(2, 5, 2, 3) for n in "qkv")
    scores = np.exp(np.einsum("bihd,bjhd->bhij", q, k) / 3**0.5)
    mixed = np.einsum("bhij,bjhd->bihd", scores / scores.sum(-1, keepdims=True), v)
    x = patches + linear("out", mixed.reshape(2, 5, 6))
    h = linear("up", norm("mlp_norm", x))
    h = h / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (h + 0.044715 * h**3)))

    @jax.jit
    def encode(block, x):
        return run_blocks(config, [block], x, make_attend(causal=False))

    np.testing.assert_allclose(encode(block, patches), x + linear("down", h), atol=1e-4)


def test_a_block_that_attends_to_an_encoder_agrees_with_pytorchs_decoder_layer():
    torch = pytest.importorskip("torch")
    config = block_config(**SIZES, norm="layernorm", activation="gelu", bias=True)
    parts = BlockParts(cross_attention=CrossAttention(), norm_place="after")
    block, ours = random_block(config, parts)
    theirs = {}
    for name, start in (("self_attn", ""), ("multihead_attn", "cross_")):
        for mine, other in (("kernel", "weight"), ("bias", "bias")):
            joined = np.concatenate([ours[f"{start}{x}/{mine}"].T for x in "qkv"])
            theirs[f"{name}.in_proj_{other}"] = joined
            theirs[f"{name}.out_proj.{other}"] = ours[f"{start}out/{mine}"].T
    names = {"linear1": "up", "linear2": "down"}
    names |= {"norm1": "attention_norm", "norm2": "cross_norm", "norm3": "mlp_norm"}
    for name, mine in names.items():
        theirs[f"{name}.weight"] = ours[f"{mine}/{'scale' if 'norm' in name else 'kernel'}"].T
        theirs[f"{name}.bias"] = ours[f"{mine}/bias"]
    layer = torch.nn.TransformerDecoderLayer(6, 2, 10, 0, "gelu", batch_first=True)
    layer.load_state_dict({name: torch.tensor(x.copy()) for name, x in theirs.items()})

    rng = np.random.default_rng(1)
    x, encoded = (rng.normal(size=(2, length, 6)).astype("f") for length in (5, 7))
    mask = np.arange(7) < [[7], [3]]
    later, padding = torch.ones(5, 5, dtype=bool).triu(1), torch.tensor(~mask)
    expected = layer(torch.tensor(x), torch.tensor(encoded), later, None, None, padding)
    found = block(x, make_attend(causal=True), encoded=EncoderOutput(encoded, mask))
    np.testing.assert_allclose(found, expected.detach(), atol=1e-4)


@dataclasses.dataclass(frozen=True)
class RunningSum:
    """A mixer that is no attention."""

    def build(self, config, keys):
        return {"mix": Linear(jnp.eye(config.d_model), bias=False)}

    def __call__(self, block, x, context):
        return block.mix(x).reshape(-1, context.length, x.shape[1]).cumsum(1).reshape(x.shape)


def test_a_family_chooses_its_mixer_and_norms_around_each_part():
    config = block_config(**SIZES, activation="relu2")
    block, weights = random_block(config, BlockParts(RunningSum(), norm_place="around"))
    x = np.random.default_rng(1).normal(size=(2, 5, 6)).astype("f")

    def norm(name, x):
        return x / np.sqrt((x**2).mean(-1, keepdims=True) + 1e-5) * weights[f"{name}_norm/scale"]

    y = x + norm("attention_output", (norm("attention", x) @ weights["mix/kernel"]).cumsum(1))
    wide = np.maximum(norm("mlp", y) @ weights["up/kernel"], 0) ** 2
    expected = y + norm("mlp_output", wide @ weights["down/kernel"])
    np.testing.assert_allclose(block(x, None), expected, atol=1e-4)
    with pytest.raises(ValueError, match="Two parts of a block have a layer named gate"):
        random_block(config, BlockParts(FeedForward()))


def test_layers_of_different_parts_run_and_take_adapters_even_under_scan_layers():
    config = jaxtrain.TransformerConfig(11, 8, 8, 2, 2, 8)
    parts, tokens = [BlockParts(RunningSum()), BlockParts()], np.arange(8)[None]
    plain, scanned = (
        jaxtrain.Transformer(dataclasses.replace(config, scan_layers=on), jax.random.key(0), parts)
        for on in (False, True)
    )
    np.testing.assert_array_equal(scanned(tokens), plain(tokens))
    adapted = jaxtrain.add_lora(plain, jax.random.key(1), rank=2, targets=["mix", "q"])
    assert adapted.blocks[0].mix.lora_b.shape == adapted.blocks[1].q.lora_b.shape == (2, 8)


def test_the_stream_of_keys_is_that_of_one_split():
    stream = key_stream(jax.random.key(3))
    found = jnp.stack([next(stream) for _ in range(300)])
    assert (found == jax.random.split(jax.random.key(3), 300)).all()
