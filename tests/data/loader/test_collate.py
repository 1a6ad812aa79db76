import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxtrain.data.loader.collate import Collator
from jaxtrain.data.loader.loader import TaskLoader
from jaxtrain.errors import ConfigError, DataError


def collate(rows, batch_size=None, **options):
    return list(TaskLoader(rows, batch_size or len(rows), **options).sweep())


@given(st.lists(st.lists(st.integers(0, 9), max_size=70), max_size=6))
def test_the_mask_gives_back_exactly_the_ragged_values(values):
    values = [[], [0], *values]
    (batch,) = collate([{"ids": ids} for ids in values], pad_value=-100)
    assert [
        ids[mask].tolist() for ids, mask in zip(batch["ids"], batch["ids_mask"], strict=True)
    ] == values
    assert (batch["ids"][~batch["ids_mask"]] == -100).all()
    assert batch["ids"].dtype == np.int64
    assert batch["ids"].shape[1] == min(n for n in (16, 32, 64, 128) if n >= max(map(len, values)))


def test_batches_of_one_row_still_share_shapes_and_dtypes():
    rows = [
        {"ids": [1] * i, "y": i / 2 if i % 2 else i, "x": np.ones(10, np.float32)}
        for i in range(33)
    ]
    layouts = {tuple((k, v.shape, v.dtype.name) for k, v in b.items()) for b in collate(rows, 1)}
    assert layouts == {
        (
            ("ids", (1, n), "int64"),
            ("ids_mask", (1, n), "bool"),
            ("y", (1,), "float64"),
            ("x", (1, 10), "float32"),
            ("task_id", (1,), "int32"),
        )
        for n in (16, 32)
    }


def test_images_stack_and_strings_stay_on_the_host():
    rows = [
        {"in": {"image": np.full((4, 4, 3), i, np.uint8)}, "text": "红\0" * i, "tags": ["a"] * i}
        for i in range(2)
    ]
    (batch,) = collate(rows)
    assert np.array_equal(batch["in"]["image"], np.stack([row["in"]["image"] for row in rows]))
    assert batch["in"]["image"].dtype == np.uint8
    assert batch["text"].tolist() == ["", "红\0"]
    assert [b["tags"].tolist() for b in collate(rows, 1)] == [[[]], [["a"]]]


def test_a_rows_own_mask_is_kept_and_padded_with_zeros():
    rows = [{"ids": [5] * n, "ids_mask": [0] + [1] * (n - 1)} for n in (2, 3)]
    (batch,) = collate(rows, pad_to=4, pad_value=7)
    assert list(batch) == ["ids", "ids_mask", "task_id"]
    assert batch["ids"].tolist() == [[5, 5, 7, 7], [5, 5, 5, 7]]
    assert batch["ids_mask"].tolist() == [[0, 1, 0, 0], [0, 1, 1, 0]]


def test_several_processes_need_a_declared_length():
    rows = [{"ids": [1] * n} for n in (1, 40)]
    with pytest.raises(ConfigError, match="Set pad_to"):
        collate(rows, process_index=0, process_count=2)
    for index in range(2):
        (batch,) = collate(rows, process_index=index, process_count=2, pad_to={"ids": 40})
        assert batch["ids"].shape == (1, 40)


def test_raggedness_that_the_sample_missed_is_masked_and_said_aloud(caplog):
    sample, rows = [{"ids": [1, 2]}], [{"ids": [1]}]
    assert Collator(sample)(rows, ["Row 9"])["ids_mask"].sum() == 1
    assert "pad_to={'ids': LENGTH}" in caplog.text
    with pytest.raises(DataError, match="Row 9 has shape"):
        Collator(sample, process_count=2)(rows, ["Row 9"])


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        ([{"x": 1}, [1, 2]], {}, "'default' row 1 is a list, not a dict"),
        ([{"x": 1}, (1, 2)], {}, "'default' row 1 has the fields"),
        ([{"x": 1}, {"y": 1}], {}, r"row 1 has the fields \['y'\], but task 'default' row 0"),
        ([{"x": 1}, {"x": None}], {}, "row 1 has None in 'x'"),
        ([{"x": 1}, {"x": "1"}], {}, "row 1 has '1' in 'x'"),
        ([{"x": 1}, {"x": [1, 2]}], {}, "Only the first axis"),
        ([{"x": np.ones((2, 2))}, {"x": np.ones((3, 3))}], {}, "Only the first axis"),
        ([{"x": [[1], [1, 2]]}], {}, "not one array"),
        ([{"x": [1]}, {"x": [1, 2, 3]}], {"pad_to": 2}, "row 1 has length 3"),
        ([{"ids": [1]}], {"pad_to": {"id": 2}}, "Did you mean ids"),
        ([{"x": np.ones(n, np.uint8)} for n in (1, 2)], {"pad_value": -1}, "does not fit"),
        ([{"task_id": 3}], {}, "Rename it"),
        ([{"x": 1}], {"collate_fn": list}, "collate_fn returned a list"),
    ],
)
def test_rows_that_cannot_be_stacked_are_named(rows, options, message):
    with pytest.raises((DataError, ConfigError), match=message):
        collate(rows, **options)
