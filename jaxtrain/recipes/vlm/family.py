"""What a family of vision-language models must say about itself. Imports no JAX."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Protocol

import numpy as np

from jaxtrain.models.pretrained.family import Tensor
from jaxtrain.models.transformer_config import TransformerConfig

Files = Mapping[str, Mapping[str, Any]]
"""The JSON files that describe a model and its processor, by name."""


@dataclasses.dataclass(frozen=True)
class VisionShape:
    """An encoder of square tiles, and its connector.

    Attributes:
        blocks: the encoder's blocks.
        tile, patch: their sides, in pixels.
        merge: the connector makes one token of `merge` by `merge` patches.
        mean, std: normalise each channel of pixels that run from 0 to 255.
        token_id: stands in a row for each of a picture's vectors.
    """

    blocks: TransformerConfig
    tile: int
    patch: int
    merge: int
    mean: tuple[float, ...]
    std: tuple[float, ...]
    token_id: int

    @property
    def tokens_per_tile(self) -> int:
        """How many of a row's positions a tile takes."""
        return (self.tile // self.patch // self.merge) ** 2


class Tiling(Protocol):
    """How a processor turns a picture into tiles and text. Its `repr` names all its settings."""

    @property
    def token(self) -> str:
        """What the chat template writes for a picture."""

    @property
    def tile(self) -> int:
        """The side of a tile, in pixels."""

    def text(self, height: int, width: int) -> str:
        """What stands for a picture of this size, with one `token` for each of its vectors."""

    def tiles(self, pixels: np.ndarray) -> np.ndarray:
        """`uint8[tiles, tile, tile, 3]`, of `uint8[height, width, 3]`."""


@dataclasses.dataclass(frozen=True)
class VisionFamily:
    """How the models of one `model_type` are stored, and how they are shown a picture.

    Attributes:
        read_shapes: those of the language model and of the encoder. Like `read_tiling`, it raises
            a ConfigError for a setting that is not implemented.
        capped: the files of a processor that keeps to a longest side and to a number of tiles.
        with_language: the files of the model with another language shape, such as a grown one.
        tensors: the stored tensors by name, for our parameters' paths.
    """

    model_type: str
    read_shapes: Callable[[Files], tuple[TransformerConfig, VisionShape]]
    read_tiling: Callable[[Files], Tiling]
    capped: Callable[[Files, int | None, int | None], Files]
    with_language: Callable[[Files, TransformerConfig], Files]
    tensors: Callable[[Iterable[str]], dict[str, Tensor]]
