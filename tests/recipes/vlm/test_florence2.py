"""Florence-2, against `transformers` and PEFT, on a tiny random model."""

import json
import shutil

import jax
import numpy as np
import pytest
from PIL import Image, ImageOps

import jaxtrain
from jaxtrain.recipes.registry import source_config

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
random_model = pytest.importorskip("benchmarks.florence2.random_model")

ASKED = {
    "wide.png": ("<OD>", "猫<loc_1><loc_2><loc_500><loc_999>"),
    "tall.png": ("<CAPTION>", "a tall thing"),
    "large.png": ("<OPEN_VOCABULARY_DETECTION>a cat", "a cat<loc_9><loc_9><loc_99><loc_99>"),
    "square.png": ("<OCR>", "x"),
}
ROWS = [{"image": name, "prefix": tag, "suffix": answer} for name, (tag, answer) in ASKED.items()]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """Its stages have 10 and 5 positions a side, which windows of 3 do not divide."""
    folder = tmp_path_factory.mktemp("florence")
    text = {"d_model": 32, "layers": 1, "attention_heads": 2, "ffn_dim": 24, "encoder_ffn_dim": 40}
    vision = random_model.stages([8, 16], [1, 1], 4) | {"window_size": 3}
    model = random_model.write_model(folder, 40, text, vision, noise=0.2)
    model.model.language_model.shared.weight.data[2] *= 2.5  # So that some answers end.
    model.save_pretrained(folder)
    return folder


def theirs(folder, pictures):
    """The model, and the processor's inputs for all of `ASKED`."""
    processor = transformers.AutoProcessor.from_pretrained(folder)
    images = [Image.open(pictures / name) for name in ASKED]
    texts = [tag for tag, _ in ASKED.values()]
    inputs = processor(images=images, text=texts, padding=True, return_tensors="pt")
    labels = processor.tokenizer([answer for _, answer in ASKED.values()], padding=True)
    labels = np.where(labels["attention_mask"], labels["input_ids"], -100)
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder).eval()
    return model, dict(inputs), torch.tensor(labels)


def batch_of(recipe_of, base, jsonl):
    recipe = recipe_of(
        jsonl(*({"task": "t", **row} for row in ROWS)), model={"pretrained": str(base)}
    )
    return recipe, jax.tree.map(lambda *x: np.stack(x), *(recipe.tasks["t"][n] for n in range(4)))


def logits_of(model, batch):
    prompt = {name: batch[name] for name in ("sources", "source_mask")}
    return jax.jit(lambda m: m(batch["inputs"], batch["tiles"], **prompt))(model)[batch["mask"]]


def test_pixels_ids_logits_loss_and_gradients_agree(base, pictures, jsonl, recipe_of):
    reference, inputs, labels = theirs(base, pictures)
    recipe, batch = batch_of(recipe_of, base, jsonl)
    model = jaxtrain.load(base)
    pixels = (batch["tiles"][:, 0] - np.array(model.encoder.shape.mean)) / model.encoder.shape.std
    np.testing.assert_allclose(pixels.transpose(0, 3, 1, 2), inputs["pixel_values"], atol=1e-5)
    np.testing.assert_array_equal(batch["source_mask"], inputs["attention_mask"])
    np.testing.assert_array_equal(batch["sources"], inputs["input_ids"] * inputs["attention_mask"])
    np.testing.assert_array_equal(np.where(batch["mask"], batch["targets"], -100), labels)

    expected = reference(**inputs, labels=labels)
    np.testing.assert_allclose(
        logits_of(model, batch), expected.logits.detach()[labels >= 0], atol=1e-4
    )

    def mean(model):
        loss = recipe.loss_fn(model, batch, None)
        return loss.total.sum() / loss.weight.sum()

    loss, gradients = jax.jit(jax.value_and_grad(mean))(model)
    expected.loss.backward()
    assert loss == pytest.approx(expected.loss.item(), abs=1e-5)
    tower = reference.model.vision_tower
    for ours, weight in [
        (gradients.encoder.stages[0].downsampling.conv.weight, tower.convs[0].conv.weight),
        (
            gradients.encoder.stages[1].blocks[1].mlp_conv.weight,
            tower.blocks[1][0].channel_block.conv2.weight,
        ),
    ]:
        np.testing.assert_allclose(ours[...], weight.grad, atol=1e-4)


