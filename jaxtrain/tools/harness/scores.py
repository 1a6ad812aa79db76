"""Runs the harness's tasks on a stored model."""

from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

from lm_eval.evaluator import evaluate

from jaxtrain.config.schema import Config
from jaxtrain.data.text.own_templates import own_template
from jaxtrain.data.tokenizer.chat_template import ChatTemplate
from jaxtrain.data.tokenizer.tokenizer import Tokenizer
from jaxtrain.errors import ConfigError, DataError, JaxtrainError
from jaxtrain.models.lm.transformer import Transformer
from jaxtrain.pretrained.tokenizer_files import tokenizer_in
from jaxtrain.recipes.building import make_recipe
from jaxtrain.recipes.loading import open_model
from jaxtrain.tools.harness.model import HarnessModel
from jaxtrain.tools.harness.tasks import describe, load_tasks


def harness_scores(
    config: Config,
    checkpoint: int | str,
    names: Sequence[str],
    *,
    shots: int | None = None,
    limit: int | None = None,
    chat: bool = False,
    trust_code: bool = False,
) -> dict[str, float]:
    """The figures of the tasks, as `TASK/METRIC`, for the model in the config's `run_dir`."""
    config, recipe = make_recipe(config.with_purpose("load"))
    data = getattr(recipe.sample_fn, "data", None)
    tokenizer = getattr(data, "tokenizer", None) or tokenizer_in(config.run_dir)
    if tokenizer is None:
        raise ConfigError(f"--harness needs a model of text; {config.run_dir} has no tokenizer.")
    template = _template(config, tokenizer) if chat else None
    tasks = load_tasks(names, shots, trust_code)
    model = open_model(config, recipe, checkpoint)
    if not isinstance(model := getattr(model, "language", model), Transformer):
        raise ConfigError(
            f"--harness needs a jaxtrain.Transformer, but the model of {config.run_dir} is a "
            f"{type(model).__name__}."
        )
    try:
        results = evaluate(
            lm=HarnessModel(model, tokenizer, template),
            task_dict=tasks,
            limit=limit,
            cache_requests=False,  # Its caches are pickles.
            log_samples=False,
            apply_chat_template=chat,
            fewshot_as_multiturn=chat,
            confirm_run_unsafe_code=trust_code,
        )
    except JaxtrainError:
        raise
    except (AssertionError, LookupError, ValueError) as error:  # How it refuses a task's data.
        raise DataError(f"The harness cannot run these tasks: {describe(error)}") from error
    return _figures(results)


def _template(config: Config, tokenizer: Tokenizer) -> ChatTemplate:
    """The model's own, or else one that gives the form of the records that it was trained on."""
    if source := own_template(config.samples.format, tokenizer):
        settings = {"eos_token": tokenizer.eot_text, **tokenizer.settings}
        return ChatTemplate(settings | {"chat_template": source})
    if tokenizer.template:
        return tokenizer.template
    raise ConfigError(f"{config.run_dir} has no chat template. Leave --chat out.")


def _figures(results: Mapping[str, Any]) -> dict[str, float]:
    """The harness names a figure `METRIC,FILTER`, where the filter is mostly `none`."""
    figures: dict[str, float] = {}
    for task, found in results["results"].items():
        for key, value in found.items():
            if "," in key and isinstance(value, Real):
                figures[f"{task}/{key.removesuffix(',none')}"] = float(value)
        if counts := results["n-samples"].get(task):
            figures[f"{task}/records"] = min(counts["effective"], counts["original"])
            figures[f"{task}/shots"] = results["n-shot"][task]
    return figures
