"""Evaluation by generation: the model answers validation records, which are then scored."""

import asyncio
import collections
import inspect
import logging
import numbers
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxtrain.config.schema import Config, Task
from jaxtrain.config.targets import import_target, names_a_module
from jaxtrain.data.images.drawing import regions_in
from jaxtrain.data.images.task_tags import asked_for
from jaxtrain.data.preparation.examples import Prompt, Questions, with_records
from jaxtrain.data.preparation.reading import Found
from jaxtrain.data.scores import SCORES, require_libraries
from jaxtrain.errors import ConfigError, did_you_mean, one_line
from jaxtrain.recipes.parts.data import PreparedData
from jaxtrain.recipes.parts.sampler import Answer, TextSampler
from jaxtrain.training.callbacks.callback import Callback
from jaxtrain.training.trainer import Trainer

logger = logging.getLogger(__name__)

_COUNTS = ("answered", "cut")
_SAMPLED_TAGS = 200


class _Question(NamedTuple):
    task: str
    number: int
    prompt: Prompt
    references: Sequence[str]
    where: str = ""
    found: Found | None = None


_Answered = Sequence[tuple[_Question, Answer]]


class AnswerScores(Callback):
    """Adds each task's `scores` to every evaluation, over all tasks and by task."""

    def __init__(self, data: PreparedData, sampler: TextSampler) -> None:
        self._data, self._sampler, train = data, sampler, data.config.train
        count = train.max_answers or train.exact_match
        self._tasks = {name: questions.some(count) for name, questions in data.questions.items()}
        self._scores = _scores_by_task(data)
        self._functions = {t: find_score(t) for targets in self._scores.values() for t in targets}
        _check_names(list(self._functions))
        self._asked: dict[bool, list[_Question]] = {}
        self._last: tuple[list[weakref.ref], dict[tuple[str, int], Answer]] = [], {}
        keys = (
            f"val/{_name(target)}{suffix}"
            for task, targets in self._scores.items()
            for target in [*targets, *_COUNTS]
            for suffix in ("", f"/{task}")
        )
        self.logs = list(dict.fromkeys(keys))

    def on_train_begin(self, trainer: Trainer) -> None:
        self._questions(to_write=False)  # The files may be gone later.

    def on_evaluate_end(self, trainer: Trainer, results: dict[str, float]) -> None:
        found = self.results(trainer.state.ema_model)
        if twice := sorted(found.keys() & results.keys()):
            raise ConfigError(f"This run logs {twice[0]} already. Rename that score's function.")
        results |= found

    def results(self, model: Any) -> dict[str, float]:
        """The `val/` figures of the model's answers."""
        answered = self._answered(model, self._questions(to_write=False))
        by_task = collections.defaultdict(list)
        for pair in answered:
            by_task[pair[0].task].append(pair)
        results: dict[str, float] = {}
        for target in [*self._functions, *_COUNTS]:
            tasks = [t for t in by_task if target in self._scores[t] or target in _COUNTS]
            figures = {f"/{task}": self._figure(target, by_task[task]) for task in tasks}
            whole = [pair for task in tasks for pair in by_task[task]]
            total = self._figure(target, whole) if len(tasks) > 1 else figures[f"/{tasks[0]}"]
            found = {"": total, **figures}.items()
            results |= {f"val/{_name(target)}{task}": x for task, x in found if x is not None}
        return results

    def predictions(self, model: Any) -> Iterator[dict[str, Any]]:
        """A line for each validation record that has a prompt, in the files' order."""
        for question, answer in self._answered(model, self._questions(to_write=True)):
            assert question.found is not None
            line: dict[str, Any] = {"task": question.task, "source": question.where}
            if self._data.layout.shows_pictures:
                line["images"] = [picture.name or None for picture in question.prompt.pictures]
            asked, true = question.found.record.last_exchange
            references, is_cut = list(question.references), not answer.has_ended
            line |= {"prompt": asked, "answer": true if references else None}
            line |= {"references": references, "prediction": answer.text, "cut": is_cut}
            if references:
                line["exact_match"] = not is_cut and answer.text in map(str.strip, references)
            locates = asked_for(asked).score == "map" or "<loc_" in true + answer.text
            for picture in question.prompt.pictures[:1] if locates else ():
                line["regions"] = regions_in(answer.text, asked, picture.size)
            for name, value in question.found.fields.items():
                line[name if line.get(name, value) == value else f"record.{name}"] = value
            yield line

    def _questions(self, to_write: bool) -> list[_Question]:
        """Those that are scored, or all `to_write`. The files are read again only if need be."""
        if to_write not in self._asked:
            tasks = {n: q for n, q in self._tasks.items() if to_write or n in self._scores}
            places: Any = ((n, i, "", None) for n, q in tasks.items() for i in range(len(q)))
            has_lists = any(questions.answers.max() > 1 for questions in tasks.values())
            if to_write or has_lists or self._functions.keys() - SCORES:
                places = with_records(tasks)
            self._asked[to_write] = [self._question(*place) for place in places]
        return self._asked[to_write]

    def _question(self, task: str, index: int, where: str, found: Found | None) -> _Question:
        prompt, count = self._tasks[task].prompt(index), self._tasks[task].answers[index]
        # A single answer is taken as the model would write it, with what a chat template adds.
        references = [self._sampler.text(prompt.answer)] if count else []
        if found and found.references and count > 1:
            references = list(found.references)
        return _Question(task, index, prompt, references, where, found)

    def _answered(self, model: Any, questions: list[_Question]) -> _Answered:
        """Scores and predictions of the same weights share their answers."""
        arrays, (known, answers) = jax.tree.leaves(model), self._last
        if list(map(id, arrays)) != [id(array()) for array in known]:
            answers = {}
        missing = {
            (q.task, q.number): q.prompt for q in questions if (q.task, q.number) not in answers
        }
        written = self._sampler.answers(model, list(missing.values())) if missing else []
        answers |= zip(missing, written, strict=True)
        self._last = list(map(weakref.ref, arrays)), answers
        return [(question, answers[question.task, question.number]) for question in questions]

    def _figure(self, target: str, answered: _Answered) -> float | None:
        """A score, or one of the counts. None if it has nothing to score."""
        if target in _COUNTS:
            return sum(target == "answered" or not answer.has_ended for _, answer in answered)
        if target in SCORES:
            answered = [pair for pair in answered if pair[0].references]
        if not answered:
            return None
        questions, answers = zip(*answered, strict=True)
        texts, references = [a.text for a in answers], [list(q.references) for q in questions]
        rows: list[Mapping[str, Any]] = [
            question.found.fields if question.found else {} for question in questions
        ]
        found = with_columns(self._functions[target], rows, texts, references)()
        if target == "exact_match":
            found = np.multiply(found, [answer.has_ended for answer in answers])
        return _mean(found, len(answered), target)


