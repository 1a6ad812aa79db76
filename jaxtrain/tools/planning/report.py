"""Whether a job fits a card, how long a step may take there, and what to set if it does not fit."""

import functools
import logging
import math
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jaxtrain.config.changes import refused
from jaxtrain.config.schema import Config
from jaxtrain.core import kernel_choices, target
from jaxtrain.core.sharding import check_batch_size, make_mesh
from jaxtrain.recipes import fitting
from jaxtrain.recipes.assembly import compute_dtype
from jaxtrain.recipes.bare_steps import BareSteps
from jaxtrain.recipes.building import make_recipe
from jaxtrain.recipes.origins import is_resume
from jaxtrain.recipes.recipe import Recipe, has_validation
from jaxtrain.tools.planning.absent import COMPILER_OPTIONS, absent_cards
from jaxtrain.tools.planning.cards import CARDS, memory_fraction
from jaxtrain.tools.planning.estimate import KERNEL_SECONDS, estimate
from jaxtrain.tools.planning.program import Program

logger = logging.getLogger(__name__)

_MOST_ADVISED_CARDS = 64
_PRODUCT_RATES = {"bfloat16": "products", "tf32": "tf32_products", "float32": "float32_products"}


def bare_steps(config: Config, recipe: Recipe, devices: list[Any]) -> BareSteps:
    """The steps that `train` would run on these `absent_cards`."""
    kernel_choices.begin_run(deterministic=config.train.deterministic)
    mesh = make_mesh(**config.mesh.model_dump(), devices=devices)
    check_batch_size(config.data.batch_size, config.train.accumulation or 1, mesh)
    return BareSteps(config, recipe, mesh, COMPILER_OPTIONS)


def card_report(config: Config, recipe: Recipe, name: str, count: int) -> tuple[dict, Program]:
    """The figures, ready for JSON, and the training step, on `count` of the card `name`."""
    card = CARDS[name]
    with absent_cards(card, count) as devices:
        steps, limit = bare_steps(config, recipe, devices), fitting.usable_bytes()
        accumulation = _accumulation(steps)
        program = Program(steps.compiled(accumulation).as_text())
        train_bytes = steps.peak_bytes(accumulation)
        eval_bytes = steps.peak_bytes(accumulation, train=False) if has_validation(recipe) else 0
        fits = max(train_bytes, eval_bytes) <= limit
        advice = None if fits else _advice(steps, name, accumulation)
        precision = _precision(config)
    if steps.mesh.size < count:
        logger.warning("The mesh uses %d of the %d cards.", steps.mesh.size, count)
    parts = estimate(program, card.rates)
    calls = (kernel.library_call for kernel, _ in program.executed())
    report = {
        "name": name,
        "kind": card.kind,
        "devices": steps.mesh.size,
        "precision": precision,
        "cudnn_attention": any("fmha" in call for call in calls),
        "accumulation": accumulation,
        "fits": fits,
        "usable_bytes": int(limit),
        "train_bytes": train_bytes,
        "eval_bytes": eval_bytes,
        "host_waits": len(program.host_waits()),
        "estimated_step_ms": sum(parts.values()),
        "estimated_parts_ms": parts,
        "assumed_rates": card.rates._asdict(),
        "advice": advice,
    }
    return report, program


def _precision(config: Config) -> str:
    dtype = np.dtype(compute_dtype(config) or "float32").name
    is_rounded = config.train.precision == "tf32" and target.current().has_bfloat16
    return "tf32" if is_rounded else dtype


def _accumulation(steps: BareSteps) -> int:
    """What `train` would take."""
    config = steps.config
    if count := config.train.accumulation or fitting.kept_accumulation(config, steps.mesh):
        return count
    if not fitting.can_be_fitted(steps.recipe):
        return 1
    return _fewest(steps) or fitting.possible_counts(config, steps.mesh)[-1]


def _fewest(steps: BareSteps) -> int | None:
    limit, counts = fitting.usable_bytes(), fitting.possible_counts(steps.config, steps.mesh)
    need = functools.partial(fitting.needed_bytes, steps, limit=limit)
    return fitting.fewest_that_fit(counts, need, limit, steps.state_bytes)


