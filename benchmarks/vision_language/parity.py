"""Compares pixels, ids, logits and greedy text with `transformers`', for several pictures.

python -m benchmarks.vision_language.parity [MODEL] [--max-size N]
python -m benchmarks.vision_language.parity EXPORT --predictions FILE --image-root FOLDER

The second form asks `transformers` each question in a file of `jaxtrain eval --predictions`.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import jax
import numpy as np
import torch
import transformers
from PIL import Image, ImageDraw, ImageFont

import jaxtrain
from jaxtrain.config.sources import resolve

SHAPES = [(28, 28), (900, 200), (333, 1000)]
QUESTION, ANSWER, NEW_TOKENS = "What does it say?", "Route 66", 12


def open_processor(name: str, **options: Any) -> Any:
    try:
        return transformers.AutoProcessor.from_pretrained(name, **options)
    except ImportError:  # SmolVLM2's needs torchvision and num2words, for its videos.
        print("Idefics3's processor lays out the text, around the model's own image processor.")
        return transformers.Idefics3Processor.from_pretrained(name, **options)


class Theirs:
    def __init__(self, name: str, dtype: torch.dtype = torch.float32, **options: Any) -> None:
        self.processor = open_processor(name, **options)
        opener = transformers.AutoModelForImageTextToText
        self.model = opener.from_pretrained(name, dtype=dtype)

    def inputs(self, file: Path, question: str) -> Any:
        parts = [{"type": "image"}, {"type": "text", "text": question}]
        chat = [{"role": "user", "content": parts}]
        text = self.processor.apply_chat_template(chat, add_generation_prompt=True)
        inputs = self.processor(text=text, images=[Image.open(file)], return_tensors="pt")
        return inputs.to(self.model.dtype)

    def answer(self, inputs: Any, limit: int) -> tuple[str, np.ndarray]:
        """The greedy text, and the logits of the whole prompt."""
        seen = []
        hook = self.model.model.text_model.register_forward_hook(lambda *c: seen.append(c[2][0]))
        ids = self.model.generate(**inputs, max_new_tokens=limit, do_sample=False)
        hook.remove()
        new = ids[0, inputs["input_ids"].shape[1] :]
        logits = self.model.lm_head(seen[0])[0].detach().numpy()
        text = self.processor.decode(new, skip_special_tokens=True)
        return text.replace("\ufffd", "").strip(), logits  # jaxtrain writes whole characters only.


def draw_pictures(folder: Path) -> list[Path]:
    files = [folder / f"{width}x{height}.png" for width, height in SHAPES]
    for file, size in zip(files, SHAPES, strict=True):
        picture = Image.radial_gradient("L").resize(size).convert("RGB")
        font = ImageFont.load_default(size[0] // 6)
        ImageDraw.Draw(picture).text((size[0] // 8, size[1] // 8), ANSWER, "yellow", font)
        picture.save(file)
    records = ({"image": file.name, "prefix": QUESTION, "suffix": ANSWER} for file in files)
    (folder / "a.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    return files


def compare_models(name: str, max_size: int, folder: Path) -> bool:
    files = draw_pictures(folder)
    keys = {"model": {"pretrained": name}, "vlm": {"max_size": max_size}, "run_dir": str(folder)}
    keys["data"] = {"tasks": {"a": {"path": str(folder / "a.jsonl")}}, "val_fraction": 0}
    keys["samples"] = {"max_new_tokens": NEW_TOKENS}
    recipe, model = jaxtrain.vlm_recipe(resolve(keys)), jaxtrain.load(name)
    # In float32, the rounding of `transformers` alone would use up the bound on the logits.
    rows, theirs = recipe.tasks["a"], Theirs(name, torch.float64, size={"longest_edge": max_size})
    prompts = [recipe.sample_fn.data.prompt(QUESTION, [str(file)]) for file in files]
    samples, call = (
        recipe.sample_fn(model, prompts, jax.random.key(0)),
        jax.jit(type(model).__call__),
    )
    results = []
    for number, (file, prompt, sample) in enumerate(zip(files, prompts, samples, strict=True)):
        inputs, row = theirs.inputs(file, QUESTION), rows[number]
        (text, logits), ids = theirs.answer(inputs, NEW_TOKENS), prompt.ids
        tiles, ours = row["tiles"][: row["tile_count"]], sample.text.partition("\n")[2]
        gap = np.abs(call(model, np.array([ids]), tiles[None])[0] - logits).max()
        same_ids = ids == inputs["input_ids"][0].tolist()
        print(f"{file.stem}: {len(tiles)} tiles, {len(ids)} ids, the same: {same_ids}")
        pixels = inputs["pixel_values"][0].permute(0, 2, 3, 1).numpy()
        scales = theirs.processor.image_processor
        same_pixels = np.array_equal(
            tiles, np.rint((pixels * scales.image_std + scales.image_mean) * 255)
        )
        print(f"  the same pixels: {same_pixels}")
        print(f"  largest gap of a logit {gap:.1e}; ours {ours!r}, theirs {text!r}", flush=True)
        results += [same_ids, same_pixels, gap < 1e-3, ours == text]
    return all(results)


def compare_answers(name: str, predictions: Path, root: Path) -> bool:
    theirs, lines = Theirs(name), list(map(json.loads, predictions.read_text().splitlines()))
    same = 0
    for line in lines:
        inputs = theirs.inputs(root / line["images"][0], line["prompt"].removeprefix("<image>"))
        same += theirs.answer(inputs, 40)[0] == line["prediction"]
    print(f"transformers gives the same answer to {same} of {len(lines)} questions.")
    return same == len(lines)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--max-size", type=int, default=1024)
    parser.add_argument("--predictions", type=Path)
    parser.add_argument("--image-root", type=Path, default=Path())
    given = parser.parse_args()
    if given.predictions:
        sys.exit(not compare_answers(given.model, given.predictions, given.image_root))
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(not compare_models(given.model, given.max_size, Path(scratch)))
