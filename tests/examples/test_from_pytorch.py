import numpy as np
import pytest


def test_the_moved_classifier_gives_pytorchs_outputs_and_next_losses(tmp_path):
    pytest.importorskip("torch")
    from examples import from_pytorch

    gap, ours, theirs = from_pytorch.main(tmp_path)
    assert gap < 1e-5
    assert len(ours) == 20
    np.testing.assert_allclose(ours, theirs, atol=1e-5, rtol=0)
