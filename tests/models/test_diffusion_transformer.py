import dataclasses

import jax
import numpy as np
import pytest

from jaxtrain import ConfigError
from jaxtrain.models.diffusion.transformer import DiffusionTransformer
from jaxtrain.models.transformer_config import TransformerConfig

CONFIG = TransformerConfig(1, 3, d_model=8, num_heads=2, num_layers=2, d_ff=8)
X, TEXT = (np.random.default_rng(0).normal(size=shape) for shape in ((2, 4, 6, 3), (2, 3, 5)))
MASK = np.array([[True, True, False], [False, False, False]])
call = jax.jit(
    lambda model, text: model(X, np.full(2, 0.5), {"text_embeddings": text, "text_mask": MASK})
)


def random_model(patch_size=2, **changes):
    """With no zeros among its weights, which at first hide every input."""
    config, rng = dataclasses.replace(CONFIG, **changes), np.random.default_rng(0)
    options = {"shape": (4, 6, 3), "patch_size": patch_size, "unconditional": {}, "text_width": 5}
    shapes = jax.eval_shape(lambda: DiffusionTransformer(config, jax.random.key(0), **options))
    return jax.tree.map(lambda leaf: rng.normal(0, 0.5, leaf.shape).astype("float32"), shapes)


def test_only_the_text_under_the_mask_matters():
    model = random_model()
    plain = call(model, TEXT)
    np.testing.assert_array_equal(call(model, np.where(MASK[..., None], TEXT, np.nan)), plain)
    change = np.abs(call(model, -TEXT) - plain).max((1, 2, 3))
    assert change[0] > 0.01 and change[1] == 0


def test_scanned_and_recomputed_blocks_give_the_same():
    found = call(random_model(scan_layers=True, remat=True), TEXT)
    np.testing.assert_allclose(found, call(random_model(), TEXT), atol=1e-4)


def test_half_precision_weights_are_not_promoted_by_float32_inputs():
    model = jax.tree.map(lambda leaf: leaf.astype(jax.numpy.bfloat16), random_model())
    assert jax.eval_shape(call, model, TEXT).dtype == jax.numpy.bfloat16


def test_patches_that_do_not_tile_are_refused_with_sizes_that_do():
    with pytest.raises(ConfigError, match=r"Use one of 1, 2\."):
        random_model(patch_size=4)
