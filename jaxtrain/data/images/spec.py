"""What describes a diffusion model's tasks, before and after they are prepared."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from jaxtrain.data.images.rows import LatentRows, PixelRows

ImageRows = PixelRows | LatentRows


@dataclass(frozen=True)
class ImageSpec:
    """Where a task's pictures or latents are, and how to read them.

    Attributes:
        path: A folder, a metadata file or a file of arrays. A list may hold one of these.
        val_path: The same for validation data. Without it, a part of `path` is held out.
        encoding: Of metadata and caption files: "auto", or a codec's name.
        layout: Of latents: "channels_first", "channels_last", or "auto" to go by their shape.
        latent_scale: Multiplies the latents.
        unconditional: A file with the embedding of the empty prompt.
        fields: `text` names the column of a table that has the captions.
    """

    name: str
    path: str | Sequence[str]
    val_path: str | Sequence[str] | None = None
    encoding: str = "auto"
    layout: str = "auto"
    latent_scale: float = 1.0
    unconditional: str | None = None
    fields: Mapping[str, Any] | None = None


@dataclass(frozen=True)
class ImageTasks:
    """Rows by task name, and what a model must know of them.

    Attributes:
        val: Leaves out the tasks that have no validation rows.
        shape: `(H, W, C)` of a row's image or latents.
        fingerprints: Hashes of the rows, by config key, wherever their files lie.
        summary: Lines to show the user.
        captions: Of pixels: the distinct training captions, sorted; 100,000 at most.
        embedding_shape: Of latents: `(L, D)` of a row's text embeddings.
        unconditional: Of latents: `float32[L, D]`, padded with zeros, if a task names one.
        unconditional_mask: Its `bool[L]`.
        layout: Of latents: that of the files. Rows always have their channels last.
    """

    kind: Literal["pixels", "latents"]
    train: dict[str, ImageRows]
    val: dict[str, ImageRows]
    shape: tuple[int, int, int]
    fingerprints: dict[str, str]
    summary: list[str]
    captions: list[str] = field(default_factory=list)
    embedding_shape: tuple[int, int] | None = None
    unconditional: np.ndarray | None = None
    unconditional_mask: np.ndarray | None = None
    layout: str = "channels_last"
    latent_scale: float = 1.0
