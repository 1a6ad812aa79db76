import concurrent.futures
import errno
import subprocess
import threading
import time

import pytest

from jaxtrain.errors import StorageError
from jaxtrain.storage import locks
from jaxtrain.storage.paths import as_path
from jaxtrain.training.run_folder import claim, write_file


@pytest.fixture(params=["bucket", "disk without flock"])
def folder(request, tmp_path, monkeypatch):
    def flock(*arguments):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(locks, "RENEW_SECONDS", 0.1)
    monkeypatch.setattr(locks, "EXPIRE_SECONDS", 1.0)
    monkeypatch.setattr(locks.fcntl, "flock", flock)
    return as_path(request.getfixturevalue("bucket")) if request.param == "bucket" else tmp_path


def leave_lease(folder, note):
    (folder / ".lock.lease").mkdir(exist_ok=True)
    (folder / ".lock.lease/7").write_text(note)


def test_a_live_holder_keeps_others_out(folder):
    lock = folder / ".lock"
    with locks.locked(lock), pytest.raises(BlockingIOError), locks.locked(lock):
        pass
    with locks.locked(lock):
        assert [path.name for path in (folder / ".lock.lease").iterdir()] == ["2"]


def test_a_job_killed_on_another_node_is_waited_out(folder):
    leave_lease(folder, "elsewhere 1 abc")
    began = time.monotonic()
    with claim(folder):
        assert time.monotonic() - began > locks.EXPIRE_SECONDS
        write_file(folder / "config.yaml", "mine")


@pytest.mark.skipif(locks._machine() == "unknown", reason="needs Linux")
def test_a_job_killed_on_this_machine_is_not_waited_for(folder, monkeypatch):
    monkeypatch.setattr(locks, "EXPIRE_SECONDS", 30)
    with subprocess.Popen(["true"]) as process:
        pass
    leave_lease(folder, f"{locks._machine()} {process.pid} abc")
    began = time.monotonic()
    with claim(folder):
        assert time.monotonic() - began < 30


def test_a_job_that_was_taken_over_writes_nothing_more(folder):
    with claim(folder):
        leave_lease(folder, "elsewhere 1 abc")
        time.sleep(2 * locks.RENEW_SECONDS)
        with pytest.raises(StorageError, match="Another job has taken"):
            write_file(folder / "config.yaml", "stale")
    assert not (folder / "config.yaml").exists()


@pytest.mark.usefixtures("all_cores")
def test_jobs_that_start_together_take_turns(folder):
    start, inside = threading.Barrier(4), []

    def job(number):
        start.wait()
        with locks.locked(folder / ".lock", wait=True):
            inside.append(number)
            time.sleep(0.1)
            return inside.pop() == number and not inside

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert all(pool.map(job, range(4)))
