import collections

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxtrain.data.loader.permutation import Shuffles, hash_key


def order(size, key, first=0, count=None):
    places = first + np.arange(size if count is None else count)
    return Shuffles([size], [key]).at(np.zeros_like(places), places)


@pytest.mark.parametrize("size", [1, 2, 3, 64, 65, 65_537, 262_145])
def test_a_pass_is_a_permutation_at_awkward_lengths(size):
    assert np.array_equal(np.sort(order(size, hash_key(0))), np.arange(size))


@given(st.integers(1, 3000), st.integers(0, 2**64 - 1), st.integers(0, 10**12))
def test_every_pass_is_a_permutation(size, key, passes):
    assert sorted(order(size, key, passes * size)) == list(range(size))


def test_ranges_read_together_give_what_each_gives_alone():
    together = Shuffles([7, 1000, 30], [0, 1, 2]).at(np.arange(60) % 3, np.arange(60) // 3)
    for i, size in enumerate([7, 1000, 30]):
        assert np.array_equal(together[i::3], order(size, i, count=20))


@pytest.mark.parametrize(("size", "orders"), [(2, 2), (3, 6), (4, 24), (5, 120)])
def test_tiny_ranges_take_all_their_orders_about_equally_often(size, orders):
    passes = order(size, 1, count=size * orders * 400).reshape(-1, size)
    counts = collections.Counter(map(tuple, passes.tolist()))
    assert len(counts) == orders
    assert 310 < min(counts.values()) <= max(counts.values()) < 490


def test_small_shuffles_never_change():
    assert order(64, 1, count=6).tolist() == [25, 49, 17, 30, 42, 53]
    assert order(65, 1, count=6).tolist() == [52, 17, 10, 53, 4, 63]


def test_neighbours_are_scattered():
    rows = order(100_000, hash_key(0))
    assert abs(np.corrcoef(rows, np.arange(len(rows)))[0, 1]) < 0.02
    assert abs(np.corrcoef(rows[1:], rows[:-1])[0, 1]) < 0.02
    # A uniform shuffle has 1 - 1/e as many different gaps as rows.
    assert len(np.unique(np.diff(rows) % len(rows))) == pytest.approx(63_212, rel=0.02)


def test_the_next_seed_is_not_the_next_pass():
    assert not np.array_equal(order(100, hash_key(0), first=100), order(100, hash_key(1)))
