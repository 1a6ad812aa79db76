"""A corpus of many files is prepared a shard at a time."""

import hashlib
import itertools
import json
import os
import pickle
import re
import threading

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxtrain.data.preparation.spec import TaskSpec
from jaxtrain.data.preparation.tasks import prepare_tasks
from jaxtrain.data.text import text_task
from jaxtrain.data.tokenizer.vocabulary import byte_tokenizer
from jaxtrain.errors import DataError
from jaxtrain.storage import shards
from jaxtrain.storage.arrays import Array, Ragged, writing_arrays
from jaxtrain.storage.cache import cached


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXTRAIN_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(text_task, "thread_count", lambda: 3)
    return tmp_path / "cache"


def write(folder, texts):
    folder.mkdir(exist_ok=True)
    for name, text in texts.items():
        (folder / f"{name}.txt").write_text(text)


def prepare(path, **keys):
    spec = TaskSpec("t", str(path), **keys)
    return prepare_tasks([spec], byte_tokenizer(), seq_len=7, val_fraction=0, seed=0)


def ids_of(rows):
    batch = rows.take(np.arange(len(rows)))
    return [int(batch["inputs"][0, 0]), *batch["targets"][batch["mask"]].tolist()]


@pytest.mark.parametrize("count", [1, 5, 300])
def test_rows_run_on_from_file_to_file(tmp_path, monkeypatch, count):
    monkeypatch.setattr(shards, "_SHARD_BYTES", 64)
    texts = {f"{n:03}": f"{n}" * (1 + n % 9) + " and more" * (n == 0) for n in range(count)}
    write(tmp_path / "corpus", texts)
    expected = [id_ for text in texts.values() for id_ in (256, *text.encode())][1:]
    rows = prepare(tmp_path / "corpus").train["t"]
    assert ids_of(rows) == expected
    assert len(rows.tokens.files) == count if count < 300 else 10 < len(rows.tokens.files) < 150


def test_neither_a_failure_nor_an_added_file_repeats_finished_work(tmp_path, monkeypatch):
    encoded, broken, encode = [], {"ccccccccc"}, text_task.encode_chunks

    def noting(tokenizer, chunks, threads):
        if (text := "".join(chunks)) in broken:
            raise DataError("Cut off.")
        encoded.append(text[0])
        return encode(tokenizer, [text], threads)

    monkeypatch.setattr(text_task, "encode_chunks", noting)
    write(tmp_path / "corpus", {name: name * 9 for name in "ace"})
    with pytest.raises(DataError, match=r"c\.txt\. Cut off"):
        prepare(tmp_path / "corpus")
    assert "a" in encoded
    broken.clear()
    prepare(tmp_path / "corpus")
    write(tmp_path / "corpus", {"b": "b" * 9})
    prepare(tmp_path / "corpus")
    assert sorted(encoded) == list("abce")


@given(st.lists(st.integers(1, 6 << 20), min_size=257, max_size=300), st.integers(0, 256))
def test_a_new_item_changes_one_group(sizes, place):
    items = [(hashlib.sha256(b"%d" % n).hexdigest(), size // 8) for n, size in enumerate(sizes)]
    new = "f" * 64, sizes[0]
    before = shards.in_groups(items, lambda item: item)
    after = shards.in_groups([*items[:place], new, *items[place:]], lambda item: item)
    assert list(itertools.chain(*before)) == items
    assert sum(group not in after for group in before) <= 1


@pytest.mark.parametrize("threads", [1, 3])
def test_a_shard_that_another_process_is_building_is_left_to_it(threads):
    claimed, others_done, built = threading.Event(), threading.Semaphore(0), []

    def slowly(folder):
        claimed.set()
        assert all(others_done.acquire(timeout=30) for _ in range(4))
        return {"by": "the other"}

    def build(folder):
        built.append(folder)
        others_done.release()
        return {"by": "this"}

    # The cache's locks hold between threads as they do between processes.
    (other := threading.Thread(target=cached, args=("kind", 0, slowly))).start()
    claimed.wait()
    entries = shards.cached_shards(
        "kind", [shards.Shard(key, build) for key in range(5)], None, threads
    )
    other.join()
    assert [entry.metadata["by"] for entry in entries] == ["the other", *["this"] * 4]
    assert len(built) == 4


def test_an_error_ends_the_other_threads_shards():
    started = threading.Event()

    def failing(folder):
        started.wait(30)
        raise DataError("Bad.")

    def endless(folder):
        for _ in shards.until_abandoned(itertools.count()):
            started.set()

    with pytest.raises(DataError, match="Bad"):
        shards.cached_shards(
            "kind", [shards.Shard(0, failing), shards.Shard(1, endless)], threads=2
        )


def test_the_need_for_disk_is_stated_first_and_is_what_the_tokens_take(tmp_path, cache, caplog):
    write(tmp_path / "corpus", {"latin": "abc " * 100_000, "chinese": "三国演义" * 50_000})
    caplog.set_level("INFO", "jaxtrain")
    prepare(tmp_path / "corpus")
    stated = float(re.search(r"for about ([\d.]+) MB", caplog.text)[1]) * 1e6
    taken = sum(file.stat().st_size for file in cache.rglob("*") if file.is_file())
    assert stated == pytest.approx(taken, rel=0.1) and taken < 2.1 * 1_000_000


@pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="counts Linux's descriptors")
def test_open_files_do_not_grow_with_shards_or_tasks(tmp_path):
    write(tmp_path / "corpus", {n: f"Text number {n}." for n in range(60)})
    records = (json.dumps({"text": f"Record {n}", "kind": str(n % 30)}) for n in range(60))
    (tmp_path / "records.jsonl").write_text("\n".join(records))
    before = len(os.listdir("/proc/self/fd"))
    prepared = [
        prepare(tmp_path / "corpus"),
        prepare(tmp_path / "records.jsonl", task_field="kind"),
    ]
    assert sum(bool(ids_of(rows)) for one in prepared for rows in one.train.values()) == 31
    assert len(os.listdir("/proc/self/fd")) < before + 5


def stored(shards_of_items):
    """An entry for each list of items, which are appended as `items`."""

    def entry(items):
        def build(writer):
            lengths = list(map(len, items))
            writer.extend_ragged("items", np.array(sum(items, []), "<i4"), lengths)  # noqa: RUF017
            return {}

        return cached("items", items, writing_arrays(build))

    return list(map(entry, shards_of_items))


ITEMS = st.lists(st.lists(st.integers(1, 99), max_size=4), max_size=4)


@given(st.lists(ITEMS, min_size=1, max_size=5), st.integers(1, 12), st.randoms())
def test_arrays_in_shards_read_as_one(shards_of_items, width, random):
    items, entries = [item for shard in shards_of_items for item in shard], stored(shards_of_items)
    whole = [value for item in items for value in item]
    flat, ragged = pickle.loads(
        pickle.dumps([Array.of(entries, "items"), Ragged.of(entries, "items")])
    )
    assert flat.whole().tolist() == whole and [item.tolist() for item in ragged] == items

    places = np.array(random.sample(range(len(whole)), len(whole)), int)
    assert flat.take(places).tolist() == [whole[place] for place in places]
    windows = [[*whole, *[0] * width][start : start + width] for start in places]
    assert flat.windows(places, width).tolist() == windows
    rows, real = ragged.padded(np.arange(len(items))[::-1], width)
    assert rows.tolist() == [[*item, *[0] * width][:width] for item in items[::-1]]
    assert (real == (rows > 0)).all()
