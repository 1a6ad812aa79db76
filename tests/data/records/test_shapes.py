"""Records in the forms that people publish are read rightly, and no field is lost in silence."""

import hashlib
import json
import random
import string

import pytest

from jaxtrain.data.preparation.report import inspect_tasks
from jaxtrain.data.preparation.spec import TaskSpec
from jaxtrain.data.preparation.tasks import PACKED, make_tokenizer, prepare_tasks
from jaxtrain.data.records.json_files import parse
from jaxtrain.data.records.lines import BadRecord
from jaxtrain.data.records.notices import MAX_NAMES, OTHERS
from jaxtrain.data.records.shapes import RecordReader
from jaxtrain.errors import ConfigError, DataError
from tests.data.opened_records import OpenedRecords


def user(content, **more):
    return {"role": "user", "content": content, **more}


def bot(content, **more):
    return {"role": "assistant", "content": content, **more}


def said(role, value, **more):
    return {"from": role, "value": value, **more}


def read(row, side="chosen", **keys):
    return RecordReader.create(**keys)._read(parse(json.dumps(row)), side)


def script(record):
    """The texts of a record in order, with the scored ones in brackets."""
    if record.format == "completion":
        return "{}|[{}]".format(*record.content)
    pairs = zip(record.messages, record.scored, strict=True)
    return " ".join(f"[{m['content']}]" if scored else m["content"] for m, scored in pairs)


@pytest.fixture
def write(tmp_path):
    def write_(rows, name="a.jsonl"):
        text = rows if isinstance(rows, str) else "".join(json.dumps(row) + "\n" for row in rows)
        (tmp_path / name).write_text(text, encoding="utf-8")
        return tmp_path / name

    return write_


@pytest.fixture
def store(write):
    return lambda *file, **keys: OpenedRecords([write(*file)], TaskSpec("t", "a", **keys))


TWO_ROUNDS = [user("q"), bot("a"), user("r"), bot("b")]
FORMS = [
    ({"messages": [user("q"), bot("a", weight=0), user("r"), bot("b", weight=1)]}, "q a r [b]"),
    ({"conversations": [said("gpt", "a", train=False), said("gpt", "b")]}, "a [b]"),
    ({"messages": [user("q", masked=True), bot("a", label=False), bot("b")]}, "q a [b]"),
    ({"messages": TWO_ROUNDS, "label": True, "weight": 1.0}, "q [a] r [b]"),
    ({"system": "s", "instruction": "i", "input": "", "output": "o"}, "s i [o]"),
    ({"instruction": "i", "output": "o", "history": [["q", "a"]]}, "q a i [o]"),
    ({"query": "i", "response": "o", "history": json.dumps(TWO_ROUNDS)}, "q a r b i [o]"),
    ({"system": "", "instruction": "i", "output": "o", "history": [], "tools": ""}, "i|[o]"),
    ({"system_prompt": "s", "question": "q", "response": "a"}, "s q [a]"),
    ({"context": "c", "question": "q", "answer": "a"}, "c\n\nq|[a]"),
    ({"context": ["c", "d"], "question": "q", "answers": {"text": ["a"]}}, "c\n\nd\n\nq|[a]"),
    ({"instruction": "i", "context": "c", "response": "a"}, "i\n\nc|[a]"),
    ({"prompt": TWO_ROUNDS[:3], "completion": [bot("b")]}, "q a r [b]"),
    ({"prompt": json.dumps([user("q")]), "completion": json.dumps([bot("a")])}, "q [a]"),
    ({"prompt": [user("q")], "completion": "a"}, "q [a]"),
    ({"prompt": "q", "completion": json.dumps(bot("a"))}, f"q|[{json.dumps(bot('a'))}]"),
    ({"messages": [user([{"type": "text", "value": "q"}]), bot(["a", "b"])]}, "q [ab]"),
    (TWO_ROUNDS, "q [a] r [b]"),
]


@pytest.mark.parametrize(("row", "expected"), FORMS)
def test_a_published_form_scores_its_answers_and_uses_every_field(row, expected):
    reading = read(row)
    assert script(reading.record) == expected
    assert reading.unused == set()


