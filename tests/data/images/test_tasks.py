"""Folders of captioned pictures, as tasks."""

import csv
import json
import pickle
import shutil
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from jaxtrain.data.images.spec import ImageSpec
from jaxtrain.data.images.tasks import prepare_image_tasks
from jaxtrain.data.loader.loader import TaskLoader
from jaxtrain.errors import ConfigError, DataError

PIXELS = np.random.default_rng(0).integers(0, 256, (6, 4, 4, 3), np.uint8)
CAPTIONS = ["a café"] * 3 + ["un éléphant, très âgé"] * 3
NAMES = [f"{i}.png" for i in range(6)]


def prepare(*paths, image_size=4, channels=None, val_fraction=0.0, seed=0, **keys):
    specs = [ImageSpec(name, str(path), **keys) for name, path in zip("ab", paths, strict=False)]
    return prepare_image_tasks(
        specs, image_size=image_size, channels=channels, val_fraction=val_fraction, seed=seed
    )


def everything(rows):
    return rows.take(np.arange(len(rows)))


def write_csv(path, rows, header=("file_name", "text"), encoding="utf-8", **dialect):
    with path.open("w", encoding=encoding, newline="") as file:
        csv.writer(file, **dialect).writerows([header, *rows])


def save(folder, form="csv", pixels=PIXELS):
    rows = list(zip(NAMES, CAPTIONS, strict=True))
    for (name, caption), picture in zip(rows, pixels, strict=True):
        file = folder / (caption if form == "classes" else "") / name
        file.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(picture).save(file)
        if form == "txt":
            file.with_suffix(".txt").write_text(f"{caption}\r\n", "utf-8-sig")
    if form == "csv":
        write_csv(folder / "metadata.csv", rows)
    if form == "spreadsheet":
        rows = [(f".\\{name} ", text) for name, text in rows]
        write_csv(folder / "Metadata.CSV", rows, ("File_Name", "Caption"), "utf-16", delimiter=";")
    if form == "jsonl":
        lines = [json.dumps({"text": text, "file_name": name}) for name, text in rows]
        (folder / "metadata.jsonl").write_text("\n\n".join(lines))
    return folder


@pytest.mark.parametrize("form", ["csv", "spreadsheet", "jsonl", "txt", "classes"])
def test_every_way_to_caption_gives_the_same_rows(tmp_path, form):
    folder = save(tmp_path / "我的 图片", form)
    (folder / "._0.png").write_bytes(b"left by macOS")
    (folder / "Thumbs.db").write_bytes(b"left by Windows")
    for litter in ("__MACOSX", "@eaDir"):
        (folder / litter).mkdir()
        (folder / litter / "0.png").write_bytes(b"no picture")
    (folder / "README.txt").write_text("no caption")
    tasks = prepare(folder)
    rows = everything(tasks.train["a"])
    np.testing.assert_array_equal(rows["image"], PIXELS, strict=True)
    assert rows["caption"].tolist() == CAPTIONS
    assert (tasks.kind, tasks.shape, tasks.val) == ("pixels", (4, 4, 3), {})
    assert tasks.captions == sorted(set(CAPTIONS))
    assert tasks.fingerprints == prepare(save(tmp_path / "plain")).fingerprints


@settings(max_examples=15)
@given(st.lists(st.text(st.characters(exclude_categories=["Cs", "Cc"])), min_size=1, max_size=5))
def test_any_captions_come_back_from_a_table(tmp_path_factory, captions):
    folder = tmp_path_factory.mktemp("captions")
    Image.new("L", (4, 4)).save(folder / "a.png")
    write_csv(folder / "metadata.csv", [("a.png", text) for text in captions])
    assert [row["caption"] for row in prepare(folder).train["a"]] == [c.strip() for c in captions]


def test_a_picture_is_turned_upright_then_resized_and_cropped_to_its_centre(tmp_path):
    wide = np.zeros((16, 64), np.uint8)
    wide[:, 16:48], wide[:8, 16:48] = 100, 200
    exif = Image.Exif()
    exif[0x0112] = 6  # A quarter turn clockwise takes the top to the right.
    (tmp_path / "x").mkdir()
    Image.fromarray(wide).save(tmp_path / "x/a.png", exif=exif)
    image = prepare(tmp_path, image_size=8).train["a"][0]["image"]
    assert image.shape == (8, 8, 1)
    assert (image[:, :2] == 100).all() and (image[:, -2:] == 200).all()


