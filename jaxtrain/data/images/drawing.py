"""An answer's regions in a picture's pixels: as plain data, and drawn on it."""

import colorsys
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from jaxtrain.data.images.locations import parse_regions
from jaxtrain.data.images.task_tags import asked_for

_SMALLEST_SIDE, _LONGEST_LABEL = 384, 40


def regions_in(answer: str, prompt: str, size: Sequence[int]) -> list[dict[str, Any]]:
    """What an answer to `prompt` locates in a picture of `size`, which is its height and width.

    Each has a `label`, and a `box` of left, top, right and bottom, or a `polygon` of points.

    Example:
        >>> regions_in("cat<loc_0><loc_249><loc_499><loc_999>", "<OD>", (200, 400))
        [{'label': 'cat', 'box': [0.2, 49.9, 199.8, 199.9]}]
    """
    points = None if "<poly>" in answer else asked_for(prompt).points
    found: list[dict[str, Any]] = []
    for label, corners in parse_regions(answer, (size[1], size[0]), points):
        outline = np.round(corners, 2)
        shape = {"box": outline.ravel().tolist()} if points == 2 else {"polygon": outline.tolist()}
        found.append({"label": label, **shape})
    return found


def draw_regions(pixels: np.ndarray, regions: Sequence[dict[str, Any]]) -> np.ndarray:
    """`uint8[height, width, 3]` with the outlines and labels of `regions_in`.

    A small picture is enlarged, so that the labels fit.
    """
    zoom = -(-_SMALLEST_SIDE // max(pixels.shape[:2]))
    image = Image.fromarray(pixels.repeat(zoom, 0).repeat(zoom, 1))
    draw, line = ImageDraw.Draw(image), max(2, max(image.size) // 400)
    font = ImageFont.load_default(7 * line)
    for region in regions:
        label = " ".join(region["label"].split())[:_LONGEST_LABEL]
        hue = zlib.crc32(label.encode(errors="replace")) % 360 / 360
        colour = tuple(round(255 * x) for x in colorsys.hsv_to_rgb(hue, 0.7, 1))
        if box := region.get("box"):
            points = [(box[0], box[1]), (box[2], box[1]), (box[2], box[3]), (box[0], box[3])]
        else:
            points = region["polygon"]
        outline = [(x * zoom, y * zoom) for x, y in points]
        draw.line([*outline, outline[0]], colour, line)
        corner = min(x for x, _ in outline), min(y for _, y in outline)
        draw.rectangle(draw.textbbox(corner, label, font), colour)
        draw.text(corner, label, "black", font)
    return np.asarray(image)
