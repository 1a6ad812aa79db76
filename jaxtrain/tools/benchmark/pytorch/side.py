"""PyTorch's process, on the model and batches that jaxtrain wrote. Its arguments: MODE FOLDER.

`eager` and `compiled` are tuned; `default` is eager with the optimizer as it comes; `check` is
eager with no dropout.
"""

import json
import sys
import types
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from jaxtrain.tools.benchmark import turns
from jaxtrain.tools.benchmark.pytorch.batches import padded
from jaxtrain.tools.benchmark.pytorch.diffusion import TorchDenoiser, denoising_loss
from jaxtrain.tools.benchmark.pytorch.lm import language_model_loss, open_transformer, qkv_sizes
from jaxtrain.tools.benchmark.pytorch.pretrained import open_model, pretrained_loss
from jaxtrain.tools.benchmark.pytorch.step import Batch, make_torch_step


def build_step(job: Mapping[str, Any], folder: Path, mode: str) -> Callable[..., torch.Tensor]:
    """The job's training step, with its model on the job's device."""
    dropout = 0 if mode == "check" else job["dropout"]
    shape = job["shape"] and types.SimpleNamespace(**job["shape"] | {"dropout": dropout})
    model, loss_fn = _model_and_loss(job, shape, folder)
    if mode == "check":
        model.eval()
    return make_torch_step(
        model.to(_device(job)),
        loss_fn,
        **job["optimizer"],
        **{key: job[key] for key in ("ema_decay", "accumulation", "bfloat16")},
        fused=mode != "default",
        compiled=mode == "compiled",
        names=job.get("names"),
        qkv_sizes=qkv_sizes(shape) if shape else (),
    )


def _model_and_loss(job: Mapping[str, Any], shape: Any, folder: Path) -> tuple[Any, Any]:
    if job["torch"]:
        from jaxtrain.tools.benchmark.pytorch import own  # No other job should wait for the schema.

        return own.reopen(job["torch"], folder).train(), own.own_loss
    if "pretrained" in job:
        return open_model(**job["pretrained"]), pretrained_loss
    weights = dict(np.load(folder / "weights.npz"))
    if "denoiser" in job:
        return TorchDenoiser(shape, weights, **job["denoiser"]), denoising_loss
    return open_transformer(shape, weights, **job["transformer"]), language_model_loss


def read_batches(job: Mapping[str, Any], folder: Path) -> Iterator[Batch]:
    """The job's batches, in order."""
    columns = {path.stem: np.load(path, "r") for path in (folder / "batches").iterdir()}
    for rows in zip(*columns.values(), strict=True):
        batch = dict(zip(columns, map(np.array, rows), strict=True))
        yield padded(batch) if job["padded"] and "segment_ids" in batch else batch


def _device(job: Mapping[str, Any]) -> str:
    return "cuda" if job["platform"] == "gpu" else "cpu"


def main(mode: str, folder: Path) -> None:
    job = json.loads((folder / "job.json").read_text())
    device = _device(job)
    if device == "cuda" and not torch.cuda.is_available():
        sys.exit("error: JAX uses a GPU, and this PyTorch cannot. Install its CUDA build.")
    torch.manual_seed(0)
    if mode != "default":
        torch.set_num_threads(job["cores"])
    if job["tf32"]:
        torch.set_float32_matmul_precision("high")
    step, loss = build_step(job, folder, mode), torch.zeros(())

    def product() -> Callable[[], float]:
        dtype = torch.float32 if device == "cpu" else torch.bfloat16
        x = torch.randn((job["product_size"],) * 2, device=device, dtype=dtype)
        return lambda: (x @ x)[0, 0].item()

    peak = torch.cuda.max_memory_allocated if device == "cuda" else lambda: None
    server = turns.serve(lambda: loss.item(), peak, product)
    for batch in read_batches(job, folder):
        loss = step(batch)
        next(server)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
