"""Pictures and latents as other tools and public data sets lay them out."""

import io
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from jaxtrain.data.images.spec import ImageSpec
from jaxtrain.data.images.tasks import prepare_image_tasks
from jaxtrain.errors import DataError

SHADES = {"train": 10, "val": 20, "test": 30}


def png(shade):
    Image.new("L", (4, 4), shade).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def put(folder, files):
    """A number is a picture of that shade, and a list is JSONL."""
    for name, content in files.items():
        if isinstance(content, dict | list):
            content = "\n".join(
                map(json.dumps, content if isinstance(content, list) else [content])
            )
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(png(content) if isinstance(content, int) else content.encode())
    return folder


def prepare(path, val_fraction=0.0, **keys):
    specs = [ImageSpec("t", str(path))]
    return prepare_image_tasks(
        specs, image_size=4, channels=None, val_fraction=val_fraction, seed=0, **keys
    )


def pairs(side):
    return [(int(row["image"].max()), row["caption"]) for row in side["t"]]


def coco(*captions):
    notes = [{"id": 5, "image_id": 9, "caption": text, "language": "en"} for text in captions]
    return {"info": {}, "images": [{"id": 9, "file_name": "9.png"}], "annotations": notes}


def write_split(folder, form, split, shade):
    text = f"shade {shade}"
    if form == "parquet":
        table = pa.table({"image": [{"bytes": png(shade), "path": None}], "text": [text]})
        pq.write_table(table, folder / f"{split}-00000-of-00001.parquet")
    elif form == "one table":
        put(folder, {f"{split}/9.png": shade})
        with (folder / "metadata.jsonl").open("a") as file:
            print(json.dumps({"file_name": f"{split}/9.png", "text": text}), file=file)
    else:
        forms = {
            "classes": {f"{split}/{text}/9.png": shade},
            "splits in classes": {f"{text}/{split}/9.png": shade},
            "caption files": {f"{split}/9.png": shade, f"{split}/9.caption": text},
            "tables": {
                f"{split}/9.png": shade,
                f"{split}/metadata.csv": f"file_name,text\n9.png,{text}",
            },
            "split tables": {
                f"images/{shade}.png": shade,
                f"{split}.csv": f"image,caption\nimages/{shade}.png,{text}",
            },
            "coco in one folder": {
                f"images/{shade}.png": shade,
                f"{split}.json": coco(text) | {"images": [{"id": 9, "file_name": f"{shade}.png"}]},
            },
            "coco": {f"{split}2014/9.png": shade, f"annotations/captions_{split}.json": coco(text)},
        }
        put(folder, forms[form])


@pytest.mark.parametrize(
    "form",
    [
        *("classes", "splits in classes", "caption files", "parquet"),
        *("tables", "one table", "split tables", "coco", "coco in one folder"),
    ],
)
def test_splits_of_pictures_are_honoured_and_reported(tmp_path, caplog, form):
    for split, shade in SHADES.items():
        write_split(tmp_path, form, split, shade)
    tasks = prepare(tmp_path, val_fraction=0.5)
    assert (pairs(tasks.train), pairs(tasks.val)) == ([(10, "shade 10")], [(20, "shade 20")])
    assert caplog.text.count("leaving out the test split") == 1 and "not read" not in caplog.text
    assert pairs(prepare(tmp_path, to_evaluate=True).train) == [(20, "shade 20")]


@pytest.mark.parametrize("form", ["{split}/{role}.npy", "{split}_{role}.npy"])
def test_splits_of_latents_are_honoured(tmp_path, form):
    for split, shade in SHADES.items():
        for role, shape in (("latents", (2, 1, 4, 4)), ("text_embeddings", (2, 3, 5))):
            (file := tmp_path / form.format(split=split, role=role)).parent.mkdir(exist_ok=True)
            np.save(file, np.full(shape, shade, np.float32))
    tasks = prepare(tmp_path)
    seen = [[row["latents"].max() for row in side["t"]] for side in (tasks.train, tasks.val)]
    assert seen == [[10, 10], [20, 20]]


def test_a_class_called_train_is_no_split(tmp_path):
    put(tmp_path, {"bus/0.png": 1, "test tube/0.png": 2, "train/0.png": 3})
    assert pairs(prepare(tmp_path).train) == [(1, "bus"), (2, "test tube"), (3, "train")]


def test_coco_gives_every_caption_and_names_what_it_leaves(tmp_path, caplog):
    file, boxes = "annotations/captions.json", "annotations/instances.json"
    put(tmp_path, {"images/9.png": 7, file: coco("a hill", "a mound"), boxes: coco()})
    for path in (tmp_path, tmp_path / file):
        assert pairs(prepare(path).train) == [(7, "a hill"), (7, "a mound")]
    assert "'language' (2)" in caplog.text and f"not read, such as '{boxes}'" in caplog.text
    put(tmp_path, {file: coco("a hill") | {"images": []}})
    with pytest.raises(DataError, match="not in COCO's form"):
        prepare(tmp_path)
    put(tmp_path, {file: ""})
    with pytest.raises(DataError, match="would have its folder's name"):
        prepare(tmp_path)


def test_a_repeat_count_is_no_part_of_a_caption_but_a_class_number_is(tmp_path, caplog):
    repeats = put(tmp_path / "a", {"3_old boat/0.png": 1, "40_my_dog/0.png": 2})
    assert pairs(prepare(repeats).train) == [(1, "old boat"), (2, "my_dog")]
    assert "2 folder(s) start with a repeat count" in caplog.text
    classes = put(tmp_path / "b", {"0_cat/0.png": 1, "1_dog/0.png": 2})
    assert pairs(prepare(classes).train) == [(1, "0_cat"), (2, "1_dog")]


def test_a_list_of_captions_stays_on_one_side_and_unused_fields_are_counted(tmp_path, caplog):
    rows = [{"file_name": f"{i}.png", "text": [f"a{i}", f"b{i}"], "score": 1} for i in range(4)]
    put(tmp_path, {f"{i}.png": i for i in range(4)} | {"metadata.jsonl": rows})
    tasks = prepare(tmp_path, val_fraction=0.5)
    train, val = pairs(tasks.train), pairs(tasks.val)
    assert sorted(train + val) == [(i, f"{letter}{i}") for i in range(4) for letter in "ab"]
    assert val and not dict(train).keys() & dict(val).keys()
    assert caplog.text.count("'score' (4)") == 1


def test_arrays_that_another_trainer_has_cached_are_passed_over(tmp_path, caplog):
    put(tmp_path, {"my_cat.png": 5, "my_cat.txt": "a cat"})
    for name in ("my_cat", "my_cat_1024x0768_flux", "my_cat_flux_te"):
        np.savez(tmp_path / name, latents=np.ones((4, 8, 8)))
    assert pairs(prepare(tmp_path).train) == [(5, "a cat")]
    assert "3 file(s) are neither pictures nor their captions" in caplog.text


def test_the_labels_of_embedded_pictures_go_by_their_names(tmp_path, caplog):
    features = {"info": {"features": {"label": {"names": ["owl", "fox"]}}}}
    columns = {"img": [{"bytes": png(1)}, {"bytes": png(2)}], "label": [1, 0], "id": [7, 8]}
    table = pa.table(columns, metadata={"huggingface": json.dumps(features)})
    pq.write_table(table, tmp_path / "a.parquet")
    assert pairs(prepare(tmp_path).train) == [(1, "fox"), (2, "owl")]
    assert "'id' (2)" in caplog.text
