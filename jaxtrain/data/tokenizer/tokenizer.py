"""Text to token ids and back, for any standard `tokenizer.json`."""

import codecs
import datetime
import hashlib
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import chain, takewhile
from pathlib import Path
from typing import Any

import tokenizers

from jaxtrain.data.files.remote import local_paths
from jaxtrain.data.files.text import read_text
from jaxtrain.data.tokenizer.chat_template import DATE_KEY, ChatTemplate
from jaxtrain.errors import DataError
from jaxtrain.storage.paths import as_path, is_remote

END_OF_TEXT = "<|endoftext|>"
RULE_KEY = "jaxtrain_id_rule"
"""The stored setting that says by which rule a run's records became ids. Rule 1 stored none."""
A_LINE = "a\n"
"""Stands for any text that ends a line."""
_END_TOKENS = (END_OF_TEXT, "<|end_of_text|>", "</s>", "<eos>", "[EOS]", "<EOS>", "[SEP]")
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
_MAX_FILE_BYTES = 256 << 20


def byte_alphabet() -> list[str]:
    """The character that stands for each byte, 0 to 255, in a byte-level vocabulary."""
    visible = {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)}
    spare = iter(range(0x100, 0x200))
    return [chr(byte if byte in visible else next(spare)) for byte in range(256)]


_BYTE_OF = {character: byte for byte, character in enumerate(byte_alphabet())}


