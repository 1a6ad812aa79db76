"""Finding latents, text embeddings and masks among files of arrays, and checking their form."""

import logging
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jaxtrain.data.files.arrays import ARRAY_SUFFIXES, BFLOAT16, read_arrays
from jaxtrain.data.files.listing import Listing, existing, list_files
from jaxtrain.data.files.paths import name_files
from jaxtrain.data.files.remote import local_paths
from jaxtrain.errors import DataError

logger = logging.getLogger(__name__)

_ROLES = {
    **dict.fromkeys(("latents", "latent"), "latents"),
    **dict.fromkeys(("text_embeddings", "text_embedding", "prompt_embeds"), "text_embeddings"),
    **dict.fromkeys(("text_mask", "attention_mask", "prompt_attention_mask"), "text_mask"),
}
# Each gives what comes before a role, the role, and what follows: 7_latents.npy, latents/7.npy.
_ROLE_IN_FILE = re.compile(rf"(?is)(|.*?[/._-])({'|'.join(_ROLES)})(|[._-][^/]+)\.\w+")
_ROLE_IN_FOLDER = re.compile(rf"(?is)(|.*?/)({'|'.join(_ROLES)})(/.+)\.\w+")
_BLOCK_VALUES = 1 << 22


class Found(NamedTuple):
    """An array, and the file that it is from."""

    array: np.ndarray
    path: Path


class LatentArrays(NamedTuple):
    """Latents `[n, _, _, _]`, embeddings `[n, L, D]` and a mask `bool[n, L]`."""

    latents: Found
    embeddings: Found
    mask: np.ndarray


def whole_arrays(listing: Listing) -> list[str]:
    """The files at the top of a folder that are named latents.npy, text_mask.pt and so on."""
    return [n for n in listing.ending_in(ARRAY_SUFFIXES) if n.lower().rpartition(".")[0] in _ROLES]


def names_a_role(name: str) -> bool:
    """Whether a file's path says which array it holds: 7_latents.npy, text_mask/7.npy."""
    return _role_in(name) is not None


def read_examples(listing: Listing) -> Iterator[LatentArrays]:
    """Yields the examples of each file, or of each set of files that belong together."""
    groups: dict[tuple[str, ...], list[str]] = {}
    files, whole = listing.ending_in(ARRAY_SUFFIXES), whole_arrays(listing)
    if whole and (others := [listing.root / name for name in files if name not in whole]):
        logger.warning("Reading %s, and so leaving out %s", ", ".join(whole), name_files(others))
    for name in whole or files:
        match = _role_in(name)
        groups.setdefault((match[1], match[3]) if match else (name,), []).append(name)
    ignored: set[str] = set()
    for names in groups.values():
        found = _gather(listing.root, names, ignored)
        for role in ("latents", "text_embeddings"):
            if role not in found:
                has = ", ".join([*found, *sorted(ignored)]) or "no named array"
                raise DataError(
                    f"{listing.root / names[0]} comes with no {role} (found: {has!r:.200}). Save "
                    "latents and text_embeddings under those names in one file, or give a folder "
                    "with latents.npy and text_embeddings.npy."
                )
        latents, path = found["latents"]
        if latents.ndim == 3 and not whole and listing.path == listing.root:
            latents = latents[None]
        if latents.ndim != 4 or not latents.size:
            raise DataError(
                f"{path} has latents of shape {latents.shape}. Save [examples, channels, height, "
                "width], or the same with channels last."
            )
        embeddings, mask = _text(found, is_pooled=len(latents) > 1)
        if len(embeddings.array) != len(latents):
            raise DataError(
                f"{path} has {len(latents)} latents, but {embeddings.path} has text_embeddings "
                f"for {len(embeddings.array)}. Save one of each for every example."
            )
        yield LatentArrays(Found(latents, path), embeddings, mask)
    if ignored:
        logger.warning("Ignoring the arrays %.200r in %s", sorted(ignored), listing.path)


