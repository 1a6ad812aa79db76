"""Packed rows as most PyTorch loops would have them."""

from collections.abc import Mapping

import numpy as np


def padded(batch: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """The records of packed rows, one a row, padded to the longest.

    The padding comes last, where causal attention hides it without the cost of a mask.
    """
    is_real = batch["segment_ids"] > 0
    columns = batch["positions"][is_real]
    rows = np.cumsum(columns == 0) - 1
    result = {}
    for name in ("inputs", "targets", "mask"):
        result[name] = np.zeros((rows[-1] + 1, columns.max() + 1), batch[name].dtype)
        result[name][rows, columns] = batch[name][is_real]
    return result
