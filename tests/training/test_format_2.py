"""Checkpoints under faults, on a disk and in a bucket."""

import json
import random
import resource
import sys
import threading
import types

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest

import jaxtrain
from jaxtrain.storage.paths import as_path
from jaxtrain.training.checkpoints import checkpoint, folders, store
from jaxtrain.training.checkpoints.layout import saved_steps
from jaxtrain.training.checkpoints.saver import Saver
from jaxtrain.training.checkpoints.writer import Retention
from tests.test_released import FIXTURES
from tests.training import toy
from tests.training.resumable import Killed, arrays


@pytest.fixture(params=["disk", "bucket"])
def run(request, tmp_path):
    return tmp_path if request.param == "disk" else as_path(request.getfixturevalue("bucket")) / "x"


def state(value, size=3):
    model = {"w": jnp.full(size, float(value)), "table": jnp.ones(2)}
    return jaxtrain.TrainState.create(model, optax.identity(), freeze=["table"])


def save(run, step, value=None, keep_last=2):
    saver = Saver(run)
    saver.save(state(value or step), {"step": step, "best": [step]}, Retention(keep_last, ()))
    saver.wait()


def weight(run, which="latest"):
    restored = store.read(run, which, lambda folder: checkpoint.restore(folder, state(0)))
    return float(restored.params["w"][0])


def names(run):
    return sorted(path.name for path in run.glob("checkpoints/[!f]*"))


def test_a_plain_manager_lists_the_steps_and_reads_weights_by_path(run):
    for step in (1, 2, 3):
        save(run, step)
    info = json.loads((run / "checkpoints/3/checkpoint.json").read_bytes())
    with ocp.CheckpointManager(run / "checkpoints") as manager:
        assert manager.all_steps() == [2, 3]
        as_numpy = {name: ocp.RestoreArgs(np.ndarray) for name in info["arrays"]}
        request = ocp.args.PyTreeRestore(restore_args=as_numpy)
        found = manager.restore(3, args=ocp.args.Composite(arrays=request))
    assert found.arrays["params/w"].tolist() == [3, 3, 3]
    assert (info["format"], names(run)) == (2, ["2", "3"])


def test_a_weight_may_have_any_name(tmp_path):
    def trainer(scale):
        keys = ["a.b", "a%2Eb", "..", "", "é \n", ".zarray", "x/0", "x", "y.__lock"]
        model = {key: jnp.full(2, scale * i) for i, key in enumerate(keys)}
        model["a"] = {"b": jnp.full(2, -scale)}
        return toy.trainer(start=jaxtrain.TrainState.create(model, optax.identity()))

    (source := trainer(1.0)).save_model(tmp_path)
    (target := trainer(0.0)).load_model(tmp_path)
    assert jax.tree.all(jax.tree.map(np.array_equal, source.state.params, target.state.params))


def test_a_flipped_bit_or_a_cut_in_any_file_is_found_or_does_no_harm(run):
    save(run, 1)
    save(run, 2)
    chance, folder = random.Random(0), run / "checkpoints/2"
    unread = {"_CHECKPOINT_METADATA", "commit_success.txt"}
    files = folders.checksums(folder)
    assert len(files) > 8
    for name in files:
        whole = (folder / name).read_bytes()
        flipped = bytearray(whole)
        flipped[chance.randrange(len(whole))] ^= 1 << chance.randrange(8)
        for damaged in (bytes(flipped), whole[: chance.randrange(len(whole))]):
            (folder / name).write_bytes(damaged)
            assert store.find(run).name == ("2" if name in unread else "1"), name
        if name not in unread:
            (folder / name).write_bytes(whole)
    assert weight(run) == 2
    save(run, 3)
    assert names(run) == ["2", "3"]


def test_a_damaged_checkpoint_is_set_aside_and_its_step_is_written_again(run):
    save(run, 1)
    save(run, 2)
    (run / "checkpoints/2/checksums.json").unlink()
    assert store.prepare_resume(run) == 1
    save(run, 2, value=7)
    assert (weight(run), names(run)) == (7, ["1", "2", "2.damaged"])


def test_a_step_that_is_replaced_is_whole_meanwhile_and_after_a_kill(run, monkeypatch):
    def killed(folder):
        seen.append(weight(run))
        raise Killed

    seen = []
    save(run, 1, keep_last=1)
    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(folders, "seal", killed)
        save(run, 1, value=5, keep_last=1)
    assert (seen, weight(run), store.prepare_resume(run), names(run)) == ([1], 1, 1, ["1"])
    save(run, 1, value=5, keep_last=1)
    assert (weight(run), names(run)) == (5, ["1"])


def test_a_saved_model_can_be_replaced_and_loaded(run):
    for value in (1, 2):
        toy.trainer(start=state(value)).save_model(run / "model")
    assert jaxtrain.load(run / "model", model=state(0).model)["w"][0] == 2
    assert [path.name for path in run.glob("*")] == ["model"]


