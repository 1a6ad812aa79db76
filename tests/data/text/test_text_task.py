import pickle
import re
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxtrain.data.preparation.spec import TaskSpec
from jaxtrain.data.preparation.tasks import make_tokenizer, prepare_tasks
from jaxtrain.data.tokenizer import corpus, vocabulary
from jaxtrain.errors import ConfigError, DataError

NOVEL = "那天晚上下着大雨，我们坐在窗前说话。\n他想起了小时候的朋友，心里十分难过。\n" * 5


def prepare(path, kind="byte", seq_len=4, val_fraction=0.1, **spec):
    specs = [TaskSpec("novel", str(path), **spec)]
    tokenizer = make_tokenizer(specs, kind=kind, vocab_size=300, val_fraction=val_fraction)
    tasks = prepare_tasks(specs, tokenizer, seq_len=seq_len, val_fraction=val_fraction, seed=0)
    return tokenizer, tasks


def text_of(rows, tokenizer):
    batch = rows.take(np.arange(len(rows)))
    return tokenizer.decode([batch["inputs"][0, 0], *batch["targets"][batch["mask"]]])


def save(path, text, codec="utf-8"):
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(text.encode(codec))
    return path


@given(st.text("ab红😀\n", min_size=20, max_size=60), st.integers(1, 9))
def test_every_character_is_a_target_once_and_the_tail_is_held_out(tmp_path_factory, body, seq_len):
    text = "x" + body
    path = save(tmp_path_factory.getbasetemp() / "windows.txt", text)
    tokenizer, tasks = prepare(path, "char", seq_len)
    cut = int(0.9 * len(text))
    assert text_of(tasks.train["novel"], tokenizer) == text[:cut]
    assert text_of(tasks.val["novel"], tokenizer) == text[cut:]
    train, val = tasks.parts["novel"]
    assert (train.targets, val.targets) == (cut - 1, len(text) - cut - 1)


def test_rows_are_shifted_padded_and_pickle_without_their_tokens(tmp_path):
    rows = prepare(save(tmp_path / "a.txt", "abcd" * 5000 + "efg"), val_fraction=0)[1].train[
        "novel"
    ]
    assert {name: (value.tolist(), value.dtype) for name, value in rows[-1].items()} == {
        "inputs": ([101, 102, 103, 0], np.int32),
        "targets": ([102, 103, 0, 0], np.int32),
        "mask": ([True, True, False, False], bool),
    }
    assert len(pickle.dumps(rows)) < 1000
    assert pickle.loads(pickle.dumps(rows))[1]["targets"].tolist() == list(b"bcda")
    with pytest.raises(IndexError):
        rows[len(rows)]


@pytest.mark.parametrize("codec", ["gbk", "gb18030", "utf-16", "utf-16-be", "utf-8-sig"])
def test_a_novel_gives_the_same_tokens_however_it_was_saved(tmp_path, monkeypatch, codec):
    clean_tokenizer, clean = prepare(save(tmp_path / "clean.txt", NOVEL), "bpe")
    monkeypatch.setenv("JAXTRAIN_CACHE", str(tmp_path / "other cache"))
    saved = save(tmp_path / "saved.txt", NOVEL.replace("\n", "\r\n"), codec)
    tokenizer, tasks = prepare(saved, "bpe")
    assert (tokenizer.to_json(), tasks.parts) == (clean_tokenizer.to_json(), clean.parts)
    np.testing.assert_array_equal(*(t.train["novel"].tokens.whole() for t in (tasks, clean)))


def test_a_warm_start_decodes_nothing_but_repeats_the_guess(tmp_path, monkeypatch, caplog):
    path = save(tmp_path / "a.txt", NOVEL, "gbk")
    cold = prepare(path, "bpe")[1]
    caplog.clear()
    monkeypatch.delattr(corpus, "decode_text")
    monkeypatch.delattr(corpus, "choose_encoding")
    assert prepare(path, "bpe")[1] == cold
    assert caplog.text.count("as gb18030, a guess") == 1


def test_an_edit_of_the_same_length_is_noticed(tmp_path):
    before = prepare(save(tmp_path / "a.txt", "one two three four five"))[1]
    tokenizer, after = prepare(save(tmp_path / "a.txt", "one TWO three four five"))
    assert "TWO" in text_of(after.train["novel"], tokenizer)
    assert after.parts["novel"].train.fingerprint != before.parts["novel"].train.fingerprint


def test_bpe_never_learns_from_held_out_text(tmp_path):
    path = save(tmp_path / "a.txt", " abc" * 90 + " xyz" * 10)
    tokenizer, _ = prepare(path, "bpe")
    assert (len(tokenizer.encode(" abc")), len(tokenizer.encode(" xyz"))) == (1, 4)


