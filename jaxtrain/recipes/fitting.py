"""What `train.accumulation: null` comes to: microbatches that suit a CPU's cache, or that fit."""

import dataclasses
import functools
import json
import logging
import math
import re
from collections.abc import Callable, Sequence

from jax.sharding import Mesh

from jaxtrain.config.schema import Config
from jaxtrain.core import target, tuning
from jaxtrain.core.memory import is_out_of_memory
from jaxtrain.core.sharding import check_batch_size, row_shards
from jaxtrain.recipes import run_files
from jaxtrain.recipes.bare_steps import BareSteps
from jaxtrain.recipes.origins import has_own_weights
from jaxtrain.recipes.recipe import Recipe, has_validation, is_loader
from jaxtrain.storage.paths import as_path
from jaxtrain.training import processes

logger = logging.getLogger(__name__)

CHOICE = "microbatches.json"
"""The file in which a run on accelerators keeps what it chose, and under which conditions."""

USABLE_SHARE = 0.9
"""Of JAX's memory. The rest is for libraries' workspace, samples and gaps between buffers."""

# About as many tokens as a core can work on before its activations fall out of cache. A step of
# adapters does little arithmetic for each byte, so it takes fewer, and its buffer can be kept.
_CPU_TOKENS, _CPU_LORA_TOKENS = 1024, 512


def choose_accumulation(config: Config, recipe: Recipe, mesh: Mesh) -> tuple[int, Recipe]:
    """The number of microbatches to train in, and the recipe with any file that keeps it."""
    if recipe.step_fn or is_loader(recipe.tasks):
        return config.train.accumulation or 1, recipe
    if config.train.accumulation or tuning.on_cpu():
        return on_cpu(config, recipe, row_shards(mesh)), recipe
    count = kept_accumulation(config, mesh) or _fit(BareSteps(config, recipe, mesh))
    choice = json.dumps({"accumulation": count, "for": _conditions(config, mesh)})
    return count, dataclasses.replace(recipe, files={**recipe.files, CHOICE: choice})


def accumulation_for_eval(config: Config, recipe: Recipe, mesh: Mesh) -> int:
    """On accelerators: the run's own count if it suits them, or else the fewest that fit."""
    steps, counts = BareSteps(config, recipe, mesh), possible_counts(config, mesh)
    own = config.train.accumulation or kept_accumulation(config, mesh) or 1
    counts = [count for count in counts if count >= own] or counts[-1:]
    return _fit(steps, counts, train=False)


def on_cpu(config: Config, recipe: Recipe, devices: int) -> int:
    """The config's count, or else the one that is quickest on so many CPU devices."""
    if config.train.accumulation or not (config.cpu.tune and recipe.row_tokens):
        return config.train.accumulation or 1
    tokens = _CPU_LORA_TOKENS if config.model.lora else _CPU_TOKENS
    return pick_accumulation(config.data.batch_size, recipe.row_tokens, devices, tokens)


