"""Writes a trainer's model, settings and batches in a form that needs no JAX."""

import dataclasses
import json
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import nnx

import jaxtrain
from jaxtrain.cli.cpu import usable_cores
from jaxtrain.config.sources import read_stored
from jaxtrain.recipes.assembly import compute_dtype


def named_weights(model: nnx.Module) -> dict[str, np.ndarray]:
    """The parameters by dotted path, as the PyTorch models take them."""
    flat = nnx.to_flat_state(nnx.state(model, nnx.Param))
    return {".".join(map(str, path)): np.array(value[...]) for path, value in flat}


def describe(config: Any) -> dict[str, Any]:
    """A `TransformerConfig` as plain values."""
    derived = {"kv_heads": config.kv_heads, "head_width": config.head_width}
    return dataclasses.asdict(config) | derived


def product_size() -> int:
    """The side of the square matrices whose product measures the machine."""
    return 2048 if jax.default_backend() == "cpu" else 8192


def fixed_noise(batch: Any) -> dict[str, Any]:
    """A time and a noise for each row that are a function of the row, and so the same anywhere."""
    return {
        "t": abs(batch["latents"][:, 0, 0, 0]) % 1,
        "noise": batch["latents"][:, ::-1, ::-1, ::-1],
    }


def fixed_noise_loss(model: Any, batch: Any, key: jax.Array) -> jax.Array:
    """The flow-matching loss at `fixed_noise`."""
    x, (t, noise) = batch["latents"], fixed_noise(batch).values()
    predicted = model(x + t[:, None, None, None] * (noise - x), t, batch)
    return ((predicted - (noise - x)) ** 2).mean((1, 2, 3))


def export(trainer: jaxtrain.Trainer, folder: Path) -> None:
    """Writes `job.json`, `weights.npz` and `batches/`. A diffusion trainer gets the fixed noise."""
    config, model = read_stored(trainer.run_dir), trainer.state.model
    weights, dtype = named_weights(model), compute_dtype(config)
    np.savez(folder / "weights.npz", **weights)

    batches = [trainer.loader.batch(step) for step in range(trainer.total_steps)]
    if is_diffusion := config.recipe == "diffusion":
        batches = [batch | fixed_noise(batch) for batch in batches]
        options = {"mesh": trainer.mesh, "compute_dtype": dtype, "per_row": True}
        trainer.train_step = jaxtrain.make_train_step(fixed_noise_loss, **options)
    (folder / "batches").mkdir()
    for name in batches[0].keys() - {"task_id"}:
        np.save(folder / "batches" / name, np.stack([batch[name] for batch in batches]))

    # Model FLOPs: products that need not be done, above the diagonal or twice, do not count.
    shape, length = model.config, config.data.seq_len
    in_blocks = sum(w.size for name, w in weights.items() if "kernel" in name and _by_token(name))
    if is_diffusion:
        length = len(weights["embed_positions"]) + shape.max_len
    seen, head = (length, 0) if is_diffusion else (length / 2, shape.vocab_size)
    per_token = in_blocks + shape.d_model * (head + 2 * shape.num_layers * seen)
    tokens = config.data.batch_size * length

    settings = {"lr", "weight_decay", "betas", "clip_norm", "decay_on"}
    step = config.optimizer.model_dump(include=settings)
    job = {
        "model": describe(shape),
        "step": step | {"ema_decay": config.train.ema_decay, "bfloat16": dtype is not None},
        "caption_dropout": config.diffusion.caption_dropout,
        "platform": jax.default_backend(),
        "device": jax.devices()[0].device_kind,
        "cores": usable_cores(),
        "product_size": product_size(),
        "tokens": tokens,
        "flops": 6 * per_token * tokens,
    }
    (folder / "job.json").write_text(json.dumps(job))


def _by_token(name: str) -> bool:
    return name.startswith("blocks.") and "modulation" not in name
