"""Like blocks are traced once, unless they hold layers of the user's."""

import jax
import jax.numpy as jnp
from flax import nnx

from jaxtrain.models.lm.transformer import Transformer
from jaxtrain.models.transformer_config import TransformerConfig

SHAPE = TransformerConfig(16, 8, d_model=8, num_heads=2, num_layers=3, d_ff=8)
TOKENS = jnp.zeros((1, 4), int)


def test_like_blocks_are_traced_once():
    model, traced = Transformer(SHAPE, jax.random.key(0)), []
    model = jax.tree.map(lambda x: x.astype("float32"), model)  # A weak type is traced apart.

    def attend(mixer, q, k, v):
        traced.append(q.shape)
        return v

    jax.make_jaxpr(lambda: model.hidden(TOKENS, attends=attend))()
    assert traced == [(1, 4, 2, 4)]


def test_a_layer_with_a_state_of_its_own_keeps_its_changes():
    class Counting(nnx.Module):
        def __init__(self):
            self.calls = nnx.Variable(jnp.zeros((), int))

        def __call__(self, x):
            self.calls[...] += 1
            return x

    model = Transformer(SHAPE, jax.random.key(0))
    for block in model.blocks:
        block.mlp_norm = Counting()
    nnx.jit(lambda model: model(TOKENS))(model)
    assert [int(block.mlp_norm.calls[...]) for block in model.blocks] == [1, 1, 1]
