import json
import threading
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxtrain.data.loader.loader import TaskLoader
from jaxtrain.errors import ConfigError, DataError

STRATEGIES = ["balanced", "round_robin", "random"]


def tasks_of(*sizes):
    return {f"t{t}": [{"x": 1000 * t + i} for i in range(size)] for t, size in enumerate(sizes)}


def plain(batch):
    return {key: array.tolist() for key, array in batch.items()}


class Numbers:
    def __init__(self, size, dtype=np.int64):
        self.size, self.dtype, self.single_reads = size, dtype, 0

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        self.single_reads += 1
        return {"x": np.array([index, -index], self.dtype)}

    def take(self, indices):
        raise AssertionError("an unrelated take was called")


class BatchedNumbers(Numbers):
    batched = True

    def take(self, indices):
        return {"x": np.stack([indices, -indices], 1).astype(self.dtype)}


@given(
    st.lists(st.integers(8, 30), min_size=1, max_size=4),
    st.sampled_from(STRATEGIES),
    st.sampled_from([2, 4]),
    st.booleans(),
    st.sampled_from([0, 10**9]),
)
def test_shards_join_into_the_one_process_batch(sizes, strategy, count, drop_last, first):
    def everything(**shard):
        loader = TaskLoader(tasks_of(*sizes), 8, strategy=strategy, drop_last=drop_last, **shard)
        steps = range(first, first + len(loader))
        return [*({**loader.batch(s), "i": loader.indices(s)} for s in steps), *loader.sweep()]

    shards = [everything(process_index=i, process_count=count) for i in range(count)]
    for whole, *parts in zip(everything(), *shards, strict=True):
        assert plain(whole) == {key: [v for part in parts for v in part[key]] for key in whole}


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_short_last_batch_ends_in_copies_of_a_real_row(strategy):
    loader = TaskLoader(tasks_of(100, 3), 10, strategy=strategy, drop_last=False)
    batch, indices = loader.batch(10), loader.indices(10)
    assert len(loader) == len(list(loader)) == 11
    assert (batch["task_id"].dtype, indices.dtype) == (np.int32, np.int64)
    assert batch["x"][:3].tolist() == (1000 * batch["task_id"] + indices)[:3].tolist()
    assert batch["task_id"][3:].tolist() == indices[3:].tolist() == [-1] * 7
    assert set(batch["x"][3:]) == {batch["x"][0]}


@pytest.mark.parametrize("batch_size", [1, 5, 64, 200])
def test_a_sweep_counts_each_row_once_whatever_the_sampling(batch_size):
    tasks = tasks_of(5, 103)
    batches = TaskLoader(tasks, batch_size, weights={"t0": 0}).sweep()
    found = [(t, x) for b in batches for t, x in zip(b["task_id"], b["x"], strict=True)]
    expected = [(t, row["x"]) for t, rows in enumerate(tasks.values()) for row in rows]
    assert found[:108] == expected
    assert [t for t, _ in found[108:]] == [-1] * (-108 % batch_size)


def test_less_than_a_batch_is_refused_only_for_training():
    loader = TaskLoader([{"x": 1}], 4)
    assert loader and loader.task_names == ["default"]
    assert loader.get_statistics()["steps_per_epoch"] == 0
    for use in (len, list, TaskLoader.stream, lambda loader: loader.batch(0)):
        with pytest.raises(DataError, match="fewer than one batch of 4"):
            use(loader)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_billion_rows_and_steps_need_no_index(strategy):
    tracemalloc.start()
    loader = TaskLoader(Numbers(10**9), 8, strategy=strategy, process_count=1)
    batch = loader.batch(10**9)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1_000_000
    assert batch["x"][:, 0].tolist() == loader.indices(10**9).tolist()


@pytest.mark.parametrize("dtype", [np.int64, np.float32])
def test_batched_sources_give_the_same_batches(dtype):
    fast, slow = (
        TaskLoader({"a": kind(50), "b": kind(7, dtype)}, 8, drop_last=False)
        for kind in (BatchedNumbers, Numbers)
    )
    for step in range(10):
        np.testing.assert_array_equal(fast.batch(step)["x"], slow.batch(step)["x"], strict=True)


def test_a_batched_source_is_not_read_row_by_row():
    source = BatchedNumbers(1000)
    loader = TaskLoader(source, 8)
    loader.batch(0)
    source.single_reads = 0
    loader.batch(1)
    assert source.single_reads == 0


def test_collate_fn_replaces_stacking():
    loader = TaskLoader([(1, 2), (3, 4)], 2, shuffle=False, collate_fn=lambda r: {"x": np.array(r)})
    assert plain(loader.batch(0)) == {"x": [[1, 2], [3, 4]], "task_id": [0, 0]}


