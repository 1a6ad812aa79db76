"""Files of records, as they are really saved, give the clean file's records or a message."""

import contextlib
import csv
import gzip
import io
import json
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxtrain.data.preparation.spec import TaskSpec
from jaxtrain.data.records import lines as record_lines
from jaxtrain.data.records import readers
from jaxtrain.data.text.record_text import render
from jaxtrain.errors import ConfigError, DataError
from tests.data.opened_records import OpenedRecords

PAIRS = [["Hi, you", "嗨"], ['Say "a"', "1.50"], ["One\u2028line", "7"]]
ROWS = [{"question": question, "answer": answer} for question, answer in PAIRS]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
CSV = '"Hi, you",嗨\n"Say ""a""",1.50\nOne\u2028line,7\n'
SEMICOLONS = 'Hi, you;嗨\n"Say ""a""";1.50\nOne\u2028line;7\n'
TSV = "".join("\t".join(pair) + "\n" for pair in PAIRS)
NUMBERED = {"fields": {"prompt": 0, "completion": 1}}


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    folder = tmp_path_factory.mktemp("records")

    def open_(name, content, **keys):
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return OpenedRecords([folder / name], TaskSpec("t", name, **keys))

    return open_


@pytest.fixture(scope="module")
def read(store):
    return lambda *file, **keys: [record.content for record in store(*file, **keys).records]


@pytest.mark.parametrize(
    ("name", "content", "keys"),
    [
        ("a.jsonl", "\ufeff" + JSONL.replace("\n", "\r\n\r\n"), {}),
        ("a.jsonl", JSONL.replace('"1.50"', "1.50").replace('"7"', "7").rstrip(), {}),
        ("a.jsonl", JSONL.encode("utf-16"), {}),
        ("a.JSONL.gz", gzip.compress(JSONL.encode(), mtime=0), {}),
        ("a.jsonl", json.dumps(ROWS), {}),
        ("a.jsonl", "\n".join(map(json.dumps, PAIRS)), NUMBERED),
        ("a.json", JSONL, {}),
        ("a.json", json.dumps(ROWS, indent=2), {}),
        ("a.json", "".join(json.dumps(row, indent=2) for row in ROWS), {}),
        ("a.csv", f"question,answer\n{CSV}", {}),
        ("a.csv", f"My quiz,\n,\n Question ,ANSWER\n,\n{CSV}\n,\nquestion,answer\n", {}),
        ("a.csv", f"sep=;\nquestion;answer\n{SEMICOLONS}".encode("utf-8-sig"), {}),
        ("a.csv", f"Q,My A\n{CSV}", {"fields": {"prompt": "q", "completion": "my a"}}),
        ("a.csv", SEMICOLONS, NUMBERED),
        ("a.csv", f"sep=;\r\n{SEMICOLONS}", NUMBERED),
        ("a.csv", "SEP=^\nquestion^answer\n" + SEMICOLONS.replace(";", "^"), {}),
        ("a.csv", SEMICOLONS.replace(";", "; "), NUMBERED),
        ("a.csv", f'question,answer\n{CSV}\ufeff"question","answer"\n\x1a', {}),
        ("a.csv", f"question,answer\n{CSV}".replace("\n", "\r").encode("utf-16-le"), {}),
        ("a.csv", f"question,answer\n{CSV}", NUMBERED),
        ("a.tsv", TSV, NUMBERED),
        ("a.tsv", "question\tanswer\n" + SEMICOLONS.replace(";", "\t"), {}),
    ],
    ids=lambda value: value if isinstance(value, str) and value.startswith("a.") else "",
)
def test_every_spelling_gives_the_same_records_and_hash(store, read, name, content, keys):
    assert read(name, content, **keys) == PAIRS
    clean = store("clean.jsonl", JSONL).hashes
    assert store(name, content, **keys).hashes == clean


@pytest.mark.parametrize(
    ("codec", "pair"),
    [
        ("cp1252", ["Où est le café ?", "À côté, pour 2 €"]),
        ("gbk", ["今天晚上我们去什么地方吃饭？", "我们在家里自己做饭吃。"]),
        ("shift_jis", ["今日の夜はどこで食べますか。", "うちで表のものを作ります。"]),
    ],
)
def test_a_table_in_a_legacy_encoding_is_read_and_the_guess_said(store, caplog, codec, pair):
    opened = store("我的 表.csv", f"Question;Answer\r\n{';'.join(pair)}\r\n".encode(codec))
    opened.announce()
    assert [record.content for record in opened.records] == [pair]
    assert "a guess" in caplog.text


