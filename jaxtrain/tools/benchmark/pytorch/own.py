"""The user's own model, from the function that `--torch` names."""

import inspect
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from jaxtrain.config.schema import Config
from jaxtrain.config.targets import import_target
from jaxtrain.errors import ConfigError
from jaxtrain.tools.benchmark.pytorch.lm import cross_entropy


def build(target: str, config: Config) -> tuple[nn.Module, Any]:
    """The model, on the CPU, and its `rename`. The function gets `config` if it takes anything."""
    function = import_target(target, "--torch")
    torch.manual_seed(config.seed)
    parameters = inspect.signature(function).parameters.values()
    first = next(iter(parameters), None)
    wants_config = first and (first.default is first.empty or first.name == "config")
    made = function(config) if wants_config else function()
    model, rename = made if isinstance(made, tuple) and len(made) == 2 else (made, None)
    if not isinstance(model, nn.Module):
        raise ConfigError(
            f"--torch {target} returned a {type(model).__name__}. It must return a "
            "torch.nn.Module, or (module, rename)."
        )
    return model.cpu(), rename


def save(folder: Path, config: Config, model: nn.Module) -> None:
    """Keeps what `reopen` needs to build the very same model."""
    (folder / "config.json").write_text(config.model_dump_json(), "utf-8")
    torch.save(model.state_dict(), folder / "own.pt")


def reopen(target: str, folder: Path) -> nn.Module:
    model, _ = build(target, Config.model_validate_json((folder / "config.json").read_bytes()))
    model.load_state_dict(torch.load(folder / "own.pt", weights_only=True))
    return model


def logits_of(model: nn.Module, tokens: Tensor) -> Tensor:
    """A model may give the logits alone, first in a tuple, or as an attribute."""
    output = model(tokens.long())
    return output[0] if isinstance(output, tuple) else getattr(output, "logits", output)


def own_loss(model: nn.Module, batch: Mapping[str, Tensor]) -> Tensor:
    return cross_entropy(logits_of(model, batch["inputs"]), batch)
