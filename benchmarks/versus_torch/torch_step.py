"""A PyTorch training step that never waits for the device."""

from collections.abc import Callable, Mapping

import numpy as np
import torch
from torch import Tensor, nn


def make_torch_step(
    model: nn.Module,
    loss_fn: Callable[[nn.Module, Mapping[str, Tensor]], Tensor],
    *,
    lr: float,
    weight_decay: float,
    betas: tuple[float, float],
    clip_norm: float | None,
    eps: float = 1e-8,
    decay_on: str = "matrices",
    ema_decay: float | None = None,
    bfloat16: bool = False,
    fused: bool = True,
    compiled: bool = False,
) -> Callable[..., Tensor]:
    """`step(batch, rate=lr)` trains `model` with AdamW on NumPy arrays, and gives the loss."""
    parameters = [p for p in model.parameters() if p.requires_grad]
    device = parameters[0].device
    least = 2 if decay_on == "matrices" else 0
    groups = [
        {"params": [p for p in parameters if p.ndim >= least], "weight_decay": weight_decay},
        {"params": [p for p in parameters if p.ndim < least], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, lr=lr, betas=tuple(betas), eps=eps, fused=fused or None)
    averages = [p.detach().clone() for p in parameters] if ema_decay else None
    loss_fn = torch.compile(loss_fn) if compiled else loss_fn

    def to_device(array: np.ndarray) -> Tensor:
        tensor = torch.from_numpy(array)
        return tensor if device.type == "cpu" else tensor.pin_memory().to(device, non_blocking=True)

    def step(batch: Mapping[str, np.ndarray], rate: float = lr) -> Tensor:
        with torch.autocast(device.type, torch.bfloat16, enabled=bfloat16):
            loss = loss_fn(model, {name: to_device(array) for name, array in batch.items()})
        loss.backward()
        if clip_norm:
            nn.utils.clip_grad_norm_(parameters, clip_norm, foreach=fused or None)
        for group in optimizer.param_groups:
            group["lr"] = rate
        optimizer.step()
        optimizer.zero_grad()
        if averages:
            with torch.no_grad():
                torch._foreach_lerp_(averages, parameters, 1 - ema_decay)
        return loss.detach()

    return step
