"""Precomputed latents and text embeddings, as tasks."""

import logging
import pickle
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import save_file

from jaxtrain.data.images.latent_files import read_embeddings
from jaxtrain.data.images.spec import ImageSpec
from jaxtrain.data.images.tasks import prepare_image_tasks
from jaxtrain.errors import ConfigError, DataError

RANDOM = np.random.default_rng(0)
# Eighths are exact in every floating-point type.
LATENTS = (RANDOM.integers(-64, 64, (5, 2, 8, 12)) / 8).astype(np.float32)
MASK = np.arange(3) < np.array([3, 1, 2, 3, 1])[:, None]
TEXT = (RANDOM.integers(1, 64, (5, 3, 7)) / 8 * MASK[..., None]).astype(np.float32)
ARRAYS = {"latents": LATENTS, "text_embeddings": TEXT, "text_mask": MASK}
ROWS = {**ARRAYS, "latents": np.moveaxis(LATENTS, 1, -1)}


def prepare(*paths, channels=None, val_fraction=0.0, **keys):
    specs = [ImageSpec(name, str(path), **keys) for name, path in zip("ab", paths, strict=False)]
    return prepare_image_tasks(
        specs, image_size=32, channels=channels, val_fraction=val_fraction, seed=0
    )


def assert_rows(rows, expected):
    found = rows.take(np.arange(len(rows)))
    assert found.keys() == expected.keys()
    for name, values in expected.items():
        np.testing.assert_array_equal(found[name], values, strict=True)


def save(path, arrays):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".npy":
        np.save(path, *arrays.values())
    elif path.suffix == ".npz":
        np.savez_compressed(path, **arrays)
    elif path.suffix == ".safetensors":
        save_file(arrays, path)
    else:
        torch = pytest.importorskip("torch")
        tensors = {
            name: torch.tensor(a.astype(np.float32)).to(getattr(torch, a.dtype.name))
            for name, a in arrays.items()
        }
        torch.save(tensors if len(tensors) > 1 else tensors.popitem()[1], path)
    return path


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("suffix", [".npy", ".npz", ".safetensors", ".pt"])
def test_whole_arrays_give_the_same_rows_in_every_format(tmp_path, suffix, dtype):
    arrays = {**ARRAYS, "latents": LATENTS.astype(dtype), "text_embeddings": TEXT.astype(dtype)}
    paths = [tmp_path / "apart"]
    for name, array in arrays.items():
        save(tmp_path / "apart" / f"{name}{suffix}", {name: array})
    if suffix != ".npy":
        paths.append(save(tmp_path / f"together{suffix}", arrays))
    plain = prepare(save(tmp_path / "plain.npz", ARRAYS))
    for path in paths:
        tasks = prepare(path)
        assert_rows(pickle.loads(pickle.dumps(tasks.train["a"])), ROWS)
        assert (tasks.kind, tasks.shape, tasks.embedding_shape) == ("latents", (8, 12, 2), (3, 7))
        assert tasks.fingerprints == plain.fingerprints


def test_npy_files_are_mapped_where_they_lie_unless_their_order_forbids(tmp_path):
    np.save(tmp_path / "latents.npy", LATENTS.astype(">f8"))
    np.save(tmp_path / "text_embeddings.npy", np.asfortranarray(TEXT))
    rows = prepare(tmp_path).train["a"]
    assert_rows(rows, {**ROWS, "text_mask": np.ones_like(MASK)})
    assert rows.store.latents.files[0].path.samefile(tmp_path / "latents.npy")


