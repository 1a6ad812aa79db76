"""Text in and text out of a language model."""

import collections
import dataclasses
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxtrain.config.schema import Config, Samples
from jaxtrain.data.records.record import Format
from jaxtrain.data.text.passages import Passage, encode_passages
from jaxtrain.data.text.record_rows import RecordRows
from jaxtrain.data.text.record_text import render_history, render_prompt
from jaxtrain.data.text.tasks import PreparedTasks
from jaxtrain.data.tokenizer.tokenizer import Tokenizer
from jaxtrain.errors import ConfigError
from jaxtrain.models.lm.generate import generate
from jaxtrain.models.lm.transformer import Transformer
from jaxtrain.recipes.recipe import Request

_PROMPT_TOKENS = 16


def trained_format(prepared: PreparedTasks) -> str:
    """The commonest format among the records that have a prompt; without any, "text"."""
    formats: collections.Counter[str] = collections.Counter()
    for info in prepared.info.values():
        formats.update(info.records.formats if info.records else {})
    return next((name for name, _ in formats.most_common() if name != "text"), "text")


def encode_prompt(tokenizer: Tokenizer, prompt: str, format: Format | None = None) -> list[int]:
    """A prompt's ids, as in training. An empty one is end-of-text, as before a new document."""
    # Python turns the undecodable bytes of an argument into lone surrogates.
    if any("\ud800" <= character <= "\udfff" for character in prompt):
        raise ConfigError(f"The prompt {prompt!r:.60} is not UTF-8. Set the terminal to UTF-8.")
    ids = _ids(tokenizer, render_prompt(prompt.replace("\r\n", "\n"), format or "text", tokenizer))
    if not ids and tokenizer.eot_id is None:
        raise ConfigError(
            "The prompt is empty, and the tokenizer has no end-of-text to start from."
        )
    return ids or [tokenizer.eot_id or 0]


def encode_chat_prompt(tokenizer: Tokenizer, messages: Sequence[Mapping[str, Any]]) -> list[int]:
    """The ids of a chat so far, which ends on a user's turn, and of the cue to answer it."""
    return _ids(tokenizer, render_history(messages, tokenizer))


def _ids(tokenizer: Tokenizer, passage: Passage) -> list[int]:
    return list(itertools.chain.from_iterable(encode_passages(tokenizer, [passage])))


def continue_ids(
    model: Transformer,
    tokenizer: Tokenizer,
    prompts: Sequence[Sequence[int]],
    key: jax.Array,
    options: Samples,
    soft_tokens: jax.Array | None = None,
) -> Iterator[np.ndarray]:
    """`generate` with the config's options, ending at the tokenizer's `stop_ids`."""
    return generate(
        model,
        prompts,
        key=key,
        stop_ids=tokenizer.stop_ids,
        vocab_limit=tokenizer.vocab_size,
        soft_tokens=soft_tokens,
        **options.model_dump(include={"max_new_tokens", "temperature", "top_k", "top_p"}),
    )


def stream_text(
    model: Transformer, tokenizer: Tokenizer, prompt: str, key: jax.Array, options: Samples
) -> Iterator[str]:
    """What the model writes after `prompt`, in whole characters, as it comes."""
    ids = encode_prompt(tokenizer, prompt, options.format)
    tokens = (int(row[0]) for row in continue_ids(model, tokenizer, [ids], key, options))
    text = tokenizer.stream((token for token in tokens if token >= 0), context=ids)
    is_apart = options.format not in (None, "text") and prompt[-1:].strip()
    return itertools.chain(["\n"] if is_apart else [], text)


@dataclasses.dataclass(frozen=True)
class TextSampler:
    """The `sample_fn` of a language model. A sample is its prompt and what the model adds."""

    config: Config
    tokenizer: Tokenizer | None

    def __call__(self, model: Transformer, prompts: Sequence[Any], key: jax.Array) -> list[str]:
        """Each prompt is a text or a list of ids."""
        tokenizer, options = self._tokenizer(), self.config.samples
        ids = [
            encode_prompt(tokenizer, p, options.format) if isinstance(p, str) else p
            for p in prompts
        ]
        new = np.array(list(continue_ids(model, tokenizer, ids, key, options)), int)
        return [
            "".join(tokenizer.stream([*prompt, *row[row >= 0]]))
            for prompt, row in zip(ids, new.reshape(-1, len(ids)).T, strict=True)
        ]

    def generate(self, model: Transformer, request: Request) -> Iterator[Iterator[str]]:
        """For the command: each sample comes in pieces, as the model writes it."""
        for number in range(request.count):
            key = jax.random.fold_in(request.key, number)
            text = stream_text(model, self._tokenizer(), request.prompt, key, self.config.samples)
            yield itertools.chain([request.prompt], text)

    def _tokenizer(self) -> Tokenizer:
        if self.tokenizer is None:
            raise ConfigError(
                f"{self.config.run_dir} has no tokenizer. Copy the tokenizer.json that made its "
                "training tokens into that folder."
            )
        return self.tokenizer


def default_prompts(prepared: PreparedTasks, count: int) -> list[list[int]]:
    """The beginnings of rows from all over the validation data, the tasks taking turns."""
    tasks = list((prepared.val or prepared.train).values())
    prompts = []
    for number, rows in zip(range(count), itertools.cycle(tasks)):
        if isinstance(rows, RecordRows) and (questions := rows.questions(count)):
            prompts.append(questions[number % len(questions)][0])
            continue
        row = rows[number * len(rows) // count]
        scored = np.flatnonzero(row["mask"] & (row.get("segment_ids", 1) == 1))
        first, last = (scored[0], scored[-1]) if len(scored) else (0, 0)
        # A row that starts unscored starts with a prompt of its own.
        length = first + 1 if first else min(_PROMPT_TOKENS, last // 2 + 1)
        prompts.append(row["inputs"][:length].tolist())
    return prompts