OTHER_END = [*TWO_ROUNDS[:3], bot("x")]
PREFERENCES = [
    ({"messages": TWO_ROUNDS[:3], "chosen": bot("b"), "rejected": bot("x")}, "q a r [{}]"),
    ({"prompt": TWO_ROUNDS[:3], "chosen": [bot("b")], "rejected": [bot("x")]}, "q a r [{}]"),
    ({"chosen": TWO_ROUNDS, "rejected": OTHER_END}, "q a r [{}]"),
    ({"system": "s", "prompt": "q", "chosen": TWO_ROUNDS, "rejected": OTHER_END}, "s q a r [{}]"),
    ({"instruction": "i", "input": "n", "chosen": "b", "rejected": "x"}, "i\n\nn|[{}]"),
    ({"chosen": "Sky is b", "rejected": "Sky is x"}, "Sky is |[{}]"),
    (
        {"chosen": "q\n\nAssistant: So b", "rejected": "q\n\nAssistant: So x"},
        "q\n\nAssistant: |[So {}]",
    ),
]


@pytest.mark.parametrize(("row", "expected"), PREFERENCES)
def test_a_preference_gives_either_answer_after_the_same_context(row, expected):
    chosen, rejected = read(row), read(row, "rejected")
    assert (script(chosen.record), chosen.unused) == (expected.format("b"), {"rejected"})
    assert (script(rejected.record), rejected.unused) == (expected.format("x"), {"chosen"})


def test_a_preference_in_openais_form_and_one_beside_a_whole_chat():
    row = {
        "input": {"messages": [user("q")]},
        "preferred_output": [bot("a")],
        "non_preferred_output": [bot("x")],
    }
    assert (script(read(row).record), read(row).unused) == ("q [a]", {"non_preferred_output"})
    row = {"messages": TWO_ROUNDS, "chosen": TWO_ROUNDS, "rejected": OTHER_END}
    assert script(read(row).record) == "q [a] r [b]"
    assert read(row).unused == {"chosen", "rejected"}


SCHEMA = {"name": "add", "parameters": {"type": "object", "maxProperties": 2}}
TOOL = {"type": "function", "function": SCHEMA}
FUNCTION = {"name": "add", "arguments": {"a": 1, "b": 2.5}}
AS_TEXT = {"name": "add", "arguments": json.dumps(FUNCTION["arguments"])}
CALL = {"type": "function", "function": FUNCTION}


@pytest.mark.parametrize(
    ("tools", "call"),
    [
        ({"tools": [TOOL]}, bot(None, tool_calls=[{"type": "function", "function": AS_TEXT}])),
        ({"functions": [SCHEMA]}, {"role": "assistant", "function_call": AS_TEXT}),
        ({"tools": json.dumps([SCHEMA])}, said("function_call", json.dumps(FUNCTION))),
        (
            {"tools": [json.dumps(TOOL)]},
            bot([{"type": "tool_call", "value": json.dumps(FUNCTION)}]),
        ),
    ],
)
def test_tools_calls_and_results_take_the_form_of_transformers(store, tools, call):
    turns = [user("q"), call, said("observation", {"sum": 3.5}), bot("a")]
    opened = store([{**tools, "messages": turns}])
    (record,) = opened.records
    assert record.tools == [TOOL]
    result = {"role": "tool", "content": '{"sum": 3.5}'}
    assert record.messages == [user("q"), bot("", tool_calls=[CALL]), result, bot("a")]
    assert record.scored == [False, True, False, True]
    assert opened.notices.unused == {}


def test_ids_names_and_reasoning_reach_the_template():
    turns = [
        user("q", name="Ann"),
        bot("t", tool_calls=[{"id": "7", **CALL}], reasoning_content="why"),
        {"role": "tool", "tool_call_id": "7", "name": "add", "content": "3.5"},
        bot("a"),
    ]
    assert read({"messages": turns}).record.messages == turns
    parts = [{"type": "thinking", "thinking": "why"}, {"type": "text", "text": "a"}]
    assert read([bot(parts)]).record.messages == [bot("a", reasoning_content="why")]
    assert read([bot("a", reasoning="why")]).record.messages[0]["reasoning_content"] == "why"


def test_calls_with_their_own_role_join_the_answer_before_them():
    turns = [said("gpt", "t"), *[said("function_call", json.dumps(FUNCTION))] * 2]
    assert read(turns).record.messages == [bot("t", tool_calls=[CALL, CALL])]


def test_tools_that_the_system_prompt_lists_are_not_given_twice():
    turns = [said("system", f"<tools>{TOOL}</tools>"), said("gpt", "a")]
    reading = read({"conversations": turns, "tools": json.dumps([TOOL])})
    assert (reading.record.tools, reading.unused) == (None, {"tools"})


