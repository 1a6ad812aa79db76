"""Data sets as they are published: splits, the hub's layout and `save_to_disk`."""

import json
import os
import subprocess
import sys
from unittest import mock

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxtrain.config.sources import read_settings, resolve
from jaxtrain.data.files.hub import local_path
from jaxtrain.data.files.splits import find_splits
from jaxtrain.data.preparation.spec import TaskSpec
from jaxtrain.data.preparation.task_files import evaluation_files, kind_of, training_files
from jaxtrain.data.preparation.tasks import make_tokenizer, prepare_tasks, whole_tasks
from jaxtrain.data.records.columnar import read_columnar
from jaxtrain.data.tokenizer.vocabulary import byte_tokenizer
from jaxtrain.errors import DataError

LETTERS = {"train": "a", "val": "b", "test": "c"}
CARD = """---
configs:
- config_name: short
  data_files:
  - {split: train, path: short/learn-*}
  - {split: validation, path: short/check-*}
- config_name: long
  data_files: long/*
---
A card.
"""


def write(path, letter="a"):
    path.parent.mkdir(parents=True, exist_ok=True)
    text = letter * 40
    table, ids = pa.table({"text": [text] * 3}), np.frombuffer(text.encode(), "u1").astype("<u2")
    if path.suffix == ".parquet":
        pq.write_table(table, path)
    elif path.suffix == ".arrow":
        with pa.OSFile(str(path), "wb") as file, pa.ipc.new_stream(file, table.schema) as writer:
            writer.write_table(table, max_chunksize=1)
    elif path.suffix == ".bin":
        ids.tofile(path)
    else:
        forms = {".jsonl": json.dumps({"text": text}), ".csv": f"text\n{text}"}
        path.write_text(forms.get(path.suffix, text))
    return path


def letters(rows):
    batch = rows.take(np.arange(len(rows)))
    return "".join(sorted({chr(i) for i in batch["targets"][batch["mask"]] if i < 256}))


def prepare(path, val_fraction=0.0, **keys):
    specs = [TaskSpec("t", str(path), **keys)]
    make_tokenizer(specs, kind="byte", vocab_size=0, val_fraction=val_fraction)
    return prepare_tasks(specs, byte_tokenizer(), seq_len=16, val_fraction=val_fraction, seed=0)


def names(files):
    return [file.name for file in files]


@pytest.mark.parametrize(
    "pattern",
    ["{}.jsonl", "x_{}.csv", "{}/1.txt", "wiki.{}.raw", "{}.bin", "data/{}-00000-of-00001.parquet"],
)
def test_train_trains_validation_validates_and_test_is_left_out(tmp_path, caplog, pattern):
    files = {s: write(tmp_path / pattern.format(s), letter) for s, letter in LETTERS.items()}
    (tmp_path / "README.md").write_text("zzz")
    tasks = prepare(tmp_path, val_fraction=0.5)
    assert (letters(tasks.train["t"]), letters(tasks.val["t"])) == ("a", "b")
    assert caplog.text.count("leaving out the test split, 1 file(s)") == 1
    assert caplog.text.count("Passing over 1 file(s)") == 1
    assert tasks.parts == prepare(files["train"], val_path=str(files["val"])).parts
    assert letters(prepare(files["test"]).train["t"]) == "c"

    def evaluated():
        spec = TaskSpec("t", str(tmp_path))
        return letters(whole_tasks([spec], byte_tokenizer(), seq_len=16, vocab_size=257).val["t"])

    assert evaluated() == "b" and "evaluating on 1 file(s)" in caplog.text
    files["val"].unlink()
    assert evaluated() == "c"
    assert letters(prepare(tmp_path, val_fraction=0.25).train["t"]) == "a"


@given(
    st.sampled_from(["{}.txt", "{}2017/a.txt", "my-{}_1.txt", "a/{}/b/test_me.txt", "{}set.txt"]),
    st.sampled_from(["valid", "val", "dev", "eval", "validation"]),
    st.sampled_from([str.lower, str.title, str.upper]),
)
def test_the_usual_names_are_told_in_any_case(form, word, case):
    paths = [case(form.format(split)) for split in ("train", word, "test")]
    splits = find_splits(None, {path: path for path in paths})
    assert [*splits.train, *splits.validation, *splits.test] == paths


def test_a_collection_that_only_mentions_a_split_is_read_whole(tmp_path):
    stories = ["README.md", "a_test.txt", "latest.txt", "night_train.txt"]
    for name in stories:
        write(tmp_path / name)
    found = training_files(str(tmp_path), None)
    assert (names(found.train), found.val, found.notices) == (stories, [], [])


def test_a_glob_is_read_as_it_matches_with_a_warning(tmp_path):
    write(tmp_path / "train.txt"), write(tmp_path / "test.txt")
    found = training_files(str(tmp_path / "*.txt"), None)
    assert names(found.train) == ["test.txt", "train.txt"]
    assert "1 file(s) named as held out (test.txt)" in found.notices[0]


