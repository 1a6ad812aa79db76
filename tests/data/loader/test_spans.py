"""Small batches are read many steps at a time, which must change nothing that a reader sees."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxtrain.data.loader.batches import SPAN_STEPS
from jaxtrain.data.loader.loader import TaskLoader
from jaxtrain.errors import DataError


class Stacked:
    batched = True

    def __init__(self, rows, bad_row=None):
        self.rows, self.bad_row, self.reads = rows, bad_row, []

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return {"x": self.rows[index]}

    def take(self, indices):
        if self.bad_row in indices.tolist():
            raise OSError("bad sector")
        self.reads.append(len(indices))
        return {"x": self.rows[indices]}


def plain(batch):
    return [(key, array.dtype, array.tolist()) for key, array in batch.items()]


@given(
    sizes=st.lists(st.integers(6, 90), min_size=1, max_size=3),
    start=st.integers(0, 10**6),
    options=st.fixed_dictionaries(
        {
            "strategy": st.sampled_from(["balanced", "round_robin", "random"]),
            "shuffle": st.booleans(),
            "drop_last": st.booleans(),
            "process_index": st.integers(0, 1),
        }
    ),
)
def test_a_stream_gives_the_batches_of_row_by_row_reading(sizes, start, options):
    rows = {f"t{task}": 1000 * task + np.arange(size) for task, size in enumerate(sizes)}
    stacked = {name: Stacked(values) for name, values in rows.items()}
    listed = {name: [{"x": x} for x in values] for name, values in rows.items()}
    loader, oracle = (TaskLoader(t, 6, process_count=2, **options) for t in (stacked, listed))
    with loader.stream(start) as stream:
        got = [plain(next(stream)) for _ in range(SPAN_STEPS + 2)]
        for number in (0, 1, SPAN_STEPS // 2, SPAN_STEPS - 1, SPAN_STEPS, SPAN_STEPS + 1):
            assert got[number] == plain(oracle.batch(start + number))
        stream.seek(5)
        assert plain(next(stream)) == plain(oracle.batch(5))


@pytest.mark.parametrize(
    ("width", "prefetch", "rows_a_read"), [(1, 2, 4 * SPAN_STEPS), (1, 0, 4), (20_000, 2, 4)]
)
def test_only_small_prefetched_batches_share_a_read(width, prefetch, rows_a_read):
    source = Stacked(np.zeros((8, width), np.float32))
    with TaskLoader(source, 4, prefetch=prefetch).stream() as stream:
        next(stream)
    assert max(source.reads) == rows_a_read


def test_a_bad_row_inside_a_span_is_reported_at_its_own_step():
    stream = TaskLoader(Stacked(np.arange(400), bad_row=41), 4, shuffle=False).stream()
    assert [next(stream)["x"][0] for _ in range(10)] == list(range(0, 40, 4))
    with pytest.raises(DataError, match="bad sector"):
        next(stream)
    assert stream.closed
