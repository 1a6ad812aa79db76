"""Whole runs of `recipe: diffusion`, on two captioned pictures and on two kinds of latents."""

import json
import shutil
import sys
import types

import jax
import numpy as np
import pytest
from PIL import Image

import jaxtrain
from jaxtrain.config.sources import read_stored

TINY = [
    *("recipe=diffusion", "model={d_model: 32, num_heads: 1, num_layers: 1}", "data.batch_size=16"),
    *("optimizer={lr: 1e-2, decay_steps: 100}", "train={steps: 100, log_every: 10}"),
    *("samples={count: 2, steps: 8}", "checkpoint.every=50", "data.val_fraction=0.2"),
]
LEFT = np.tile(np.array([255, 255, 0, 0], np.uint8), (4, 1))
PICTURES = {"left": LEFT, "top": LEFT.T}
# Channels first, with three sides that differ, and far from unit size.
LATENTS = 10 * np.sign(np.random.default_rng(0).normal(size=(2, 3, 2, 4))).astype(np.float32)
EMBEDDINGS = np.random.default_rng(1).normal(size=(2, 3, 5)).astype(np.float32)


def pixels(file):
    return np.asarray(Image.open(file)).astype(int)


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("diffusion")
    for caption, picture in PICTURES.items():
        (folder := home / "pictures" / caption).mkdir(parents=True)
        for number in range(20):
            # Files that are the same would all be on one side of the split.
            Image.fromarray(picture).save(folder / f"{number}.png", dpi=(number + 1, 1))
    return home


def train_pixels(command, home, name, *more, **options):
    place = ["--data", home / "pictures", "data.image_size=4", f"run_dir={home / name}"]
    return command(*place, *TINY, "model.patch_size=4", *more, **options)


@pytest.fixture(scope="module")
def pixel_run(command, home):
    train_pixels(command, home, "run")
    return home / "run"


@pytest.fixture
def codec(monkeypatch):
    module = types.ModuleType("codec")
    module.decode = lambda latents: latents / 10
    # Longer than in training, with rubbish under the mask.
    padded, mask = np.pad(EMBEDDINGS, [(0, 0), (0, 2), (0, 0)], constant_values=9), np.arange(5) < 3
    module.encode = lambda texts: (padded[list(map(int, texts))], np.tile(mask, (len(texts), 1)))
    module.flatten = lambda values: np.ravel(values)
    monkeypatch.setitem(sys.modules, "codec", module)


@pytest.fixture(scope="module")
def latent_run(command, home):
    """A run whose data is gone."""
    data, empty, kinds = home / "z.npz", home / "empty.npy", np.arange(40) % 2
    np.savez(data, latents=LATENTS[kinds], text_embeddings=EMBEDDINGS[kinds])
    np.save(empty, np.full((3, 5), 0.5, np.float32))
    task = f"data.tasks.z={{layout: channels_first, latent_scale: 0.1, unconditional: {empty}}}"
    more = ["samples.guidance_scale=1.2", "data.val_fraction=0", "checkpoint.keep_best=0"]
    result = command("--data", data, *TINY, task, *more, f"run_dir={home / 'latent'}")
    assert "data.truncate" not in result.err
    data.unlink()
    empty.unlink()
    return home / "latent"


def test_a_tiny_model_overfits_two_captions_and_tells_them_apart(command, pixel_run, tmp_path):
    for caption, picture in PICTURES.items():
        out = tmp_path / caption
        command("generate", pixel_run, "--prompt", caption, "--num-samples", 2, "--out", out)
        files = sorted(out.glob("*.png"))
        assert len(files) == 2
        assert all(np.abs(pixels(file) - picture).mean() < 25 for file in files)


def test_training_writes_a_captioned_grid_to_samples_and_tensorboard(pixel_run):
    grid = pixel_run / "samples/step_00000100.png"
    first = pixels(grid)[6:102:24, 6:102:24, 0]
    assert np.abs(first - PICTURES["left"]).mean() < 25
    assert pixels(grid)[102:].min() < 128  # The captions' ink.
    assert grid.with_suffix(".txt").read_text().split()[4::5] == ["left", "top"]
    assert any(b"samples/grid" in file.read_bytes() for file in pixel_run.glob("tensorboard/*"))


