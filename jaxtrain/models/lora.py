"""Low-rank adapters on a transformer's linear layers."""

import fnmatch
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from flax import nnx

from jaxtrain.errors import ConfigError
from jaxtrain.models.layers import Linear
from jaxtrain.models.lm.transformer import Transformer

ADAPTERS = ("*/lora_a", "*/lora_b")
"""The `trainable=` patterns that train the adapters alone."""


def linear_layers(model: nnx.Module) -> dict[str, Linear]:
    """A model's linear layers by path, such as `blocks/0/q`."""
    found = nnx.iter_modules(model)
    return {"/".join(map(str, path)): layer for path, layer in found if isinstance(layer, Linear)}


def add_lora(
    model: Transformer,
    key: jax.Array,
    *,
    rank: int = 8,
    alpha: float = 16,
    targets: Sequence[str] | None = None,
) -> Transformer:
    """Adds `alpha / rank * x @ lora_a @ lora_b` to chosen layers of `model`, and returns it.

    `lora_b` starts at zero, so the model's output is unchanged.

    Args:
        targets: names in a block (`q`, `k`, `v`, `out`, `gate`, `up`, `down`), or glob patterns
            over paths such as `blocks/[0-3]/q`. By default, all of them.
    """
    layers = {path: x for path, x in linear_layers(model).items() if path.startswith("blocks/")}
    names = sorted({path.rpartition("/")[2] for path in layers})
    chosen: set[str] = set()
    for target in names if targets is None else targets:
        if not (matches := fnmatch.filter(layers, target if "/" in target else f"*/{target}")):
            raise ConfigError(
                f"model.lora.targets has {target!r}, which matches no layer. Use some of "
                f"{', '.join(names)}, or a pattern such as blocks/[0-3]/q."
            )
        chosen.update(matches)
    kinds = {path.rpartition("/")[2] for path in chosen}
    if model.config.scan_layers and len(chosen) != len(kinds) * model.config.num_layers:
        raise ConfigError("model.scan_layers needs the same model.lora.targets in every block.")
    # One draw for all: on a CPU, each call of `jax.random` takes long to compile.
    sizes = {path: layers[path].kernel.shape for path in sorted(chosen)}
    noise = jax.random.uniform(key, (sum(rows for rows, _ in sizes.values()), rank), minval=-1)
    start = 0
    for path, (inputs, outputs) in sizes.items():
        layer = layers[path]
        layer.lora_a = nnx.LoRAParam(noise[start : start + inputs] * inputs**-0.5)
        layer.lora_b = nnx.LoRAParam(jnp.zeros((rank, outputs)))
        layer.lora_scale = alpha / rank
        start += inputs
    return model
