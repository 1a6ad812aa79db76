"""A tokenizer as the keys of a GGUF file. llama.cpp does not read the rules that split text.

It has a few built in, and the file names one. So a tokenizer is matched against those.
"""

import json
import logging
from collections.abc import Iterator, Mapping
from typing import Any

from jaxtrain.data.tokenizer.chat_template import ChatTemplate
from jaxtrain.data.tokenizer.tokenizer import Tokenizer
from jaxtrain.errors import ConfigError, DataError

logger = logging.getLogger(__name__)

Definition = Mapping[str, Any]
"""The content of a `tokenizer.json`."""

_NORMAL, _CONTROL, _USER_DEFINED, _UNUSED, _BYTE = 1, 3, 4, 5, 6
_SPACE = "\u2581"
_BYTE_TOKENS = frozenset(f"<0x{byte:02X}>" for byte in range(256))
# llama.cpp ends an answer at a token of one of these names, whatever the file says.
_KNOWN_ENDS = ("<|endoftext|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<end_of_turn>")

_WORD = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
_REST = r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
# llama.cpp's names for byte-level BPE, by the pre-tokenizer's steps and by `ignore_merges`.
# Its `tekken` is left out: unlike Mistral's, that cuts Hindi and Thai at their vowel signs.
_PRE_TOKENIZERS = {
    (("words", "bytes"), False): "gpt-2",
    (("digits", "words", "bytes"), False): "smollm",
    ((_WORD + r"\p{N}" + _REST, "bytes"), False): "qwen2",
    ((_WORD + r"\p{N}{1,3}" + _REST, "bytes"), True): "llama-bpe",
    ((_WORD + r"\p{N}{1,3}" + _REST, "bytes"), False): "dbrx",
}
_MARK_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": _SPACE}
_MARK_START = {"type": "Prepend", "prepend": _SPACE}


def refusal(reason: str) -> ConfigError:
    """The error for a model or a tokenizer that GGUF cannot hold."""
    return ConfigError(f"No GGUF file was written: {reason}. Export to a folder instead.")


def vocabulary_keys(tokenizer: Tokenizer, template: str | None, size: int) -> dict[str, Any]:
    """The keys for the first `size` tokens, and for the chat `template` that the model follows.

    Raises:
        ConfigError: llama.cpp would split text in another way, or miss the end of an answer.
    """
    definition = json.loads(tokenizer.to_json())
    model = definition["model"]
    if model["type"] != "BPE":
        raise refusal(f"the tokenizer is {model['type']}, and only BPE is written")
    for key in ("continuing_subword_prefix", "end_of_word_suffix"):
        if model.get(key):
            raise refusal(f"llama.cpp has no BPE with a {key}")
    opening = _opening(tokenizer, template)
    tokens, types = _tokens(definition, size)
    if "bytes" in _splits(definition):
        keys = _byte_level(definition)
    else:
        # The model's own template is tokenized whole, so its text starts with what that writes.
        is_whole = template == tokenizer.settings.get("chat_template")
        specials = tuple(token["content"] for token in definition["added_tokens"])
        opens_with_special = is_whole and (opening or "").startswith(specials)
        keys = _sentencepiece(definition, tokens, types, opens_with_special)
    keys |= {"tokens": tokens, "token_type": types}
    keys |= _special_ids(tokenizer, tokens, opening)
    named = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    return named | ({"tokenizer.chat_template": template} if template else {})


def _opening(tokenizer: Tokenizer, template: str | None) -> str | None:
    """The text of a short chat, which shows how the template starts one."""
    if template is None:
        return None
    chat = ChatTemplate({**tokenizer.settings, "chat_template": template})
    try:
        return chat.render([{"role": "user", "content": "a"}], cue=True)
    except DataError:  # It may insist on a system prompt.
        return None


