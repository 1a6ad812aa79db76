"""Whether a logged figure is better low or high, as far as its name tells. Imports no JAX."""

import re

_LOW = "loss error err perplexity ppl nll mse rmse mae mape cer wer fid bpb bpc"
_HIGH = (
    "accuracy acc match f1 auc auroc precision recall bleu rouge cider map iou miou dice psnr ssim "
    "r2 margin reward likelier map50 final_number"
)
_MODES = dict.fromkeys(_LOW.split(), "min") | dict.fromkeys(_HIGH.split(), "max")


def known_mode(key: str) -> str | None:
    """`min` or `max`, by the last known word in the metric's name; None if it has no such word.

    In `val/NAME/TASK`, the task's name is ignored.
    """
    stage, *rest = key.split("/")
    names = rest[:1] if stage == "val" else rest or [stage]
    for name in names:
        words = re.findall(r"final_number|[^\W_]+", name.lower())
        modes = [_MODES[word] for word in words if word in _MODES]
        if modes and "rejected" not in name:
            return modes[-1]
    return None