def find_score(target: str, key: str = "scores") -> Callable[..., Any]:
    """A built-in score by its name, or the user's `module:function`. Errors name `key`.

    Example:
        >>> find_score("final_number")(["It is 1,200.", "7"], [["#### 1200"], ["8"]])
        [1.0, 0.0]
    """
    if names_a_module(target):
        return import_target(target, key)
    if target not in SCORES:
        raise ConfigError(
            f"{key}: there is no score {target!r}.{did_you_mean(target, SCORES)} Use "
            f"{', '.join(SCORES)}, or module:function for your own."
        )
    require_libraries(target)
    return SCORES[target]


def with_columns(
    function: Callable[..., Any], rows: Sequence[Mapping[str, Any]], /, *first: Any, **given: Any
) -> Callable[[], Any]:
    """A user's score or reward, ready to be called, with the keywords that it takes.

    Those are `given`, and a list for each field of `rows`. A coroutine is run to its end.

    Raises:
        ConfigError: if the function needs an argument that is not there.

    Example:
        >>> def doubled(x, times):
        ...     return [one * times for one in x]
        >>> with_columns(doubled, [{"x": 1, "y": 5}, {"x": 2}], times=2, unused=0)()
        [2, 4]
    """
    signature = inspect.signature(function)
    parameters = list(signature.parameters.values())
    takes_all = any(one.kind is one.VAR_KEYWORD for one in parameters)
    taken, named = {one.name for one in parameters[: len(first)]}, signature.parameters
    fields = dict.fromkeys(field for row in rows for field in row)
    keywords = {
        name: given[name] if name in given else [row.get(name) for row in rows]
        for name in fields | given
        if name not in taken and (takes_all or name in named)
    }
    try:
        signature.bind(*first, **keywords)
    except TypeError as error:
        name, have = getattr(function, "__name__", "A function"), one_line(", ".join(fields))
        raise ConfigError(f"{name}: {error}. The records have: {have or 'no more':.200}.") from None

    def call() -> Any:
        found = function(*first, **keywords)
        return asyncio.run(found) if inspect.iscoroutine(found) else found

    return call


def _name(target: str) -> str:
    return target.rpartition(":")[2]


def _check_names(targets: list[str]) -> None:
    names = [*map(_name, targets), *_COUNTS]
    if twice := [name for name in names if names.count(name) > 1]:
        raise ConfigError(f"Two figures would be logged as val/{twice[0]}. Rename your function.")


def _mean(found: Any, count: int, target: str) -> float | None:
    """Of a number for each record, where None is left out; or one number for all."""
    if isinstance(found, numbers.Real) or getattr(found, "ndim", None) == 0:
        return float(found)
    values = list(found) if isinstance(found, list | tuple) or hasattr(found, "ndim") else None
    given = [x for x in values or () if x is not None]
    if (
        values is None
        or len(values) != count
        or any(isinstance(x, str) or np.ndim(x) for x in given)
    ):
        raise ConfigError(
            f"The score {target} gave {one_line(repr(found)):.60} for {count} record(s). Return a "
            "number for each, or one for all."
        )
    return float(np.mean(given)) if given else None


def _scores_by_task(data: PreparedData) -> dict[str, list[str]]:
    """Of the tasks that have both scores and questions, by their final names."""
    config, sources = data.config, data.sources
    wanted = {
        name: _scores_of(config, config.data.tasks[sources[name]], questions)
        for name, questions in data.questions.items()
    }
    found = {name: scores for name, scores in wanted.items() if scores}
    for source in dict.fromkeys(sources.values()):
        is_scored = any(sources[name] == source for name in found)
        if config.data.tasks[source].scores and not is_scored:
            logger.warning(
                "tasks.%s is not scored: no validation record has a prompt.", one_line(source)
            )
    if sources and config.train.exact_match and not found:
        logger.warning("There is no exact match to give: no validation record has a prompt.")
    return found


def _scores_of(config: Config, task: Task, questions: Questions) -> list[str]:
    exact, own = ["exact_match"] if config.train.exact_match else [], task.scores
    if own is None and (exact or config.train.max_answers):
        own = _usual_scores(questions)
    return list(dict.fromkeys([*(own or ()), *exact]))


def _usual_scores(questions: Questions) -> list[str]:
    """That of the task tag which these questions about pictures have in common, if any."""
    score, *others = {asked_for(prompt.text).score for prompt in questions.some(_SAMPLED_TAGS)}
    if score is None or others:
        return []
    try:
        require_libraries(score)
    except ConfigError as error:
        logger.warning("A task's usual score is left out. %s", error)
        return []
    return [score]