def test_parquet_is_read_and_names_its_extra_when_pyarrow_is_missing(read, monkeypatch):
    parquet = pytest.importorskip("pyarrow.parquet")
    import pyarrow

    table = pyarrow.table({"prefix": ["a", None], "suffix": [1, None], "text": [None, "t"]})
    parquet.write_table(table, file := io.BytesIO())
    assert read("a.parquet", file.getvalue()) == [["a", "1"], "t"]
    with pytest.raises(DataError, match="not a whole Parquet"):
        read("a.parquet", file.getvalue()[:-9])
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(DataError, match=r"jaxtrain\[parquet\]"):
        read("a.parquet", b"PAR1")


@pytest.mark.parametrize(
    "pairs",
    [
        [['"Look," she said.', "a"], ["b", 'c"'], ['"Quoted"', "d"]],
        [["first", "row"], ['"opens', "a"], ['closes"', "b"]],
        [["a", '"opens'], ['closes"', "b"], ['"Whole"', "c"]],
    ],
)
def test_bare_quotation_marks_in_a_tsv_lose_and_merge_no_row(read, pairs):
    assert read("a.tsv", "".join(f"{a}\t{b}\n" for a, b in pairs), **NUMBERED) == pairs


CELL = st.text('ab"\n,; 红', max_size=6).map(lambda text: f"{text}x")


@given(st.lists(st.lists(CELL, min_size=2, max_size=2), min_size=1), st.sampled_from(",;\t"))
def test_what_the_csv_module_writes_comes_back_with_its_quoted_newlines(read, pairs, delimiter):
    csv.writer(file := io.StringIO(), delimiter=delimiter).writerows([ROWS[0].keys(), *pairs])
    assert read("a.csv", file.getvalue()) == pairs


def test_long_cells_are_read_and_the_process_keeps_its_own_limit(read):
    assert read("a.csv", "text\n" + "x" * 200_000) == ["x" * 200_000]
    assert csv.field_size_limit() < 200_000


def test_a_json_list_is_read_across_chunks_and_a_fault_keeps_its_line(read):
    texts = ["红" * (n % 97) + "x" for n in range(900)] + ["y" * 300_000]
    content = json.dumps([{"text": text} for text in texts], indent=1)
    assert read("a.json", content) == texts
    with pytest.raises(DataError, match=f"line {3 * len(texts)} is not valid JSON"):
        read("a.json", content.replace('"yyy', "yyy"))


def test_each_known_shape_is_recognised(read):
    rows = [
        {"text": "t", "id": 1},
        {"prompt": "p", "completion": True},
        {"prefix": "", "suffix": "s"},
        {"instruction": "i", "input": "n", "output": "o", "text": "unused"},
        {"instruction": "i", "input": "", "output": "o"},
        {"system": "s", "conversations": [{"from": "gpt", "value": "a"}]},
        {"messages": [{"role": "assistant", "content": [{"type": "text", "text": "a"}]}]},
    ]
    assert read("a.json", json.dumps(rows)) == [
        *("t", ["p", "true"], ["", "s"], ["i\n\nn", "o"], ["i", "o"]),
        *([["system", "s"], ["assistant", "a"]], [["assistant", "a"]]),
    ]


BAD_LINES = {
    '{"question": "q", "answers": []}': r"no 'answer' \(it has: question, answers\).*Set `fields`",
    '{"question": "q", "text": "t"}': "no 'answer'",
    '{"question": "q", "answer": " "}': "empty 'answer'",
    '{"question": "q", "answer": NaN}': "no 'answer'",
    '{"question": "q", "answer": ["a"]}': "a list as its 'answer'",
    '{"text": "\\ud800"}': "surrogate",
    '{"body": "b"}': "none of messages or",
    '{"messages": [{"role": "user", "content": "u"}]}': "no turn of the assistant's",
    '{"messages": [{"role": "judge", "content": "u"}]}': "role 'judge'",
    '"words"': "not an object",
    '{"text": "t"': "not valid JSON",
    "[" * 100_000: "nested over 100",
    '{"text": "t", "a": ' + "[" * 100 + "]" * 100 + "}": "nested over 100",
    '{"text": "a", "text": "b"}': "the key 'text' twice",
    '{"messages": [{"content": "u"}]}': "no role",
}


@pytest.mark.parametrize(("line", "message"), BAD_LINES.items(), ids=range(len(BAD_LINES)))
def test_a_bad_record_is_named_by_file_and_line(read, line, message):
    with pytest.raises(DataError, match=rf"a\.jsonl line 5 .*{message}.*skip_bad"):
        read("a.jsonl", f"{JSONL}\n{line}\n")


