"""Text in and text out of a language model."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from jaxtrain.config.schema import Samples
from jaxtrain.data.lm_tasks import PreparedTasks
from jaxtrain.data.tokenizer import Tokenizer
from jaxtrain.errors import ConfigError
from jaxtrain.models.generate import generate
from jaxtrain.models.transformer import Transformer
from jaxtrain.training.callbacks.samples import SampleFn

_PROMPT_TOKENS = 16


def encode_prompt(tokenizer: Tokenizer, prompt: str) -> list[int]:
    """A prompt's ids. An empty one starts from end-of-text, as a new document does."""
    # Python turns the undecodable bytes of an argument into lone surrogates.
    if any("\ud800" <= character <= "\udfff" for character in prompt):
        raise ConfigError(f"The prompt {prompt!r:.60} is not UTF-8. Set the terminal to UTF-8.")
    ids = tokenizer.encode(prompt.replace("\r\n", "\n"))
    if not ids and tokenizer.eot_id is None:
        raise ConfigError(
            "The prompt is empty, and the tokenizer has no end-of-text to start from."
        )
    return ids or [tokenizer.eot_id or 0]


def continue_ids(
    model: Transformer,
    tokenizer: Tokenizer,
    prompts: Sequence[Sequence[int]],
    key: jax.Array,
    options: Samples,
) -> Iterator[np.ndarray]:
    """`generate` with the config's options, ending at the tokenizer's end-of-text."""
    return generate(
        model,
        prompts,
        key=key,
        stop_ids=[] if tokenizer.eot_id is None else [tokenizer.eot_id],
        vocab_limit=tokenizer.vocab_size,
        **options.model_dump(include={"max_new_tokens", "temperature", "top_k", "top_p"}),
    )


def stream_text(
    model: Transformer, tokenizer: Tokenizer, prompt: str, key: jax.Array, options: Samples
) -> Iterator[str]:
    """What the model writes after `prompt`, in whole characters, as it comes."""
    ids = encode_prompt(tokenizer, prompt)
    tokens = (int(row[0]) for row in continue_ids(model, tokenizer, [ids], key, options))
    return tokenizer.stream((token for token in tokens if token >= 0), context=ids)


def sampler(tokenizer: Tokenizer, options: Samples) -> SampleFn:
    """A `sample_fn` that gives each prompt, text or ids, followed by its continuation."""

    def sample(model: Transformer, prompts: Sequence[Any], key: jax.Array) -> list[str]:
        ids = [encode_prompt(tokenizer, p) if isinstance(p, str) else p for p in prompts]
        new = np.array(list(continue_ids(model, tokenizer, ids, key, options)), int)
        return [
            "".join(tokenizer.stream([*prompt, *row[row >= 0]]))
            for prompt, row in zip(ids, new.reshape(-1, len(ids)).T, strict=True)
        ]

    return sample


def default_prompts(prepared: PreparedTasks, count: int) -> list[list[int]]:
    """The beginnings of rows from all over the validation data, the tasks taking turns."""
    tasks = list((prepared.val or prepared.train).values())
    prompts = []
    for number, rows in zip(range(count), itertools.cycle(tasks)):
        row = rows[number * len(rows) // count]
        scored = np.flatnonzero(row["mask"])
        first, last = (scored[0], scored[-1]) if len(scored) else (0, 0)
        # A row that starts unscored starts with a prompt of its own.
        length = first + 1 if first else min(_PROMPT_TOKENS, last // 2 + 1)
        prompts.append(row["inputs"][:length].tolist())
    return prompts
