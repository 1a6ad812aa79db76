import json
import pickle

import numpy as np
import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from jaxtrain.data.preparation import encoding, packed
from jaxtrain.data.preparation.spec import TaskSpec
from jaxtrain.data.preparation.tasks import make_tokenizer, prepare_tasks
from jaxtrain.data.tokenizer.tokenizer import Tokenizer
from jaxtrain.data.tokenizer.vocabulary import byte_tokenizer
from jaxtrain.errors import ConfigError, DataError

BYTES = byte_tokenizer()
END = "<|endoftext|>"


@pytest.fixture(scope="module")
def spec(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tasks")

    def write(records, name="t", **keys):
        rows = [r if isinstance(r, dict) else {"prompt": r[0], "completion": r[1]} for r in records]
        (folder / f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))
        return TaskSpec(name, str(folder / f"{name}.jsonl"), **keys)

    return write


def prepare(*specs, tokenizer=BYTES, seq_len=64, val_fraction=0.0, seed=0):
    return prepare_tasks(specs, tokenizer, seq_len=seq_len, val_fraction=val_fraction, seed=seed)


def segments(rows, tokenizer=BYTES):
    """Each segment's whole text and its scored text, sorted."""
    found = []
    for row in rows:
        for number in range(1, row["segment_ids"].max() + 1):
            part = {key: values[row["segment_ids"] == number] for key, values in row.items()}
            assert part["positions"].tolist() == list(range(len(part["inputs"])))
            assert part["inputs"][1:].tolist() == part["targets"][:-1].tolist()
            whole = tokenizer.decode([part["inputs"][0], *part["targets"]])
            found.append((whole, tokenizer.decode(part["targets"][part["mask"]])))
        assert not row["mask"][row["segment_ids"] == 0].any()
    return sorted(found)


WORD = st.text("abc", min_size=1, max_size=12)


@given(st.lists(st.tuples(WORD, WORD), min_size=1, max_size=30))
def test_packed_rows_hold_each_record_once_and_score_its_completion(spec, pairs):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(packed, "WINDOW", 7)
        patch.setattr(encoding, "_BATCH_BYTES", 40)
        prepared = prepare(spec(pairs), seq_len=32)
    rows = pickle.loads(pickle.dumps(prepared.train["t"]))
    assert segments(rows) == sorted((f"{p}\n{c}{END}", c + END) for p, c in pairs)
    batch, part = rows.take(np.arange(len(rows))), prepared.parts["t"].train
    assert batch["mask"].sum() == part.targets == sum(len(c) + 1 for _, c in pairs)
    assert (batch["segment_ids"] > 0).sum() == part.records.positions
    assert batch["segment_ids"].dtype == batch["positions"].dtype == np.int32


def test_no_token_straddles_a_prompt_that_ends_in_a_space(spec):
    text = spec([{"text": "Answer: hi hi"}] * 9, "text")
    bpe = make_tokenizer([text], kind="bpe", vocab_size=300, val_fraction=0)
    assert len(bpe.encode(" hi")) == 1
    part = prepare(spec([("Answer: ", "hi")]), tokenizer=bpe).parts["t"].train
    assert segments(part.rows, bpe) == [(f"Answer: hi{END}", f"hi{END}")]
    assert [prompt[:2] for prompt in part.questions.some(5)] == [
        (bpe.encode("Answer: "), bpe.encode("hi"))
    ]


def test_a_chat_scores_the_assistant_alone_as_messages_and_as_sharegpt(spec):
    roles = ["system", "user", "assistant", "user", "assistant", "user"]
    speakers = ["system", "human", "gpt", "human", "gpt", "human"]
    messages = [{"role": r, "content": text} for r, text in zip(roles, "suavbw", strict=True)]
    shared = [{"from": s, "value": text} for s, text in zip(speakers, "suavbw", strict=True)]
    specs = spec([{"messages": messages}], "m"), spec([{"conversations": shared}], "s")
    train = prepare(*specs).train
    whole = f"System:\ns\nUser:\nu\nAssistant:\na{END}User:\nv\nAssistant:\nb{END}"
    assert segments(train["m"]) == segments(train["s"]) == [(whole, f"a{END}b{END}")]


