"""Runs a `diffusers` autoencoder or a `transformers` text encoder, on NumPy arrays, in float32."""

import contextlib
import functools
import importlib
import multiprocessing
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from jaxtrain.errors import ConfigError, one_line
from jaxtrain.recipes.diffusion.encoder_folders import Autoencoder, TextEncoder


class Encoded(NamedTuple):
    """An array for each input, and how many of the inputs were cut."""

    arrays: Sequence[np.ndarray]
    cut: int = 0


Runner = Callable[..., Any]
"""`run(function, *arguments)` calls one of this module's functions, and adds the device."""


@contextlib.contextmanager
def running_on(card: int | None) -> Iterator[Runner]:
    """On a GPU, or with None on the CPU. What was loaded is gone afterwards."""
    if card is None:
        try:
            yield lambda function, *arguments: function(*arguments, "cpu")
        finally:
            _model.cache_clear()
            _tokenizer.cache_clear()
        return
    # PyTorch gives all of a card's memory back only when its process ends.
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, initializer=_end_with_parent) as pool:
        yield lambda *call: pool.submit(_on_card, card, *call).result()


def _end_with_parent() -> None:
    def watch(parent: Any) -> None:
        parent.join()
        os._exit(1)

    threading.Thread(target=watch, args=[multiprocessing.parent_process()], daemon=True).start()


def _on_card(card: int, function: Callable[..., Any], *arguments: Any) -> Any:
    import torch

    try:
        return function(*arguments, f"cuda:{card}" if torch.cuda.is_available() else "cpu")
    except torch.OutOfMemoryError:
        raise ConfigError(
            "The encoder does not fit on the card beside JAX. Run the command once with "
            "XLA_PYTHON_CLIENT_PREALLOCATE=false; what it encodes is kept."
        ) from None


def encode_pictures(autoencoder: Autoencoder, pictures: np.ndarray, device: str) -> Encoded:
    """From uint8 `[n, height, width, channels]` to each posterior's mean and standard deviation.

    They are stacked as `[2, h, w, latent_channels]`, shifted and scaled as a denoiser takes them.
    """
    import torch

    model = _model(autoencoder, device)
    with torch.inference_mode():
        output = model.encode(torch.tensor(pictures, device=device).permute(0, 3, 1, 2) / 127.5 - 1)
    if posterior := getattr(output, "latent_dist", None):
        mean, std = posterior.mean, posterior.std
    else:
        mean, std = output[0], torch.zeros_like(output[0])
    mean, std = (x.permute(0, 2, 3, 1).cpu().numpy() for x in (mean, std))
    shift, scale = _shift_and_scale(model.config)
    return Encoded(list(np.stack([(mean - shift) * scale, std * scale], 1)))


def decode_latents(autoencoder: Autoencoder, latents: np.ndarray, device: str) -> np.ndarray:
    """From a denoiser's `[n, h, w, latent_channels]` to `[n, height, width, channels]`, -1 to 1."""
    import torch

    model = _model(autoencoder, device)
    shift, scale = _shift_and_scale(model.config)
    unscaled = torch.tensor(latents / scale + shift, device=device).permute(0, 3, 1, 2)
    with torch.inference_mode():  # One at a time: a large picture's activations take gigabytes.
        pictures = torch.cat([model.decode(one[None]).sample for one in unscaled])
    return pictures.permute(0, 2, 3, 1).cpu().numpy()


def _shift_and_scale(settings: Any) -> tuple[np.ndarray, np.ndarray]:
    """A denoiser takes `(latents - shift) * scale`. Each is one number, or one for each channel."""
    shift = settings.get("latents_mean") or settings.get("shift_factor") or 0
    scale = settings["scaling_factor"] / np.asarray(settings.get("latents_std") or 1)
    return np.asarray(shift, np.float32), np.asarray(scale, np.float32)


def encode_texts(encoder: TextEncoder, limit: int, texts: Sequence[str], device: str) -> Encoded:
    """The last hidden states of each text's own tokens, `[at most limit, width]`."""
    import torch

    model, tokenizer = _model(encoder, device), _tokenizer(encoder)
    cut = sum(len(ids) > limit for ids in tokenizer(list(texts), verbose=False)["input_ids"])
    rows = tokenizer(list(texts), truncation=True, max_length=limit)["input_ids"]
    # SigLIP was trained on rows of one length, and saw their padding.
    sees_padding = encoder.kind == "SiglipTextModel"
    width = encoder.positions if sees_padding else max(1, *map(len, rows))
    ids = torch.full((len(rows), width), tokenizer.pad_token_id or 0)
    mask = torch.zeros_like(ids)
    for number, row in enumerate(rows):
        ids[number, : len(row)], mask[number, : len(row)] = torch.tensor(row), 1
    with torch.inference_mode():
        output = model(ids.to(device), attention_mask=None if sees_padding else mask.to(device))
    states = output.last_hidden_state.cpu().numpy()
    return Encoded([state[: len(row)] for state, row in zip(states, rows, strict=True)], cut)


@functools.lru_cache(1)
def _model(encoder: Autoencoder | TextEncoder, device: str) -> Any:
    """The class is named by us and not by the folder, so none of the folder's code can run."""
    is_text = isinstance(encoder, TextEncoder)
    with _opening(encoder, "transformers" if is_text else "diffusers") as library:
        model, report = getattr(library, encoder.kind).from_pretrained(
            encoder.folder, use_safetensors=True, local_files_only=True, output_loading_info=True
        )
    if missing := sorted(report["missing_keys"]):  # They would be left random.
        raise ConfigError(
            f"{encoder.key}: {encoder.folder} does not match its config.json: it lacks "
            f"{', '.join(missing[:6])}."
        )
    return model.float().to(device).eval()


@functools.lru_cache(1)
def _tokenizer(encoder: TextEncoder) -> Any:
    with _opening(encoder, "transformers") as library:
        return library.AutoTokenizer.from_pretrained(
            encoder.tokenizer_folder, trust_remote_code=False, local_files_only=True
        )


@contextlib.contextmanager
def _opening(encoder: Autoencoder | TextEncoder, name: str) -> Iterator[Any]:
    """The library, which meanwhile draws no bar, and does not list a decoder's unused weights."""
    library = importlib.import_module(name)
    output = library.utils.logging
    verbosity, had_bars = output.get_verbosity(), output.is_progress_bar_enabled()
    output.set_verbosity_error()
    output.disable_progress_bar()
    try:
        yield library
    except Exception as error:  # Its type depends on which file is wrong, and on the version.
        raise ConfigError(
            f"{encoder.key}: {name} cannot open {encoder.folder}: {one_line(str(error)):.400}"
        ) from error
    finally:
        output.set_verbosity(verbosity)
        if had_bars:
            output.enable_progress_bar()
