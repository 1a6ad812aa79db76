import numpy as np

from examples import pmap_step


def test_the_pmap_example_learns_to_add():
    np.testing.assert_allclose(pmap_step.main().kernel[...], np.ones((4, 1)), atol=1e-2)
