"""What is cached for pictures and captions, against `diffusers` and `transformers` themselves."""

import collections
import json
import multiprocessing
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import load_file, save_file

import jaxtrain
from jaxtrain.config.sources import resolve
from jaxtrain.recipes.diffusion import encoders as running
from jaxtrain.recipes.diffusion import examples, shards
from jaxtrain.recipes.diffusion.encoder_folders import find_autoencoder, find_text_encoder
from jaxtrain.recipes.diffusion.recipe import clean_examples

torch = pytest.importorskip("torch")


def rows_of(folder, data=None, **encoders):
    keys = {"tasks": {"a": {"path": str(folder)}}, "val_fraction": 0} | (data or {})
    settings = {"recipe": "diffusion", "run_dir": str(folder.parent / "run"), "data": keys}
    settings["diffusion"] = {key: str(name) for key, name in encoders.items()}
    rows = jaxtrain.diffusion_recipe(resolve(settings)).tasks["a"]
    return rows.take(np.arange(len(rows)))


def as_input(pictures):
    return torch.tensor(pictures.copy()).permute(0, 3, 1, 2) / 127.5 - 1


def channels_last(tensor):
    return tensor.detach().permute(0, 2, 3, 1).numpy()


@pytest.fixture
def encoded(monkeypatch, tmp_path):
    """An empty cache with shards of four pictures, and the list of each batch that is encoded."""
    monkeypatch.setenv("JAXTRAIN_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(shards, "LARGEST_BATCH", 2)
    monkeypatch.setattr(shards, "BATCHES_A_SHARD", 2)
    batches, real = [], running.encode_pictures

    def counted(autoencoder, pictures, device):
        batches.append(pictures)
        return real(autoencoder, pictures, device)

    monkeypatch.setattr(running, "encode_pictures", counted)
    return batches


def test_a_posterior_is_shifted_scaled_and_taken_of_the_mirrored_picture(encoders, draw, tmp_path):
    root, models, _ = encoders
    pictures, _ = draw(tmp_path / "data", 5)
    found = rows_of(tmp_path / "data", {"flip": True}, autoencoder=root / "pipeline")["posterior"]
    for view, shown in enumerate([pictures, pictures[:, :, ::-1]]):
        wanted = models["pipeline/vae"].encode(as_input(shown)).latent_dist
        mean, std = found[:, view].swapaxes(0, 1)
        np.testing.assert_allclose(mean, (channels_last(wanted.mean) - 0.25) * 1.5, atol=1e-5)
        np.testing.assert_allclose(std, channels_last(wanted.std) * 1.5, atol=1e-5)
    assert np.abs(found[:, 1, 0] - found[:, 0, 0, :, ::-1]).max() > 0.1  # Not the flipped latents.


def test_a_grey_autoencoder_with_statistics_for_each_channel_encodes_and_decodes(
    encoders, draw, tmp_path
):
    root, models, _ = encoders
    pictures, _ = draw(tmp_path / "data", 3)
    grey = np.stack([Image.fromarray(picture).convert("L") for picture in pictures])[..., None]
    latents = models["by_channel"].encode(as_input(grey)).latent_dist.mean
    found = rows_of(tmp_path / "data", autoencoder=root / "by_channel")["posterior"][:, 0, 0]
    wanted = (channels_last(latents) - [1, -1]) * 0.18215 / [2, 3]
    np.testing.assert_allclose(found, wanted, atol=1e-5)
    with running.running_on(None) as run:
        decoded = run(running.decode_latents, find_autoencoder(str(root / "by_channel")), found)
    wanted = channels_last(models["by_channel"].decode(latents).sample)
    np.testing.assert_allclose(decoded, wanted, atol=1e-4)


@pytest.mark.parametrize(("name", "scale"), [("tiny", 1), ("dc", 0.4)])
def test_an_autoencoder_without_a_posterior_adds_no_noise(encoders, draw, tmp_path, name, scale):
    root, models, _ = encoders
    pictures, _ = draw(tmp_path / "data", 3)
    rows = rows_of(tmp_path / "data", {"image_size": 8}, autoencoder=root / name)
    wanted = channels_last(models[name].encode(as_input(pictures))[0]) * scale
    found = clean_examples(rows, jax.random.key(0), flip=False)
    np.testing.assert_allclose(found, wanted, atol=1e-5)


def test_draws_follow_the_posterior_and_the_key_and_half_are_mirrored():
    views = np.array([[10, 2], [-10, 0.5]], np.float32).reshape(1, 2, 2, 1, 1, 1)
    batch = {"posterior": views.repeat(4000, 0)}
    first, same, other = (clean_examples(batch, jax.random.key(n), flip=True) for n in (0, 0, 1))
    assert (first == same).all() and (first != other).all()
    plain, mirrored = np.asarray(first)[first > 0], np.asarray(first)[first < 0]
    found = [len(plain) / 4000, plain.mean(), plain.std(), mirrored.mean(), mirrored.std()]
    np.testing.assert_allclose(found, [0.5, 10, 2, -10, 0.5], rtol=0.06)
    assert (clean_examples(batch, jax.random.key(0), flip=False) > 0).all()

    pixels = {"image": np.tile(np.array([0, 255], np.uint8).reshape(1, 1, 2, 1), (4000, 1, 1, 1))}
    found = clean_examples(pixels, jax.random.key(0), flip=True)
    assert (found.sum(2) == 0).all() and abs(found[:, 0, 0].mean()) < 0.06


def last_states(model, tokenizer, text, limit):
    """Each text alone, as the models' cards show it."""
    options = {"truncation": True, "max_length": limit}
    ids = tokenizer(text, **options)["input_ids"]
    padding = [0] * (12 - len(ids)) if model.config.model_type == "siglip" else []
    tower = getattr(model, "encoder", model) if "t5" in model.config.model_type else model
    tower = getattr(tower, "text_model", tower)
    return tower(torch.tensor([ids + padding])).last_hidden_state[0, : len(ids)].detach().numpy()


@pytest.mark.parametrize(
    "name", ["t5", "clip", "siglip", "pipeline/text_encoder", "pipeline/text_encoder_2"]
)
def test_embeddings_are_those_of_transformers(encoders, draw, tmp_path, caplog, name):
    root, models, tokenizer = encoders
    _, captions = draw(tmp_path / "data", 3)
    named = root / name.removesuffix("/text_encoder")
    rows = rows_of(tmp_path / "data", {"seq_len": 5, "image_size": 8}, text_encoder=named)
    assert rows["text_mask"].sum(1).tolist() == [4, 5, 2]
    assert not rows["text_embeddings"][~rows["text_mask"]].any()
    for found, mask, text in zip(rows["text_embeddings"], rows["text_mask"], captions, strict=True):
        wanted = last_states(models[name], tokenizer, text, 5)
        np.testing.assert_allclose(found[mask], wanted, atol=1e-5)
    assert "1 of 3 distinct captions are cut to 5 tokens" in caplog.text


def test_only_what_has_changed_is_encoded_again(encoders, draw, encoded, tmp_path):
    data, vae = tmp_path / "data", tmp_path / "vae"
    shutil.copytree(encoders[0] / "pipeline/vae", vae)
    draw(data, 10)

    def again():
        encoded.clear()
        found = rows_of(data, autoencoder=vae, text_encoder=encoders[0] / "t5")
        return found, sum(map(len, encoded))

    first, count = again()
    assert (count, again()[1]) == (10, 0)

    Image.new("RGB", (8, 8), "red").save(data / "009.png")
    found, count = again()
    assert count == 2  # The last shard.
    assert (found["posterior"] != first["posterior"]).any((1, 2, 3, 4, 5)).tolist() == [0] * 9 + [1]

    metadata = data / "metadata.jsonl"
    metadata.write_text(metadata.read_text().replace("a red kite", "a blue kite"))
    found, count = again()
    assert count == 0 and (found["text_embeddings"][0] != first["text_embeddings"][0]).any()

    settings = json.loads((vae / "config.json").read_text())
    (vae / "config.json").write_text(json.dumps(settings | {"scaling_factor": 3.0}))
    found, count = again()
    assert count == 10
    np.testing.assert_allclose(found["posterior"][:9], 2 * first["posterior"][:9], rtol=1e-6)

    for file in (tmp_path / "cache/encoded").glob("*/values"):
        file.write_bytes(file.read_bytes()[::-1])
    np.testing.assert_array_equal(again()[0]["posterior"], found["posterior"])


@pytest.mark.usefixtures("all_cores")
def test_hosts_that_share_a_cache_share_the_work(encoders, draw, encoded, tmp_path, monkeypatch):
    draw(tmp_path / "data", 16)
    host, started, seen = threading.local(), threading.Barrier(2), collections.Counter()
    counted = running.encode_pictures

    def in_step(*arguments):
        seen[host.index] += 1
        if seen[host.index] == 1:
            started.wait(60)  # Both hosts are at work at once.
        with one_at_a_time:  # Loading a model is not safe in threads.
            return counted(*arguments)

    def prepare(index):
        host.index = index
        return rows_of(tmp_path / "data", autoencoder=encoders[0] / "pipeline")["posterior"]

    one_at_a_time = threading.Lock()
    monkeypatch.setattr(running, "encode_pictures", in_step)
    monkeypatch.setattr(jax, "process_index", lambda: host.index)
    monkeypatch.setattr(jax, "process_count", lambda: 2)
    with ThreadPoolExecutor(2) as pool:
        np.testing.assert_array_equal(*pool.map(prepare, [0, 1]))
    assert sum(map(len, encoded)) == 16


def test_beside_a_gpu_the_encoder_has_a_process_that_ends(encoders, draw, tmp_path, monkeypatch):
    draw(tmp_path / "data", 3)
    here = rows_of(tmp_path / "data", autoencoder=encoders[0] / "pipeline")
    monkeypatch.setenv("JAXTRAIN_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(examples, "_card", lambda: 0)
    monkeypatch.setattr(running, "_opening", None)  # This process must load nothing.
    before = multiprocessing.active_children()
    there = rows_of(tmp_path / "data", autoencoder=encoders[0] / "pipeline")
    np.testing.assert_allclose(there["posterior"], here["posterior"], atol=1e-3)
    assert set(multiprocessing.active_children()) <= set(before)


def test_a_pipeline_on_the_hub_gives_only_the_files_that_are_used(encoders, tmp_path, monkeypatch):
    def download(repo, revision, allow_patterns):
        assert repo == "owner/pipeline"
        for pattern in allow_patterns:
            for file in (encoders[0] / "pipeline").glob(pattern):
                copy = tmp_path / file.relative_to(encoders[0] / "pipeline")
                copy.parent.mkdir(exist_ok=True)
                shutil.copy(file, copy)
        return tmp_path

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    assert find_autoencoder("owner/pipeline").folder == tmp_path / "vae"
    found = find_text_encoder("owner/pipeline/text_encoder_2")
    local = find_text_encoder(str(encoders[0] / "pipeline/text_encoder_2"))
    assert (found.kind, found.fingerprint) == ("T5EncoderModel", local.fingerprint)
    assert not (tmp_path / "text_encoder").exists()


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("diffusion.autoencoder=ROOT/pipeline data.image_size=9", "data.image_size is 9, but"),
        ("diffusion.autoencoder=ROOT/pipeline model.patch_size=3", "model.patch_size is 3"),
        ("diffusion.autoencoder=ROOT/pipeline data.channels=1", "data.channels is 1, but"),
        ("diffusion.autoencoder=ROOT/tiny", "Set data.image_size, to a multiple of 2"),
        ("diffusion.autoencoder=ROOT/t5", "is a 't5'. Name one of"),
        ("diffusion.autoencoder=ROOT/nothing", "does not exist, or has no config.json"),
        ("diffusion.text_encoder=ROOT/tiny", "Name a T5, a CLIP or a SigLIP"),
        ("diffusion.text_encoder=ROOT/clip data.seq_len=13", "takes 3 to 12"),
        ("diffusion.text_encoder=ROOT/t5 tokenizer.kind=char", "brings its own tokenizer"),
    ],
)
def test_a_misfit_is_refused_by_name(command, encoders, draw, tmp_path, keys, message):
    draw(tmp_path / "data", 3)
    given = keys.replace("ROOT", str(encoders[0])).split()
    job = ["recipe=diffusion", "--data", tmp_path / "data", f"run_dir={tmp_path / 'run'}"]
    assert message in command(*job, *given, status=2).err


