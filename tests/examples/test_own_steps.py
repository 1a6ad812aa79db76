"""The GAN and the distillation, against an unbroken run and against their data."""

import os
import signal

import jax
import numpy as np
import pytest
from flax import nnx

import jaxtrain
from examples import distillation, gan
from tests import processes


def killed_at_150(run_dir):
    @jaxtrain.on("on_train_batch_end", when=lambda trainer: trainer.step == 150)
    def kill(trainer, metrics):
        trainer.saver.wait()
        os.kill(os.getpid(), signal.SIGKILL)

    gan.main(run_dir, 600, [kill])


def test_the_gan_killed_and_resumed_equals_its_unbroken_run(tmp_path, logged):
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    gan.main(broken, 50, [])  # So that both runs' first weights come from one compiled program.
    status, output = processes.run(killed_at_150, broken)
    assert status == -signal.SIGKILL, output

    starts = []
    note = jaxtrain.on("on_train_begin")(lambda trainer: starts.append(trainer.step))
    resumed, unbroken = (
        gan.main(run_dir, 600, [note, jaxtrain.ModelCheckpoint(0)]) for run_dir in (broken, whole)
    )
    assert starts == [128, 0]
    for ours, theirs in zip(jax.tree.leaves(resumed), jax.tree.leaves(unbroken), strict=True):
        np.testing.assert_array_equal(ours, theirs)
    for key in ("train/loss", "train/d_loss", "train/lr/g", "train/lr/d", "train/epoch_loss"):
        assert logged(broken, key) == logged(whole, key) != {}

    generator = jaxtrain.load(broken, model={"g": gan.mlp(gan.NOISE, 2, seed=9)})["g"]
    samples = gan.fakes(generator, jax.random.key(0), 1000)
    np.testing.assert_allclose(samples, gan.fakes(unbroken["g"].ema_model, jax.random.key(0), 1000))
    assert np.array(samples).mean(0) == pytest.approx([2, -1], abs=0.3)


def test_the_student_learns_and_the_teacher_stays_as_it_was():
    teacher, pair = distillation.main(steps=100)
    before, after = (nnx.state(model, nnx.Not(nnx.RngState)) for model in (teacher, pair.teacher))
    jax.tree.map(np.testing.assert_array_equal, before, after)
    rows = distillation.quadrants(200, seed=1)
    x, labels = (np.array([row[key] for row in rows]) for key in ("x", "label"))
    assert (np.array(pair.student(x)).argmax(-1) == labels).mean() > 0.9
