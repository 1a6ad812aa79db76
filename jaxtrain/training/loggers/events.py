"""TensorBoard's file format: tensorboardX's events, each in a record with checksums."""

import functools
import importlib.util
import sys
import time
from collections.abc import Iterator, Mapping
from typing import Any

import google_crc32c


def event_record(fields: Mapping[str, Any]) -> bytes:
    """The bytes to append to a file for an event with these fields, which happens now."""
    return _record(_event_class()(wall_time=time.time(), **fields).SerializeToString())


def whole_records(data: bytes) -> Iterator[bytes]:
    """The records of a file that are not damaged. Viewers stop at the first one that is."""
    start = 0
    while (end := start + 16 + int.from_bytes(data[start : start + 8], "little")) <= len(data):
        again = _record(data[start + 12 : end - 4])
        if again == data[start:end]:
            yield again
        elif again[:12] != data[start : start + 12]:
            return  # The length is wrong, so the next record cannot be found.
        start = end


def _record(event: bytes) -> bytes:
    """A length and an event, each with its checksum. tensorboardX's writer cannot append."""
    return b"".join(part + _checksum(part) for part in (len(event).to_bytes(8, "little"), event))


def _checksum(data: bytes) -> bytes:
    crc = google_crc32c.value(data)
    return (((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32).to_bytes(4, "little")


@functools.cache
def _event_class() -> Any:
    """Imported without the package's `__init__`, which imports PyTorch if that is installed."""
    spec = None if "tensorboardX" in sys.modules else importlib.util.find_spec("tensorboardX")
    if spec:
        sys.modules["tensorboardX"] = importlib.util.module_from_spec(spec)
    try:
        from tensorboardX.proto.event_pb2 import Event
    finally:
        if spec:  # The user's own import must find the whole package.
            for name in [name for name in sys.modules if name.split(".")[0] == "tensorboardX"]:
                del sys.modules[name]
    return Event
