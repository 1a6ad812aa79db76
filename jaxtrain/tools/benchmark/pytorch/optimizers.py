"""jaxtrain's three optimizers in PyTorch. All three take weight decay off the weights."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

_NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)


def make_optimizers(
    parameters: Mapping[str, nn.Parameter],
    *,
    name: str = "adamw",
    lr: float,
    weight_decay: float,
    betas: Sequence[float],
    eps: float = 1e-8,
    decay_on: str = "matrices",
    momentum: float | None = None,
    fused: bool = True,
    qkv_sizes: Sequence[int] = (),
) -> list[torch.optim.Optimizer]:
    """The optimizers that together train `parameters`, as `jaxtrain.optimizer` would.

    Muon goes by the names. It treats a layer named `qkv` as three matrices of `qkv_sizes` rows.
    """
    matrices: list[dict[str, Any]] = []
    decayed, spared = [], []
    for path, parameter in parameters.items():
        if name == "muon" and parameter.ndim == 2 and "embed" not in path and "head" not in path:
            is_joined = qkv_sizes and ".qkv." in path
            matrices.append({"params": parameter, "rows": qkv_sizes if is_joined else None})
        elif decay_on == "all" or parameter.ndim > 1:
            decayed.append(parameter)
        else:
            spared.append(parameter)
    groups = [
        {"params": decayed, "weight_decay": weight_decay},
        {"params": spared, "weight_decay": 0.0},
    ]
    if name == "sgd":
        decay = _Decay(groups[:1], {"lr": lr})
        descent = torch.optim.SGD([*decayed, *spared], lr, momentum or 0, fused=fused or None)
        return [decay, descent]
    optimizers = [torch.optim.AdamW(groups, lr, tuple(betas), eps, fused=fused or None)]
    if matrices:
        momentum = 0.95 if momentum is None else momentum
        settings = {"lr": lr, "weight_decay": weight_decay, "momentum": momentum}
        optimizers.append(_Muon(matrices, settings))
    return optimizers


class _Decay(torch.optim.Optimizer):
    """PyTorch's SGD would add the decay to the gradient, and so to the momentum."""

    @torch.no_grad()
    def step(self) -> None:
        for group in self.param_groups:
            if group["weight_decay"] and group["params"]:
                torch._foreach_mul_(group["params"], 1 - group["lr"] * group["weight_decay"])


class _Muon(torch.optim.Optimizer):
    """One matrix a group. PyTorch's own Muon iterates in bfloat16, so its curve would differ."""

    @torch.no_grad()
    def step(self) -> None:
        for group in self.param_groups:
            (matrix,), beta = group["params"], group["momentum"]
            state = self.state[matrix]
            if not state:
                state.update(mean=torch.zeros_like(matrix), steps=0)
            state["steps"] = steps = state["steps"] + 1
            state["mean"].lerp_(matrix.grad, 1 - beta)
            ahead = state["mean"] * (beta / (1 - beta ** (steps + 1)))
            ahead.add_(matrix.grad, alpha=(1 - beta) / (1 - beta**steps))

            matrix.mul_(1 - group["lr"] * group["weight_decay"])
            rows = group["rows"] or len(matrix)
            for part, update in zip(matrix.split(rows), ahead.split(rows), strict=True):
                part.sub_(_orthogonal(update), alpha=group["lr"] * 0.2 * max(part.shape) ** 0.5)


def _orthogonal(x: Tensor) -> Tensor:
    if len(x) > x.shape[1]:
        return _orthogonal(x.T).T
    (a, b, c), x = _NEWTON_SCHULZ, x / (x.norm() + 1e-8)
    for _ in range(5):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x
