"""jaxtrain's diffusion transformer in PyTorch."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from jaxtrain.tools.benchmark.pytorch.lm import Block, Rotation, TorchTransformer, norm
from jaxtrain.tools.benchmark.pytorch.weights import Linear, can_join, load

_DENSE = ("embed_text", "embed_time", "mix", "embed_patches", "final_modulation", "head")


class ModulatedBlock(nn.Module):
    def __init__(self, config: Any, is_joined: bool) -> None:
        super().__init__()
        self.block = Block(config, is_joined)
        self.modulation = Linear(config.d_model, 3 * config.d_model)

    def forward(self, x: Tensor, condition: Tensor, turn: Rotation, visible: Tensor) -> Tensor:
        scale, shift, gate = self.modulation(condition)[:, None].chunk(3, -1)
        h = x * (1 + scale) + shift
        return x + (1 + gate) * (self.block(h, turn, visible) - h)


class TorchDenoiser(nn.Module):
    """For examples of `(height, width, channels)`. The other arguments are `open_transformer`'s."""

    def __init__(
        self,
        config: Any,
        weights: Mapping[str, np.ndarray],
        example: Sequence[int],
        patch_size: int,
        frozen: Collection[str] = (),
        lora_scale: float = 0.0,
    ) -> None:
        super().__init__()
        is_joined, self.patch_size = can_join(weights, frozen), patch_size
        self.grid = example[0] // patch_size, example[1] // patch_size
        for name in _DENSE:
            setattr(self, name, Linear(*weights[f"{name}.kernel"].shape))
        self.embed_positions = nn.Embedding(*weights["embed_positions"].shape)
        self.text_norm, self.final_norm = norm(config, bias=False), norm(config, bias=False)
        blocks = (ModulatedBlock(config, is_joined) for _ in range(config.num_layers))
        self.blocks = nn.ModuleList(blocks)

        text_blocks = {p.split(".")[2] for p in weights if p.startswith("text_encoder.blocks.")}
        depth = len(text_blocks)
        self.text_encoder = TorchTransformer(config, is_joined, depth=depth) if depth else None

        pairs, places = np.arange(config.head_width // 2), np.indices(self.grid).reshape(2, -1)
        angles = places[pairs % 2].T / 100 ** (pairs / len(pairs))
        for name, table in {"angles": angles, "rates": np.geomspace(1, 200, 32)}.items():
            self.register_buffer(name, torch.tensor(table).float(), persistent=False)
        load(self, weights, frozen, lora_scale)

    def forward(self, x: Tensor, t: Tensor, context: Mapping[str, Tensor]) -> Tensor:
        mask = context["text_mask"]
        if self.text_encoder is None:
            text = context["text_embeddings"]
        else:
            text = self.text_encoder.hidden(context["text_tokens"])
        text = self.text_norm(self.embed_text(text)) * mask[..., None]
        pooled = text.sum(1) / mask.sum(1, keepdim=True).clamp(min=1)
        angles = t[:, None] * self.rates
        time = self.embed_time(torch.cat([angles.cos(), angles.sin()], -1))
        condition = F.silu(self.mix(F.silu(time + pooled)))

        (rows, columns), size, patches = self.grid, self.patch_size, len(self.angles)
        h = x.reshape(len(x), rows, size, columns, -1).transpose(2, 3).reshape(len(x), patches, -1)
        h = torch.cat([self.embed_patches(h) + self.embed_positions.weight, text], 1)
        visible = F.pad(mask, (patches, 0), value=True)[:, None, None]
        angles = F.pad(self.angles, (0, 0, 0, mask.shape[1]))  # Text is not rotated.
        turn = angles.cos(), angles.sin()
        for block in self.blocks:
            h = block(h, condition, turn, visible)
        scale, shift = self.final_modulation(condition)[:, None].chunk(2, -1)
        h = self.head(self.final_norm(h[:, :patches]) * (1 + scale) + shift)
        return h.reshape(len(x), rows, columns, size, -1).transpose(2, 3).reshape(x.shape)


def denoising_loss(model: TorchDenoiser, batch: Mapping[str, Tensor]) -> Tensor:
    """The mean squared error on a batch whose noise has been drawn."""
    return F.mse_loss(model(batch["noisy"], batch["t"], batch).float(), batch["target"])
