"""PyTorch's process: `torch_side MODE FOLDER`, on the model and batches that jaxtrain wrote there.

`eager` and `compiled` are tuned; `default` is eager with AdamW as it comes; `check` is eager with
nothing random.
"""

import functools
import itertools
import json
import sys
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.versus_torch import turns
from benchmarks.versus_torch.torch_diffusion import TorchDenoiser, flow_loss
from benchmarks.versus_torch.torch_lm import TorchTransformer, language_model_loss
from benchmarks.versus_torch.torch_pretrained import open_model, padded, pretrained_loss
from benchmarks.versus_torch.torch_step import make_torch_step


def build(job: dict[str, Any], folder: Path) -> tuple[torch.nn.Module, Callable[..., Any]]:
    """The job's model, and its loss."""
    if job["pretrained"]:
        return open_model(**job["pretrained"]), pretrained_loss
    shape = types.SimpleNamespace(**job["model"] | {"dropout": job["dropout"]})
    weights = dict(np.load(folder / "weights.npz"))
    if job["recipe"] == "diffusion":
        loss_fn = functools.partial(flow_loss, caption_dropout=job["caption_dropout"])
        return TorchDenoiser(shape, weights), loss_fn
    return TorchTransformer(shape, weights), language_model_loss


def main(mode: str, folder: Path) -> None:
    replies = turns.keep_stdout_for_replies()
    job = json.loads((folder / "job.json").read_text())
    device = "cuda" if job["platform"] == "gpu" else "cpu"
    dtype = torch.bfloat16 if job["step"]["bfloat16"] else torch.float32
    torch.manual_seed(0)
    if mode != "default":
        torch.set_num_threads(job["cores"])

    columns = {path.stem: np.load(path, "r") for path in (folder / "batches").iterdir()}
    if mode == "check":
        job["dropout"] = job["caption_dropout"] = 0
    else:
        columns = {name: rows for name, rows in columns.items() if name not in ("t", "noise")}
    model, loss_fn = build(job, folder)
    model = model.to(device)
    options = {"fused": mode != "default", "compiled": mode == "compiled"}
    step = make_torch_step(model, loss_fn, **job["step"], **options)

    def product() -> Callable[[], float]:
        x = torch.randn((job["product_size"],) * 2, device=device, dtype=dtype)
        return lambda: (x @ x)[0, 0].item()

    losses = [torch.zeros(())]
    peak = torch.cuda.max_memory_allocated if device == "cuda" else lambda: None
    server = turns.serve(replies, lambda: losses[0].item(), peak, product)
    for index in itertools.count():
        batch = {name: np.array(rows[index]) for name, rows in columns.items()}
        losses[0] = step(padded(batch) if job["padded"] and "segment_ids" in batch else batch)
        next(server)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