def read_embeddings(
    path: str | os.PathLike[str], shape: tuple[int, int] | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Text embeddings `float32[n, L, D]` and their mask `bool[n, L]`.

    Args:
        path: A file with one array, or with `text_embeddings` and perhaps `text_mask`; or a
            folder with files of those names. A matrix is one text, `[L, D]`.
        shape: The `(L, D)` that a model was trained on. Shorter texts are padded to it, and
            where L is 1 a matrix is one vector for each text.
    """
    its_mask = re.sub(r"/text_embeddings(\.\w+)$", r"/text_mask\1", os.fspath(path))
    file = existing(*local_paths([path], also=[its_mask]))
    if file.is_dir():
        root, names = file, whole_arrays(list_files(file))
    else:
        root, names = file.parent, [file.name]
        if (beside := file.with_stem("text_mask")).is_file() and file.stem == "text_embeddings":
            names.append(beside.name)
    ignored: set[str] = set()
    found = _gather(root, names, ignored, lone="text_embeddings")
    if "text_embeddings" not in found:
        has = ", ".join([*found, *sorted(ignored)]) or "no array"
        raise DataError(f"{file} has no text_embeddings (found: {has!r:.200}). Use that name.")
    source, mask = _text(found, is_pooled=shape is not None and shape[0] == 1)
    embeddings = np.concatenate(list(finite_blocks(source, "text_embeddings")))
    length, width = shape or embeddings.shape[1:]
    if embeddings.shape[2] != width or mask[:, length:].any():
        raise DataError(
            f"{file} has embeddings of shape {embeddings.shape[1:]}, but the data has "
            f"{(length, width)}. Use the same text encoder, and no more tokens."
        )
    padding = (0, 0), (0, max(length - mask.shape[1], 0))
    return np.pad(embeddings[:, :length], (*padding, (0, 0))), np.pad(mask[:, :length], padding)


def finite_blocks(found: Found, role: str) -> Iterator[np.ndarray]:
    """Yields an array's rows as blocks of float32, or raises at the first that is not finite."""
    array, path = found
    if array.dtype.kind != "f" and array.dtype != BFLOAT16:
        raise DataError(f"{path} holds {role} as {array.dtype}. Save floating-point numbers.")
    step = max(_BLOCK_VALUES // array[0].size, 1)
    for start in range(0, len(array), step):
        with np.errstate(over="ignore"):
            block = np.ascontiguousarray(array[start : start + step], "<f4")
        if not (finite := np.isfinite(block).reshape(len(block), -1).all(1)).all():
            raise DataError(
                f"{path} has NaN or infinity in {role}[{start + finite.argmin()}]. Encode that "
                "example again, in float32 if float16 overflowed, or remove it."
            )
        yield block


def _role_in(name: str) -> re.Match[str] | None:
    return _ROLE_IN_FILE.fullmatch(name) or _ROLE_IN_FOLDER.fullmatch(name)


def _gather(
    root: Path, names: Sequence[str], ignored: set[str], lone: str = ""
) -> dict[str, Found]:
    """The files' arrays by role. One alone in its file has the role in the name, else `lone`."""
    found: dict[str, Found] = {}
    for name in names:
        arrays, match = read_arrays(root / name), _role_in(name)
        by_name = (_ROLES[match[2].lower()] if match else lone) if len(arrays) == 1 else ""
        for key, array in arrays.items():
            if not (role := _ROLES.get(key.lower(), by_name)):
                ignored.update([key] if key else [])
            elif role in found:
                raise DataError(f"{found[role].path} and {root / name} both hold {role}. Keep one.")
            else:
                found[role] = Found(array, root / name)
    return found


def _text(found: Mapping[str, Found], is_pooled: bool) -> tuple[Found, np.ndarray]:
    """Embeddings `[n, L, D]` and their mask. A matrix is `[n, D]` if pooled, else `[L, D]`."""
    given, path = found["text_embeddings"]
    if given.ndim not in (1, 2, 3) or not given.size:
        raise DataError(
            f"{path} has text_embeddings of shape {given.shape}. Save [examples, tokens, width]."
        )
    is_pooled = is_pooled and given.ndim == 2
    missing_axes = (1,) * (3 - given.ndim)
    embeddings = given[:, None] if is_pooled else given.reshape(*missing_axes, *given.shape)
    shape = embeddings.shape[:2]
    if "text_mask" not in found:
        return Found(embeddings, path), np.ones(shape, bool)
    values, mask_path = found["text_mask"]
    if values.shape not in (shape, given.shape[:-1]):
        raise DataError(
            f"{mask_path} has a text_mask of shape {values.shape}, but the text_embeddings have "
            f"{given.shape}. Save one value for each token."
        )
    is_numeric = values.dtype.kind in "biuf" or values.dtype == BFLOAT16
    if not is_numeric or ((values != 0) & (values != 1)).any():
        raise DataError(f"{mask_path} has a text_mask that is not 1 for tokens and 0 for padding.")
    mask = np.asarray(values != 0).reshape(shape)
    if not (used := mask.any(1)).all():
        raise DataError(
            f"{mask_path} masks every token of example {used.argmin()}. Mark tokens with 1 and "
            "padding with 0."
        )
    return Found(embeddings, path), mask
