import sys
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxtrain.data.preparation.spec import TaskSpec
from jaxtrain.data.preparation.tasks import make_tokenizer, prepare_tasks
from jaxtrain.data.tokenizer.vocabulary import byte_tokenizer
from jaxtrain.errors import DataError

MATRIX = np.array([[5, 6, 7, 8], [9, 3, 0, 0]])


def prepare(path, tokenizer=None, seq_len=None, val_fraction=0.0, seed=0, **spec):
    specs = [TaskSpec("ids", str(path), **spec)]
    return prepare_tasks(specs, tokenizer, seq_len=seq_len, val_fraction=val_fraction, seed=seed)


def save(folder, array):
    np.save(folder / "ids.npy", array)
    return folder / "ids.npy"


def pairs(rows):
    """Each scored target behind its input."""
    batch = rows.take(np.arange(len(rows)))
    assert batch["mask"].any(axis=1).all()
    return np.stack([batch["inputs"], batch["targets"]], -1)[batch["mask"]].tolist()


@pytest.mark.parametrize("form", ["uint16", "int64", "npy", "shards", "llm.c"])
def test_flat_ids_hold_out_their_tail_and_score_id_zero(tmp_path, form):
    ids, spec = np.arange(20) % 7, {}
    if form == "npy":
        save(tmp_path, ids.astype(">i4"))
    elif form == "shards":
        ids[:9].astype("<u2").tofile(tmp_path / "0.bin")
        ids[9:].astype("<u2").tofile(tmp_path / "1.bin")
    elif form == "llm.c":
        header = np.pad([20240520, 1, 20], (0, 253)).astype("<i4")
        (tmp_path / "a.bin").write_bytes(header.tobytes() + ids.astype("<u2").tobytes())
    else:
        ids.astype(form).tofile(tmp_path / "a.bin")
        spec = {"dtype": form}
    tasks = prepare(tmp_path, seq_len=4, val_fraction=0.25, **spec)
    assert pairs(tasks.train["ids"]) == [[i % 7, (i + 1) % 7] for i in range(14)]
    assert pairs(tasks.val["ids"]) == [[i % 7, (i + 1) % 7] for i in range(15, 19)]
    assert tasks.vocab_size == 7


def test_a_matrix_sets_the_row_length_and_needs_no_tokenizer(tmp_path):
    path = save(tmp_path, np.asfortranarray(MATRIX * 10_000))
    specs = [TaskSpec("ids", str(path))]
    assert make_tokenizer(specs, kind="bpe", vocab_size=300, val_fraction=0.1) is None
    tasks = prepare(path)
    batch = tasks.train["ids"].take(np.arange(2))
    assert (tasks.seq_len, tasks.vocab_size) == (3, 90_001)
    np.testing.assert_array_equal(batch["inputs"], MATRIX[:, :-1] * 10_000)
    np.testing.assert_array_equal(batch["targets"], MATRIX[:, 1:] * 10_000)
    np.testing.assert_array_equal(batch["mask"], MATRIX[:, 1:] != 0)


@given(st.integers(0, 99), st.integers(2, 12), st.integers(1, 14), st.sampled_from([0, 2, None]))
def test_a_matrix_loses_no_target_at_any_row_length(tmp_path_factory, seed, width, seq_len, pad_id):
    matrix = np.random.default_rng(seed).integers(0, 3, (4, width))
    matrix[0, 1] = 1
    tasks = prepare(save(tmp_path_factory.getbasetemp(), matrix), seq_len=seq_len, pad_id=pad_id)
    expected = [[row[i - 1], row[i]] for row in matrix for i in range(1, width) if row[i] != pad_id]
    assert pairs(tasks.train["ids"]) == expected
    assert tasks.parts["ids"].train.targets == len(expected)


def test_whole_rows_are_held_out_whatever_the_seed(tmp_path, caplog):
    path = save(tmp_path, np.arange(1, 41).repeat(9).reshape(40, 9))
    draws = []
    for seed in (0, 1):
        tasks = prepare(path, seq_len=4, val_fraction=0.25, seed=seed)
        train, val = ({id_ for id_, _ in pairs(part["ids"])} for part in (tasks.train, tasks.val))
        assert len(train | val) == 40 and 5 <= len(val) <= 15 and not train & val
        draws.append((val, tasks.parts["ids"].train.fingerprint))
    assert draws[0] == draws[1]
    assert "cut into pieces" in caplog.text


@pytest.mark.parametrize(
    ("array", "cause"),
    [
        (np.array([[1, -100]]), "the id -100"),
        (np.array([[1, 257]]), "the id 257, outside"),
        (np.ones((2, 3)), "float64"),
        (np.ones((2, 3, 4), int), r"shape \(2, 3, 4\)"),
        (np.ones((0, 3), int), "is empty"),
        (np.zeros((2, 3), int), "every target is the padding"),
        (np.arange(9), "too short"),
        (np.array([[1], [2, 3]], object), "plain numbers"),
    ],
)
def test_unusable_ids_are_refused_with_the_cause(tmp_path, array, cause):
    with pytest.raises(DataError, match=rf"^tasks\.ids: .*ids\.npy.*{cause}"):
        prepare(save(tmp_path, array), byte_tokenizer())


@pytest.mark.parametrize("data", [np.arange(1, 99, dtype="<u4").tobytes(), b"odd"], ids=len)
def test_a_bin_of_another_type_suggests_dtype(tmp_path, data):
    (tmp_path / "a.bin").write_bytes(data)
    with pytest.raises(DataError, match="Set dtype"):
        prepare(tmp_path / "a.bin", seq_len=4)


def test_pt_files_equal_the_npy_and_need_pytorch_only_once(tmp_path, monkeypatch):
    torch = pytest.importorskip("torch")
    expected, tensor = prepare(save(tmp_path, MATRIX)).parts, torch.tensor(MATRIX)
    for value in (tensor, list(tensor), MATRIX.tolist(), {"input_ids": tensor}):
        torch.save(value, tmp_path / "a.pt")
        assert prepare(tmp_path / "a.pt").parts == expected
    monkeypatch.setitem(sys.modules, "torch", None)
    assert prepare(tmp_path / "a.pt").parts == expected


@pytest.mark.parametrize(
    ("value", "cause"), [(Fraction(1, 2), "never unpickled"), ([[1, 2], [3]], "equal length")]
)
def test_other_pt_content_is_refused(tmp_path, value, cause):
    pytest.importorskip("torch").save(value, tmp_path / "a.pt")
    with pytest.raises(DataError, match=cause):
        prepare(tmp_path / "a.pt")


def test_a_pytorch_whose_safe_load_can_run_code_opens_no_file(tmp_path, monkeypatch):
    torch = pytest.importorskip("torch")
    torch.save(torch.arange(100), tmp_path / "a.pt")
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.5.1"))
    with pytest.raises(DataError, match=r"Install 2\.6 or newer"):
        prepare(tmp_path / "a.pt")


def test_a_pt_file_says_how_to_install_pytorch(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    (tmp_path / "a.pt").write_bytes(b"never opened")
    with pytest.raises(DataError, match="pip install torch"):
        prepare(tmp_path / "a.pt")
