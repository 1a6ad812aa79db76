"""A source that is edited while it is prepared, and then put back, must leave no cache entry."""

import importlib
import os
import time

import numpy as np
import pytest
from PIL import Image

from jaxtrain.data.files.listing import list_files
from jaxtrain.data.images.caption_tables import CaptionReading
from jaxtrain.data.images.latent_store import open_latents
from jaxtrain.data.images.picture_store import open_pictures
from jaxtrain.data.preparation.spec import Rows, TaskSpec
from jaxtrain.data.preparation.tasks import prepare_tasks
from jaxtrain.data.records.jsonl_source import JSONLSource
from jaxtrain.data.text.text_task import TextTask
from jaxtrain.data.text.token_files import open_tokens
from jaxtrain.data.tokenizer.corpus import open_corpus, training_text
from jaxtrain.data.tokenizer.vocabulary import byte_tokenizer, train_tokenizer
from jaxtrain.errors import DataError
from tests.data.opened_records import OpenedRecords


def text(file):
    TextTask(TaskSpec("a", str(file)), [file], [], 0).prepare(byte_tokenizer(), Rows(4, True))


def vocabulary(file):
    train_tokenizer("char", [training_text(open_corpus([file], "auto"))], 0)


def records(file):
    OpenedRecords([file], TaskSpec("a", str(file)))


def record_tokens(file):
    prepare_tasks([TaskSpec("a", str(file))], byte_tokenizer(), seq_len=8, val_fraction=0, seed=0)


def pictures(file):
    open_pictures(list_files(file.parent), CaptionReading(), 4)


def latents(file):
    open_latents(list_files(file.parent))


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXTRAIN_CACHE", str(tmp_path / "cache"))
    (folder := tmp_path / "data").mkdir()
    (folder / "a.txt").write_text("The cat sat.")
    Image.new("RGB", (4, 4)).save(folder / "a.png")
    (folder / "rows.jsonl").write_text('{"text": "The cat sat."}\n')
    (arrays := folder / "arrays").mkdir()
    np.save(arrays / "latents.npy", np.ones((2, 4, 4, 4), "f4"))
    np.save(arrays / "text_embeddings.npy", np.ones((2, 3, 4), "f4"))
    np.save(folder / "ids.npy", np.arange(9))
    return folder


def before(monkeypatch, target, action):
    module, _, name = f"jaxtrain.data.{target}".rpartition(".")
    original = getattr(importlib.import_module(module), name)

    def wrapped(*arguments, **keys):
        time.sleep(0.02)  # A file's times move in ticks.
        action()
        return original(*arguments, **keys)

    monkeypatch.setattr(f"{module}.{name}", wrapped)


@pytest.mark.parametrize(
    ("name", "prepare", "during", "kind"),
    [
        ("a.txt", text, "tokenizer.corpus._scan", "scans"),
        ("a.txt", text, "text.text_task.encode_chunks", "text-tokens"),
        ("a.txt", vocabulary, "tokenizer.vocabulary._cached_tokenizer", "tokenizers"),
        ("rows.jsonl", records, "preparation.reading.read_rows", "record-indexes"),
        ("rows.jsonl", record_tokens, "preparation.encoding.encode_passages", "record-tokens"),
        ("rows.jsonl", JSONLSource, "records.jsonl_source._records", "jsonl"),
        ("ids.npy", lambda file: open_tokens([file], "auto"), "text.token_files._load", "tokens"),
        ("a.png", pictures, "images.picture_store._write_pixels", "pictures"),
        ("a.txt", pictures, "images.picture_store.find_captions", "pictures"),
        ("arrays/latents.npy", latents, "images.latent_store.read_examples", "latents"),
    ],
)
def test_an_edit_is_an_error_and_leaves_no_entry(folder, monkeypatch, name, prepare, during, kind):
    file = folder / name

    def edit_and_undo():
        content, status = file.read_bytes(), file.stat()
        file.write_bytes(content + b" ")
        file.write_bytes(content)
        os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))

    with monkeypatch.context() as patch, pytest.raises(DataError, match=f"{name} changed while"):
        before(patch, during, edit_and_undo)
        prepare(file)
    assert not list(folder.parent.glob(f"cache/{kind}/*/*"))
    prepare(file)
    assert list(folder.parent.glob(f"cache/{kind}/*/manifest.json"))


def test_a_log_that_grows_beside_pictures_is_no_edit(folder, monkeypatch):
    (log := folder / "log.txt").write_text("Preparing")
    before(monkeypatch, "images.picture_store._write_pixels", lambda: log.write_text("Prepared"))
    assert open_pictures(list_files(folder), CaptionReading(), 4).pairs.shape == (1, 2)
