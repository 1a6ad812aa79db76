"""Every form of a record gives the same row, and a bad one names its line."""

import base64
import json
import os
import pickle

import numpy as np
import pytest
from PIL import Image

import jaxtrain

PLAIN = {"image": "wide.png", "prefix": "Describe the image.", "suffix": "A cat"}
ASKED = {"type": "text", "text": PLAIN["prefix"]}


def chat(*parts, **fields):
    answer = {"role": "assistant", "content": [{"type": "text", "text": "A cat"}]}
    return {"messages": [{"role": "user", "content": list(parts)}, answer], **fields}


def llava(question, answer="A cat", **fields):
    turns = [{"from": "human", "value": question}, {"from": "gpt", "value": answer}]
    return {"conversations": turns, **fields}


def assert_same(rows, expected):
    assert len(rows)
    for number in range(len(rows)):
        np.testing.assert_equal(rows[number], expected)


@pytest.fixture
def expected(jsonl, recipe_of):
    return recipe_of(jsonl(PLAIN, name="plain.jsonl")).tasks["t"][0]


def test_the_forms_of_json(pictures, jsonl, recipe_of, expected):
    url = "data:image/png;base64," + base64.b64encode((pictures / "wide.png").read_bytes()).decode()
    attached = {"role": "user", "content": PLAIN["prefix"], "images": ["wide.png"]}
    file = jsonl(
        llava("<image>\nDescribe the image.", image="wide.png"),
        llava("Describe the image.", Image=str(pictures / "wide.png")),
        chat({"type": "image"}, ASKED, images=["wide.png"]),
        chat({"type": "image", "index": 0, "text": None}, ASKED, images=[{"path": "wide.png"}]),
        chat({"type": "image", "image": f"file://{pictures}/wide.png"}, ASKED),
        chat({"type": "image_url", "image_url": {"url": url}}, ASKED),
        {"messages": [attached, {"role": "assistant", "content": "A cat"}]},
        {"file_name": "wide.png", "caption": "A cat"},
        {"images": ["wide.png"], "question": "<image>Describe the image.", "answer": "A cat"},
    )
    rows = recipe_of(file).tasks["t"]
    assert len(rows) == 9
    assert_same(pickle.loads(pickle.dumps(rows)), expected)  # As a loader's worker gets them.


def test_tables_and_other_names(pictures, tmp_path, recipe_of, expected):
    (table := tmp_path / "a.csv").write_text("photo,q,a\r\nwide.png,Describe the image.,A cat\r\n")
    task = {"image_root": str(pictures), "image_field": "photo"}
    task["fields"] = {"prompt": "q", "completion": "a"}
    assert_same(recipe_of(table, task).tasks["t"], expected)


def test_pictures_inside_parquet(pictures, tmp_path, recipe_of, expected):
    pyarrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    image = {"bytes": (pictures / "wide.png").read_bytes(), "path": "gone.png"}
    rows = [PLAIN | {"image": image}, chat({"type": "image"}, ASKED, images=[image])]
    for number, row in enumerate([*rows, {"image": image, "label": "A cat"}]):
        parquet.write_table(pyarrow.Table.from_pylist([row] * 2), tmp_path / f"{number}.parquet")
        assert_same(recipe_of(tmp_path / f"{number}.parquet").tasks["t"], expected)


@pytest.mark.parametrize(
    "files",
    [
        {"a.png": None, "a.txt": "A cat", "a.json": "{}"},
        {"A cat/a.png": None, "A cat/b.png": None},
        {"a.png": None, "metadata.csv": "file_name,text\na.png,A cat\n"},
        {"images/a.png": None, "data.jsonl": json.dumps(PLAIN | {"image": "images/a.png"})},
    ],
)
def test_folders(pictures, tmp_path, recipe_of, expected, files):
    for name, text in files.items():
        (file := tmp_path / "folder" / name).parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(text.encode() if text else (pictures / "wide.png").read_bytes())
    assert_same(recipe_of(tmp_path / "folder").tasks["t"], expected)


