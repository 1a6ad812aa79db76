"""Samples of a diffusion run: from prompts or embeddings to images or latents."""

import dataclasses
import functools
import logging
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxtrain.config.schema import Config
from jaxtrain.config.targets import import_target
from jaxtrain.data.images.latent_files import read_embeddings
from jaxtrain.data.tokenizer.tokenizer import Tokenizer
from jaxtrain.errors import ConfigError, DataError
from jaxtrain.models.diffusion.objective import guided_sample
from jaxtrain.models.diffusion.transformer import DiffusionTransformer
from jaxtrain.models.weights import on_host
from jaxtrain.recipes.diffusion.captions import caption_context, caption_length, tell_of_cut
from jaxtrain.recipes.diffusion.encoder_folders import (
    Autoencoder,
    TextEncoder,
    find_autoencoder,
    find_text_encoder,
)
from jaxtrain.recipes.diffusion.encoders import decode_latents, running_on
from jaxtrain.recipes.diffusion.model import DataSizes, contexts, objective
from jaxtrain.recipes.diffusion.shards import prompt_shards
from jaxtrain.recipes.recipe import Request
from jaxtrain.training.callbacks.sample_grid import CaptionedSample

logger = logging.getLogger(__name__)

Prompt = str | Mapping[str, Any]
"""A text, or a row with `text_embeddings [length, width]` and `text_mask [length]`."""

_MOST_AT_ONCE = 16