def test_val_path_overrules_the_validation_split_and_strays_are_named(tmp_path):
    for name in ("train", "dev", "test", "submission"):
        write(tmp_path / f"{name}.csv")
    found = training_files(str(tmp_path), str(tmp_path / "test.csv"))
    assert (names(found.train), names(found.val)) == (["train.csv"], ["test.csv"])
    assert "no split, 1 file(s) (submission.csv)" in found.notices[0]
    assert "leaving out the validation split" in found.notices[0]


def test_a_folder_without_a_training_split_is_refused(tmp_path):
    write(tmp_path / "dev.csv"), write(tmp_path / "test.csv")
    with pytest.raises(DataError, match="has no train split"):
        training_files(str(tmp_path), None)
    assert names(evaluation_files(str(tmp_path)).val) == ["dev.csv"]


def write_configs(folder):
    for name, letter in (("short/learn", "a"), ("short/check", "b"), ("long/train", "d")):
        write(folder / f"{name}-00000-of-00001.parquet", letter)
    (folder / ".gitattributes").write_text("*.parquet filter=lfs")
    (folder / "README.md").write_text(CARD)


def test_of_several_configs_the_default_is_read_or_one_must_be_chosen(tmp_path):
    write_configs(tmp_path)
    with pytest.raises(DataError, match=r"2 configs: short .*, long \(long/\*\)"):
        prepare(tmp_path)
    assert letters(prepare(tmp_path / "long").train["t"]) == "d"
    (tmp_path / "README.md").write_text(CARD.replace("short\n", "short\n  default: true\n"))
    tasks = prepare(tmp_path)
    assert (letters(tasks.train["t"]), letters(tasks.val["t"])) == ("a", "b")


def test_two_training_sets_without_a_card_are_not_mixed(tmp_path):
    for name in ("en/train", "en/test", "de/train", "de/test"):
        write(tmp_path / f"{name}-00000-of-00001.parquet")
    with pytest.raises(DataError, match=r"2 training sets: de/train-\*, en/train-\*"):
        prepare(tmp_path)


def test_save_to_disk_is_read_without_what_map_has_cached(tmp_path):
    shard = "data-00000-of-00001.arrow"
    (tmp_path / "dataset_dict.json").write_text(json.dumps({"splits": list(LETTERS)}))
    for split, letter in LETTERS.items():
        write(tmp_path / split / shard, letter), write(tmp_path / split / "cache-1f.arrow", "z")
        state = {"_data_files": [{"filename": shard}]}
        (tmp_path / split / "state.json").write_text(json.dumps(state))
        (tmp_path / split / "dataset_info.json").write_text("{}")
    tasks = prepare(tmp_path)
    assert (letters(tasks.train["t"]), letters(tasks.val["t"])) == ("a", "b")
    assert letters(prepare(tmp_path / "test").train["t"]) == "c"
    (tmp_path / "train" / shard).unlink()
    with pytest.raises(DataError, match="which is missing"):
        prepare(tmp_path)


def test_an_arrow_stream_that_is_cut_anywhere_is_refused(tmp_path):
    file = write(tmp_path / "a.arrow")
    whole = file.read_bytes()
    assert [row.value for row in read_columnar(file)] == [{"text": "a" * 40}] * 3
    for size in range(8, len(whole), 8):
        file.write_bytes(whole[:size])
        with pytest.raises(DataError, match="not a whole Arrow file"):
            list(read_columnar(file))


def test_a_hub_name_stays_a_name_in_the_config():
    config = resolve(read_settings(None, "hf://datasets/me/words/long"))
    assert config.data.tasks["words-long"].path == "hf://datasets/me/words/long"


@pytest.mark.parametrize("revision", ["refs/convert/parquet", "refs/pr/3", "a%2Fb", "main"])
def test_a_revision_may_have_slashes(revision, monkeypatch, tmp_path):
    download = mock.Mock(return_value=str(tmp_path))
    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    assert local_path(f"hf://datasets/me/words@{revision}/long") == str(tmp_path / "long")
    assert download.call_args.kwargs["revision"] == revision.replace("%2F", "/")


def test_a_hub_data_set_is_found_in_the_local_cache(tmp_path):
    repository, commit = tmp_path / "datasets--me--words", "1" * 40
    write_configs(repository / "snapshots" / commit)
    card = CARD.replace("short\n", "default\n")
    (repository / "snapshots" / commit / "README.md").write_text(card)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    program = """
from jaxtrain.data.preparation.task_files import training_files
for name in ("words", "words@main/long", "words/short/check-*", "typo"):
    found = training_files("hf://datasets/me/" + name, None)
    print(*(file.name[:5] for file in found.train + found.val))
"""
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path)}
    done = subprocess.run(
        [sys.executable, "-c", program], env=environment, capture_output=True, text=True
    )
    assert done.stdout.splitlines() == ["learn check", "train", "check"]
    assert "the data set me/typo cannot be fetched" in done.stderr


def test_zst_files_are_records_and_splits_as_gz_files_are(tmp_path):
    for name in ("train-0.jsonl.zst", "train-1.jsonl.gz", "validation.jsonl.ZST"):
        (tmp_path / name).write_bytes(b"x")
    files = training_files(str(tmp_path), None)
    assert [len(files.train), len(files.val)] == [2, 1]
    assert {kind_of(file) for file in files.train + files.val} == {"records"}
