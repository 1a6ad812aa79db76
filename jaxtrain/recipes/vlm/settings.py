"""The config of a vision-language fine-tune. Imports no JAX."""

from typing import Any

from jaxtrain import Config, ConfigError, ModelSource, with_model_defaults

_DEFAULTS: dict[str, Any] = {
    "data": {"pack": False},
    "train": {"exact_match": 50},
    "samples": {"format": "chat", "temperature": 0},
}


def configure(config: Config) -> Config:
    """`config` with this recipe's defaults, after the checks that need no data."""
    if config.samples.format not in ("chat", None):
        raise ConfigError("With recipe vlm, every prompt is a chat. Leave the format out.")
    if names := [name for name, task in config.data.tasks.items() if task.ignore_image]:
        raise ConfigError(
            f"Recipe vlm shows each picture. Leave {f'data.tasks.{names[0]}.ignore_image'!r} out, "
            "or train on the text alone with recipe lm."
        )
    return with_model_defaults(config.with_defaults(**_DEFAULTS), pictures=True)


def folder_config(source: ModelSource) -> Config | None:
    """The config that opens a model's folder, if that model sees pictures."""
    return source.config("vlm").with_defaults(**_DEFAULTS) if source.has_vision else None
