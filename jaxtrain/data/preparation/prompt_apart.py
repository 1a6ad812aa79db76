"""Rows for an encoder and a decoder: a picture with its prompt, and apart from it the answer."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxtrain.data.images.shown import ShownPicture
from jaxtrain.data.images.task_tags import as_sentence, tag_in
from jaxtrain.data.mapped_rows import MappedRows
from jaxtrain.data.preparation.examples import Tokens
from jaxtrain.data.preparation.pictured import Pictured, PictureRows
from jaxtrain.data.preparation.reading import Found, RecordShard
from jaxtrain.data.preparation.spec import TaskSpec
from jaxtrain.data.records.media import PICTURE
from jaxtrain.data.records.notices import Notices
from jaxtrain.data.records.record import Record
from jaxtrain.data.text.passages import END, Passage, Piece
from jaxtrain.data.text.template_chats import Rendered
from jaxtrain.data.tokenizer.tokenizer import Tokenizer
from jaxtrain.errors import ConfigError, DataError
from jaxtrain.storage.cache import CacheEntry


@dataclasses.dataclass(frozen=True)
class ApartRows(MappedRows):
    """As `PictureRows`, whose prompts are `sources`, with a `source_mask` of those that are real.

    `inputs` are the `start_ids` and then the answer. All their `targets` are scored.
    """

    whole: PictureRows
    start_ids: tuple[int, ...]
    source_len: int
    answer_len: int
    most_tiles: int = 1

    @property
    def seq_len(self) -> int:
        """The positions of both."""
        return self.whole.seq_len

    def __len__(self) -> int:
        return len(self.whole)

    def _read(self, indices: np.ndarray) -> dict[str, np.ndarray]:
        rows, count = self.whole._read(indices), len(self.start_ids)
        lengths = rows["mask"].argmax(1)[:, None] + 1
        is_source = np.arange(self.source_len) < lengths
        places = np.minimum(lengths - 1 + np.arange(self.answer_len), self.whole.seq_len - 1)
        is_answer = np.arange(self.answer_len) < rows["mask"].sum(1, keepdims=True)
        answers = np.take_along_axis(rows["targets"], places, axis=1) * is_answer
        ids = np.hstack([np.tile(np.array(self.start_ids, np.int32), (len(answers), 1)), answers])
        return rows | {
            "sources": rows["inputs"][:, : self.source_len] * is_source,
            "source_mask": is_source,
            "inputs": ids[:, :-1].copy(),
            "targets": ids[:, 1:].copy(),
            "mask": np.hstack([np.ones((len(ids), count - 1), bool), is_answer]),
        }


@dataclasses.dataclass(frozen=True)
class PromptApart(Pictured):
    """Each record is one picture, one question and its answer, written as Florence-2's are.

    `start_ids` open the decoder's row.
    """

    start_ids: tuple[int, ...]

    def shards(self, files: Sequence[Any], spec: TaskSpec) -> list[RecordShard]:
        found = super().shards(files, spec)
        return list(map(_by_tag, found)) if spec.is_alone and spec.task_field is None else found

    def render(
        self, record: Record, pictures: Sequence[ShownPicture], tokenizer: Tokenizer
    ) -> Rendered:
        roles = [turn[0] for turn in record.content] if record.format == "chat" else []
        if roles != ["user", "assistant"] or len(pictures) != 1:
            raise DataError("this model takes one picture, one question and one answer a record.")
        prompt, answer = record.last_exchange
        asked = self.spell_pictures(self._asking(prompt, tokenizer), pictures)
        answer = answer.removeprefix(tokenizer.settings["bos_token"]).removesuffix(
            tokenizer.eot_text
        )
        return Rendered([Passage([*asked.pieces, *[Piece(answer, True)] * bool(answer), END])], [])

    def prompt_passage(
        self, tokenizer: Tokenizer, given: Any, format: Any, encode: Callable | None
    ) -> Passage:
        if not isinstance(given, str) or given.count(PICTURE) != 1:
            raise ConfigError(
                "This model answers one question about one picture. Pass one --image."
            )
        record = Record("chat", [("user", given), ("assistant", "")])
        return self._asking((encode(record) if encode else record).last_exchange[0], tokenizer)

    def _asking(self, prompt: str, tokenizer: Tokenizer) -> Passage:
        sentence, start = as_sentence(prompt.replace(PICTURE, "")), tokenizer.settings["bos_token"]
        return Passage([Piece(f"{self.tiling.token}{start}{sentence}{tokenizer.eot_text}", False)])

    def rows(self, tokens: Tokens, entry: CacheEntry, seq_len: int, spec: TaskSpec) -> Any:
        whole = super().rows(tokens, entry, seq_len, spec)
        table, (source, answer) = whole.table.whole(), (1, 1)
        for start, inputs in zip(table["start"].tolist(), table["inputs"].tolist(), strict=True):
            scored = int(tokens.is_scored(start + np.arange(inputs + 1)).sum())
            source, answer = max(source, inputs + 1 - scored), max(answer, scored)
        return ApartRows(whole, self.start_ids, source, answer)

    def alike(self, parts: Sequence[Any]) -> list[Any]:
        source, answer = np.max([(rows.source_len, rows.answer_len) for rows in parts], 0).tolist()
        wholes = super().alike([rows.whole for rows in parts])
        return [ApartRows(whole, self.start_ids, source, answer) for whole in wholes]

    def describe(self, rows: Any, tokenizer: Tokenizer | None) -> dict[str, Any]:
        return super().describe(rows.whole, tokenizer)


def _by_tag(shard: RecordShard) -> RecordShard:
    """The same, where a record that names no task is in that of its tag, such as `OD`."""

    def tagged(found: Found) -> Found:
        return found._replace(task=found.task or tag_in(found.record.last_exchange[0]).strip("<>"))

    def read(notices: Notices) -> Any:
        return map(tagged, shard.read(notices))

    return dataclasses.replace(shard, key=[shard.key, "by tag"], read=read)
