"""A language model as `transformers` and PEFT train it."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from jaxtrain.tools.benchmark.pytorch.lm import cross_entropy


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
    return cross_entropy(logits, batch)