def test_an_accented_file_name_is_found_as_macos_stores_it(tmp_path):
    Image.new("L", (4, 4), 7).save(tmp_path / "cafe\u0301.png")
    write_csv(tmp_path / "metadata.csv", [("caf\u00e9.png", "coffee")])
    assert (prepare(tmp_path).train["a"][0]["image"] == 7).all()


def test_large_files_keep_their_order(tmp_path):
    pixels = np.random.default_rng(1).integers(0, 256, (6, 96, 96, 3), np.uint8)
    rows = prepare(save(tmp_path, pixels=pixels), image_size=96).train["a"]
    np.testing.assert_array_equal(everything(rows)["image"], pixels)


def test_channels_follow_the_pictures_of_all_tasks_unless_given(tmp_path):
    grey, colour = save(tmp_path / "grey", pixels=PIXELS[..., 0]), save(tmp_path / "colour")
    np.testing.assert_array_equal(everything(prepare(grey).train["a"])["image"], PIXELS[..., :1])
    widened = everything(prepare(grey, colour).train["a"])["image"]
    np.testing.assert_array_equal(widened, PIXELS[..., [0, 0, 0]])
    narrowed = prepare(colour, channels=1).train["a"][2]["image"]
    np.testing.assert_array_equal(narrowed[..., 0], Image.fromarray(PIXELS[2]).convert("L"))


def test_a_held_out_picture_is_not_trained_on_under_another_caption(tmp_path):
    rows = [(name, f"{name} {view}") for view in "xy" for name in NAMES]
    write_csv(save(tmp_path) / "metadata.csv", rows)
    draws = set()
    for seed in range(4):
        tasks = prepare(tmp_path, val_fraction=0.34, seed=seed)
        train, val = ([r["caption"] for r in side["a"]] for side in (tasks.train, tasks.val))
        assert (len(train), len(val), tasks.captions) == (8, 4, sorted(train))
        assert not {text[0] for text in train} & {text[0] for text in val}
        draws.add(tuple(val))
    assert len(draws) == 1


def test_a_validation_folder_inside_the_training_folder_is_left_out_of_it(tmp_path):
    save(tmp_path / "train", "txt"), save(tmp_path / "test", "txt", 255 - PIXELS)
    np.testing.assert_array_equal(everything(prepare(tmp_path).train["a"])["image"], PIXELS)
    tasks = prepare(tmp_path, val_path=str(tmp_path / "test"), val_fraction=0.5)
    np.testing.assert_array_equal(everything(tasks.train["a"])["image"], PIXELS)
    np.testing.assert_array_equal(everything(tasks.val["a"])["image"], 255 - PIXELS)
    assert list(tasks.fingerprints) == ["data.tasks.a.path", "data.tasks.a.val_path"]


def test_fingerprints_follow_content_and_settings_but_not_the_place(tmp_path):
    def fingerprint(folder, val_fraction=0.5, **keys):
        return prepare(folder, val_fraction=val_fraction, **keys).fingerprints["data.tasks.a.path"]

    folder = save(tmp_path / "here", "txt")
    seen = [fingerprint(folder)]
    assert fingerprint(shutil.copytree(folder, tmp_path / "there")) == seen[0]
    for keys in ({"image_size": 2}, {"channels": 1}, {"val_fraction": 0.2}):
        seen.append(fingerprint(folder, **keys))
    (folder / "0.txt").write_text("another")
    seen.append(fingerprint(folder))
    Image.new("RGB", (4, 4)).save(folder / "0.png")
    seen.append(fingerprint(folder))
    assert len(set(seen)) == len(seen)


def test_a_second_start_decodes_nothing_and_still_warns(tmp_path, caplog):
    write_csv(save(tmp_path) / "metadata.csv", [("0.png", "one"), ("1.png", "")])
    first = prepare(tmp_path / "metadata.csv")
    caplog.clear()
    with mock.patch.object(Image, "open", side_effect=AssertionError):
        assert prepare(tmp_path / "metadata.csv").fingerprints == first.fingerprints
    assert "4 of the pictures are left out" in caplog.text
    assert "1 of the pictures have an empty caption, such as '1.png'" in caplog.text