@pytest.mark.parametrize(
    "pattern",
    ["{i}.npz", "{i}.safetensors", "{i}.pt", "{n}/{i}.npy", "latents/{i}_{n}.npy", "{n}-{i}.npy"],
)
def test_one_file_an_example_is_padded_to_the_longest_text(tmp_path, pattern):
    for i in range(5):
        latents = LATENTS[i] if i % 2 else LATENTS[i : i + 1]  # Encoders leave a batch axis.
        example = {"latents": latents, "text_embeddings": TEXT[i, MASK[i]]}
        for part in [{n: a} for n, a in example.items()] if "{n}" in pattern else [example]:
            save(tmp_path / pattern.format(i=i, n=next(iter(part))), part)
    assert_rows(prepare(tmp_path).train["a"], ROWS)


@settings(max_examples=15)
@given(st.lists(st.tuples(st.integers(1, 3), st.integers(1, 4)), min_size=1, max_size=4))
def test_shards_of_any_sizes_are_joined_in_order(tmp_path_factory, shards):
    folder, expected = tmp_path_factory.mktemp("shards"), []
    for number, (count, length) in enumerate(shards):
        text = np.arange(count * length * 2.0).reshape(count, length, 2) + 100 * number
        save(folder / f"{number}.npz", {"latents": LATENTS[:count], "text_embeddings": text})
        expected += text.tolist()
    rows = prepare(folder).train["a"]
    assert [row["text_embeddings"][row["text_mask"]].tolist() for row in rows] == expected


def test_one_vector_for_each_example_is_a_text_of_one_token(tmp_path):
    tasks = prepare(save(tmp_path / "a.npz", {"latents": LATENTS, "text_embeddings": TEXT[:, 0]}))
    assert_rows(
        tasks.train["a"], {**ROWS, "text_embeddings": TEXT[:, :1], "text_mask": MASK[:, :1]}
    )


def test_scale_and_layout_change_the_rows_and_the_fingerprint(tmp_path):
    path = save(tmp_path / "a.npz", ARRAYS)
    scaled, last = prepare(path, latent_scale=0.25), prepare(path, layout="channels_last")
    assert_rows(scaled.train["a"], {**ROWS, "latents": ROWS["latents"] / 4})
    assert_rows(last.train["a"], ARRAYS)
    assert f"square {np.sqrt(np.mean(LATENTS**2)) / 4:.3g} after" in scaled.summary[0]
    assert len({t.fingerprints["data.tasks.a.path"] for t in (scaled, last, prepare(path))}) == 3


@pytest.mark.parametrize(
    ("shape", "layout"),
    [
        *[(shape, "channels_first") for shape in [(4, 8, 8), (4, 16, 24), (1, 4, 4)]],
        *[(shape, "channels_last") for shape in [(8, 8, 4), (24, 16, 4)]],
        *[(shape, None) for shape in [(4, 4, 4), (16, 8, 8), (4, 4, 8), (4, 6, 8)]],
    ],
)
def test_the_layout_is_guessed_aloud_and_only_when_plain(tmp_path, caplog, shape, layout):
    path = save(tmp_path / "a.npz", {**ARRAYS, "latents": np.ones((5, *shape))})
    if layout is None:
        with pytest.raises(ConfigError, match="Set layout to channels_first"):
            prepare(path)
    else:
        with caplog.at_level(logging.INFO, "jaxtrain"):
            assert prepare(path).layout == layout
        assert f"as {layout}" in caplog.text


def test_held_out_examples_keep_their_own_text(tmp_path):
    tasks = prepare(save(tmp_path / "a.npz", ARRAYS), val_fraction=0.4)
    numbers = []
    for rows in (tasks.train["a"], tasks.val["a"]):
        own = [TEXT.tolist().index(row["text_embeddings"].tolist()) for row in rows]
        assert_rows(rows, {name: array[own] for name, array in ROWS.items()})
        numbers += own
    assert len(tasks.val["a"]) and sorted(numbers) == [0, 1, 2, 3, 4]


