"""jaxtrain's diffusion transformer in PyTorch, for latents with precomputed text embeddings."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from benchmarks.versus_torch.torch_lm import Block, norm, state_dict

_PATCH = 2


class ModulatedBlock(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        self.block = Block(config)
        self.modulation = nn.Linear(config.d_model, 3 * config.d_model)

    def forward(self, x: Tensor, condition: Tensor, turn: tuple, visible: Tensor) -> Tensor:
        scale, shift, gate = self.modulation(condition)[:, None].chunk(3, -1)
        h = x * (1 + scale) + shift
        return x + (1 + gate) * (self.block(h, turn, visible) - h)


class TorchDenoiser(nn.Module):
    """For square latents in patches of 2. The arguments are as for `TorchTransformer`."""

    def __init__(self, config: Any, weights: Mapping[str, np.ndarray]) -> None:
        super().__init__()
        width, patches = config.d_model, len(weights["embed_positions"])
        for name in (
            "embed_text",
            "embed_time",
            "mix",
            "embed_patches",
            "final_modulation",
            "head",
        ):
            setattr(self, name, nn.Linear(*weights[f"{name}.kernel"].shape))
        self.embed_positions = nn.Embedding(patches, width)
        self.text_norm, self.final_norm = norm(config), norm(config)
        self.blocks = nn.ModuleList(ModulatedBlock(config) for _ in range(config.num_layers))

        self.side, pairs = int(patches**0.5), np.arange(config.head_width // 2)
        places = np.indices((self.side, self.side)).reshape(2, -1)
        places = np.pad(places, [(0, 0), (0, config.max_len)])
        angles = places[pairs % 2].T / 100 ** (pairs / len(pairs))
        tables = {"cos": np.cos(angles), "sin": np.sin(angles), "rates": np.geomspace(1, 200, 32)}
        for name, table in tables.items():
            self.register_buffer(name, torch.tensor(table).float(), persistent=False)
        self.load_state_dict(state_dict(weights))

    def forward(self, x: Tensor, t: Tensor, text: Tensor, mask: Tensor) -> Tensor:
        text = self.text_norm(self.embed_text(text)) * mask[..., None]
        pooled = text.sum(1) / mask.sum(1, keepdim=True).clamp(min=1)
        angles = t[:, None] * self.rates
        time = self.embed_time(torch.cat([angles.cos(), angles.sin()], -1))
        condition = F.silu(self.mix(F.silu(time + pooled)))

        rows, side = len(x), self.side
        h = x.reshape(rows, side, _PATCH, side, -1).transpose(2, 3).reshape(rows, side**2, -1)
        h = torch.cat([self.embed_patches(h) + self.embed_positions.weight, text], 1)
        visible = F.pad(mask, (side**2, 0), value=True)[:, None, None]
        for block in self.blocks:
            h = block(h, condition, (self.cos, self.sin), visible)
        scale, shift = self.final_modulation(condition)[:, None].chunk(2, -1)
        h = self.head(self.final_norm(h[:, : side**2]) * (1 + scale) + shift)
        return h.reshape(rows, side, side, _PATCH, -1).transpose(2, 3).reshape(x.shape)


def flow_loss(
    model: TorchDenoiser, batch: Mapping[str, Tensor], caption_dropout: float = 0.0
) -> Tensor:
    """Flow matching at logit-normal times. A batch may bring its own `t` and `noise`."""
    x, mask = batch["latents"], batch["text_mask"]
    t = batch["t"] if "t" in batch else torch.randn(len(x), device=x.device).sigmoid()
    noise = batch["noise"] if "noise" in batch else torch.randn_like(x)
    if caption_dropout:
        mask = mask & (torch.rand(len(x), 1, device=x.device) >= caption_dropout)
    noisy = x.lerp(noise, t[:, None, None, None])
    return F.mse_loss(model(noisy, t, batch["text_embeddings"], mask).float(), noise - x)
