"""The config of a diffusion model, whose defaults differ from the schema's. Imports no JAX."""

from typing import Any

from jaxtrain.config.schema import Config, Model, Tokenizer
from jaxtrain.errors import ConfigError
from jaxtrain.pretrained import hub
from jaxtrain.pretrained.source import ModelSource
from jaxtrain.recipes.diffusion.encoder_folders import find_autoencoder, find_text_encoder
from jaxtrain.recipes.diffusion.export_config import (
    SIZES_FILE,
    described,
    exported_config,
    is_export,
)
from jaxtrain.recipes.origins import (
    check_tasks,
    inherit_from_run,
    pretrained_source,
    with_pretrained_keys,
)
from jaxtrain.recipes.run_files import recorded_config
from jaxtrain.recipes.sizes import check_heads

_LONGEST_CAPTION = 77  # CLIP's limit. Every token joins the patches in attention.


def configure(config: Config) -> Config:
    """`config` with this recipe's defaults, after the checks that need no data."""
    config = _inherited(config).with_defaults(
        data={"batch_size": 32},
        model={"qk_norm": True},
        optimizer={"weight_decay": 0.0},
        train={"ema_decay": 0.999, "ema_warmup": True, "eval_every": 500},
        checkpoint={"every": 500},
    )
    check_tasks(config)
    check_heads(config)
    if config.purpose != "load" and config.diffusion.autoencoder:
        config = _for_autoencoder(config, config.diffusion.autoencoder)
    if config.purpose != "load" and config.diffusion.text_encoder:
        config = _for_text_encoder(config, config.diffusion.text_encoder)
    return config


def folder_config(source: ModelSource) -> Config | None:
    """The config of an exported diffusion model; None for any other folder."""
    return exported_config(source.folder, source.name) if is_export(source.folder) else None


def _inherited(config: Config) -> Config:
    """`config` with what `model.pretrained` brings, unless it asks for what does not fit."""
    config = inherit_from_run(config)  # This also restores a run's lost files.
    if (source := pretrained_source(config)) is None:
        return config
    folder = source.folder
    if source.is_run and (folder / SIZES_FILE).exists():
        theirs = recorded_config(folder)
    elif is_export(folder):
        theirs = exported_config(folder, source.name)
        config = with_pretrained_keys(config, {"model": described(theirs)["model"]})
    else:
        raise ConfigError(
            f"model.pretrained ({folder}) is no diffusion run or export. Name one that is."
        )
    model_keys: dict[str, Any] = {
        "diffusion": theirs.diffusion.model_dump(exclude={"caption_dropout"}),
        "data": theirs.data.model_dump(include={"image_size", "seq_len"}),
    }
    config = config.with_defaults(**model_keys)
    for key in ("prediction", "schedule"):
        if (value := getattr(theirs.diffusion, key)) != getattr(config.diffusion, key):
            raise ConfigError(f"model.pretrained needs diffusion.{key}={value or 'null'}. Set it.")
    sizes = hub.read_json(folder / SIZES_FILE) or hub.read_json(folder / "config.json")["sizes"]
    scale = {"latent_scale": sizes.get("latent_scale", 1.0)}
    tasks = {n: t.model_copy(update=scale | t.given()) for n, t in config.data.tasks.items()}
    return config.changed(data={"tasks": tasks})


def _for_autoencoder(config: Config, name: str) -> Config:
    """`config` with the size and the channels of the pictures that the autoencoder takes."""
    autoencoder = find_autoencoder(name)
    if "image_size" not in config.data.given() and not autoencoder.size:
        raise ConfigError(
            f"diffusion.autoencoder ({name}) names no one size for its pictures. Set "
            f"data.image_size, to a multiple of {autoencoder.factor}."
        )
    defaults = {"image_size": autoencoder.size, "channels": autoencoder.channels}
    config = config.with_defaults(data=defaults)
    size, factor = config.data.image_size, autoencoder.factor
    if size % factor:
        raise ConfigError(
            f"data.image_size is {size}, but diffusion.autoencoder shrinks each side {factor} "
            f"times. Use a multiple of that, such as {max(1, round(size / factor)) * factor}."
        )
    if autoencoder.channels not in (1, 3):
        raise ConfigError(
            f"diffusion.autoencoder takes {autoencoder.channels} channels. Name one for grey or "
            "colour pictures."
        )
    if config.data.channels != autoencoder.channels:
        raise ConfigError(
            f"data.channels is {config.data.channels}, but diffusion.autoencoder takes "
            f"{autoencoder.channels}. Leave that key out."
        )
    return config


def _for_text_encoder(config: Config, name: str) -> Config:
    """`config` with the most tokens that a caption may have."""
    positions = find_text_encoder(name).positions
    if (
        config.tokenizer.model_dump() != Tokenizer().model_dump()
        or config.model.text_layers != Model().text_layers
    ):
        raise ConfigError(
            "diffusion.text_encoder brings its own tokenizer and layers. Leave the tokenizer keys "
            "and model.text_layers out."
        )
    limit = config.data.seq_len or min(_LONGEST_CAPTION, positions or _LONGEST_CAPTION)
    if not 3 <= limit <= (positions or limit):  # Up to two tokens mark the ends.
        most = f" to {positions}" if positions else " or more"
        raise ConfigError(f"data.seq_len is {limit}, but diffusion.text_encoder takes 3{most}.")
    return config.changed(data={"seq_len": limit})
