"""Boxes and polygons as Florence-2's location tokens: `cat<loc_x1><loc_y1><loc_x2><loc_y2>`.

A token names one of 1,000 equal bins of the picture's width or height.
"""

import math
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from jaxtrain.errors import DataError

BINS = 1000

_LOCATION = re.compile(r"<loc_([0-9]+)>")
_OUTLINE_EDGE = re.compile(r"<sep>|</?poly>")
_RUN = re.compile(r"((?:(?:<loc_[0-9]+>|<sep>|</?poly>)\s*)+)")
_OTHER_MARKUP = re.compile(r"<pad>|</?(?:s|od|ocr|box|bbox|ground|obj)>")

Point = tuple[float, float]


class Region(NamedTuple):
    """A labelled part of a picture.

    Attributes:
        label: the text before its tokens, which may be empty.
        points: each corner's `(x, y)`. A box has its top left and its bottom right.
    """

    label: str
    points: tuple[Point, ...]


def parse_regions(
    text: str, size: tuple[float, float] = (BINS, BINS), points: int | None = 2
) -> list[Region]:
    """The regions in `text`, in its order, with each coordinate at the middle of its bin.

    Several regions may follow one label. No text is an error: tokens that make up no whole
    region are left out, and a bin above 999 is read as 999.

    Args:
        size: the picture's width and height.
        points: how many a region has: 2 for boxes, 4 for quadrilaterals, or None for polygons.
            A polygon has at least 3, and ends at `<sep>`, `</poly>` or the next label.
    """
    width, height = size
    regions = []
    for label, bins in _outlines(text):
        corners = tuple(
            ((x + 0.5) * width / BINS, (y + 0.5) * height / BINS)
            for x, y in zip(bins[::2], bins[1::2], strict=False)
        )
        count = points or max(len(corners), 3)
        starts = range(0, len(corners) - count + 1, count)
        regions += [Region(label, corners[start : start + count]) for start in starts]
    return regions


def _outlines(text: str) -> Iterator[tuple[str, list[float]]]:
    """Each unbroken series of location tokens, as its label and its bins."""
    parts = _RUN.split(_OTHER_MARKUP.sub("", text))
    for label, run in zip(parts[::2], parts[1::2], strict=False):
        for outline in _OUTLINE_EDGE.split(run):
            # Unlike int, float reads any number of digits.
            yield label.strip(), [min(float(x), BINS - 1) for x in _LOCATION.findall(outline)]


def write_boxes(
    labelled_boxes: Iterable[tuple[str, Sequence[float]]], size: tuple[float, float]
) -> str:
    """Each box as its label and four tokens. What lies outside the picture is cut off.

    Args:
        labelled_boxes: pairs of a label and `(x1, y1, x2, y2)`, in pixels.
        size: the picture's width and height.

    >>> write_boxes([("cat", (0, 120, 320, 480))], size=(640, 480))
    'cat<loc_0><loc_250><loc_500><loc_999>'
    """
    if not all(0 < side < math.inf for side in size):
        raise DataError(f"A picture's width and height must be above 0, but are {size}.")
    written = []
    for label, box in labelled_boxes:
        if len(box) != 4 or not all(map(math.isfinite, box)) or box[0] > box[2] or box[1] > box[3]:
            raise DataError(
                f"The box of {label!r:.60} is {list(box)!r:.80}. Give its corners as four "
                "numbers: left, top, right, bottom."
            )
        bins = (
            math.floor(BINS * float(x) / side) for x, side in zip(box, [*size] * 2, strict=True)
        )
        written.append(label + "".join(f"<loc_{min(max(x, 0), BINS - 1)}>" for x in bins))
    return "".join(written)
