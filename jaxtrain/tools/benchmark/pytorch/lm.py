"""jaxtrain's transformer in PyTorch, with fused attention and one product for q, k and v.

A `config` here is a `TransformerConfig`, or any object with its attributes.
"""

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from jaxtrain.tools.benchmark.pytorch.weights import Linear, can_join, load

Rotation = tuple[Tensor, Tensor]

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "swiglu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
    "relu2": lambda x: F.relu(x).square(),
}


def norm(config: Any, bias: bool) -> nn.Module:
    if config.norm == "layernorm":
        return nn.LayerNorm(config.d_model, config.norm_eps, bias=bias)
    return nn.RMSNorm(config.d_model, config.norm_eps)


def qkv_sizes(config: Any) -> list[int]:
    """The widths of the queries, the keys and the values."""
    return [n * config.head_width for n in (config.num_heads, config.kv_heads, config.kv_heads)]


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    a, b = x.chunk(2, dim=-1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], dim=-1).type_as(x)


def _frequencies(config: Any) -> Tensor:
    rates = 1 / config.rope_theta ** (torch.arange(0, config.head_width, 2) / config.head_width)
    if config.rope_scaling is None:
        return rates
    factor, low, high, length = config.rope_scaling
    share_kept = ((length * rates / (2 * torch.pi) - low) / (high - low)).clamp(0, 1)
    return torch.lerp(rates / factor, rates, share_kept)


class Block(nn.Module):
    def __init__(self, config: Any, is_joined: bool) -> None:
        super().__init__()
        self.config, self.sizes, self.is_joined = config, qkv_sizes(config), is_joined
        width, head, bias = config.d_model, config.head_width, config.bias
        self.attention_norm = norm(config, bias)
        if is_joined:
            self.qkv = Linear(width, sum(self.sizes), bias or config.qkv_bias)
        else:
            self.q, self.k, self.v = (Linear(width, n, bias or config.qkv_bias) for n in self.sizes)
        self.q_norm = nn.RMSNorm(head, config.norm_eps) if config.qk_norm else nn.Identity()
        self.k_norm = nn.RMSNorm(head, config.norm_eps) if config.qk_norm else nn.Identity()
        self.out = Linear(self.sizes[0], width, bias)
        self.mlp_norm = norm(config, bias)
        self.gate = Linear(width, config.d_ff, bias) if config.activation == "swiglu" else None
        self.up = Linear(width, config.d_ff, bias)
        self.down = Linear(config.d_ff, width, bias)
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, x: Tensor, turn: Rotation | None, visible: Tensor | None = None) -> Tensor:
        """Attention is causal unless `visible` says what each position sees."""
        config, h = self.config, self.attention_norm(x)
        if self.is_joined:
            parts = self.qkv(h).split(self.sizes, dim=-1)
        else:
            parts = self.q(h), self.k(h), self.v(h)
        q, k, v = (part.unflatten(-1, (-1, config.head_width)).transpose(1, 2) for part in parts)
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
        new_tokens: the ids whose rows adapters train.
        depth: in place of the config's `num_layers`.
    """

    def __init__(
        self, config: Any, is_joined: bool = True, new_tokens: Sequence[int] = (), depth: int = 0
    ) -> None:
        super().__init__()
        self.embed_tokens = nn.Embedding(config.vocab_size, config.d_model)
        learned = config.positions == "learned"
        self.embed_positions = nn.Embedding(config.max_len, config.d_model) if learned else None
        self.dropout = nn.Dropout(config.dropout)
        depth = depth or config.num_layers
        self.blocks = nn.ModuleList(Block(config, is_joined) for _ in range(depth))
        self.final_norm = norm(config, config.bias)
        tied = config.tie_embeddings
        self.head = None if tied else nn.Linear(config.d_model, config.vocab_size, bias=False)
        angles = torch.outer(torch.arange(config.max_len), _frequencies(config))
        self.register_buffer("cos", angles.cos(), persistent=False)
        self.register_buffer("sin", angles.sin(), persistent=False)
        self.register_buffer("new_tokens", torch.tensor(new_tokens).long(), persistent=False)

    def hidden(
        self, tokens: Tensor, segments: Tensor | None = None, positions: Tensor | None = None
    ) -> Tensor:
        """Packed rows come with `segments` and `positions`, each `[batch, length]`."""
        places = slice(tokens.shape[1]) if positions is None else positions
        x, turn, visible = F.embedding(tokens, self._table()), None, None
        if self.embed_positions is None:
            turn = self.cos[places].unsqueeze(-3), self.sin[places].unsqueeze(-3)
        else:
            x = x + self.embed_positions.weight[places]
        if segments is not None:
            visible = (segments[:, :, None] == segments[:, None]).tril()[:, None]
        x = self.dropout(x)
        for block in self.blocks:
            x = block(x, turn, visible)
        return self.final_norm(x)

    def forward(
        self, tokens: Tensor, segments: Tensor | None = None, positions: Tensor | None = None
    ) -> Tensor:
        matrix = self._table() if self.head is None else self._grown(self.head.weight, "lora_head")
        return F.linear(self.hidden(tokens, segments, positions), matrix)

    def _table(self) -> Tensor:
        return self._grown(self.embed_tokens.weight, "lora_tokens")

    def _grown(self, table: Tensor, adapter: str) -> Tensor:
        gained = getattr(self, adapter, None)
        return table if gained is None else table.index_add(0, self.new_tokens, gained)


def open_transformer(
    config: Any,
    weights: Mapping[str, np.ndarray],
    frozen: Collection[str] = (),
    lora_scale: float = 0.0,
    new_tokens: Sequence[int] = (),
) -> TorchTransformer:
    """The model with a jaxtrain `Transformer`'s weights. See `load`."""
    model = TorchTransformer(config, can_join(weights, frozen), new_tokens)
    load(model, weights, frozen, lora_scale)
    return model


def cross_entropy(logits: Tensor, batch: Mapping[str, Tensor]) -> Tensor:
    """The mean over the scored targets."""
    targets = batch["targets"].long().masked_fill(~batch["mask"], -100)
    return F.cross_entropy(logits.flatten(0, 1).float(), targets.flatten())


def language_model_loss(model: TorchTransformer, batch: Mapping[str, Tensor]) -> Tensor:
    logits = model(batch["inputs"], batch.get("segment_ids"), batch.get("positions"))
    return cross_entropy(logits, batch)
