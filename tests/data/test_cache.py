import subprocess
import sys
import uuid
from pathlib import Path

import pytest

from jaxtrain.data.cache import cache_root, cached
from jaxtrain.errors import ConfigError

BUILDER = """
import os, signal, sys, time
from jaxtrain.data.cache import cached

def build(folder):
    (folder / "data").write_text("half")
    if sys.argv[2] == "die":
        os.kill(os.getpid(), signal.SIGKILL)
    print("built")
    time.sleep(0.5)
    return {}

cached("test", sys.argv[1], build)
"""


def start_builder(key, mode):
    return subprocess.Popen([sys.executable, "-c", BUILDER, key, mode], stdout=subprocess.PIPE)


def write_whole(folder):
    (folder / "data").write_text("whole")
    return {"id": uuid.uuid4().hex}


def test_root_follows_the_environment(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    monkeypatch.setenv("JAXTRAIN_CACHE", str(tmp_path / "own"))
    assert cache_root() == tmp_path / "own"
    monkeypatch.delenv("JAXTRAIN_CACHE")
    assert cache_root() == tmp_path / "xdg" / "jaxtrain"
    monkeypatch.delenv("XDG_CACHE_HOME")
    assert cache_root() == Path.home() / ".cache" / "jaxtrain"


@pytest.mark.parametrize("victim", ["data", "manifest.json"])
def test_an_entry_is_reused_until_it_is_truncated(victim):
    first = cached("test", victim, write_whole)
    assert cached("test", victim, write_whole) == first
    (first.folder / victim).write_bytes((first.folder / victim).read_bytes()[:3])
    rebuilt = cached("test", victim, write_whole)
    assert rebuilt.metadata != first.metadata
    assert (rebuilt.folder / "data").read_text() == "whole"


def test_a_killed_build_is_not_trusted_and_leaves_no_lock():
    builder = start_builder("killed", "die")
    builder.communicate()
    assert builder.returncode == -9
    assert (cached("test", "killed", write_whole).folder / "data").read_text() == "whole"


def test_processes_that_start_together_build_once():
    builders = [start_builder("together", "live") for _ in range(2)]
    assert b"".join(builder.communicate()[0] for builder in builders).count(b"built") == 1
    assert [builder.returncode for builder in builders] == [0, 0]


def test_an_unwritable_cache_names_the_variable(monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("JAXTRAIN_CACHE", str(tmp_path / "file"))
    with pytest.raises(ConfigError, match="Set JAXTRAIN_CACHE"):
        cached("test", 0, write_whole)
