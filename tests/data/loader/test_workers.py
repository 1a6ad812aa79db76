import os
import select
import signal
import subprocess
import sys
import threading

import numpy as np
import pytest

from jaxtrain.data.loader.loader import TaskLoader
from jaxtrain.errors import DataError, JaxtrainError

pytestmark = pytest.mark.usefixtures("all_cores")


def source(row, size=103):
    class Rows:  # A local class travels by value, so workers need not import this module.
        def __len__(self):
            return size

        def __getitem__(self, index):
            return row(index)

    return Rows()


def with_pid():
    return source(lambda i: {"x": i, "pid": os.getpid()})


def exists(pid):
    try:
        os.kill(int(pid), 0)
    except ProcessLookupError:
        return False
    return True


@pytest.mark.parametrize("workers", [0, 1, 3])
def test_workers_change_no_batch_and_are_kept_across_epochs(workers):
    pids = set()
    with TaskLoader(with_pid(), 10, workers=workers, drop_last=False) as loader:
        for epoch in (0, 1, 1, 7):
            loader.set_epoch(epoch)
            batches = list(loader)
            assert len(batches) == len(loader) == 11
            for step, batch in enumerate(batches, 11 * epoch):
                assert np.array_equal(batch["x"], loader.batch(step)["x"])
                pids.update(batch["pid"])
    children = pids - {os.getpid()}
    assert len(children) == workers
    assert not any(map(exists, children))


def test_stopping_early_leaves_no_process_or_thread():
    threads = set(threading.enumerate())
    for batch in TaskLoader(with_pid(), 4, workers=1):
        pid = batch["pid"][0]
        assert exists(pid)
        break
    assert not exists(pid)
    assert set(threading.enumerate()) <= threads


def test_workers_outlast_stop_signals_but_a_crash_is_reported():
    with TaskLoader(with_pid(), 4, workers=1).stream(0) as stream:
        pid = int(next(stream)["pid"][0])
        os.kill(pid, signal.SIGINT)
        os.kill(pid, signal.SIGTERM)
        assert {next(stream)["pid"][0] for _ in range(20)} == {pid}
        os.kill(pid, signal.SIGKILL)
        with pytest.raises(JaxtrainError, match="worker ended with status -9"):
            list(stream)


def test_a_stop_signal_to_the_whole_group_spares_workers_that_are_still_starting(tmp_path):
    # Ctrl-C and job schedulers signal the group. `loky` loses its workers here.
    (tmp_path / "sitecustomize.py").write_text(
        "import os, signal\n"
        "if group := os.environ.get('TRAINER_GROUP'): os.killpg(int(group), signal.SIGTERM)\n"
    )
    program = """
import os, signal, sys
from jaxtrain.workers import start_workers
signal.signal(signal.SIGTERM, lambda *_: print("signalled", flush=True))
os.environ["TRAINER_GROUP"] = str(os.getpid())
os.environ["PYTHONPATH"] = os.pathsep.join([sys.argv[1], *sys.path])
(worker,) = start_workers(lambda step: step + 1, 1)
print(worker.ask(41))
"""
    command = [sys.executable, "-c", program, tmp_path]
    done = subprocess.run(command, capture_output=True, start_new_session=True, timeout=60)
    assert done.stdout.split() == [b"signalled", b"42"], done.stderr


def test_a_busy_worker_ends_when_its_parent_is_killed():
    program = """
import os, time
from jaxtrain.workers import start_workers
(worker,) = start_workers(lambda step: (print("busy", flush=True), time.sleep(60)), 1)
worker.ask(0)
"""
    with subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE) as parent:
        assert parent.stdout.readline() == b"busy\n"
        parent.kill()
        # The worker shares this pipe, so it reaches its end only once the worker has gone.
        assert select.select([parent.stdout], [], [], 30)[0]
        assert parent.stdout.read() == b""


def test_workers_see_no_accelerator_and_share_memory_maps(tmp_path):
    np.save(tmp_path / "rows.npy", np.arange(103))
    rows = np.load(tmp_path / "rows.npy", mmap_mode="r")

    def row(i):
        devices = os.environ.get("JAX_PLATFORMS"), os.environ.get("CUDA_VISIBLE_DEVICES")
        return {"x": rows[i], "file": str(rows.filename), "devices": repr(devices)}

    with TaskLoader(source(row), 2, workers=1, shuffle=False).stream(3) as stream:
        batch = next(stream)
    assert batch["x"].tolist() == [6, 7]
    assert batch["file"][0].endswith("rows.npy")
    assert batch["devices"][0] == "('cpu', '')"


def test_an_error_in_a_worker_names_the_row():
    loader = TaskLoader(source(lambda i: {"x": 1 // (i - 5)}), 4, workers=1, shuffle=False)
    with pytest.raises(DataError, match="row 5 could not be read: ZeroDivisionError"):
        list(loader)


class FailsToArrive:
    def __reduce__(self):
        return int, ("not a number",)


@pytest.mark.parametrize("baggage", [threading.Lock(), FailsToArrive()])
def test_a_source_that_cannot_reach_workers_is_read_by_a_thread(baggage, caplog):
    rows = with_pid()
    rows.baggage = baggage
    with TaskLoader(rows, 4, workers=1).stream(0) as stream:
        assert next(stream)["pid"][0] == os.getpid()
    assert "cannot reach worker processes" in caplog.text
