import os
import platform
import subprocess
import sys
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxtrain.cli import cpu
from jaxtrain.recipes.fitting import pick_accumulation

# Prints the page faults caused by filling 256 MB that was in use a moment ago.
REFILL = """
import resource, sys
from jaxtrain.cli.cpu import keep_freed_memory
keep_freed_memory()
assert "jax" not in sys.modules
b"x" * 2**28
before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
b"x" * 2**28
print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
"""

# Leaves a hole of 256 MB that the next block does not fit, and waits for its pages to go.
HOLE = """
import mmap, pathlib, time
from jaxtrain.cli.cpu import keep_freed_memory
keep_freed_memory()
resident = lambda: int(pathlib.Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE
start, first, fence = resident(), b"x" * 2**28, b"x" * 2**24
del first
second = b"x" * (2**28 + 2**20)
while resident() - start > 1.5 * 2**28:
    time.sleep(0.05)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
def test_freed_memory_is_reused_unless_the_user_tuned_the_allocator():
    def faults(**variables):
        env = {k: v for k, v in os.environ.items() if not k.startswith("MALLOC_")} | variables
        return int(subprocess.check_output([sys.executable, "-c", REFILL], env=env))

    assert faults() < 64 < faults(MALLOC_ARENA_MAX="4")


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
def test_a_hole_that_the_heap_has_outgrown_is_given_back():
    env = {k: v for k, v in os.environ.items() if not k.startswith("MALLOC_")}
    assert subprocess.run([sys.executable, "-c", HOLE], env=env, timeout=60).returncode == 0


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, 8),
        ({"cpu.max": "max 100000\n"}, 8),
        ({"cpu.max": "250000 100000\n"}, 2),
        ({"cpu.max": "50000 100000\n"}, 1),
        ({"cpu.max": "1600000 100000\n"}, 8),
        ({"own": "0::/a/b\n", "a/b/cpu.max": "max 100000", "a/cpu.max": "300000 100000"}, 3),
        ({"own": "3:cpu:/x\n", "cpu/cpu.cfs_quota_us": "400", "cpu/cpu.cfs_period_us": "100"}, 4),
        ({"own": "3:cpu:/\n", "cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"}, 8),
    ],
)
def test_usable_cores_respect_affinity_and_quota(tmp_path, monkeypatch, files, cores):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr("jaxtrain.cores._CGROUP_ROOT", tmp_path)
    monkeypatch.setattr("jaxtrain.cores._OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)
    assert cpu.usable_cores() == cores


@pytest.mark.parametrize(
    ("batch_size", "accumulation", "devices"), [(4, 1, 4), (12, 1, 6), (12, 4, 3), (11, 1, 1)]
)
def test_the_most_devices_that_divide_a_microbatch_are_used(batch_size, accumulation, devices):
    with mock.patch.object(cpu, "usable_cores", return_value=8):
        assert cpu.pick_device_count(batch_size, accumulation) == devices


@pytest.mark.parametrize(("seq_len", "devices"), [(16, 1), (64, 1), (128, 3), (4096, 6)])
def test_each_device_gets_enough_tokens_to_repay_its_optimizer(seq_len, devices):
    with mock.patch.object(cpu, "usable_cores", return_value=8):
        assert cpu.pick_device_count(12, seq_len=seq_len) == devices


def test_long_rows_go_one_at_a_time_and_short_ones_together():
    assert pick_accumulation(4, 4096, devices=2) == 2
    assert pick_accumulation(12, 64, devices=2) == 1
    assert pick_accumulation(4, 256, devices=1, tokens=512) == 2


@given(st.integers(1, 512), st.integers(1, 8192), st.integers(1, 64))
def test_the_choices_always_divide_the_batch(batch_size, seq_len, cores):
    with mock.patch.object(cpu, "usable_cores", return_value=cores):
        devices = cpu.pick_device_count(batch_size)
    assert devices <= cores
    assert batch_size % (devices * pick_accumulation(batch_size, seq_len, devices)) == 0