def test_bpe_samples_a_large_corpus_from_end_to_end(tmp_path, monkeypatch):
    monkeypatch.setattr(vocabulary, "_SAMPLE_BYTES", 2 << 16)
    path = save(tmp_path / "a.txt", "".join(f" {letter * 3}" * (1 << 14) for letter in "abcd"))
    tokenizer = make_tokenizer(
        [TaskSpec("t", str(path))], kind="bpe", vocab_size=300, val_fraction=0
    )
    assert [len(tokenizer.encode(f" {letter * 3}")) for letter in "abcd"] == [1, 4, 1, 4]


def test_a_folder_is_sorted_separated_and_cleared_of_clutter(tmp_path, caplog):
    for name in ["b.txt", "a.txt", "c/d.md", ".DS_Store", "cover.JPG", "val.txt"]:
        save(tmp_path / name, f"in {name}")
    tokenizer, tasks = prepare(tmp_path, val_path=str(tmp_path / "val.txt"))
    expected = "in a.txt<|endoftext|>in b.txt<|endoftext|>in c/d.md"
    assert text_of(tasks.train["novel"], tokenizer) == expected
    assert text_of(tasks.val["novel"], tokenizer) == "in val.txt"
    assert ".DS_Store" in caplog.text and "cover.JPG" in caplog.text


def test_a_glob_selects_files_but_a_real_name_is_no_glob(tmp_path):
    for name in ["[a].txt", "a.txt", "b.md"]:
        save(tmp_path / name, f"in {name}")
    for pattern, expected in [("[a].txt", "in [a].txt"), ("*.md", "in b.md")]:
        tokenizer, tasks = prepare(tmp_path / pattern, val_fraction=0)
        assert text_of(tasks.train["novel"], tokenizer) == expected
        assert tasks.val == {}


@pytest.mark.parametrize("pattern", ["", "**/*.txt"])
def test_litter_is_left_out_of_a_folder_with_any_name(tmp_path, pattern):
    for name in [
        "a.txt",
        "__MACOSX/a.txt",
        "._a.txt",
        "Thumbs.db",
        "~$a.txt",
        "$RECYCLE.BIN/a.txt",
    ]:
        save(tmp_path / "[全集] 红楼梦" / name, f"in {name}")
    tokenizer, tasks = prepare(tmp_path / "[全集] 红楼梦" / pattern, val_fraction=0)
    assert text_of(tasks.train["novel"], tokenizer) == "in a.txt"


def test_records_that_notepad_renamed_are_not_taken_for_text_in_silence(tmp_path, caplog):
    prepare(save(tmp_path / "qa.jsonl.txt", '{"text": "one"}'))
    assert "qa.jsonl.txt as running text" in caplog.text


@pytest.mark.parametrize("kind", ["bpe", "char"])
@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "does not exist"),
        (b"", "is empty"),
        (b"\xef\xbb\xbf \r\n", "is empty"),
        (bytes(range(256)), "is a binary file"),
        (b"x", r"is too short.*data\.seq_len"),
    ],
    ids=["missing", "empty", "blank", "binary", "short"],
)
def test_an_unusable_file_is_named_with_its_task_and_cause(tmp_path, kind, content, cause):
    if content is not None:
        (tmp_path / "book.txt").write_bytes(content)
    with pytest.raises(DataError, match=rf"^tasks\.novel: .*book\.txt {cause}"):
        prepare(tmp_path / "book.txt", kind)


def test_a_folder_of_mixed_kinds_is_refused(tmp_path):
    save(tmp_path / "a.txt", NOVEL)
    save(tmp_path / "b.npy", NOVEL)
    with pytest.raises(DataError, match=r"cannot mix text .* and tokens"):
        prepare(tmp_path)


@pytest.mark.parametrize("setting", [{"val_fraction": 1}, {"seq_len": 0}, {"kind": "word"}])
def test_a_wrong_setting_is_named(tmp_path, setting):
    with pytest.raises(ConfigError, match=next(iter(setting))):
        prepare(save(tmp_path / "a.txt", NOVEL), **setting)


def test_preparing_data_imports_no_heavy_library():
    heavy = "{'jax', 'torch', 'charset_normalizer'}"
    code = f"import sys, jaxtrain.data.preparation.tasks; print({heavy} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


@pytest.mark.parametrize(
    ("first_line", "suffix"),
    [
        ("Prompt\tCompletion", ".tsv"),
        ('"text","label"', ".csv"),
        ('{"text": "a"}', ".jsonl"),
        ("Question, she said, and answer", None),
    ],
)
def test_records_saved_as_text_get_a_warning(tmp_path, caplog, first_line, suffix):
    prepare(save(tmp_path / "saved.txt", f"{first_line}\r\n{NOVEL}", "utf-16"))
    assert re.findall(r"starts like records.* (\.\w+)\.", caplog.text) == [suffix] * bool(suffix)


def test_captions_beside_their_pictures_point_to_the_diffusion_recipe(tmp_path, caplog):
    save(tmp_path / "a.txt", NOVEL)
    (tmp_path / "a.png").write_bytes(b"\x89PNG")
    prepare(tmp_path)
    assert "recipe=diffusion" in caplog.text
