"""Draws the small captioned pictures of `builtin:shapes`."""

import itertools
import json
from pathlib import Path

import numpy as np

_COLOURS = {
    "red": (230, 50, 50),
    "green": (50, 200, 80),
    "blue": (60, 110, 250),
    "yellow": (245, 220, 60),
}
_SIDE, _EACH = 32, 80
# Drawn this many times larger and then reduced, for smooth edges.
_OVERSAMPLING = 4


def draw_shapes(folder: Path) -> dict:
    """Fills `folder` with PNGs such as "a red circle", and their `metadata.jsonl`."""
    from PIL import Image, ImageDraw

    folder.mkdir(exist_ok=True)
    rng, side, lines = np.random.default_rng(0), _SIDE * _OVERSAMPLING, []
    kinds = itertools.product(range(_EACH), _COLOURS, ("circle", "square", "triangle"))
    for number, (_, colour, shape) in enumerate(kinds):
        size = rng.uniform(0.65, 0.85) * side
        left, top = rng.uniform(0, side - size, 2)
        right, bottom = left + size, top + size
        image = Image.new("RGB", (side, side), (20, 20, 30))
        draw, fill = ImageDraw.Draw(image), _COLOURS[colour]
        if shape == "triangle":
            draw.polygon([(left, bottom), (right, bottom), (left + size / 2, top)], fill)
        else:
            (draw.ellipse if shape == "circle" else draw.rectangle)(
                (left, top, right, bottom), fill
            )
        image.reduce(_OVERSAMPLING).save(folder / f"{number:04d}.png")
        lines.append(json.dumps({"file_name": f"{number:04d}.png", "text": f"a {colour} {shape}"}))
    (folder / "metadata.jsonl").write_text("\n".join(lines) + "\n", encoding="utf-8")
    return {}
