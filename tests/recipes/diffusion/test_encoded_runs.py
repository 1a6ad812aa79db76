"""Whole runs from pictures to pictures, through an autoencoder and a text encoder."""

import json
import shutil

import jax
import numpy as np
import pytest
from PIL import Image

import jaxtrain
from jaxtrain.recipes.diffusion import encoders as running
from jaxtrain.recipes.diffusion import shards

TINY = [
    *("recipe=diffusion", "model={d_model: 16, num_heads: 1, num_layers: 1}"),
    *("data={batch_size: 4, flip: true, val_fraction: 0.25}", "optimizer.lr=1e-2"),
    *("train={steps: 6, log_every: 1}", "samples={count: 2, steps: 2}", "checkpoint.every=3"),
]


def weights(source, **options):
    return np.concatenate(jax.tree.leaves(jaxtrain.load(source, **options)), axis=None)


@pytest.fixture(scope="module")
def home(tmp_path_factory, encoders, draw):
    home = tmp_path_factory.mktemp("encoded")
    draw(home / "pictures", 16, seed=1)
    shutil.copytree(encoders[0] / "pipeline", home / "pipeline")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(shards, "LARGEST_BATCH", 2)
        patch.setattr(shards, "BATCHES_A_SHARD", 2)
        yield home


def train(command, home, name, *more, **options):
    named = [f"diffusion.{key}={home / 'pipeline'}" for key in ("autoencoder", "text_encoder")]
    job = ["--data", home / "pictures", f"run_dir={home / name}"]
    return command(*job, *TINY, *named, *more, **options)


@pytest.fixture(scope="module")
def run(command, home):
    train(command, home, "run")
    return home / "run"


@pytest.fixture(scope="module")
def exported(command, home, run):
    command("export", run, "--out", home / "exported")
    return home / "exported"


def test_a_run_cut_off_in_encoding_and_in_training_equals_the_unbroken_one(
    command, home, run, logged, monkeypatch
):
    batches, real = [], running.encode_pictures

    def failing_once(*arguments):
        batches.append(arguments)
        if len(batches) == 6:
            raise KeyboardInterrupt
        return real(*arguments)

    monkeypatch.setenv("JAXTRAIN_CACHE", str(home / "cache"))
    monkeypatch.setattr(running, "encode_pictures", failing_once)
    assert train(command, home, "broken", status=None).status
    assert "Encoding 8 of 16 pictures" in train(command, home, "broken").err
    assert len(batches) == 6 + 4 + 8  # The unfinished shards, and the mirror images.
    shutil.rmtree(home / "broken/checkpoints/6")
    assert "Encoding" not in train(command, home, "broken").err
    assert logged(home / "broken", "train/loss") == logged(run, "train/loss")
    np.testing.assert_array_equal(weights(home / "broken"), weights(run))


def test_inspect_shows_encoded_data(command, run):
    task = json.loads(command("inspect", run, "--json").out)["tasks"]["pictures"]
    assert (task["rows"], task["val_rows"]) == (12, 4)


def test_guidance_contrasts_with_the_empty_caption(encoders, run):
    import torch

    wanted = encoders[1]["pipeline/text_encoder"](torch.tensor([[1]])).last_hidden_state[0]
    empty = jaxtrain.load(run).unconditional
    assert empty["text_mask"].tolist() == [True] + [False] * 6
    np.testing.assert_allclose(empty["text_embeddings"][:1], wanted.detach(), atol=1e-5)


def test_samples_are_pictures_for_new_and_longer_prompts_too(command, run, exported, tmp_path):
    assert (run / "samples/step_00000006.png").exists() and not list(run.glob("samples/*.npy"))
    long = "the kite over the sea over the sea"
    drawn = {}
    for number, job in enumerate([(run, long), (exported, long), (run, f"{long} red")]):
        out = tmp_path / str(number)
        result = command("generate", job[0], "--prompt", job[1], "--out", out)
        assert "cut" not in result.err
        drawn[number] = np.asarray(Image.open(out / "sample_0.png"))
    assert drawn[0].shape == (8, 8, 3)
    assert (drawn[0] == drawn[1]).all() and (drawn[0] != drawn[2]).any()


