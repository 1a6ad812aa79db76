"""Writes a trainer's model, settings and batches to the job's folder, in a form that needs no JAX.

`job.json` begins with what the command was told, and `export` adds what only a run can know.
"""

import dataclasses
import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxtrain.core.compile import TrainStep
from jaxtrain.core.model_def import named_leaves
from jaxtrain.core.state import TrainState
from jaxtrain.errors import ConfigError
from jaxtrain.models.diffusion.transformer import DiffusionTransformer
from jaxtrain.models.lm.transformer import Transformer
from jaxtrain.models.weights import shapes_in
from jaxtrain.recipes.assembly import compute_dtype
from jaxtrain.tools.benchmark import denoising, models
from jaxtrain.tools.benchmark.own_model import adopt_own_model
from jaxtrain.tools.benchmark.workload import LONGEST_TURN, steps_needed
from jaxtrain.tools.checks.environment import processor_name
from jaxtrain.training.callbacks.diagnostics import known_peak_tflops
from jaxtrain.training.trainer import Trainer

Batch = dict[str, np.ndarray]

_LANGUAGE = {"inputs", "targets", "mask", "segment_ids", "positions"}
_OPTIMIZER = {"name", "lr", "weight_decay", "decay_on", "clip_norm", "betas", "eps", "momentum"}
# A rough guess is enough to make a turn last about a second.
_FLOPS_A_SECOND = {"cpu": 1e11, "gpu": 1e14}


def export(trainer: Trainer, folder: Path) -> list[Batch]:
    """Writes the model and `batches/`, and completes `job.json`. Gives those batches."""
    file = folder / "job.json"
    job, config, model = json.loads(file.read_text()), trainer.config, trainer.state.model
    first, platform = trainer.loader.batch(0), jax.default_backend()
    is_denoiser = isinstance(model, DiffusionTransformer)
    _require_counterpart(model, first, platform, has_own_model=bool(job["torch"]))

    if config.model.lora and config.model.lora.dropout:
        raise ConfigError(
            "PyTorch's side has no dropout in its adapters. Set model.lora.dropout=0."
        )

    length = _denoiser_length(model) if is_denoiser else first["inputs"].shape[1]
    tokens = config.data.batch_size * length
    guess = 6 * tokens * sum(trainer.state.sizes().values()) / _FLOPS_A_SECOND[platform]
    turn = job["turn"] or min(math.ceil(1 / guess), LONGEST_TURN)
    count = steps_needed(job["check_steps"], turn, job["rounds"])
    batches = [_batch(trainer, model, step) for step in range(count)]
    (folder / "batches").mkdir()
    for name in batches[0]:
        np.save(folder / "batches" / name, np.stack([batch[name] for batch in batches]))

    is_bfloat16 = compute_dtype(config) == jax.numpy.bfloat16
    if job["torch"]:
        job |= adopt_own_model(job["torch"], trainer, batches[0], folder)
    elif models.fits_transformers(config, model, job["dropout"]) and not job["hand_written"]:
        job |= models.for_transformers(config, model, folder, is_bfloat16)
    else:
        job |= models.for_hand_written(trainer.state, folder)

    microbatches = getattr(trainer.train_step, "accumulation", 1)
    is_built_in = isinstance(model, Transformer | DiffusionTransformer)
    device = jax.devices()[0].device_kind
    cores = f"{job['cores']} core{'' if job['cores'] == 1 else 's'} of {processor_name()}"
    job |= {
        "turn": turn,
        "shape": _describe(model.config) if is_built_in else None,
        "is_random": is_denoiser or job["dropout"] > 0,
        "optimizer": config.optimizer.model_dump(include=_OPTIMIZER),
        "ema_decay": config.train.ema_decay,
        # A CPU's microbatches are jaxtrain's own tuning. An accelerator's are what fits.
        "accumulation": (config.train.accumulation or 1) if platform == "cpu" else microbatches,
        "bfloat16": is_bfloat16,
        "tf32": config.train.precision == "tf32",
        "platform": platform,
        "machine": cores if platform == "cpu" else device,
        # The side of the square matrices whose product measures the machine.
        "product_size": 2048 if platform == "cpu" else 8192,
        "peak_tflops": known_peak_tflops(device) if is_bfloat16 else None,
        "tokens": tokens,
        "targets": None if is_denoiser else [int(batch["mask"].sum()) for batch in batches],
        "flops": tokens * _flops_per_token(trainer.state, length) if is_built_in else None,
    }
    file.write_text(json.dumps(job))
    return batches


def _require_counterpart(
    model: Any, batch: Mapping[str, Any], platform: str, *, has_own_model: bool
) -> None:
    if platform not in _FLOPS_A_SECOND:
        raise ConfigError(f"The PyTorch side runs on a CPU or a GPU, and this is a {platform}.")
    if isinstance(model, DiffusionTransformer):
        if has_own_model:
            raise ConfigError("--torch takes a language model. For diffusion, leave it out.")
        return
    columns = batch.keys() - {"task_id"} if isinstance(batch, Mapping) else set()
    if not {"inputs", "targets"} <= columns <= _LANGUAGE or batch["inputs"].ndim != 2:
        raise ConfigError(
            "This recipe has no PyTorch side. The benchmark takes the diffusion transformer, and "
            "language models whose batches are inputs and targets of [rows, length]."
        )
    if not has_own_model and not isinstance(model, Transformer):
        raise ConfigError(
            f"The recipe's model is a {type(model).__name__}, which has no PyTorch side here. "
            "Give yours with --torch MODULE:FUNCTION."
        )


def _batch(trainer: Trainer, model: Any, step: int) -> Batch:
    batch = {name: x for name, x in trainer.loader.batch(step).items() if name != "task_id"}
    if isinstance(model, DiffusionTransformer):
        assert isinstance(trainer.train_step, TrainStep)
        loss_fn, key = trainer.train_step.loss_fn, jax.random.key(step)
        return jax.device_get(denoising.with_noise(loss_fn, model, batch, key))
    return batch | {"mask": np.asarray(batch.get("mask", batch["targets"] >= 0), bool)}


def _describe(shape: Any) -> dict[str, Any]:
    """A `TransformerConfig` as plain values."""
    return dataclasses.asdict(shape) | {"kv_heads": shape.kv_heads, "head_width": shape.head_width}


def _denoiser_length(model: DiffusionTransformer) -> int:
    return len(model.embed_positions[...]) + model.config.max_len


def _flops_per_token(state: TrainState, length: int) -> float:
    """Model FLOPs: products above the diagonal, done twice or for a frozen weight do not count."""
    shape, trained = state.model.config, named_leaves(state.params)
    in_blocks = sum(
        (6 if name in trained else 4) * math.prod(sizes)
        for name, sizes in (
            shapes_in(state.model) | {n: x.shape for n, x in trained.items()}
        ).items()
        if name.startswith("blocks/") and len(sizes) == 2 and "modulation" not in name
    )
    if isinstance(state.model, DiffusionTransformer):
        return in_blocks + 12 * shape.d_model * shape.num_layers * length
    head = (6 if "embed_tokens" in trained else 4) * shape.d_model * shape.vocab_size
    return in_blocks + head + 6 * shape.d_model * shape.num_layers * length
