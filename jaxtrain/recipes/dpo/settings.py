"""The config of preference tuning: a language model's, with a gentler rate. Imports no JAX."""

from jaxtrain.config.schema import Config
from jaxtrain.errors import ConfigError
from jaxtrain.recipes.lm import settings as lm_settings


def configure(config: Config) -> Config:
    """Raises a ConfigError for what is wrong whatever the data holds."""
    has_rate = "lr" in config.optimizer.given()
    config = lm_settings.configure(config.with_defaults(data={"pack": False}))
    if config.data.pack or config.data.stride:
        key = "data.pack" if config.data.pack else "data.stride"
        raise ConfigError(f"With recipe dpo, each pair has a row to itself. Leave {key} out.")
    if config.model.pretrained and not has_rate:
        return config.changed(optimizer={"lr": 5e-5 if config.model.lora else 1e-6})
    return config
