"""Arrays as columns, against the same data as a list of dict rows."""

import pickle

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxtrain import DataError, TaskLoader

X, Y = np.arange(60, dtype=np.float32).reshape(20, 3), np.arange(20)
ROWS = [{"x": x, "y": y} for x, y in zip(X, Y, strict=True)]


@given(st.integers(1, 25), st.integers(0, 99), st.integers(0, 3))
def test_every_form_gives_the_batches_of_the_rows(size, step, seed):
    def batch(data):
        return TaskLoader(data, size, drop_last=False, seed=seed).batch(step)

    expected = batch(ROWS)
    np.testing.assert_equal(batch({"x": X, "y": Y}), expected)
    for data in [(X, Y), {"default": (X, Y)}, list(zip(X, Y, strict=True))]:
        x, y = found = pickle.loads(pickle.dumps(batch(data)))
        np.testing.assert_equal({"x": x, "y": y, "task_id": found["task_id"]}, expected)


def test_a_memory_map_is_indexed_by_the_batch_and_not_by_the_row(tmp_path):
    reads = []

    class Counted(np.memmap):
        def __getitem__(self, index):
            reads.append(np.size(index))
            return super().__getitem__(index)

    np.save(tmp_path / "x.npy", X)
    loader = TaskLoader((np.load(tmp_path / "x.npy", mmap_mode="r").view(Counted), Y), 8)
    loader.batch(0)
    reads.clear()
    x, y = loader.batch(1)
    assert reads == [8]
    np.testing.assert_array_equal(x, X[y])


def test_a_tuple_stays_one_in_streams_sweeps_and_transformations():
    loader = TaskLoader((X, jax.numpy.asarray(Y)), 8, shuffle=False)
    assert [y.tolist() for _, y in loader] == [[*range(8)], [*range(8, 16)]]
    last = jax.tree.map(lambda array: array[2:6], [*loader.sweep()][-1])
    assert (last[1].tolist(), last["task_id"].tolist()) == ([18, 19, 16, 16], [0, 0, -1, -1])


def test_arrays_stay_tasks_under_a_collate_fn():
    loader = TaskLoader({"a": X, "b": X}, 4, collate_fn=lambda rows: {"x": np.stack(rows)})
    assert loader.task_names == ["a", "b"]


def test_unequal_columns_and_ragged_tuples_are_refused():
    with pytest.raises(DataError, match="'x': 20, 'y': 19"):
        TaskLoader({"x": X, "y": Y[1:]}, 4)
    with pytest.raises(DataError, match=r"Item \[0\] of the rows varies in length"):
        TaskLoader([([1], 0), ([1, 2], 0)], 2).batch(0)
