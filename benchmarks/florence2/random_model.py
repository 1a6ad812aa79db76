"""A Florence-2 with random weights and its processor, as `transformers` saves them."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import tokenizers
import torch
import transformers

from jaxtrain.data.images.task_tags import TAGS

BASE_TEXT = {"d_model": 768, "layers": 6, "attention_heads": 12, "ffn_dim": 3072}
SEARCH = {"num_beams": 3, "no_repeat_ngram_size": 3, "early_stopping": True}


def small_tokenizer(texts: Iterable[str] = ()) -> Any:
    """BART's special tokens, bytes, the words of `texts` and of the tags, and the locations."""
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        special_tokens=["<s>", "<pad>", "</s>"],
        initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator([*texts, *(tag.sentence for tag in TAGS.values())], trainer)
    backend.add_special_tokens([*(f"<loc_{n}>" for n in range(1000)), "<poly>", "</poly>"])
    backend.post_processor = tokenizers.processors.RobertaProcessing(("</s>", 2), ("<s>", 0))
    ends = {"bos_token": "<s>", "pad_token": "<pad>", "eos_token": "</s>"}
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, **ends, extra_special_tokens={"image_token": "<image>"}
    )


def write_model(
    folder: Path,
    side: int,
    text: dict[str, Any],
    vision: dict[str, Any],
    *,
    tokenizer: Any = None,
    noise: float = 0.0,
    search: dict[str, Any] = SEARCH,
) -> Any:
    """Saves the model and gives it. `noise` moves every weight, norms and biases too.

    A key of `text` that BART has for each half, such as `layers`, sets both.
    """
    tokenizer, shared = tokenizer or small_tokenizer(), ("layers", "attention_heads", "ffn_dim")
    settings = {f"{half}_{k}": text[k] for half in ("encoder", "decoder") for k in shared}
    settings |= {"vocab_size": len(tokenizer)} | {k: x for k, x in text.items() if k not in shared}
    config = transformers.Florence2Config(
        text_config={"model_type": "bart", "dropout": 0.0, **settings},
        vision_config={"projection_dim": text["d_model"], "drop_path_rate": 0.0, **vision},
        image_token_id=tokenizer.image_token_id,
    )
    torch.manual_seed(0)
    model = transformers.Florence2ForConditionalGeneration(config).eval()
    for parameter in model.parameters():
        parameter.data += noise * torch.randn_like(parameter)
    model.generation_config.update(forced_bos_token_id=0, forced_eos_token_id=2, **search)
    model.save_pretrained(folder)
    patches = side
    for stride in config.vision_config.patch_stride:
        patches = -(-patches // stride)
    pictures = transformers.CLIPImageProcessorPil(
        size={"height": side, "width": side},
        do_center_crop=False,
        image_mean=[0.485, 0.456, 0.406],
        image_std=[0.229, 0.224, 0.225],
    )
    pictures.image_seq_length = patches**2 + 1
    transformers.Florence2Processor(pictures, tokenizer).save_pretrained(folder)
    return model


def stages(widths: list[int], depths: list[int], head_width: int) -> dict[str, Any]:
    """The keys of a DaViT of fewer or smaller stages than the published ones."""
    heads, later = [width // head_width for width in widths], len(widths) - 1
    keys = {"embed_dim": widths, "depths": depths, "num_heads": heads, "num_groups": heads}
    patches = {"size": (7, 3), "stride": (4, 2), "padding": (3, 1), "prenorm": (False, True)}
    return keys | {
        f"patch_{key}": [first, *[rest] * later] for key, (first, rest) in patches.items()
    }
