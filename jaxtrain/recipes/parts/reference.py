"""The model as it was at step 0, kept inside the model as frozen parameters.

`model.reference` holds the first values of the trained parameters and of no others, so under LoRA
it is as small as the adapters. Being frozen, it is stored once in a run and comes back on a resume.
"""

import dataclasses
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx

from jaxtrain.core.state import TrainState
from jaxtrain.core.target import shapes_of
from jaxtrain.errors import ConfigError
from jaxtrain.models.layers import AdapterDropout
from jaxtrain.recipes.building import with_adapters
from jaxtrain.recipes.recipe import Recipe


def with_reference(recipe: Recipe) -> Recipe:
    """A `text_recipe`, with the config's adapters, whose model keeps itself as it was at step 0.

    A loss gets that model with `reference_of`. Only the trained parameters are held twice, as the
    frozen `model.reference`, and an export leaves them out.
    """
    config, fill = recipe.config, recipe.pretrained_fn
    if config is None or fill is None:
        raise ConfigError("with_reference needs a recipe that has a config and a pretrained_fn.")
    plain = with_adapters(config, recipe)

    @functools.cache
    def plain_state() -> TrainState:
        """The bare shapes of a state without a reference."""
        options: dict[str, Any] = {"trainable": plain.trainable, "freeze": config.model.freeze}
        return shapes_of(
            lambda: TrainState.create(
                plain.init_model(jax.random.key(0)), optax.identity(), **options
            )
        )

    @functools.cache
    def trained() -> set[str]:
        return set(_by_name(plain_state().params))

    def init_model(key: jax.Array) -> Any:
        model = plain.init_model(key)
        kept = {name: x for name, x in _variables(model).items() if name in trained()}
        model.reference = nnx.Dict(nnx.clone(kept))
        return model

    def pretrained_fn(state: TrainState, source: str) -> TrainState:
        frozen = dict(state.frozen)
        dtypes = {name: array.dtype for name, array in frozen.pop("reference").items()}
        bare = state.replace(frozen=frozen, model_def=plain_state().model_def)
        filled = fill(bare, source)
        first = {name: jnp.array(x, dtypes[name]) for name, x in _by_name(filled.params).items()}
        frozen = filled.frozen | {"reference": first}
        return filled.replace(frozen=frozen, model_def=state.model_def)

    return dataclasses.replace(
        plain,
        init_model=init_model,
        trainable=lambda path: not path.startswith("reference/") and _name(path) in trained(),
        pretrained_fn=pretrained_fn,
        export_fn=plain.export_fn and functools.partial(_export, plain.export_fn),
        export_adapter_fn=plain.export_adapter_fn
        and functools.partial(_export, plain.export_adapter_fn),
    )


def reference_of(model: Any) -> Any:
    """The model of step 0, in a recipe `with_reference`. It shares every frozen array."""
    reference = _without_reference(model)
    variables = _variables(reference)
    for name, first in model.reference.items():
        variables[name].set_value(first[...])
    for _, module in nnx.iter_modules(reference):
        if isinstance(module, AdapterDropout):
            module.eval()
    return reference


def _without_reference(model: Any) -> Any:
    plain = nnx.clone(model)
    del plain.reference
    return plain


def _export(export_fn: Callable[..., str], model: Any, folder: Path, dtype: str) -> str:
    return export_fn(_without_reference(model), folder, dtype)


def _name(path: str) -> str:
    """A parameter's name in the reference: its path with dots, which no `lora` pattern matches."""
    return path.replace("/", ".")


def _by_name(tree: Any) -> dict[str, Any]:
    flat = nnx.traversals.flatten_mapping(tree)
    return {".".join(map(str, path)): leaf for path, leaf in flat.items()}


def _variables(model: nnx.Module) -> dict[str, nnx.Param]:
    found = nnx.iter_graph(model)
    return {".".join(map(str, path)): x for path, x in found if isinstance(x, nnx.Param)}
