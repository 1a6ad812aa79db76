"""Text out of a language model: samples, chats and the answers to validation records."""

import itertools
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxtrain.data.preparation.examples import Prompt, with_records
from jaxtrain.errors import ConfigError
from jaxtrain.models.lm.generate import generate
from jaxtrain.recipes.parts.data import PreparedData
from jaxtrain.recipes.recipe import Request

logger = logging.getLogger(__name__)

Messages = Sequence[Mapping[str, str]]
Generate = Callable[..., Iterator[np.ndarray]]
"""`generate` with its model bound, for a list of `Prompt`s."""


class Answer(NamedTuple):
    """What the model wrote, without the space around it, and whether it came to an end."""

    text: str
    has_ended: bool


class TextSampler:
    """The `sample_fn` of a model that writes text. It also chats, and writes predictions.

    It follows the config's `samples` keys. For a model that is no plain `Transformer`, subclass it
    and override `bind`.

    Attributes:
        inputs, usage: the options of `jaxtrain generate` that it takes, and an example of them.
        batch_size: how many records are answered at once.
    """

    inputs: tuple[str, ...] = ("prompt",)
    usage = '--prompt "TEXT"'
    batch_size = 16

    def __init__(self, data: PreparedData) -> None:
        self.data = data

    def bind(self, model: Any) -> Generate:
        """`jaxtrain.generate` for this model. It takes `Prompt`s, and then the same keywords."""
        return lambda prompts, **options: generate(model, [p.ids for p in prompts], **options)

    def __call__(self, model: Any, prompts: Sequence[Any], key: jax.Array) -> list[Any]:
        """One `sample` for each prompt, which is a text, a list of ids or a `Prompt`."""
        asked = [self._as_prompt(prompt) for prompt in prompts]
        steps = np.array(list(self._steps(self.bind(model), asked, key)), int)
        written = (row[row >= 0].tolist() for row in steps.reshape(-1, len(asked)).T)
        return list(map(self.sample, asked, written))

    def sample(self, prompt: Prompt, written: list[int]) -> Any:
        """What is kept of the ids that followed a prompt: here, the text of both."""
        return "".join(self.data.require_tokenizer().stream([*prompt.ids, *written]))

    def stream(self, bound: Generate, prompt: Prompt, key: jax.Array) -> Iterator[str]:
        """What a bound model writes after `prompt`, in whole characters, as it comes."""
        tokens = (int(row[0]) for row in self._steps(bound, [prompt], key))
        return self.data.require_tokenizer().stream(tokens, context=prompt.ids)

    def generate(self, model: Any, request: Request) -> Iterator[Iterator[str]]:
        """For the command: each sample is its prompt, and then pieces as the model writes them."""
        prompt, bound = self.data.prompt(request.prompt, request.images), self.bind(model)
        is_apart = (
            self.data.config.samples.format not in (None, "text") and request.prompt[-1:].strip()
        )
        opening = [request.prompt, "\n"] if is_apart else [request.prompt]
        for number in range(request.count):
            text = self.stream(bound, prompt, jax.random.fold_in(request.key, number))
            yield itertools.chain(opening, text)

    def chat(self, model: Any, messages: Messages, key: jax.Array) -> Iterator[str]:
        """The answer to the last of `messages`, in pieces, as the model writes it."""
        tokenizer, options = self.data.require_tokenizer(), self.data.config.samples
        is_first_turn = not any(message["role"] == "assistant" for message in messages)
        if options.format == "completion":
            if messages[0]["role"] == "system":
                raise ConfigError("This model was trained on prompts alone. Leave --system out.")
            if is_first_turn:
                logger.warning("This model was trained on single prompts, so it gets no history.")
            prompt = self.data.prompt(messages[-1]["content"])
        else:
            if options.format != "chat" and not tokenizer.template and is_first_turn:
                logger.warning("This model knows no chats, so it may only go on with the text.")
            prompt = self._fitting(messages)
        written = []

        def tokens() -> Iterator[int]:
            for (token,) in self._steps(self.bind(model), [prompt], key):
                written.append(token)
                yield int(token)

        yield from tokenizer.stream(tokens(), context=prompt.ids)
        if len(written) == options.max_new_tokens:
            logger.warning("The answer is cut at %d tokens (--max-new-tokens).", len(written))

    def predictions(self, model: Any) -> Iterator[dict[str, Any]]:
        """The greedy answer to each validation record that has a prompt, in the files' order."""
        bound, questions = self.bind(model), with_records(self.data.questions)
        while batch := list(itertools.islice(questions, self.batch_size)):
            answers = self.answers(bound, [prompt for *_, prompt in batch])
            for (task, where, record, prompt), answer in zip(batch, answers, strict=True):
                line: dict[str, Any] = {"task": task, "source": where}
                if self.data.layout.shows_pictures:
                    line["images"] = [picture.name or None for picture in prompt.pictures]
                line |= zip(("prompt", "answer"), record.last_exchange, strict=True)
                yield line | {
                    "prediction": answer.text,
                    "exact_match": self.is_exact(prompt, answer),
                }

    def answers(
        self, bound: Generate, prompts: Sequence[Prompt], *, while_right: bool = False
    ) -> list[Answer]:
        """Greedy answers to at most `batch_size` prompts.

        With `while_right`, each is given up at its first wrong character, so most cost little.
        """
        # The model may spell the right text with more tokens than the tokenizer does.
        limit = 2 * max(len(prompt.answer) for prompt in prompts) + 8
        limit = limit if while_right else max(limit, self.data.config.samples.max_new_tokens)
        padded = [*prompts, *[prompts[0]] * (self.batch_size - len(prompts))]  # Compiles once.
        greedy = {"max_new_tokens": limit, "temperature": 0, "top_k": None, "top_p": None}
        truths = [self._text(prompt.answer) for prompt in prompts]
        written, running, wrong = [list[int]() for _ in prompts], set(range(len(prompts))), set()
        for tokens in self._steps(bound, padded, jax.random.key(0), **greedy):
            running = {row for row in running if tokens[row] >= 0}
            for row in running:
                written[row].append(int(tokens[row]))
                if while_right and not truths[row].startswith(self._text(written[row])):
                    wrong.add(row)
            if not (running := running - wrong):
                break
        ended = (len(ids) < limit and row not in wrong for row, ids in enumerate(written))
        return list(map(Answer, map(self._text, written), ended))

    def is_exact(self, prompt: Prompt, answer: Answer) -> bool:
        """Whether an answer has ended, and equals the true one but for space around it."""
        return answer.has_ended and answer.text == self._text(prompt.answer)

    def _steps(
        self, bound: Generate, prompts: Sequence[Prompt], key: jax.Array, **changes: Any
    ) -> Iterator[np.ndarray]:
        tokenizer, names = (
            self.data.require_tokenizer(),
            {"max_new_tokens", "temperature", "top_k", "top_p"},
        )
        options = self.data.config.samples.model_dump(include=names) | changes
        return bound(
            prompts,
            key=key,
            stop_ids=tokenizer.stop_ids,
            vocab_limit=tokenizer.vocab_size,
            **options,
        )

    def _as_prompt(self, given: Any) -> Prompt:
        if isinstance(given, str):
            return self.data.prompt(given)
        return given if isinstance(given, Prompt) else Prompt(list(given))

    def _text(self, ids: Sequence[int]) -> str:
        return "".join(self.data.require_tokenizer().stream(ids)).strip()

    def _fitting(self, messages: Messages) -> Prompt:
        """The chat, without as many of the oldest questions and answers as do not fit."""
        max_len, prompt = self.data.config.model.max_len or 0, self.data.prompt(messages)
        system = [message for message in messages if message["role"] == "system"]
        turns = messages[len(system) :]
        if len(prompt.ids) >= max_len:
            logger.warning("The chat is past the model's %d tokens; its oldest part goes.", max_len)
        while len(prompt.ids) >= max_len and len(turns) > 1:
            turns = turns[2:]
            prompt = self.data.prompt([*system, *turns])
        return prompt
