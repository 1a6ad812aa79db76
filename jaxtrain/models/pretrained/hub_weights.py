"""Reads and writes safetensors in the layout of `transformers`, a tensor at a time."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from jax.typing import DTypeLike

from jaxtrain.errors import DataError
from jaxtrain.models.pretrained import hub, hub_config
from jaxtrain.models.pretrained.family import Tensor
from jaxtrain.models.pretrained.model_folder import HEAD, stored_shape
from jaxtrain.models.pretrained.tensor_files import (
    Place,
    find_tensors,
    finite_as,
    read_tensor,
    weight_files,
    write_tensors,
)
from jaxtrain.models.weights import Read, Weights, parameter_shapes

SHARD_BYTES = 2**30

Shapes = Mapping[str, tuple[int, ...]]


def read_folder(folder: Path) -> Weights:
    """The weights in a model's folder. Each is read from the disk when it is asked for.

    Raises:
        ConfigError: for a family or a setting that is not implemented.
        DataError: if a file is damaged, or the tensors are not those that the config describes.
    """
    source = hub.read_json(folder / "config.json")
    family = hub_config.family_named_in(source, str(folder))
    shape = stored_shape(folder, str(folder))
    shapes = parameter_shapes(shape)
    wanted = family.tensors(shapes)
    stored = find_tensors(folder, family.optional_prefix, wanted)
    if shape.tie_embeddings and HEAD in stored:  # The one table may be under either name, or both.
        [embedding] = family.tensors(["embed_tokens"])
        stored.setdefault(embedding, stored.pop(HEAD))
    kept = {name: at for name, at in stored.items() if not name.endswith(family.ignored_suffixes)}
    return Weights(shape, reader(folder, kept, wanted, shapes))


def reader(
    folder: Path, stored: Mapping[str, Place], wanted: Mapping[str, Tensor], shapes: Shapes
) -> Read:
    """Reads our parameters from the `stored` tensors, which must be just the `wanted` ones."""
    if not weight_files(folder):
        raise DataError(
            f"{folder} has no model.safetensors. Pickled weights (.bin) are never read: save the "
            "model again with save_pretrained from transformers."
        )
    missing = sorted(wanted.keys() - stored.keys())
    unused = [name for name in stored if name not in wanted]
    if missing or unused:
        problem = "lacks" if missing else "also holds"
        names = ", ".join((missing or unused)[:6])
        raise DataError(f"{folder} does not match its config.json: it {problem} {names}.")
    tensor_of = {path: name for name, tensor in wanted.items() for path in tensor.parts}

    def read(path: str) -> np.ndarray:
        parts, transposed = wanted[tensor_of[path]]
        file, name = stored[tensor_of[path]]
        value = read_tensor(file, name)
        value = value.T if transposed else value
        if value.shape != (*shapes[path][:-1], shapes[path][-1] * len(parts)):
            raise DataError(
                f"{file} holds {name} in a shape that its config.json does not describe."
            )
        return np.split(value, len(parts), axis=-1)[parts.index(path)]

    return read


def write_folder(
    folder: Path, weights: Weights, dtype: DTypeLike, extra: Mapping[str, Any] | None = None
) -> str:
    """Writes `config.json`, with `extra` keys, and the weights. Gives their `model_type`."""
    kind, family = np.dtype(dtype), hub_config.family_of(weights.shape)
    present = parameter_shapes(weights.shape)
    shapes = parameter_shapes(family.stored_shape(weights.shape))

    def read(path: str) -> np.ndarray:
        return weights.read(path) if path in present else np.zeros(shapes[path])

    write_weights(folder, family.tensors(shapes), shapes, read, kind)
    config = {**hub_config.write_shape(weights.shape), "dtype": kind.name, **(extra or {})}
    hub.write_text(folder / "config.json", json.dumps(config, indent=2))
    return family.model_type


def write_weights(
    folder: Path, tensors: Mapping[str, Tensor], shapes: Shapes, read: Read, kind: np.dtype
) -> None:
    """Writes `tensors` as safetensors. One shard, of about `SHARD_BYTES`, is held at a time."""
    sizes = {
        name: sum(math.prod(shapes[path]) for path in tensor.parts) * kind.itemsize
        for name, tensor in tensors.items()
    }
    shards = _shards(sizes)

    def joined(name: str) -> np.ndarray:
        parts, transposed = tensors[name]
        value = np.concatenate([read(path) for path in parts], -1)
        return finite_as(name, value.T if transposed else value, kind)

    files: dict[str, str] = {}
    for number, names in enumerate(shards, 1):
        file = f"model-{number:05d}-of-{len(shards):05d}" if len(shards) > 1 else "model"
        write_tensors(folder / f"{file}.safetensors", {n: joined(n) for n in names})
        files |= dict.fromkeys(names, f"{file}.safetensors")
    if len(shards) > 1:
        index = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": files}
        hub.write_text(folder / hub.INDEX, json.dumps(index, indent=2))


def _shards(sizes: Mapping[str, int]) -> list[list[str]]:
    """The tensors' names, in groups of at most `SHARD_BYTES`. A larger tensor is alone in one."""
    shards: list[list[str]] = []
    used = 0
    for name, size in sizes.items():
        if not shards or used + size > SHARD_BYTES:
            shards.append([])
            used = 0
        shards[-1].append(name)
        used += size
    return shards
