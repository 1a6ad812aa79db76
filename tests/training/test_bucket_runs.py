"""`Trainer` with its run folder in a bucket, which fails or is taken over."""

import time

import pytest

import jaxtrain
from jaxtrain.errors import StorageError
from jaxtrain.storage import locks
from jaxtrain.storage.paths import as_path
from jaxtrain.training.checkpoints.layout import saved_steps
from tests.training import toy
from tests.training.resumable import At, lines, outcome, trainer


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return outcome(trainer(tmp_path_factory.mktemp("unbroken")))


@pytest.fixture
def run(bucket):
    return as_path(bucket) / "run"


def after_the_save(action):
    return At("on_train_batch_end", 7, lambda made: (made.saver.wait(), action()))


def test_a_short_outage_changes_nothing(run, emulator, unbroken, caplog):
    outage = after_the_save(lambda: emulator.fail(matching="metrics.jsonl", times=3))
    assert outcome(trainer(str(run), outage)) == unbroken
    assert "Trying again" in caplog.text


def test_a_bucket_that_stays_down_gives_one_error_and_never_a_new_run(
    run, emulator, unbroken, monkeypatch, caplog
):
    monkeypatch.setenv("JAXTRAIN_BUCKET_PATIENCE", "0")
    for made in (trainer(run, after_the_save(emulator.fail)), trainer(run)):
        with pytest.raises(StorageError, match="cannot be reached"):
            made.fit(11)
    assert made.step == 0 and not [x for x in caplog.records if x.name.startswith("jaxtrain")]
    emulator.recover()
    monkeypatch.setattr(locks, "EXPIRE_SECONDS", 0)  # The lease could not be given back.
    assert saved_steps(run) == [5]
    assert outcome(trainer(run)) == unbroken


def test_steps_ask_nothing_of_the_bucket_and_logs_go_ahead_of_checkpoints(run, emulator):
    counts = []

    def count(made, metrics):
        counts.append(sum(".lock" not in request for request in emulator.requests))

    made = toy.trainer(
        [jaxtrain.on("on_train_batch_end")(count)], run, val_loader=None, log_every=1
    )
    emulator.requests.clear()
    made.fit(3)
    asked = " ".join(emulator.requests)
    assert counts[0] == counts[2]
    assert asked.rindex("metrics.jsonl") < asked.index("checkpoints/3")
    made.log({"afterwards": 1})
    assert lines(run)[-1] == (3, "afterwards", 1)


def test_a_job_that_was_taken_over_stops_and_changes_nothing(run, monkeypatch):
    monkeypatch.setattr(locks, "RENEW_SECONDS", 0.2)
    seen = []

    def take_over():
        (run / ".lock.lease/2").write_text("elsewhere 1 abc")
        time.sleep(2 * locks.RENEW_SECONDS)
        seen.extend(lines(run))

    with pytest.raises(StorageError, match="Another job has taken"):
        trainer(run, after_the_save(take_over)).fit(11)
    assert (saved_steps(run), lines(run)) == ([5], seen)


def test_a_bucket_that_does_not_exist_is_named(bucket):
    with pytest.raises(jaxtrain.JaxtrainError, match=f"{bucket}-not/run.*No such file or bucket"):
        trainer(f"{bucket}-not/run").fit(1)


def test_a_trace_reaches_the_bucket(run):
    toy.trainer([jaxtrain.Profiler(1, 1, str(run))], val_loader=None).fit(1)
    assert len(list(run.glob("plugins/profile/*/*.xplane.pb"))) == 1