def pick_accumulation(
    batch_size: int, seq_len: int, devices: int, tokens: int = _CPU_TOKENS
) -> int:
    """The fewest microbatches that give each device at most `tokens`, or else one row each.

    `accumulation * devices` divides `batch_size`, provided that `devices` does.
    """
    if batch_size % devices:
        return 1
    rows = batch_size // devices
    most = max(1, min(rows, tokens // seq_len))
    return rows // max(count for count in range(1, most + 1) if rows % count == 0)


def kept_accumulation(config: Config, mesh: Mesh) -> int | None:
    """What the stored run chose, if it had the same devices and settings. All processes agree."""
    if not has_own_weights(config):
        return None
    record = run_files.read_record(as_path(config.run_dir), quiet=True)
    choice = json.loads(record.files.get(CHOICE, "{}")) if record else {}
    count = choice.get("accumulation")
    is_same = choice.get("for") == _conditions(config, mesh)
    return count if is_same and count in possible_counts(config, mesh) else None


def _conditions(config: Config, mesh: Mesh) -> dict[str, object]:
    """The devices and settings that decide whether a step fits, and that a resume may change."""
    device = target.current()
    gib = round(min(processes.gather(device.memory or 0)) / 2**30)
    keys = config.model.model_dump(include={"attention", "remat", "scan_layers"})
    keys |= config.train.model_dump(include={"precision", "deterministic"})
    return {"kind": processes.gather(device.kind)[0], "gib": gib, **mesh.shape, **keys}


def possible_counts(config: Config, mesh: Mesh) -> list[int]:
    """The numbers of microbatches that split the batch evenly over `mesh`, fewest first."""
    check_batch_size(config.data.batch_size, 1, mesh)
    rows = config.data.batch_size // row_shards(mesh)
    return [count for count in range(1, rows + 1) if rows % count == 0]


def can_be_fitted(recipe: Recipe) -> bool:
    """Whether the step's shapes can be found without calling the recipe's `batch_fn`.

    That function may keep the state that it gets, so a run never gives it one of bare shapes.
    """
    return recipe.batch_fn is None or recipe.batch_shapes_fn is not None


def usable_bytes() -> float:
    """What a step may take of each device. Infinite if the device does not tell its memory."""
    return USABLE_SHARE * (target.current().memory or math.inf)


def needed_bytes(steps: BareSteps, count: int, limit: float, *, train: bool = True) -> float:
    """The peak of training and evaluation, or of the first that exceeds `limit`."""
    try:
        peak = steps.peak_bytes(count) if train else 0
        if peak <= limit and has_validation(steps.recipe):
            peak = max(peak, steps.peak_bytes(count, train=False))
    except (RuntimeError, ValueError) as error:
        # A TPU's compiler refuses what does not fit. A kernel's own memory is another matter.
        if not is_out_of_memory(error) or re.search("vmem|shared memory", str(error), re.I):
            raise
        return math.inf
    return peak


def fewest_that_fit(
    counts: Sequence[int], need: Callable[[int], float], limit: float, floor: float
) -> int | None:
    """The first of `counts` whose `need` is within `limit`, found with few calls.

    Each call takes a compilation. Need falls about as `1 / count` towards `floor`, so a line
    through the last two results says which count to try next.
    """
    too_few, enough, index = -1, len(counts), 0
    earlier = 0.0, floor
    while floor <= limit and enough - too_few > 1:
        share, size = 1 / counts[index], need(counts[index])
        too_few, enough = (too_few, index) if size <= limit else (index, enough)
        slope = (size - earlier[1]) / (share - earlier[0])
        index = (too_few + enough) // 2
        if 0 < slope < math.inf:
            index = sum(size + slope * (1 / count - share) > limit for count in counts)
            earlier = share, size
        index = min(max(index, too_few + 1), enough - 1)
    return counts[enough] if enough < len(counts) else None


def _fit(steps: BareSteps, counts: Sequence[int] = (), *, train: bool = True) -> int:
    """The fewest microbatches that fit the devices at hand. All processes find the same."""
    counts = counts or possible_counts(steps.config, steps.mesh)
    limit = min(processes.gather(usable_bytes()))
    if len(counts) == 1 or limit == math.inf:
        return counts[0]
    if not can_be_fitted(steps.recipe):
        logger.info("The recipe has no batch_shapes_fn, so the batch is not fitted to memory.")
        return counts[0]
    logger.info("Compiling the step, to find how many microbatches fit in memory.")

    def need(count: int) -> float:
        return max(processes.gather(needed_bytes(steps, count, limit, train=train)))

    # Kernels are tried only on a shape that is expected to fit. Another may then be chosen.
    expected = fewest_that_fit(counts, functools.partial(_untried, need), limit, steps.state_bytes)
    for count in counts[counts.index(expected) :] if expected else ():
        if need(count) <= limit:
            return count
    logger.warning(
        "By the compiler's analysis, even %d microbatches may not fit in %.1f GB.",
        *(counts[-1], limit / 1e9),
    )
    return counts[-1]


def _untried(need: Callable[[int], float], count: int) -> float:
    """`need(count)` with the likeliest attention kernel, or the portable one if that fails."""
    try:
        with target.building_for(dataclasses.replace(target.current(), is_planned=True)):
            return need(count)
    except Exception:  # JAX, cuDNN and Mosaic each raise their own kinds. Any other fault recurs.
        with target.shapes_only(True):
            return need(count)
