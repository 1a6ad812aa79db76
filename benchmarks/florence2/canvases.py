"""python -m benchmarks.florence2.canvases FOLDER [--fashion-dir DIR]

Pastes Fashion-MNIST items (Zalando Research, MIT licence; Debian's dataset-fashion-mnist) on
canvases, for three tasks of very unequal size: boxes in COCO's form, captions, and reading a price.
Validation takes its items from the test set. It also writes a small Florence-2 with random
weights, and `canvases.yaml`, which trains that.
"""

import argparse
import json
import random
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from benchmarks.diffusion_quality import CLOTHES, fashion
from benchmarks.florence2 import random_model

SIDE, ITEM, NAMES = 64, 28, CLOTHES.split(",")
SIZES = {"train": (20000, 2000, 400), "val": (300, 100, 100)}
CONFIG = """recipe: vlm
run_dir: runs/canvases
model: {pretrained: ./random}
vlm: {train_encoder: true}
data:
  tasks:
    boxes: {path: train/boxes.json, val_path: val/boxes.json, weight: 6, scores: [map50, map]}
    captions: {path: train/captions.jsonl, val_path: val/captions.jsonl}
    prices: {path: train/prices.jsonl, val_path: val/prices.jsonl}
  batch_size: 32
optimizer: {lr: 1.5e-3, weight_decay: 0.05, schedule: wsd, decay_fraction: 0.4, warmup_steps: 100}
train: {steps: 3000, eval_every: 1000, log_every: 100, exact_match: 0, max_answers: 300}
checkpoint: {every: 1000, monitor: val/map50}
samples: {every: 1000, count: 9, max_new_tokens: 24}
"""


def canvas(
    items: np.ndarray, labels: np.ndarray, count: int, draw: random.Random
) -> tuple[Image.Image, list[tuple[int, list[int]]]]:
    """Items that do not overlap, and from left to right each one's class and COCO box."""
    while True:
        corners = sorted([draw.randrange(SIDE - ITEM + 1) for _ in "xy"] for _ in range(count))
        if count == 1 or np.abs(np.subtract(*corners)).max() >= ITEM:
            break
    picture, boxes = Image.new("L", (SIDE, SIDE)), []
    for x, y in corners:
        number = draw.randrange(len(items))
        picture.paste(item := Image.fromarray(items[number].reshape(ITEM, ITEM)), (x, y))
        left, top, right, bottom = item.point(lambda grey: grey > 30).getbbox()
        boxes.append((int(labels[number]), [x + left, y + top, right - left, bottom - top]))
    return picture, boxes


def write_split(
    folder: Path, sizes: tuple[int, ...], items: np.ndarray, labels: np.ndarray
) -> None:
    folder.mkdir(parents=True)
    draw, images, annotations = random.Random(folder.name), [], []
    for number in range(sizes[0]):
        picture, boxes = canvas(items, labels, draw.choice([1, 2]), draw)
        picture.save(folder / (name := f"boxes{number}.png"))
        images.append({"id": number, "file_name": name, "width": SIDE, "height": SIDE})
        annotations += [{"image_id": number, "category_id": c, "bbox": box} for c, box in boxes]
    annotations = [{"id": number, **one} for number, one in enumerate(annotations)]
    categories = [{"id": number, "name": name} for number, name in enumerate(NAMES)]
    content = {"images": images, "annotations": annotations, "categories": categories}
    (folder / "boxes.json").write_text(json.dumps(content))

    def captioned() -> tuple[Image.Image, str, str]:
        picture, boxes = canvas(items, labels, draw.choice([1, 2]), draw)
        return picture, "<CAPTION>", "there is " + " and ".join(f"one {NAMES[c]}" for c, _ in boxes)

    def priced() -> tuple[Image.Image, str, str]:
        picture, price = Image.new("L", (SIDE, SIDE)), str(draw.randrange(100, 1000))
        item = Image.fromarray(items[draw.randrange(len(items))].reshape(ITEM, ITEM))
        picture.paste(item, (draw.randrange(SIDE - ITEM), draw.randrange(8)))
        corner = draw.randrange(8, 16), draw.randrange(38, 42)
        ImageDraw.Draw(picture).text(corner, price, 255, ImageFont.load_default(20))
        return picture, "<OCR>", price

    for task, make, count in (("captions", captioned, sizes[1]), ("prices", priced, sizes[2])):
        lines = []
        for number in range(count):
            picture, prefix, suffix = make()
            picture.save(folder / (name := f"{task}{number}.png"))
            lines.append(json.dumps({"image": name, "prefix": prefix, "suffix": suffix}))
        (folder / f"{task}.jsonl").write_text("\n".join(lines))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--fashion-dir", type=Path, default="/usr/share/datasets/fashion-mnist")
    given = parser.parse_args()
    for (split, sizes), found in zip(SIZES.items(), fashion(given.fashion_dir), strict=True):
        write_split(given.folder / split, sizes, *found)
    random_model.write_model(
        given.folder / "random",
        SIDE,
        {"d_model": 96, "layers": 2, "encoder_layers": 1, "attention_heads": 4, "ffn_dim": 192},
        random_model.stages([32, 96], [1, 1], 16) | {"window_size": 4, "mlp_ratio": 2.0},
        tokenizer=random_model.small_tokenizer([*NAMES, f"there is one and {' '.join(NAMES)}"]),
        search={},
    )
    (given.folder / "canvases.yaml").write_text(CONFIG)