def test_weights_that_are_pickled_missing_or_cut_are_refused(encoders, draw, tmp_path):
    draw(tmp_path / "data", 3)
    shutil.copytree(encoders[0] / "pipeline/vae", vae := tmp_path / "vae")
    file = vae / "diffusion_pytorch_model.safetensors"
    tensors = load_file(file)
    del tensors["encoder.conv_in.bias"]
    save_file(tensors, file, {"format": "pt"})
    with pytest.raises(jaxtrain.ConfigError, match=r"lacks encoder\.conv_in\.bias"):
        rows_of(tmp_path / "data", autoencoder=vae)
    file.write_bytes(file.read_bytes()[:200])
    with pytest.raises(jaxtrain.ConfigError, match="diffusers cannot open"):
        rows_of(tmp_path / "data", autoencoder=vae)
    file.rename(file.with_suffix(".bin"))
    with pytest.raises(jaxtrain.ConfigError, match="never read"):
        rows_of(tmp_path / "data", autoencoder=vae)


def test_no_code_of_an_encoders_folder_is_run(encoders, draw, tmp_path):
    draw(tmp_path / "data", 3)
    shutil.copytree(encoders[0] / "t5", t5 := tmp_path / "t5")
    (t5 / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    classes = {"AutoModel": "own.M", "AutoConfig": "own.C", "AutoTokenizer": ["own.T", "own.T"]}
    for file in (t5 / "config.json", t5 / "tokenizer_config.json"):
        file.write_text(json.dumps(json.loads(file.read_text()) | {"auto_map": classes}))
    assert rows_of(tmp_path / "data", text_encoder=t5)["text_mask"].any()
    assert not (tmp_path / "ran").exists()
