import json
import logging
import math
import shutil
import signal
import subprocess
import sys
import threading

import jax
import numpy as np
import pytest

import jaxtrain
from jaxtrain.cli import interrupts

TEXT = "".join(f"天下大势，分久必合{n % 7}。The cat sat.\n" for n in range(40))
TINY = [
    "tokenizer.kind=char",
    "data={batch_size: 8, seq_len: 16}",
    "model={d_model: 16, num_heads: 2, num_layers: 1}",
    "optimizer.lr=2e-2",
    "train={log_every: 1, tensorboard: false}",
    "samples.every=0",
    "checkpoint={every: 0, keep_best: 0}",
]


@pytest.fixture(scope="module")
def book(tmp_path_factory):
    file = tmp_path_factory.mktemp("data") / "book.txt"
    file.write_text(TEXT, encoding="utf-8")
    return file


@pytest.fixture(scope="module")
def run(command, book, tmp_path_factory):
    """A run of three epochs, which has been moved and whose data is gone."""
    folder = tmp_path_factory.mktemp("run")
    data = shutil.copy(book, folder)
    result = command("--data", data, *TINY, "train.epochs=3", f"run_dir={folder / 'first'}")
    assert "finished" in result.out and "parameters" in result.err
    (folder / "book.txt").unlink()
    return (folder / "first").rename(folder / "moved")


@pytest.fixture
def copy(command, run, book, tmp_path):
    """The arguments that go on with a copy of the run, from the data's new place."""
    return f"run_dir={shutil.copytree(run, tmp_path / 'copy')}", "--data", book


def test_a_cosine_in_epochs_falls_once_while_the_model_learns(run, logged):
    rates = list(logged(run, "train/lr").values())
    assert rates == pytest.approx(
        [2e-3 + 9e-3 * (1 + math.cos(math.pi * n / len(rates))) for n in range(len(rates))], 1e-5
    )
    first, _, last = logged(run, "val/loss").values()
    assert last < first


def test_a_finished_run_says_so_and_extending_it_never_lifts_the_rate(
    command, copy, run, logged, tmp_path
):
    before = logged(run, "train/lr")
    assert "finished" in command("train", *copy).out
    assert logged(tmp_path / "copy", "train/lr") == before
    command(*copy, f"train.steps={len(before) + 2}")
    rates = list(logged(tmp_path / "copy", "train/lr").values())
    assert rates == [*before.values(), pytest.approx(2e-3), pytest.approx(2e-3)]


def test_a_changed_config_does_not_hide_what_was_trained(command, copy, run, logged, tmp_path):
    def earlier():
        return sorted((tmp_path / "copy").glob("config-until-*"))

    last = max(logged(run, "train/loss"))
    command(*copy, "optimizer.lr=0.5", status=2)
    assert earlier() == [] and "lr: 0.02\n" in (tmp_path / "copy" / "config.yaml").read_text()
    command(*copy, "optimizer.lr=0.25", f"train.steps={last + 1}")
    assert [file.name for file in earlier()] == [f"config-until-{last}.yaml"]
    assert "lr: 0.02\n" in earlier()[0].read_text()
    earlier()[0].unlink()
    command(*copy)
    assert "lr: 0.02\n" in earlier()[0].read_text()


def test_generating_again_overwrites_no_sample(command, run, tmp_path):
    for prompt in ("The", "cat", "sat"):
        command("generate", run, "--prompt", prompt, "--max-new-tokens", 1, "--out", tmp_path)
    starts = {file.name: file.read_text("utf-8").split("\n")[1][:3] for file in tmp_path.iterdir()}
    assert starts == {"sample.txt": "The", "sample2.txt": "cat", "sample3.txt": "sat"}


def test_a_config_key_given_as_a_flag_gets_its_spelling(command):
    assert "train.steps=10" in command("--steps", "10", status=2).err


def test_extending_at_a_rate_of_zero_is_refused(command, copy):
    result = command(*copy, "train.epochs=4", "optimizer.min_lr_ratio=0", status=2)
    assert "optimizer.decay_steps" in result.err


def test_the_stored_config_reproduces_the_run_and_eval_its_last_figures(
    command, run, book, logged, tmp_path
):
    command("--config", run / "config.yaml", f"data.tasks.book.path={book}", f"run_dir={tmp_path}")
    assert logged(tmp_path, "train/loss") == logged(run, "train/loss")
    results = json.loads(command("eval", tmp_path, "--json").out)
    assert results["val/loss"] == pytest.approx([*logged(run, "val/loss").values()][-1], 1e-5)
    assert results["val/perplexity"] == pytest.approx(math.exp(results["val/loss"]))
    assert results["val/tokens"] == len(TEXT) // 10 - 1


def test_eval_of_a_text_shorter_than_a_row_is_the_loaded_models_loss(command, run, tmp_path):
    (tmp_path / "line.txt").write_text("The cat", encoding="utf-8")
    result = command("eval", run, "--data", tmp_path / "line.txt", "--json")
    ids = np.array(jaxtrain.Tokenizer.from_file(run / "tokenizer.json").encode("The cat"))
    logits = jax.jit(lambda model, x: model(x))(jaxtrain.load(run), ids[None, :-1])
    expected = -np.asarray(jax.nn.log_softmax(logits))[0, np.arange(6), ids[1:]].mean()
    results = json.loads(result.out)
    assert (results["val/tokens"], results["val/loss"]) == (6, pytest.approx(expected, 1e-4))
    assert "warning" not in result.err


