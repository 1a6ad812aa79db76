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
from jaxtrain.config.schema import Config
from jaxtrain.config.sources import read_stored
from jaxtrain.core.model_def import named_leaves
from jaxtrain.errors import ConfigError
from jaxtrain.models.lora import adapted_layers
from jaxtrain.models.pretrained import hub
from jaxtrain.models.pretrained.adapter import Adapter, Factors, write_adapter
from jaxtrain.models.pretrained.hub_config import OWN_FAMILY, family_of
from jaxtrain.models.pretrained.hub_weights import write_folder
from jaxtrain.models.pretrained.model_folder import is_adapter_folder
from jaxtrain.models.weights import Weights, stored_weights
from jaxtrain.recipes.assembly import compute_dtype
from jaxtrain.recipes.origins import folder_of
from jaxtrain.training.callbacks.diagnostics import known_peak_tflops
from jaxtrain.training.run_folder import is_run


def named_weights(model: nnx.Module) -> dict[str, np.ndarray]:
    """The parameters by dotted path, as the PyTorch models take them."""
    flat = nnx.to_flat_state(nnx.state(model, nnx.Param))
    return {".".join(map(str, path)): np.array(value[...]) for path, value in flat}


def describe(config: Any) -> dict[str, Any]:
    """A `TransformerConfig` as plain values."""
    derived = {"kv_heads": config.kv_heads, "head_width": config.head_width}
    return dataclasses.asdict(config) | derived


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


def fixed_noise_step(trainer: jaxtrain.Trainer) -> Any:
    """For a diffusion trainer, a step that draws no noise. Otherwise None."""
    config = read_stored(trainer.run_dir)
    if config.recipe != "diffusion":
        return None
    options = {"mesh": trainer.mesh, "compute_dtype": compute_dtype(config), "per_row": True}
    return jaxtrain.make_train_step(fixed_noise_loss, **options)


def export(trainer: jaxtrain.Trainer, folder: Path) -> None:
    """Writes the weights and `batches/`, and adds to `job.json`."""
    config, model = read_stored(trainer.run_dir), trainer.state.model
    _require_twin(config)
    is_bfloat16 = compute_dtype(config) == jax.numpy.bfloat16

    batches = [trainer.loader.batch(step) for step in range(trainer.total_steps)]
    if is_diffusion := config.recipe == "diffusion":
        batches = [batch | fixed_noise(batch) for batch in batches]
    (folder / "batches").mkdir()
    for name in batches[0].keys() - {"task_id"}:
        np.save(folder / "batches" / name, np.stack([batch[name] for batch in batches]))

    pretrained, library = None, "PyTorch"
    # The PyTorch model written here knows neither adapters nor packed rows.
    if not is_diffusion and (
        config.model.pretrained or config.model.lora or "segment_ids" in batches[0]
    ):
        pretrained = {
            "base": str(_base_folder(config, model, folder / "base")),
            "adapter": config.model.lora and str(_write_adapter(config, model, folder / "adapter")),
            "dtype": "bfloat16" if config.model.frozen_dtype and is_bfloat16 else "float32",
        }
        library = "transformers with PEFT" if config.model.lora else "transformers"
    else:
        np.savez(folder / "weights.npz", **named_weights(model))

    length = config.data.seq_len
    if is_diffusion:
        length = len(model.embed_positions[...]) + model.config.max_len
    tokens, device = config.data.batch_size * length, jax.devices()[0].device_kind
    settings = {"lr", "weight_decay", "betas", "eps", "clip_norm", "decay_on"}
    step = config.optimizer.model_dump(include=settings)
    job = {
        "recipe": config.recipe,
        "library": library,
        "pretrained": pretrained,
        "model": describe(model.config),
        "step": step | {"ema_decay": config.train.ema_decay, "bfloat16": is_bfloat16},
        "caption_dropout": config.diffusion.caption_dropout,
        "platform": jax.default_backend(),
        "device": device,
        "cores": usable_cores(),
        # The side of the square matrices whose product measures the machine.
        "product_size": 2048 if jax.default_backend() == "cpu" else 8192,
        "peak_tflops": known_peak_tflops(device) if is_bfloat16 else None,
        "tokens": tokens,
        "targets": None if is_diffusion else [int(batch["mask"].sum()) for batch in batches],
        "flops": tokens * _flops_per_token(trainer.state, length, is_diffusion),
    }
    file = folder / "job.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | job))


def _require_twin(config: Config) -> None:
    if config.recipe not in ("lm", "diffusion"):
        raise ConfigError(f"The recipe {config.recipe} has no PyTorch side. Use lm or diffusion.")
    if config.optimizer.name != "adamw":
        raise ConfigError("The PyTorch side trains with AdamW. Add optimizer.name=adamw.")
    if config.model.freeze:
        raise ConfigError("The PyTorch side knows no model.freeze. Add model.freeze=[].")


def _base_folder(config: Config, model: Any, spare: Path) -> Path:
    """A folder that `transformers` opens: the one that the run read, if it holds these weights."""
    if family_of(model.config).model_type == OWN_FAMILY:
        raise ConfigError(
            "Adapters, packed rows and pretrained models are compared with transformers, which has "
            "no class for this model. Give it the shape of a Llama, a Qwen or GPT-2."
        )
    if config.model.pretrained and not config.model.frozen_dtype:
        source = folder_of(config.model.pretrained, weights=True)
        if not is_run(source) and not is_adapter_folder(source):
            return source
    spare.mkdir()
    weights = Weights(model.config, stored_weights(model))
    write_folder(spare, weights, config.model.frozen_dtype or "float32")
    return spare


def _write_adapter(config: Config, model: Any, folder: Path) -> Path:
    """The adapters as they start, for PEFT."""
    lora, read = config.model.lora, stored_weights(model)
    layers = {p: Factors(read(f"{p}/lora_a"), read(f"{p}/lora_b")) for p in adapted_layers(model)}
    folder.mkdir()
    adapter = Adapter(lora.rank, lora.alpha, layers)
    write_adapter(folder, adapter, model.config, hub.Source(""), "float32")
    return folder


def _flops_per_token(state: jaxtrain.TrainState, length: int, is_diffusion: bool) -> float:
    """Model FLOPs: products above the diagonal, done twice or for a frozen weight do not count."""
    shape, trained = state.model.config, named_leaves(state.params)
    in_blocks = sum(
        (6 if name in trained else 4) * weight.size
        for name, weight in (trained | named_leaves(state.frozen)).items()
        if name.startswith("blocks/") and weight.ndim == 2 and "modulation" not in name
    )
    if is_diffusion:
        return in_blocks + 12 * shape.d_model * shape.num_layers * length
    head = (6 if "embed_tokens" in trained else 4) * shape.d_model * shape.vocab_size
    return in_blocks + head + 6 * shape.d_model * shape.num_layers * length
