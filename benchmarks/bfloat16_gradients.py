"""How far each built-in model's bfloat16 gradients are from its float32 ones, on a text's bytes.

python -m benchmarks.bfloat16_gradients TEXT [--width 128] [--layers 4] [--steps 0] [--model NAME]
"""

import argparse
import dataclasses
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import jaxtrain
from jaxtrain.core.model_def import named_leaves
from jaxtrain.models.diffusion.transformer import DiffusionTransformer

ROWS, LENGTH = 16, 1024
CAPTION = 32
GPT2 = {"positions": "learned", "norm": "layernorm", "activation": "gelu_tanh", "bias": True}
MODELS: dict[str, dict[str, Any]] = {
    "gpt2": GPT2,
    "gpt2_untied": GPT2 | {"tie_embeddings": False},
    "llama": {},
    "llama_untied": {"tie_embeddings": False, "num_kv_heads": 1},
    "qwen": {"num_kv_heads": 1, "qkv_bias": True, "qk_norm": True},
    "lora": {},
    "diffusion": {},
}


def build(name: str, width: int, layers: int, **options: Any) -> tuple[Any, Callable[..., Any]]:
    """The state and the loss of one of `MODELS`."""
    sizes = {"d_model": width, "num_heads": max(2, width // 64), "d_ff": 4 * width}
    config = jaxtrain.TransformerConfig(
        256, LENGTH, num_layers=layers, **sizes | MODELS[name] | options
    )
    key, loss_fn, trainable = jax.random.key(0), jaxtrain.language_model_loss, None
    if name == "diffusion":
        config = dataclasses.replace(config, max_len=CAPTION)
        model = DiffusionTransformer(config, key, shape=(32, 32, 1), patch_size=2, unconditional={})
        loss_fn = _denoising_loss
    else:
        model = jaxtrain.Transformer(config, key)
    if name == "lora":
        model, trainable = jaxtrain.add_lora(model, key), nnx.LoRAParam
    state = jaxtrain.TrainState.create(model, optax.adam(1e-3), trainable=trainable)
    # A matrix that starts at zero would leave those behind it without a gradient to compare.
    rng = np.random.default_rng(0)
    params = jax.tree.map(
        lambda x: x if np.any(x) else rng.normal(0, 0.02, x.shape).astype(x.dtype), state.params
    )
    return state.replace(params=params), loss_fn


def _denoising_loss(model: DiffusionTransformer, batch: Any, key: jax.Array) -> jax.Array:
    """Each row's bytes are a picture, and the first of them its caption."""
    pictures = batch["inputs"].reshape(-1, *model.shape) / 64 - 1
    caption = {"text_tokens": batch["inputs"][:, :CAPTION], "text_mask": batch["mask"][:, :CAPTION]}
    return jaxtrain.diffusion_loss(model, pictures, caption, key)


def batch_of(text: bytes, seed: int = 0) -> dict[str, np.ndarray]:
    """`ROWS` passages of `LENGTH` bytes."""
    starts = np.random.default_rng(seed).integers(len(text) - LENGTH, size=(ROWS, 1))
    rows = np.frombuffer(text, np.uint8)[starts + np.arange(LENGTH + 1)].astype(np.int32)
    return {"inputs": rows[:, :-1], "targets": rows[:, 1:], "mask": np.ones((ROWS, LENGTH), bool)}


def gradient_errors(state: Any, loss_fn: Callable[..., Any], batch: Any) -> dict[str, float]:
    """For each parameter, the norm of the gradients' difference over that of float32's."""

    def gradients(dtype: Any) -> dict[str, np.ndarray]:
        compute = functools.partial(
            jaxtrain.compute_gradients, loss_fn=loss_fn, compute_dtype=dtype
        )
        return named_leaves(jax.device_get(jax.jit(compute)(state, batch).grads))

    with jax.default_matmul_precision("float32"):
        exact = gradients(None)
    rounded = gradients(jnp.bfloat16)
    # Without rotation, a bias of the keys shifts all of a query's scores alike: its gradient is 0.
    is_rotary = state.model.config.positions == "rotary"
    return {
        path: float(np.linalg.norm(rounded[path] - grad) / np.linalg.norm(grad))
        for path, grad in exact.items()
        if is_rotary or not path.endswith("/k/bias")
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--width", type=int, default=128)
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--steps", type=int, default=0, help="float32 steps to train for first")
    parser.add_argument("--model", choices=MODELS, action="append")
    arguments = parser.parse_args()
    text = arguments.text.read_bytes()
    print("| Model | Embedding | Median | Worst | In |\n|---|---|---|---|---|")
    for name in arguments.model or MODELS:
        state, loss_fn = build(name, arguments.width, arguments.layers)
        step = jaxtrain.make_train_step(loss_fn)
        for number in range(arguments.steps):
            state, _ = step(state, batch_of(text, 1 + number))
        errors = gradient_errors(state, loss_fn, batch_of(text))
        table = next((f"{e:.2%}" for path, e in errors.items() if "embed_tokens" in path), "frozen")
        worst, median = max(errors, key=errors.__getitem__), np.median(list(errors.values()))
        print(f"| {name} | {table} | {median:.2%} | {errors[worst]:.2%} | `{worst}` |", flush=True)


if __name__ == "__main__":
    main()
