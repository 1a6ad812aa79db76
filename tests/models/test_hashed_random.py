import statistics

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxtrain.models.hashed_random import normal
from jaxtrain.models.layers import dropout


@pytest.mark.parametrize("rate", [0.1, 0.9])
def test_dropout_drops_its_rate_and_keeps_the_mean(rate):
    out = np.asarray(dropout(jnp.ones((1024, 256)), rate, jax.random.key(0)))
    assert (out == 0).mean() == pytest.approx(rate, abs=0.003)
    np.testing.assert_allclose(out[out != 0], 1 / (1 - rate), rtol=1e-6)


def test_dropout_masks_are_independent_across_keys_rows_and_columns():
    keys = [jax.random.key(seed) for seed in range(4)] + list(jax.random.split(jax.random.key(0)))
    masks = np.array([dropout(jnp.ones((256, 256)), 0.5, key) > 0 for key in keys])
    for series in (masks.reshape(len(keys), -1), masks[0], masks[0].T):
        scores = np.corrcoef(series)[np.triu_indices(len(series), 1)] * series.shape[1] ** 0.5
        assert np.abs(scores).max() < 5
        assert 0.5 < scores.std() < 1.5


def test_normal_has_the_quantiles_of_a_normal_distribution():
    levels = [0.001, 0.02, 0.2, 0.5, 0.8, 0.98, 0.999]
    expected = [statistics.NormalDist(0, 3).inv_cdf(level) for level in levels]
    samples = normal(jax.random.key(0), (1024, 1024), 3.0)
    np.testing.assert_allclose(np.quantile(samples, levels), expected, rtol=0.01, atol=0.01)
