"""Finding the image that a record names, and decoding it to upright RGB pixels."""

import io
import os
import re
import unicodedata
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from jaxtrain.errors import DataError

MAX_PIXELS = 80_000_000
# Pillow knows many more, and hands some of them to other programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM")
# Pillow widens these formats' 16-bit grey to its 32-bit mode.
_SIXTEEN_BITS = {("I", "PNG"), ("I", "PPM")}
_URL = re.compile(r"(?i)[a-z][a-z0-9+.-]+://|data:")


class Picture(NamedTuple):
    """A picture file's bytes, and where they came from, such as "a.parquet row 3"."""

    place: str
    content: bytes


def find_image(root: Path, name: str) -> Path:
    """The file that `name` stands for under `root`. Either slash separates folders.

    Raises:
        DataError: There is no such file, or the name or a link leads outside `root`.
    """
    if _URL.match(name):
        raise DataError(f"the image {name!r:.80} is a URL. Save it under {root}, and name that.")
    inside = Path(os.path.realpath(root))
    # macOS stores accented letters in two parts, where other systems use one.
    for spelling in (name, *(unicodedata.normalize(form, name) for form in ("NFC", "NFD"))):
        try:
            path = Path(os.path.realpath(inside / spelling.replace("\\", "/")))
            if not path.is_relative_to(inside):
                raise DataError(
                    f"the image {name!r:.200} leads outside the image root {root}. Copy it there, "
                    "or set image_root to a folder that holds every image."
                )
            if path.is_file():
                return path
        except DataError:
            raise
        except (OSError, ValueError) as error:
            reason = getattr(error, "strerror", error)
            raise DataError(f"the image {name!r:.200} cannot be opened: {reason}.") from error
    raise DataError(
        f"the image {name!r:.200} is not a file in {root}. Check image_root, and that the name is "
        "relative to it, in the same upper and lower case."
    )


def read_image(source: Path | Picture) -> np.ndarray:
    """The picture as a viewer shows it, `uint8[height, width, 3]`.

    It is turned as its EXIF data says. Transparent parts are white. An animation gives its first
    frame.

    Raises:
        DataError: The file is no image, is damaged, or has more than `MAX_PIXELS`.
    """
    path = source.place if isinstance(source, Picture) else source
    file = io.BytesIO(source.content) if isinstance(source, Picture) else source
    too_large = f"the image {str(path)!r} has over {MAX_PIXELS:,} pixels. Scale it down."
    try:
        with Image.open(file, formats=_FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise DataError(too_large)
            if image.mode in ("I", "F") and (image.mode, image.format) not in _SIXTEEN_BITS:
                raise DataError(
                    f"the image {str(path)!r} has 32-bit pixels, whose range is unclear. "
                    "Save it with 8 or 16 bits."
                )
            ImageOps.exif_transpose(image, in_place=True)
            return np.array(_rgb(image))
    except DataError:
        raise
    except Image.DecompressionBombError as error:
        raise DataError(too_large) from error
    except UnidentifiedImageError as error:
        raise DataError(
            f"the image {str(path)!r} is damaged, or not one of {', '.join(_FORMATS)}. "
            "Save it again as one of these."
        ) from error
    except Exception as error:  # Pillow's decoders raise many types for a damaged file.
        raise DataError(f"the image {str(path)!r} cannot be read ({error}). Replace it.") from error


def stored_frame(path: Path) -> tuple[tuple[int, int], int]:
    """The width and height of a picture's pixels as they are stored, and its EXIF orientation."""
    try:
        with Image.open(path, formats=_FORMATS) as image:
            orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
            return image.size, orientation if orientation in range(1, 9) else 1
    except Exception:
        read_image(path)  # For its wording of what is wrong.
        raise


def _rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):  # Pillow would clip 16-bit grey at 255 instead of scaling it.
        return Image.fromarray((np.asarray(image) >> 8).astype(np.uint8)).convert("RGB")
    if image.mode in ("RGBA", "LA", "PA") or "transparency" in image.info:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