@pytest.mark.parametrize(
    "search",
    [
        {"num_beams": 1, "no_repeat_ngram_size": 0, "early_stopping": False},
        {},
        {"num_beams": 2, "no_repeat_ngram_size": 2, "early_stopping": False, "length_penalty": 0.5},
    ],
)
def test_greedy_and_beam_answers_agree(base, pictures, search):
    reference, inputs, _ = theirs(base, pictures)
    written = reference.generate(**inputs, max_new_tokens=52, **search)[:, 2:].tolist()
    config = source_config(str(base)).changed(samples={"max_new_tokens": 50, **search})
    sampler = jaxtrain.vlm_recipe(config.with_purpose("load")).sample_fn
    prompts = [sampler.data.prompt(tag, [pictures / name]) for name, (tag, _) in ASKED.items()]
    answers = sampler.answers(jaxtrain.load(base), prompts)
    assert [one.text for one in answers] == [sampler.text(ids[: ids.index(2)]) for ids in written]
    assert [one.has_ended for one in answers] == [ids.index(2) < 50 for ids in written]


def test_start_and_padding_tokens_are_no_part_of_an_answer(base):
    processor = transformers.AutoProcessor.from_pretrained(base)
    sampler = jaxtrain.vlm_recipe(source_config(str(base)).with_purpose("load")).sample_fn
    written = "<s><s>a cat<pad><loc_9><loc_9><loc_499><loc_499>"
    text = sampler.text(sampler.data.tokenizer.encode(written))
    parse = processor.post_processor.parse_description_with_bboxes_from_text_and_spans
    labels = [region["label"] for region in jaxtrain.regions_in(text, "<OD>", (1000, 1000))]
    assert labels == [one["cat_name"] for one in parse(written, (1000, 1000))] == ["a cat"]


def test_a_run_learns_by_tag_resumes_and_is_handed_on(
    base, pictures, jsonl, recipe_of, command, logged, tmp_path
):
    peft, data = pytest.importorskip("peft"), jsonl(*ROWS * 2, name="all.jsonl")
    keys = ["recipe=vlm", "--data", data, f"model.pretrained={base}", "model.lora.rank=16"]
    keys += [f"data.tasks.all.val_path={data}", "data={batch_size: 4, strategy: balanced}"]
    keys += ["train={steps: 150, eval_every: 0}", "checkpoint={every: 75}", "optimizer.lr=0.02"]
    keys += ["samples={every: 150, max_new_tokens: 16}"]
    command(*keys, f"run_dir={(run := tmp_path / 'run')}")
    assert logged(run, "val/map/OD") == {150: 1} and logged(run, "val/cer/OCR") == {150: 0}
    assert list(logged(run, "val/cider/CAPTION")) == [150]
    shutil.rmtree(shutil.copytree(run, again := tmp_path / "again") / "checkpoints" / "150")
    command(f"run_dir={again}")
    assert logged(again, "train/loss") == logged(run, "train/loss")

    command("eval", run, "--predictions", tmp_path / "answers")
    first = json.loads((tmp_path / "answers").read_text().splitlines()[0])
    assert first["regions"] == [{"label": "猫", "box": [0.06, 0.03, 20.02, 12.99]}]
    asks = "--image", pictures / "wide.png", "--prompt", "<OD>", "--out", tmp_path / "drawn"
    assert command("generate", run, *asks).out.startswith(ASKED["wide.png"][1])
    (drawn,) = map(np.asarray, map(Image.open, (tmp_path / "drawn").glob("*.png")))
    plain = np.asarray(Image.open(pictures / "wide.png")).repeat(10, 0).repeat(10, 1)
    assert (drawn != plain)[60, 200].any() and (drawn == plain)[:, 210:].all()

    command("export", run, "--out", tmp_path / "whole")
    command("export", run, "--out", tmp_path / "adapter", "--adapter")
    _, batch = batch_of(recipe_of, base, jsonl)
    expected = logits_of(jaxtrain.load(run), batch)
    whole, inputs, labels = theirs(tmp_path / "whole", pictures)
    adapted = peft.PeftModel.from_pretrained(theirs(base, pictures)[0], tmp_path / "adapter")
    for model in (whole, adapted):
        found = model(**inputs, labels=labels).logits.detach()[labels >= 0]
        np.testing.assert_allclose(found, expected, atol=1e-3)
    reopened = logits_of(jaxtrain.load(tmp_path / "adapter"), batch)
    np.testing.assert_allclose(reopened, expected, atol=1e-3)
    assert whole.generation_config.num_beams == 3


