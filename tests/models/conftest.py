import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxtrain.models.lm.transformer import Transformer
from jaxtrain.models.transformer_config import TransformerConfig

SIZES = {
    "vocab_size": 37,
    "max_len": 16,
    "d_model": 16,
    "num_heads": 4,
    "num_layers": 2,
    "d_ff": 24,
}
FAMILIES = {
    "gpt2": {"positions": "learned", "norm": "layernorm", "activation": "gelu", "bias": True},
    "llama": {"num_kv_heads": 2, "head_dim": 6, "qk_norm": True, "tie_embeddings": False},
}


@pytest.fixture(scope="session")
def tiny():
    """Builds a model with large random weights, so that every input clearly moves the output."""

    @functools.cache
    def build(family="llama", **changes):
        config = TransformerConfig(**SIZES | FAMILIES[family] | changes)
        shapes = jax.eval_shape(lambda: Transformer(config, jax.random.key(0)))
        rng = np.random.default_rng(0)
        return jax.tree.map(lambda x: jnp.asarray(rng.normal(0, 0.5, x.shape), x.dtype), shapes)

    return build


@pytest.fixture(scope="session")
def forward():
    return jax.jit(lambda model, tokens, **options: model(tokens, **options))
