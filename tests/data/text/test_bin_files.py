"""The type and the header of a .bin file."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxtrain.data.preparation.spec import TaskSpec
from jaxtrain.data.preparation.tasks import prepare_tasks
from jaxtrain.data.text.bin_files import load_bin
from jaxtrain.errors import DataError

IDS = np.random.default_rng(0).integers(1, 50_000, 200).astype("<u2")


def header(*numbers):
    return np.pad(numbers, (0, 256 - len(numbers))).astype("<i4").tobytes()


@pytest.mark.parametrize("dtype", ["uint32", "int64"])
def test_wide_ids_need_a_dtype_and_a_named_one_is_obeyed(tmp_path, caplog, dtype):
    ids = np.random.default_rng(0).integers(0, 150_000, 200)
    ids.astype(dtype).tofile(file := tmp_path / "a.bin")

    def targets(**keys):
        specs = [TaskSpec("t", str(file), **keys)]
        return (
            prepare_tasks(specs, None, seq_len=8, val_fraction=0, seed=0).parts["t"].train.targets
        )

    with pytest.raises(DataError, match="Set dtype"):
        targets()
    assert targets(dtype=dtype) == 199 and not caplog.text
    assert targets(dtype="uint16") == file.stat().st_size // 2 - 1
    assert "seems to hold wider ids" in caplog.text


@pytest.mark.parametrize("held", [0, 150, 201])
def test_a_shard_must_hold_what_its_header_promises(tmp_path, held):
    (file := tmp_path / "a.bin").write_bytes(header(20240520, 1, 200) + b"\1\0" * held)
    with pytest.raises(DataError, match=f"holds {held} ids, but its header promises 200"):
        load_bin(file, "uint16")


@pytest.mark.parametrize("start", [b"MMIDIDX\0\0\1", b"LITPKDS\1"], ids=len)
def test_another_formats_header_is_refused(tmp_path, start):
    (file := tmp_path / "a.bin").write_bytes(start + IDS.tobytes())
    with pytest.raises(DataError, match="header"):
        load_bin(file, "auto")


@given(st.integers(0, 1000), st.sampled_from([65, 257, 4096, 50_257]), st.integers(40, 3000))
def test_plain_ids_are_read_without_a_doubt(tmp_path_factory, seed, vocabulary, count):
    ids = (np.random.default_rng(seed).zipf(1.1, count) % vocabulary).astype("<u2")
    ids.tofile(file := tmp_path_factory.mktemp("ids") / "a.bin")
    read, doubt = load_bin(file, "auto")
    assert read.tolist() == ids.tolist() and doubt is None
