"""Loggers, the progress bar, samples and diagnostics."""

import io
import json
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugin_util import markdown_to_safe_html

import jaxtrain
from tests.training import toy

PICTURE = np.arange(24, dtype=np.uint8).reshape(2, 4, 3)
MARKUP = "[red]**红楼梦**</pre><b>\n\n# x\x1b[2J"


def test_tensorboards_own_reader_gets_back_what_metrics_jsonl_has(tmp_path):
    samples = {"sample_fn": lambda model, prompts, key: [MARKUP, PICTURE], "every": 3}
    tasks = jaxtrain.TaskLoader({"a/b": toy.rows(6), "[red]x": toy.rows(6)}, 4)
    callbacks = jaxtrain.default_callbacks(samples=samples)
    toy.trainer(callbacks, tmp_path, train=tasks, log_every=2).fit(epochs=2)

    board = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    keys = ["train/loss", "train/lr", "train/grad_norm", "train/epoch_loss", "val/loss"]
    for key in [*keys, "train/loss/a/b", "train/loss/[red]x"]:
        found = {event.step: event.value for event in board.Scalars(key)}
        assert found == pytest.approx(toy.logged(tmp_path, key)) and found
    text = board.Tensors("samples/0")[0].tensor_proto.string_val[0]
    assert "[red]**红楼梦**&lt;/pre&gt;&lt;b&gt;\n\n# x" in markdown_to_safe_html(text)
    png = board.Images("samples/1")[-1].encoded_image_string
    np.testing.assert_array_equal(Image.open(io.BytesIO(png)), PICTURE)
    np.testing.assert_array_equal(Image.open(tmp_path / "samples/step_00000006_1.png"), PICTURE)
    assert MARKUP in (tmp_path / "samples/step_00000003.txt").read_text(encoding="utf-8")


def test_jsonl_is_strict_json_in_which_a_key_stands_once_a_step(tmp_path):
    @jaxtrain.on("on_train_batch_end")
    def log(trainer, metrics):
        trainer.log({"mine": 0.1 + 0.2, "broken": jnp.nan})
        trainer.log({"mine": 7})

    file = tmp_path / "metrics.jsonl"
    toy.trainer([log, jaxtrain.JSONLLogger(file)]).fit(steps=1)
    lines = [json.loads(line, parse_constant=pytest.fail) for line in file.read_text().splitlines()]
    assert lines[0] == {"step": 1, "mine": 0.1 + 0.2, "broken": None}
    assert sum("mine" in line for line in lines) == 1


@pytest.mark.parametrize("terminal", [False, True])
def test_progress_shows_the_run_and_users_text_as_text(capsys, monkeypatch, terminal):
    monkeypatch.setattr("rich.console.Console.is_terminal", terminal)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "120")
    sampler = jaxtrain.SampleGenerator(lambda model, prompts, key: [MARKUP], every=6)
    toy.trainer([jaxtrain.ProgressBar(), sampler], log_every=2, perplexity=True).fit(epochs=2)
    shown = capsys.readouterr()
    assert re.search(
        r"epoch 2/2  step 6/6  loss [\d.]+  ppl [\d.]+  \d+ ms/step  0:00:00", shown.err
    )
    assert re.search(r"epoch 1 done  mean loss [\d.]+  ppl [\d.]+  in [\d.]+ s", shown.err)
    assert MARKUP.replace("\x1b", "\\x1b") in shown.err
    assert ("\x1b" in shown.err) == terminal
    assert shown.out == ""


def test_samples_use_the_average_fixed_prompts_and_key_and_leave_training_alone():
    calls = []

    def sample(model, prompts, key):
        calls.append(
            (np.array(model["w"]), [p["y"] for p in prompts], float(jax.random.normal(key)))
        )
        return ["text"]

    def noisy(model, batch, key):
        return toy.loss_fn(model, batch, key) * jax.random.uniform(key, (4,))

    def fit(callbacks):
        return toy.trainer(callbacks, start=toy.state(ema_decay=0.5), loss=noisy).fit(steps=4)

    sampled = fit([jaxtrain.SampleGenerator(sample, every=2, count=5)])
    assert toy.weights(sampled).tolist() == toy.weights(fit([])).tolist()
    assert calls[1][0].tolist() == sampled.ema["w"].tolist() != sampled.params["w"].tolist()
    assert calls[0][1] == [row["y"] for row in toy.rows(6, seed=1)[:5]]
    assert len(calls) == 2 and calls[0][1:] == calls[1][1:]


def test_gradient_norms_by_layer():
    model = {"a": {"kernel": jnp.zeros(()), "bias": jnp.zeros(())}, "b": {"kernel": jnp.zeros(())}}

    def loss(model, batch, key):
        return 3 * model["a"]["kernel"] + 4 * model["a"]["bias"] + 12 * model["b"]["kernel"]

    history, start = toy.History(), jaxtrain.TrainState.create(model, jaxtrain.optimizer())
    toy.trainer([jaxtrain.GradientMonitor(2), history], start=start, loss=loss).fit(steps=3)
    assert [history[f"grad_norm{key}"] for key in ("/a", "/b", "")] == [{2: 5}, {2: 12}, {2: 13}]


def test_memory_figures_rise_with_a_new_array():
    held, history = [], toy.History()
    hold = jaxtrain.on("on_train_batch_end", once=2)(lambda *_: held.append(jnp.ones(2**24)))
    toy.trainer([hold, jaxtrain.MemoryMonitor(1), history]).fit(steps=2)
    assert history["memory/device_mb"][2] >= 64
    assert history["memory/host_peak_mb"][2] >= 64 and history["memory/host_mb"][2] >= 64


@pytest.mark.parametrize("peak", [None, 2.0])
def test_utilisation_is_logged_only_where_the_peak_is_known(peak):
    history = toy.History()
    toy.trainer([history, jaxtrain.ThroughputMonitor(peak_tflops=peak)]).fit(steps=2)
    tflops = 6 * 3 * history["perf/tokens_per_second"][2] / 1e12
    assert history["perf/tflops"][2] / tflops == pytest.approx(1)
    assert history["perf/rows_per_second"] == pytest.approx(history["perf/tokens_per_second"])
    assert history.values.get("perf/mfu") == (peak and {2: history["perf/tflops"][2] / 2})


def test_the_profiler_traces_just_its_steps(tmp_path):
    @jaxtrain.on("on_train_batch_begin")
    def mark(trainer, batch):
        with jax.profiler.TraceAnnotation(f"marked-step-{trainer.step + 1}"):
            pass

    toy.trainer([jaxtrain.Profiler(2, 3, tmp_path), mark], val_loader=None).fit(steps=4)
    (trace,) = tmp_path.rglob("*.xplane.pb")
    assert set(re.findall(rb"marked-step-(\d)", trace.read_bytes())) == {b"2", b"3"}


def test_progress_says_why_a_script_trains_less_than_it_asked_for(capsys, tmp_path):
    def fit(steps, *callbacks):
        toy.trainer([jaxtrain.ProgressBar(), *callbacks], tmp_path).fit(steps=steps)
        return capsys.readouterr().err

    assert "The run is at" not in fit(2)
    assert "at step 2: nothing to train" in fit(2)
    shown = fit(9, jaxtrain.on("on_train_batch_end")(lambda trainer, _: trainer.stop("enough")))
    assert "at step 2: going on to 9" in shown and "Stopped at step 3: enough" in shown
