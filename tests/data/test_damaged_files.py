"""Random bytes, and valid files with some damage, give data or one of our own errors."""

import contextlib
import gzip
import io
import json

import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from jaxtrain.data.images.spec import ImageSpec
from jaxtrain.data.images.tasks import prepare_image_tasks
from jaxtrain.data.preparation.spec import TaskSpec
from jaxtrain.data.preparation.tasks import prepare_tasks
from jaxtrain.data.records.jsonl_source import JSONLSource
from jaxtrain.data.tokenizer.tokenizer import Tokenizer
from jaxtrain.data.tokenizer.vocabulary import byte_tokenizer
from jaxtrain.errors import ConfigError, DataError
from tests.data.damage import damaged

BYTES = byte_tokenizer()
IDS = np.arange(1, 25, dtype=np.uint16)
LATENTS = {"latents": np.ones((2, 1, 2, 2), "f2"), "text_embeddings": np.ones((2, 1, 2), "f2")}
CHAT = {"messages": [{"role": "user", "content": "é?"}, {"role": "assistant", "content": 1.5}]}
CAPTION = {"file_name": "a.png", "text": "一只猫"}
TOKENIZER = {
    "added_tokens": [],
    "model": {"type": "BPE", "vocab": {"a": 0, "b": 1, "ab": 2, "</s>": 3}, "merges": ["a b"]},
}


def written(write):
    write(file := io.BytesIO())
    return file.getvalue()


def picture(kind):
    return written(lambda file: Image.fromarray(IDS.astype("u1").reshape(2, 4, 3)).save(file, kind))


def parquet():
    module = pytest.importorskip("pyarrow.parquet")
    table = pytest.importorskip("pyarrow").table({"question": ["é?", "b"], "answer": [1, 2]})
    return written(lambda file: module.write_table(table, file, store_schema=False))


def torch_file(value):
    torch = pytest.importorskip("torch")
    return written(lambda file: torch.save({k: torch.tensor(v) for k, v in value.items()}, file))


def language(path, **keys):
    spec = TaskSpec("t", str(path), **keys)
    return prepare_tasks([spec], BYTES, seq_len=8, val_fraction=0, seed=0).train["t"]


def numbered(path):
    return language(path, fields={"prompt": 0, "completion": 1})


def captions(path):
    (path.parent / "a.png").write_bytes(picture("png"))
    return diffusion(path.parent)


def pictures(path):
    return diffusion(path.parent.parent)


def diffusion(path):
    specs = [ImageSpec("t", str(path))]
    return prepare_image_tasks(specs, image_size=2, channels=None, val_fraction=0, seed=0).train[
        "t"
    ]


def tokenizer(path):
    opened = Tokenizer.from_file(path)
    return [opened.vocab_size, opened.eot_id, opened.decode(opened.encode("ab"))]


FILES = {
    "a.txt": (language, lambda: "那天晚上下着大雨，我们坐在窗前说了很久的话。\r\n".encode("gbk")),
    "a.txt.gz": (language, lambda: gzip.compress("It was a café.".encode("utf-16"), mtime=0)),
    "a.jsonl": (language, lambda: b'{"prompt": "a", "completion": 7}\n{"text": "\\u00e9"}\n'),
    "a.json": (language, lambda: json.dumps([CHAT, {"text": "t"}], indent=1).encode()),
    "a.csv": (language, lambda: b'sep=;\r\nQuiz\r\nQuestion;Answer\r\n"a;\n""b""";1,5\r\n'),
    "a.tsv": (numbered, lambda: b'"a ""b"""\t1\n"c\nd"\t2\n'),
    "a.parquet": (language, parquet),
    "a.bin": (language, IDS.tobytes),
    "a.npy": (language, lambda: written(lambda file: np.save(file, IDS.reshape(2, -1)))),
    "a.pt": (language, lambda: torch_file({"ids": IDS.astype(int)})),
    "l.npz": (diffusion, lambda: written(lambda file: np.savez(file, **LATENTS))),
    "l.pt": (diffusion, lambda: torch_file(LATENTS)),
    "l.safetensors": (diffusion, lambda: safetensors.numpy.save(LATENTS)),
    "metadata.csv": (captions, lambda: b'file_name,text\na.png,"a cat, grey"\n'),
    "metadata.jsonl": (captions, lambda: json.dumps(CAPTION).encode()),
    "a.png.txt": (captions, lambda: "a café\r\n".encode("utf-8-sig")),
    **{
        f"b.{kind}": (pictures, lambda kind=kind: picture(kind))
        for kind in ("png", "jpeg", "webp", "gif", "bmp", "tiff", "ppm")
    },
    "source.jsonl": (JSONLSource, lambda: b'{"prefix": "a", "suffix": 1, "box": [{"x": 2.5}]}\n'),
    "tokenizer.json": (tokenizer, lambda: json.dumps(TOKENIZER).encode()),
}


@pytest.mark.filterwarnings("ignore")  # Pillow and PyTorch remark on damage too.
@pytest.mark.parametrize("name", FILES)
def test_any_bytes_give_rows_or_a_clear_error(tmp_path, name):
    (read, make), path = FILES[name], tmp_path / "class" / name
    path.parent.mkdir()
    path.write_bytes(valid := make())
    assert list(read(path))

    @settings(max_examples=30)
    @given(st.binary(max_size=40) | damaged(valid) | damaged(valid))
    def check(content):
        path.write_bytes(content)
        with contextlib.suppress(DataError, ConfigError):
            assert list(read(path))

    check()


def test_a_tokenizer_that_makes_its_library_panic_is_a_data_error(tmp_path):
    broken = {**TOKENIZER, "normalizer": {"type": "Precompiled", "precompiled_charsmap": None}}
    (tmp_path / "tokenizer.json").write_text(json.dumps(broken))
    with pytest.raises(DataError, match=r"is not a tokenizer\.json"):
        Tokenizer.from_file(tmp_path)


def test_a_huge_tokenizer_is_refused_unread(tmp_path):
    with (tmp_path / "tokenizer.json").open("wb") as file:
        file.truncate((256 << 20) + 1)
    with pytest.raises(DataError, match="over 256 MB"):
        Tokenizer.from_file(tmp_path)