def test_files_that_are_not_read_are_named(tmp_path, caplog):
    (save(tmp_path, "classes") / "README.txt").write_text("no captions")
    prepare(tmp_path)
    assert not caplog.text
    (tmp_path / "sizes.csv").write_text("width,height\n4,4\n")
    prepare(tmp_path)
    assert "folders' names, and 1 file(s) are not read, such as 'sizes.csv'" in caplog.text


def test_a_guessed_encoding_is_said_once_on_every_start(tmp_path, caplog):
    for file in save(tmp_path, "txt").glob("*.txt"):
        file.write_text("a café on the corner", "cp1252")
    for _ in range(2):
        caplog.clear()
        assert prepare(tmp_path).captions == ["a café on the corner"]
        assert caplog.text.count("a guess") == 1 and "6 file(s) are read as cp1252" in caplog.text


def test_rows_pickle_as_paths_and_feed_a_loader(tmp_path):
    rows = prepare(save(tmp_path), image_size=64).train["a"]
    expected = everything(rows)["image"]
    pickled = pickle.dumps(rows)
    assert len(pickled) < 2000
    batch = TaskLoader({"a": pickle.loads(pickled)}, batch_size=6, shuffle=False).batch(0)
    np.testing.assert_array_equal(batch["image"], expected)
    assert batch["caption"].tolist() == CAPTIONS


def test_too_many_captions_are_thinned_evenly(tmp_path):
    write_csv(save(tmp_path) / "metadata.csv", zip(NAMES, "abcdef", strict=True))
    with mock.patch("jaxtrain.data.images.tasks.MAX_CAPTIONS", 3):
        assert prepare(tmp_path).captions == ["a", "c", "e"]


@pytest.mark.parametrize(
    ("form", "name", "content", "message"),
    [
        ("csv", "3.png", "no picture", r"tasks\.a: the image .*3\.png.* is damaged"),
        ("csv", "3.png", None, r"metadata\.csv line 5 names '3\.png', which is not a file"),
        ("csv", "metadata.csv", None, r"0\.png' has no caption"),
        ("csv", "metadata.csv", "0.png,a cat\n", "Start it with the line file_name,text"),
        ("csv", "metadata.csv", "file_name,text\n", "has no rows"),
        ("csv", "metadata.csv", "file_name,text\n0.png,a,b\n", "line 2 has 3 cells"),
        ("csv", "metadata.csv", "file_name,text\n../0.png,a\n", "line 2 names '../0.png'"),
        ("csv", "metadata.jsonl", "{}", "has both metadata.csv and metadata.jsonl"),
        ("jsonl", "metadata.jsonl", '{"file_name": "0.png"}', "line 1 has no 'text'"),
        ("jsonl", "metadata.jsonl", '{"file_name": "0.png", "text": [["a"]]}', "has a list as"),
        ("jsonl", "metadata.jsonl", r'{"file_name": "0.png", "text": "\ud800"}', "not valid Uni"),
        ("txt", "2.txt", None, r"2\.png' has no \.txt file"),
        pytest.param("txt", "2.txt", "long " * 20_000, r"2\.txt has a caption of over", id="long"),
    ],
)
def test_a_bad_folder_is_explained(tmp_path, form, name, content, message):
    file = save(tmp_path, form) / name
    file.unlink() if content is None else file.write_text(content)
    with pytest.raises(DataError, match=message):
        prepare(tmp_path)


@pytest.mark.parametrize(
    "keys",
    [
        {"channels": 4},
        {"image_size": 0},
        {"image_size": 2049},
        {"val_fraction": 1},
        {"latent_scale": 2},
    ],
    ids=str,
)
def test_a_wrong_setting_is_named(tmp_path, keys):
    with pytest.raises(ConfigError, match=next(iter(keys))):
        prepare(save(tmp_path), **keys)


def test_a_wrong_path_is_explained(tmp_path):
    save(tmp_path / "pictures"), (tmp_path / "empty").mkdir()
    np.savez(tmp_path / "a.npz", latents=PIXELS)
    for paths, message in [
        (["picture"], "Did you mean pictures"),
        (["empty"], "neither pictures nor latents"),
        (["pictures/0.png"], "Give a folder of pictures"),
        (["pictures/*.png"], "not one folder or file"),
        (["pictures", "a.npz"], "tasks.a.path has pixels and tasks.b.path has latents"),
    ]:
        with pytest.raises((DataError, ConfigError), match=message):
            prepare(*(tmp_path / path for path in paths))