@dataclasses.dataclass(frozen=True)
class Sampler:
    """The `sample_fn` of a diffusion run. A sample's noise depends on the key and its number."""

    config: Config
    sizes: DataSizes
    tokenizer: Tokenizer | None

    @property
    def inputs(self) -> tuple[str, ...]:
        """The options of `jaxtrain generate` that it takes."""
        return ("prompt", "embeddings") if self.sizes.is_ready_made else ("prompt",)

    @property
    def usage(self) -> str:
        """An example of them."""
        return (
            "--embeddings FILE" if self.sizes.is_ready_made else '--prompt "TEXT"'
        ) + " --out drawn"

    def generate(self, model: DiffusionTransformer, request: Request) -> list[CaptionedSample]:
        """Yields the samples that `jaxtrain generate` asks for."""
        request.require_files()
        prompts = self._prompts(request.prompt, request.embeddings)
        self.check()
        repeated = [prompt for prompt in prompts for _ in range(request.count)]
        samples = self(model, repeated, request.key)
        if self.sizes.is_ready_made and not self.config.samples.decoder:
            logger.info("The samples are latents. For PNGs too, pass --decoder module:function.")
        return samples

    def _prompts(self, text: str, embeddings: str | None) -> Sequence[Prompt]:
        """`text`, or the rows of the file `embeddings`, or else the prompts of the training."""
        if embeddings is None:
            stored = self.config.samples.prompts or list(dict.fromkeys(self.sizes.prompts))
            if not text and not stored:
                raise ConfigError(
                    "Pass --embeddings FILE, or --prompt TEXT with an --encoder."
                    if self.sizes.is_ready_made
                    else "This model has no prompts of its own. Pass --prompt TEXT."
                )
            return [text] if text else stored
        found = read_embeddings(embeddings, (self.sizes.text_length, self.sizes.text_width or 0))
        return [
            {"text_embeddings": vectors, "text_mask": mask, "row": row}
            for row, (vectors, mask) in enumerate(zip(*found, strict=True))
        ]

    def check(self, prompts: Sequence[Prompt] = ()) -> None:
        """Raises now what sampling would raise for the prompts, or for a function's name."""
        if self.config.samples.guidance_scale != 1 and not self.config.diffusion.caption_dropout:
            logger.warning(
                "With diffusion.caption_dropout 0 the model never learns what guidance contrasts "
                "with. Raise it, or set samples.guidance_scale to 1."
            )
        if self.sizes.is_ready_made and self.config.samples.decoder:
            import_target(self.config.samples.decoder, "samples.decoder")
        if prompts:
            self._context(prompts)

    @functools.cached_property
    def _autoencoder(self) -> Autoencoder:
        found = find_autoencoder(str(self.config.diffusion.autoencoder))
        if found.latent_channels != self.sizes.shape[2]:
            raise ConfigError(
                f"{found.key} has latents of {found.latent_channels} channels, but the model's "
                f"have {self.sizes.shape[2]}. Put back the one that it was trained with."
            )
        warn_if_other(found.key, found.fingerprint, self.sizes.autoencoder)
        return found

    @functools.cached_property
    def _text_encoder(self) -> TextEncoder:
        found = find_text_encoder(str(self.config.diffusion.text_encoder))
        warn_if_other(found.key, found.fingerprint, self.sizes.text_encoder)
        return found

    def __call__(
        self, model: DiffusionTransformer, prompts: Sequence[Prompt], key: jax.Array
    ) -> list[CaptionedSample]:
        settings, context = self.config.samples, self._context(prompts)
        autoencoder = self._autoencoder if self.sizes.autoencoder else None
        size = min(len(prompts), _MOST_AT_ONCE)
        captions = [
            prompt if isinstance(prompt, str) else f"embedding {prompt.get('row', number)}"
            for number, prompt in enumerate(prompts)
        ]
        parts = []
        for start in range(0, len(prompts), size):
            # The last part is filled up, so that there is one shape to compile.
            numbers = np.arange(start, start + size).clip(max=len(prompts) - 1)
            x = _sample(
                model,
                {name: rows[numbers] for name, rows in context.items()},
                np.asarray(jax.random.key_data(key)),
                numbers,
                whole=bool(self.sizes.text_encoder),
                steps=settings.steps,
                guidance_scale=settings.guidance_scale,
                clip=None if self.sizes.is_latent else 1.0,
                **objective(self.config),
            )
            parts.append((captions[start : start + size], on_host(x)[: len(prompts) - start]))
        if autoencoder:
            with running_on(None) as run:  # The card is the training's.
                parts = [(texts, run(decode_latents, autoencoder, x)) for texts, x in parts]
        return [sample for part in parts for sample in self._finished(*part)]

    def _may_cut(self, texts: Sequence[str]) -> bool:
        """Only a run's own prompts are cut, and only if its captions were."""
        own = {*self.sizes.prompts, *(self.config.samples.prompts or ())}
        return self.config.data.truncate and own.issuperset(texts)

    def _context(self, prompts: Sequence[Any]) -> dict[str, np.ndarray]:
        sizes = self.sizes
        if sizes.text_width is None:
            if self.tokenizer is None:
                raise ConfigError(f"{self.config.run_dir} has lost its tokenizer.json. Restore it.")
            texts = list(dict.fromkeys(prompts))
            caption_length(self.tokenizer, texts, sizes.text_length, may_cut=self._may_cut(texts))
            return caption_context(self.tokenizer, prompts, sizes.text_length)
        if sizes.text_encoder:
            embeddings, mask = self._embedded(prompts)
        elif isinstance(prompts[0], str):
            embeddings, mask = self._encoded(prompts)
        else:
            embeddings = np.stack([row["text_embeddings"] for row in prompts])
            mask = np.stack([row["text_mask"] for row in prompts])
        if embeddings.shape[2] != sizes.text_width:
            raise DataError(
                f"The prompts' embeddings have width {embeddings.shape[2]}, but the model takes "
                f"{sizes.text_width}. Use the text encoder that made the training data."
            )
        if sizes.is_ready_made and mask[:, sizes.text_length :].any():
            tell_of_cut("The embeddings", sizes.text_length, self.config.purpose != "load")
        return {"text_embeddings": embeddings, "text_mask": mask.astype(bool)}

    def _embedded(self, prompts: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        """By the run's text encoder, which is loaded only for prompts that the cache lacks."""
        limit = self.config.data.seq_len or 0
        numbers = {text: number for number, text in enumerate(dict.fromkeys(prompts))}
        with running_on(None) as run:
            shards = prompt_shards(run, self._text_encoder, limit, list(numbers))
        if shards.cut:
            tell_of_cut(f"{shards.cut} prompt(s)", limit, self._may_cut(prompts))
        rows = shards.padded([numbers[text] for text in prompts], shards.longest)
        return rows["text_embeddings"], rows["text_mask"]

    def _encoded(self, prompts: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        if (target := self.config.samples.encoder) is None:
            raise ConfigError(
                "This model takes text embeddings, so a prompt needs the function that makes them. "
                "Name it as module:function in samples.encoder, or in generate's --encoder."
            )
        result = import_target(target, "samples.encoder")(list(prompts))
        has_mask = isinstance(result, tuple) and len(result) == 2
        embeddings = _as_array(result[0] if has_mask else result, "samples.encoder")
        mask = (
            _as_array(result[1], "samples.encoder") if has_mask else np.ones(embeddings.shape[:2])
        )
        if embeddings.ndim != 3 or mask.shape != embeddings.shape[:2] or len(mask) != len(prompts):
            raise DataError(
                f"samples.encoder gave shape {embeddings.shape}, with a mask of {mask.shape}, for "
                f"{len(prompts)} prompts. Return [prompts, length, width], or a tuple of that and "
                "a mask [prompts, length]."
            )
        return embeddings, mask

    def _finished(self, captions: list[str], x: np.ndarray) -> list[CaptionedSample]:
        if not self.sizes.is_ready_made:
            return list(map(CaptionedSample, captions, _pixels(x)))
        latents = x / self.sizes.latent_scale
        latents = np.moveaxis(latents, -1, 1) if self.sizes.channels_first else latents
        images: Any = [None] * len(x)
        if target := self.config.samples.decoder:
            # A copy, because the user's function may change it in place.
            images = _decoded(import_target(target, "samples.decoder")(latents.copy()), len(x))
        return list(map(CaptionedSample, captions, images, latents))


def warn_if_other(key: str, found: str | None, trained_with: str | None) -> None:
    """Compares the fingerprints of an encoder. Another one may be a better decoder, or a slip."""
    if found != trained_with:
        logger.warning("%s does not have the files that the model was trained with.", key)


@functools.partial(
    jax.jit, static_argnames=("whole", "prediction", "schedule", "steps", "guidance_scale", "clip")
)
def _sample(
    model: DiffusionTransformer,
    context: Any,
    key_data: jax.Array,
    numbers: jax.Array,
    whole: bool,
    **options: Any,
) -> jax.Array:
    key = jax.random.wrap_key_data(key_data)
    noise = jax.vmap(lambda n: jax.random.normal(jax.random.fold_in(key, n), model.shape))(numbers)
    context, unconditional = contexts(model, context, whole=whole)
    return guided_sample(model, noise, context, unconditional=unconditional, **options)


def _decoded(result: Any, count: int) -> np.ndarray:
    """A decoder's images as uint8 `[count, height, width, 1 or 3]`."""
    given = _as_array(result, "samples.decoder")
    images = given[..., None] if given.ndim == 3 else given
    if images.ndim == 4 and images.shape[-1] not in (1, 3):
        images = np.moveaxis(images, 1, -1)
    is_known = images.dtype in (np.uint8, np.float32)
    if images.ndim != 4 or len(images) != count or images.shape[-1] not in (1, 3) or not is_known:
        raise DataError(
            f"samples.decoder gave {given.dtype} of shape {given.shape} for {count} latents. "
            "Return an image for each, with 1 or 3 channels: uint8, or floats from -1 to 1."
        )
    return images if images.dtype == np.uint8 else _pixels(images)


def _as_array(value: Any, key: str) -> np.ndarray:
    """Whole numbers as they are, and any other numbers as float32."""
    if hasattr(value, "detach"):  # A PyTorch tensor, on any device and in any precision.
        value = (value.float() if value.is_floating_point() else value).detach().cpu()
    try:
        array = np.asarray(value)
        return array if array.dtype.kind in "iub" else array.astype(np.float32)
    except (TypeError, ValueError):
        raise DataError(f"{key} gave a {type(value).__name__}. Return an array.") from None


def _pixels(x: np.ndarray) -> np.ndarray:
    return np.rint((np.nan_to_num(x).clip(-1, 1) + 1) * 127.5).astype(np.uint8)
