"""The config of a language model. Imports no JAX."""

from jaxtrain import Config, ModelSource, with_model_defaults


def configure(config: Config) -> Config:
    """`config` with the defaults of `model.pretrained`, after the checks that need no data."""
    return with_model_defaults(config)


def folder_config(source: ModelSource) -> Config:
    """The config that opens a model's folder that no other recipe has claimed."""
    return source.config("lm")