def test_a_resume_is_bit_identical_with_its_average(command, home, pixel_run, logged):
    shutil.copytree(pixel_run, resumed := home / "resumed")
    shutil.rmtree(resumed / "checkpoints/100")
    assert "step 50" in train_pixels(command, home, "resumed").err
    assert logged(resumed, "train/loss") == logged(pixel_run, "train/loss")
    weights = {
        (run, ema): np.concatenate(jax.tree.leaves(jaxtrain.load(run, ema=ema)), axis=None)
        for run in (pixel_run, resumed)
        for ema in (True, False)
    }
    for ema in (True, False):
        np.testing.assert_array_equal(weights[resumed, ema], weights[pixel_run, ema])
    assert (weights[resumed, True] != weights[resumed, False]).any()


def test_evaluation_repeats_the_runs_figure_and_takes_other_data(command, home, pixel_run, logged):
    found = json.loads(command("eval", pixel_run, "--json").out)["val/loss"]
    assert found == pytest.approx(logged(pixel_run, "val/loss")[100], rel=1e-5)
    shutil.copytree(home / "pictures/left", home / "swapped/top")
    swapped = json.loads(command("eval", pixel_run, "--data", home / "swapped", "--json").out)
    assert swapped["val/loss"] > 2 * found


@pytest.mark.parametrize("change", ["diffusion.prediction=v", "data.image_size=8"])
def test_a_resume_refuses_another_objective_or_size(command, home, pixel_run, change):
    assert change.partition("=")[0] in train_pixels(command, home, "run", change, status=2).err


def test_a_pretrained_start_must_fit_the_weights(command, home, pixel_run):
    for change, message in (("diffusion.prediction=v", "=flow"), ("data.image_size=8", "4 x 4")):
        start = f"model.pretrained={pixel_run}"
        assert message in train_pixels(command, home, "next", start, change, status=2).err


def test_latents_come_back_in_the_users_layout_and_scale(command, latent_run, codec, tmp_path):
    assert np.load(latent_run / "samples/step_00000100_1.npy").shape == (3, 2, 4)
    np.save(tmp_path / "prompts.npy", EMBEDDINGS)
    options = ["--embeddings", tmp_path / "prompts.npy", "--decoder", "codec:decode"]
    command("generate", latent_run, *options, "--out", tmp_path)
    for number, wanted in enumerate(LATENTS):
        found = np.load(tmp_path / f"sample_{number}.npy")
        assert np.abs(found - wanted).mean() < 4  # The other kind is about 10 away.
        decoded = (found.transpose(1, 2, 0).clip(-10, 10) / 10 + 1) * 127.5
        np.testing.assert_allclose(pixels(tmp_path / f"sample_{number}.png"), decoded, atol=0.51)

    options = ["--prompt", "0", "--encoder", "codec:encode", "--num-samples", 2]
    command("generate", latent_run, *options, "--out", tmp_path / "text")
    found, same = (np.load(out / "sample_0.npy") for out in (tmp_path / "text", tmp_path))
    np.testing.assert_allclose(found, same, atol=1e-4)
    assert (np.load(tmp_path / "text/sample_1.npy") != found).any()


def test_the_unconditional_embedding_is_kept_with_the_weights(latent_run):
    np.testing.assert_array_equal(jaxtrain.load(latent_run).unconditional["text_embeddings"], 0.5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ([], "--embeddings FILE"),
        (["--prompt", "0"], "samples.encoder"),
        (["--prompt", "0", "--encoder", "codec:flatten"], "[prompts, length, width]"),
        (["--prompt", "0", "--encoder", "codec:encode", "--decoder", "codec:decod"], "decode?"),
    ],
)
def test_a_latent_run_says_what_it_needs(command, latent_run, codec, tmp_path, options, message):
    assert message in command("generate", latent_run, "--out", tmp_path, *options, status=2).err


