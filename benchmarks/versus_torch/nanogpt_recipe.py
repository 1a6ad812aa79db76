"""nanoGPT's CPU recipe for tiny Shakespeare, in PyTorch: `nanogpt_recipe TEXT SEED`.

Prints the loss on the held-out tenth. It evaluates once, and saves and samples nothing.
"""

import math
import sys
import types
from pathlib import Path

import numpy as np
import torch

from jaxtrain.tools.benchmark.pytorch.lm import TorchTransformer, language_model_loss
from jaxtrain.tools.benchmark.pytorch.step import make_torch_step

STEPS, WARMUP, BATCH, LENGTH, WIDTH, LAYERS = 2000, 100, 12, 64, 128, 4


def make_model(vocabulary: int) -> TorchTransformer:
    shape = types.SimpleNamespace(
        **{"vocab_size": vocabulary, "max_len": LENGTH, "d_model": WIDTH, "d_ff": 4 * WIDTH},
        **{"num_layers": LAYERS, "num_heads": 4, "kv_heads": 4, "head_width": WIDTH // 4},
        **{"positions": "learned", "norm": "layernorm", "activation": "gelu", "bias": False},
        **{"tie_embeddings": True, "qk_norm": False, "qkv_bias": False, "dropout": 0.0},
        **{"norm_eps": 1e-5, "rope_theta": 1.0, "rope_scaling": None},
    )
    model = TorchTransformer(shape)
    for name, weight in model.named_parameters():
        if weight.ndim == 2:
            is_residual = name.endswith(("out.weight", "down.weight"))
            torch.nn.init.normal_(weight, std=0.02 / (math.sqrt(2 * LAYERS) if is_residual else 1))
    return model


def windows(tokens: np.ndarray, starts: np.ndarray) -> dict[str, np.ndarray]:
    """Rows from `starts`. What runs past the end is masked."""
    places = starts[:, None] + np.arange(LENGTH + 1)
    rows = tokens[places.clip(max=len(tokens) - 1)]
    return {"inputs": rows[:, :-1], "targets": rows[:, 1:], "mask": places[:, 1:] < len(tokens)}


def rate(step: int) -> float:
    if step < WARMUP:
        return 1e-3 * (step + 1) / WARMUP
    return 1e-4 + 9e-4 * (1 + math.cos(math.pi * (step - WARMUP) / (STEPS - WARMUP))) / 2


def main(text: Path, seed: int, steps: int = STEPS) -> float:
    alphabet, tokens = np.unique(np.frombuffer(text.read_bytes(), np.uint8), return_inverse=True)
    train, held_out = np.split(tokens, [int(0.9 * len(tokens))])
    torch.manual_seed(seed)
    model, rng = make_model(len(alphabet)), np.random.default_rng(seed)
    settings = {"lr": 1e-3, "weight_decay": 0.1, "betas": (0.9, 0.99), "clip_norm": 1.0}
    step = make_torch_step(model, language_model_loss, **settings)
    for number in range(steps):
        step(windows(train, rng.integers(len(train) - LENGTH, size=BATCH)), rate(number))

    total, starts = 0.0, np.arange(0, len(held_out) - 1, LENGTH)
    with torch.inference_mode():
        for part in np.array_split(starts, -(-len(starts) // 32)):
            batch = {name: torch.from_numpy(x) for name, x in windows(held_out, part).items()}
            total += float(language_model_loss(model, batch) * batch["mask"].sum())
    return total / (len(held_out) - 1)


if __name__ == "__main__":
    print(main(Path(sys.argv[1]), int(sys.argv[2])))
