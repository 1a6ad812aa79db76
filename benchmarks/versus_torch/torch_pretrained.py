"""A language model as `transformers` and PEFT train it: the baseline for fine-tuning."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F


def open_model(base: str, adapter: str | None, dtype: str) -> nn.Module:
    """The model in the folder `base`, without dropout. With an `adapter`, only that trains."""
    import transformers  # Only here, so that other jobs do not wait for it.

    model = transformers.AutoModelForCausalLM.from_pretrained(
        base, dtype=getattr(torch, dtype), attn_implementation="sdpa"
    )
    if adapter:
        import peft

        model = peft.PeftModel.from_pretrained(model, adapter, is_trainable=True)
    return model.eval()


def pretrained_loss(model: nn.Module, batch: Mapping[str, Tensor]) -> Tensor:
    """The mean over the scored targets. `transformers` tells packed records by their positions."""
    positions = batch["positions"].long() if "positions" in batch else None
    logits = model(input_ids=batch["inputs"].long(), position_ids=positions, use_cache=False).logits
    targets = batch["targets"].long().masked_fill(~batch["mask"], -100)
    return F.cross_entropy(logits.flatten(0, 1).float(), targets.flatten())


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