def test_bad_records_are_skipped_and_counted_on_request_even_from_the_cache(store, caplog):
    for _ in range(2):
        caplog.clear()
        opened = store("a.jsonl", JSONL + "\n".join(BAD_LINES), skip_bad=True)
        opened.announce()
        assert len(opened.records) == 3
        assert f"Skipped {len(BAD_LINES)} bad" in caplog.text and "line 4" in caplog.text


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "question,answer\na,b\nc, d,e\n", "line 3 has 3 cells"),
        ("a.csv", 'question,answer\n"a,b\nc,d\n', "line 2 has a stray quotation mark"),
        ("a.csv", "question,answer,Answer\na,b,c\n", "two columns"),
        ("a.tsv", TSV, "no header .* column numbers"),
        ("a.csv", "sep=;\n", "no header"),
        ("a.csv", "\n" * 50 + "question,answer\na,b\n", "no header"),
        ("a.csv", "question,answer\n", "no usable record"),
        ("a.csv", b"PK\x03\x04[Content_Types].xml", "application/zip.* as CSV"),
        ("a.json", json.dumps(ROWS)[:-1], "cut short"),
        ("a.json", json.dumps(ROWS) * 2, "after the records' end"),
    ],
)
def test_a_damaged_file_is_refused(read, name, content, message):
    with pytest.raises(DataError, match=message):
        read(name, content)


@pytest.mark.parametrize("content", ['{"text": "%s"}', '[{"text": "%s"}]'])
@pytest.mark.parametrize("length", [1000, 200_000])
def test_a_record_past_the_limit_is_refused(read, monkeypatch, content, length):
    monkeypatch.setattr(record_lines, "MAX_RECORD_CHARS", 1000)
    with pytest.raises(DataError, match="line 1 starts a record of over"):
        read("a.jsonl", content % ("x" * length) + "\n")


def test_a_quoted_cell_that_never_ends_is_refused_at_the_limit(read):
    with pytest.raises(DataError, match="line 2 starts a cell of over"):
        read("a.csv", 'text\n"' + ("x" * (1 << 17) + "\n") * 130)


def test_a_task_field_with_too_many_values_is_refused(store):
    content = "text,id\n" + "".join(f"t,{n}\n" for n in range(1001))
    with pytest.raises(DataError, match="line 1002 names task number 1,001"):
        store("a.csv", content, task_field="id")


def test_an_image_is_refused_unless_ignored_and_never_just_skipped(read):
    content = json.dumps({"image": "a.png", "prefix": "p", "suffix": "s"})
    with pytest.raises(DataError, match=r"line 1 has an image.*ignore_image"):
        read("a.jsonl", content, skip_bad=True)
    assert read("a.jsonl", content, ignore_image=True) == [["p", "s"]]


def test_empty_prompts_are_counted_aloud(store, caplog):
    store("a.csv", "question,answer\n,a\nq,b\n,c\n").announce()
    assert "2 record(s)" in caplog.text


def test_without_a_header_commas_in_the_text_are_not_taken_for_the_delimiter(read):
    assert read("a.tsv", "a, b\nc, d\n", fields={"text": 0}) == ["a, b", "c, d"]
    assert read("a.csv", "a, b\tc\n", **NUMBERED) == [["a, b", "c"]]
    with pytest.raises(DataError, match="as well as"):
        read("a.csv", "half;0,5\nquarter;0,25\n", **NUMBERED)


@pytest.mark.parametrize("fields", [{"prompt": "a"}, {"prompt": "a", "completion": 1}])
def test_fields_that_make_no_record_are_refused(read, fields):
    with pytest.raises(ConfigError, match="fields"):
        read("a.jsonl", JSONL, fields=fields)


WORDS = [*'[]{}:,;"\t\n\r\\ 1', '"text"', "text", "question", "answer", '"messages":', "null"]
WORDS += ['{"role":"assistant","content":', '{"text":"a"}', "\ufeff", "\\ud800"]


@settings(max_examples=300)
@given(
    st.binary() | st.lists(st.sampled_from(WORDS), max_size=12).map("".join),
    st.sampled_from(readers.RECORD_SUFFIXES),
    st.sampled_from([{}, {"skip_bad": True}, NUMBERED, {"task_field": "text"}]),
)
def test_any_bytes_give_records_or_a_data_error(store, content, suffix, keys):
    with contextlib.suppress(DataError):
        records = store(f"a{suffix}", content, **keys).records
        assert records and all(any(piece.text for piece in render(r)) for r in records)
