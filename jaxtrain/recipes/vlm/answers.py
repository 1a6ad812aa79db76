"""The model's answers to questions about pictures."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from PIL import Image, ImageOps

from jaxtrain import (
    CaptionedSample,
    ConfigError,
    Generation,
    Prompt,
    Request,
    TextSampler,
    draw_regions,
    generate,
    regions_in,
)
from jaxtrain.recipes.vlm.features import features_of, tile_encoder

_SHOWN_SIDE, _SHOWN_QUESTION = 384, 60


class PictureSampler(TextSampler):
    """Shows the language model each prompt's pictures, as vectors among its tokens."""

    inputs = ("prompt", "images")
    usage = '--image FILE --prompt "TEXT"'
    batch_size, regroups = 8, False

    def bind(self, model: Any) -> Callable[..., Generation]:
        config = self.data.config
        encoder = functools.cache(
            lambda: tile_encoder(config, model, cached=not config.vlm.train_encoder)
        )

        def with_pictures(prompts: Sequence[Prompt], **options: Any) -> Generation:
            if not any(prompt.pictures for prompt in prompts):
                return generate(model.language, [prompt.ids for prompt in prompts], **options)
            soft = _connect(model.connector, features_of(encoder(), **self.data.tiles(prompts)))
            ids = [model.numbered(np.array(prompt.ids)).tolist() for prompt in prompts]
            return generate(model.language, ids, soft_tokens=soft, **options)

        return with_pictures

    def sample(self, prompt: Prompt, written: list[int]) -> CaptionedSample:
        """The first picture, above the start of the question and the answer."""
        answer = self.text(written)
        asked, image = prompt.text.replace("<image>", " ").strip(), None
        if prompt.pictures:
            first = Image.fromarray(_drawn(prompt, answer))
            image = np.asarray(ImageOps.pad(first, (_SHOWN_SIDE, _SHOWN_SIDE), color="white"))
        caption = f"{asked[:_SHOWN_QUESTION]} -> {answer}"
        return CaptionedSample(caption, image, text=f"{asked}\n{answer}")

    def generate(self, model: Any, request: Request) -> Iterator[Any]:
        """For the command: each answer alone, in pieces. To files, also its regions, drawn."""
        if not (request.prompt or request.images):
            raise ConfigError("Pass --image FILE, --prompt TEXT, or both.")
        prompt, bound = self.data.prompt(request.prompt, request.images), self.bind(model)
        for number in range(request.count):
            pieces = self.stream(bound, prompt, jax.random.fold_in(request.key, number))
            shown, kept = itertools.tee(_stripped(pieces))
            yield shown
            answer = "".join(kept)
            if request.to_files and prompt.pictures and "<loc_" in answer:
                yield _drawn(prompt, answer)


def _drawn(prompt: Prompt, answer: str) -> np.ndarray:
    """The first picture, with the regions that the answer has."""
    picture = prompt.pictures[0]
    regions = regions_in(answer, prompt.text, picture.size)
    return draw_regions(picture.pixels(), regions) if regions else picture.pixels()


@jax.jit
def _connect(connector: Any, features: jax.Array) -> jax.Array:
    return connector(features)


def _stripped(pieces: Iterator[str]) -> Iterator[str]:
    """Without the space that a chat template puts before an answer."""
    pieces = itertools.dropwhile(str.isspace, pieces)
    yield next(pieces, "").lstrip()
    yield from pieces
