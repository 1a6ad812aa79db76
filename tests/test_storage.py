from pathlib import Path

import pytest

from jaxtrain.errors import ConfigError, StorageError
from jaxtrain.storage.paths import as_path, is_remote


@pytest.mark.parametrize("url", ["s3://b/run", "https://host/run", "file:///run", "GS://b/run"])
def test_other_schemes_are_refused_by_name(url):
    with pytest.raises(ConfigError, match=f"scheme {url.split('/')[0]}//"):
        as_path(url)


@pytest.mark.parametrize("url", ["gs://", "gs:///run", Path("gs://bucket/run")])
def test_a_mangled_bucket_is_no_local_folder(url):
    with pytest.raises(ConfigError, match="names no bucket"):
        as_path(url)


def test_a_bucket_path_acts_as_a_local_one(bucket, tmp_path):
    def use(root):
        run = as_path(root).expanduser().absolute() / "run [1]"
        seen = [run.exists(), list(run.glob("*/*"))]
        for name in ("a/1/x", "a/2/y", "a/2/x", "a/file"):
            (run / name).parent.mkdir(parents=True, exist_ok=True)
            (run / name).write_text("é\n", encoding="utf-8")
        (run / "a/2/y").unlink()
        with pytest.raises(FileNotFoundError):
            (run / "a/2/y").read_bytes()
        for found in (run.glob("a/*/x"), run.glob("a/*"), (run / "a/2").iterdir()):
            seen.append(sorted(path.parts[len(run.parts) :] for path in found))
        seen.append((run / "a/file").stat().st_size)
        return [*seen, run.is_dir(), run.is_file(), as_path(run / "a/file").read_bytes()]

    assert use(bucket) == use(tmp_path)
    assert is_remote(as_path(bucket).absolute() / "x") and not is_remote(tmp_path)


def test_a_listing_sees_what_another_client_wrote(bucket):
    import gcsfs

    folder = as_path(bucket) / "run"
    (folder / "a").write_bytes(b"")
    assert len(list(folder.iterdir())) == 1
    gcsfs.GCSFileSystem(skip_instance_cache=True).pipe_file(f"{folder}/b", b"")
    assert (folder / "b").exists() and len(list(folder.iterdir())) == 2


@pytest.mark.parametrize("status, words", [(507, "cannot be reached"), (403, "refuses")])
def test_an_outage_is_never_a_missing_file(bucket, emulator, monkeypatch, status, words):
    monkeypatch.setenv("JAXTRAIN_BUCKET_PATIENCE", "0")
    path = as_path(bucket) / "run"
    asks = [path.exists, path.is_dir, path.is_file, path.read_bytes, lambda: list(path.glob("*"))]
    with emulator.down(status):
        for ask in asks:
            with pytest.raises(StorageError, match=words):
                ask()


def test_a_stream_waits_out_an_outage_too(bucket, emulator):
    (path := as_path(bucket) / "file").write_bytes(b"one\ntwo\n")
    with path.open("rb") as file:
        emulator.fail(times=2)
        assert list(file) == [b"one\n", b"two\n"]
        assert (file.seek(-4, 2), file.read()) == (4, b"two\n")


def test_a_short_outage_only_delays(bucket, emulator):
    emulator.fail(times=2)
    (as_path(bucket) / "file").write_bytes(b"kept")
    assert (as_path(bucket) / "file").read_bytes() == b"kept"


@pytest.mark.parametrize("content", [b"", b"a\r", b"a\n", b"a\r\n"])
def test_a_file_in_a_bucket_keeps_its_last_bytes(bucket, content):
    (file := as_path(bucket) / "file").write_bytes(content)
    assert file.read_bytes() == content
