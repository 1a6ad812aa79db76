"""A task's examples as rows of one shape. Imports no JAX, for the loader's workers."""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from jaxtrain.data.records.store import RecordStore
from jaxtrain.recipes.vlm.examples import Example
from jaxtrain.recipes.vlm.family import Tiling


@dataclasses.dataclass(frozen=True)
class PictureRows:
    """A row has `inputs`, `targets` and `mask`, each `[length]`, `tiles`, and their `tile_count`.

    Attributes:
        index: the examples of `store` that are rows here.
        length, most_tiles: what every row is padded to.
    """

    store: RecordStore
    index: np.ndarray
    tiling: Tiling
    length: int
    most_tiles: int

    def __len__(self) -> int:
        return len(self.index)

    def __getitem__(self, number: int) -> dict[str, np.ndarray]:
        [(_, example)] = self.examples([number])
        ids, mask = np.zeros(self.length + 1, np.int32), np.zeros(self.length + 1, bool)
        ids[: len(example.ids)] = example.ids
        for start, end in example.scored:
            mask[start:end] = True
        pixels = [picture.pixels() for picture in example.pictures]
        tiles, count = tiles_of(pixels, self.tiling, self.most_tiles)
        row = {"inputs": ids[:-1], "targets": ids[1:], "mask": mask[1:]}
        return row | {"tiles": tiles, "tile_count": np.array(count, np.int32)}

    def examples(self, numbers: Iterable[int]) -> Iterator[tuple[str, Example]]:
        """Each of these rows' file and line, and its example."""
        found = self.store.read(self.index["number"][number] for number in numbers)
        return ((where, Example.from_json(stored)) for where, stored in found)

    def questions(self, count: int | None = None) -> Iterator[tuple[str, Example]]:
        """The examples that end on an answer: all, or up to `count` from all over the task."""
        count = min(len(self), len(self) if count is None else count)
        numbers = (number * len(self) // count for number in range(count))
        return ((where, example) for where, example in self.examples(numbers) if example.prompt)


def tiles_of(pictures: Sequence[np.ndarray], tiling: Tiling, least: int) -> tuple[np.ndarray, int]:
    """The pictures' tiles, with black ones up to `least`, and the number of real ones."""
    real = [tile for pixels in pictures for tile in tiling.tiles(pixels)]
    black = np.zeros((tiling.tile, tiling.tile, 3), np.uint8)
    return np.stack(real + [black] * (least - len(real))), len(real)
