"""Records with pictures are read, split and mixed rightly without any setting."""

import json

import pytest
from PIL import Image

from jaxtrain.errors import DataError

BRIEFLY = ["recipe=vlm", "train={steps: 1, exact_match: 0}", "samples.every=0"]
BRIEFLY += ["data={batch_size: 4, val_fraction: 0}"]


def records(recipe):
    """Each training record's pictures, and its text with the scored parts in brackets."""
    rows, tokenizer = recipe.tasks["t"], recipe.sample_fn.data.tokenizer
    return [
        (
            [picture.name or picture.size for picture in rows.pictures(entry)],
            tokenizer.decode(row["targets"][row["mask"]].tolist()).replace(
                "<end_of_utterance>", ""
            ),
        )
        for entry, row in zip(rows.table.whole(), rows, strict=True)
    ]


def table(folder, **row):
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    parquet.write_table(arrow.Table.from_pylist([row]), folder.parent / "a.parquet")
    return folder.parent / "a.parquet"


def embedded(folder, name):
    return {"bytes": (folder / f"{name}.png").read_bytes(), "path": None}


def test_pictures_in_tags_and_in_numbered_fields_are_shown_in_the_texts_order(
    recipe_of, jsonl, pictures
):
    tagged = jsonl({"prompt": "<img>tall.png</img> or <img>wide.png</img>?", "completion": "Both"})
    assert records(recipe_of(tagged)) == [(["tall.png", "wide.png"], " Both")]
    both = {"image_1": embedded(pictures, "wide"), "image_2": embedded(pictures, "tall")}
    file = table(pictures, question="<image 2> or <image 1>?", answer="Both", **both, image_3=None)
    assert records(recipe_of(file)) == [([[50, 9], [13, 40]], " Both")]
    spoken_of = table(pictures, question="<image><image>Is <image 2> it?", answer="No", **both)
    assert records(recipe_of(spoken_of))[0][0] == [[13, 40], [50, 9]]
    with pytest.raises(DataError, match="placeholders <image 3>"):
        recipe_of(table(pictures, question="<image 3>?", answer="No", **both))


def test_a_picture_in_another_field_is_refused_until_it_is_named(recipe_of, jsonl):
    file = jsonl({"photo": "wide.png", "prompt": "What?", "completion": "Noise"})
    with pytest.raises(DataError, match="image_field: photo"):
        recipe_of(file)
    assert records(recipe_of(file, {"image_field": "photo"})) == [(["wide.png"], " Noise")]


def test_boxes_fill_their_placeholders(recipe_of, jsonl):
    row = {"images": ["wide.png"], "query": "Find it.", "response": "<ref-object> <bbox>"}
    file = jsonl(row | {"objects": {"ref": ["jug"], "bbox": [[1, 2.5, 8, 9]]}})
    assert records(recipe_of(file)) == [(["wide.png"], " jug [1, 2.5, 8, 9]")]
    with pytest.raises(DataError, match=r"objects\.bbox must list"):
        recipe_of(jsonl(row | {"objects": {"ref": ["jug"], "bbox": []}}))


def test_a_question_beside_a_label_is_not_replaced_by_a_request_for_a_caption(recipe_of, pictures):
    file = table(pictures, image=embedded(pictures, "wide"), query="Is it wide?", label=["Yes"])
    with pytest.raises(DataError, match=r"\{prompt: query, completion: label\.0\}"):
        recipe_of(file)
    fields = {"prompt": "query", "completion": "label.0"}
    assert records(recipe_of(file, {"fields": fields})) == [([[13, 40]], " Yes")]


def test_a_file_of_boxes_does_not_hide_the_records_beside_it(recipe_of, jsonl, pictures):
    jsonl({"image": "wide.png", "prefix": "Find.", "suffix": "jug"}, name="annotations.jsonl")
    boxes = {"images": [{"id": 0, "file_name": "wide.png"}], "annotations": [{"bbox": [0] * 4}]}
    (pictures / "_annotations.coco.json").write_text(json.dumps(boxes))
    assert records(recipe_of(pictures)) == [(["wide.png"], " jug")]


def test_no_picture_is_on_both_sides(recipe_of, jsonl, pictures):
    for shade in range(24):
        Image.new("RGB", (8, 8), (shade, 0, 0)).save(pictures / f"{shade}.png")
    rows = [{"image": f"{n % 24}.png", "prefix": f"{n}?", "suffix": "a"} for n in range(72)]
    rows += [
        {"images": [f"{n}.png", f"{n + 1}.png"], "prefix": "?", "suffix": "b"} for n in range(9)
    ]
    recipe = recipe_of(jsonl(*rows), data={"val_fraction": 0.4})
    train, val = (
        {picture.name for entry in rows.table.whole() for picture in rows.pictures(entry)}
        for rows in (recipe.tasks["t"], recipe.val_tasks["t"])
    )
    assert val and train.isdisjoint(val) and len(train | val) == 24


def test_tasks_that_nobody_asked_for_get_shares_by_size(recipe_of, jsonl):
    rows = [
        {"prefix": f"{n}?", "suffix": "a", "task": "few" if n < 2 else "many"} for n in range(8)
    ]
    file = jsonl(*rows)
    assert recipe_of(file).loader_options["weights"] == {"few": 0.25, "many": 0.75}
    assert recipe_of(file, {"task_field": "task"}).loader_options["weights"] == {
        "few": 1,
        "many": 1,
    }


@pytest.fixture
def run(command, jsonl, tiny_vlm, pictures, tmp_path):
    """Its records are in a folder of their own, and its pictures have one tile each."""
    (file := tmp_path / "train.jsonl").write_text(
        jsonl(*[{"image": "large.png", "prefix": "?", "suffix": "a"}] * 4).read_text()
    )
    keys = [f"model.pretrained={tiny_vlm}", f"data.tasks.train.image_root={pictures}"]
    command("--data", file, f"run_dir={tmp_path / 'first'}", "vlm.max_tiles=1", *keys, *BRIEFLY)
    return tmp_path / "first"


def test_a_later_run_inherits_the_tiles_and_may_raise_them(run, recipe_of, pictures):
    for keys, tiles in (({}, 1), ({"max_tiles": 5}, 5)):
        recipe = recipe_of(pictures / "train.jsonl", model={"pretrained": str(run)}, vlm=keys)
        assert recipe.tasks["t"].most_tiles == tiles


def test_another_file_is_scored_on_its_own_pictures(command, run, tmp_path):
    def loss(file):
        return json.loads(command("eval", run, "--data", file, "--json").out)["val/loss"]

    for name in ("test", "bare"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "q.jsonl").write_text((tmp_path / "train.jsonl").read_text())
    Image.new("RGB", (61, 70), "white").save(tmp_path / "test/large.png")
    own = loss(tmp_path / "train.jsonl")
    assert loss(tmp_path / "bare/q.jsonl") == own != loss(tmp_path / "test/q.jsonl")
