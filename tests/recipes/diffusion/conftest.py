"""Tiny encoders with random weights, saved as `diffusers` and `transformers` save theirs."""

import json

import numpy as np
import pytest
from PIL import Image

WORDS = ["<pad>", "</s>", "<unk>", "a", "red", "blue", "kite", "over", "the", "sea"]
CAPTIONS = ["a red kite", "a blue kite over the sea", "sea"]


def _tokenizer():
    import tokenizers
    import transformers

    vocabulary = {word: number for number, word in enumerate(WORDS)}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unk>"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    ending = tokenizers.processors.TemplateProcessing("$A </s>", special_tokens=[("</s>", 1)])
    backend.post_processor = ending
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="<pad>", eos_token="</s>", unk_token="<unk>"
    )


def _autoencoders():
    import diffusers

    kl = {
        "block_out_channels": (4, 4),
        "down_block_types": ("DownEncoderBlock2D",) * 2,
        "up_block_types": ("UpDecoderBlock2D",) * 2,
        "norm_num_groups": 2,
        "latent_channels": 2,
        "sample_size": 8,
    }
    tiny = {f"{end}coder_block_out_channels": (4, 4) for end in ("en", "de")}
    dc = tiny | {f"{end}coder_layers_per_block": (1, 1) for end in ("en", "de")}
    dc |= {f"{end}coder_qkv_multiscales": ((), ()) for end in ("en", "de")}
    return {
        "pipeline/vae": diffusers.AutoencoderKL(**kl, scaling_factor=1.5, shift_factor=0.25),
        "by_channel": diffusers.AutoencoderKL(
            **kl, in_channels=1, out_channels=1, latents_mean=[1, -1], latents_std=[2, 3]
        ),
        "tiny": diffusers.AutoencoderTiny(
            **tiny, num_encoder_blocks=(1, 1), num_decoder_blocks=(1, 1)
        ),
        "dc": diffusers.AutoencoderDC(**dc, latent_channels=2, scaling_factor=0.4),
    }


def _text_encoders():
    import transformers as t

    tower = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    tower["num_attention_heads"] = 2
    text = tower | {"vocab_size": len(WORDS), "max_position_embeddings": 12}
    text |= {"pad_token_id": 0, "eos_token_id": 1, "bos_token_id": 2}
    both = {"text_config": text, "vision_config": tower | {"image_size": 4, "patch_size": 4}}
    t5 = t.T5Config(vocab_size=len(WORDS), d_model=6, d_kv=3, d_ff=8, num_layers=1, num_heads=2)
    return {
        "t5": t.T5ForConditionalGeneration(t5),
        "clip": t.CLIPModel(t.CLIPConfig(**both)),
        "siglip": t.SiglipModel(t.SiglipConfig(**both)),
        "pipeline/text_encoder": t.CLIPTextModel(t.CLIPTextConfig(**text)),
        "pipeline/text_encoder_2": t.T5EncoderModel(t5),
    }


@pytest.fixture(scope="session")
def encoders(tmp_path_factory):
    """The folder that holds them all, the models by their subfolders, and the tokenizer."""
    pytest.importorskip("diffusers")
    import torch

    torch.manual_seed(0)
    root, tokenizer = tmp_path_factory.mktemp("encoders"), _tokenizer()
    models = {name: model.eval() for name, model in (_autoencoders() | _text_encoders()).items()}
    for name, model in models.items():
        model.save_pretrained(root / name)
    for name in ("t5", "clip", "siglip", "pipeline/tokenizer", "pipeline/tokenizer_2"):
        tokenizer.save_pretrained(root / name)
    (root / "pipeline/model_index.json").write_text("{}")
    return root, models, tokenizer


@pytest.fixture(scope="session")
def draw():
    """`draw(folder, count, seed)` writes random 8 x 8 pictures, and gives them and the captions."""

    def write(folder, count, seed=0):
        pictures = np.random.default_rng(seed).integers(256, size=(count, 8, 8, 3), dtype=np.uint8)
        captions = [CAPTIONS[number % len(CAPTIONS)] for number in range(count)]
        folder.mkdir()
        with (folder / "metadata.jsonl").open("w") as lines:
            for number, (picture, text) in enumerate(zip(pictures, captions, strict=True)):
                Image.fromarray(picture).save(folder / f"{number:03}.png")
                print(json.dumps({"file_name": f"{number:03}.png", "text": text}), file=lines)
        return pictures, captions

    return write
