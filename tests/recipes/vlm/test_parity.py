"""Pixels, ids, logits and greedy text, against `transformers`."""

import dataclasses
import json
import shutil

import jax
import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from PIL import Image

import jaxtrain

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

sides = st.integers(1, 90)


@given(sides, sides, st.integers(5, 70), st.booleans())
@example(1, 90, 64, True)
@example(32, 33, 33, True)
def test_tiles_and_their_text_are_the_processors(tiny_vlm, height, width, longest, is_split):
    pixels = np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8)
    tiling = dataclasses.replace(
        jaxtrain.open_source(tiny_vlm).architecture.tiling, longest=longest, is_split=is_split
    )
    processor = transformers.Idefics3ImageProcessorPil(
        size={"longest_edge": longest},
        max_image_size={"longest_edge": 16},
        do_image_splitting=is_split,
        do_rescale=False,
        do_normalize=False,
    )
    tiles, text = tiling.tiles(pixels), tiling.text(height, width)
    assert text.count("<image>") == 4 * len(tiles)
    try:
        theirs = processor([[Image.fromarray(pixels)]], return_row_col_info=True)
    except ValueError:  # It rounds the short side of a sliver down to nothing.
        assert max(height, width) > 8 * min(height, width)
        return
    np.testing.assert_array_equal(tiles.transpose(0, 3, 1, 2), theirs["pixel_values"][0])
    rows, columns = theirs["rows"][0][0], theirs["cols"][0][0]
    assert text.count("<row_") == rows * columns
    assert not rows or f"<row_{rows}_col_{columns}>" in text


def their_inputs(processor, pictures, names, answer=None):
    parts = [*({"type": "image"} for _ in names), {"type": "text", "text": "What?"}]
    chat = [{"role": "user", "content": parts}]
    chat += [{"role": "assistant", "content": [{"type": "text", "text": answer}]}] if answer else []
    text = processor.apply_chat_template(chat, add_generation_prompt=not answer)
    images = [Image.open(pictures / f"{name}.png") for name in names]
    return processor(text=text.rstrip(), images=images or None, return_tensors="pt")


def test_ids_logits_and_greedy_text(tiny_vlm, pictures, jsonl, recipe_of, command):
    shown = [["wide"], ["tall"], ["large", "square"], []]
    records = [{"images": [f"{n}.png" for n in names], "prefix": "What?"} for names in shown]
    rows = recipe_of(jsonl(*(record | {"suffix": "That."} for record in records))).tasks["t"]
    processor = transformers.AutoProcessor.from_pretrained(tiny_vlm)
    theirs = transformers.AutoModelForImageTextToText.from_pretrained(tiny_vlm)
    model, call = jaxtrain.load(tiny_vlm), jax.jit(lambda model, *inputs: model(*inputs))
    for number, names in enumerate(shown):
        row, inputs = rows[number], their_inputs(processor, pictures, names, "That.")
        ids = inputs["input_ids"][0].numpy()
        np.testing.assert_array_equal(row["inputs"][: len(ids) - 1], ids[:-1])
        assert processor.decode(row["targets"][row["mask"]]) == " That.<end_of_utterance>"
        ours = call(model, row["inputs"][None], row["tiles"][None])[0, : len(ids) - 1]
        np.testing.assert_allclose(ours, theirs(**inputs).logits[0, :-1].detach(), atol=1e-4)

    for names in shown[1:3]:
        inputs = their_inputs(processor, pictures, names)
        ids = theirs.generate(**inputs, max_new_tokens=40)[0, inputs["input_ids"].shape[1] :]
        expected = processor.decode(ids).replace("\ufffd", "")
        flags = [part for name in names for part in ("--image", pictures / f"{name}.png")]
        out = pictures / names[0]
        command("generate", tiny_vlm, *flags, "--prompt=What?", "--max-new-tokens=40", "--out", out)
        written = (out / "sample.txt").read_bytes().decode().partition("\n")[2]
        assert len(expected) > 3 and written.strip() == expected.strip()


@pytest.mark.parametrize(
    ("caps", "tiles"),
    [({}, 5), ({"max_tiles": 4}, 1), ({"max_size": 16}, 1), ({"max_tiles": 99}, 5)],
)
def test_the_caps(jsonl, recipe_of, caps, tiles):
    rows = recipe_of(jsonl({"image": "large.png", "text": "a"}), vlm=caps).tasks["t"]
    assert rows[0]["tiles"].shape == (tiles, 16, 16, 3)


@pytest.mark.parametrize(
    ("file", "section", "changes", "message"),
    [
        ("config.json", "text_config", {"model_type": "mistral"}, "text_config.model_type"),
        ("config.json", "vision_config", {"hidden_act": "relu"}, "vision_config.hidden_act"),
        ("config.json", "vision_config", {"image_size": 32}, "tiles of 16 pixels"),
        ("config.json", None, {"model_type": "llava"}, "opens: .*idefics3"),
        ("config.json", None, {"image_token_id": 3}, "image_token_id"),
        ("processor_config.json", "image_processor", {"do_resize": False}, "do_resize"),
        ("processor_config.json", "image_processor", {"size": 3}, "malformed"),
    ],
)
def test_what_is_not_implemented_is_refused(tiny_vlm, tmp_path, file, section, changes, message):
    folder = shutil.copytree(tiny_vlm, tmp_path / "model")
    content = json.loads((folder / file).read_text())
    (content[section] if section else content).update(changes)
    (folder / file).write_text(json.dumps(content))
    with pytest.raises(jaxtrain.ConfigError, match=message):
        jaxtrain.load(folder)


def test_smolvlm2_agrees_and_exports_as_itself(tiny_vlm, command, tmp_path):
    torch = pytest.importorskip("torch")
    folder = shutil.copytree(tiny_vlm, tmp_path / "second")
    config = json.loads((folder / "config.json").read_text())
    config |= {"model_type": "smolvlm", "architectures": ["SmolVLMForConditionalGeneration"]}
    config["vision_config"]["model_type"] = "smolvlm_vision"
    (folder / "config.json").write_text(json.dumps(config))
    command("export", folder, "--out", tmp_path / "out")
    theirs = transformers.AutoModelForImageTextToText.from_pretrained(tmp_path / "out")
    assert type(theirs).__name__ == "SmolVLMForConditionalGeneration"
    ids = np.array([[5, *[config["image_token_id"]] * 4, 6, 7]])
    tiles = np.random.default_rng(0).integers(0, 256, (1, 1, 16, 16, 3), np.uint8)
    pixels = torch.tensor((tiles / 255 - [0.4, 0.5, 0.6]) / [0.2, 0.3, 0.4]).float()
    expected = theirs(torch.tensor(ids), pixel_values=pixels.permute(0, 1, 4, 2, 3)).logits
    np.testing.assert_allclose(jaxtrain.load(folder)(ids, tiles), expected.detach(), atol=1e-4)


def test_the_parity_benchmark_agrees(tiny_vlm, tmp_path):
    from benchmarks.vision_language.parity import compare_models

    assert compare_models(str(tiny_vlm), 16, tmp_path)
