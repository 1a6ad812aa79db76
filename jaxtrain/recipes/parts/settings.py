"""What a config takes from the model that it starts from. Imports no JAX."""

from jaxtrain.config.schema import Config
from jaxtrain.config.sources import resolve
from jaxtrain.data.tokenizer.new_tokens import spelled_out
from jaxtrain.errors import ConfigError
from jaxtrain.pretrained.adapter import read_adapter, targets_of
from jaxtrain.pretrained.source import ModelSource
from jaxtrain.recipes.origins import (
    check_tasks,
    has_own_weights,
    pretrained_source,
    run_keys,
    with_open_rows,
    with_pretrained_keys,
)
from jaxtrain.recipes.sizes import check_heads


def with_model_defaults(config: Config, *, pictures: bool = False) -> Config:
    """`config` with the shape, the row length, any adapters and the rate of `model.pretrained`.

    `prepare` does this too. Call it first to see those keys, or to set defaults that depend on
    them. It needs neither data nor a device.

    Args:
        pictures: whether the model is one that sees pictures.

    Raises:
        ConfigError: for what is wrong whatever the data holds.
    """
    config = with_open_rows(config)
    if source := pretrained_source(config):
        try:
            keys = run_keys(source.folder) if source.is_run else source.config_keys()
            _check_vision(source, pictures)
            config = _with_adapter(config, source) if source.is_adapter else config
        except ConfigError as error:
            reason = str(error).removeprefix("model.pretrained: ")
            raise ConfigError(f"model.pretrained: {reason}") from None
        config = with_pretrained_keys(config, keys)
        if config.model.lora and (wide := source.wide_layers) is not None:
            config = config.with_defaults(model={"frozen_dtype": "nf4"})
            if config.model.frozen_dtype == "nf4":
                config = config.with_defaults(model={"keep_wide": wide})
    elif pictures and not has_own_weights(config):
        raise ConfigError(
            "A model that sees pictures is tuned, not trained from scratch. Set model.pretrained, "
            "such as to HuggingFaceTB/SmolVLM-256M-Instruct."
        )
    spelled_out(config.tokenizer.add)
    check_tasks(config)
    check_heads(config)
    return config


def _check_vision(source: ModelSource, pictures: bool) -> None:
    if source.has_vision and not pictures:
        raise ConfigError(f"{source.name} sees pictures. To train it, set recipe=vlm.")
    if pictures and not source.has_vision:
        raise ConfigError(
            f"{source.name} sees no pictures. Name a model that does, such as "
            "HuggingFaceTB/SmolVLM-256M-Instruct."
        )


def _with_adapter(config: Config, source: ModelSource) -> Config:
    """`config` with the `model.lora` of an adapter. Setting it to null merges the adapter."""
    given = config.model.lora.model_dump(exclude_unset=True) if config.model.lora else {}
    if "lora" in config.model.model_fields_set and config.model.lora is None:
        return config
    adapter = read_adapter(source.folder, source.architecture)
    sizes = {"rank": adapter.rank, "alpha": adapter.alpha}
    for key, value in sizes.items():
        if given.get(key, value) != value:
            raise ConfigError(
                f"the adapter's {key} is {value}, but model.lora.{key} is {given[key]}. Leave that "
                "key out, or set model.lora=null to merge the adapter and train every weight."
            )
    targets = targets_of(adapter, source.architecture)
    if any(target.startswith("encoder/") for target in targets):
        config = config.with_defaults(vlm={"train_encoder": True})
    own = sizes | {"targets": targets, "dropout": adapter.dropout}
    return config.changed(model={"lora": resolve({"model": {"lora": own | given}}).model.lora})
