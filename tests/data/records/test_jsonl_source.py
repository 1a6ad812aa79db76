import gzip
import json
import os

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from jaxtrain import ConfigError, DataError, JSONLSource, TaskLoader
from jaxtrain.data.records import lines as record_lines

RECORDS = [
    {"image": f"in/{n}.png", "prefix": "红\u2028é?", "suffix": str(n), "task": "ab"[n % 2]}
    for n in range(4)
]


def lines(records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


@pytest.fixture
def source(tmp_path):
    (tmp_path / "in").mkdir()
    for number in range(4):
        Image.new("L", (3, 2), number).save(tmp_path / f"in/{number}.png")

    def make(content=None, **options):
        content = lines(RECORDS) if content is None else content
        (tmp_path / "a.jsonl").write_bytes(content.encode() if type(content) is str else content)
        return JSONLSource(tmp_path / "a.jsonl", **options)

    return make


SAVED = {
    "clean": lambda text: text,
    "bom on every line": lambda text: "\ufeff" + text.replace("\n", "\n\ufeff"),
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "blank lines": lambda text: "\n" + text.replace("\n", "\n \t\n"),
    "no last line end": str.rstrip,
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16 without a mark": lambda text: text.encode("utf-16-be"),
    "gzip": lambda text: gzip.compress(text.encode()),
    "backslashes": lambda text: text.replace("/", "\\\\"),
    "a list": lambda text: "[" + text.replace("}\n{", "},\n{") + "]",
    "joined by copy": lambda text: text + "\x1a",
    "other case": lambda text: text.replace('"image"', '"Image "'),
    "numbers": lambda text: text.replace('"suffix": "2"', '"suffix": 2'),
}


@pytest.mark.parametrize("form", SAVED)
def test_a_file_as_people_save_it_gives_the_clean_rows(source, form):
    rows = source(SAVED[form](lines(RECORDS)))
    assert len(rows) == 4
    for index in (2, 0, -1, 1):
        image = np.full((2, 3, 3), index % 4, np.uint8)
        np.testing.assert_equal(rows[index], {**RECORDS[index], "image": image})
    with pytest.raises(IndexError):
        rows[4]


@given(
    st.lists(st.dictionaries(st.sampled_from(["x", "prefix"]), st.text(), min_size=2), min_size=1)
)
def test_any_text_comes_back_as_it_was_written(tmp_path, records):
    (tmp_path / "a.jsonl").write_bytes(lines(records).encode())
    assert list(JSONLSource(tmp_path / "a.jsonl", encoding="utf-8")) == records


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"image": ', "is not valid JSON"),
        ('{"image": "in\\0.png"}', r"is not valid JSON.*write / or"),
        ("[1]", "is a list"),
        ('{"image": "a", "prefix": "", "sufix": ""}', "has no 'suffix'.*Did you mean sufix"),
        ('{"image": null}', "has None as its 'image'"),
        ('{"a": 1, "a": 2}', "has the key 'a' twice"),
        pytest.param('{"a":' + "[" * 100 + "]" * 100 + "}", "is nested over 100", id="deep"),
        pytest.param('{"a": ' + "1" * 5000 + "}", "has a number of 5,000 digits", id="digits"),
        pytest.param("[" * 10**5, "is nested over 100", id="deeper"),
        pytest.param(" " * (1 << 20) + "{}", "starts a record of over", id="long"),
    ],
)
def test_a_bad_record_is_named_at_the_start(source, monkeypatch, encoding, line, message):
    monkeypatch.setattr(record_lines, "MAX_RECORD_CHARS", 1 << 20)
    with pytest.raises(DataError, match=rf"a\.jsonl line 6 {message}"):
        source(f"{lines(RECORDS)}\n{line}\n".encode(encoding))


def test_a_field_that_only_the_first_record_lacks_is_missed(source):
    with pytest.raises(DataError, match="line 1 has no 'prefix'"):
        source(lines([{"image": "in/0.png", "suffix": ""}, *RECORDS]))


def test_wrong_arguments_are_named(source, tmp_path):
    with pytest.raises(DataError, match="holds no records"):
        source("\n\n")
    with pytest.raises(DataError, match="line 1 has no 'image'"):
        source('{"img": "in/0.png"}', image_root=tmp_path)
    with pytest.raises(ConfigError, match="not a folder"):
        source(image_root=tmp_path / "out")
    with pytest.raises(DataError, match=r"does not exist.*Did you mean a\.jsonl"):
        JSONLSource(tmp_path / "a.json")
    with pytest.raises(DataError, match="is a folder"):
        JSONLSource(tmp_path)


def test_a_failing_image_or_transform_is_named_with_its_line(source, tmp_path):
    (tmp_path / "in/1.png").unlink()
    (tmp_path / "in/2.png").write_text("<html>")
    rows = source("\n" + lines(RECORDS), transform=lambda row: row["label"])
    for index, message in enumerate(["KeyError: 'label'", r"'in/1\.png'", r"2\.png' is damaged"]):
        with pytest.raises(DataError, match=rf"a\.jsonl line {index + 2}: .*{message}"):
            rows[index]


def test_a_changed_file_is_not_read_at_the_old_offsets(source):
    rows = source()
    source(lines(RECORDS[1:]))
    assert [rows.record(index) for index in range(4)] == RECORDS


def test_an_answer_keeps_its_spelling_and_other_numbers_stay_numbers(source):
    (row,) = source('{"suffix": 1.50, "box": {"at": [-1, 2.5, 1e3, NaN, true, "7"]}}')
    assert repr(row) == "{'suffix': '1.50', 'box': {'at': [-1, 2.5, 1000.0, nan, True, '7']}}"


def test_splitting_reads_no_image(source, tmp_path):
    rows = source(image_root=tmp_path / "in")
    tasks = rows.split_by_field("task")
    assert {name: task.indices.tolist() for name, task in tasks.items()} == {
        "a": [0, 2],
        "b": [1, 3],
    }
    with pytest.raises(DataError, match="line 1 has no 'kind'"):
        rows.split_by_field("kind")


def test_a_worker_process_reads_and_transforms(source):
    rows = source(transform=lambda row: {"shade": row["image"].max(), "pid": os.getpid()})
    with TaskLoader(rows, 4, shuffle=False, workers=1, process_count=1) as loader:
        (batch,) = loader
    assert batch["shade"].tolist() == [0, 1, 2, 3]
    assert os.getpid() not in batch["pid"]
