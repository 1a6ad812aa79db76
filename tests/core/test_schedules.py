import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from jaxtrain.core.schedules import SCHEDULES, make_schedule


def rates(name, count, lr=1.0, **options):
    options = {"min_lr": 0.0, "decay_fraction": 0.5} | options
    return np.asarray(make_schedule(name, lr, **options)(np.arange(300)))[:count]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("constant", [0.5, 1, 1, 1, 1, 1, 1, 1]),
        ("linear", [0.5, 1, 1, 0.8, 0.6, 0.4, 0.2, 0.2]),
        ("cosine", [0.5, 1, 1, 0.6 + 0.08**0.5, 0.6, 0.6 - 0.08**0.5, 0.2, 0.2]),
        ("wsd", [0.5, 1, 1, 1, 11 / 15, 7 / 15, 0.2, 0.2]),
    ],
)
def test_each_schedule_has_its_shape(name, expected):
    actual = rates(name, 8, warmup_steps=2, decay_steps=6, min_lr=0.2)
    np.testing.assert_allclose(actual, expected, rtol=1e-6)


@pytest.mark.parametrize("name", SCHEDULES)
@given(st.integers(0, 120), st.integers(0, 250), st.floats(0, 1), st.floats(0, 1))
@example(warmup=100, end=5, floor=0.0, fraction=0.2)
@example(warmup=0, end=1, floor=0.0, fraction=0.2)
def test_the_rate_never_rises_after_the_warm_up(name, warmup, end, floor, fraction):
    options = {"warmup_steps": warmup, "decay_steps": end, "decay_fraction": fraction}
    curve = rates(name, 300, 0.5, min_lr=floor / 2, **options)
    assert (np.diff(curve[:warmup], prepend=0) > 0).all()
    assert curve[warmup] == pytest.approx(0.5)
    assert (np.diff(curve[warmup:]) <= 0).all()
    final = 0.5 if name == "constant" else floor / 2
    np.testing.assert_allclose(curve[max(end, warmup + 1) :], final, atol=1e-7)
