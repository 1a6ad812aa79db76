import hashlib
import random
import re
import subprocess
import sys
import uuid
from pathlib import Path

import pytest

from jaxtrain.data.files.content import file_digest
from jaxtrain.errors import ConfigError
from jaxtrain.storage.cache import _folder, cache_root, cached

BUILDER = """
import os, signal, sys, time
from jaxtrain.storage.cache import cached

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


@pytest.mark.usefixtures("all_cores")
def test_processes_that_start_together_build_once():
    builders = [start_builder("together", "live") for _ in range(2)]
    assert b"".join(builder.communicate()[0] for builder in builders).count(b"built") == 1
    assert [builder.returncode for builder in builders] == [0, 0]


def test_an_unwritable_cache_names_the_variable(monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("JAXTRAIN_CACHE", str(tmp_path / "file"))
    with pytest.raises(ConfigError, match="Set JAXTRAIN_CACHE"):
        cached("test", 0, write_whole)


@pytest.fixture
def root(monkeypatch, tmp_path):
    monkeypatch.setenv("JAXTRAIN_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def write_noise(folder):
    (folder / "data").write_bytes(random.Random(0).randbytes(20_000))
    return {"size": 20_000, "scale": 0.25}


def damaged(content, rng):
    at = rng.randrange(len(content))
    flipped = bytes([content[at] ^ 1 << rng.randrange(8)])
    return rng.choice(
        [
            content[:at] + flipped + content[at + 1 :],
            content[:at] + bytes(len(content[at : at + 8192])) + content[at + 8192 :],
            content[:at],
        ]
    )


@pytest.mark.parametrize("victim", ["data", "manifest.json"])
def test_any_damage_is_rebuilt(root, victim):
    first, rng = cached("test", 0, write_noise), random.Random(1)
    whole = (first.folder / victim).read_bytes()
    for _ in range(60):
        (first.folder / victim).write_bytes(damaged(whole, rng))
        assert cached("test", 0, write_noise) == first
        assert (first.folder / victim).read_bytes() == whole


def test_a_remembered_digest_is_verified(root, tmp_path, monkeypatch):
    monkeypatch.setattr("jaxtrain.data.files.content._REMEMBER_DIGEST_BYTES", 0)
    (file := tmp_path / "large").write_bytes(b"ids")
    expected = hashlib.sha256(b"ids").hexdigest()
    assert file_digest(file) == expected
    (memo,) = root.glob("digests/*/manifest.json")
    memo.write_text(memo.read_text().replace(expected, "0" + expected[:-1]))
    assert file_digest(file) == expected


USER = """
import os, signal, sys
from jaxtrain.storage.cache import cached

for key in sys.argv[1:]:
    cached("test", key, lambda folder: {"size": (folder / "data").write_bytes(bytes(20_000))})
print(flush=True)
if sys.stdin.read():
    os.kill(os.getpid(), signal.SIGKILL)
"""


def start_user(*keys):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    user = subprocess.Popen([sys.executable, "-c", USER, *keys], **pipes)
    user.stdout.readline()
    return user


def kept():
    return "".join(key for key in "abcdefg" if _folder("test", key).exists())


def test_the_least_recently_used_goes_first_but_never_what_is_in_use(root, monkeypatch, caplog):
    live = start_user("a")
    start_user("b", "c", "d").communicate(b"killed")
    start_user("b").communicate()
    (mine := root / "test" / ("0" * 32)).mkdir()
    monkeypatch.setenv("JAXTRAIN_CACHE_LIMIT", "90KB")
    cached("test", "e", write_noise)
    assert kept() == "abde" and not caplog.text
    monkeypatch.setenv("JAXTRAIN_CACHE_LIMIT", "1KB")
    cached("test", "f", write_noise)
    assert kept() == "aef" and "Raise JAXTRAIN_CACHE_LIMIT" in caplog.text
    live.communicate(b"killed")
    cached("test", "g", write_noise)
    assert kept() == "efg" and mine.exists()


@pytest.mark.parametrize("limit", ["lots", "1,5GB", "-1", "5 GB each"])
def test_a_wrong_limit_is_named(root, monkeypatch, limit):
    monkeypatch.setenv("JAXTRAIN_CACHE_LIMIT", limit)
    with pytest.raises(ConfigError, match="JAXTRAIN_CACHE_LIMIT is"):
        cached("test", 0, write_whole)


def test_without_flock_a_killed_build_is_not_waited_for(root):
    no_flock = (
        "import jaxtrain.storage.locks as l; l._flock = lambda *_: False; l.EXPIRE_SECONDS = 1\n"
    )
    command = [sys.executable, "-c", no_flock + BUILDER, "key"]
    assert subprocess.run([*command, "die"], timeout=60).returncode == -9
    for note in root.glob("*/*.lease/*"):
        note.write_text("another-node 1 x")
    assert b"built" in subprocess.run([*command, "live"], capture_output=True, timeout=60).stdout


def test_a_damaged_compiled_program_is_replaced(root):
    program = (
        "import jax; from jaxtrain.cli.compiled import cache_programs; cache_programs()\n"
        "jax.config.update('jax_persistent_cache_min_compile_time_secs', 0)\n"
        "from jaxtrain.storage.cache import cache_root\n"
        "jax.monitoring.register_event_listener(lambda name, **_: print(name))\n"
        "def run(): jax.clear_caches(); print('result', jax.jit(lambda x: x + 1)(1))\n"
        "run(); run(); (file,) = cache_root().glob('compiled/*/program')\n"
        "data = bytearray(file.read_bytes()); data[99] ^= 4; file.write_bytes(data)\n"
        "run(); run()"
    )
    ran = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert re.findall("cache_(hits|misses)", ran.stdout) == ["misses", "hits"] * 2, ran.stderr
    assert ran.stdout.count("result 2") == 4
    assert ran.stderr.count("is damaged") == 1 and "Warning" not in ran.stderr


def test_data_outlives_newer_compiled_programs(root, monkeypatch):
    start_user("a").communicate()
    program = cached("compiled", "old", write_noise).folder
    program.rename(unused := program.with_name("1" * 32))
    monkeypatch.setenv("JAXTRAIN_CACHE_LIMIT", "50KB")
    monkeypatch.setattr("jaxtrain.storage.cache_space._users", {})
    cached("compiled", "new", write_noise)
    assert kept() == "a" and not unused.exists()


@pytest.mark.parametrize(("given", "others"), [(None, 0), (0o755, 0), (0o2775, 0o050)])
def test_entries_are_private_unless_the_folder_is_shared(root, given, others):
    if given:
        (root / "test").mkdir(0o755, parents=True)
        root.chmod(given)
    assert cached("test", 0, write_noise).folder.parent.stat().st_mode & 0o055 == others