def test_an_export_has_the_average_unless_told_otherwise(command, run, exported, tmp_path):
    np.testing.assert_array_equal(weights(exported), weights(run))
    command("export", run, "--no-ema", "--out", tmp_path / "last")
    np.testing.assert_array_equal(weights(tmp_path / "last"), weights(run, ema=False))
    assert (weights(exported) != weights(tmp_path / "last")).any()


def test_an_export_holds_its_encoders_and_no_path_of_the_users(command, home, exported, tmp_path):
    assert not [file for file in exported.rglob("*.json") if str(home.parent) in file.read_text()]
    moved = shutil.copytree(exported, tmp_path / "moved")
    (home / "pipeline").rename(home / "away")
    try:
        result = command("generate", moved, "--prompt", "sea", "--out", tmp_path / "drawn")
    finally:
        (home / "away").rename(home / "pipeline")
    assert "does not have the files" not in result.err


def test_lora_starts_from_an_export_and_is_exported_merged(command, home, exported, tmp_path):
    job = ["recipe=diffusion", "--data", home / "pictures", f"model.pretrained={exported}"]
    job += ["data.batch_size=4", "train.steps=2", "samples.every=0", f"run_dir={tmp_path / 'run'}"]
    assert "brings its own shape" in command(*job, "model.num_heads=2", status=2).err
    command(*job, "model.lora={rank: 2, targets: [q, head]}", "optimizer.lr=0.1")
    command("export", tmp_path / "run", "--out", tmp_path / "merged")
    base, tuned, merged = map(jaxtrain.load, (exported, tmp_path / "run", tmp_path / "merged"))
    np.testing.assert_array_equal(tuned.head.kernel[...], base.head.kernel[...])
    jax.tree.map(np.testing.assert_array_equal, tuned.unconditional, base.unconditional)

    context = {name: row[None] for name, row in base.unconditional.items()}
    inputs = np.ones((1, *base.shape), np.float32), np.full(1, 0.5, np.float32), context
    before, after, again = (jax.jit(type(m).__call__)(m, *inputs) for m in (base, tuned, merged))
    np.testing.assert_allclose(again, after, atol=1e-5)
    assert np.abs(after - before).max() > 1e-2


def test_a_changed_encoder_stops_a_resume_and_is_named_by_generate(command, home, run, tmp_path):
    file = home / "pipeline/vae/config.json"
    before = file.read_text()
    file.write_text(json.dumps(json.loads(before) | {"shift_factor": 0.5}))
    try:
        refusal = train(command, home, "run", "train.steps=7", status=2).err
        warning = command("generate", run, "--prompt", "sea", "--out", tmp_path).err
    finally:
        file.write_text(before)
    assert (
        "error: diffusion.autoencoder does not have the files" in refusal and "Enc" not in refusal
    )
    assert "diffusion.autoencoder does not have the files" in warning


def test_without_the_extra_one_line_says_what_to_install(command, home, exported, monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    [line] = train(command, home, "none", status=2).err.splitlines()
    assert 'pip install "jaxtrain[encoders]"' in line
    assert jaxtrain.load(exported).shape == (4, 4, 2)


def test_ready_made_latents_take_no_encoder(command, home, tmp_path):
    np.savez(tmp_path / "z.npz", latents=np.ones((4, 2, 8, 8)), text_embeddings=np.ones((4, 1, 3)))
    job = ["recipe=diffusion", "--data", tmp_path / "z.npz", f"run_dir={tmp_path / 'run'}"]
    named = f"diffusion.autoencoder={home / 'pipeline'}"
    assert "nothing to encode" in command(*job, named, status=2).err