def test_long_records_are_truncated_or_dropped_and_shown(spec, caplog):
    pairs = [("a", "123456"), ("a", "1234567"), ("abcdefg", "12"), ("abcdefgh", "1")]
    prepared = prepare(spec(pairs), seq_len=8)
    assert sorted(s for _, s in segments(prepared.train["t"])) == ["1", "1234567", f"123456{END}"]
    assert "of 4 training records, 2 are truncated, and 1 dropped" in caplog.text
    with pytest.raises(DataError, match=r"tasks\.t: .*no answer fits.*seq_len"):
        prepare(spec(pairs[3:]), seq_len=8)


def test_a_long_text_goes_on_in_more_rows(spec):
    rows = prepare(spec([{"text": "abcdefghij"}]), seq_len=4).train["t"]
    assert [scored for _, scored in segments(rows)] == ["bcde", "fghi", f"j{END}"]


def test_segments_appear_only_beside_packed_records(spec, tmp_path):
    (tmp_path / "a.txt").write_text("abcdefghijkl")
    text, pairs = TaskSpec("text", str(tmp_path / "a.txt")), [("a", "b"), ("c", "d")]
    mixed, alone = (prepare(text, spec(pairs, pack=pack), seq_len=8) for pack in (True, False))
    assert [s for _, s in segments(mixed.train["text"])] == ["bcdefghi", "jkl"]
    assert (len(mixed.train["t"]), len(alone.train["t"])) == (1, 2)
    for rows in (*alone.train.values(), prepare(text, seq_len=8).train["text"]):
        assert rows[0].keys() == {"inputs", "targets", "mask"}


def test_bpe_never_sees_the_held_out_records(spec):
    words = [letter * 8 for letter in "abcdefghijklmnopqrst"]
    task, draws = spec([(word, word) for word in words]), []
    for seed in (0, 1):
        bpe = make_tokenizer([task], kind="bpe", vocab_size=999, val_fraction=0.25, seed=seed)
        prepared = prepare(task, val_fraction=0.25, seed=seed)
        train, val = ([s[:8] for s, _ in segments(p["t"])] for p in (prepared.train, prepared.val))
        assert len(val) == 5 and sorted(train + val) == words
        assert [word for word in words if len(bpe.encode(word)) == 8] == val
        draws.append(val)
    assert draws[0] == draws[1]


def test_task_field_makes_a_task_of_each_value(spec):
    rows = [{"kind": kind, "text": f"{kind}{n}"} for n in range(3) for kind in ("a/b", 7)]
    val = spec(rows[:1], "val").path
    prepared = prepare(spec(rows, task_field="Kind", val_path=val))
    assert list(prepared.train) == ["a/b", "7"] and list(prepared.val) == ["a/b"]
    assert [whole for whole, _ in segments(prepared.train["7"])] == [f"7{n}{END}" for n in range(3)]
    with pytest.raises(ConfigError, match="two tasks have the name '7'"):
        prepare(spec(rows, task_field="kind"), spec(rows, "7"))
    with pytest.raises(DataError, match="has the task '7'"):
        prepare(spec(rows[:1], task_field="kind", val_path=spec(rows, "val").path))


def test_a_tokenizer_that_cannot_spell_or_end_a_record_is_refused(spec):
    chars = make_tokenizer([spec([("a", "b")])], kind="char", vocab_size=0, val_fraction=0)
    with pytest.raises(DataError, match=r"t\.jsonl line 2.*'z'"):
        prepare(spec([("a", "b"), ("a", "z")]), tokenizer=chars)
    endless = Tokenizer(tokenizers.Tokenizer(tokenizers.models.BPE({"a": 0}, [])).to_str())
    with pytest.raises(ConfigError, match="end-of-text"):
        prepare(spec([("a", "a")]), tokenizer=endless)
