"""The cache's single files."""

import pytest

from jaxtrain.storage.cache_items import keep, recall


@pytest.fixture(autouse=True)
def own_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("JAXTRAIN_CACHE", str(tmp_path))


def test_any_damage_is_a_miss(tmp_path):
    keep("things", 1, b"content")
    assert (recall("things", 1), recall("things", 2)) == (b"content", None)
    [file] = tmp_path.glob("things/*")
    whole = file.read_bytes()
    for at in range(len(whole)):
        for damaged in (whole[:at], whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :]):
            file.write_bytes(damaged)
            assert recall("things", 1) is None


def test_a_live_process_keeps_within_the_limit(monkeypatch, tmp_path):
    monkeypatch.setenv("JAXTRAIN_CACHE_LIMIT", "5KB")
    for number in range(20):
        keep("things", number, bytes(996))
    assert sum(file.stat().st_size for file in tmp_path.glob("things/*")) == 5000
