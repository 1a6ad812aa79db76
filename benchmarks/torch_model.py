"""jaxtrain's transformer and train step in PyTorch: the baseline for results and for speed.

It uses fused attention, one product for queries, keys and values, fused AdamW, and never waits for
the device. It imports no JAX, so that a process that times it holds only PyTorch's memory.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

if TYPE_CHECKING:
    from jaxtrain.models.transformer import TransformerConfig

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "swiglu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
    "relu2": lambda x: F.relu(x).square(),
}


def _norm(config: TransformerConfig) -> nn.Module:
    if config.norm == "layernorm":
        return nn.LayerNorm(config.d_model, config.norm_eps, bias=config.bias)
    return nn.RMSNorm(config.d_model, config.norm_eps)


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    a, b = x.chunk(2, dim=-1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], dim=-1).type_as(x)


class Block(nn.Module):
    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        self.config = config
        width, head, bias = config.d_model, config.head_width, config.bias
        self.sizes = [config.num_heads * head, config.kv_heads * head, config.kv_heads * head]
        self.attention_norm = _norm(config)
        self.qkv = nn.Linear(width, sum(self.sizes), bias)
        self.q_norm = nn.RMSNorm(head, config.norm_eps) if config.qk_norm else nn.Identity()
        self.k_norm = nn.RMSNorm(head, config.norm_eps) if config.qk_norm else nn.Identity()
        self.out = nn.Linear(self.sizes[0], width, bias)
        self.mlp_norm = _norm(config)
        self.gate = nn.Linear(width, config.d_ff, bias) if config.activation == "swiglu" else None
        self.up = nn.Linear(width, config.d_ff, bias)
        self.down = nn.Linear(config.d_ff, width, bias)
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, x: Tensor, turn: tuple[Tensor, Tensor] | None) -> Tensor:
        config = self.config
        q, k, v = (
            part.unflatten(-1, (-1, config.head_width)).transpose(1, 2)
            for part in self.qkv(self.attention_norm(x)).split(self.sizes, dim=-1)
        )
        q, k = self.q_norm(q), self.k_norm(k)
        if turn is not None:
            q, k = _rotate(q, *turn), _rotate(k, *turn)
        grouped = config.kv_heads != config.num_heads
        h = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=grouped)
        x = x + self.dropout(self.out(h.transpose(1, 2).flatten(2)))

        h = self.mlp_norm(x)
        activate = ACTIVATIONS[config.activation]
        h = activate(self.up(h)) if self.gate is None else activate(self.gate(h)) * self.up(h)
        return x + self.dropout(self.down(h))


class TorchTransformer(nn.Module):
    """Maps tokens `[batch, length]` to logits.

    Args:
        config: a `TransformerConfig`, or any object with its attributes.
        weights: a jaxtrain `Transformer`'s parameters by dotted path, as in `blocks.0.q.kernel`.
    """

    def __init__(self, config: TransformerConfig, weights: Mapping[str, np.ndarray]) -> None:
        super().__init__()
        self.embed_tokens = nn.Embedding(config.vocab_size, config.d_model)
        learned = config.positions == "learned"
        self.embed_positions = nn.Embedding(config.max_len, config.d_model) if learned else None
        self.dropout = nn.Dropout(config.dropout)
        self.blocks = nn.ModuleList(Block(config) for _ in range(config.num_layers))
        self.final_norm = _norm(config)
        tied = config.tie_embeddings
        self.head = None if tied else nn.Linear(config.d_model, config.vocab_size, bias=False)
        exponents = torch.arange(0, config.head_width, 2) / config.head_width
        angles = torch.outer(torch.arange(config.max_len), 1 / config.rope_theta**exponents)
        self.register_buffer("cos", angles.cos(), persistent=False)
        self.register_buffer("sin", angles.sin(), persistent=False)
        self.load_state_dict(_state_dict(weights))

    def forward(self, tokens: Tensor) -> Tensor:
        length = tokens.shape[1]
        x, turn = self.embed_tokens(tokens), None
        if self.embed_positions is None:
            turn = self.cos[:length], self.sin[:length]
        else:
            x = x + self.embed_positions.weight[:length]
        x = self.dropout(x)
        for block in self.blocks:
            x = block(x, turn)
        return F.linear(self.final_norm(x), (self.head or self.embed_tokens).weight)


def _state_dict(weights: Mapping[str, np.ndarray]) -> dict[str, Tensor]:
    state = {}
    for path, array in weights.items():
        module, _, leaf = path.rpartition(".")
        name = f"{module or leaf}.{'bias' if leaf == 'bias' else 'weight'}"
        state[name] = torch.tensor(array.T if leaf == "kernel" else array)
    for name in [name for name in state if ".q." in name]:
        parts = [state.pop(name.replace(".q.", f".{part}.")) for part in "qkv"]
        state[name.replace(".q.", ".qkv.")] = torch.cat(parts)
    return state


def make_torch_step(
    model: TorchTransformer,
    *,
    lr: float,
    weight_decay: float,
    betas: tuple[float, float],
    clip_norm: float,
    compiled: bool = False,
) -> Callable[[Mapping[str, np.ndarray]], Tensor]:
    """A function that trains `model` on a batch and returns the mean loss. Only matrices decay."""
    parameters = list(model.parameters())
    groups = [
        {"params": [p for p in parameters if p.ndim >= 2], "weight_decay": weight_decay},
        {"params": [p for p in parameters if p.ndim < 2], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, lr=lr, betas=betas, eps=1e-8, fused=True)

    def mean_loss(inputs: Tensor, targets: Tensor, mask: Tensor) -> Tensor:
        targets = targets.long().masked_fill(~mask, -100)
        return F.cross_entropy(model(inputs).flatten(0, 1), targets.flatten())

    loss_fn = torch.compile(mean_loss) if compiled else mean_loss

    def step(batch: Mapping[str, np.ndarray]) -> Tensor:
        loss = loss_fn(*(torch.from_numpy(batch[name]) for name in ("inputs", "targets", "mask")))
        loss.backward()
        nn.utils.clip_grad_norm_(parameters, clip_norm, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step