@pytest.mark.parametrize("which", ["latest", "best"])
@pytest.mark.parametrize("moment", [(store, "find_damage"), (checkpoint, "_read")])
def test_a_reader_whose_checkpoint_is_pruned_takes_the_next(
    tmp_path, monkeypatch, caplog, which, moment
):
    def after_a_save(*arguments):
        monkeypatch.undo()
        save(tmp_path, 2, keep_last=1)
        return getattr(*moment)(*arguments)

    save(tmp_path, 1)
    monkeypatch.setattr(*moment, after_a_save)
    assert weight(tmp_path, which) == 2
    assert "damaged" not in caplog.text


@pytest.mark.usefixtures("all_cores")
def test_a_reader_beside_a_run_that_keeps_saving_gets_whole_checkpoints(tmp_path, caplog):
    def keep_saving():
        for step in range(2, 14):
            save(tmp_path, step, value=step + 100, keep_last=1)
            save(tmp_path, step, keep_last=1)

    save(tmp_path, 1)
    (writer := threading.Thread(target=keep_saving)).start()
    seen = []
    try:
        while writer.is_alive():
            seen.append(weight(tmp_path) % 100)
    finally:
        writer.join()
    assert seen == sorted(seen) and len(set(seen)) > 1
    assert "damaged" not in caplog.text


def test_a_full_disk_gives_one_error_that_names_the_file(tmp_path, caplog):
    save(tmp_path, 1)
    large = state(1).replace(params={"w": jax.random.normal(jax.random.key(0), [2**20])})
    saver, limits = Saver(tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**21, limits[1]))
    try:
        with pytest.raises(jaxtrain.CheckpointError, match=r"(?s)2 failed.*/d/\w+.*too large") as e:
            saver.save(large, {"step": 2}, Retention(1, ()))
            saver.wait()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "\n" not in str(e.value) and "Traceback" not in caplog.text
    assert (weight(tmp_path), names(tmp_path)) == (1, ["1"])


def test_late_reports_of_failed_transfers_print_nothing(tmp_path, monkeypatch):
    printed = []
    monkeypatch.setattr(sys, "unraisablehook", lambda event: printed.append(str(event.exc_value)))
    save(tmp_path, 1)
    for text in ("Event loop is closed", "another"):
        sys.unraisablehook(types.SimpleNamespace(object=None, exc_value=RuntimeError(text)))
    assert printed == ["another"]


def test_a_save_may_take_a_day(tmp_path, monkeypatch):
    from orbax.checkpoint._src.futures import future

    limits, result = [], future.ChainedFuture.result

    def noting(self, timeout=None):
        limits.append(timeout)
        return result(self, timeout)

    monkeypatch.setattr(future.ChainedFuture, "result", noting)
    save(tmp_path, 1)
    assert limits and all(limit is None or limit > 24 * 3600 for limit in limits)


def test_checksums_download_no_array_and_survive_a_copy_to_a_disk(bucket, emulator, tmp_path):
    save(run := as_path(bucket) / "x", 1)
    emulator.requests.clear()
    (run / "checkpoints/1/checksums.json").unlink()
    folders.seal(run / "checkpoints/1")
    store.find(run)
    assert emulator.requests and not any("/arrays/" in line for line in emulator.requests)
    for name in folders.checksums(run):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes((run / name).read_bytes())
    assert weight(tmp_path) == 1


def test_a_run_of_format_1_is_read_and_pruned_in_a_bucket(bucket):
    stored, run = FIXTURES / "format_1/run", as_path(bucket) / "x"
    for name in folders.checksums(stored):
        (run / name).write_bytes((stored / name).read_bytes())
    assert store.prepare_resume(run) == 4
    assert arrays(jaxtrain.load(run)) == arrays(jaxtrain.load(stored))
    save(run, 5)
    assert names(run) == ["4", "5"]
    save(run, 6)
    assert names(run) == ["5", "6"]


@pytest.mark.parametrize(("status", "matching"), [(503, "POST.*/d/"), (507, "checkpoints/2$")])
def test_a_bucket_that_fails_for_a_while_delays_a_save(bucket, emulator, status, matching):
    save(run := as_path(bucket) / "x", 1)
    emulator.fail(status, matching=matching, times=3)
    save(run, 2, keep_last=1)
    assert (weight(run), names(run)) == (2, ["2"])


@pytest.mark.parametrize(("status", "matching"), [(503, "POST.*/d/"), (507, "checkpoints/2")])
def test_a_bucket_that_stays_down_leaves_the_last_checkpoint(
    bucket, emulator, caplog, status, matching
):
    save(run := as_path(bucket) / "x", 1)
    failure = pytest.raises(jaxtrain.CheckpointError, match=r"Saving gs://.*/2 failed")
    with emulator.down(status, matching=matching), failure:
        save(run, 2, keep_last=1)
    assert "Traceback" not in caplog.text
    assert (saved_steps(run), weight(run), store.prepare_resume(run)) == ([1], 1, 1)
    assert names(run) == ["1"]
