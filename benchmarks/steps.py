"""Times training steps of several sides in one process, in turns."""

import itertools
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

from jaxtrain.cli import runtime
from jaxtrain.config.schema import Config
from jaxtrain.recipes.registry import configure

Step = Callable[[], Any]


def own_trainer(config: Config) -> tuple[Any, Any]:
    """The `Trainer` that the command would run on one device, and its recipe."""
    config = runtime.tune_cpu(configure(config).changed(cpu={"devices": 1}))
    runtime.start_jax()
    import jaxtrain
    from jaxtrain.recipes import assembly, fitting
    from jaxtrain.recipes.building import make_recipe

    (config, recipe), mesh = make_recipe(config), jaxtrain.make_mesh()
    accumulation, recipe = fitting.choose_accumulation(config, recipe, mesh)
    return assembly.make_trainer(config, recipe, mesh, accumulation), recipe


def own_step(trainer: Any, prepare: Callable[[Any, Any, int], Any]) -> Step:
    """Reads a batch, has `prepare(state, batch, number)` change it, and learns from it."""
    numbers = itertools.count()

    def step() -> float:
        number = next(numbers)
        batch = prepare(trainer.state, trainer.loader.batch(number), number)
        trainer.state, metrics = trainer.train_step(trainer.state, batch)
        return float(metrics["loss"])

    return step


def compare(sides: Mapping[str, Step], baseline: str, rounds: int) -> None:
    """Prints each side's median after an untimed step, and the baseline's time over it."""
    times: dict[str, list[float]] = {name: [] for name in sides}
    for _ in range(1 + rounds):
        for name, step in sides.items():
            start = time.perf_counter()
            step()
            times[name].append(time.perf_counter() - start)
    for name, (first, *rest) in times.items():
        ratios = [theirs / own for theirs, own in zip(times[baseline][1:], rest, strict=True)]
        print(
            f"{name}: {statistics.median(rest):.2f} s a step, {first:.0f} s for the first; ratio "
            f"{statistics.median(ratios):.2f} ({min(ratios):.2f}-{max(ratios):.2f})"
        )
