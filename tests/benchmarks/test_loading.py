import json
import tempfile

import pytest

from benchmarks.loading import main


def test_every_part_is_measured_and_no_file_is_left(capsys, monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    sizes = "--corpus-mb 0.05 --vocab-size 300 --batch-size 4 --seq-len 16"
    main(f"{sizes} --batches 5 --rounds 3 --json".split())
    results = json.loads(capsys.readouterr().out)
    prepared = results["prepare 0.05 MB"]
    assert prepared["corpus_mb"] == pytest.approx(0.05, rel=0.01)
    assert 10_000 < prepared["tokens"] < 50_000
    assert results["stream"]["tokens"] == pytest.approx(5 * 4 * 16, abs=15)
    assert results["memory"]["billion_rows_mb"] < 10
    assert all(value > 0 for figures in results.values() for value in figures.values())
    assert not list(tmp_path.iterdir())
