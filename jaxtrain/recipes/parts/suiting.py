"""Chooses the rows, the batch, the length and the intervals that a config leaves open."""

import math

import jax

from jaxtrain.config.schema import Config
from jaxtrain.data.preparation.spec import DEFAULT_SEQ_LEN, Rows, Sizes
from jaxtrain.data.preparation.tasks import PreparedTasks
from jaxtrain.errors import DataError

CHOSEN_KEYS = {
    "data": ("seq_len", "pack", "batch_size", "drop_last"),
    "train": ("epochs", "steps", "eval_every"),
}
_ENOUGH_STEPS, _MOST_PASSES = 300, 20
_ENOUGH_STEPS_FROM_SCRATCH, _MOST_PASSES_FROM_SCRATCH = 1000, 30
_CONTEXT_FROM_SCRATCH = 8192
_FEW_ROWS, _SMALL_BATCH = 128, 4


def suited_rows(config: Config, is_new: bool, sizes: Sizes) -> Rows:
    """Rows that hold the longest record, and that are packed if enough steps are left then."""
    data, context = config.data, config.model.max_len or _CONTEXT_FROM_SCRATCH
    seq_len, pack = data.seq_len or sizes.natural or DEFAULT_SEQ_LEN, data.pack
    is_open = not data.truncate and (is_new or config.purpose == "eval")
    if is_open and sizes.needed > context:
        longer = "" if config.model.pretrained or not is_new else ", or raise model.max_len"
        raise DataError(
            f"{sizes.where()} takes {sizes.needed:,} tokens, but the model's context is "
            f"{context:,}. Shorten or remove it{longer}. To cut such records and leave such pairs "
            f"out, set data.seq_len={context}."
        )
    if is_open:
        seq_len = min(max(seq_len, _rounded(sizes.needed)), context)
    if is_new and sizes.longest and "pack" not in data.given():
        batches = sizes.tokens / seq_len / data.batch_size
        has_steps = config.train.given().get("steps")
        pack = batches >= 1 if has_steps else batches * (config.train.epochs or 1) >= _ENOUGH_STEPS
        if is_open and not pack:
            seq_len = min(seq_len, _rounded(sizes.longest))
    return Rows(seq_len, pack)


def _rounded(length: int) -> int:
    unit = 16 if length <= 256 else 128  # Kernels take long rows in blocks.
    return -(-length // unit) * unit


def suited_length(config: Config, prepared: PreparedTasks) -> Config:
    """A new run's config with enough steps to learn from its rows, and not many more."""
    rows = sum(map(len, prepared.train.values()))
    are_records = all(train.records for train, _ in prepared.parts.values())
    if are_records and rows < config.data.batch_size:
        config = config.with_defaults(data={"drop_last": False})
    if config.train.has_length:
        return config
    enough, most = _ENOUGH_STEPS_FROM_SCRATCH, _MOST_PASSES_FROM_SCRATCH
    if config.model.pretrained:
        enough, most = _ENOUGH_STEPS, _MOST_PASSES
    if not are_records:
        steps = min(config.train.steps or 0, most * max(rows // config.data.batch_size, 1))
        return config.with_defaults(train={"steps": steps})

    parts = max(jax.device_count(), config.mesh.fewest_devices) * (config.train.accumulation or 1)
    if rows < _FEW_ROWS and _SMALL_BATCH % parts == 0:
        config = config.with_defaults(data={"batch_size": _SMALL_BATCH})
    config = config.with_defaults(data={"drop_last": False})
    steps_per_epoch = math.ceil(rows / config.data.batch_size)
    epochs = min(math.ceil(enough / steps_per_epoch), most)
    steps = epochs * steps_per_epoch
    every = steps_per_epoch * max(epochs // 10, 1) if epochs >= 5 else math.ceil(steps / 5)
    return config.with_defaults(
        train={"epochs": epochs, "eval_every": every, "log_every": min(max(steps // 20, 1), 50)},
        checkpoint={"every": every},
    )


def with_shares_by_size(config: Config, prepared: PreparedTasks) -> Config:
    """A new run's config in which tasks that were split off automatically are weighted by size."""
    tasks, is_balanced = (
        dict(config.data.tasks),
        {"strategy", "temperature"} & {*config.data.given()},
    )
    for source, task in tasks.items():
        sizes = {
            n: len(rows) for n, rows in prepared.train.items() if prepared.sources[n] == source
        }
        if len(sizes) < 2 or is_balanced or task.task_field is not None or task.task_weights:
            continue
        weight, total = task.weight, sum(sizes.values())
        weights = {
            name: {step: w * size / total for step, w in weight.items()}
            if isinstance(weight, dict)
            else weight * size / total
            for name, size in sizes.items()
        }
        tasks[source] = task.model_copy(update={"task_weights": weights})
    return config.changed(data={"tasks": tasks})


def describe_choices(given: Config, chosen: Config) -> list[str]:
    """A line with the keys that the data has decided, if it has any."""
    keys = [
        f"{section}.{key}={str(value).lower()}"
        for section, names in CHOSEN_KEYS.items()
        for key in names
        if (value := getattr(getattr(chosen, section), key)) is not None
        and value != getattr(getattr(given, section), key)
    ]
    return [f"to suit it, {' '.join(keys)}"] if keys else []
