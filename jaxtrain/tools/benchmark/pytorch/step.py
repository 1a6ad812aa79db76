"""A PyTorch training step that never waits for the device."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from jaxtrain.tools.benchmark.pytorch.optimizers import make_optimizers

Batch = Mapping[str, np.ndarray]


def make_torch_step(
    model: nn.Module,
    loss_fn: Callable[[Any, Mapping[str, Tensor]], Tensor],
    *,
    lr: float,
    clip_norm: float | None,
    ema_decay: float | None = None,
    accumulation: int = 1,
    bfloat16: bool = False,
    fused: bool = True,
    compiled: bool = False,
    names: Mapping[str, str] | None = None,
    **optimizer: Any,
) -> Callable[..., Tensor]:
    """`step(batch, rate=lr)` trains `model` on NumPy arrays, and gives the loss.

    Args:
        names: jaxtrain's names for the model's parameters, where they differ.
        optimizer: more arguments of `make_optimizers`.
    """
    trained = {
        (names or {}).get(name) or name: parameter
        for name, parameter in model.named_parameters()
        if parameter.requires_grad
    }
    parameters = list(trained.values())
    device = parameters[0].device
    optimizers = make_optimizers(trained, lr=lr, fused=fused, **optimizer)
    averages = [p.detach().clone() for p in parameters] if ema_decay else None
    loss_fn = torch.compile(loss_fn) if compiled else loss_fn

    def to_device(array: np.ndarray) -> Tensor:
        tensor = torch.from_numpy(array)
        return tensor if device.type == "cpu" else tensor.pin_memory().to(device, non_blocking=True)

    def backward(batch: Batch, share: float) -> Tensor:
        with torch.autocast(device.type, torch.bfloat16, enabled=bfloat16):
            loss = share * loss_fn(model, {name: to_device(x) for name, x in batch.items()})
        loss.backward()
        return loss.detach()

    def step(batch: Batch, rate: float = lr) -> Tensor:
        loss = sum(backward(*part) for part in _microbatches(batch, accumulation))
        if clip_norm:
            nn.utils.clip_grad_norm_(parameters, clip_norm, foreach=fused or None)
        for each in optimizers:
            for group in each.param_groups:
                group["lr"] = rate
            each.step()
        for each in optimizers:
            each.zero_grad()
        if ema_decay:
            with torch.no_grad():
                torch._foreach_lerp_(averages, parameters, 1 - ema_decay)
        return loss

    return step


def _microbatches(batch: Batch, count: int) -> list[tuple[Batch, float]]:
    """Each with its share of the loss: of the scored targets, or else of the rows."""
    if count == 1:
        return [(batch, 1.0)]
    columns = {name: np.array_split(rows, count) for name, rows in batch.items()}
    parts = [{name: pieces[index] for name, pieces in columns.items()} for index in range(count)]
    sizes = [int(part["mask"].sum()) if "mask" in part else len(part["t"]) for part in parts]
    return [(part, size / sum(sizes)) for part, size in zip(parts, sizes, strict=True) if size]
