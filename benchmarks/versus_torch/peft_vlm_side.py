"""`peft_vlm_side FOLDER` trains FOLDER's `adapter` on its `train.jsonl`, as its `job.json` says.

Its batches are made before any step is timed, each padded to its own longest record.
"""

import itertools
import json
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import peft
import torch
import transformers
from PIL import Image
from torch.nn import functional as F

from jaxtrain.tools.benchmark import turns
from jaxtrain.tools.benchmark.pytorch.step import make_torch_step


def collate(processor: Any, records: list[dict[str, str]], root: Path) -> dict[str, np.ndarray]:
    prompts, texts = [], []
    for record in records:
        asked = [{"type": "image"}, {"type": "text", "text": record["prefix"]}]
        chat = [{"role": "user", "content": asked}]
        prompts.append(processor.apply_chat_template(chat, add_generation_prompt=True))
        chat.append({"role": "assistant", "content": [{"type": "text", "text": record["suffix"]}]})
        texts.append(processor.apply_chat_template(chat).rstrip())
    images = [[Image.open(root / record["image"])] for record in records]
    options = {"padding": True, "padding_side": "right", "return_tensors": "np"}
    whole, asked = (processor(text=text, images=images, **options) for text in (texts, prompts))
    ids, ends = whole["input_ids"], whole["attention_mask"].sum(1, keepdims=True)
    places = np.arange(ids.shape[1])
    is_scored = (places >= asked["attention_mask"].sum(1, keepdims=True)) & (places < ends)
    targets = np.where(is_scored, ids, -100)[:, 1:]
    return {"inputs": ids[:, :-1], "targets": targets, "pixels": whole["pixel_values"]}


def loss_fn(model: torch.nn.Module, batch: Mapping[str, torch.Tensor]) -> torch.Tensor:
    logits = model(input_ids=batch["inputs"], pixel_values=batch["pixels"], use_cache=False).logits
    return F.cross_entropy(logits.flatten(0, 1), batch["targets"].flatten())


def main(folder: Path) -> None:
    job = json.loads((folder / "job.json").read_text())
    records = list(map(json.loads, (folder / "train.jsonl").read_text("utf-8").splitlines()))
    processor, size = (
        transformers.AutoProcessor.from_pretrained(folder / "adapter"),
        job["batch_size"],
    )
    batches = [
        collate(processor, records[first : first + size], Path(job["root"]))
        for first in range(0, len(records), size)
    ]
    base = transformers.AutoModelForImageTextToText.from_pretrained(
        job["model"], dtype=torch.float32, attn_implementation="sdpa"
    )
    model = peft.PeftModel.from_pretrained(base, folder / "adapter", is_trainable=True).eval()
    options = {"lr": job["lr"], "weight_decay": 0.0, "betas": (0.9, 0.99), "clip_norm": 1.0}
    step, losses = make_torch_step(model, loss_fn, **options), [torch.zeros(())]
    server = turns.serve(lambda: losses[0].item())
    for batch in itertools.cycle(batches):
        losses[0] = step(batch)
        next(server)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
