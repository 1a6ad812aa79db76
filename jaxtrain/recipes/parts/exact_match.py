"""The share of validation records whose answer the model writes exactly."""

import logging
from collections.abc import Mapping, Sequence

from jaxtrain.data.preparation.examples import Prompt, Questions
from jaxtrain.recipes.parts.data import PreparedData
from jaxtrain.recipes.parts.sampler import Generate, TextSampler
from jaxtrain.training.callbacks.callback import Callback
from jaxtrain.training.trainer import Trainer

logger = logging.getLogger(__name__)

_KEY = "val/exact_match"


class ExactMatch(Callback):
    """Adds `val/exact_match`, over all and by task, on up to `count` questions of each task."""

    def __init__(
        self, sampler: TextSampler, questions: Mapping[str, Questions], count: int
    ) -> None:
        self._sampler, self._questions, self._count = sampler, questions, count
        self.logs = [_KEY, *(f"{_KEY}/{name}" for name in questions)]

    def on_evaluate_end(self, trainer: Trainer, results: dict[str, float]) -> None:
        bound, by_task = self._sampler.bind(trainer.state.ema_model), {}
        hits = asked = 0
        for name, questions in self._questions.items():
            prompts = questions.some(self._count)
            own = count_exact(self._sampler, bound, prompts)
            by_task[f"{_KEY}/{name}"] = own / len(prompts)
            hits, asked = hits + own, asked + len(prompts)
        results |= {_KEY: hits / asked} | by_task


def exact_match_callbacks(data: PreparedData, sampler: TextSampler) -> list[Callback]:
    """An `ExactMatch`, if the config asks for one and there is something to ask."""
    if not (count := data.config.train.exact_match):
        return []
    if not data.questions:
        logger.warning("There is no exact match to give: no validation record has a prompt.")
        return []
    return [ExactMatch(sampler, data.questions, count)]


def count_exact(sampler: TextSampler, bound: Generate, prompts: Sequence[Prompt]) -> int:
    """How many greedy answers are exact."""
    ordered, hits = sorted(prompts, key=lambda prompt: len(prompt.ids)), 0
    for first in range(0, len(ordered), sampler.batch_size):
        batch = ordered[first : first + sampler.batch_size]
        hits += sum(map(sampler.is_exact, batch, sampler.answers(bound, batch, while_right=True)))
    return hits
