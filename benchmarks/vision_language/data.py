"""Draws three tasks of very unequal size: naming Fashion-MNIST items, finding one, and reading.

python -m benchmarks.vision_language.data FOLDER [--fashion-dir DIR]

It writes pictures, `train.jsonl` and `val.jsonl`. It needs Debian's dataset-fashion-mnist (Zalando
Research, MIT licence). Validation pictures come from its test set.
"""

import argparse
import json
import random
import string
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from benchmarks.diffusion_quality import CLOTHES, fashion

SIZES = {
    "train": {"name": 100, "locate": 24, "read": 6},
    "val": {"name": 12, "locate": 12, "read": 12},
}
SIDE, CELLS = 112, 2


def name(item: np.ndarray, label: int, draw: random.Random) -> tuple[Image.Image, str, str]:
    return Image.fromarray(item), "<NAME>", CLOTHES.split(",")[label]


def locate(item: np.ndarray, label: int, draw: random.Random) -> tuple[Image.Image, str, str]:
    """The item lies anywhere within one cell. The answer is that cell's centre, in thousandths."""
    cell, side = [draw.randrange(CELLS), draw.randrange(CELLS)], SIDE // CELLS
    canvas = Image.new("L", (SIDE, SIDE))
    corner = tuple(side * at + draw.randrange(side - len(item)) for at in cell)
    canvas.paste(Image.fromarray(item), corner)
    return canvas, "<FIND>", "".join(f"<loc_{(1000 * at + 500) // CELLS}>" for at in cell)


def read(item: np.ndarray, label: int, draw: random.Random) -> tuple[Image.Image, str, str]:
    text = "".join(draw.choices(string.ascii_uppercase, k=4))
    canvas = Image.new("L", (SIDE, SIDE), 255)
    corner = draw.randrange(20), draw.randrange(80)
    ImageDraw.Draw(canvas).text(corner, text, 0, ImageFont.load_default(24))
    return canvas, "<OCR>", text


def write(folder: Path, fashion_dir: Path) -> None:
    draw = random.Random(0)
    for (split, sizes), (items, labels) in zip(SIZES.items(), fashion(fashion_dir), strict=True):
        (folder / split).mkdir(parents=True)
        makers = [maker for maker in (name, locate, read) for _ in range(sizes[maker.__name__])]
        lines = []
        for number, make in enumerate(makers):
            picture, prefix, suffix = make(items[number], labels[number], draw)
            picture.save(folder / (file := f"{split}/{number}.png"))
            record = {"task": make.__name__, "image": file, "prefix": prefix, "suffix": suffix}
            lines.append(json.dumps(record) + "\n")
        (folder / f"{split}.jsonl").write_text("".join(lines), encoding="utf-8")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--fashion-dir", type=Path, default="/usr/share/datasets/fashion-mnist")
    arguments = parser.parse_args()
    write(arguments.folder, arguments.fashion_dir)
