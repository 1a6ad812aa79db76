import math
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxtrain.data.loader.quotas import Mixture, Quotas, read_schedules
from jaxtrain.errors import ConfigError

WEIGHTS = st.lists(st.integers(0, 1000), min_size=1, max_size=40).filter(any)


@given(WEIGHTS, st.integers(1, 300), st.sampled_from([0, 10**3, 10**9, 10**15]))
def test_batches_are_within_one_row_and_totals_never_drift(weights, rows, first):
    shares = [Fraction(weight, sum(weights)) for weight in weights]
    quotas = Quotas(rows, [0], [shares])
    drift = math.ceil(math.log2(len(weights))) / 2
    for batch in range(first, first + 25):
        before, after = quotas.totals(batch), quotas.totals(batch + 1)
        assert sum(after) - sum(before) == rows
        for share, a, b in zip(shares, before, after, strict=True):
            assert math.floor(share * rows) <= b - a <= math.ceil(share * rows)
            assert abs(a - share * rows * batch) <= drift


def shares(weights, sizes=(100, 400), temperature=None, step=0):
    return Mixture(sizes, read_schedules(["a", "b"], weights), temperature).at(step)


def test_temperature_multiplies_the_weights():
    assert shares(None) == [0.5, 0.5]
    assert shares(None, temperature=1) == [Fraction(1, 5), Fraction(4, 5)]
    assert shares(None, temperature=0.5) == [Fraction(1, 3), Fraction(2, 3)]
    assert shares({"a": 6}, temperature=0.5) == [0.75, 0.25]


def test_only_the_ratio_of_weights_matters():
    assert shares({"a": 0.1, "b": 0.3}) == shares({"b": np.int64(3)}) == [0.25, 0.75]


def test_a_schedule_holds_from_each_step_until_the_next():
    weights = {"a": {"20": 3, 0: 0, 10: 1}}
    found = [shares(weights, step=step)[0] for step in (0, 9, 10, 19, 20, 10**9)]
    assert found == [0, 0, 0.5, 0.5, 0.75, 0.75]


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ({"aa": 1}, "Did you mean a"),
        ([1, 2], "must map task names"),
        ({"a": -1}, "'a' has the weight -1"),
        ({"a": float("nan")}, "weight nan"),
        ({"a": float("inf")}, "weight inf"),
        ({"a": "3"}, "weight '3'"),
        ({"a": {5: 1}}, "step 0"),
        ({"a": {0: 1, -3: 2}}, "step -3"),
        ({"a": {0: 1, 7: 0}, "b": 0}, "weighs 0 at step 7"),
    ],
)
def test_bad_weights_are_named(weights, message):
    with pytest.raises(ConfigError, match=message):
        shares(weights)
