"""The model's answers to questions about pictures: as samples, as a score and as predictions."""

import dataclasses
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from PIL import Image, ImageOps

from jaxtrain.config.schema import Config, Samples
from jaxtrain.data.files.listing import existing
from jaxtrain.data.files.remote import local_paths
from jaxtrain.data.images.pictures import read_image
from jaxtrain.data.records.media import PICTURE
from jaxtrain.data.text.passages import encode_passages
from jaxtrain.data.text.record_text import render_prompt
from jaxtrain.data.tokenizer.tokenizer import Tokenizer
from jaxtrain.errors import ConfigError
from jaxtrain.recipes.assembly import compute_dtype
from jaxtrain.recipes.lm.chat import ChatSampler, Messages
from jaxtrain.recipes.lm.samples import continue_ids, encode_prompt
from jaxtrain.recipes.recipe import Request
from jaxtrain.recipes.vlm.examples import Example, with_pictures
from jaxtrain.recipes.vlm.family import Tiling
from jaxtrain.recipes.vlm.features import Features
from jaxtrain.recipes.vlm.model import Connector, VisionLanguageModel
from jaxtrain.recipes.vlm.records import without_break
from jaxtrain.recipes.vlm.rows import PictureRows, tiles_of
from jaxtrain.training.callbacks.callback import Callback
from jaxtrain.training.callbacks.sample_grid import CaptionedSample

_KEY = "val/exact_match"
_BATCH = 8
_SHOWN_SIDE, _SHOWN_QUESTION = 384, 60


class Question(NamedTuple):
    """A prompt's ids, the pixels of its pictures, and its text."""

    ids: list[int]
    pictures: list[np.ndarray]
    text: str

    @classmethod
    def of(cls, example: Example) -> "Question":
        """All of an example before its last answer."""
        pictures = [picture.pixels() for picture in example.pictures]
        return cls(example.ids[: example.prompt], pictures, example.question)


