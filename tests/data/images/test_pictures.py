import io

import numpy as np
import pytest
from PIL import Image

from jaxtrain.data.images import pictures
from jaxtrain.data.images.pictures import find_image, read_image
from jaxtrain.errors import DataError

PIXELS = np.random.default_rng(0).integers(0, 256, (4, 6, 3), np.uint8)


@pytest.fixture
def read(tmp_path):
    def save_and_read(image, suffix="png", **options):
        image.save(tmp_path / f"a.{suffix}", **options)
        return read_image(tmp_path / f"a.{suffix}")

    return save_and_read


@pytest.mark.parametrize("suffix", ["png", "tiff"])
@pytest.mark.parametrize(("orientation", "turns"), [(1, 0), (3, 2), (6, -1), (8, 1)])
def test_a_picture_is_turned_as_its_exif_says(read, suffix, orientation, turns):
    exif = Image.Exif()
    exif[0x0112] = orientation
    found = read(Image.fromarray(PIXELS), suffix, exif=exif)
    np.testing.assert_array_equal(found, np.rot90(PIXELS, turns))


@pytest.mark.parametrize("suffix", ["png", "tiff", "pgm"])
@pytest.mark.parametrize("scale", [np.uint8(1), np.uint16(257)])
def test_grey_of_8_or_16_bits_becomes_the_same_rgb(read, suffix, scale):
    found = read(Image.fromarray(PIXELS[..., 0] * scale), suffix)
    np.testing.assert_array_equal(found, PIXELS[..., [0, 0, 0]], strict=True)


def test_palettes_are_looked_up_and_transparency_is_white(read):
    palette = Image.frombytes("P", (2, 1), bytes([0, 1]))
    palette.putpalette([10, 20, 30, 40, 50, 60])
    assert read(palette).tolist() == [[[10, 20, 30], [40, 50, 60]]]
    assert read(palette, "gif", transparency=0).tolist() == [[[255] * 3, [40, 50, 60]]]
    assert read(Image.new("RGBA", (1, 1), (0, 0, 255, 51))).tolist() == [[[204, 204, 255]]]
    assert read(Image.new("LA", (1, 1), (9, 0))).tolist() == [[[255] * 3]]
    assert read(Image.new("CMYK", (1, 1), (255, 0, 0, 0)), "tiff").tolist() == [[[0, 255, 255]]]


@pytest.mark.parametrize("kept", [0, 10, 60])
def test_a_damaged_image_is_named(tmp_path, kept):
    whole = io.BytesIO()
    Image.fromarray(PIXELS).save(whole, "png")
    (tmp_path / "cut.png").write_bytes(whole.getvalue()[:kept])
    with pytest.raises(DataError, match=r"cut\.png"):
        read_image(tmp_path / "cut.png")


@pytest.mark.parametrize("side", [9000, 60000])
def test_a_huge_image_is_refused_by_its_header(tmp_path, side):
    (tmp_path / "a.ppm").write_text(f"P6 {side} {side} 255 ")
    with pytest.raises(DataError, match=f"over {pictures.MAX_PIXELS:,} pixels"):
        read_image(tmp_path / "a.ppm")


def test_pixels_of_unknown_range_are_refused(read):
    with pytest.raises(DataError, match="32-bit"):
        read(Image.new("F", (1, 1), 0.5), "tiff")


@pytest.fixture
def root(tmp_path):
    (tmp_path / "root/sub").mkdir(parents=True)
    for name in ("root/sub/e\u0301.png", "root.png"):
        (tmp_path / name).touch()
    (tmp_path / "root/link.png").symlink_to(tmp_path / "root.png")
    return tmp_path / "root"


@pytest.mark.parametrize("name", ["sub/e\u0301.png", ".\\sub\\\xe9.png", "{}/sub/\xe9.png"])
def test_names_from_other_systems_find_the_file(root, name):
    assert find_image(root, name.format(root)).samefile(root / "sub/e\u0301.png")


@pytest.mark.parametrize("name", ["../root.png", "sub\\..\\..\\root.png", "{}.png", "link.png"])
def test_a_name_cannot_lead_outside_the_root(root, name):
    with pytest.raises(DataError, match="outside the image root"):
        find_image(root, name.format(root))


@pytest.mark.parametrize("name", ["", "sub", "no.png", "C:\\a.png", "a\0", "\ud800", "a" * 5000])
def test_a_name_of_no_file_is_an_error(root, name):
    with pytest.raises(DataError, match=r"not a file|cannot be opened"):
        find_image(root, name)


def test_a_url_is_refused(root):
    with pytest.raises(DataError, match="is a URL"):
        find_image(root, "file:///a.png")