def _advice(steps: BareSteps, name: str, accumulation: int) -> list[str] | None:
    """The arguments to add, with which the job has been compiled and fits. None if none do."""
    config, count, limit = steps.config, steps.mesh.size, fitting.usable_bytes()
    if accumulation < fitting.possible_counts(config, steps.mesh)[-1] and (fit := _fewest(steps)):
        return [f"train.accumulation={fit}"]
    for changes, cards in _remedies(steps):
        changed = config.changed(train={"accumulation": None}, **changes)
        if is_resume(config.run_dir) and refused(config, changed):
            continue
        with absent_cards(CARDS[name], cards) as devices:
            other = bare_steps(*make_recipe(changed), devices)
            most = fitting.possible_counts(other.config, other.mesh)[-1]
            if other.state_bytes > limit or fitting.needed_bytes(other, most, limit) > limit:
                continue
        words = [f"--devices {cards}"] if cards != count else []
        words += [
            f"{section}.{key}={str(value).lower()}"
            for section, keys in changes.items()
            for key, value in keys.items()
            if getattr(getattr(config, section), key) != value
        ]
        if not fitting.can_be_fitted(other.recipe):
            return [*words, f"train.accumulation={most}"]
        return [*words, "train.accumulation=null"] if config.train.accumulation else words
    return None


def _remedies(steps: BareSteps) -> Iterator[tuple[dict[str, dict[str, Any]], int]]:
    """Changes to the config, and a number of cards, in order of cost. Each includes the last."""
    config, cards = steps.config, steps.mesh.size
    model: dict[str, Any] = {}
    if not config.model.remat:
        model = {"remat": True}
        yield {"model": model}, cards
    if not config.model.frozen_dtype and jax.tree.leaves(steps.state.frozen):
        model = model | {"frozen_dtype": "bfloat16"}
        yield {"model": model}, cards
    tensor = steps.mesh.shape["tensor"]
    cards *= 1 if steps.mesh.shape["data"] > 1 else 2
    while cards <= max(_MOST_ADVISED_CARDS, steps.mesh.size):
        shards = cards // tensor
        batch = {"batch_size": shards * math.ceil(config.data.batch_size / shards)}
        yield {"model": model, "mesh": {"data": 1, "fsdp": shards}, "data": batch}, cards
        cards *= 2


def describe_card(report: dict[str, Any]) -> Iterator[str]:
    """`card_report` as lines."""
    attention = ", with cuDNN's attention" if report["cudnn_attention"] else ""
    yield "On {devices} x {kind}, in {precision}{}, by XLA's compiler:".format(attention, **report)
    rates, parts = report["assumed_rates"], report["estimated_parts_ms"]
    speeds = f"products at {rates[_PRODUCT_RATES[report['precision']]] / 1e12:,.0f}"
    speeds += f" and attention at {rates['attention'] / 1e12:,.0f}" if attention else ""
    verdict = "yes"
    if not report["fits"]:
        verdict = "no. Lower data.seq_len, train adapters (model.lora), or take a larger card"
    if report["advice"]:
        verdict = f"no. It fits with: {' '.join(report['advice'])}"
    evaluation = _size(report["eval_bytes"]) if report["eval_bytes"] else "none"
    lines = {
        "fits": verdict,
        "microbatches": report["accumulation"],
        "training": f"{_size(report['train_bytes'])} on each card",
        "evaluation": evaluation,
        "usable": f"{_size(report['usable_bytes'])}: {fitting.USABLE_SHARE:.0%} of the "
        f"{memory_fraction():.0%} that JAX takes (XLA_PYTHON_CLIENT_MEM_FRACTION)",
        "host waits": f"{report['host_waits']} in a training step",
        "step time": f"{report['estimated_step_ms']:,.1f} ms, an estimate and no measurement: "
        + ", ".join(f"{part} {time:,.1f}" for part, time in parts.items() if time),
        "assuming": f"{speeds} TFLOP/s, memory at {rates['memory'] / 1e9:,.0f} and "
        f"links at {rates['link'] / 1e9:,.0f} GB/s, {KERNEL_SECONDS * 1e6:.0f} µs a kernel, "
        "and no overlap",
    }
    yield from (f"  {label:<13}{text}" for label, text in lines.items())


def _size(size: int) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:,.1f} MB"