def _tokens(definition: Definition, size: int) -> tuple[list[str], list[int]]:
    """Each id's text and type. llama.cpp prints no control token."""
    tokens, types = [f"<|unused_{id_}|>" for id_ in range(size)], [_UNUSED] * size
    for text, id_ in definition["model"]["vocab"].items():
        if id_ < size:
            tokens[id_], types[id_] = text, _NORMAL
    marks_start = _MARK_START in _steps(definition["normalizer"])
    for token in definition["added_tokens"]:
        text, id_ = token["content"], token["id"]
        options = ["lstrip", "rstrip", "single_word", *["normalized"] * marks_start]
        if found := [option for option in options if token[option]]:
            raise refusal(f"the token {text!r:.60} sets {found[0]}, which llama.cpp ignores")
        # Gemma lists its runs of spaces as added too. Those would be printed as their marks.
        if id_ < size and (text.strip(_SPACE) or types[id_] == _UNUSED):
            tokens[id_], types[id_] = text, _CONTROL if token["special"] else _USER_DEFINED
    if len(set(tokens)) < size:
        raise refusal("two ids of the tokenizer have the same text")
    return tokens, types


def _steps(stage: Definition | None) -> list[Any]:
    """The steps of a normalizer or a pre-tokenizer."""
    if stage is None or stage["type"] != "Sequence":
        return [stage] if stage else []
    inner = stage.get("normalizers") or stage.get("pretokenizers") or []
    return [step for part in inner for step in _steps(part)]


def _splits(definition: Definition) -> tuple[str, ...]:
    """A short name for each thing that the pre-tokenizer does, or else its pattern."""

    def names(step: Definition) -> Iterator[str]:
        if step["type"] == "ByteLevel":
            yield from ["a leading space"] * step["add_prefix_space"]
            yield from ["words"] * step["use_regex"]
            yield "bytes"
        elif step["type"] == "Digits" and step["individual_digits"]:
            yield "digits"
        elif step["type"] == "Split" and step["behavior"] == "Isolated" and not step["invert"]:
            yield step["pattern"].get("Regex", "Split")
        else:
            yield step["type"]

    return tuple(name for step in _steps(definition["pre_tokenizer"]) for name in names(step))


def _unknown(definition: Definition, stage: str) -> ConfigError:
    found = json.dumps(_steps(definition[stage]))
    return refusal(f"llama.cpp cannot split text as the tokenizer's {stage} does ({found:.300})")


def _byte_level(definition: Definition) -> dict[str, Any]:
    """As in GPT-2, Llama 3, Qwen and SmolLM, and in our own `bpe` and `byte` tokenizers."""
    model, splits = definition["model"], _splits(definition)
    merges = [" ".join(pair) for pair in model["merges"]]
    name = _PRE_TOKENIZERS.get((splits, model["ignore_merges"]))
    if splits == ("bytes",) and not merges and not model["ignore_merges"]:
        name = "gpt-2"  # Every byte is a token, however the text is cut.
    if name is None:
        raise _unknown(definition, "pre_tokenizer")
    normalizers = _steps(definition["normalizer"])
    if normalizers == [{"type": "NFC"}]:
        logger.warning(
            "llama.cpp does not join a letter and a separate accent as this tokenizer does: give "
            "it text in Unicode's usual form, NFC."
        )
    elif normalizers:
        raise _unknown(definition, "normalizer")
    # llama.cpp insists on a merge. The stand-in never applies, since no other makes its halves.
    return {"model": "gpt2", "pre": name, "merges": merges or ["no merges"]}


def _sentencepiece(
    definition: Definition, tokens: list[str], types: list[int], opens_with_special: bool
) -> dict[str, Any]:
    """As in Llama 2, Mistral 7B and Gemma, and in our own `char` tokenizer. Amends the lists."""
    model = definition["model"]
    if model["ignore_merges"]:
        raise refusal("llama.cpp has ignore_merges only for byte-level BPE")
    if definition["normalizer"] is None and definition["pre_tokenizer"] is None:
        if _SPACE in tokens or model["merges"]:
            raise refusal(f"llama.cpp reads a space as {_SPACE}, and this tokenizer does not")
        tokens[:] = [_SPACE if text == " " else text for text in tokens]
        adds_space = False
    else:
        adds_space = _adds_space(definition, opens_with_special)
        if not (model["byte_fallback"] and model["vocab"].keys() >= _BYTE_TOKENS):
            raise refusal("the tokenizer has no byte_fallback, which llama.cpp relies on")
    for id_, text in enumerate(tokens):
        if text in _BYTE_TOKENS and model["byte_fallback"]:
            types[id_] = _BYTE
    scores = _scores(model, tokens, types)
    return {"model": "llama", "pre": "default", "scores": scores, "add_space_prefix": adds_space}