@pytest.mark.parametrize(
    ("turn", "message"),
    [
        (bot("a", weight=0.5), "'weight' is '0.5'"),
        (bot([{"type": "text", "text": "a", "train": False}]), "marked as not scored"),
        (bot([{"type": "file", "file": "a.pdf"}]), "part of a turn with no text"),
        (bot("", tool_calls=[{"function": {"arguments": "{}"}}]), "call with no name"),
        (bot("", tool_calls=[{"name": "f", "arguments": "{a"}]), "not valid JSON"),
        (bot("", tool_calls=[{"name": "f", "arguments": {"a": "\ud800"}}]), "cannot hold"),
    ],
)
def test_a_turn_that_cannot_be_read_rightly_is_refused(turn, message):
    with pytest.raises(BadRecord, match=message):
        read([user("q"), turn])


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"messages": TWO_ROUNDS, "audios": ["a.wav"]}, r"sound \('audios'\)"),
        ({"text": "t", "Video": "a.mp4"}, r"video \('video'\)"),
        ([user([{"type": "input_audio", "input_audio": {}}]), bot("a")], "sound"),
        ([user("q"), bot("a", audio={"id": "1"})], "sound"),
    ],
)
def test_sound_and_video_are_refused_and_never_just_skipped(store, row, message):
    with pytest.raises(DataError, match=message):
        store([row], skip_bad=True, ignore_image=True)


def test_records_marked_as_bad_answers_are_left_out_and_counted(store, caplog):
    rows = [
        {"prompt": "p", "completion": "yes", "label": True},
        {"prompt": "p", "completion": "no", "label": False},
        {"messages": TWO_ROUNDS, "label": False},
        {"messages": [user("q"), bot("a", weight=0)]},
        {"prompt": "p", "completion": "half", "weight": 0.5},
    ]
    opened = store(rows)
    assert [r.content for r in opened.records] == [["p", "yes"], ["p", "half"]]
    assert opened.notices.left_out == {"label is false": 2, "no answer is marked as scored": 1}
    assert opened.notices.unused == {"weight": 1}
    opened.announce()
    assert "Left out 3 record(s)" in caplog.text
    assert len(store("prompt,completion,label\np,a,True\np,b,False\n", "a.csv").records) == 1
    assert len(store(rows[:2], fields={"prompt": "prompt", "completion": "label"}).records) == 2
    assert len(store([{"text": "a review", "label": False}], fields={"text": "text"}).records) == 1
    with pytest.raises(DataError, match=r"no usable record.*label is false"):
        store(rows[1:2])


def test_each_line_may_be_a_list_of_turns(store):
    for rows in ([TWO_ROUNDS], [TWO_ROUNDS] * 3):
        assert [r.messages for r in store(rows).records] == rows


def test_fields_reach_nested_values_and_name_what_is_beside_them(store):
    cases = [{"input": "n", "output": 7, "note": "x"}, {"input": "m", "output": 8}]
    fields = {"prompt": ["Task", "cases.0.input"], "completion": "cases.0.output"}
    cell = json.dumps(cases).replace('"', '""')
    for file in (([{"task": "i", "cases": cases}],), (f'task,cases\ni,"{cell}"\n', "a.csv")):
        opened = store(*file, fields=fields)
        assert [record.content for record in opened.records] == [["i\n\nn", "7"]]
        assert opened.notices.unused == {"cases.0.note": 1, "cases.1": 1}
    assert read({"a.b": "own", "a": {"b": "x"}}, fields={"text": "a.b"}).record.content == "own"


def test_the_advice_for_a_nested_answer_works():
    row = {"question": "q", "answer": {"value": "a"}}
    with pytest.raises(BadRecord, match=r"`fields`.*'answer\.value'"):
        read(row)
    fields = {"prompt": "question", "completion": "answer.value"}
    assert script(read(row, fields=fields).record) == "q|[a]"


def test_fields_name_a_system_prompt_and_a_misspelling_is_told(store, caplog):
    row = {"persona": "s", "question": "q", "answer": "a"}
    assert script(read(row, fields={"system": "persona"}).record) == "s q [a]"
    row = {"system": "s", "talk": TWO_ROUNDS}
    assert script(read(row, fields={"messages": "talk"}).record) == "s q [a] r [b]"
    store([row], fields={"messages": "talk", "system": "sytem"}).announce()
    assert "'sytem', but no record" in caplog.text and "'system' (1)" in caplog.text
    with pytest.raises(ConfigError, match="text alone"):
        RecordReader.create({"text": "a", "system": "b"})


