"""Marks that say whether a turn or a record is to be trained on."""

from collections.abc import Mapping
from typing import Any

from jaxtrain.data.records.fields import Column
from jaxtrain.data.records.lines import BadRecord

_WEIGHTS = ("weight", "loss_weight")
_VERDICTS = ("label", "kto_tag")
TURN_FLAGS = frozenset(
    {*_WEIGHTS, "label", "train", "training", "trainable", "loss", "loss_mask", "masked"}
)
RECORD_FLAGS = frozenset({*_WEIGHTS, *_VERDICTS, "train", "loss"})

# By their spelling, since a table's cells and JSON's numbers are text.
_BOOLEANS = {"true": True, "false": False}
_SWITCHES = {**_BOOLEANS, "1": True, "1.0": True, "0": False, "0.0": False}


def _spelling(value: Any) -> str:
    return str(value).strip().lower()


def turn_flag(turn: Mapping[Column, Any], name: str) -> bool | None:
    """Whether the flag `name` lets a turn be scored. None if it is no such flag here."""
    is_on = (_BOOLEANS if name in _VERDICTS else _SWITCHES).get(_spelling(turn[name]))
    if is_on is None and name in _WEIGHTS:
        raise BadRecord(
            f"has a turn whose {name!r} is {turn[name]!r:.40}. A turn is scored or not: make it "
            "1 or 0."
        )
    return not is_on if name == "masked" and is_on is not None else is_on


def record_flag(row: Mapping[Column, Any], name: str, is_text: bool) -> bool | None:
    """Whether the flag `name` lets a record be trained on. None if it is no such flag here.

    A `label` is often a class and a `loss` a measurement, so only true and false count for them.
    A text's label is always its class.
    """
    if is_text and name in _VERDICTS:
        return None
    return (_SWITCHES if name in _WEIGHTS else _BOOLEANS).get(_spelling(row[name]))