@pytest.mark.parametrize("prefetch", [0, 2])
def test_streams_and_epochs_give_the_batches_of_their_steps_and_leave_no_thread(prefetch):
    threads = set(threading.enumerate())
    loader = TaskLoader(tasks_of(9, 4), 4, prefetch=prefetch)
    with loader.stream(10**9) as stream:
        for step in range(10**9, 10**9 + 8):
            assert plain(next(stream)) == plain(loader.batch(step))
    loader.set_epoch(2)
    assert [plain(batch) for batch in loader] == [plain(loader.batch(s)) for s in (6, 7, 8)]
    assert set(threading.enumerate()) <= threads


def test_an_error_in_a_source_arrives_at_its_step_with_its_row():
    class Broken(Numbers):
        def __getitem__(self, index):
            return {"x": 1 // (index - 5)}

    stream = TaskLoader({"qa": Broken(8)}, 4, shuffle=False).stream(0)
    assert len(next(stream)["x"]) == 4
    with pytest.raises(DataError, match=r"'qa' row 5 .*ZeroDivisionError.*test_loader.py line"):
        next(stream)
    assert stream.closed


@pytest.mark.parametrize(
    ("change", "step", "named"),
    [
        ({}, 5, []),
        ({"seed": 1}, 5, ["seed"]),
        ({"seed": 1}, 0, []),
        ({"batch_size": 2}, 0, ["batch_size"]),
        ({"strategy": "random", "shuffle": False}, 5, ["strategy", "shuffle"]),
        ({"drop_last": False}, 1, ["drop_last"]),
        ({"tasks": tasks_of(9, 5)}, 5, ["tasks"]),
        ({"tasks": dict(reversed(tasks_of(9, 4).items()))}, 5, ["tasks"]),
        ({"weights": {"t0": {0: 1, 5: 3}}}, 5, []),
        ({"weights": {"t0": {0: 1, 4: 3}}}, 5, ["weights"]),
        ({"weights": {"t0": {0: 2, 3: 7}, "t1": {0: 2, 3: 7}}}, 5, []),
        ({"temperature": 1}, 5, ["temperature"]),
        ({"workers": 3, "prefetch": 9}, 5, []),
    ],
)
def test_differences_name_what_would_change_the_past(change, step, named):
    settings = {"tasks": tasks_of(9, 4), "batch_size": 4}
    old, new = TaskLoader(**settings), TaskLoader(**settings | change)
    stored = json.loads(json.dumps(old.describe(), sort_keys=True))
    assert [sentence.split()[0] for sentence in new.differences(stored, step)] == named
    same = all(plain(old.batch(s)) == plain(new.batch(s)) for s in range(step))
    assert named or (same and len(old) == len(new))


def test_reports_show_the_real_mixture_and_sharding():
    loader = TaskLoader(tasks_of(90, 10), 8, weights={"t1": 3}, process_index=1, process_count=2)
    assert loader.get_task_distribution(7) == {"t0": 0.25, "t1": 0.75}
    expected = {"task_sizes": {"t0": 90, "t1": 10}, "steps_per_epoch": 12, "local_batch_size": 4}
    assert expected.items() <= loader.get_statistics().items()


def test_unused_weights_are_said_aloud(caplog):
    TaskLoader(tasks_of(4, 4), 4, strategy="random", weights={"t0": 1})
    assert not caplog.text
    TaskLoader(tasks_of(4, 4), 4, strategy="random", weights={"t0": 2})
    assert "uses no weights" in caplog.text


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"tasks": tasks_of(5, 0)}, DataError, "'t1' is empty"),
        ({"tasks": {}}, DataError, "no tasks"),
        ({"tasks": "novel.txt"}, DataError, "is a str"),
        ({"tasks": iter([])}, DataError, "__len__"),
        ({"batch_size": 0}, ConfigError, "batch_size is 0"),
        ({"strategy": "balance"}, ConfigError, "Did you mean balanced"),
        ({"seed": None}, ConfigError, "seed is None"),
        ({"temperature": float("nan")}, ConfigError, "temperature is nan"),
        ({"process_index": 0, "process_count": 3}, ConfigError, "multiple of 3"),
        ({"process_index": 2, "process_count": 2}, ConfigError, "process_index is 2"),
        ({"process_count": 2}, ConfigError, "process_index is not set"),
        ({"workers": -1}, ConfigError, "workers is -1"),
        ({"pad_to": 0}, ConfigError, "pad_to is 0"),
    ],
)
def test_bad_arguments_are_named(change, error, message):
    with pytest.raises(error, match=message):
        TaskLoader(**{"tasks": tasks_of(5), "batch_size": 4} | change)
