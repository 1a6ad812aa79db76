"""Boxes in COCO's form, as an answer of location tokens for each picture."""

import collections
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from jaxtrain.data.images.coco import read_content
from jaxtrain.data.images.locations import write_boxes
from jaxtrain.data.images.pictures import find_image, stored_frame
from jaxtrain.errors import DataError

_SLACK = 1.0  # Pixels. Tools round a box's corner and its size apart.

Box = tuple[float, float, float, float]


class Annotated(NamedTuple):
    """An item of `images`, with those of `annotations` that name it. Each has its `label`."""

    image: Mapping[str, Any]
    annotations: list[dict[str, Any]]


def read_boxes(path: Path, encoding: str) -> Iterator[Annotated]:
    """Each picture of the file, those without a box too."""
    content = read_content(path, encoding)
    try:
        labels = {str(one["id"]): one["name"] for one in content["categories"]}
        images = {str(one["id"]): one for one in content["images"]}
        by_image = collections.defaultdict(list)
        for one in content["annotations"]:
            name = images[str(one["image_id"])]["file_name"]
            label = labels[str(one["category_id"])]
            if label is None or not str(label).strip():
                raise TypeError(f"category {one['category_id']} has no name")
            is_crowd = str(one.get("iscrowd")).lower() in ("1", "true")
            by_image[name].append(one | {"label": str(label).strip(), "iscrowd": is_crowd})
        if len(images) < len(content["images"]):
            raise TypeError("two images have one id")
        return iter([Annotated(one, by_image[one["file_name"]]) for one in images.values()])
    except (KeyError, TypeError) as error:
        problem = f"{error} is missing" if isinstance(error, KeyError) else error
        raise DataError(
            f"{path} is not in COCO's form ({problem!s:.200}). Give each of `images` an id and a "
            "file_name, and each of `annotations` an image_id, a category_id and a bbox."
        ) from None


def answer_for(picture: Annotated, root: Path) -> str:
    """Its boxes in the upright picture, from top to bottom. Crowds are left out.

    They are in the frame in which the pixels are stored, unless the file gives the picture the
    width and height that it has only when upright.
    """
    name = str(picture.image["file_name"])
    stored, orientation = stored_frame(find_image(root, name))
    upright = stored[::-1] if orientation >= 5 else stored
    given = picture.image.get("width") or stored[0], picture.image.get("height") or stored[1]
    spelled = [str(side).removesuffix(".0") for side in given]
    stated = next((size for size in (stored, upright) if list(map(str, size)) == spelled), None)
    if stated is None:
        raise DataError(
            f"{name!r:.200} is {stored[0]} by {stored[1]} pixels, but its boxes are for "
            f"{given[0]!r:.20} by {given[1]!r:.20}. Give the picture that was annotated."
        )
    boxes = []
    for one in picture.annotations:
        if not one.get("iscrowd"):
            box = _corners(one, stated, name)
            boxes.append(
                (one["label"], _turned(box, stored, orientation) if stated == stored else box)
            )
    return write_boxes(sorted(boxes, key=lambda one: (one[1][1], one[1][0])), upright)


def _corners(annotation: Mapping[str, Any], size: tuple[int, int], name: str) -> Box:
    given = annotation.get("bbox")
    which = f"the box {annotation.get('id')!s:.40} ({annotation['label']!r:.40}) of {name!r:.200}"
    try:
        left, top, width, height = map(float, given or ())
    except (TypeError, ValueError):
        left = top = width = height = math.nan
    if not (width >= 0 and height >= 0 and math.isfinite(left + top)):
        raise DataError(f"{which} is {given!r:.80}. Give its left, top, width and height.")
    if min(left, top) < -_SLACK or max(left + width - size[0], top + height - size[1]) > _SLACK:
        raise DataError(
            f"{which} is {given!r:.80}, which lies outside its {size[0]} by {size[1]} pixels. "
            "A bbox is left, top, width and height."
        )
    return left, top, left + width, top + height


def _turned(box: Box, size: tuple[int, int], orientation: int) -> Box:
    """Where a box of the stored pixels is once they are turned as EXIF's `orientation` says."""
    left, top, right, bottom = box
    if orientation in (2, 3, 7, 8):
        left, right = size[0] - right, size[0] - left
    if orientation in (3, 4, 6, 7):
        top, bottom = size[1] - bottom, size[1] - top
    return (top, left, bottom, right) if orientation >= 5 else (left, top, right, bottom)
