"""Samples that come with a caption, and the picture that shows them side by side."""

import dataclasses
import math
import textwrap
from collections.abc import Sequence

import numpy as np

_SMALLEST_SIDE = 96
_GAP, _LINE_HEIGHT, _CHARACTER_WIDTH, _MOST_LINES = 6, 13, 6, 3


@dataclasses.dataclass(frozen=True)
class CaptionedSample:
    """What a `sample_fn` may give for a prompt. `SampleGenerator` makes one grid of the images.

    Attributes:
        image: uint8 `[height, width, 1 or 3]`.
        array: anything else to keep, such as the latents that the image was decoded from.
        text: more than a caption has room for. It is logged, and written in the caption's place.
    """

    caption: str
    image: np.ndarray | None = None
    array: np.ndarray | None = None
    text: str | None = None


def captioned_grid(
    images: Sequence[np.ndarray], captions: Sequence[str], columns: int | None = None
) -> np.ndarray:
    """uint8 RGB pixels: the images, small ones enlarged, each above the start of its caption."""
    from PIL import Image, ImageDraw

    height, width = (max(image.shape[axis] for image in images) for axis in (0, 1))
    zoom = math.ceil(_SMALLEST_SIDE / width)
    height, width = height * zoom, width * zoom
    lines = [
        textwrap.wrap(
            text[:1000], width // _CHARACTER_WIDTH, max_lines=_MOST_LINES, placeholder="..."
        )
        for text in captions
    ]
    cell_width, cell_height = width + _GAP, height + _GAP + _LINE_HEIGHT * max(map(len, lines))
    columns = columns or min(len(images), max(4, math.ceil(math.sqrt(len(images)))))
    size = (_GAP + columns * cell_width, _GAP + math.ceil(len(images) / columns) * cell_height)
    grid = Image.new("RGB", size, "white")
    draw = ImageDraw.Draw(grid)
    for number, (image, caption) in enumerate(zip(images, lines, strict=True)):
        left, top = _GAP + number % columns * cell_width, _GAP + number // columns * cell_height
        pixels = image.repeat(zoom, 0).repeat(zoom, 1)
        grid.paste(Image.fromarray(np.broadcast_to(pixels, (*pixels.shape[:2], 3))), (left, top))
        for row, line in enumerate(caption):
            # Older Pillows' built-in font raises on what Latin-1 lacks. One space barely shows.
            shown = line.encode("latin-1", "replace").decode("latin-1").replace(" ", "  ")
            draw.text((left, top + height + row * _LINE_HEIGHT), shown, fill="black")
    return np.asarray(grid)