def test_generation_is_greedy_at_zero_and_else_follows_the_seed(command, run, tmp_path):
    def generate(*options):
        return command("generate", run, "--prompt", "天下", "--max-new-tokens", 20, *options).out

    assert generate("--temperature", 0) == generate("--temperature", 0, "--seed", 1)
    first, second = generate("--num-samples", 2, "--out", tmp_path).split("---\n")
    assert second != first == generate() != generate("--seed", 1)
    assert first.startswith("天下") and len(first) > 3 and set(first) <= set(TEXT)
    assert second in (tmp_path / "sample.txt").read_text(encoding="utf-8")


def test_pretrained_brings_the_weights_the_shape_and_the_tokenizer(
    command, run, book, logged, tmp_path
):
    keys = ["optimizer={name: sgd, lr: 0}", "train.steps=1", "samples.every=0"]
    command("--data", book, f"model.pretrained={run}", f"run_dir={tmp_path}", *keys)
    assert logged(tmp_path, "val/loss")[1] == pytest.approx(
        [*logged(run, "val/loss").values()][-1], 1e-5
    )


@pytest.mark.parametrize(
    ("content", "cause"),
    [(None, "exist"), (b"", "empty"), (bytes(range(256)) * 9, "binary"), (b"hello", "too short")],
    ids=["missing", "empty", "binary", "short"],
)
def test_a_bad_file_exits_2_and_leaves_no_run(command, tmp_path, monkeypatch, content, cause):
    monkeypatch.chdir(tmp_path)
    if content is not None:
        (tmp_path / "bad.txt").write_bytes(content)
    result = command("--data", "bad.txt", status=2)
    assert "bad.txt" in result.err and cause in result.err.replace(str(tmp_path), "")
    assert not result.out and not (tmp_path / "runs").exists()


@pytest.mark.parametrize(
    ("override", "cause"),
    [
        ("model.num_heads=3", "num_heads"),
        ("model.max_len=4", "model.max_len"),
        ("train.accumulation=3", "accumulation"),
        ("mesh.fsdp=3", "fsdp"),
        ("checkpoint.monitor=val/los", "val/loss"),
        ("model.pretrained=./nowhere", "model.pretrained"),
        ("tokenizer.path=nowhere.json", "nowhere.json"),
        ("data.tasks.book.encoding=klingon", "klingon"),
        ("recipe=nowhere:make", "no module nowhere"),
        ("callbacks=[{target: EarlyStopping, patince: 1}]", "mean patience"),
        ("callbacks=[{target: 'builtins:object'}]", "Callback"),
    ],
)
def test_a_wrong_value_exits_2(command, book, tmp_path, override, cause):
    assert cause in command("--data", book, *TINY, f"run_dir={tmp_path}", override, status=2).err


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["eval"], "book.txt"),
        (["eval", "--data", ""], "--data"),
        (["eval", "--data", "one.txt"], "no token to predict"),
        (["eval", "--data", "ids.npy"], "id 9999"),
        (["generate", "--temperature", -1], "temperature"),
        (["generate", "--num-samples", 0], "--num-samples"),
        (["generate", "--out", "one.txt"], "--out"),
        (["generate", "--prompt", "Z"], "Z"),
        (["generate", "--prompt", "\udcff"], "UTF-8"),
        (["generate", "--checkpoint", "bets"], "best"),
    ],
)
def test_a_wrong_argument_exits_2(command, run, tmp_path, monkeypatch, arguments, cause):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "one.txt").write_text("T")
    np.save("ids.npy", [1, 9999])
    assert cause in command(*arguments, run, status=2).err


def test_help_version_init_and_config_errors_do_not_import_jax(tmp_path):
    script = """
import contextlib, sys
from jaxtrain.main import main
for line in ("--help", "generate --help", "--version", "init"):
    with contextlib.suppress(SystemExit):
        main(line.split())
assert not {"numpy", "pydantic"} & set(sys.modules)
for line in (
    "sed=1",
    "--config none.yaml",
    "train",
    "--data none.txt",
    "--config train.yaml model.pretrained=./none",
    "inspect --config train.yaml data.tasks.text.val_path=none.txt",
    "--config train.yaml model.num_heads=3",
    "recipe=nowhere:make",
    '--config train.yaml callbacks=[{"target":"nowhere:Mine"}]',
    "eval ./x",
    "generate .",
    "export ./x --out y",
    "compare ./x",
):
    assert main(line.split()) == 2
assert "jax" not in sys.modules
"""
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert "--max-new-tokens" in done.stdout and done.stderr.count("error: ") == 13
    assert f"jaxtrain {jaxtrain.__version__}\n" in done.stdout


@pytest.mark.parametrize(("word", "advice"), [("trian", "mean train"), ("my.yaml", "--config")])
def test_a_first_word_that_is_no_command_gets_advice(command, word, advice):
    assert advice in command(word, status=2).err.partition("error")[2]


def test_a_command_leaves_no_thread_wake_up_pipe_or_log_handler(run):
    with interrupts.exit_on_second_interrupt():
        assert "second-interrupt" in {thread.name for thread in threading.enumerate()}
    assert "second-interrupt" not in {thread.name for thread in threading.enumerate()}
    assert signal.set_wakeup_fd(-1) == -1
    assert logging.getLogger("jaxtrain").propagate