def test_a_folders_splits_and_the_records_tasks(pictures, jsonl, recipe_of):
    jsonl(*[PLAIN | {"task": "a"}] * 3, {"prefix": "1 + 1", "suffix": "2", "task": "b"})
    jsonl(PLAIN | {"task": "a"}, name="val.jsonl")
    recipe = recipe_of(pictures, {"task_weights": {"b": 3}})
    assert {name: len(rows) for name, rows in recipe.tasks.items()} == {"a": 3, "b": 1}
    assert list(recipe.val_tasks) == ["a"] and recipe.loader_options["weights"] == {"a": 1, "b": 3}
    seen, unseen = recipe.tasks["a"][0], recipe.tasks["b"][0]
    assert (seen["tile_count"], unseen["tile_count"]) == (3, 0)
    assert {k: v.shape for k, v in seen.items()} == {k: v.shape for k, v in unseen.items()}


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (PLAIN | {"image": "gone.png"}, "'gone.png' is not a file"),
        (PLAIN | {"image": "cut.png"}, "'cut.png' cannot be read"),
        (PLAIN | {"image": "huge.png"}, "over 80,000,000 pixels"),
        (PLAIN | {"image": "https://example.invalid/a.png"}, "is a URL"),
        (PLAIN | {"image": "../a.png"}, "image_root"),
        (PLAIN | {"image": True}, "as a picture"),
        (PLAIN | {"image": "data:image/png;base64,?"}, "base64"),
        (PLAIN | {"images": ["tall.png"]}, "two fields"),
        (PLAIN | {"prefix": "", "suffix": ""}, "no text"),
        (llava("<image><image>", image="wide.png"), "1 picture.s., but 2 placeholder"),
        (llava("<image>"), "0 picture.s., but 1 placeholder"),
        (llava("Draw", "<image>", image="wide.png"), "in an answer"),
        (chat({"type": "image"}, images=["wide.png", "tall.png"]), "2 picture.s., but 1"),
        (chat({"type": "image"}, {"type": "image"}, image="wide.png"), "1 picture.s., but 2"),
    ],
)
def test_a_bad_record_names_its_line(pictures, jsonl, recipe_of, caplog, bad, message):
    (pictures / "cut.png").write_bytes((pictures / "large.png").read_bytes()[:500])
    if bad.get("image") == "huge.png":
        Image.new("1", (9000, 9000)).save(pictures / "huge.png")
    file = jsonl(PLAIN, bad)
    with pytest.raises(jaxtrain.DataError, match=f"train.jsonl line 2.*{message}"):
        recipe_of(file)
    assert len(recipe_of(file, {"skip_bad": True}).tasks["t"]) == 1
    assert "Skipped 1 " in caplog.text and "line 2" in caplog.text


def test_a_changed_picture_is_noticed(pictures, jsonl, recipe_of):
    before = recipe_of(file := jsonl(PLAIN))
    times = (picture := pictures / "wide.png").stat()
    Image.open(picture).rotate(180).save(picture)
    os.utime(picture, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert recipe_of(file).fingerprints != before.fingerprints
    with pytest.raises(jaxtrain.DataError, match="has changed since the run began"):
        before.tasks["t"][0]


def test_no_length_cuts_into_a_picture(jsonl, recipe_of, caplog):
    turns = [*llava("<image>a", "bb")["conversations"], *llava("c<image>", "dd")["conversations"]]
    file = jsonl({"conversations": turns, "images": ["wide.png", "large.png"]}, llava("a", "b"))
    whole = recipe_of(file)
    image_id = jaxtrain.Tokenizer(whole.files["tokenizer.json"]).encode("<image>")[0]
    seen = set()
    for seq_len in range(24, len(whole.tasks["t"][0]["inputs"]) + 1, 3):
        row = recipe_of(file, data={"seq_len": seq_len}).tasks["t"][0]
        assert len(row["inputs"]) <= seq_len and row["mask"].any()
        assert (row["inputs"] == image_id).sum() == 4 * row["tile_count"]
        seen.add(int(row["tile_count"]))
    assert seen == {0, 3, 8}
    assert "1 are truncated" in caplog.text and "1 dropped" in caplog.text
