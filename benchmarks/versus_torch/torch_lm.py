"""jaxtrain's transformer in PyTorch: the baseline for results and for speed.

It uses fused attention and one product for queries, keys and values. It imports no JAX, so that a
process that times it holds only PyTorch's memory.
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
    from jaxtrain.models.lm.transformer import TransformerConfig

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "swiglu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
    "relu2": lambda x: F.relu(x).square(),
}


def norm(config: TransformerConfig) -> nn.Module:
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
        self.attention_norm = norm(config)
        self.qkv = nn.Linear(width, sum(self.sizes), bias)
        self.q_norm = nn.RMSNorm(head, config.norm_eps) if config.qk_norm else nn.Identity()
        self.k_norm = nn.RMSNorm(head, config.norm_eps) if config.qk_norm else nn.Identity()
        self.out = nn.Linear(self.sizes[0], width, bias)
        self.mlp_norm = norm(config)
        self.gate = nn.Linear(width, config.d_ff, bias) if config.activation == "swiglu" else None
        self.up = nn.Linear(width, config.d_ff, bias)
        self.down = nn.Linear(config.d_ff, width, bias)
        self.dropout = nn.Dropout(config.dropout)

    def forward(
        self, x: Tensor, turn: tuple[Tensor, Tensor] | None, visible: Tensor | None = None
    ) -> Tensor:
        """Attention is causal unless `visible` says what each position sees."""
        config = self.config
        q, k, v = (
            part.unflatten(-1, (-1, config.head_width)).transpose(1, 2)
            for part in self.qkv(self.attention_norm(x)).split(self.sizes, dim=-1)
        )
        q, k = self.q_norm(q), self.k_norm(k)
        if turn is not None:
            q, k = _rotate(q, *turn), _rotate(k, *turn)
        grouped = config.kv_heads != config.num_heads
        h = F.scaled_dot_product_attention(
            q, k, v, visible, is_causal=visible is None, enable_gqa=grouped
        )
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

    def __init__(
        self, config: TransformerConfig, weights: Mapping[str, np.ndarray] | None = None
    ) -> None:
        super().__init__()
        self.embed_tokens = nn.Embedding(config.vocab_size, config.d_model)
        learned = config.positions == "learned"
        self.embed_positions = nn.Embedding(config.max_len, config.d_model) if learned else None
        self.dropout = nn.Dropout(config.dropout)
        self.blocks = nn.ModuleList(Block(config) for _ in range(config.num_layers))
        self.final_norm = norm(config)
        tied = config.tie_embeddings
        self.head = None if tied else nn.Linear(config.d_model, config.vocab_size, bias=False)
        exponents = torch.arange(0, config.head_width, 2) / config.head_width
        angles = torch.outer(torch.arange(config.max_len), 1 / config.rope_theta**exponents)
        self.register_buffer("cos", angles.cos(), persistent=False)
        self.register_buffer("sin", angles.sin(), persistent=False)
        if weights is not None:
            self.load_state_dict(state_dict(weights))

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


def state_dict(weights: Mapping[str, np.ndarray]) -> dict[str, Tensor]:
    """jaxtrain's parameters, by dotted path, under the names and layouts used here."""
    state = {}
    for path, array in weights.items():
        module, _, leaf = path.rpartition(".")
        name = f"{module or leaf}.{'bias' if leaf == 'bias' else 'weight'}"
        state[name] = torch.tensor(array.T if leaf == "kernel" else array)
    for name in [name for name in state if ".q." in name]:
        parts = [state.pop(name.replace(".q.", f".{part}.")) for part in "qkv"]
        state[name.replace(".q.", ".qkv.")] = torch.cat(parts)
    return state


def language_model_loss(model: TorchTransformer, batch: Mapping[str, Tensor]) -> Tensor:
    """The mean over the scored targets."""
    targets = batch["targets"].long().masked_fill(~batch["mask"], -100)
    return F.cross_entropy(model(batch["inputs"]).flatten(0, 1), targets.flatten())
