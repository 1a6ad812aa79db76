"""The config of a diffusion model, whose defaults differ from the schema's. Imports no JAX."""

from jaxtrain.config.schema import Config
from jaxtrain.recipes.origins import check_tasks, inherit_from_run
from jaxtrain.recipes.sizes import check_heads


def configure(config: Config) -> Config:
    """Raises a ConfigError for what is wrong whatever the data holds."""
    config = inherit_from_run(config).with_defaults(
        data={"batch_size": 32},
        model={"qk_norm": True},
        optimizer={"weight_decay": 0.0},
        train={"ema_decay": 0.999, "ema_warmup": True, "eval_every": 500},
        checkpoint={"every": 500},
    )
    check_tasks(config)
    check_heads(config)
    return config
