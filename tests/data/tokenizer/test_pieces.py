import json
import sys

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from jaxtrain.data.tokenizer import pieces
from jaxtrain.data.tokenizer.tokenizer import Tokenizer

SPACES = [c for c in map(chr, range(sys.maxunicode + 1)) if c.isspace()] + ["\u180e", "\u200b"]
PARTS = [*SPACES, "a", "'s", "1", "!", "红", "<e>"]


@pytest.fixture(scope="module")
def definition():
    """Every two parts merge into one token, so that a split in a wrong place shows."""
    backend = tokenizers.ByteLevelBPETokenizer()
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(False, use_regex=False)
    pairs = [a + b for a in PARTS for b in PARTS]
    backend.train_from_iterator(pairs, 5000, 1, show_progress=False, special_tokens=["<e>"])
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(False)
    return backend.to_str()


def in_pieces(tokenizer, text):
    return [id_ for ids in pieces.encode_chunks(tokenizer, [text]) for id_ in ids]


@given(st.lists(st.sampled_from(PARTS), max_size=200).map("".join))
def test_any_white_space_gives_the_tokens_of_the_whole(definition, text):
    tokenizer = Tokenizer(definition)
    assert in_pieces(tokenizer, text) == tokenizer.encode(text)


def test_many_cuts_change_no_token(definition, monkeypatch):
    for name in ("_PIECE_CHARS", "_BATCH_CHARS"):
        monkeypatch.setattr(pieces, name, 300)
    tokenizer, text = Tokenizer(definition), "".join(a + b for a in PARTS for b in PARTS)
    assert in_pieces(tokenizer, text) == tokenizer.encode(text)


@pytest.mark.parametrize(
    "change",
    [
        lambda d: d["pre_tokenizer"].update(add_prefix_space=True),
        lambda d: d["pre_tokenizer"].update(use_regex=False),
        lambda d: d["added_tokens"][0].update(rstrip=True),
        lambda d: d["added_tokens"][0].update(content="a a"),
        lambda d: d.update(normalizer={"type": "Prepend", "prepend": "!"}),
    ],
)
def test_a_tokenizer_that_looks_across_words_still_gives_the_tokens_of_the_whole(
    definition, change
):
    changed = json.loads(definition)
    change(changed)
    tokenizer, text = Tokenizer(json.dumps(changed)), "a\na a<e> a 1\t!"
    assert in_pieces(tokenizer, text) == tokenizer.encode(text)