def test_the_empty_prompt_is_padded_and_is_no_example(tmp_path):
    save(tmp_path / "data.npz", ARRAYS)
    np.save(tmp_path / "empty.npy", TEXT[1, :1])
    tasks = prepare(tmp_path, unconditional=str(tmp_path / "empty.npy"))
    np.testing.assert_array_equal(tasks.unconditional, TEXT[1], strict=True)
    assert tasks.unconditional_mask.tolist() == [True, False, False]
    assert tasks.fingerprints != prepare(tmp_path / "data.npz").fingerprints
    for wrong, message in [(TEXT, "holds 5 texts"), (np.ones((3, 9)), "same text encoder")]:
        np.save(tmp_path / "empty.npy", wrong)
        with pytest.raises(DataError, match=message):
            prepare(tmp_path, unconditional=str(tmp_path / "empty.npy"))


def test_embeddings_to_generate_from_come_with_their_mask(tmp_path):
    np.save(tmp_path / "text_embeddings.npy", TEXT.astype(np.float16))
    np.save(tmp_path / "text_mask.npy", MASK.astype(int))
    for path in (tmp_path, tmp_path / "text_embeddings.npy", save(tmp_path / "a.npz", ARRAYS)):
        for found, expected in zip(read_embeddings(path), (TEXT, MASK), strict=True):
            np.testing.assert_array_equal(found, expected, strict=True)
    np.save(tmp_path / "matrix.npy", TEXT[0])
    assert read_embeddings(tmp_path / "matrix.npy")[0].shape == (1, 3, 7)
    assert read_embeddings(tmp_path / "matrix.npy", (1, 7))[0].shape == (3, 1, 7)


def spoiled(array, value):
    array = array.astype(np.float64)
    array[3].flat[-1] = value
    return array


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"latents": spoiled(LATENTS, np.nan)}, r"a\.npz has NaN or infinity in latents\[3\]"),
        ({"text_embeddings": spoiled(TEXT, 1e300)}, r"infinity in text_embeddings\[3\]"),
        ({"latents": LATENTS[:4]}, "has 4 latents, but .* text_embeddings for 5"),
        ({"latents": LATENTS[:, 0]}, r"latents of shape \(5, 8, 12\)"),
        ({"latents": LATENTS[:0]}, r"latents of shape \(0,"),
        ({"latents": LATENTS.astype(int)}, "holds latents as int64"),
        ({"latents": np.array([Fraction(1, 2)])}, "never unpickled"),
        ({"text_embeddings": None, "context": TEXT}, "no text_embeddings .*context"),
        ({"text_mask": MASK[:, :2]}, r"text_mask of shape \(5, 2\)"),
        ({"text_mask": np.where(MASK, 0, -1e4)}, "not 1 for tokens and 0 for padding"),
        ({"text_mask": ~MASK}, "masks every token of example 0"),
    ],
)
def test_bad_arrays_are_named(tmp_path, change, message):
    arrays = {name: a for name, a in {**ARRAYS, **change}.items() if a is not None}
    with pytest.raises(DataError, match=message):
        prepare(save(tmp_path / "a.npz", arrays))


@pytest.mark.parametrize("suffix", [".npy", ".npz", ".safetensors", ".pt"])
def test_a_file_cut_short_is_named(tmp_path, suffix):
    path = save(tmp_path / f"a{suffix}", {"latents": LATENTS})
    path.write_bytes(path.read_bytes()[:-40])
    with pytest.raises(DataError, match=rf"a\{suffix} is (damaged|not a whole)"):
        prepare(path)


def test_files_and_tasks_must_agree_on_sizes(tmp_path):
    first = save(tmp_path / "1.npz", ARRAYS)
    second = save(tmp_path / "2.npz", {**ARRAYS, "latents": LATENTS[..., :8]})
    with pytest.raises(DataError, match=r"2\.npz has latents of float32\[2, 8, 8\], but .*1\.npz"):
        prepare(tmp_path)
    with pytest.raises(DataError, match=r"tasks\.b\.path has \(2, 8, 8\)"):
        prepare(first, second)
    with pytest.raises(ConfigError, match=r"data\.channels is 4"):
        prepare(first, channels=4)
