"""A hand-written PyTorch transformer, as the other side of a benchmark.

jaxtrain benchmark --config examples/own_torch_model.yaml --torch examples.own_torch_model:make
"""

import torch
from torch import nn
from torch.nn import functional as F


class Layer(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads = heads
        self.ln1, self.ln2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.attn_in, self.attn_out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.fc1, self.fc2 = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x):
        q, k, v = self.attn_in(self.ln1(x)).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.attn_out(attended.transpose(1, 2).flatten(2))
        return x + self.fc2(F.gelu(self.fc1(self.ln2(x))))


class MyGPT(nn.Module):
    def __init__(self, vocabulary, length, width, heads, depth):
        super().__init__()
        self.words, self.places = nn.Embedding(vocabulary, width), nn.Embedding(length, width)
        self.layers = nn.Sequential(*(Layer(width, heads) for _ in range(depth)))
        self.ln, self.output = nn.LayerNorm(width), nn.Linear(width, vocabulary, bias=False)

    def forward(self, tokens):
        x = self.words(tokens) + self.places(torch.arange(tokens.shape[1], device=tokens.device))
        return self.output(self.ln(self.layers(x)))


# What jaxtrain's transformer calls each part. `qkv` is its q, k and v as one layer.
NAMES = {
    "words": "embed_tokens",
    "places": "embed_positions",
    "layers": "blocks",
    "ln1": "attention_norm",
    "attn_in": "qkv",
    "attn_out": "out",
    "ln2": "mlp_norm",
    "fc1": "up",
    "fc2": "down",
    "ln": "final_norm",
    "output": "head",
}


def rename(name):
    return ".".join(NAMES.get(part, part) for part in name.split("."))


def make(config):
    """`config` has the sizes that the data decides, such as the vocabulary's."""
    sizes = config.model
    model = MyGPT(sizes.vocab_size, sizes.max_len, sizes.d_model, sizes.num_heads, sizes.num_layers)
    return model, rename
