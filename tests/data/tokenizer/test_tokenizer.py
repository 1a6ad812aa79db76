import random
from pydoc_data.topics import topics

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors, trainers

from jaxtrain.data.preparation.spec import TaskSpec
from jaxtrain.data.preparation.tasks import make_tokenizer
from jaxtrain.data.tokenizer import pieces
from jaxtrain.data.tokenizer.tokenizer import Tokenizer
from jaxtrain.errors import DataError

HARD = "红楼梦𠮷😀"
PROSE = "".join(topics.values())[:12_000]
WORDS = ["红楼", "宝玉", "说道", "一个", "我们", "今天", "来了", "不知"]
UNBROKEN = "".join(random.Random(0).choices(WORDS, k=1500))


def sentencepiece_like():
    """Llama 2's layout: a marker before the input, no pre-tokenizer, and bytes as a fallback."""
    backend = tokenizers.Tokenizer(models.BPE(byte_fallback=True))
    backend.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    backend.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1),
        ]
    )
    special = ["</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    trainer = trainers.BpeTrainer(vocab_size=600, special_tokens=special, show_progress=False)
    backend.train_from_iterator(PROSE.splitlines(), trainer)
    return Tokenizer(backend.to_str())


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    path = tmp_path_factory.mktemp("tokenizer") / "text.txt"
    path.write_text(PROSE + UNBROKEN + HARD + "0123456789<|>", encoding="utf-8")
    kinds = {
        kind: make_tokenizer([TaskSpec("t", str(path))], kind=kind, vocab_size=500, val_fraction=0)
        for kind in ("bpe", "char", "byte")
    }
    return {**kinds, "sentencepiece": sentencepiece_like()}


every_kind = pytest.mark.parametrize("kind", ["bpe", "char", "byte", "sentencepiece"])


@every_kind
def test_streaming_gives_the_exact_text(made, kind):
    text = f"the {HARD} of it"
    assert "".join(made[kind].stream(made[kind].encode(text))) == text


@every_kind
def test_a_stream_continues_its_context_at_any_token(made, kind):
    tokenizer, text = made[kind], f"the value {HARD} of a class"
    ids = tokenizer.encode(text)
    for cut in range(len(ids)):
        assert (
            "".join([*tokenizer.stream(ids[:cut]), *tokenizer.stream(ids[cut:], ids[:cut])]) == text
        )


def test_a_stream_drops_bad_bytes_without_waiting(made):
    ids = iter([0xE7, 0xBA, 0xFF, 0x80, 9999, ord("a"), ord("b")])
    assert next(made["byte"].stream(ids)) == "a"
    assert list(ids) == [ord("b")]


@given(st.text())
def test_byte_level_tokenizers_keep_any_text(made, text):
    assert made["byte"].encode(text) == list(text.encode())
    assert made["bpe"].decode(made["bpe"].encode(text)) == text


@pytest.mark.parametrize("kind", ["bpe", "char", "byte"])
def test_a_trained_tokenizer_is_a_standard_file(made, kind, tmp_path):
    tokenizer, text = made[kind], PROSE[:300] + "<|endoftext|>"
    (tmp_path / "tokenizer.json").write_text(tokenizer.to_json(), encoding="utf-8")
    standard = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    assert standard.encode(text).ids == tokenizer.encode(text)
    assert tokenizer.encode(text)[-1] == tokenizer.eot_id
    assert tokenizer.vocab_size == standard.get_vocab_size()
    assert Tokenizer.from_file(tmp_path).fingerprint == tokenizer.fingerprint


def test_an_unknown_character_is_named(made):
    with pytest.raises(DataError, match=r"'Ж' \(U\+0416\)"):
        made["char"].encode("the Ж")


def test_a_file_s_padding_truncation_and_template_are_off(tmp_path):
    backend = tokenizers.Tokenizer(models.WordLevel({"a": 0, "b": 1, "</s>": 5}, "a"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    backend.post_processor = processors.TemplateProcessing("$A </s>", special_tokens=[("</s>", 5)])
    backend.enable_padding(length=8)
    backend.enable_truncation(2)
    backend.save(str(tmp_path / "words.json"))
    tokenizer = Tokenizer.from_file(tmp_path / "words.json")
    assert tokenizer.encode("b a b") == [1, 0, 1]
    assert (tokenizer.eot_id, tokenizer.vocab_size) == (5, 6)
    assert "".join(tokenizer.stream([0, 1], context=[1])) == " a b"


def test_a_missing_or_wrong_file_is_named(tmp_path):
    with pytest.raises(DataError, match="does not exist"):
        Tokenizer.from_file(tmp_path)
    (tmp_path / "tokenizer.json").write_text('{"a": 1}')
    with pytest.raises(DataError, match="is not a tokenizer"):
        Tokenizer.from_file(tmp_path)


@every_kind
@pytest.mark.parametrize(
    "text",
    [PROSE, PROSE.replace("\n", " "), UNBROKEN, "a<|endoftext|>  </s>\n\n" * 300],
    ids=["prose", "one-line", "unbroken", "special"],
)
def test_pieces_give_the_tokens_of_the_whole(made, kind, text, monkeypatch):
    monkeypatch.setattr(pieces, "_PIECE_CHARS", 301)
    monkeypatch.setattr(pieces, "_LONGEST_PIECE", 900)
    chunks = (text[start : start + 500] for start in range(0, len(text), 500))
    encoded = list(pieces.encode_chunks(made[kind], chunks))
    assert len(encoded) > 3
    assert [id_ for ids in encoded for id_ in ids] == made[kind].encode(text)
