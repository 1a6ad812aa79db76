import numpy as np
import pytest

from jaxtrain.data.loader.loader import TaskLoader
from jaxtrain.data.loader.sources import split_by_field, split_by_indices
from jaxtrain.errors import DataError

ROWS = [{"x": i, "kind": "odd" if i % 2 else "even"} for i in range(5)]


def values(tasks):
    return {name: [row["x"] for row in task] for name, task in tasks.items()}


def test_split_by_field_groups_rows_in_order():
    assert list(values(split_by_field(ROWS, "kind")).items()) == [
        ("even", [0, 2, 4]),
        ("odd", [1, 3]),
    ]


def test_split_by_indices_keeps_the_given_order():
    assert values(split_by_indices(ROWS, {"a": [4, 0], "b": range(1, 3)})) == {
        "a": [4, 0],
        "b": [1, 2],
    }


def test_a_dataset_can_be_split_by_its_own_task_id():
    tasks = split_by_field([{"x": i, "task_id": np.int8(9 - i % 2)} for i in range(4)], "task_id")
    loader = TaskLoader(tasks, 4)
    batch = next(loader.sweep())
    assert [loader.task_names[task] for task in batch["task_id"]] == ["9", "9", "8", "8"]
    assert batch["x"].tolist() == [0, 2, 1, 3]


def test_held_out_rows_are_never_trained_on():
    parts = split_by_indices(
        [{"x": i} for i in range(50)], {"train": range(41), "val": range(41, 50)}
    )
    loader = TaskLoader(parts["train"], 4)
    assert {x for step in range(5 * len(loader)) for x in loader.batch(step)["x"]} == set(range(41))


@pytest.mark.parametrize(
    ("split", "argument", "message"),
    [
        (split_by_field, "kinds", "Row 0 has no 'kinds'.*Did you mean kind"),
        (split_by_indices, {"a": [0, 5]}, "'a' lists row 5"),
        (split_by_indices, {"a": [-1]}, "'a' lists row -1"),
        (split_by_indices, {"a": [True, False]}, "whole numbers"),
    ],
)
def test_bad_splits_are_named(split, argument, message):
    with pytest.raises(DataError, match=message):
        split(ROWS, argument)
