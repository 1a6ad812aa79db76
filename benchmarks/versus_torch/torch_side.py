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

import numpy as np
import torch

from benchmarks.versus_torch import turns
from benchmarks.versus_torch.torch_diffusion import TorchDenoiser, flow_loss
from benchmarks.versus_torch.torch_lm import TorchTransformer, language_model_loss
from benchmarks.versus_torch.torch_step import make_torch_step


def main(mode: str, folder: Path) -> None:
    replies = turns.keep_stdout_for_replies()
    job = json.loads((folder / "job.json").read_text())
    device = "cuda" if job["platform"] == "gpu" else "cpu"
    dtype = torch.bfloat16 if job["step"]["bfloat16"] else torch.float32
    torch.manual_seed(0)
    if mode != "default":
        torch.set_num_threads(job["cores"])

    shape = types.SimpleNamespace(**job["model"])
    columns = {path.stem: np.load(path, "r") for path in (folder / "batches").iterdir()}
    if mode == "check":
        shape.dropout = job["caption_dropout"] = 0
    else:
        columns = {name: rows for name, rows in columns.items() if name not in ("t", "noise")}
    build, loss_fn = TorchTransformer, language_model_loss
    if "latents" in columns:
        build = TorchDenoiser
        loss_fn = functools.partial(flow_loss, caption_dropout=job["caption_dropout"])
    model = build(shape, dict(np.load(folder / "weights.npz"))).to(device)
    options = {"fused": mode != "default", "compiled": mode == "compiled"}
    step = make_torch_step(model, loss_fn, **job["step"], **options)

    def product() -> Callable[[], float]:
        x = torch.randn((job["product_size"],) * 2, device=device, dtype=dtype)
        return lambda: (x @ x)[0, 0].item()

    losses = [torch.zeros(())]
    peak = torch.cuda.max_memory_allocated if device == "cuda" else lambda: None
    server = turns.serve(replies, lambda: losses[0].item(), peak, product)
    for index in itertools.count():
        losses[0] = step({name: np.array(rows[index]) for name, rows in columns.items()})
        next(server)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