class Tokenizer:
    """Text to token ids and back. It never pads, truncates, adds tokens or drops characters.

    Open a run's with `Tokenizer.from_file(run_folder)`. What you may rely on is `encode`,
    `encode_batch`, `decode`, `stream`, `vocab_size`, `eot_id`, `stop_ids` and `to_json`. The other
    members serve jaxtrain's recipes, and may change.

    The same text always gives the same ids: BPE dropout is off. The name of a special token in a
    text, such as `<|endoftext|>`, is read as that token, as in `transformers`.

    >>> vocabulary = {"a": 0, "b": 1, "ab": 2, "<|endoftext|>": 3}
    >>> backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [("a", "b")]))
    >>> tokenizer = Tokenizer(backend.to_str())
    >>> tokenizer.encode("aba"), tokenizer.vocab_size, tokenizer.eot_id
    ([2, 0], 4, 3)

    Args:
        definition: The content of a standard `tokenizer.json`.
        settings: What a pretrained model adds: special tokens such as `eos_token`, a
            `chat_template`, and `stop_ids` if more tokens than end-of-text end an answer.
        piecewise: For runs that began under rule 1, which tokenizes each piece of a record as a
            text of its own, and adds start and end tokens even to a text that has them.
    """

    def __init__(
        self, definition: str, settings: Mapping[str, Any] | None = None, *, piecewise: bool = False
    ) -> None:
        self.settings, self.piecewise = dict(settings or {}), piecewise
        if not piecewise and "strftime_now" in str(self.settings.get("chat_template")):
            self.settings.setdefault(DATE_KEY, datetime.date.today().isoformat())
        self._backend = tokenizers.Tokenizer.from_str(definition)
        self._backend.no_padding()
        self._backend.no_truncation()
        self._json: str = self._backend.to_str()
        model = self._backend.model
        if isinstance(model, tokenizers.models.BPE):
            model.dropout = None
            # With no unknown token BPE drops what it cannot spell. With an absent one it raises.
            model.unk_token = model.unk_token or "<\0absent>"

    @classmethod
    def from_file(
        cls,
        path: str | os.PathLike[str],
        settings: Mapping[str, Any] | None = None,
        *,
        piecewise: bool = False,
    ) -> "Tokenizer":
        """Opens a `tokenizer.json`, or the one in a folder. Raises `DataError` if it cannot."""
        file = as_path(path).expanduser()
        if file.is_dir():
            file /= "tokenizer.json"
        if is_remote(file):
            file = Path(*local_paths([file]))
        if not file.is_file():
            raise DataError(f"The tokenizer {file} does not exist. Check tokenizer.path.")
        if file.stat().st_size > _MAX_FILE_BYTES:
            raise DataError(f"{file} is over 256 MB, too large to be a tokenizer.json.")
        try:
            return cls("".join(read_text(file)), settings, piecewise=piecewise)
        except (KeyboardInterrupt, SystemExit):
            raise
        except BaseException as error:  # The library may panic, and that is no `Exception`.
            raise DataError(
                f"{file} is not a tokenizer.json that tokenizers {tokenizers.__version__} can "
                f"read ({error}). Set tokenizer.path to one, or leave it out to train one."
            ) from error

    def to_json(self) -> str:
        """The content of a `tokenizer.json`."""
        return self._json

    def files(self) -> dict[str, str]:
        """The texts that store this tokenizer in a folder, by file name."""
        files = {"tokenizer.json": self._json}
        if settings := self.settings if self.piecewise else {**self.settings, RULE_KEY: 2}:
            files["tokenizer_config.json"] = json.dumps(settings, indent=2)
        return files

    @cached_property
    def vocab_size(self) -> int:
        """The largest id plus one."""
        return max(self._backend.get_vocab().values(), default=-1) + 1

    @cached_property
    def eot_id(self) -> int | None:
        """The id of the end-of-text token, if there is one under a usual name."""
        names = [self.settings.get("eos_token", END_OF_TEXT), *_END_TOKENS]
        ids = map(self._backend.token_to_id, names)
        return next((id_ for id_ in ids if id_ is not None), None)

    @cached_property
    def eot_text(self) -> str:
        """The name of the end-of-text token, or ""."""
        return "" if self.eot_id is None else self._name(self.eot_id)

    @property
    def stop_ids(self) -> list[int]:
        """The ids that end generation: those declared, and those that end the template's turns."""
        return sorted({*self._declared_stops, *self._template_stops})

    @cached_property
    def special_ids(self) -> frozenset[int]:
        """Those that `skip_special_tokens` leaves out in `transformers`."""
        added = self._backend.get_added_tokens_decoder()
        return frozenset(id_ for id_, token in added.items() if token.special)

    @cached_property
    def filler_ids(self) -> frozenset[int]:
        """The start token and the padding token, which say nothing within an answer."""
        names = filter(None, map(self.settings.get, ("bos_token", "pad_token")))
        return self.special_ids.intersection(map(self._backend.token_to_id, names))

    @cached_property
    def stop_texts(self) -> tuple[str, ...]:
        """The names of the `stop_ids` that a text can spell, the template's first."""
        added = self._backend.get_added_tokens_decoder()
        ids = dict.fromkeys([*self._template_stops, *self._declared_stops])
        return tuple(added[id_].content for id_ in ids if id_ in added)

    @cached_property
    def spaced_stops(self) -> tuple[str, ...]:
        """The `stop_texts` that are one token only behind a space, which they swallow.

        Such are tokens with `normalized: true`, where the normalizer marks the start of a text.
        """
        if not self.marks_start:
            return ()
        word = self.encode("a")
        return tuple(
            stop
            for stop in self.stop_texts
            if self.encode(f"a {stop}") == [*word, self._backend.token_to_id(stop)]
            and self.encode(f"a {stop}") != self.encode(f"a{stop}")
        )

    @cached_property
    def marks_start(self) -> bool:
        """Whether a word has other ids at the start of a text than at the start of a line."""
        try:
            line, word, both = self.encode_batch([A_LINE, "a", f"{A_LINE}a"])
        except DataError:  # A character tokenizer may have no "a", and marks nothing either.
            return False
        return line + word != both

    @cached_property
    def template(self) -> ChatTemplate | None:
        """The model's own chat template, if it has one."""
        return ChatTemplate(self.settings) if "chat_template" in self.settings else None

    @property
    def _declared_stops(self) -> list[int]:
        end = [] if self.eot_id is None else [self.eot_id]
        return [*end, *self.settings.get("stop_ids", ())]

    @cached_property
    def _template_stops(self) -> list[int]:
        """A base model's template may end a turn with a token that the model does not declare."""
        added = self._backend.get_added_tokens_decoder()
        names = {id_: token.content for id_, token in added.items() if token.content.strip()}
        stops: list[int] = []
        for ending in self.template.endings() if self.template else []:
            places = sorted((ending.find(name), id_) for id_, name in names.items())
            found = [id_ for place, id_ in places if place >= 0]
            known = [id_ for id_ in found if id_ in [*stops, *self._declared_stops]]
            # Closing tags may stand between a call's arguments and its end.
            stops += known[:1] or (found[-1:] if stops else found[:1])
        return stops

    def _name(self, id_: int) -> str:
        # `id_to_token` gives a normalized token as "▁</s>".
        added = self._backend.get_added_tokens_decoder()
        return str(added[id_].content if id_ in added else self._backend.id_to_token(id_))

    @cached_property
    def prefix(self) -> str:
        """The special tokens that the definition puts before a text, such as Llama's `<s>`."""
        try:
            plain = self._backend.encode("a")
        except Exception:  # A character tokenizer may have no "a", and has no prefix either.
            return ""
        marked = zip(plain.tokens, plain.special_tokens_mask, strict=True)
        return "".join(token for token, _ in takewhile(lambda pair: pair[1], marked))

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the definition and the settings, independent of the file's layout."""
        return hashlib.sha256("".join(self.files().values()).encode()).hexdigest()

    def encode(self, text: str) -> list[int]:
        """The ids of `text`. Raises `DataError` for a character that has no token."""
        return self.encode_batch([text])[0]

    def encode_batch(self, texts: Sequence[str]) -> list[list[int]]:
        """`encode` for each text, on all cores."""
        if isinstance(texts, str):
            raise DataError("encode_batch takes a list of texts. For one text, call encode.")
        try:
            encodings = self._backend.encode_batch_fast(list(texts), add_special_tokens=False)
        except Exception as error:
            raise DataError(self._explain(texts, error)) from error
        return [encoding.ids for encoding in encodings]

    def encode_with_offsets(self, texts: Sequence[str]) -> list[tokenizers.Encoding]:
        """As `encode_batch`, but slower: each result knows where in its text a token stands."""
        try:
            return list(self._backend.encode_batch(list(texts), add_special_tokens=False))
        except Exception as error:
            raise DataError(self._explain(texts, error)) from error

    def decode(self, ids: Iterable[int]) -> str:
        """The text of `ids`, special tokens included. For generated ids use `stream`."""
        return self._backend.decode([int(id_) for id_ in ids], skip_special_tokens=False)

    def stream(self, ids: Iterable[int], context: Sequence[int] = ()) -> Iterator[str]:
        """Yields the text of `ids` as they arrive, in whole characters.

        Bytes that form no character are dropped. `context` is the ids that came before, such as
        a prompt: their text is not yielded, but it decides the spacing.
        """
        utf8 = codecs.getincrementaldecoder("utf-8")("ignore")
        lead = list(context[-4:])  # No character is longer than four tokens.
        previous: list[int] = []
        for position, id_ in enumerate(map(int, chain(lead, ids))):
            text = utf8.decode(self._bytes(id_, previous))
            previous = [id_]
            if text and position >= len(lead):
                yield text

    @cached_property
    def _decoder(self) -> str:
        return repr(self._backend.decoder)

    @cached_property
    def _added(self) -> frozenset[int]:
        """The ids of the tokens that were added to the trained vocabulary."""
        added = self._backend.get_added_tokens_decoder()
        return frozenset(id_ for id_ in added if self._backend.model.id_to_token(id_) is None)

    def _bytes(self, id_: int, previous: list[int]) -> bytes:
        token = self._backend.id_to_token(id_) or ""
        if "ByteLevel" in self._decoder and id_ in self._added:  # It is not spelled in bytes.
            return token.encode()
        if "ByteLevel" in self._decoder and all(character in _BYTE_OF for character in token):
            return bytes(_BYTE_OF[character] for character in token)
        if "ByteFallback" in self._decoder and (byte := _BYTE_TOKEN.fullmatch(token)):
            return bytes.fromhex(byte[1])
        # Other decoders put a space before a token, or not, depending on what precedes it.
        return self.decode([*previous, id_])[len(self.decode(previous)) :].encode()

    def _explain(self, texts: Sequence[str], error: Exception) -> str:
        for character in dict.fromkeys(chain.from_iterable(texts)):
            try:
                self._backend.encode(character, add_special_tokens=False)
            except Exception:
                return (
                    f"The tokenizer has no token for {character!r} (U+{ord(character):04X}). "
                    "Remove it, or train with tokenizer.kind: bpe, which takes any text."
                )
        return f"The tokenizer cannot encode this text: {error}"
