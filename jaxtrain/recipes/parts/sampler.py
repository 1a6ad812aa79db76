"""Text out of a language model: samples, chats and the answers to validation records."""

import itertools
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax

from jaxtrain.data.preparation.examples import Prompt
from jaxtrain.errors import ConfigError
from jaxtrain.models.lm.beams import BeamSearch
from jaxtrain.models.lm.cached import bucket
from jaxtrain.models.lm.generate import FIRST_ROOM, Generation, generate
from jaxtrain.pretrained.families import SEARCH_KEYS
from jaxtrain.recipes.parts.data import PreparedData
from jaxtrain.recipes.recipe import Request
from jaxtrain.training.progress_lines import with_progress

logger = logging.getLogger(__name__)

Messages = Sequence[Mapping[str, str]]
Generate = Callable[..., Generation]
"""`generate` with its model bound, for a list of `Prompt`s."""

# Without `samples.max_new_tokens`.
_SAMPLE_TOKENS, _ANSWER_TOKENS = 100, 512
# What the answers of one batch may take.
_CACHE_BYTES, _MOST_POSITIONS = 2**30, 16384


class Answer(NamedTuple):
    """What the model wrote, without the space around it, and whether it came to an end."""

    text: str
    has_ended: bool


class TextSampler:
    """The `sample_fn` of a model that writes text. It also chats, and answers records.

    It follows the config's `samples` keys. For a model that is no plain `Transformer`, subclass it
    and override `bind`.

    Attributes:
        inputs, usage: the options of `jaxtrain generate` that it takes, and an example of them.
        batch_size: the most records that are answered at once.
        regroups: whether long answers go on in batches of their own, from a longer prompt.
    """

    inputs: tuple[str, ...] = ("prompt",)
    usage = '--prompt "TEXT"'
    batch_size = 128
    regroups = True

    def __init__(self, data: PreparedData) -> None:
        self.data = data

    def bind(self, model: Any) -> Generate:
        """`jaxtrain.generate` for this model. It takes `Prompt`s, and then the same keywords."""
        return lambda prompts, **options: generate(model, [p.ids for p in prompts], **options)

    def __call__(self, model: Any, prompts: Sequence[Any], key: jax.Array) -> list[Any]:
        """One `sample` for each prompt, which is a text, a list of ids or a `Prompt`."""
        asked = [self._as_prompt(prompt) for prompt in prompts]
        written = self._steps(self.bind(model), asked, key).completions()
        return [self.sample(prompt, one.ids) for prompt, one in zip(asked, written, strict=True)]

    def sample(self, prompt: Prompt, written: list[int]) -> Any:
        """What is kept of the ids that followed a prompt: here, the text of both."""
        return "".join(self.data.require_tokenizer().stream([*prompt.ids, *written]))

    def stream(self, bound: Generate, prompt: Prompt, key: jax.Array) -> Iterator[str]:
        """What a bound model writes after `prompt`, in whole characters, as it comes."""
        return self._pieces((int(row[0]) for row in self._steps(bound, [prompt], key)), prompt.ids)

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

        yield from self._pieces(tokens(), prompt.ids)
        if len(written) == (options.max_new_tokens or _SAMPLE_TOKENS):
            logger.warning("The answer is cut at %d tokens (--max-new-tokens).", len(written))

    @property
    def answer_limit(self) -> int:
        """The most tokens of an answer that is scored."""
        config, given = self.data.config, self.data.config.samples.max_new_tokens
        if self.data.layout.as_format_2 and given == _SAMPLE_TOKENS:
            given = None  # Such a run has stored this default, which was one of samples alone.
        return given or min(_ANSWER_TOKENS, config.model.max_len or 1)

    def answers(self, model: Any, prompts: Sequence[Prompt]) -> list[Answer]:
        """The greedy answer to each prompt, or that of a beam search if `samples` asks for one."""
        bound, written = self.bind(model), [list[int]() for _ in prompts]
        running, done = set(range(len(prompts))), 0
        while running and (count := self.answer_limit - done) > 0:
            if (
                self.regroups
                and not self._search
                and count > 2 * (turn := max(FIRST_ROOM, 3 * done))
            ):
                count = turn
            longer = {n: prompts[n]._replace(ids=[*prompts[n].ids, *written[n]]) for n in running}
            batches = list(self._batches({n: len(p.ids) + count for n, p in longer.items()}))
            for numbers in with_progress(batches, "Batches answered", len(batches)):
                greedy = {"max_new_tokens": count, "temperature": 0, "top_p": None}
                steps = self._steps(
                    bound, [longer[n] for n in numbers], jax.random.key(0), **greedy
                )
                for number, one in dict(zip(numbers, steps.completions(), strict=True)).items():
                    written[number] += one.ids
                    running -= set() if one.stop_id is None else {number}
            done += count
        return [Answer(self.text(ids), n not in running) for n, ids in enumerate(written)]

    def _batches(self, lengths: Mapping[int, int]) -> Iterator[list[int]]:
        """The numbers of rows that may grow so long, in batches of few shapes, filled with repeats.

        Rows that need the same cache go together, and are dealt out by length, so that their
        batches have about as many tokens.
        """
        shape = self.data.config.model
        head_dim = shape.head_dim or shape.d_model // shape.num_heads
        each = 8 * shape.num_layers * (shape.num_kv_heads or shape.num_heads) * head_dim
        each *= self.data.config.samples.num_beams
        positions = min(_MOST_POSITIONS, _CACHE_BYTES // each)
        by_length = sorted(lengths, key=lambda number: (lengths[number], number))
        for room, alike in itertools.groupby(by_length, lambda number: bucket(lengths[number])):
            numbers = list(alike)
            count = -(-len(numbers) // max(1, min(self.batch_size, positions // room)))
            rows = -(-len(numbers) // count)
            rows += -rows % (8 if rows > 4 else 1)  # So that devices can share them.
            for batch in (numbers[first::count] for first in range(count)):
                yield batch + batch[:1] * (rows - len(batch))

    def text(self, ids: Sequence[int]) -> str:
        """An answer's text, without the space around it."""
        return "".join(self._pieces(ids)).strip()

    def _pieces(self, ids: Iterable[int], context: Sequence[int] = ()) -> Iterator[str]:
        """The text of what the model wrote, without start or padding tokens."""
        tokenizer = self.data.require_tokenizer()
        return tokenizer.stream((id_ for id_ in ids if id_ not in tokenizer.filler_ids), context)

    def _steps(
        self, bound: Generate, prompts: Sequence[Prompt], key: jax.Array, **changes: Any
    ) -> Generation:
        tokenizer, samples = self.data.require_tokenizer(), self.data.config.samples
        options = samples.model_dump(include={"temperature", "top_k", "top_p"})
        options |= {"max_new_tokens": samples.max_new_tokens or _SAMPLE_TOKENS} | changes
        limits = {"stop_ids": tokenizer.stop_ids, "vocab_limit": tokenizer.vocab_size}
        if not options["temperature"] and self._search:
            options["beams"] = self._search
        return bound(prompts, key=key, **limits, **options)

    @property
    def _search(self) -> BeamSearch | None:
        """What takes the place of greedy decoding, if anything does."""
        search = BeamSearch(**self.data.config.samples.model_dump(include=set(SEARCH_KEYS)))
        return search if search.num_beams > 1 or search.no_repeat_ngram_size else None

    def _as_prompt(self, given: Any) -> Prompt:
        if isinstance(given, str):
            return self.data.prompt(given)
        return given if isinstance(given, Prompt) else Prompt(list(given))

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
