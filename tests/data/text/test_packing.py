import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from jaxtrain.data.preparation.packing import pack


@given(st.lists(st.integers(1, 20), max_size=60))
def test_each_item_is_packed_once_and_no_two_rows_could_be_one(lengths):
    rows = pack(np.array(lengths, np.int64), 20)
    assert sorted(index for row in rows for index in row) == list(range(len(lengths)))
    used = sorted(sum(lengths[index] for index in row) for row in rows)
    assert all(size <= 20 for size in used)
    assert len(used) < 2 or used[0] + used[1] > 20


def test_rows_of_skewed_lengths_are_nearly_full():
    lengths = np.random.default_rng(0).lognormal(4.5, 0.7, 2000).astype(int).clip(1, 512)
    assert lengths.sum() / (512 * len(pack(lengths, 512))) > 0.98


def test_a_file_sorted_by_label_does_not_give_rows_of_one_label():
    rows = pack(np.full(1000, 10), 100)
    assert min(len({index // 100 for index in row}) for row in rows) > 2
