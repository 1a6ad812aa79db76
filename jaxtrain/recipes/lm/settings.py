"""The config of a language model. Imports no JAX."""

from jaxtrain import Config, ModelSource, with_model_defaults


def configure(config: Config) -> Config:
    """Raises a ConfigError for what is wrong whatever the data holds."""
    return with_model_defaults(config)


def folder_config(source: ModelSource) -> Config:
    """The config that opens a model's folder that no other recipe has claimed."""
    return source.config("lm")
