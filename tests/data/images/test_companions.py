"""Captions under other names are found or asked for, and masks are no examples."""

import io

import numpy as np
import pytest
from PIL import Image

from jaxtrain.data.images import picture_store
from jaxtrain.data.images.spec import ImageSpec
from jaxtrain.data.images.tasks import prepare_image_tasks
from jaxtrain.errors import DataError


def fill(folder, *names):
    for shade, name in enumerate(names):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (4, 4), (shade, 9, 9)).save(folder / name)


def rows_of(path, size=4, as_format_2=False, **keys):
    options = {"image_size": size, "channels": None, "val_fraction": 0, "seed": 0}
    spec = ImageSpec("t", str(path), **keys)
    return prepare_image_tasks([spec], as_format_2=as_format_2, **options).train["t"]


def captions(path, **keys):
    return sorted(row["caption"] for row in rows_of(path, **keys))


@pytest.mark.parametrize("name", ["captions.txt", "labels.csv"])
def test_a_table_of_any_name_gives_the_captions(tmp_path, name):
    fill(tmp_path, "Images/a.jpg", "Images/b.jpg")
    (tmp_path / name).write_text('image,caption\na.jpg,A gate.\na.jpg,"Old, red."\nb.jpg,A path.\n')
    assert captions(tmp_path) == ["A gate.", "A path.", "Old, red."]
    assert captions(tmp_path, as_format_2=True) == ["Images", "Images"]


def test_captions_that_cannot_be_read_are_refused_until_fields_names_them(tmp_path):
    fill(tmp_path, "in/a.jpg", "out/b.jpg")
    (tmp_path / "notes.csv").write_text("image,story\na.jpg,A gate stands open\nb.jpg,A path\n")
    with pytest.raises(DataError, match=r"notes.csv names the pictures.*fields: \{text: NAME"):
        captions(tmp_path)
    assert captions(tmp_path, fields={"text": "story"}) == ["A gate stands open", "A path"]


def test_captions_by_bare_names_and_in_a_json_file_for_each_picture(tmp_path):
    fill(tmp_path, "one/pictures/17.jpg", "two/pictures/17.jpg")
    (tmp_path / "one/list.tsv").write_text("image_id\tcaption\n17\tA gate.\n")
    assert captions(tmp_path / "one") == ["A gate."]
    (beside := tmp_path / "two/pictures/17.json").write_text('{"width": 4}')
    assert captions(tmp_path / "two") == ["pictures"]
    beside.write_text('{"width": 4, "alt": "A gate."}')
    with pytest.raises(DataError, match=r"17.json has no caption \(it has: width, alt"):
        captions(tmp_path / "two")
    assert captions(tmp_path / "two", fields={"text": "alt"}) == ["A gate."]


def test_a_bare_list_of_pictures_leaves_classes_as_captions(tmp_path):
    fill(tmp_path, "cat/a.jpg", "dog/b.jpg")
    (tmp_path / "order.txt").write_text("cat/a.jpg 0\ndog/b.jpg 1\n")
    assert captions(tmp_path) == ["cat", "dog"]


@pytest.mark.parametrize("mask", ["kites/{}-masklabel.png", "kites/{}_mask.png", "masks/{}.png"])
@pytest.mark.parametrize("has_captions", [True, False])
def test_masks_are_left_out_and_named(tmp_path, caplog, mask, has_captions):
    fill(tmp_path, "kites/a.png", "kites/b.png", mask.format("a"), mask.format("b"))
    for name in "ab" * has_captions:
        (tmp_path / f"kites/{name}.txt").write_text(name)
    assert captions(tmp_path) == (["a", "b"] if has_captions else ["kites"] * 2)
    assert (
        f"2 picture(s) are masks of others, and are left out, such as '{mask.format('a')}'"
        in caplog.text
    )


def test_pictures_of_masks_are_examples(tmp_path):
    fill(tmp_path, "mask/one.png", "none/gas_mask.png")
    assert captions(tmp_path) == ["mask", "none"]


def test_a_label_does_not_stand_in_for_a_description(tmp_path):
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    Image.new("RGB", (4, 4)).save(png := io.BytesIO(), "PNG")
    row = {"image": {"bytes": png.getvalue()}, "label": "gate", "description": "An old gate."}
    parquet.write_table(arrow.Table.from_pylist([row]), file := tmp_path / "a.parquet")
    with pytest.raises(DataError, match=r"fields: \{text: description\}"):
        captions(file)
    assert captions(file, fields={"text": "description"}) == ["An old gate."]


def test_large_pictures_are_decoded_a_few_at_a_time(tmp_path):
    fill(tmp_path, *(f"a/{number}.png" for number in range(5)))
    blocks = picture_store._decode(sorted(tmp_path.glob("a/*")), 2048)
    assert [len(block) for block in blocks] == [2, 2, 1]


def test_latents_that_are_rewritten_during_a_run_stop_it(tmp_path):
    np.save(tmp_path / "latents.npy", np.zeros((4, 2, 8, 8), "float32"))
    np.save(tmp_path / "text_embeddings.npy", np.zeros((4, 3, 5), "float32"))
    rows = rows_of(tmp_path)
    assert not rows[0]["latents"].any()
    np.save(tmp_path / "latents.npy", np.ones((4, 2, 8, 8), "float32"))
    with pytest.raises(DataError, match=r"latents\.npy changed"):
        rows[0]
