"""No default stands in for what a file holds: it is read, or refused with a way to read it."""

import csv
import json
import re

import pytest
import yaml

from jaxtrain.data.preparation.packed import Packed
from jaxtrain.data.preparation.paired import Paired
from jaxtrain.data.preparation.reading import read_again
from jaxtrain.data.preparation.spec import TaskSpec
from jaxtrain.errors import DataError

ASK = {"role": "user", "content": "Name a bird."}
WREN, OAK = ({"role": "assistant", "content": text} for text in ("Wren.", "Oak."))


@pytest.fixture
def read(tmp_path):
    def records(rows, layout=None, name="a.jsonl", **keys):
        with (file := tmp_path / name).open("w", newline="") as out:
            if name.endswith(".csv"):
                csv.writer(out).writerows([rows[0], *(row.values() for row in rows)])
            else:
                out.write(
                    "".join(json.dumps(row, indent=name == "a.json" or None) + "\n" for row in rows)
                )
        shards = (layout or Packed()).shards([file], TaskSpec("t", str(file), **keys))
        return [found.record for _, found in read_again(shards)]

    return records


def offered(error):
    return [yaml.safe_load(text) for text in re.findall(r"`fields: (\{.*?\})`", str(error.value))]


@pytest.mark.parametrize(
    ("name", "value"), [("category", "lost_pin"), ("label", 3), ("German version", "Wo ist sie?")]
)
def test_a_text_beside_its_answer_is_refused_and_both_offered_readings_work(read, name, value):
    rows = [{"text": "Where is it?", name: value}]
    with pytest.raises(DataError, match=name.lower()) as error:
        read(rows, name="a.csv", skip_bad=True)
    readings = [read(rows, name="a.csv", fields=fields)[0].texts for fields in offered(error)]
    assert readings == [["Where is it?", str(value)], ["Where is it?"]]
    assert read(rows, Packed(as_format_2=True))[0].texts == ["Where is it?"]


def test_a_corpus_with_fields_about_its_texts_trains(read):
    about = {
        "id": "<urn:uuid:7>", "url": "https://example.org/a", "title": "On herons",
        "date": "May 3", "dump": "CC-MAIN", "language": "en", "language_score": 0.9,
        "token_count": 4, "file_path": "s3://a/b.gz", "meta": {"set": "web"}, "stars": 5,
    }  # fmt: skip
    assert read([{"text": "Herons wade.", **about}])[0].texts == ["Herons wade."]


def test_a_pair_whose_prompt_has_another_name_is_refused(read):
    rows = [{"Guest says": "Name a bird.", "chosen": "A wren.", "rejected": "A rock."}]
    with pytest.raises(DataError, match="guest says") as error:
        read(rows, Paired(), "a.csv")
    [pair] = read(rows, Paired(), "a.csv", fields=offered(error)[0])
    assert [side.texts for side in pair.sides] == [
        ["Name a bird.", a] for a in ("A wren.", "A rock.")
    ]


def test_a_question_without_its_choices_is_refused(read):
    rows = [{"question": "Which flies?", "choices": ["An oak", "A wren"], "answer": 1}]
    with pytest.raises(DataError, match="choices") as error:
        read(rows)
    assert read(rows, fields=offered(error)[0])[0].texts == [
        "Which flies?\n\nAn oak\n\nA wren",
        "1",
    ]


def test_a_placeholder_for_an_unread_field_is_refused(read):
    with pytest.raises(DataError, match="placeholder <box>"):
        read([{"prompt": "Where?", "completion": "At <box>.", "box": [1, 2]}])
    assert read([{"prompt": "Where?", "completion": "<box>1, 2</box>", "box": [1, 2]}])


def as_array(turns):
    return "[" + "\n ".join(map(repr, turns)) + "]"


@pytest.mark.parametrize(
    ("row", "name"),
    [
        *(
            (
                {"prompt": "Name a bird.", "chosen": s([ASK, WREN]), "rejected": s([ASK, OAK])},
                "a.csv",
            )
            for s in (repr, json.dumps, as_array)
        ),
        ({"messages": [ASK, WREN], "chosen": "Wren.", "rejected": "Oak.", "score": 8}, "a.jsonl"),
        ({"messages": [ASK, OAK], "chosen": "Wren.", "rejected": "Oak."}, "a.jsonl"),
        ({"messages": [ASK, WREN], "chosen": [WREN], "rejected": [OAK]}, "a.jsonl"),
        ({"messages": [ASK, WREN], "rejected_response": "Oak."}, "a.jsonl"),
        ({"messages": [ASK, WREN], "rejected_messages": [ASK, OAK]}, "a.jsonl"),
        ({"query": "Name a bird.", "response": "Wren.", "rejected_response": "Oak."}, "a.jsonl"),
    ],
)
def test_every_spelling_of_a_pair_gives_the_same_two_answers(read, row, name):
    [pair] = read([row], Paired(), name)
    assert [side.texts for side in pair.sides] == [["Name a bird.", a] for a in ("Wren.", "Oak.")]


def test_fields_reaches_a_rejected_answer_beside_a_chat(read):
    fields = {"messages": "chat", "rejected": "worse"}
    [pair] = read([{"chat": [ASK, WREN], "worse": "Oak."}], Paired(), fields=fields)
    assert [side.texts[-1] for side in pair.sides] == ["Wren.", "Oak."]


def test_turns_as_python_writes_them_are_never_run_and_a_cut_list_is_refused(read, tmp_path):
    code = f"[{{'role': 'user', 'content': open({str(tmp_path / 'ran')!r}, 'w').name}}]"
    for cell in (code, repr([ASK, WREN])[:-9]):
        with pytest.raises(DataError, match="neither JSON nor"):
            read([{"prompt": "Hi", "completion": cell}], name="a.csv")
    assert not (tmp_path / "ran").exists()


def test_exchanges_are_one_chat_that_scores_each_answer(read):
    texts = [
        {"user": "One?", "assistant": "Yes.", "source": "x"},
        {"user": "2?", "assistant": "No."},
    ]
    for row, fields in (({"texts": texts}, None), ({"talk": texts}, {"messages": "talk"})):
        [chat] = read([row], fields=fields)
        assert chat.texts == ["One?", "Yes.", "2?", "No."]
        assert chat.scored == [False, True, False, True]


def test_nested_records_have_the_fields_around_them(read):
    qas = [{"id": n, "question": f"Q{n}?", "answers": [{"text": f"A{n}"}]} for n in range(2)]
    whole = {"version": "2", "data": [{"title": "T", "paragraphs": [{"context": "C", "qas": qas}]}]}
    assert [r.texts for r in read([whole], name="a.json")] == [
        [f"C\n\nQ{n}?", f"A{n}"] for n in (0, 1)
    ]
    fields = {"prompt": ["title", "question"], "completion": "answers.0.text"}
    assert read([whole], name="a.json", fields=fields)[1].texts == ["T\n\nQ1?", "A1"]


def test_a_picture_in_a_tag_is_not_trained_on_as_text(read):
    with pytest.raises(DataError, match="recipe: vlm"):
        read([{"prompt": "<img>kite.JPG</img> What is it?", "completion": "A kite."}])
    assert read([{"prompt": "Is <img>x</img> valid HTML?", "completion": "No."}])


def test_a_huge_prompt_is_refused_before_it_is_tokenized(read):
    with pytest.raises(DataError, match="line 1 has 3,000,002 characters; the limit"):
        read([{"prompt": "a " * 1_500_000, "completion": "ok"}])