def test_a_tables_unused_columns_are_named_even_without_a_name(store):
    table = ",Title,question,answer\n0,t,q,a\n1,u,r,b\n2,,,\n"
    assert store(table, "a.csv").notices.unused == {"column 0": 2, "Title": 2}
    numbered = store("q,a,x\n", "a.csv", fields={"prompt": 0, "completion": 1})
    assert numbered.notices.unused == {"column 2": 1}


def test_the_names_that_are_kept_are_bounded(store):
    unused = store([{"text": "t", f"{n}" + "x" * 999: 1} for n in range(150)]).notices.unused
    assert len(unused) == MAX_NAMES + 1 and unused[OTHERS] == 150 - MAX_NAMES
    assert max(map(len, unused)) <= 100


def test_a_run_and_inspect_tell_what_is_unused_also_from_the_cache(write, caplog):
    row = {"id\x1b": 1, "messages": [user("q", at=1), bot("a", at=2), user("r")]}
    specs = [TaskSpec("t", str(write([row, row, {**row, "label": False}])))]
    unused = {"id\x1b": 2, "messages.*.at": 2, "turns after the last scored answer": 2}
    for _ in range(2):
        caplog.clear()
        tokenizer = make_tokenizer(specs, kind="byte", vocab_size=0, val_fraction=0)
        made = prepare_tasks(specs, tokenizer, seq_len=64, val_fraction=0, seed=0)
        assert caplog.text.count(r"'id\x1b' (2), 'messages.*.at' (2)") == 1
        tasks = {"t": {"rows": len(made.train["t"]), "passes": 1.0, "row_share": 1.0}}
        figures, lines = inspect_tasks(made, PACKED, tokenizer, tasks)["t"]
        assert (figures["unused"], figures["left_out"]) == (unused, {"label is false": 1})
        assert lines["unused"].startswith(r"'id\x1b' (2)")
        assert lines["left out"] == "'label is false' (1)"


def test_the_fingerprint_holds_for_the_same_reading_and_changes_with_it(store):
    def sha256(*turns, **more):
        return store([{"messages": turns, **more}]).hashes

    stored = b'["chat", [["assistant", "a"], ["assistant", "b"]]]'  # As runs of format 1 hash it.
    plain = sha256(bot("a", weight=1, tool_calls=[], at=3), bot("b"), tools=[], id=1)
    assert plain == hashlib.sha256(stored).digest()[:8]
    others = [
        sha256(bot("a", weight=0), bot("b")),
        sha256(bot("a", reasoning_content="r"), bot("b")),
        sha256(bot("a", tool_calls=[CALL]), bot("b")),
        sha256(bot("a"), bot("b"), tools=[TOOL]),
    ]
    assert len({plain, *others}) == 5


NAMES = [
    *("system", "history", "tools", "context", "input", "text", "chosen", "rejected", "response"),
    *("weight", "label", "train", "loss", "name", "reasoning", "thinking", "tool_calls", "value"),
    *("content", "from", "image", "audio", "videos", "tool_call_id", "function_call", "prompt"),
]
# None of them is a flag's "on" or empty, so that reading one must show.
VALUES = ["zebra", 0.5, 7, False, ["zebra"], {"zebra": 1}, [["zebra", "stripes"]], [bot("zebra")]]


def objects_in(value):
    """The record, its turns and their parts."""
    if isinstance(value, dict):
        yield value
        value = [inner for inner in value.values() if isinstance(inner, list)]
    for inner in value if isinstance(value, list) else ():
        yield from objects_in(inner)


def test_a_random_field_is_read_refused_or_named():
    rng = random.Random(0)
    rows = [row for row, _ in FORMS] + [{"text": "t"}, {"prefix": "p", "suffix": "s"}]
    outcomes = set()
    for _ in range(2000):
        row = json.loads(json.dumps(rng.choice(rows)))
        before, target = read(row), rng.choice(list(objects_in(row)))
        name = rng.choice([rng.choice(NAMES), "".join(rng.choices(string.ascii_letters, k=6))])
        value = rng.choice(VALUES)
        is_off = value is False and name in ("weight", "label", "train", "loss")
        if name in target or (is_off and target is not row):
            continue  # A turn that is not scored anyway obeys such a flag with no change to show.
        target[name] = value
        try:
            after = read(row)
        except BadRecord:
            outcomes.add("refused")
            continue
        is_named = any(found.split(".")[-1] == name for found in after.unused)
        assert is_named or after.record != before.record, row
        outcomes.add("named" if is_named else "read")
    assert outcomes == {"read", "refused", "named"}
