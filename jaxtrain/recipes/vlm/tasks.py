"""From the config's tasks to rows, with a held-out part and a count of what was cut."""

import dataclasses
import logging
from collections.abc import Iterator, Mapping

import numpy as np

from jaxtrain.config.schema import Config
from jaxtrain.data.cache import digest
from jaxtrain.data.held_out import draw_held_out
from jaxtrain.data.records.notices import with_counts
from jaxtrain.data.task_errors import naming
from jaxtrain.data.tokenizer.tokenizer import Tokenizer
from jaxtrain.errors import ConfigError, DataError, one_line
from jaxtrain.recipes.lm.recipe import task_specs
from jaxtrain.recipes.vlm.examples import open_examples
from jaxtrain.recipes.vlm.records import PictureSpec
from jaxtrain.recipes.vlm.rows import PictureRows
from jaxtrain.recipes.vlm.source import Description
from jaxtrain.recipes.vlm.task_files import Source, open_records, sources_of

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class PicturePart:
    """The training or the validation part of a task. `source` is its name in the config."""

    source: str
    rows: PictureRows
    fingerprint: str
    truncated: int = 0
    dropped: int = 0


Parts = dict[str, PicturePart]


def prepare(config: Config, model: Description, tokenizer: Tokenizer) -> tuple[Parts, Parts]:
    """The parts to train on and to validate on. To evaluate, all is in the first."""
    to_evaluate, seq_len = config.purpose == "eval", config.data.seq_len or 0
    train: Parts = {}
    val: Parts = {}
    for spec in _specs(config):
        with naming(spec.text.name):
            source, val_source = sources_of(spec, to_evaluate=to_evaluate)
            own, held_out = _read(source, spec, model, tokenizer, seq_len), {}
            if val_source:
                held_out = _read(val_source, spec, model, tokenizer, seq_len)
            elif not to_evaluate:
                own, held_out = _split(own, config.data.val_fraction, config.seed)
            if extra := [name for name in held_out if name not in own]:
                raise DataError(f"only the validation records have the task {extra[0]!r}.")
            if twice := [name for name in own if name in train]:
                raise ConfigError(f"two tasks have the name {twice[0]!r}. Rename one.")
            train |= {name: _fitting(part, name, seq_len) for name, part in own.items()}
            val |= {name: _fitting(part, name, seq_len, True) for name, part in held_out.items()}
    val = {name: part for name, part in val.items() if len(part.rows)}
    index = np.concatenate([part.rows.index for part in (*train.values(), *val.values())])
    if not (to_evaluate or index["tiles"].any()):
        logger.warning("No record has a picture. If that is wrong, set the task's image_field.")
    length, tiles = int(index["length"].max()), max(int(index["tiles"].max()), 1)
    return _padded(train, length, tiles), _padded(val, length, tiles)


def _specs(config: Config) -> Iterator[PictureSpec]:
    for text, task in zip(task_specs(config), config.data.tasks.values(), strict=True):
        yield PictureSpec(text, task.image_root, task.image_field, task.caption_prompt)


def _read(
    source: Source, spec: PictureSpec, model: Description, tokenizer: Tokenizer, seq_len: int
) -> Parts:
    name, records = spec.text.name, open_records(source, spec)
    found = open_examples(records, model, tokenizer, seq_len, spec.text.skip_bad)
    skipped, reasons = found.bad
    if skipped:
        shown = "".join(f"\n  {one_line(reason)}" for reason in reasons)
        logger.warning("Skipped %d record(s) for their pictures:%s", skipped, shown)
    if found.notes:
        logger.warning("tasks.%s: the chat template %s", one_line(name), with_counts(found.notes))
    if name in found.tasks and "" in found.tasks:
        raise DataError(f"some records name the task {name!r}, and some none. Name it in each.")
    return {
        task or name: PicturePart(name, PictureRows(found.store, index, model.tiling, 0, 0), sha256)
        for task, (index, sha256) in found.tasks.items()
    }


def _split(parts: Parts, fraction: float, seed: int) -> tuple[Parts, Parts]:
    """Whole records are held out, even if the chat template makes several rows of one."""
    train, val = {}, {}
    for name, part in parts.items():
        records = np.unique(part.rows.index["record"])
        _, drawn = draw_held_out(len(records), fraction if len(records) else 0, seed)
        is_drawn = np.isin(part.rows.index["record"], records[drawn])
        train[name], val[name] = (
            _with_index(part, part.rows.index[chosen], [part.fingerprint, drawn.tolist(), what])
            for chosen, what in ((~is_drawn, "train"), (is_drawn, "val"))
        )
    return train, val


def _with_index(part: PicturePart, index: np.ndarray, key: object) -> PicturePart:
    rows = dataclasses.replace(part.rows, index=index)
    return dataclasses.replace(part, rows=rows, fingerprint=digest(key))


def _fitting(part: PicturePart, name: str, seq_len: int, is_held_out: bool = False) -> PicturePart:
    """The part without the examples of which no answer is left."""
    index = part.rows.index
    is_kept = index["length"] > 0
    truncated = int((is_kept & (index["length"] < index["whole"])).sum())
    dropped = int((~is_kept).sum())
    need = f"The longest needs data.seq_len={index['whole'].max(initial=0)}; it is {seq_len}."
    if not (is_kept.any() or is_held_out):
        advice = f"{need} Raise it, or lower vlm.max_tiles." if dropped else "Add some."
        raise DataError(f"{name!r} has no record that can be used. {advice}")
    if truncated or dropped:
        logger.warning(
            "tasks.%s: of %d %srecords, %d are cut short, and %d dropped since no answer fits. %s",
            *(one_line(name), len(index), "held-out " if is_held_out else "", truncated, dropped),
            need,
        )
    kept = _with_index(part, index[is_kept], part.fingerprint)
    return dataclasses.replace(kept, truncated=truncated, dropped=dropped)


def _padded(parts: Mapping[str, PicturePart], length: int, most_tiles: int) -> Parts:
    return {
        name: dataclasses.replace(
            part, rows=dataclasses.replace(part.rows, length=length, most_tiles=most_tiles)
        )
        for name, part in parts.items()
    }
