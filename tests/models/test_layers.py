import jax.numpy as jnp
import numpy as np

from jaxtrain.models.layers import Norm


def test_norm_statistics_are_float32_for_half_precision_input():
    x = jnp.asarray([[300.0, -400.0]], jnp.float16)  # The squares overflow float16.
    out = Norm(2, centred=False, bias=False, eps=1e-5)(x)
    assert out.dtype == jnp.float16
    np.testing.assert_allclose(out[0], np.array([300, -400]) / 125000**0.5, rtol=1e-3)
