"""Reads and writes LoRA adapters in the layout of PEFT. Imports no JAX."""

import dataclasses
import json
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxtrain.errors import ConfigError, DataError
from jaxtrain.pretrained import hub, towers
from jaxtrain.pretrained.families import Architecture
from jaxtrain.pretrained.family import Tensor
from jaxtrain.pretrained.tensor_files import (
    finite_as,
    open_tensors,
    read_tensor,
    write_tensors,
)

_PEFT = "base_model.model."
_READ = (
    "r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern", "base_model_name_or_path",
    "revision", "trainable_token_indices", "lora_dropout",
    # These chose the layers, which the stored tensors show.
    "target_modules", "exclude_modules", "layers_to_transform", "layers_pattern",
    # These change no output, or only count beside an option that is refused.
    "auto_mapping", "peft_version", "inference_mode", "fan_in_fan_out", "runtime_config",
    "megatron_core", "qalora_group_size", "eva_config", "ensure_weight_tying",
)  # fmt: skip
_IMPLEMENTED: dict[str, tuple[Any, ...]] = {
    "peft_type": ("LORA",),
    "task_type": ("CAUSAL_LM", "SEQ_2_SEQ_LM", None),
    "bias": ("none",),
    # The other ways to start an adapter, such as PiSSA, change the base's weights too.
    "init_lora_weights": (True, False, "gaussian", "eva", "orthogonal"),
    "use_dora": (False,),
    "use_qalora": (False,),
    "lora_bias": (False,),
}


class Factors(NamedTuple):
    """A layer's change, `a @ b`, times its adapter's scale: `[inputs, rank]`, `[rank, outputs]`."""

    a: np.ndarray
    b: np.ndarray


@dataclasses.dataclass(frozen=True)
class Adapter:
    """The factors of each adapted layer, by its path. None has a rank above `rank`.

    `token_rows` has whole rows for the ids `new_tokens`, by the path of an embedding or a head.
    """

    rank: int
    alpha: float
    layers: Mapping[str, Factors]
    new_tokens: Sequence[int] = ()
    token_rows: Mapping[str, np.ndarray] = dataclasses.field(default_factory=dict)
    dropout: float = 0.0

    @property
    def scale(self) -> float:
        """What each product of factors is multiplied by."""
        return self.alpha / self.rank


def unused_options(folder: Path) -> dict[str, Any]:
    """The options that are unknown, but off.

    Raises:
        ConfigError: for any other option that is not implemented.
    """
    unused: dict[str, Any] = {}
    for key, value in hub.read_json(folder / hub.ADAPTER_CONFIG).items():
        if key in _READ or value in _IMPLEMENTED.get(key, (None, {}, [])):
            continue
        if value is False:
            unused[key] = value
        else:
            raise ConfigError(
                f"{folder / hub.ADAPTER_CONFIG} sets {key} to {value!r:.80}, which jaxtrain does "
                "not implement. Merge the adapter with PEFT's merge_and_unload, and give that."
            )
    return unused


def new_tokens(folder: Path) -> list[int]:
    """The ids whose whole rows an adapter holds."""
    given = hub.read_json(folder / hub.ADAPTER_CONFIG).get("trainable_token_indices") or []
    ids, *others = given.values() if isinstance(given, dict) else [given]
    are_ids = isinstance(ids, list) and all(type(n) is int and 0 <= n < 1 << 24 for n in ids)
    if not are_ids or len(set(ids)) < len(ids) or any(other != ids for other in others):
        raise ConfigError(
            f"{folder / hub.ADAPTER_CONFIG} needs the same list of distinct ids for each table in "
            "trainable_token_indices. Merge it with PEFT's merge_and_unload, and give that model."
        )
    return ids


