"""The helpers must fail when they should; the rest of the suite shows that they pass."""

import pytest

from jaxtrain.testing import RecordEvents, RecordLoss, RecordMetric
from tests.training import toy


@pytest.mark.parametrize(
    "callback, lr, steps, message",
    [
        (lambda: RecordLoss(), 2.0, 6, "did not fall"),
        (lambda: RecordLoss(1e-9), 0.05, 12, "not under 1e-09"),
        (lambda: RecordMetric(), 0.0, 6, "did not improve"),
        (lambda: RecordMetric(mode="max"), 0.05, 6, "did not improve"),
        (lambda: RecordMetric(threshold=1e-9), 0.05, 6, "short of the threshold"),
        (lambda: RecordMetric(), 0.05, 2, "only once"),
        (lambda: RecordMetric(), 0.05, 0, "no evaluation ran"),
    ],
)
def test_a_run_that_falls_short_fails(callback, lr, steps, message):
    with pytest.raises(AssertionError, match=message):
        toy.trainer([callback()], start=toy.state(lr=lr)).fit(steps=steps)


def test_a_metric_without_validation_data_says_so():
    with pytest.raises(AssertionError, match="no evaluation"):
        toy.trainer([RecordMetric()], val_loader=None)


def test_a_check_does_not_hide_the_runs_own_error():
    with pytest.raises(RuntimeError, match="on_train_epoch_begin"):
        toy.trainer([RecordLoss(), RecordEvents("on_train_epoch_begin")]).fit(steps=3)