@dataclasses.dataclass(frozen=True)
class Answerer:
    """The recipe's `sample_fn`."""

    config: Config
    tokenizer: Tokenizer
    tiling: Tiling

    def __call__(
        self, model: VisionLanguageModel, prompts: Sequence[Any], key: jax.Array
    ) -> list[CaptionedSample]:
        """Each prompt is an `Example`, or a text that asks about no picture."""
        asked = [self._ask(p, []) if isinstance(p, str) else Question.of(p) for p in prompts]
        steps = self._steps(model, self._features(model), asked, key, self.config.samples)
        answers = self._texts(steps, len(asked))
        return [_sample(question, text) for question, (text, _) in zip(asked, answers, strict=True)]

    def generate(self, model: VisionLanguageModel, request: Request) -> Iterator[Iterator[str]]:
        """For the command: each answer comes in pieces, as the model writes it."""
        if not (request.prompt or request.images):
            raise ConfigError("Pass --image FILE, --prompt TEXT, or both.")
        pictures = [read_image(existing(file)) for file in local_paths(request.images)]
        question, features = self._ask(request.prompt, pictures), self._features(model)
        for number in range(request.count):
            key = jax.random.fold_in(request.key, number)
            steps = self._steps(model, features, [question], key, self.config.samples)
            yield _stripped(self.tokenizer.stream((int(row[0]) for row in steps), question.ids))

    def chat(self, model: VisionLanguageModel, messages: Messages, key: jax.Array) -> Iterator[str]:
        """For `jaxtrain chat`, which shows no pictures."""
        return ChatSampler(self.config, self.tokenizer).chat(model.language, messages, key)

    def predictions(
        self, tasks: Mapping[str, PictureRows], model: VisionLanguageModel, count: int | None = None
    ) -> Iterator[dict[str, Any]]:
        """Greedy answers to all questions of each task; with `count`, to that many, cut sooner."""
        features = self._features(model)
        for task, rows in tasks.items():
            found = rows.questions(count)
            while batch := list(itertools.islice(found, _BATCH)):
                # The model may spell the right text with more tokens than the tokenizer does.
                limit = 2 * max(len(self.tokenizer.encode(one.answer)) for _, one in batch) + 8
                if count is None:
                    limit = max(limit, self.config.samples.max_new_tokens)
                asked = [Question.of(example) for _, example in batch]
                asked += asked[:1] * (_BATCH - len(asked))  # One shape compiles once.
                options = Samples(max_new_tokens=limit, temperature=0)
                steps = self._steps(model, features, asked, jax.random.key(0), options, rows)
                answers = self._texts(steps, _BATCH)
                for (where, example), (text, length) in zip(batch, answers, strict=False):
                    yield {
                        "task": task,
                        "source": where,
                        "images": [picture.name or None for picture in example.pictures],
                        "prompt": example.question,
                        "answer": example.answer,
                        "prediction": text,
                        "exact_match": length < limit and text == example.answer.strip(),
                    }

    def _features(self, model: VisionLanguageModel) -> Features:
        dtype = compute_dtype(self.config) or np.float32
        return Features(model.encoder, dtype, is_cached=not self.config.vlm.train_encoder)

    def _ask(self, prompt: str, pictures: list[np.ndarray]) -> Question:
        encode_prompt(self.tokenizer, prompt or "?")  # For its refusal of what is no text.
        text = without_break(prompt.replace("\r\n", "\n"))
        if PICTURE not in text:
            text = PICTURE * len(pictures) + text
        if text.count(PICTURE) != len(pictures):
            raise ConfigError(
                f"The prompt has {text.count(PICTURE)} of {PICTURE}, for {len(pictures)} "
                "picture(s). Give each --image one, or leave them all out."
            )
        sizes = [pixels.shape[:2] for pixels in pictures]
        passage = with_pictures(render_prompt(text, "chat", self.tokenizer), self.tiling, sizes)
        ids = list(itertools.chain(*encode_passages(self.tokenizer, [passage])))
        if len(ids) >= (self.config.model.max_len or 0):
            raise ConfigError(
                f"The prompt and its pictures take {len(ids):,} tokens, but the model's limit is "
                f"{self.config.model.max_len:,}. Ask about fewer pictures."
            )
        return Question(ids, pictures, text)

    def _steps(
        self,
        model: VisionLanguageModel,
        features: Features,
        asked: Sequence[Question],
        key: jax.Array,
        options: Samples,
        rows: PictureRows | None = None,
    ) -> Iterator[np.ndarray]:
        """As `generate`. With `rows`, the tiles are padded as theirs are."""
        token, per_tile = model.encoder.shape.token_id, model.encoder.shape.tokens_per_tile
        most = rows.most_tiles if rows else max(1, *(q.ids.count(token) // per_tile for q in asked))
        tiles, counts = zip(*(tiles_of(q.pictures, self.tiling, most) for q in asked), strict=True)
        soft = _connect(model.connector, features.of(np.stack(tiles), np.array(counts)))
        prompts = [model.numbered(np.array(question.ids)).tolist() for question in asked]
        return continue_ids(model.language, self.tokenizer, prompts, key, options, soft)

    def _texts(self, steps: Iterator[np.ndarray], count: int) -> list[tuple[str, int]]:
        """Each row's answer, and its number of tokens."""
        written = [row[row >= 0] for row in np.array(list(steps), int).reshape(-1, count).T]
        return [("".join(self.tokenizer.stream(ids)).strip(), len(ids)) for ids in written]


@jax.jit
def _connect(connector: Connector, features: jax.Array) -> jax.Array:
    return connector(features)


def _stripped(pieces: Iterator[str]) -> Iterator[str]:
    """Without the space that a chat template puts before an answer."""
    pieces = itertools.dropwhile(str.isspace, pieces)
    yield next(pieces, "").lstrip()
    yield from pieces


def _sample(question: Question, answer: str) -> CaptionedSample:
    """The first picture, above the start of the question and the answer."""
    asked, image = question.text.replace(PICTURE, " ").strip(), None
    if question.pictures:
        first = Image.fromarray(question.pictures[0])
        image = np.asarray(ImageOps.pad(first, (_SHOWN_SIDE, _SHOWN_SIDE), color="white"))
    return CaptionedSample(
        f"{asked[:_SHOWN_QUESTION]} -> {answer}", image, text=f"{asked}\n{answer}"
    )


class ExactAnswers(Callback):
    """Adds `val/exact_match`, over all and by task, on up to `count` questions of each task."""

    def __init__(self, answerer: Answerer, tasks: Mapping[str, PictureRows], count: int) -> None:
        self._answerer, self._count = answerer, count
        self._tasks = {name: rows for name, rows in tasks.items() if any(rows.questions(count))}
        self.logs = [_KEY, *(f"{_KEY}/{name}" for name in self._tasks)] if self._tasks else []

    def on_evaluate_end(self, trainer: Any, results: dict[str, float]) -> None:
        hits: dict[str, list[bool]] = {key: [] for key in self.logs}
        for one in self._answerer.predictions(self._tasks, trainer.state.ema_model, self._count):
            hits[_KEY].append(one["exact_match"])
            hits[f"{_KEY}/{one['task']}"].append(one["exact_match"])
        results |= {key: sum(found) / len(found) for key, found in hits.items()}