def test_inspect_shows_the_built_in_shapes_and_names_keys_without_effect(command, tmp_path):
    keys = ["samples.temperature=0", "samples.decoder=a:b", f"run_dir={tmp_path / 'run'}"]
    result = command("inspect", "--json", "--data", "builtin:shapes", *TINY, *keys)
    task = json.loads(result.out)["tasks"]["shapes"]
    assert task["rows"] + task["val_rows"] == 960 and 160 < task["val_rows"] < 224
    assert "no effect: samples.temperature" in result.err
    assert "no effect: samples.decoder" in result.err


def test_an_export_draws_as_its_run_does_and_evaluates(command, home, pixel_run, tmp_path):
    command("export", pixel_run, "--out", tmp_path / "export")
    drawn, losses = {}, {}
    for name, source in {"run": pixel_run, "export": tmp_path / "export"}.items():
        asked = ["--prompt", "top", "--num-samples", 2]
        command("generate", source, *asked, "--out", tmp_path / f"{name}_drawn")
        figures = json.loads(command("eval", source, "--data", home / "pictures", "--json").out)
        drawn[name] = pixels(tmp_path / f"{name}_drawn/sample_1.png")
        losses[name] = figures["val/loss"]
    np.testing.assert_array_equal(drawn["export"], drawn["run"])
    assert '"left"' not in (tmp_path / "export/config.json").read_text()
    # The noise depends on the batch size, which is no part of an export. Untrained, it is near 2.
    assert losses["export"] == pytest.approx(losses["run"], rel=0.2)


def test_an_export_of_latents_names_no_code_to_import(command, latent_run, codec, tmp_path):
    command("export", latent_run, "--out", export := tmp_path / "export", "--dtype", "bfloat16")
    np.testing.assert_array_equal(jaxtrain.load(export).unconditional["text_embeddings"], 0.5)
    content = json.loads((export / "config.json").read_text())
    content["config"]["samples"]["encoder"] = "codec:encode"
    (export / "config.json").write_text(json.dumps(content))
    refusal = command("generate", export, "--prompt", "0", "--out", tmp_path, status=2).err
    assert "samples.encoder" in refusal


def test_a_later_run_keeps_the_scale_and_gets_a_fine_tunes_rate(command, latent_run, tmp_path):
    np.savez(data := tmp_path / "z.npz", latents=LATENTS, text_embeddings=EMBEDDINGS)
    keys = ["recipe=diffusion", f"model.pretrained={latent_run}", f"run_dir={tmp_path / 'run'}"]
    keys += ["data.tasks.z.layout=channels_first", "data={batch_size: 2, val_fraction: 0}"]
    command("--data", data, *keys, "train.steps=1", "mesh.data=1", "samples.every=0")
    stored = read_stored(tmp_path / "run")
    assert (stored.data.tasks["z"].latent_scale, stored.optimizer.lr) == (0.1, 5e-5)


def test_texts_past_the_models_length_are_refused(command, pixel_run, tmp_path):
    (folder := tmp_path / "new/left and top and left").mkdir(parents=True)
    Image.fromarray(LEFT).save(folder / "0.png")
    keys = ["inspect", "--data", folder.parent, "recipe=diffusion", f"model.pretrained={pixel_run}"]
    keys += ["data={batch_size: 4, val_fraction: 0, drop_last: false}"]
    assert "data.truncate=true" in command(*keys, status=2).err
    assert "are cut" in command(*keys, "data.truncate=true").err
    asked = command("generate", pixel_run, "--prompt", folder.name, "--out", tmp_path, status=2)
    assert "past the model's" in asked.err


def test_the_validation_noise_does_not_depend_on_the_microbatches(command, logged, tmp_path):
    keys = ["recipe=diffusion", "data={image_size: 8, batch_size: 32}", "samples.every=0"]
    keys += ["model={d_model: 16, num_heads: 2, num_layers: 1}", "optimizer.lr=0"]
    keys += ["--data", "builtin:shapes", "train={steps: 1, tensorboard: false}"]
    for count in (1, 4):
        command(*keys, f"run_dir={tmp_path / str(count)}", f"train.accumulation={count}")
    assert logged(tmp_path / "4", "val/loss") == pytest.approx(logged(tmp_path / "1", "val/loss"))
