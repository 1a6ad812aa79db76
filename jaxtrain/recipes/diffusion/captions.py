"""Captions as token ids, for a diffusion model that trains its own text encoder."""

import dataclasses
import logging
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxtrain.config.schema import Config
from jaxtrain.data.mapped_rows import MappedRows
from jaxtrain.data.tokenizer.tokenizer import Tokenizer
from jaxtrain.data.tokenizer.vocabulary import TrainingText, train_tokenizer
from jaxtrain.errors import DataError
from jaxtrain.recipes.parts.tokenizers import choose_tokenizer
from jaxtrain.storage.cache import digest

logger = logging.getLogger(__name__)

_LONGEST_CAPTION = 512  # Every token joins the patches in attention.


def caption_context(tokenizer: Tokenizer, captions: Sequence[str], length: int) -> dict[str, Any]:
    """`text_tokens` and `text_mask`, each `[captions, length]`. Longer captions are cut."""
    tokens = np.zeros((len(captions), length), np.int32)
    mask = np.zeros(tokens.shape, bool)
    for row, ids in enumerate(tokenizer.encode_batch(captions)):
        tokens[row, : len(ids)], mask[row, : len(ids)] = ids[:length], True
    return {"text_tokens": tokens, "text_mask": mask}


@dataclasses.dataclass(frozen=True)
class TokenizedRows(MappedRows):
    """Rows that have a `caption`, with `caption_context` in place of it."""

    rows: Any
    tokenizer: Tokenizer
    length: int

    def __len__(self) -> int:
        return len(self.rows)

    def _read(self, indices: np.ndarray) -> dict[str, np.ndarray]:
        rows = self.rows.take(indices)
        captions = [str(caption) for caption in rows.pop("caption")]
        return rows | caption_context(self.tokenizer, captions, self.length)


def caption_tokenizer(config: Config, captions: Sequence[str]) -> Tokenizer:
    """The one that the run's weights need, or else the config's, or a new one."""
    kind, vocab_size = config.tokenizer.kind, config.tokenizer.vocab_size
    tokenizer = choose_tokenizer(
        config, lambda: train_tokenizer(kind, [_training_text(captions)], vocab_size)
    )
    assert tokenizer is not None
    return tokenizer


def caption_length(
    tokenizer: Tokenizer, captions: Sequence[str], given: int | None, *, may_cut: bool
) -> int:
    """`given`, or else what the longest caption needs, within a limit."""
    lengths = [len(ids) for ids in tokenizer.encode_batch(captions)]
    length = given or min(max([1, *lengths]), _LONGEST_CAPTION)
    if cut := sum(count > length for count in lengths):
        tell_of_cut(
            f"{cut} of {len(lengths)} texts, of up to {max(lengths)} tokens,", length, may_cut
        )
    return length


def tell_of_cut(what: str, length: int, may_cut: bool) -> None:
    """Warns of texts past the model's length if the user has asked for cuts, and else refuses."""
    if not may_cut:
        raise DataError(
            f"{what} are past the model's {length} tokens. Shorten them. In training, a new model "
            "takes a higher data.seq_len, and data.truncate=true cuts them."
        )
    logger.warning("%s are cut to %d tokens (data.seq_len).", what, length)


def _training_text(captions: Sequence[str]) -> TrainingText:
    # BPE merges only what it sees twice, and a class name is one distinct caption.
    twice = [*filter(None, captions)] * 2
    size = sum(map(len, twice))
    return TrainingText(digest(list(captions)), [size], lambda: ((0, text) for text in twice))