def read_adapter(folder: Path, model: Architecture) -> Adapter:
    """The adapter in `folder`, for a base like `model`, in float32.

    Raises:
        ConfigError: for an option that is not implemented.
        DataError: if the tensors are damaged, or are more than factors and new tokens' rows.
    """
    unused_options(folder)
    options = hub.read_json(folder / hub.ADAPTER_CONFIG)
    if not (file := folder / hub.ADAPTER_WEIGHTS).exists():
        raise DataError(
            f"{folder} has no {file.name}. Pickled weights (.bin) are never read: save the "
            "adapter again with save_pretrained from PEFT."
        )
    with open_tensors(file) as tensors:
        own = {name: name.removeprefix(_PEFT) for name in tensors.keys()}  # noqa: SIM118
    if model.vision is None:
        own = {name: towers.text_name(x) for name, x in own.items() if not towers.tower_of(x)}
    stored = {_PEFT + x: name for name, x in own.items()}
    unread = set(stored)
    rank, scale = _rank_and_scale(folder, options, "")
    layers = {}
    for module, tensor in _modules(model).items():
        if not unread.issuperset(names := _factor_names(module)):
            continue
        unread -= set(names)
        a, b = (read_tensor(file, stored[name]).astype(np.float32).T for name in names)
        own_rank, own_scale = _rank_and_scale(
            folder, options, stored[names[0]].removeprefix(_PEFT).rsplit(".", 2)[0]
        )
        has_rank = a.shape[1:] == (own_rank,) == b.shape[:-1]
        if not has_rank or b.shape[1] % len(tensor.parts):
            raise DataError(f"{file} holds {module} in a shape that its config does not describe.")
        parts = np.split(b * np.float32(own_scale / scale), len(tensor.parts), axis=1)
        for path, part in zip(tensor.parts, parts, strict=True):
            # In a layer that `_joined` wrote, each part uses only its own share of the rank.
            used = part.any(axis=1) if own_rank > rank else np.full(own_rank, True)
            layers[path.removesuffix("/kernel")] = Factors(a[:, used], part[used])
    ids, rows = new_tokens(folder), {}
    for path, name in _token_tensors(model).items() if ids else ():
        if name in unread:
            unread.remove(name)
            rows[path] = read_tensor(file, stored[name]).astype(np.float32)
            if rows[path].shape != (len(ids), model.shape.d_model):
                raise DataError(
                    f"{file} holds {name} in a shape that its config does not describe."
                )
    if ids and not rows:
        raise DataError(f"{file} lacks the rows of its trainable_token_indices. Save it again.")
    if unread or not layers:
        raise DataError(
            f"{file} holds {', '.join(sorted(unread)[:4]) or 'nothing'}, but jaxtrain reads only "
            "the LoRA factors of linear layers, and the rows of new tokens. Merge the adapter with "
            "PEFT's merge_and_unload, and give that model."
        )
    rank = max(rank, *(len(factors.b) for factors in layers.values()))
    return Adapter(
        rank, round(scale * rank, 12), layers, ids, rows, options.get("lora_dropout") or 0.0
    )


def _rank_and_scale(folder: Path, options: Mapping[str, Any], module: str) -> tuple[int, float]:
    """As PEFT works them out for a module. Without one, the adapter's general values."""

    def setting(key: str, patterns_key: str) -> Any:
        patterns = options.get(patterns_key) or {}
        matching = (x for end, x in patterns.items() if re.fullmatch(rf"(.*\.)?({end})", module))
        general = options.get(key, 8)
        return next(matching, general) if module else general

    try:
        rank, alpha = setting("r", "rank_pattern"), setting("lora_alpha", "alpha_pattern")
        if not (isinstance(rank, int) and rank > 0 and 0 < alpha < math.inf):
            raise ValueError(f"the rank is {rank!r:.20} and alpha is {alpha!r:.20}")
    except (TypeError, ValueError, AttributeError, re.error) as error:
        raise ConfigError(
            f"{folder / hub.ADAPTER_CONFIG} needs numbers above 0 in r, lora_alpha, rank_pattern "
            f"and alpha_pattern ({error})."
        ) from None
    return rank, alpha / (math.sqrt(rank) if options.get("use_rslora") else rank)


def targets_of(adapter: Adapter, model: Architecture) -> list[str]:
    """The `model.lora.targets` that choose the adapter's layers."""
    groups: dict[str, list[str]] = {}
    for path in model.linear_layers():
        pattern = re.sub(r"/\d+/", "/*/", path).removeprefix("blocks/*/")
        groups.setdefault(pattern, []).append(path)
    targets = []
    for pattern, paths in groups.items():
        adapted = [path for path in paths if path in adapter.layers]
        targets += [pattern] if adapted == paths else adapted
    return targets


