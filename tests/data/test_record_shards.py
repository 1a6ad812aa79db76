"""Records of every layout are prepared a shard at a time, and leave no copy of their text."""

import json
import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxtrain.data.preparation import encoding, index
from jaxtrain.data.preparation.packed import Packed
from jaxtrain.data.preparation.paired import Paired
from jaxtrain.data.preparation.spec import TaskSpec
from jaxtrain.data.preparation.tasks import make_tokenizer, prepare_tasks
from jaxtrain.data.tokenizer.vocabulary import byte_tokenizer
from jaxtrain.errors import DataError
from jaxtrain.storage import shards


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXTRAIN_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def write(folder, name, rows):
    folder.mkdir(exist_ok=True)
    (folder / f"{name}.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows) or "\n")


def prepare(folder, layout=None, seq_len=24, val_fraction=0.25, **keys):
    options = {"seq_len": seq_len, "val_fraction": val_fraction, "layout": layout or Packed()}
    return prepare_tasks([TaskSpec("t", str(folder), **keys)], byte_tokenizer(), seed=0, **options)


def pair(prompt, chosen, kind="a"):
    return {"prompt": prompt, "chosen": chosen, "rejected": "no", "kind": kind}


WORD = st.text("aé字", min_size=1, max_size=3)
PAIRS = st.builds(pair, WORD, WORD, st.sampled_from("ab"))


@settings(max_examples=15)
@given(st.lists(st.lists(PAIRS, max_size=5), min_size=1, max_size=4).filter(any), st.booleans())
def test_many_files_give_what_one_does(tmp_path_factory, files, is_paired):
    one, many = tmp_path_factory.mktemp("one"), tmp_path_factory.mktemp("many")
    write(one, "all", [row for rows in files for row in rows])
    for number, rows in enumerate(files):
        write(many, f"part{number}", rows)
    found = [prepare(x, Paired() if is_paired else None, task_field="kind") for x in (one, many)]
    assert list(found[0].parts.items()) == list(found[1].parts.items())
    for side in ("train", "val"):
        whole, sharded = ({n: list(rows) for n, rows in getattr(x, side).items()} for x in found)
        np.testing.assert_equal(sharded, whole)
    keys = {"kind": "bpe", "vocab_size": 300, "val_fraction": 0.25}
    trained = [
        make_tokenizer([TaskSpec("t", str(x), task_field="kind")], **keys) for x in (one, many)
    ]
    assert trained[0].to_json() == trained[1].to_json()


def test_neither_a_failure_nor_an_added_file_repeats_finished_work(tmp_path, monkeypatch):
    indexed, encoded, broken = [], [], {"c"}
    build, encode = index._build, encoding._Encoder.write

    def noting_index(shard, *more):
        indexed.append(shard.files[0].stem)
        return build(shard, *more)

    def noting_tokens(self, shard, *more):
        if shard.files[0].stem in broken:
            raise DataError("Cut off.")
        metadata = encode(self, shard, *more)
        encoded.append(shard.files[0].stem)
        return metadata

    monkeypatch.setattr(index, "_build", noting_index)
    monkeypatch.setattr(encoding._Encoder, "write", noting_tokens)
    for name in "ace":
        write(tmp_path / "corpus", name, [{"text": name * 9}] * 4)
    with pytest.raises(DataError, match="Cut off"):
        prepare(tmp_path / "corpus")
    assert "a" in encoded
    broken.clear()
    prepare(tmp_path / "corpus")
    write(tmp_path / "corpus", "b", [{"text": "b" * 9}])
    assert sum(part.records.records for part in prepare(tmp_path / "corpus").parts["t"]) == 13
    assert sorted(indexed) == sorted(encoded) == list("abce")


def test_the_cache_takes_what_was_stated_and_holds_no_text(tmp_path, cache, caplog):
    for name in "abc":
        write(tmp_path / "corpus", name, [{"text": f"{name}{n} needle " * 30} for n in range(1000)])
    caplog.set_level("INFO", "jaxtrain")
    parts = prepare(tmp_path / "corpus", seq_len=512).parts["t"]
    stored = [file.read_bytes() for file in cache.rglob("*") if file.is_file()]
    taken = sum(map(len, stored))
    stated = float(re.search(r"for about ([\d.]+) MB", caplog.text)[1]) * 1e6
    assert stated == pytest.approx(taken, rel=0.1)
    assert taken < 2.5 * sum(part.targets for part in parts)
    assert not any(b"needle" in content for content in stored)


def test_notices_of_several_files_are_added_up_and_name_their_own(tmp_path, caplog):
    write(tmp_path / "corpus", "a", [{"q": "a", "r": "b", "id": 1}] * 2)
    write(tmp_path / "corpus", "b", [{"q": "a", "r": "b", "s": "c", "id": 1}, {"q": "no answer"}])
    (tmp_path / "corpus/c.csv").write_text("A title\nq,r\na,b\n")
    fields = {"prompt": "q", "completion": "r", "system": "s", "history": "nowhere"}
    for _ in range(2):  # The second time, from the cache.
        caplog.clear()
        prepare(tmp_path / "corpus", seq_len=64, fields=fields, skip_bad=True)
        assert "'id' (3)" in caplog.text and "b.jsonl line 2 has no 'r'" in caplog.text
        assert re.findall(r"`fields` names '(\w+)'", caplog.text) == ["nowhere"]
        assert caplog.text.count("c.csv: skipping 'A title' above the header") == 1


def test_other_processes_share_the_work_and_their_errors_arrive(tmp_path, monkeypatch, cache):
    for name in "abcdef":
        write(tmp_path / "corpus", name, [pair(name, str(n)) for n in range(30)])
    alone = prepare(tmp_path / "corpus", Paired())
    started, start = [], shards.start_workers
    monkeypatch.setenv("JAXTRAIN_CACHE", str(cache.with_name("other")))
    monkeypatch.setattr(shards, "usable_cores", lambda: 2)
    monkeypatch.setattr(shards.time, "process_time", lambda: 0)
    monkeypatch.setattr(shards, "_SECONDS_WORTH_PROCESSES", 0)
    monkeypatch.setattr(
        shards, "start_workers", lambda *a: started.append(start(*a)) or started[-1]
    )
    shared = prepare(tmp_path / "corpus", Paired())
    assert list(map(len, started)) == [1, 1]
    np.testing.assert_equal(list(shared.train["t"]), list(alone.train["t"]))
    for name in "ghij":
        write(tmp_path / "corpus", name, [pair(name, "x"), *[{"prompt": name}] * (name > "h")])
    with pytest.raises(DataError, match=r"i\.jsonl line 2 is no pair"):
        prepare(tmp_path / "corpus", Paired())
