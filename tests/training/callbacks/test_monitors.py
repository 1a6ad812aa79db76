"""Early stopping, the choice of checkpoints, and the callbacks that steer the rate."""

import itertools

import numpy as np
import pytest

import jaxtrain
from jaxtrain.training.checkpoints.layout import saved_steps
from tests.training import toy


@pytest.mark.parametrize(
    "scores, options, last",
    [
        ([3, 2, 2, 2, 1, 1], {}, 4),
        ([1, 2, 1, 3, 1, 1, 9], {"mode": "max"}, 6),
        ([3, 2.95, 2.92, 1], {"min_delta": 0.1}, 3),
        ([float("nan"), 2, 1, float("nan"), 1, 0], {}, 5),
    ],
)
def test_early_stopping_counts_values_that_do_not_beat_the_best(scores, options, last):
    callbacks = [toy.Scripted(*scores), jaxtrain.EarlyStopping("error", patience=2, **options)]
    assert int(toy.trainer(callbacks, val_loader=None).fit(steps=len(scores)).step) == last


def test_a_mistyped_monitor_or_mode_is_refused_before_training_with_the_choices():
    trainer = toy.trainer([jaxtrain.EarlyStopping("val/los"), toy.History()])
    with pytest.raises(jaxtrain.ConfigError, match=r"mean val/loss.*train/epoch_loss"):
        trainer.fit(steps=3)
    assert trainer.step == 0
    with pytest.raises(jaxtrain.ConfigError, match="min or max"):
        jaxtrain.ModelCheckpoint(mode="mn")
    with pytest.raises(jaxtrain.ConfigError, match="no validation data"):
        toy.trainer([jaxtrain.EarlyStopping("val/loss")], val_loader=None).fit(steps=1)


@pytest.mark.parametrize(
    "options, kept",
    [
        ({"every": 1, "keep_last": 3, "keep_best": 0}, [6, 7, 8]),
        ({"every": 1, "keep_last": 1, "keep_best": 2}, [2, 4, 8]),
        ({"every": 0, "keep_last": 1, "keep_best": 0, "keep_every": [5, "1 epoch"]}, [3, 5, 6, 8]),
        ({"every": 0, "keep_last": 0}, [4, 8]),
    ],
)
def test_checkpoints_are_kept_by_age_by_rank_and_for_good(tmp_path, options, kept):
    policy = jaxtrain.ModelCheckpoint(monitor="error", **options)
    toy.trainer([toy.Scripted(5, 2, 4, 1, 3, 6, 7, 8), policy], tmp_path, val_loader=None).fit(8)
    assert saved_steps(tmp_path) == kept


def test_without_validation_the_best_goes_by_the_epochs_loss(tmp_path):
    policy = jaxtrain.ModelCheckpoint()
    toy.trainer([policy], tmp_path, val_loader=None).fit(steps=7)
    assert policy.best == min(toy.logged(tmp_path, "train/epoch_loss").values())
    assert policy.best_steps == [6]


def test_a_save_falls_due_by_the_clock(tmp_path, monkeypatch):
    policy = jaxtrain.ModelCheckpoint(0, every_minutes=2, keep_last=9, keep_best=0)
    trainer = toy.trainer([policy], tmp_path, val_loader=None)
    clock = type("Clock", (), {"monotonic": lambda: 60.0 * trainer.step})
    monkeypatch.setattr("jaxtrain.training.callbacks.model_checkpoint.time", clock)
    trainer.fit(steps=5)
    assert saved_steps(tmp_path) == [2, 4, 5]


def rates(callbacks, lengths, run_dir):
    for steps in lengths:
        toy.trainer(callbacks(), run_dir, val_loader=None, log_every=1).fit(steps=steps)
    return [rate / 0.05 for rate in toy.logged(run_dir, "train/lr").values()]


def test_schedulers_by_step_and_by_epoch_multiply_and_survive_a_resume(tmp_path):
    def callbacks():
        by_epoch = jaxtrain.LearningRateScheduler(lambda epoch: 0.1**epoch, per="epoch")
        return [jaxtrain.LearningRateScheduler(lambda step: 1 / (step + 1)), by_epoch]

    expected = [0.1 ** (step // 3) / (step + 1) for step in range(7)]
    assert rates(callbacks, (4, 7), tmp_path) == pytest.approx(expected, rel=1e-5)


def test_the_plateau_rule_is_pytorchs_through_a_resume(tmp_path):
    torch = pytest.importorskip("torch")
    scores = [3, 2, 2, 2, 2, 2, 2, 1, *itertools.repeat(1, 8)]
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1)
    options = {"factor": 0.5, "patience": 1, "cooldown": 1}
    theirs = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, min_lr=0.1, **options)
    expected = []
    for score in scores:
        expected.append(optimizer.param_groups[0]["lr"])
        theirs.step(score)

    def callbacks():
        return [
            toy.Scripted(*scores),
            jaxtrain.ReduceLROnPlateau("error", min_scale=0.1, **options),
        ]

    np.testing.assert_allclose(rates(callbacks, (4, 16), tmp_path), expected, rtol=1e-6)
    assert expected[-1] == 0.1


@pytest.mark.parametrize(
    ("key", "mode", "warns"),
    [
        ("val/accuracy", "min", True),
        ("val/macro_f1/news", "min", True),
        ("val/accuracy", "max", False),
        ("val/loss/accuracy", "min", False),
        ("val/f1_loss", "min", False),
    ],
)
def test_minimising_a_score_gets_a_warning(key, mode, warns, caplog):
    logs_it = type("LogsIt", (jaxtrain.Callback,), {"logs": [key]})()
    toy.trainer([logs_it, jaxtrain.EarlyStopping(key, mode)], sanity_batches=0).fit(steps=0)
    assert ("set its mode to max" in caplog.text) == warns
