"""Whole runs: the cache of features, resuming, answers and exports."""

import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
from PIL import Image

import jaxtrain

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")

CONFIG = Path(__file__).parents[3] / "configs" / "vision_language.yaml"
NAMES = ("wide", "tall", "square", "large")
ASK = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "<AT>"}]}]


@pytest.fixture
def encoded(monkeypatch, tmp_path):
    """The number of tiles of each call of the encoder, with a cache that has none."""
    monkeypatch.setattr("jaxtrain.storage.cache_items.cache_root", lambda: tmp_path / "cache")
    counts, encode = [], jaxtrain.FrozenEncoder._run

    def counting(self, tiles):
        counts.append(len(tiles))
        return encode(self, tiles)

    monkeypatch.setattr(jaxtrain.FrozenEncoder, "_run", counting)
    return counts


@pytest.fixture
def train(command, jsonl, tiny_vlm, tmp_path):
    places = [{"image": f"{name}.png", "suffix": f"<loc_{n}>"} for n, name in enumerate(NAMES)]
    rows = [row | {"task": "place", "prefix": "<AT>"} for row in places * 6]
    data = jsonl(*rows, *[{"task": "sums", "prefix": "1+1", "suffix": "2"}] * 4)
    learned = jsonl(*rows[:4], {"task": "sums", "prefix": "1+1", "suffix": "2"}, name="val.jsonl")
    base = shutil.copytree(tiny_vlm, tmp_path / "base")
    usual = [
        "--config",
        CONFIG,
        "--data",
        data,
        f"model.pretrained={base}",
        "train={log_every: 1, eval_every: 0}",
    ]
    usual += [
        "tokenizer.add=['<AT>', '<loc_{0..9}>']",
        "optimizer={lr: 0.01, betas: [0.8, 0.9], schedule: linear, decay_steps: 300}",
    ]
    usual += ["model.lora.targets=[q, k, v, out, projection]"]
    return lambda name, *keys, status=0: command(
        *usual,
        f"data.tasks.train={{val_path: {learned}, task_field: task}}",
        f"run_dir={tmp_path / name}",
        *keys,
        status=status,
    )


def their_logits(model, folder, picture):
    processor = transformers.AutoProcessor.from_pretrained(folder)
    text = processor.apply_chat_template(ASK, add_generation_prompt=True)
    inputs = processor(text=text, images=[Image.open(picture)], return_tensors="pt")
    ids = model.generate(**inputs, max_new_tokens=5)[0, inputs["input_ids"].shape[1] :]
    answer = processor.decode(ids, skip_special_tokens=True).strip()
    return inputs["input_ids"].numpy(), model(**inputs).logits.detach().numpy(), answer


def test_a_lora_run(command, train, logged, encoded, pictures, tmp_path):
    whole, resumed = tmp_path / "whole", tmp_path / "resumed"
    train("whole", "train.steps=300")
    assert sum(encoded) == len(NAMES)
    assert logged(whole, "val/exact_match/place") == {300: 1} == logged(whole, "val/exact_match")
    assert logged(whole, "train/loss/sums")[300] < logged(whole, "train/loss/sums")[1] / 2
    assert "<AT>\n<loc_" in (whole / "samples" / "step_00000300.txt").read_text()
    assert (whole / "samples" / "step_00000300.png").exists()

    command("eval", whole, "--data", pictures / "train.jsonl", "--predictions", tmp_path / "p")
    lines = list(map(json.loads, (tmp_path / "p").read_text().splitlines()))
    assert [line["prediction"] for line in lines] == [line["answer"] for line in lines]
    assert len(lines) == 28 and lines[1]["images"] == ["tall.png"]
    assert lines[1]["source"].endswith("train.jsonl line 2") and lines[1]["prompt"] == "<image><AT>"
    assert "new file" in command("eval", whole, "--predictions", tmp_path / "p", status=2).err

    command("export", whole, "--out", merged := tmp_path / "merged")
    command("export", whole, "--adapter", "--out", adapter := tmp_path / "adapter")
    opened = transformers.AutoModelForImageTextToText.from_pretrained
    ids, logits, answer = their_logits(opened(merged), merged, pictures / "tall.png")
    assert answer == "<loc_1>"
    tiles = np.asarray(Image.open(pictures / "tall.png").resize((2, 16), 1).resize((16, 16), 1))
    ours = jax.jit(lambda model: model(ids, tiles[None, None]))(jaxtrain.load(whole))
    np.testing.assert_allclose(ours, logits, atol=1e-4)
    (base := opened(tmp_path / "base")).resize_token_embeddings(logits.shape[-1])
    adapted = peft.PeftModel.from_pretrained(base, adapter)
    np.testing.assert_allclose(
        their_logits(adapted, adapter, pictures / "tall.png")[1], logits, atol=1e-4
    )
    for export in (merged, adapter):
        said = command("generate", export, "--image", pictures / "tall.png", "--prompt", "<AT>")
        assert said.out == "<loc_1>\n"
    still = ["optimizer.lr=0", "train={steps: 1, exact_match: 0}", "samples.every=0"]
    command(
        "recipe=vlm",
        "--data",
        pictures / "train.jsonl",
        f"model.pretrained={adapter}",
        f"run_dir={tmp_path / 'on'}",
        *still,
    )
    again = jax.jit(lambda model: model(ids, tiles[None, None]))(jaxtrain.load(tmp_path / "on"))
    np.testing.assert_allclose(again, logits, atol=1e-4)

    quiet = ["samples.every=0", "train.exact_match=0"]
    train("resumed", "train.steps=2", *quiet)
    shutil.rmtree(tmp_path / "base")
    for number, file in enumerate(sorted((tmp_path / "cache").glob("features/*"))):
        file.write_bytes(file.read_bytes()[:-8] + bytes(8) * (number % 2))
    encoded.clear()
    train("resumed", "train.steps=300", *quiet)
    assert sum(encoded) == len(NAMES)
    assert logged(resumed, "train/loss") == logged(whole, "train/loss")
    assert "vlm.max_tiles" in train("resumed", "vlm.max_tiles=5", status=2).err


