"""The share of validation records whose answer the model writes exactly."""

import logging
from collections.abc import Mapping, Sequence

import jax

from jaxtrain.data.text.record_rows import RecordRows
from jaxtrain.data.text.spec import Rows
from jaxtrain.data.tokenizer.tokenizer import Tokenizer
from jaxtrain.models.lm.generate import generate
from jaxtrain.models.lm.transformer import Transformer
from jaxtrain.training.callbacks.callback import Callback
from jaxtrain.training.trainer import Trainer

logger = logging.getLogger(__name__)

Question = tuple[list[int], list[int]]
"""The ids of a prompt and of its answer."""

_KEY = "val/exact_match"
_BATCH = 16


class ExactMatch(Callback):
    """Adds `val/exact_match`, over all questions and by task, to each evaluation's results."""

    def __init__(self, questions: Mapping[str, Sequence[Question]], tokenizer: Tokenizer) -> None:
        self._questions, self._tokenizer = questions, tokenizer
        self.logs = [_KEY, *(f"{_KEY}/{name}" for name in questions)]

    def on_evaluate_end(self, trainer: Trainer, results: dict[str, float]) -> None:
        model, asked = trainer.state.ema_model, self._questions
        hits = {name: count_exact(model, self._tokenizer, asked[name]) for name in asked}
        results[_KEY] = sum(hits.values()) / sum(map(len, asked.values()))
        results |= {f"{_KEY}/{name}": hits[name] / len(asked[name]) for name in asked}


def exact_match_callbacks(
    tasks: Mapping[str, Rows], tokenizer: Tokenizer | None, count: int
) -> list[Callback]:
    """An `ExactMatch` on up to `count` records of each task that has prompts, or nothing."""
    if not count:
        return []
    found = {name: r.questions(count) for name, r in tasks.items() if isinstance(r, RecordRows)}
    if tokenizer and any(found.values()):
        return [ExactMatch({name: asked for name, asked in found.items() if asked}, tokenizer)]
    logger.warning("There is no exact match to give: no validation record has a prompt.")
    return []


def count_exact(model: Transformer, tokenizer: Tokenizer, questions: Sequence[Question]) -> int:
    """How many greedy answers end, and equal the true text but for space around it."""
    ordered = sorted(questions, key=lambda question: len(question[0]))
    return sum(
        _count_batch(model, tokenizer, ordered[first : first + _BATCH])
        for first in range(0, len(ordered), _BATCH)
    )


def _count_batch(model: Transformer, tokenizer: Tokenizer, questions: Sequence[Question]) -> int:
    def text(ids: Sequence[int]) -> str:
        return "".join(tokenizer.stream(ids)).strip()

    prompts = [prompt for prompt, _ in questions]
    answers = [text(answer) for _, answer in questions]
    stream = generate(
        model,
        prompts + prompts[:1] * (_BATCH - len(prompts)),  # One shape compiles once.
        # The model may spell the right text with more tokens than the tokenizer does.
        max_new_tokens=2 * max(len(answer) for _, answer in questions) + 8,
        key=jax.random.key(0),
        temperature=0,
        vocab_limit=tokenizer.vocab_size,
    )
    hits, undecided = 0, {row: list[int]() for row in range(len(questions))}
    for tokens in stream:
        for row, ids in list(undecided.items()):
            is_end = tokens[row] in tokenizer.stop_ids
            ids += [] if is_end else [int(tokens[row])]
            written = text(ids)
            hits += bool(is_end) and written == answers[row]
            # An answer is lost at its first wrong character, so most long ones cost little.
            if is_end or not answers[row].startswith(written):
                del undecided[row]
        if not undecided:
            break
    return hits
