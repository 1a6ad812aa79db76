"""`--torch`: the user's own PyTorch model gives the recipe's its weights, and both must agree."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
import torch
from flax import nnx

from jaxtrain.errors import ConfigError, JaxtrainError
from jaxtrain.models.lm.transformer import Transformer
from jaxtrain.models.weights import fill_state, stored_weights
from jaxtrain.pretrained.torch_files import read_weights
from jaxtrain.pretrained.torch_weights import load_torch, new_names
from jaxtrain.tools.benchmark.pytorch import own
from jaxtrain.tools.benchmark.pytorch.batches import padded
from jaxtrain.tools.benchmark.workload import OWN_WEIGHTS
from jaxtrain.training.trainer import Trainer

# Of the logits' standard deviation. Rounding in float32 stays far below it.
_TOLERANCE = 1e-3


def adopt_own_model(
    target: str, trainer: Trainer, batch: Mapping[str, np.ndarray], folder: Path
) -> dict[str, Any]:
    """Puts the weights of `target`'s model into `trainer`, and into `folder` for both sides."""
    theirs, rename = own.build(target, trainer.config)
    tensors = read_weights(dict(theirs.named_parameters(remove_duplicate=False)))
    names, model = new_names(tensors, rename), trainer.state.model
    renamed = {name: tensors[old] for old, name in names.items() if name}
    try:
        load_torch(model, _split_joined(renamed, model))
    except ConfigError as error:
        problems = str(error).rpartition("\n")[0]
        raise ConfigError(
            f"--torch {target}: {problems}\nGive the config the same sizes and options. To match "
            "names, return (model, rename) from the function, with rename as for load_torch."
        ) from None
    tokens = (padded(batch) if "segment_ids" in batch else batch)["inputs"][:2]
    _require_same_logits(target, model, theirs, tokens)

    trainer.state = fill_state(trainer.state, stored_weights(model))
    trainer.save_model(folder / OWN_WEIGHTS)
    own.save(folder, trainer.config, theirs)
    return {"library": target, "names": names, "padded": True}


def _split_joined(tensors: Mapping[str, np.ndarray], model: Any) -> dict[str, np.ndarray]:
    """A layer named `qkv` holds the rows of the built-in model's `q`, `k` and `v`."""
    split = dict(tensors)
    if isinstance(model, Transformer):
        shape = model.config
        ends = shape.head_width * np.cumsum([shape.num_heads, shape.kv_heads])
        for name in (name for name in tensors if ".qkv." in name):
            parts = zip("qkv", np.split(split.pop(name), ends), strict=True)
            split |= {name.replace(".qkv.", f".{layer}."): rows for layer, rows in parts}
    return split


def _require_same_logits(target: str, ours: Any, theirs: Any, tokens: np.ndarray) -> None:
    with torch.no_grad():
        logits = own.logits_of(theirs.eval(), torch.tensor(tokens)).float().numpy()
    with jax.default_matmul_precision("float32"):
        expected = np.asarray(nnx.jit(lambda model: model(tokens))(ours), np.float32)
    if logits.shape != expected.shape:
        raise ConfigError(
            f"--torch {target}: for tokens of {list(tokens.shape)} the model gives "
            f"{list(logits.shape)}. It must give the logits, {list(expected.shape)}."
        )
    gap = np.abs(logits - expected).max()
    if not gap <= _TOLERANCE * expected.std():
        raise JaxtrainError(
            f"The outputs differ, so nothing is timed. With the same weights, the logits of "
            f"{target} are up to {gap:.2g} from jaxtrain's, whose standard deviation is "
            f"{expected.std():.2g}. Compare what has no weights: model.activation, model.norm, "
            "model.norm_eps, model.num_heads, the positions, and attention's scale and mask."
        )