def test_what_trains_and_that_features_change_no_loss(train, logged, encoded, tmp_path, tiny_vlm):
    quiet = ["train={steps: 1, exact_match: 0}", "samples.every=0", "data.val_fraction=0"]
    quiet += ["model.lora=null", "tokenizer.add=[]"]
    train("all", "vlm.train_encoder=true", *quiet)
    assert not encoded
    train("frozen", *quiet)
    first = logged(tmp_path / "all", "train/loss")[1]
    assert encoded and logged(tmp_path / "frozen", "train/loss")[1] == pytest.approx(first, 1e-5)

    def moved(run, start=jaxtrain.load(tiny_vlm)):  # noqa: B008
        model, parts = jaxtrain.load(tmp_path / run), ("encoder", "connector", "language")
        leaves = ([jax.tree.leaves(getattr(m, part)) for m in (model, start)] for part in parts)
        return [not all(map(np.array_equal, *pair)) for pair in leaves]

    assert (moved("all"), moved("frozen")) == ([True, True, True], [False, True, True])


def test_the_starter_and_mistakes(command, tiny_vlm, pictures, tmp_path):
    command("init", file := tmp_path / "vlm.yaml", "--recipe", "vlm")
    usual = ["--config", file, f"run_dir={tmp_path / 'run'}", f"model.pretrained={tiny_vlm}"]
    assert "<image>x4<fake_token_around_image>Describe the image." in command("inspect", *usual).out
    for key in ("data.pack=true", "data.tasks.shapes.ignore_image=true", "model.pretrained=null"):
        assert key.partition("=")[0] in command(*usual, key, status=2).err
    assert "recipe=vlm" in command(*usual, "recipe=lm", status=2).err
    asked = ["generate", tiny_vlm, "--image", pictures / "wide.png", "--prompt"]
    assert "2 of <image>, for 1" in command(*asked, "<image><image>", status=2).err


def test_an_adapter_from_peft_with_layers_of_the_encoder(
    command, tiny_vlm, pictures, jsonl, tmp_path
):
    config = peft.LoraConfig(r=2, target_modules=["v_proj", "fc1"], init_lora_weights=False)
    base = transformers.AutoModelForImageTextToText.from_pretrained(tiny_vlm)
    (theirs := peft.get_peft_model(base, config)).save_pretrained(adapter := tmp_path / "adapter")
    ids, logits, _ = their_logits(theirs, tiny_vlm, pictures / "tall.png")
    data = jsonl(*[{"image": "tall.png", "text": "a"}] * 9)
    still = ["optimizer.lr=0", "train={steps: 1, exact_match: 0}", "samples.every=0"]
    command(
        "recipe=vlm",
        "--data",
        data,
        f"model.pretrained={adapter}",
        f"run_dir={tmp_path / 'run'}",
        *still,
    )
    tiling = jaxtrain.open_source(adapter).architecture.tiling
    tiles = tiling.tiles(np.asarray(Image.open(pictures / "tall.png")))
    for source in (adapter, tmp_path / "run"):
        ours = jax.jit(lambda model: model(ids, tiles[None]))(jaxtrain.load(source))
        np.testing.assert_allclose(ours, logits, atol=1e-4)
