"""Callback state as JSON that comes back exactly as it went in, with no pickle."""

import base64
import collections
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

_TAG = "__type__"
_SEQUENCES: dict[str, Any] = {"tuple": tuple, "set": set, "frozenset": frozenset}
_MAPPINGS: dict[str, Any] = {"Counter": collections.Counter, "OrderedDict": collections.OrderedDict}
_FACTORIES = {kind.__name__: kind for kind in (int, float, list, set, dict)}


def encode(value: Any) -> Any:
    """A deep copy that `json.dumps` accepts. Arrays come back from `decode` as NumPy's.

    Raises:
        TypeError: for anything but numbers, text, bytes, arrays and the usual containers.
    """
    if isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
        data = encode(jax.random.key_data(value))
        return {_TAG: "key", "data": data, "impl": str(jax.random.key_impl(value))}
    if isinstance(value, np.ndarray | np.generic | jax.Array):
        return _encode_array(np.asarray(value))
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, list):
        return [encode(item) for item in value]
    if isinstance(value, Mapping):
        return _encode_mapping(value)
    if isinstance(value, bytes):
        return {_TAG: "bytes", "data": base64.b64encode(value).decode()}
    if isinstance(value, collections.deque):
        return {_TAG: "deque", "items": encode(list(value)), "maxlen": value.maxlen}
    for name, kind in _SEQUENCES.items():
        if isinstance(value, kind):
            return {_TAG: name, "items": encode(list(value))}
    raise TypeError(
        f"a {type(value).__name__} cannot be stored. Use numbers, text, arrays, and lists, "
        "tuples, sets or dicts of them."
    )


def _encode_mapping(value: Mapping[Any, Any]) -> dict[str, Any]:
    name = type(value).__name__
    if isinstance(value, collections.defaultdict) and value.default_factory in _FACTORIES.values():
        tag = {_TAG: "defaultdict", "factory": getattr(value.default_factory, "__name__", "")}
    elif name in _MAPPINGS:
        tag = {_TAG: name}
    elif all(isinstance(key, str) and key != _TAG for key in value):
        return {key: encode(item) for key, item in value.items()}
    else:
        tag = {_TAG: "dict"}
    return {**tag, "items": [[encode(key), encode(item)] for key, item in value.items()]}


def _encode_array(array: np.ndarray) -> dict[str, Any]:
    if array.dtype.names:
        raise TypeError("a structured array cannot be stored. Use a dict of arrays.")
    if array.dtype.kind in "OT":
        return {_TAG: "objects", "items": encode(array.ravel().tolist()), "shape": array.shape}
    # Only `name` tells bfloat16 and its kin apart; only `str` tells byte order and text length.
    dtype = array.dtype.name if array.dtype.isbuiltin == 2 else array.dtype.str
    data = base64.b64encode(array.tobytes()).decode()
    return {_TAG: "array", "dtype": dtype, "shape": array.shape, "data": data}


def decode(value: Any) -> Any:
    """The inverse of `encode`."""
    if isinstance(value, list):
        return [decode(item) for item in value]
    if not isinstance(value, dict):
        return value
    match value.get(_TAG):
        case None:
            return {key: decode(item) for key, item in value.items()}
        case "dict":
            return dict(decode(value["items"]))
        case "defaultdict":
            return collections.defaultdict(_FACTORIES[value["factory"]], decode(value["items"]))
        case name if name in _MAPPINGS:
            return _MAPPINGS[name](dict(decode(value["items"])))
        case "key":
            return jax.random.wrap_key_data(decode(value["data"]), impl=value["impl"])
        case "bytes":
            return base64.b64decode(value["data"])
        case "deque":
            return collections.deque(decode(value["items"]), value["maxlen"])
        case "objects":
            return np.fromiter(decode(value["items"]), object).reshape(value["shape"])
        case "array":
            flat = np.frombuffer(base64.b64decode(value["data"]), np.dtype(value["dtype"]))
            return flat.reshape(value["shape"]).copy()[()]
        case name:
            return _SEQUENCES[name](decode(value["items"]))
