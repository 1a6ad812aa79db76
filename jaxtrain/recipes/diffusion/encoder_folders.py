"""Finds the autoencoder and the text encoder that a config names. Imports no JAX or PyTorch."""

import dataclasses
import importlib.util
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

from jaxtrain.data.files.content import file_digest
from jaxtrain.errors import ConfigError
from jaxtrain.pretrained import hub
from jaxtrain.storage.cache import digest

# The key of each class's config that has an entry for each resolution.
_AUTOENCODERS = {
    "AutoencoderKL": "block_out_channels",
    "AutoencoderTiny": "encoder_block_out_channels",
    "AutoencoderDC": "encoder_block_out_channels",
}
_TEXT_ENCODERS = {
    "t5": "T5EncoderModel",
    "mt5": "MT5EncoderModel",
    "umt5": "UMT5EncoderModel",
    "clip": "CLIPTextModel",
    "clip_text_model": "CLIPTextModel",
    "siglip": "SiglipTextModel",
    "siglip_text_model": "SiglipTextModel",
}
# What `transformers` takes where a config leaves it out. T5 has no limit.
_POSITIONS = {"CLIPTextModel": 77, "SiglipTextModel": 64}

_WEIGHTS = tuple(
    f"{stem}{end}"
    for stem in ("model", "diffusion_pytorch_model")
    for end in (".safetensors", "-*.safetensors", ".safetensors.index.json")
)
_VOCABULARIES = ("tokenizer.json", "vocab.json", "spiece.model")
_TOKENIZER = (
    *_VOCABULARIES, "merges.txt", "tokenizer_config.json", "special_tokens_map.json",
    "added_tokens.json",
)  # fmt: skip


@dataclasses.dataclass(frozen=True)
class Autoencoder:
    """A `diffusers` autoencoder on the disk.

    Attributes:
        kind: its class.
        fingerprint: a hash of its files.
        channels, latent_channels: of what it takes, and of what it gives.
        factor: how many pixels lie along the side of one latent.
        size: the side of the pictures that it was made for, if it says so.
    """

    key: ClassVar[str] = "diffusion.autoencoder"
    folder: Path
    kind: str
    fingerprint: str
    channels: int
    latent_channels: int
    factor: int
    size: int | None


@dataclasses.dataclass(frozen=True)
class TextEncoder:
    """A `transformers` text encoder on the disk. It takes at most `positions` tokens."""

    key: ClassVar[str] = "diffusion.text_encoder"
    folder: Path
    kind: str
    fingerprint: str
    tokenizer_folder: Path
    positions: int | None


def find_autoencoder(name: str) -> Autoencoder:
    """The autoencoder of a hub name or a folder: its own, or a pipeline's `vae`."""
    key = Autoencoder.key
    _require(key, "diffusers")
    name, settings = _part(key, name, "vae")
    if (kind := settings.get("_class_name")) not in _AUTOENCODERS:
        raise ConfigError(
            f"{key} ({name}) is a {kind or settings.get('model_type')!r:.80}. Name one of "
            f"diffusers' {', '.join(_AUTOENCODERS)}."
        )
    folder = _with_weights(key, name)
    try:
        size = settings.get("sample_size")
        sides = set(size) if isinstance(size, list) else {size}
        return Autoencoder(
            folder,
            kind,
            _hash(folder, "config.json", *_WEIGHTS),
            channels=int(settings["in_channels"]),
            latent_channels=int(settings["latent_channels"]),
            factor=2 ** (len(settings[_AUTOENCODERS[kind]]) - 1),
            size=sides.pop() if len(sides) == 1 else None,
        )
    except (KeyError, TypeError, ValueError) as error:
        raise ConfigError(
            f"{key}: {folder / 'config.json'} has a missing or malformed key ({error}). Save the "
            "model again with save_pretrained."
        ) from None


def find_text_encoder(name: str) -> TextEncoder:
    """The text encoder of a hub name or a folder: its own, or a pipeline's `text_encoder`."""
    key = TextEncoder.key
    _require(key, "transformers")
    name, settings = _part(key, name, "text_encoder")
    if not (kind := _TEXT_ENCODERS.get(str(settings.get("model_type")))):
        found = settings.get("model_type") or settings.get("_class_name")
        raise ConfigError(f"{key} ({name}) is a {found!r:.80}. Name a T5, a CLIP or a SigLIP.")
    folder, tokenizer = _with_weights(key, name), _tokenizer_folder(key, name)
    text = settings.get("text_config") or settings
    return TextEncoder(
        folder,
        kind,
        digest([_hash(folder, "config.json", *_WEIGHTS), _hash(tokenizer, *_TOKENIZER)]),
        tokenizer,
        positions=text.get("max_position_embeddings", _POSITIONS.get(kind)),
    )


def files_of(found: Autoencoder | TextEncoder) -> list[Path]:
    """All that is read of an encoder."""
    tokenizer = (
        _files(found.tokenizer_folder, *_TOKENIZER) if isinstance(found, TextEncoder) else []
    )
    return _files(found.folder, "config.json", *_WEIGHTS) + tokenizer


def _require(key: str, library: str) -> None:
    if not all(map(importlib.util.find_spec, (library, "torch"))):
        raise ConfigError(f'{key} needs {library} and PyTorch: pip install "jaxtrain[encoders]"')


def _folder(key: str, name: str, files: tuple[str, ...]) -> Path:
    """The folder itself, or where the copies of `files` from the hub or a bucket are."""
    try:
        return hub.locate(name, files)
    except ConfigError as error:
        raise ConfigError(f"{key}: {error}") from None


def _part(key: str, name: str, subfolder: str) -> tuple[str, Mapping[str, Any]]:
    """The name and the config of the model, which in a pipeline is that of `subfolder`."""
    configs = ("config.json", "model_index.json")
    name = name.rstrip("/")
    if (_folder(key, name, configs) / "model_index.json").is_file():
        name = f"{name}/{subfolder}"
    if not (settings := hub.read_json(_folder(key, name, configs) / "config.json")):
        raise ConfigError(
            f"{key}: {name} does not exist, or has no config.json. Name a model or a pipeline, as "
            "a folder or on the hub; for a subfolder there, write OWNER/REPO/SUBFOLDER."
        )
    return name, settings


def _with_weights(key: str, name: str) -> Path:
    folder = _folder(key, name, ("config.json", *_WEIGHTS))
    if not _files(folder, *_WEIGHTS):
        raise ConfigError(
            f"{key} ({name}) has no model.safetensors or diffusion_pytorch_model.safetensors. "
            "Pickled weights (.bin) are never read: save the model again with save_pretrained."
        )
    return folder


def _tokenizer_folder(key: str, name: str) -> Path:
    """The model's own, or as in a pipeline, where `text_encoder_2` goes with `tokenizer_2`."""
    parent, last = os.path.split(name)
    places = [name]
    if last.startswith("text_encoder"):
        places.append(f"{parent}/{last.replace('text_encoder', 'tokenizer')}")
    for place in places:
        if _files(folder := _folder(key, place, _TOKENIZER), *_VOCABULARIES):
            return folder
    raise ConfigError(
        f"{key}: there is no tokenizer in {' or '.join(places)}. Save it there with "
        "save_pretrained."
    )


def _files(folder: Path, *patterns: str) -> list[Path]:
    return sorted(file for pattern in patterns for file in folder.glob(pattern))


def _hash(folder: Path, *patterns: str) -> str:
    return digest({file.name: file_digest(file) for file in _files(folder, *patterns)})
