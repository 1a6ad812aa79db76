"""For `model_type: qwen2`, `transformers` splits text as Qwen does, whatever the files say."""

import json

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def splits_as_qwen(definition: str) -> bool:
    """Whether a `tokenizer.json` gives the same ids beside a Qwen2 model as it does alone."""
    content = json.loads(definition)
    steps = (content["pre_tokenizer"] or {}).get("pretokenizers", [])
    return (
        content["model"]["type"] == "BPE"
        and not content["model"].get("ignore_merges")
        and content["normalizer"] == {"type": "NFC"}
        and [step["type"] for step in steps] == ["Split", "ByteLevel"]
        and steps[0]["pattern"] == {"Regex": _WORDS}
        and steps[0]["behavior"] == "Isolated"
        and not (steps[0]["invert"] or steps[1]["use_regex"] or steps[1]["add_prefix_space"])
    )


def split_as_qwen(backend: Tokenizer) -> None:
    """Changes a tokenizer as `transformers` does. Its vocabulary stays."""
    backend.normalizer = normalizers.NFC()
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(_WORDS), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    backend.decoder = decoders.ByteLevel()
    if isinstance(backend.model, models.BPE):
        backend.model.ignore_merges = False