def test_what_it_cannot_take_is_refused(base, pictures, jsonl, recipe_of, command, tmp_path):
    model = {"pretrained": str(base)}
    for row, message in [
        (ROWS[0] | {"prefix": "<OD> now"}, "line 1.*must stand alone"),
        ({"prefix": "<OD>", "suffix": "x"}, "one picture"),
    ]:
        with pytest.raises(jaxtrain.DataError, match=message):
            recipe_of(jsonl(row), model=model)
    (old := tmp_path / "old").mkdir()
    config = {
        "model_type": "florence2",
        "vision_config": {"dim_embed": [128]},
        "auto_map": {"a": "b"},
    }
    (old / "config.json").write_text(json.dumps(config))
    assert "florence-community/Florence-2-base" in command("generate", old, status=2).err


def coco(folder, images, boxes):
    annotations = [
        {"id": 70 + n, "image_id": image, "category_id": 5, "bbox": box}
        for n, (image, box) in enumerate(boxes)
    ]
    content = {
        "images": images,
        "annotations": annotations,
        "categories": [{"id": 5, "name": "é"}, {"id": 6, "name": "caption"}],
    }
    (folder / "_annotations.coco.json").write_text(json.dumps(content))


def answers_of(recipe):
    data = recipe.sample_fn.data
    (train, _), *_ = data.prepared.parts.values()
    return [data.tokenizer.decode(prompt.answer).strip() for prompt in train.questions]


def test_boxes_follow_every_exif_orientation_for_both_families(base, recipe_of, tmp_path):
    images, boxes, expected = [], [], []
    (folder := tmp_path / "export" / "train").mkdir(parents=True)
    for number in range(1, 10):
        picture, exif = Image.new("L", (50, 20)), Image.Exif()
        picture.paste(255, (5, 2, 15, 8))
        exif[0x112] = number if number < 9 else 6
        picture.save(file := folder / f"{number}.png", exif=exif)
        upright = ImageOps.exif_transpose(Image.open(file))
        (left, top, right, bottom), size = upright.getbbox(), upright.size
        bins = np.array([left, top, right, bottom]) * 1000 // np.tile(size, 2)
        expected.append("é" + "".join(f"<loc_{n}>" for n in bins))
        # The last was annotated as a viewer shows it.
        width, height = size if number == 9 else picture.size
        images.append({"id": number, "file_name": file.name, "width": width, "height": height})
        boxes.append((number, [left, top, 6, 10] if number == 9 else [5, 2, 10, 6]))
    coco(folder, images, boxes)
    assert answers_of(recipe_of(folder.parent, model={"pretrained": str(base)})) == expected
    found = answers_of(recipe_of(folder / "_annotations.coco.json"))
    assert [answer.removesuffix("<end_of_utterance>") for answer in found] == expected

    coco(folder, images, [(1, [45, 2, 10, 6])])
    with pytest.raises(jaxtrain.DataError, match=r"box 70 \('é'\) of '1.png'.*outside"):
        recipe_of(folder.parent)


def test_a_picture_may_have_no_box_and_is_asked_once_for_all_its_captions(
    pictures, jsonl, recipe_of
):
    empty = (
        recipe_of(jsonl(*[ROWS[0] | {"suffix": ""}] * 8)).sample_fn.data.prepared.parts["t"].train
    )
    assert len(empty.rows) == 8 and empty.questions.answers.all()

    (pictures / "train.jsonl").unlink()
    images = [{"id": n, "file_name": name} for n, name in enumerate(ASKED)]
    captions = [{"id": n, "image_id": n % 4, "caption": f"caption {n}"} for n in range(12)]
    (pictures / "captions.json").write_text(json.dumps({"images": images, "annotations": captions}))
    part = recipe_of(pictures).sample_fn.data.prepared.parts["t"].train
    assert (len(part.rows), part.questions.answers.tolist()) == (12, [2] * 4)
