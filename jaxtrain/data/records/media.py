"""Pictures, sound and video in a record, which not every model can take in."""

from collections.abc import Mapping
from typing import Any

from jaxtrain.data.records.fields import Column
from jaxtrain.data.records.lines import BadRecord

PICTURE = "<image>"
"""Marks the place of a picture in a text."""

_KINDS = ("image", "audio", "video")
MEDIA_FIELDS = frozenset(name for kind in _KINDS for name in (kind, f"{kind}s"))


class HasMedia(BadRecord):
    """A record that means nothing without its picture, sound or video. It is never just skipped."""


def refuse_media(name: str, ignore_image: bool) -> bool:
    """Whether a field's name or a part's type is that of a picture that may be left out.

    Raises:
        HasMedia: It is that of any other picture, of sound or of video.
    """
    if "audio" in name or "video" in name:
        kind = "sound" if "audio" in name else "video"
        raise HasMedia(
            f"has {kind} ({name!r:.40}), which a language model cannot take in. Remove it to "
            "train on the text alone, or use a recipe of your own."
        )
    if "image" in name and not ignore_image:
        raise HasMedia(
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
    """Raises `HasMedia` if one of the fields `names` is filled."""
    for name in sorted(names.intersection(fields)):
        if fields[name]:
            refuse_media(name, ignore_image)
