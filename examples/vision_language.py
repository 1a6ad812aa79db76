"""A recipe of one's own: a tiny model that answers two questions about a picture.

    jaxtrain train --config examples/vision_language.yaml
    jaxtrain generate runs/vision_language --prompt "val/0.png: what shape?"

It draws its own pictures if `recipe_args.folder` does not exist. For other data, put images, a
train.jsonl and a val.jsonl there, with records of `image`, `prefix`, `suffix` and `task`.
"""

import itertools
import json
import math
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from filelock import FileLock
from PIL import Image, ImageDraw

import jaxtrain

SIDE = 16  # Pixels.
LENGTH = 24  # Bytes of a prefix and its suffix together.
START, END = 256, 257  # The tokens around a suffix. All others are bytes.
COLOURS = ("red", "green", "blue")
SHAPES = ("square", "ring", "cross")

Model = dict[str, jax.Array]  # An NNX module would do as well.


def draw_data(folder: Path) -> None:
    """Writes pictures of one shape each, at random places, and two records about each."""
    random = np.random.default_rng(0)
    for split, count in {"train": 360, "val": 45}.items():
        (folder / split).mkdir(parents=True)
        lines = []
        kinds = itertools.cycle(itertools.product(COLOURS, SHAPES))
        for number, (colour, shape) in zip(range(count), kinds, strict=False):
            picture = Image.fromarray(random.integers(0, 40, (SIDE, SIDE, 3), np.uint8))
            size = int(random.integers(6, 10))
            x, y = random.integers(0, SIDE - size, 2).tolist()
            pen, box = ImageDraw.Draw(picture), (x, y, x + size, y + size)
            if shape == "square":
                pen.rectangle(box, colour)
            elif shape == "ring":
                pen.ellipse(box, outline=colour)
            else:
                pen.line(box, colour)
                pen.line((x, y + size, x + size, y), colour)
            name = f"{split}/{number}.png"
            picture.save(folder / name)
            for task, answer in {"colour": colour, "shape": shape}.items():
                record = {"image": name, "prefix": f"what {task}?", "suffix": answer, "task": task}
                lines.append(json.dumps(record) + "\n")
        (folder / f"{split}.jsonl").write_text("".join(lines), encoding="utf-8")


def encode(record: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """A row: `image` [SIDE, SIDE, 3]; `inputs`, `targets` and the suffix's `mask`, [LENGTH]."""
    prefix, suffix = record["prefix"].encode(), record["suffix"].encode()
    if len(prefix + suffix) >= LENGTH:
        raise jaxtrain.DataError(f"prefix and suffix exceed {LENGTH - 1} bytes. Raise LENGTH.")
    tokens = np.array([*prefix, START, *suffix, *[END] * LENGTH][: LENGTH + 1], np.int32)
    position = np.arange(LENGTH) - len(prefix)
    return {
        "image": np.asarray(Image.fromarray(record["image"]).resize((SIDE, SIDE))),
        "inputs": tokens[:-1],
        "targets": tokens[1:],
        "mask": (position >= 0) & (position <= len(suffix)),
    }


def init_model(key: jax.Array, width: int) -> Model:
    """Each matrix has a variance of one over its inputs."""
    shapes = {
        "patches": (4, 4, 3, width),
        "picture": (width, width),
        "tokens": (END + 1, width),
        "positions": (LENGTH, width),
        "attention": (width, 3 * width),
        "up": (width, 2 * width),
        "down": (2 * width, width),
        "head": (width, END + 1),
    }
    # One draw for all of them compiles several times quicker than one for each.
    ends = np.cumsum([math.prod(shape) for shape in shapes.values()])
    draws = jnp.split(jax.random.normal(key, (ends[-1],)), ends[:-1])
    return {
        name: draw.reshape(shape) / math.prod(shape[:-1]) ** 0.5
        for (name, shape), draw in zip(shapes.items(), draws, strict=True)
    }


def forward(model: Model, image: jax.Array, inputs: jax.Array) -> jax.Array:
    """Logits [rows, LENGTH, vocabulary], of uint8 [rows, SIDE, SIDE, 3] and [rows, LENGTH].

    It is one causal transformer block, with the picture's features added to each token.
    """
    pixels = image.astype(model["patches"].dtype) / 128
    layout = ("NHWC", "HWIO", "NHWC")
    patches = jax.lax.conv_general_dilated(
        pixels, model["patches"], (2, 2), "SAME", dimension_numbers=layout
    )
    seen = jax.nn.relu(patches).max((1, 2)) @ model["picture"]
    x = 4 * (model["tokens"][inputs] + model["positions"])
    queries, keys, values = jnp.split(x @ model["attention"], 3, -1)
    scores = queries @ keys.mT / x.shape[-1] ** 0.5
    x += jax.nn.softmax(jnp.where(np.tri(LENGTH, dtype=bool), scores, -jnp.inf)) @ values
    x += seen[:, None]
    x += jax.nn.relu(x @ model["up"]) @ model["down"]
    return jax.nn.standardize(x) @ model["head"]


def loss_fn(model: Model, batch: Mapping[str, jax.Array], key: jax.Array) -> jaxtrain.Loss:
    """Cross-entropy of the suffix and its end; and the share of answers that are wholly right."""
    logits = forward(model, batch["image"], batch["inputs"]).astype(jnp.float32)
    targets, mask = batch["targets"], batch["mask"]
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, targets)
    right = ((logits.argmax(-1) == targets) | ~mask).all(-1).astype(jnp.float32)
    metrics = {"exact_match": (right, jnp.ones_like(right))}
    return jaxtrain.Loss((losses * mask).sum(-1), mask.sum(-1), metrics)


