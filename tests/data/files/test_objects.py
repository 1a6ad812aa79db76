"""Data in a bucket reads as the same files on a disk do."""

import base64
import glob
import io
import json
import os
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from jaxtrain.data.files.remote import local_paths
from jaxtrain.data.images.latent_files import read_embeddings
from jaxtrain.data.images.spec import ImageSpec
from jaxtrain.data.images.task_files import list_task
from jaxtrain.data.preparation.task_files import training_files
from jaxtrain.errors import ConfigError, DataError, StorageError, as_given
from jaxtrain.storage import objects
from jaxtrain.storage.buckets import client
from jaxtrain.storage.paths import as_path


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXTRAIN_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def put(bucket, files):
    as_path(bucket)
    client().pipe({f"{bucket}/{name}": content for name, content in files.items()})


def downloads(emulator):
    count = sum("alt=media" in request for request in emulator.requests)
    emulator.requests.clear()
    return count


def saved(array):
    np.save(stream := io.BytesIO(), array)
    return stream.getvalue()


def test_only_what_has_changed_is_fetched_again(bucket, emulator):
    def read():
        [folder] = local_paths([f"{bucket}/d"])
        return {file.name: file.read_bytes() for file in Path(folder).rglob("*.txt")}

    put(bucket, {"d/a.txt": b"one", "d/sub/é #?[1].txt": b"two", "d2/c.txt": b"no"})
    downloads(emulator)
    assert read() == {"a.txt": b"one", "é #?[1].txt": b"two"} and downloads(emulator) == 2
    assert read()["a.txt"] == b"one" and downloads(emulator) == 0
    put(bucket, {"d/a.txt": b"new"})
    assert read() == {"a.txt": b"new", "é #?[1].txt": b"two"} and downloads(emulator) == 1
    as_path(f"{bucket}/d/a.txt").unlink()
    assert read() == {"é #?[1].txt": b"two"} and downloads(emulator) == 0


def test_a_glob_fetches_what_it_matches_on_a_disk(bucket, tmp_path):
    names = ["a.txt", "b.csv", "x/a.txt", "x/y/c.txt", "x/y/d.csv", "z/y/e.txt"]
    put(bucket, dict.fromkeys(names, b"text"))
    [disk] = local_paths([bucket])
    for pattern in ["*.txt", "**/*.txt", "x/**", "*/y", "?/*/*.csv", "[ab].*", "x/**/y/c.txt"]:
        found = [Path(path) for path in glob.glob(f"{disk}/{pattern}", recursive=True)]
        files = {file for path in found for file in [path, *path.rglob("*")] if file.is_file()}
        listed = {f"gs://{one.name}" for one in objects.find_objects(f"{bucket}/{pattern}")}
        assert listed == {as_given(str(file)) for file in files}


def test_brackets_in_a_folders_name_are_no_pattern(bucket):
    put(bucket, {"set[1]/a.txt": b"one", "set[1]/b.csv": b"two"})
    assert [file.name for file in training_files(f"{bucket}/set[1]/*.txt", None).train] == ["a.txt"]


def test_a_validation_file_in_the_training_folder_is_left_out_of_it(bucket):
    put(bucket, {"d/a.txt": b"one", "d/b.txt": b"two"})
    files = training_files([f"{bucket}/d/", f"{bucket}/d/a.txt"], f"{bucket}/d/b.txt")
    assert [[file.name for file in part] for part in (files.train, files.val)] == [
        ["a.txt"],
        ["b.txt"],
    ]


def test_files_that_are_read_beside_the_named_one_come_along(bucket):
    Image.new("RGB", (4, 4)).save(picture := io.BytesIO(), "png")
    table = json.dumps({"file_name": "in/a.png", "text": "black"}).encode()
    put(bucket, {"p/metadata.jsonl": table, "p/in/a.png": picture.getvalue()})
    listings = list_task(ImageSpec("p", f"{bucket}/p/metadata.jsonl"), to_evaluate=False)
    assert listings["path"].names == ["in/a.png", "metadata.jsonl"]
    mask = np.array([[True, False]])
    put(bucket, {"text_embeddings.npy": saved(np.ones((1, 2, 3))), "text_mask.npy": saved(mask)})
    assert (read_embeddings(f"{bucket}/text_embeddings.npy", (2, 3))[1] == mask).all()


@pytest.mark.parametrize(
    "names", [["b/../../../../x"], ["b//x"], ["b/./x"], ["b/" + "x" * 256], ["b/x", "b/x/y"]]
)
def test_a_name_that_is_no_files_is_refused_before_anything_is_written(cache, names):
    with pytest.raises(DataError, match=r"gs://b/.* Rename"):
        objects.fetch([objects.Object(name, 1, "1", None) for name in names])
    assert not cache.exists()


def test_what_is_missing_and_an_outage_have_their_own_errors(bucket, emulator, cache, monkeypatch):
    put(bucket, {"d/a.txt": b"one", "d/b.txt": b"two"})
    for url, message in {
        f"{bucket}/d/aa.txt": f"{bucket}/d/aa.txt does not exist in its bucket. Did you mean a.txt",
        f"{bucket}/d/*.csv": "no file matches gs://",
        "gs://absent/d": "no bucket named absent",
    }.items():
        with pytest.raises(DataError, match=message):
            local_paths([url])
    monkeypatch.setenv("JAXTRAIN_BUCKET_PATIENCE", "0")
    for failing in ("", "b.txt.*alt=media"):
        with emulator.down(matching=failing), pytest.raises(StorageError, match="cannot be reach"):
            local_paths([f"{bucket}/d"])
    assert not [file for file in cache.rglob("*.txt") if file.parent != cache / "users"]
    monkeypatch.setenv("JAXTRAIN_BUCKET_PATIENCE", "20")
    emulator.fail(matching="alt=media", times=2)
    assert sorted(os.listdir(*local_paths([f"{bucket}/d"]))) == ["a.txt", "b.txt"]


def test_an_object_that_changes_after_the_listing_is_not_kept(bucket, cache):
    put(bucket, {"a.txt": b"one"})
    listed = objects.find_objects(f"{bucket}/a.txt")
    assert len(base64.b64decode(listed[0].crc32c)) == 4
    put(bucket, {"a.txt": b"two"})
    with pytest.raises(DataError, match="changed while it was fetched"):
        objects.fetch(listed)
    assert not [file for file in cache.rglob("*.txt") if file.parent != cache / "users"]


def test_a_full_cache_is_not_taken_for_an_outage(bucket, files_limited_to):
    put(bucket, {"a.txt": bytes(20_000)})
    with files_limited_to(10_000), pytest.raises(ConfigError, match="does not fit into the cache"):
        local_paths([f"{bucket}/a.txt"])
