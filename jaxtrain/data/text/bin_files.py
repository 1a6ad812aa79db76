"""Reading a .bin file of ids, which does not state their type."""

import re
from pathlib import Path

import numpy as np

from jaxtrain.errors import DataError

# llm.c's shards start with 256 int32: a number that tells the ids' type, a version and a count.
_SHARD_MAGIC = {20240520: "<u2", 20240801: "<u4"}
_SHARD_HEADER_BYTES = 1024
_OTHER_FORMATS = {
    rb"MMIDIDX": "a Megatron index",
    rb"LITPKDS": "a packed data set of Lit-GPT",
    rb"GGUF.\0\0\0": "a GGUF file",
    rb"\x89HDF": "an HDF5 file",
    rb"ARROW1": "an Arrow file",
    rb"PAR1\x15": "a Parquet file",
    rb"\x1f\x8b\x08[\0\x08]": "a gzip file",
    rb'...\0\0\0\0\0\{"': "a safetensors file",
    rb"version https://git-lfs": "a Git LFS pointer",
}
_SAMPLE_BYTES = 1 << 17


def load_bin(path: Path, dtype_name: str) -> tuple[np.ndarray, str | None]:
    """The ids, and a warning if they look misread.

    "auto" means uint16, and refuses a file that looks misread. A named type is taken at its word.
    """
    size = path.stat().st_size
    with path.open("rb") as file:
        head = file.read(_SAMPLE_BYTES)
    if head.startswith((b"\x93NUMPY", b"PK\x03\x04")):
        raise DataError(f"{path} was saved by NumPy or PyTorch. Rename it to .npy or .pt.")
    for magic, what in _OTHER_FORMATS.items():
        if re.match(magic, head, re.DOTALL):
            raise DataError(f"{path} has the header of {what}. Save the ids alone, as .npy.")
    if shard_dtype := _SHARD_MAGIC.get(int.from_bytes(head[:4], "little")):
        return _load_shard(path, head, np.dtype(shard_dtype)), None
    dtype = np.dtype("uint16" if dtype_name == "auto" else dtype_name).newbyteorder("<")
    if size % dtype.itemsize:
        raise DataError(
            f"{path} has {size} bytes, which is no whole number of {dtype.name} ids. Set dtype, "
            "or copy the file again."
        )
    ids = np.memmap(path, dtype, "r")
    if len(ids) >= 32 and ids[:4096].any() and not ids[1:4096:2].any():
        raise DataError(
            f"{path} has 0 for every second id when read as {dtype.name}, so its ids are wider. "
            "Set dtype (uint32 or int64)."
        )
    if dtype.itemsize != 2 or not _look_wider(ids):
        return ids, None
    doubt = f"{path} seems to hold wider ids than {dtype.name}: every second one is tiny."
    if dtype_name == "auto":
        raise DataError(f"{doubt} Set dtype (uint32 or int64; uint16 if that is right).")
    return ids, f"{doubt} It is read as {dtype.name}, as dtype says."


def _load_shard(path: Path, head: bytes, dtype: np.dtype) -> np.ndarray:
    promised = int.from_bytes(head[8:12], "little")
    held, rest = divmod(max(path.stat().st_size - _SHARD_HEADER_BYTES, 0), dtype.itemsize)
    if rest or not held or promised not in (0, held):
        raise DataError(
            f"{path} holds {held:,} ids, but its header promises {promised:,}. Copy the file again."
        )
    return np.memmap(path, dtype, "r", offset=_SHARD_HEADER_BYTES)


def _look_wider(ids: np.ndarray) -> bool:
    """Whether these are the halves of 32-bit ids, of which the upper ones stay small."""
    sample = ids[: _SAMPLE_BYTES // 2].view("<u2")
    is_even = len(ids) >= 16 and len(ids) % 2 == 0
    return bool(is_even and sample[1::2].max() < 16 and sample[::2].max() >= 64)