@jax.jit
def _likeliest(model: Model, image: jax.Array, inputs: jax.Array) -> jax.Array:
    return forward(model, image, inputs).argmax(-1)


def answer(model: Model, image: np.ndarray, prefix: str) -> str:
    """The greedy answer to a question about a picture, uint8 [height, width, 3]."""
    row = encode({"image": image, "prefix": prefix, "suffix": ""})
    tokens, said = np.append(row["inputs"], END), bytearray()
    for position in range(len(prefix.encode()), LENGTH):
        token = np.asarray(_likeliest(model, row["image"][None], tokens[None, :-1]))[0, position]
        if token >= START:
            break
        tokens[position + 1] = token
        said.append(token)
    return said.decode(errors="replace")


def make_recipe(config: jaxtrain.Config, folder: str, width: int = 32) -> jaxtrain.Recipe:
    """Each value of the records' `task` is a task. A prompt is "IMAGE: QUESTION"."""
    root = Path(folder)
    if not root.exists():
        _draw_once(root)
    train, val = (jaxtrain.JSONLSource(root / f"{s}.jsonl", root, encode) for s in ("train", "val"))

    def sample_fn(model: Model, prompts: Sequence[str], key: jax.Array) -> list[str]:
        samples = []
        for prompt in prompts:
            name, _, prefix = prompt.partition(": ")
            if not (root / name).is_file():
                raise jaxtrain.DataError(f"{root} has no {name!r}. A prompt is IMAGE: QUESTION.")
            with Image.open(root / name) as picture:
                image = np.asarray(picture.convert("RGB"))
            samples.append(f"{prompt} {answer(model, image, prefix)}")
        return samples

    shown = map(val.record, range(min(config.samples.count, len(val))))
    return jaxtrain.Recipe(
        lambda key: init_model(key, width),
        loss_fn,
        train.split_by_field("task"),
        val.split_by_field("task"),
        sample_fn,
        prompts=[f"{record['image']}: {record['prefix']}" for record in shown],
    )


def _draw_once(root: Path) -> None:
    """Every process of a run calls the recipe, and none may see half of the data."""
    root.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{root}.lock"):
        if not root.exists():
            partial = Path(f"{root}.partial")
            shutil.rmtree(partial, ignore_errors=True)
            draw_data(partial)
            partial.rename(root)
