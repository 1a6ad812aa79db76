"""The sizes of the transformer blocks that a config describes. Imports no JAX."""

from jaxtrain.config.schema import Config
from jaxtrain.models.transformer_config import TransformerConfig


def check_heads(config: Config) -> None:
    """The checks of the blocks' shape that need no data."""
    keys = {"d_model", "num_heads", "num_kv_heads", "head_dim", "positions"}
    TransformerConfig(1, 1, num_layers=1, d_ff=1, **config.model.model_dump(include=keys))


def mlp_width(config: Config) -> int:
    """`model.d_ff`, or its default."""
    model = config.model
    # A gated layer has three matrices, not two, so a narrower one holds as many weights.
    return model.d_ff or (3 if model.activation in ("swiglu", "geglu") else 4) * model.d_model
