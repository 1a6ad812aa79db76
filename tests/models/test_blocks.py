import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxtrain.core.model_def import named_leaves
from jaxtrain.models.blocks import MATRICES_PER_BLOCK, Block, make_attend, run_blocks
from jaxtrain.models.transformer_config import block_config


def test_an_encoder_block_agrees_with_numpy():
    """SigLIP's block: LayerNorm, biases, tanh GELU, and attention that sees every position."""
    sizes = {"d_model": 6, "num_heads": 2, "num_layers": 1, "d_ff": 10}
    config = block_config(**sizes, norm="layernorm", activation="gelu_tanh", bias=True)
    shapes = jax.eval_shape(
        lambda: Block(config, iter(jax.random.split(jax.random.key(0), MATRICES_PER_BLOCK)))
    )
    rng = np.random.default_rng(0)
    block = jax.tree.map(lambda x: jnp.asarray(rng.normal(0, 0.5, x.shape), x.dtype), shapes)
    weights = jax.device_get(named_leaves(nnx.to_pure_dict(nnx.state(block))))
    patches = rng.normal(size=(2, 5, 6)).astype("float32")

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
        return run_blocks(config, [block], x, make_attend(config, causal=False))

    np.testing.assert_allclose(encode(block, patches), x + linear("down", h), atol=1e-4)
