"""Which keys belong to which built-in recipe, so that none is ignored without a word."""

import functools
from typing import Any

from jaxtrain.config.schema import Config, Task

_LANGUAGE = """
    data.stride data.pack data.tasks.NAME.pad_id data.tasks.NAME.dtype data.tasks.NAME.fields
    data.tasks.NAME.task_field data.tasks.NAME.task_weights data.tasks.NAME.skip_bad
    data.tasks.NAME.ignore_image model.vocab_size model.max_len model.positions
    model.tie_embeddings model.rope_theta model.rope_scaling train.exact_match samples.format
    samples.max_new_tokens samples.temperature samples.top_k samples.top_p
"""
_PIXELS = "data.image_size model.text_layers"
_CAPTIONS = (
    "data.seq_len data.tasks.NAME.encoding tokenizer.kind tokenizer.vocab_size tokenizer.path"
)
_LATENTS = "samples.decoder samples.encoder"
_DIFFUSION = """
    model.patch_size diffusion.prediction diffusion.schedule diffusion.caption_dropout
    samples.guidance_scale samples.steps data.channels data.tasks.NAME.layout
    data.tasks.NAME.latent_scale data.tasks.NAME.unconditional
"""
_UNUSED_BY = {
    "recipe: lm": f"{_DIFFUSION} {_PIXELS} {_LATENTS}",
    "recipe: diffusion": _LANGUAGE,
    "images": _LATENTS,
    "latents": f"{_PIXELS} {_CAPTIONS}",
}


def unused_keys(config: Config, subject: str) -> list[str]:
    """The keys that differ from their defaults, though they mean nothing to `subject`.

    `subject` is `recipe: NAME`, or the data of a diffusion run: `images` or `latents`.
    """
    defaults, plain_task = Config(recipe=config.recipe), Task(path="-")
    unused = []
    for key in _UNUSED_BY.get(subject, "").split():
        if (name := key.removeprefix("data.tasks.NAME.")) != key:
            unused += [
                f"data.tasks.{task_name}.{name}"
                for task_name, task in config.data.tasks.items()
                if getattr(task, name) != getattr(plain_task, name)
            ]
        elif _value(config, key) != _value(defaults, key):
            unused.append(key)
    return unused


def _value(config: Config, key: str) -> Any:
    return functools.reduce(getattr, key.split("."), config)
