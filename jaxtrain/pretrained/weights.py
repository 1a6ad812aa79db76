"""Reads and writes safetensors in the layout of `transformers`, a tensor at a time."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from jax.typing import DTypeLike

from jaxtrain.errors import DataError
from jaxtrain.models.weights import Read, shapes_in
from jaxtrain.pretrained import hub, quantized, towers
from jaxtrain.pretrained.families import Architecture
from jaxtrain.pretrained.family import Tensor
from jaxtrain.pretrained.source import ModelSource
from jaxtrain.pretrained.tensor_files import (
    Place,
    find_tensors,
    finite_as,
    read_tensor,
    weight_files,
    write_tensors,
)

SHARD_BYTES = 2**30

Shapes = Mapping[str, tuple[int, ...]]


def read_model(source: ModelSource) -> Read:
    """The weights in a model's folder, or an adapter's base. Each is read when it is asked for.

    Raises:
        ConfigError: for a family or a setting that is not implemented.
        DataError: if a file is damaged, or the tensors are not those that the config describes.
    """
    folder, model = source.base.with_weights().folder, source.architecture
    # Without the rows that an adapter adds.
    model = model.with_shape(
        vocab_size=Architecture.read(source.files, source.name).shape.vocab_size
    )
    family, shapes = model.family, shapes_in(model.bare_model())
    wanted = family.tensors(shapes)
    stored = find_tensors(folder, family.optional_prefix, wanted)
    if model.shape.tie_embeddings and hub.HEAD in stored:  # It may have either name, or both.
        [embedding] = family.tensors([f"{model.prefix}embed_tokens"])
        stored.setdefault(embedding, stored.pop(hub.HEAD))
    spare = set(family.spare_tensors(model.shape))
    kept = {
        name: place
        for name, place in stored.items()
        if name in wanted
        or not (name.endswith(family.ignored_suffixes) or name in spare or towers.tower_of(name))
    }
    return reader(folder, kept, wanted, shapes)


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
    unused = [
        name for name in stored if name not in wanted and not name.endswith(quantized.COMPANIONS)
    ]
    if missing or unused:
        problem = "lacks" if missing else "also holds"
        names = ", ".join((missing or unused)[:6])
        raise DataError(f"{folder} does not match its config.json: it {problem} {names}.")
    tensor_of = {path: name for name, tensor in wanted.items() for path in tensor.parts}

    def read(path: str) -> np.ndarray:
        parts, transposed = wanted[tensor_of[path]]
        file, name = stored[tensor_of[path]]
        if tensor_of[path] + quantized.STATE in stored:
            value = quantized.read_matrix(stored, tensor_of[path]).T
        else:
            value = read_tensor(file, name).T if transposed else read_tensor(file, name)
        if value.shape != (*shapes[path][:-1], shapes[path][-1] * len(parts)):
            raise DataError(
                f"{file} holds {name} in a shape that its config.json does not describe."
            )
        return np.split(value, len(parts), axis=-1)[parts.index(path)]

    return read


def write_model(
    folder: Path,
    model: Architecture,
    read: Read,
    dtype: DTypeLike,
    extra: Mapping[str, Any] | None = None,
) -> None:
    """Writes the weights, and the configs, with `extra` keys in `config.json`.

    A parameter that the family stores, and that `read` has not, is zero.
    """
    kind, family = np.dtype(dtype), model.family
    shapes = shapes_in(model.with_shape(family.stored_shape(model.shape)).bare_model())
    write_weights(folder, family.tensors(shapes), shapes, or_zeros(read, model, shapes), kind)
    files = model.config_files()
    for key in ("torch_dtype", "quantization_config"):
        files["config.json"].pop(key, None)
    files["config.json"] |= {"dtype": kind.name, **(extra or {})}
    for name, content in files.items():
        hub.write_text(folder / name, json.dumps(content, indent=2))


def or_zeros(read: Read, model: Architecture, shapes: Shapes) -> Read:
    """`read`, which also gives those of `shapes` that the model lacks, as zeros."""
    present = shapes_in(model.bare_model())
    return lambda path: read(path) if path in present else np.zeros(shapes[path])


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