def _adds_space(definition: Definition, opens_with_special: bool) -> bool:
    """Whether llama.cpp is to put a space before a text, and after each special token."""
    normalizers, steps = _steps(definition["normalizer"]), _steps(definition["pre_tokenizer"])
    if normalizers in ([_MARK_SPACES], [_MARK_START, _MARK_SPACES]):
        # Gemma then splits at spaces, of which none is left.
        if any(step["type"] != "Split" or step["pattern"] != {"String": " "} for step in steps):
            raise _unknown(definition, "pre_tokenizer")
        return _MARK_START in normalizers
    if normalizers:
        raise _unknown(definition, "normalizer")
    metaspace = {"type": "Metaspace", "replacement": _SPACE, "split": False}
    if steps == [metaspace | {"prepend_scheme": "never"}]:
        return False
    if steps != [metaspace | {"prepend_scheme": "first"}]:
        raise _unknown(definition, "pre_tokenizer")
    if opens_with_special:
        logger.warning("Chats get the run's ids. In llama.cpp, start a bare prompt with a space.")
    else:
        logger.warning(
            "llama.cpp adds a space that this tokenizer does not: after a special token inside a "
            "prompt, and before a prompt that starts with a space."
        )
    return not opens_with_special


def _scores(model: Definition, tokens: list[str], types: list[int]) -> list[float]:
    """In place of merges, llama.cpp joins any two neighbours that spell a token, by its score."""
    merges, ranks = set(map(tuple, model["merges"])), dict[str, int]()
    for rank, (left, right) in enumerate(model["merges"]):
        ranks.setdefault(left + right, rank)
    normal = {text for text, kind in zip(tokens, types, strict=True) if kind == _NORMAL}
    for text in sorted(normal):
        for pair in ((text[:cut], text[cut:]) for cut in range(1, len(text))):
            if pair not in merges and normal.issuperset(pair):
                raise refusal(
                    f"llama.cpp would join {pair[0]!r} and {pair[1]!r}, which is no merge of the "
                    "tokenizer"
                )
    return [-float(ranks.get(text, len(merges))) for text in tokens]


def _special_ids(tokenizer: Tokenizer, tokens: list[str], opening: str | None) -> dict[str, Any]:
    """The start and end tokens. llama.cpp gives `bos` and `eos` to the template as well."""
    stops = [id_ for id_ in tokenizer.stop_ids if id_ < len(tokens)]
    if not stops:
        raise refusal("the tokenizer has no end-of-text token, and llama.cpp would assume one")
    end = tokenizer.eot_id if tokenizer.eot_id in stops else stops[0]
    others = [id_ for id_ in stops if id_ != end]
    others.sort(key=lambda id_: tokens[id_] in _KNOWN_ENDS)
    if lost := [tokens[id_] for id_ in others[2:] if tokens[id_] not in _KNOWN_ENDS]:
        raise refusal(f"a file names three end tokens, so llama.cpp would run past {lost[0]!r}")
    start = tokenizer.prefix or tokenizer.settings.get("bos_token") or tokens[end]
    if start not in tokens:
        raise refusal(f"a text starts with {start!r:.60}, and llama.cpp adds one token at most")
    return {
        "bos_token_id": tokens.index(start),
        "eos_token_id": end,
        **dict(zip(("eot_token_id", "eom_token_id"), others, strict=False)),
        # llama.cpp would add it to a chat too, where the template leaves it out.
        "add_bos_token": bool(tokenizer.prefix) and (opening or start).startswith(start),
        "add_eos_token": False,
    }
