"""A tiny random Idefics3 that `transformers` has saved, and some pictures."""

import json

import numpy as np
import pytest
import tokenizers
from PIL import Image

from jaxtrain.data.tokenizer.vocabulary import byte_tokenizer

TEMPLATE = (
    "{% for m in messages %}{{ m.role | capitalize }}:"
    "{% if m.content[0].type != 'image' %} {% endif %}{% for part in m.content %}"
    "{{ part.text if part.type == 'text' else '<image>' }}{% endfor %}<end_of_utterance>\n"
    "{% endfor %}{% if add_generation_prompt %}Assistant:{% endif %}"
)
SHAPES = {"wide": (13, 40), "tall": (50, 9), "square": (16, 16), "large": (70, 61)}


@pytest.fixture(scope="session")
def tiny_vlm(tmp_path_factory):
    """Tiles of 16 pixels and 4 tokens, and at most 2 by 2 of them beside the whole picture."""
    torch = pytest.importorskip("torch")
    transformers = pytest.importorskip("transformers")
    folder = tmp_path_factory.mktemp("vlm")
    backend = tokenizers.Tokenizer.from_str(byte_tokenizer().to_json())
    places = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
    marks = ["<global-img>", "<fake_token_around_image>", "<image>", "<end_of_utterance>"]
    backend.add_special_tokens([*places, *marks])
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<end_of_utterance>", pad_token="<|endoftext|>"
    )
    pictures = transformers.Idefics3ImageProcessorPil(
        size={"longest_edge": 32},
        max_image_size={"longest_edge": 16},
        image_mean=[0.4, 0.5, 0.6],
        image_std=[0.2, 0.3, 0.4],
    )
    transformers.Idefics3Processor(pictures, tokenizer, 4, TEMPLATE).save_pretrained(folder)
    sizes = {"num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 24}
    ids = {"eos_token_id": tokenizer.eos_token_id, "pad_token_id": tokenizer.pad_token_id}
    config = transformers.Idefics3Config(
        text_config={"vocab_size": len(tokenizer), "hidden_size": 32, **sizes, **ids},
        vision_config={"hidden_size": 12, "image_size": 16, "patch_size": 4, **sizes},
        image_token_id=backend.token_to_id("<image>"),
    )
    torch.manual_seed(0)
    model = transformers.Idefics3ForConditionalGeneration(config)
    for parameter in model.parameters():  # Biases and norms too, so that none can be forgotten.
        parameter.data += 0.1 * torch.randn_like(parameter)
    model.lm_head.weight.data *= 3  # So that adapters alone can make it sure of a token.
    model.save_pretrained(folder)
    return folder


@pytest.fixture
def pictures(tmp_path):
    """A folder with `wide.png`, `tall.png`, `square.png` and `large.png`."""
    random = np.random.default_rng(0)
    (folder := tmp_path / "data").mkdir()
    for (name, shape), tint in zip(SHAPES.items(), 190 * np.eye(4, 3, dtype=np.uint8), strict=True):
        pixels = random.integers(0, 64, (*shape, 3), np.uint8) + tint
        Image.fromarray(pixels).save(folder / f"{name}.png")
    return folder


@pytest.fixture
def jsonl(pictures):
    """`jsonl(row, ...)` writes a file of records beside the pictures."""

    def write(*rows, name="train.jsonl"):
        (pictures / name).write_text("".join(json.dumps(row) + "\n" for row in rows))
        return pictures / name

    return write


@pytest.fixture
def recipe_of(tiny_vlm, tmp_path):
    """`recipe_of(path, task={...}, data={...}, ...)` is the recipe for one task, named `t`."""
    import jaxtrain
    from jaxtrain.config.sources import resolve

    def make(path, task=(), data=(), **keys):
        data = {"tasks": {"t": {"path": str(path), **dict(task)}}, "val_fraction": 0, **dict(data)}
        usual = {"recipe": "vlm", "run_dir": str(tmp_path / "run"), "data": data}
        return jaxtrain.vlm_recipe(resolve(usual | {"model": {"pretrained": str(tiny_vlm)}} | keys))

    return make
