"""Pictures, sound and video in a record, which not every model can take in."""

import re
from collections.abc import Mapping
from typing import Any

from jaxtrain.data.records.fields import Column
from jaxtrain.data.records.lines import Misread

PICTURE = "<image>"
"""Marks the place of a picture in a text."""

PICTURE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jfif", ".png", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".ppm", ".pgm"),
    *(".heic", ".heif", ".avif", ".jxl"),  # Not decoded, but a refusal beats leaving them out.
)
PICTURE_TAG = re.compile(rf"<img>([^<>\n]+(?i:{'|'.join(map(re.escape, PICTURE_SUFFIXES))}))</img>")
"""Names a picture inside a text, as in Qwen-VL's files."""

_KINDS = ("image", "audio", "video")
MEDIA_FIELDS = frozenset(name for kind in _KINDS for name in (kind, f"{kind}s"))


def refuse_media(name: str, ignore_image: bool) -> bool:
    """Whether a field's name or a part's type is that of a picture that may be left out.

    Raises:
        Misread: It is that of any other picture, of sound or of video.
    """
    if "audio" in name or "video" in name:
        kind = "sound" if "audio" in name else "video"
        raise Misread(
            f"has {kind} ({name!r:.40}), which a language model cannot take in. Remove it to "
            "train on the text alone, or use a recipe of your own."
        )
    if "image" in name and not ignore_image:
        raise Misread(
            "has an image, which a language model cannot see. Set `ignore_image: true` to train "
            "on the text alone, or `recipe: vlm` for a model that sees it."
        )
    return "image" in name


def is_picture(part: Mapping[Column, Any]) -> bool:
    """Whether a part of a turn is a picture, or stands for one."""
    return "image" in str(part.get("type")).casefold() or bool(
        part.get("image") and "text" not in part
    )


def refuse_media_fields(
    fields: Mapping[Column, Any], ignore_image: bool, names: frozenset[str] = MEDIA_FIELDS
) -> None:
    """Raises `Misread` if one of the fields `names` is filled."""
    for name in sorted(names.intersection(fields)):
        if fields[name]:
            refuse_media(name, ignore_image)


def holds_picture(value: Any, *, by_name: bool) -> bool:
    """Whether a cell has a picture's bytes or, with `by_name`, the name of a picture's file."""
    value = value[0] if type(value) is list and value else value
    if isinstance(value, Mapping) and "bytes" in value:
        return bool(value["bytes"]) or holds_picture(value.get("path"), by_name=by_name)
    if isinstance(value, bytes):
        return value.startswith((b"\x89PNG", b"\xff\xd8\xff", b"GIF8", b"RIFF"))
    return by_name and isinstance(value, str) and value[-5:].lower().endswith(PICTURE_SUFFIXES)
