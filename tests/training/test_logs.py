"""The logs and run.json of a resumed run: damage is mended or said, on a disk and in a bucket."""

import contextlib
import errno
import json
import random
import shutil

import pytest

import jaxtrain
from jaxtrain.storage.paths import as_path
from jaxtrain.training.loggers import log_file
from jaxtrain.training.run_folder import is_run
from tests.training.resumable import At, Killed, events, lines, outcome, raising, trainer


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return outcome(trainer(tmp_path_factory.mktemp("unbroken")))


@pytest.fixture(scope="module")
def killed(tmp_path_factory):
    """Saved at step 5, and logged up to step 8."""
    folder = tmp_path_factory.mktemp("killed")
    with pytest.raises(Killed):
        trainer(folder, At("on_train_batch_end", 9, raising(Killed()))).fit(11)
    return folder


@pytest.fixture
def run(killed, tmp_path):
    return shutil.copytree(killed, tmp_path / "run")


def flip(data, bit):
    return data[: bit // 8] + bytes([data[bit // 8] ^ 1 << bit % 8]) + data[bit // 8 + 1 :]


def rewind(run):
    """Resumes, and ends before the first step."""
    with contextlib.suppress(Killed):
        trainer(run, At("on_fetch_data_begin", 5, raising(Killed()))).fit(11)


DAMAGE = {
    "cut in a line": lambda data: data[:30],
    "cut between lines": lambda data: data[: data.index(b"\n") + 1],
    "a changed digit": lambda data: data.replace(b'"val/tokens": 6', b'"val/tokens": 7', 1),
    "an earlier step": lambda data: data.replace(b'"step": 4', b'"step": 3', 1),
    "a later step": lambda data: data.replace(b'"step": 4', b'"step": 8', 1),
    "emptied": lambda data: b"",
}


@pytest.mark.parametrize("kind", DAMAGE)
def test_damaged_metrics_are_said_once_and_the_run_goes_on(run, unbroken, caplog, kind):
    file = run / "metrics.jsonl"
    file.write_bytes(damaged := DAMAGE[kind](file.read_bytes()))
    weights, _, found, _ = outcome(trainer(run))
    assert weights == unbroken[0] and (run / "metrics.jsonl.damaged").read_bytes() == damaged
    assert [x for x in found if x[0] > 5] == [x for x in unbroken[2] if x[0] > 5]
    trainer(run).fit(12)
    assert caplog.text.count(f"{file} is damaged") == 1


@pytest.mark.parametrize("pattern", ["metrics.jsonl", "tensorboard/*"])
def test_a_flipped_bit_anywhere_in_a_log_is_harmless_or_said(killed, run, caplog, pattern):
    rewind(run)
    (file,) = run.glob(pattern)
    whole, data = file.read_bytes(), (killed / file.relative_to(run)).read_bytes()
    assert len(whole) < len(data) and not caplog.text
    for bit in random.Random(0).sample(range(8 * len(data)), 12):
        caplog.clear()
        file.write_bytes(flip(data, bit))
        rewind(run)
        is_said = f"{file} is damaged" in caplog.text
        assert is_said == (bit < 8 * len(whole))
        assert is_said or file.read_bytes() == whole
        assert all(step <= 5 for step, *_ in lines(run) + events(run))


def test_a_wrong_step_after_the_checkpoint_doubles_nothing(run, unbroken, caplog):
    file = run / "metrics.jsonl"
    file.write_bytes(file.read_bytes().replace(b'"step": 8', b'"step": 4'))
    assert outcome(trainer(run)) == unbroken and not caplog.text


def test_deleted_logs_are_said(run, caplog):
    (run / "metrics.jsonl").unlink()
    shutil.rmtree(run / "tensorboard")
    rewind(run)
    assert "metrics.jsonl is damaged" in caplog.text and "TensorBoard lacks" in caplog.text


@pytest.mark.parametrize("kind", ["cut in a line", "a later step", None])
def test_without_a_checksum_damage_that_shows_is_said(tmp_path, monkeypatch, caplog, kind):
    monkeypatch.setattr(jaxtrain.JSONLLogger, "on_save_checkpoint", lambda self, trainer: None)
    trainer(tmp_path).fit(5)
    file = tmp_path / "metrics.jsonl"
    file.write_bytes(DAMAGE.get(kind, bytes)(file.read_bytes()))
    rewind(tmp_path)
    assert (f"{file} is damaged" in caplog.text) == bool(kind)


def test_what_is_logged_during_a_save_stands_once(tmp_path, caplog):
    late = jaxtrain.on("on_save_model")(lambda trainer: trainer.log({"late": 1}))
    trainer(tmp_path, late).fit(5)
    rewind(tmp_path)
    assert lines(tmp_path).count((5, "late", 1)) == 1 and not caplog.text


def test_a_run_json_that_is_lost_or_damaged_is_written_again(run, unbroken, caplog):
    marker = run / "run.json"
    whole = marker.read_bytes()
    for bit in range(8 * len(whole)):
        marker.write_bytes(flip(whole, bit))
        assert is_run(run)
    marker.unlink()
    assert outcome(trainer(run)) == unbroken
    assert marker.read_bytes() == whole and f"{marker} was missing" in caplog.text
    marker.write_text(json.dumps(json.loads(whole) | {"format": 6}))
    rewind(run)
    assert marker.read_bytes() == whole


def test_without_run_json_or_a_checkpoint_the_way_back_is_named(run):
    (run / "run.json").unlink()
    shutil.rmtree(run / "checkpoints")
    with pytest.raises(jaxtrain.ConfigError, match=r"run\.json is lost.*delete the folder"):
        trainer(run).fit(11)


@pytest.mark.parametrize("name", ["metrics.jsonl", "tfevents"])
def test_a_full_disk_names_the_log_and_loses_no_line(run, unbroken, monkeypatch, name):
    plain = type(run).open

    def half_written(path, mode="r", *arguments, **options):
        if mode == "ab" and name in path.name:
            with plain(path, mode) as file:
                file.write(b'{"step"')
            raise OSError(errno.ENOSPC, "No space left on device")
        return plain(path, mode, *arguments, **options)

    with monkeypatch.context() as patch:
        patch.setattr(type(run), "open", half_written)
        with pytest.raises(jaxtrain.CheckpointError, match=f"{name}.* No space left"):
            trainer(run).fit(11)
    assert outcome(trainer(run)) == unbroken


def test_a_bucket_gets_each_byte_once_and_no_request_for_each_line(bucket, emulator, monkeypatch):
    path = as_path(bucket) / "log"
    log, line = log_file.LogFile(path), b"x" * 999 + b"\n"
    emulator.requests.clear()
    for _ in range(100):
        log.append(line)
    assert not emulator.requests
    log.sync()
    monkeypatch.setattr(log_file, "UPLOAD_SECONDS", 0)
    before = emulator.bytes_received
    for _ in range(5):
        log.append(line)
    assert emulator.bytes_received - before < 10 * len(line)
    assert path.read_bytes() == line * 105 and list(path.parent.iterdir()) == [path]


def test_an_append_whose_answer_is_lost_is_not_doubled(bucket, emulator):
    path = as_path(bucket) / "log"
    log = log_file.LogFile(path, kept=b"one\n")
    log.append(b"two\n")
    emulator.fail(matching="compose", times=1, after_doing_it=True)
    log.sync()
    assert path.read_bytes() == b"one\ntwo\n"
