"""Settings for the whole suite. They must be in place before JAX is imported."""

import collections
import contextlib
import gc
import importlib.metadata
import io
import json
import logging
import os
import shutil
import signal
import sys
import warnings
from unittest import mock

import pytest
from hypothesis import HealthCheck, settings

from jaxtrain.cli import gpus
from jaxtrain.cli.cpu import keep_freed_memory
from jaxtrain.cli.runtime import collect_garbage_rarely
from tests import cores
from tests.emulator import Emulator, point_clients_at

cores.take_own_share()
gpus.choose_cpu_without_a_card()
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")
# Compiling is most of the suite's time. These ask less of LLVM, and skip no pass of XLA.
QUICK_FLAGS = "--xla_backend_optimization_level=1 --xla_cpu_parallel_codegen_split_count=1"
if importlib.metadata.version("jaxlib").startswith("0.10."):
    # XLA's older code generator takes under half the time. The newest JAX has only the other.
    QUICK_FLAGS += " --xla_cpu_use_fusion_emitters=false"
os.environ.setdefault("XLA_FLAGS", QUICK_FLAGS)
# Most programs here are so tiny that LLVM need not optimize them. See `optimized_compilation`.
os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
os.environ.setdefault("JAX_TRACEBACK_IN_LOCATIONS_LIMIT", "0")
os.environ["HF_HUB_OFFLINE"] = "1"  # No test may download anything.
point_clients_at()  # Nor reach a real bucket.
if os.path.isdir("/dev/shm") and shutil.disk_usage("/dev/shm").free > 2**32:
    # The tests sync and delete thousands of checkpoints, which is slow on a disk.
    os.environ.setdefault("PYTEST_DEBUG_TEMPROOT", "/dev/shm")
keep_freed_memory()  # The compiler frees much, and fresh pages are slow on virtual machines.
collect_garbage_rarely()
if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:  # As in a script's background job.
    signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=50,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

# What a new JAX or Flax is likeliest to break, by the start of the ids. They get the mark `newest`.
NEWEST = (
    "tests/core/",
    "tests/cli/test_resume.py",
    "tests/models/test_accelerators.py",
    "tests/models/test_attention.py",
    "tests/models/test_delta_net.py",
    "tests/models/test_generate.py",
    "tests/models/test_lm_loss.py",
    "tests/models/test_lora.py",
    "tests/planning/",
    "tests/recipes/test_fitting.py",
    "tests/test_released.py",
    "tests/training/test_checkpoints.py",
)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.nodeid.startswith(NEWEST):
            item.add_marker(pytest.mark.newest)


@pytest.fixture(autouse=True, scope="module")
def old_objects_unscanned():
    """JAX's caches grow to millions of objects, which Python would scan again and again."""
    yield
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True, scope="session")
def private_cache(tmp_path_factory):
    """Keeps tokens and compiled programs out of the developer's own cache."""
    os.environ["JAXTRAIN_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))  # The trusted code.


@pytest.fixture(scope="session")
def emulator():
    """The server behind `bucket`. `emulator.fail()` and `with emulator.down():` break it."""
    with contextlib.closing(Emulator()) as server:
        yield server


@pytest.fixture
def bucket(emulator, monkeypatch):
    """`gs://NAME`, an empty bucket on loopback. An outage of two seconds counts as lasting."""
    monkeypatch.setenv("JAXTRAIN_BUCKET_PATIENCE", "2")
    yield emulator.new_bucket()
    emulator.recover()


Result = collections.namedtuple("Result", "status out err")


@contextlib.contextmanager
def _process_state_restored():
    """Undoes what a command sets for its whole process."""
    import jax
    from jax.experimental.compilation_cache import compilation_cache

    logger = logging.getLogger("jaxtrain")
    level = logger.level
    names = (
        "jax_compilation_cache_dir",
        "jax_persistent_cache_min_compile_time_secs",
        "jax_persistent_cache_enable_xla_caches",
        "jax_default_matmul_precision",
    )
    options = {name: getattr(jax.config, name) for name in names}
    compilation_cache.reset_cache()
    try:
        with (
            warnings.catch_warnings(),
            mock.patch.multiple(logger, handlers=[], propagate=logger.propagate),
            mock.patch.object(sys, "path", list(sys.path)),
            mock.patch.dict(os.environ),
            mock.patch("jaxtrain.cli.cpu.keep_freed_memory"),  # It cannot be undone.
            mock.patch("jaxtrain.cli.interrupts.never_lose_interrupt"),  # Ctrl-C is pytest's.
        ):
            yield
    finally:
        logger.setLevel(level)
        for name, value in options.items():
            jax.config.update(name, value)
        compilation_cache.reset_cache()


@pytest.fixture(scope="session")
def command(private_cache):
    """`command("eval", run, status=0)` runs a command in this process: (status, out, err).

    It asserts the exit status, unless `status` is None. `stdout` is a file to print to instead.
    """
    from jaxtrain.main import main

    def run(*arguments, status=0, stdout=None):
        out, err = io.StringIO(), io.StringIO()
        with (
            _process_state_restored(),
            contextlib.redirect_stdout(stdout or out),
            contextlib.redirect_stderr(err),
        ):
            try:
                found = main([str(argument) for argument in arguments])
            except SystemExit as ending:
                found = ending.code
        assert status in (None, found), err.getvalue()
        return Result(found, out.getvalue(), err.getvalue())

    return run


@pytest.fixture(scope="session")
def logged():
    """`logged(run_dir, key)` gives a key of metrics.jsonl as {step: value}."""

    def read(run_dir, key):
        lines = map(json.loads, (run_dir / "metrics.jsonl").read_text().splitlines())
        return {line["step"]: line[key] for line in lines if key in line}

    return read


@pytest.fixture(scope="module")
def optimized_compilation():
    """For modules whose arithmetic should be checked after LLVM has optimized it."""
    import jax

    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", False)
    yield
    jax.config.update("jax_disable_most_optimizations", before)


@pytest.fixture
def rules_of_format_2(monkeypatch):
    """A new run reads and splits its data as a stored run of that format goes on doing."""
    monkeypatch.setattr("jaxtrain.recipes.same_data._RULES", 2)


@pytest.fixture
def all_cores():
    """For tests of races: the threads and processes that they start really run side by side."""
    with cores.unrestricted():
        yield


@pytest.fixture
def files_limited_to():
    """Within `with files_limited_to(size):`, a write past that size fails as on a full disk."""
    resource = pytest.importorskip("resource")

    @contextlib.contextmanager
    def limited(size):
        before = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
        try:
            yield
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, before)

    return limited
