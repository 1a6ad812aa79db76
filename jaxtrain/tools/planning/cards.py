"""The NVIDIA cards that a job can be planned for. The hardware figures are NVIDIA's own."""

import contextlib
import dataclasses
import os
from typing import NamedTuple

from jaxtrain.errors import ConfigError


def memory_fraction() -> float:
    """The share of a card's memory that JAX takes."""
    for name in ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"):
        if given := os.environ.get(name):
            with contextlib.suppress(ValueError):
                if 1e-6 < float(given) <= 1:
                    return float(given)
            raise ConfigError(f"{name} is {given!r:.40}. Give a share of the card, such as 0.95.")
    return 0.75


class Rates(NamedTuple):
    """What a card is assumed to reach, each a second.

    Attributes:
        products: FLOPs of matrix products of 16-bit floats.
        tf32_products, float32_products: the same for float32 inputs, rounded to TF32 or not.
        attention: FLOPs of fused attention.
        memory: bytes read or written.
        link: bytes sent to other cards.
    """

    products: float
    tf32_products: float
    float32_products: float
    attention: float
    memory: float
    link: float


@dataclasses.dataclass(frozen=True)
class Card:
    """What the compiler and the estimate need to know of a card.

    Attributes:
        kind: its name, as JAX reports it.
        memory_mib: what the driver leaves to programs.
        cores: streaming multiprocessors. `lanes`, `threads` and `shared_kib` are those of each.
        bandwidth: its memory's peak, in GB/s. `link` is that to other cards, in one direction.
        tflops: its dense peaks in bfloat16, TF32 and float32. What it lacks runs in float32.
    """

    kind: str
    capability: tuple[int, int]
    memory_mib: int
    cores: int
    lanes: int
    threads: int
    shared_kib: int
    l2_mib: int
    clock_ghz: float
    bandwidth: float
    link: float
    tflops: tuple[float, float, float]

    @property
    def rates(self) -> Rates:
        """The same shares of its peaks as an H100's 650 and 350 TFLOP/s and its 2.8 TB/s."""
        half, tf32, single = (650e12 * peak / 989 for peak in self.tflops)
        memory, link = (2.8e12 * peak / 3352 for peak in (self.bandwidth, self.link))
        return Rates(half, tf32, single, half * 350 / 650, memory, link)


# fmt: off
CARDS = {
    "h100": Card("NVIDIA H100 80GB HBM3", (9, 0), 81_000, 132, 128, 2048, 228, 50, 1.98, 3352, 450,
                 (989, 495, 67)),
    "a100": Card("NVIDIA A100-SXM4-40GB", (8, 0), 40_300, 108, 64, 2048, 164, 40, 1.41, 1555, 300,
                 (312, 156, 19.5)),
    "l4": Card("NVIDIA L4", (8, 9), 22_400, 58, 128, 1536, 100, 48, 2.04, 300, 32,
               (121, 60, 30.3)),
    "t4": Card("Tesla T4", (7, 5), 14_900, 40, 64, 1024, 64, 4, 1.59, 320, 16,
               (8.1, 8.1, 8.1)),
    "rtx4090": Card("NVIDIA GeForce RTX 4090", (8, 9), 24_000, 128, 128, 1536, 100, 72, 2.52, 1008,
                    32, (165, 82.6, 82.6)),
}
# fmt: on
