"""Reads and writes safetensors in the layout of `transformers`, a tensor at a time."""

import dataclasses
import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from jax.typing import DTypeLike

from jaxtrain.errors import ConfigError, DataError
from jaxtrain.models.pretrained import hub, hub_config, hub_names
from jaxtrain.models.transformer_config import TransformerConfig
from jaxtrain.models.weights import Weights, parameter_shapes

SHARD_BYTES = 2**30


def read_folder(folder: Path) -> Weights:
    """The weights in a model's folder. Each is read from the disk when it is asked for.

    Raises:
        ConfigError: for a family or a setting that is not implemented.
        DataError: if a file is damaged, or the tensors are not those that the config describes.
    """
    source = hub.read_json(folder / "config.json")
    shape, family = hub_config.read_shape(source, str(folder)), source["model_type"]
    shapes = parameter_shapes(shape)
    wanted = hub_names.their_tensors(family, shapes)
    stored = _index(folder, "transformer." if family == "gpt2" else "model.", wanted)
    unused = [n for n in stored if n not in wanted and not n.endswith(hub_names.DERIVED)]
    # A tied model may store its table twice.
    unused = [name for name in unused if name != "lm_head.weight"]
    for problem, names in (
        ("lacks", sorted(wanted.keys() - stored.keys())),
        ("also holds", unused),
    ):
        if names:
            raise DataError(
                f"{folder} does not match its config.json: it {problem} {', '.join(names[:6])}."
            )
    places = {path: name for name, tensor in wanted.items() for path in tensor.parts}

    def read(path: str) -> np.ndarray:
        parts, transposed = wanted[places[path]]
        file, name = stored[places[path]]
        with _open(file) as tensors:
            kind = tensors.get_slice(name).get_dtype()
            if kind not in ("F64", "F32", "F16", "BF16"):
                raise DataError(f"{file} holds {name} as {kind}. Quantised weights cannot be read.")
            value = tensors.get_tensor(name)
        value = value.T if transposed else value
        if value.shape != (*shapes[path][:-1], shapes[path][-1] * len(parts)):
            raise DataError(
                f"{file} holds {name} in a shape that its config.json does not describe."
            )
        return np.split(value, len(parts), axis=-1)[parts.index(path)]

    return Weights(shape, read)


def _open(file: Path) -> Any:
    import safetensors

    try:
        return safetensors.safe_open(file, framework="numpy")
    except (OSError, safetensors.SafetensorError) as error:
        raise DataError(f"{file} is missing or damaged ({error}). Fetch it again.") from None


def _index(folder: Path, prefix: str, wanted: Mapping[str, Any]) -> dict[str, tuple[Path, str]]:
    """Each tensor's file and stored name. Some checkpoints leave the model's `prefix` out."""
    listed = hub.read_json(folder / hub.INDEX).get("weight_map")
    names = ["model.safetensors"] if (folder / "model.safetensors").exists() else []
    if not names and isinstance(listed, dict):
        names = sorted({Path(str(name)).name for name in listed.values()})
    if not names:
        raise DataError(
            f"{folder} has no model.safetensors. Pickled weights (.bin) are never read: save the "
            "model again with save_pretrained from transformers."
        )
    stored = {}
    for file in (folder / name for name in names):
        with _open(file) as tensors:
            for name in tensors.keys():  # noqa: SIM118 - it is no dict.
                stored[prefix + name if prefix + name in wanted else name] = (file, name)
    return stored


def write_folder(
    folder: Path, weights: Weights, dtype: DTypeLike, extra: Mapping[str, Any] | None = None
) -> str:
    """Writes `config.json`, with `extra` keys, and the weights. Gives the family they are in.

    One shard, of about `SHARD_BYTES`, is in memory at a time.
    """
    from safetensors.numpy import save_file

    kind, family = np.dtype(dtype), hub_config.family_of(weights.shape)
    own = parameter_shapes(weights.shape)
    shapes = parameter_shapes(_with_required_biases(weights.shape, family))
    tensors = hub_names.their_tensors(family, shapes)
    shards: list[list[str]] = []
    total = used = 0
    for name, tensor in tensors.items():
        size = sum(math.prod(shapes[path]) for path in tensor.parts) * kind.itemsize
        if not shards or used + size > SHARD_BYTES:
            shards.append([])
            used = 0
        shards[-1].append(name)
        total, used = total + size, used + size

    def joined(name: str) -> np.ndarray:
        parts, transposed = tensors[name]
        value = np.concatenate(
            [weights.read(p) if p in own else np.zeros(shapes[p]) for p in parts], -1
        )
        with np.errstate(over="ignore"):
            value = np.ascontiguousarray(value.T if transposed else value, kind)
        if not np.isfinite(value).all():
            raise ConfigError(f"{name} is not finite in {kind.name}. Export in float32.")
        return value

    files: dict[str, str] = {}
    for number, names in enumerate(shards, 1):
        file = f"model-{number:05d}-of-{len(shards):05d}" if shards[1:] else "model"
        save_file({n: joined(n) for n in names}, folder / f"{file}.safetensors", {"format": "pt"})
        files |= dict.fromkeys(names, f"{file}.safetensors")
    if shards[1:]:
        index = {"metadata": {"total_size": total}, "weight_map": files}
        (folder / hub.INDEX).write_text(json.dumps(index, indent=2), encoding="utf-8")
    config = {**hub_config.write_shape(weights.shape), "dtype": kind.name, **(extra or {})}
    (folder / "config.json").write_text(json.dumps(config, indent=2), encoding="utf-8")
    return family


def _with_required_biases(shape: TransformerConfig, family: str) -> TransformerConfig:
    """GPT-2 always has biases. A model without them is the same one with biases of zero."""
    return dataclasses.replace(shape, bias=True) if family == "gpt2" else shape
