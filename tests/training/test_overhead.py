"""Watching a run must not make the host wait, nor compile the step again."""

import logging

import jax
import pytest
from jax._src.array import ArrayImpl

import jaxtrain
from tests.training import toy


def steps_that_waited(monkeypatch, run_dir, extra):
    """The steps at which the host read an output of the step that it had just launched."""
    trainer = toy.trainer(
        [*jaxtrain.default_callbacks(), *extra],
        run_dir,
        train=jaxtrain.TaskLoader(toy.rows(80), 4),
        log_every=5,
    )
    newest, waited = [], set()

    def launch(state, batch, step=trainer.train_step):
        result = step(state, batch)
        newest[:] = jax.tree.leaves(result)
        return result

    def spy(read):
        def spying(array, *arguments, **options):
            if any(array is output for output in newest):
                waited.add(trainer.step)
            return read(array, *arguments, **options)

        return spying

    trainer.train_step = launch
    # The transfer guard never fires on a CPU, so the ways to read an array are wrapped instead.
    monkeypatch.setattr(ArrayImpl, "_value", property(spy(ArrayImpl._value.fget)))
    for name in ("__array__", "copy_to_host_async", "block_until_ready"):
        monkeypatch.setattr(ArrayImpl, name, spy(getattr(ArrayImpl, name)))
    trainer.fit(steps=12)
    return sorted(waited)


@pytest.mark.parametrize("terminal", [False, True])
def test_the_default_callbacks_wait_only_on_logging_steps(monkeypatch, tmp_path, terminal):
    monkeypatch.setattr("rich.console.Console.is_terminal", terminal)
    assert steps_that_waited(monkeypatch, tmp_path, []) == [5, 10, 12]


def test_a_hook_that_reads_the_loss_is_seen_to_wait(monkeypatch, tmp_path):
    read = jaxtrain.on("on_train_batch_end", once=7)(lambda _, metrics: float(metrics["loss"]))
    assert steps_that_waited(monkeypatch, tmp_path, [read]) == [5, 7, 10, 12]


def test_short_batches_evaluation_new_rates_and_a_resume_compile_the_step_once(tmp_path, caplog):
    def compilations(steps):
        caplog.clear()
        rates = [
            jaxtrain.LearningRateScheduler(lambda step: 0.9**step),
            jaxtrain.ReduceLROnPlateau(mode="max", patience=0),
        ]
        trainer = toy.trainer(
            [*jaxtrain.default_callbacks(), *rates],
            tmp_path,
            train=jaxtrain.TaskLoader(toy.rows(10), 4, drop_last=False),
            mesh=jaxtrain.make_mesh(),
        )
        with jax.log_compiles(), caplog.at_level(logging.WARNING):
            trainer.fit(steps=steps)
        return sum(m.startswith("Compiling") and "train_step" in m for m in caplog.messages)

    assert compilations(8) == 1
    assert compilations(16) == 1
