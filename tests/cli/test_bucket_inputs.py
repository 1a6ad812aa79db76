"""Commands whose data, tokenizer, model or export is in a bucket."""

import json
import operator
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

import jaxtrain
from jaxtrain.config.sources import resolve
from jaxtrain.data.tokenizer.vocabulary import byte_tokenizer
from jaxtrain.recipes.building import make_recipe
from jaxtrain.recipes.builtin_data import locate
from jaxtrain.storage.paths import as_path

TOKENS = np.arange(8)[None]
QUICK = [
    "train={steps: 1, tensorboard: false}",
    "samples.every=0",
    "data={seq_len: 8, batch_size: 4, val_fraction: 0}",
]


def upload(folder, url):
    for file in Path(folder).rglob("*"):
        if file.is_file():
            (as_path(url) / file.relative_to(folder).as_posix()).write_bytes(file.read_bytes())


@pytest.fixture(scope="module")
def run(command, tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    (folder / "a.txt").write_text("One text, and then another.\n" * 20)
    shape = ["model={d_model: 16, num_layers: 1}", "tokenizer.kind=byte"]
    command("--data", folder / "a.txt", f"run_dir={folder / 'runs/first'}", *QUICK, *shape)
    return folder / "runs/first"


@pytest.mark.parametrize("path", ["text", "text/tr*.txt", "records", "ids.npy", "pictures"])
def test_fingerprints_are_those_of_the_same_files_on_a_disk(bucket, tmp_path, path):
    for split in ("train", "val"):
        record = json.dumps({"prompt": split, "completion": "yes"}) + "\n"
        for name, text in {f"text/{split}.txt": split, f"records/{split}.jsonl": record}.items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_text(text * 50)
    np.save(tmp_path / "ids.npy", np.arange(200))
    (tmp_path / "tokenizer.json").write_text(byte_tokenizer().to_json())
    if path == "pictures":
        for number, picture in enumerate(sorted(Path(locate("builtin:shapes")).rglob("*.png"))[:8]):
            (tmp_path / f"pictures/class{number % 2}").mkdir(parents=True, exist_ok=True)
            shutil.copy(picture, tmp_path / f"pictures/class{number % 2}")
    upload(tmp_path, bucket)

    def fingerprints(root):
        data = {"tasks": {"a": {"path": f"{root}/{path}"}}, "seq_len": 16}
        recipe = "diffusion" if path == "pictures" else "lm"
        keys = {"recipe": recipe, "data": data, "tokenizer": {"path": str(root)}}
        return make_recipe(resolve(keys | {"run_dir": str(tmp_path / "run")}))[1].fingerprints

    assert fingerprints(bucket) == fingerprints(tmp_path) != {}


def test_messages_name_the_bucket_and_not_the_cache(command, bucket):
    for name in ("train.jsonl", "test.jsonl"):
        as_path(f"{bucket}/d/{name}").write_text('{"text": "a"}\n{broken\n')
    said = command("inspect", "--data", f"{bucket}/d", status=2).err
    assert f"{bucket}/d/train.jsonl" in said and os.environ["JAXTRAIN_CACHE"] not in said
    for name in ("train.jsonl", "test.jsonl"):
        as_path(f"{bucket}/d/{name}").write_text('{"text": "a"}\n' * 20)
    for flags in ([], ["--json"]):
        _, out, err = command("inspect", "--data", f"{bucket}/d", "data.pack=false", *flags)
        assert f"{bucket}/d has splits" in err and os.environ["JAXTRAIN_CACHE"] not in out + err


def test_samples_go_to_a_bucket_but_a_starter_config_does_not(command, run, bucket):
    for _ in range(2):
        command("generate", run, "--max-new-tokens", 2, "--out", f"{bucket}/s")
    assert {file.name for file in as_path(f"{bucket}/s").iterdir()} == {"sample.txt", "sample2.txt"}
    assert "is in a bucket" in command("init", f"{bucket}/a.yaml", status=2).err


def test_a_model_and_an_adapter_go_to_a_bucket_and_come_back(command, run, bucket, tmp_path):
    base, adapter, tuned = f"{bucket}/base", f"{bucket}/adapter", tmp_path / "tuned"
    command("export", run, "--out", base)
    assert np.array_equal(jaxtrain.load(base)(TOKENS), jaxtrain.load(run)(TOKENS))
    assert "not an empty folder" in command("export", run, "--out", base, status=2).err

    as_path(data := f"{bucket}/a.txt").write_text("Something else to learn.\n" * 20)
    keys = [f"model.pretrained={base}", "model.lora.rank=2", "optimizer={lr: 0.1}"]
    command("--data", data, f"run_dir={tuned}", *QUICK, *keys, "train.steps=3")
    assert os.environ["JAXTRAIN_CACHE"] not in (tuned / "config.yaml").read_text()
    assert f"adapter of {base}" in command("export", tuned, "--out", adapter, "--adapter").out
    expected = jaxtrain.load(tuned)(TOKENS)
    assert np.abs(expected - jaxtrain.load(run)(TOKENS)).max() > 1e-3
    assert np.abs(expected - jaxtrain.load(adapter)(TOKENS)).max() < 1e-4


def test_half_an_export_does_not_open(command, run, bucket, emulator, monkeypatch):
    monkeypatch.setenv("JAXTRAIN_BUCKET_PATIENCE", "0")
    command("export", run, "--out", f"{bucket}/whole")
    uploads = len(list(as_path(f"{bucket}/whole").iterdir()))
    seen = iter(range(1, 100))
    emulator._fault = lambda request: "/upload/" in request and next(seen) >= uploads and 507
    assert "unfinished" in command("export", run, "--out", f"{bucket}/half", status=1).err
    emulator.recover()
    assert len(list(as_path(f"{bucket}/half").iterdir())) == uploads - 1
    assert "has no config.json" in command("generate", f"{bucket}/half", status=2).err
    assert "does not exist in its" in command("generate", f"{bucket}/none", status=2).err
    for arguments in (["generate", "gs://absent/m"], ["export", run, "--out", "gs://absent/m"]):
        assert "no bucket named absent" in command(*arguments, status=2).err


@pytest.mark.parametrize("url", ["s3://b/x", "http://127.0.0.1:1/x"])
def test_other_schemes_are_refused_by_name(command, run, tmp_path, monkeypatch, url):
    monkeypatch.chdir(tmp_path)
    data = ["--data", run.parent.parent / "a.txt"]
    for arguments in (
        ["--data", url],
        [*data, f"data.tasks.a.val_path={url}"],
        [*data, f"tokenizer.path={url}"],
        [*data, f"model.pretrained={url}"],
        ["eval", run, "--data", url],
        ["generate", url],
        ["generate", run, "--out", url],
        ["export", run, "--out", url],
        ["init", url],
    ):
        assert f"the scheme {url.partition('/')[0]}//" in command(*arguments, status=2).err
    assert not os.listdir()


@pytest.mark.parametrize(
    "name, file",
    [("write_model", "model.safetensors"), ("Exporter._write_texts", "tokenizer.json")],
)
def test_a_full_disk_gives_one_message_that_names_the_file(
    command, run, tmp_path, monkeypatch, files_limited_to, name, file
):
    from jaxtrain.pretrained import export

    write = operator.attrgetter(name)(export)

    def limited(*arguments):
        with files_limited_to(1000):
            return write(*arguments)

    monkeypatch.setattr(f"{export.__name__}.{name}", limited)
    _taken, line = command("export", run, "--out", tmp_path / "out", status=2).err.splitlines()
    assert f"out cannot be written: {file}: " in line and "File too large" in line
    assert not os.listdir(tmp_path)


def test_a_typo_among_runs_is_not_looked_for_on_the_hub(command, run, monkeypatch):
    asked = []
    monkeypatch.setattr(
        "huggingface_hub.snapshot_download", lambda name, **_: asked.append(name) or "x"
    )
    monkeypatch.chdir(run.parent.parent)
    said = command("generate", "runs/frist", status=2).err
    assert "runs/frist does not exist. Did you mean runs/first?" in said and not asked
    Path("owner/other").mkdir(parents=True)
    command("generate", "owner/elsewhere", status=2)
    assert asked == ["owner/elsewhere"]