def write_adapter(
    folder: Path,
    adapter: Adapter,
    model: Architecture,
    base: hub.Source,
    dtype: str,
    prefix: str = "model.",
) -> None:
    """Writes what PEFT loads onto `base`, which is like `model`, or holds it under `prefix`."""

    def placed(name: str) -> str:
        return re.sub(rf"^({_PEFT})?model\.", rf"\1{prefix}", name)

    modules = {placed(module): tensor for module, tensor in _modules(model).items()}
    tensors: dict[str, np.ndarray] = {}
    ranks = {}
    for module, tensor in modules.items():
        parts = [adapter.layers.get(path.removesuffix("/kernel")) for path in tensor.parts]
        if not any(parts):
            continue
        factors = _joined(parts)
        ranks[module] = len(factors.b)
        tensors |= {name: x.T for name, x in zip(_factor_names(module), factors, strict=True)}
    tables = {}
    for path, name in _token_tensors(model).items():
        if path in adapter.token_rows:
            tables[name.split(".")[-3]] = list(adapter.new_tokens)
            tensors[placed(name)] = adapter.token_rows[path]
    tensors = {name: finite_as(name, value, dtype) for name, value in tensors.items()}
    other_ranks = {module: rank for module, rank in ranks.items() if rank != adapter.rank}
    options = {
        "peft_type": "LORA",
        "task_type": None if model.family.has_encoder else "CAUSAL_LM",
        "base_model_name_or_path": base.name,
        "revision": base.revision,
        "r": adapter.rank,
        "lora_alpha": adapter.alpha,
        "rank_pattern": other_ranks,
        "alpha_pattern": {module: adapter.scale * rank for module, rank in other_ranks.items()},
        # A tower's layers may have the same last names.
        "target_modules": _target_modules(ranks, modules) if prefix == "model." else sorted(ranks),
        "fan_in_fan_out": not any(tensor.transposed for tensor in modules.values()),
        "lora_dropout": adapter.dropout,
        "bias": "none",
        "inference_mode": True,
        **({"trainable_token_indices": tables} if tables else {}),
    }
    write_tensors(folder / hub.ADAPTER_WEIGHTS, tensors)
    hub.write_text(folder / hub.ADAPTER_CONFIG, json.dumps(options, indent=2))


def _joined(parts: list[Factors | None]) -> Factors:
    """The factors of equally wide layers that are stored side by side. Their ranks add up."""
    adapted = {place: part for place, part in enumerate(parts) if part}
    rows = []
    for place, (_, b) in adapted.items():
        before, after = place * b.shape[1], (len(parts) - 1 - place) * b.shape[1]
        rows.append(np.pad(b, ((0, 0), (before, after))))
    return Factors(np.hstack([part.a for part in adapted.values()]), np.vstack(rows))


def _target_modules(adapted: Iterable[str], modules: Iterable[str]) -> list[str]:
    """Last names, such as `q_proj`, if they choose no other module. Otherwise whole names."""
    last_names = {module.rpartition(".")[2] for module in adapted}
    chosen = {module for module in modules if module.rpartition(".")[2] in last_names}
    return sorted(last_names if chosen == set(adapted) else adapted)


def _modules(model: Architecture) -> dict[str, Tensor]:
    """PyTorch's linear modules that can have an adapter, by name."""
    tensors = model.family.tensors(f"{path}/kernel" for path in model.linear_layers())
    return {name.removesuffix(".weight"): tensor for name, tensor in tensors.items()}


def _token_tensors(model: Architecture) -> dict[str, str]:
    """PEFT's name for the new tokens' rows, by the path of the embedding and of any untied head."""
    tables = ["embed_tokens"] if model.shape.tie_embeddings else ["embed_tokens", "head/kernel"]
    tensors = model.family.tensors(model.prefix + table for table in tables)
    delta = "token_adapter.trainable_tokens_delta"
    return {
        path: f"{_PEFT}{name.removesuffix('weight')}{delta}"
        for name, ([path], _) in tensors.items()
    }


def _factor_names(module: str) -> tuple[str, str]:
    return f"{_PEFT}{module}.lora_A.weight", f"{_PEFT}{module}.lora_B.weight"
