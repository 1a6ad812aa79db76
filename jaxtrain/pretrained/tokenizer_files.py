"""Reads and writes the tokenizer of a run, or of a model's folder as `transformers` does."""

import json
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tokenizers

from jaxtrain.data.tokenizer.qwen2 import split_as_qwen, splits_as_qwen
from jaxtrain.data.tokenizer.tokenizer import RULE_KEY, Tokenizer
from jaxtrain.errors import ConfigError
from jaxtrain.pretrained import hub
from jaxtrain.pretrained.source import ModelSource
from jaxtrain.storage.paths import as_path

logger = logging.getLogger(__name__)

OWN_KEYS = "jaxtrain_keys"
"""In an export's `tokenizer_config.json`, the list of the keys that were the run's settings."""

_STAND_IN = "jaxtrain_template"
_SPECIAL_TOKENS = ("bos_token", "eos_token", "pad_token", "unk_token")
_OTHER_TOKENS = ("sep_token", "cls_token", "mask_token")
_TOKEN_LISTS = ("additional_special_tokens", "extra_special_tokens")
_TOKEN_OPTIONS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def tokenizer_in(folder: str | Path) -> Tokenizer | None:
    """The tokenizer of a run, a model or an adapter, with its special tokens and chat template."""
    model = ModelSource(str(folder), folder := as_path(folder))
    has_own = (folder / "tokenizer.json").exists()
    if model.is_run:
        settings = hub.read_json(folder / "tokenizer_config.json")
        piecewise = RULE_KEY not in settings
        return Tokenizer.from_file(folder, settings, piecewise=piecewise) if has_own else None
    source = folder if has_own else model.base.folder
    if not (source / "tokenizer.json").exists():
        return None
    try:
        return _published(source, model.files["config.json"], model.generation)
    except (KeyError, TypeError, AttributeError, ValueError) as error:
        raise ConfigError(
            f"{source}: the tokenizer's settings have a missing or malformed key ({error})."
        ) from None


def exported_files(tokenizer: Tokenizer, max_len: int, template: str | None) -> dict[str, str]:
    """The texts from which `AutoTokenizer` gives the same ids, by file name.

    `template` is for other programs, in place of the tokenizer's own. jaxtrain needs none for it.
    """
    end = tokenizer.eot_text or None
    settings = {
        # The generic class takes tokenizer.json as it is; a model's own class may rebuild it.
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_input_names": ["input_ids", "attention_mask"],
        "model_max_length": max_len,
        "clean_up_tokenization_spaces": False,
        "eos_token": end,
        "pad_token": end,
        **tokenizer.settings,
        OWN_KEYS: list(tokenizer.settings),
    }
    if template:
        settings |= {"chat_template": template, _STAND_IN: template}
        settings[OWN_KEYS] = [key for key in tokenizer.settings if key != "chat_template"]
    return {**tokenizer.files(), "tokenizer_config.json": json.dumps(settings, indent=2)}


def _published(folder: Path, model: Mapping[str, Any], generation: Mapping[str, Any]) -> Tokenizer:
    """`model` and `generation` are the contents of the model's two configs."""
    stored = hub.read_json(folder / "tokenizer_config.json")
    if "added_tokens_decoder" not in stored:  # It replaced these two files.
        stored |= hub.read_json(folder / "special_tokens_map.json")
        added = hub.read_json(folder / "added_tokens.json")
        stored["added_tokens_decoder"] = {id_: {"content": text} for text, id_ in added.items()}
    definition = Tokenizer.from_file(folder).to_json()
    backend = tokenizers.Tokenizer.from_str(definition)
    # An export of ours was trained with its tokenizer as it stands.
    is_ours = "jaxtrain_seq_len" in model or OWN_KEYS in stored
    if model.get("model_type") == "qwen2" and not is_ours and not splits_as_qwen(definition):
        logger.warning(
            "%s is a qwen2 model, so text is split by Qwen's rules, as in transformers, and not by "
            "those of its tokenizer.json.",
            folder,
        )
        split_as_qwen(backend)
    _add_listed_tokens(backend, stored, model.get("vocab_size"), folder)

    settings: dict[str, Any] = {
        name: _text(stored[name]) for name in _SPECIAL_TOKENS if stored.get(name)
    }
    if (template := _chat_template(folder, stored)) and template != stored.get(_STAND_IN):
        settings["chat_template"] = template
    settings |= {key: stored[key] for key in stored.get(OWN_KEYS, ()) if key not in settings}
    tokenizer = Tokenizer(backend.to_str(), settings)

    named = generation.get("eos_token_id", [])
    ends = [*(named if isinstance(named, list) else [named]), *stored.get("stop_ids", ())]
    # A config may keep its class's default id, which a small vocabulary lacks.
    ends = [id_ for id_ in dict.fromkeys(ends) if id_ >= 0 and backend.id_to_token(id_)]
    if not ends or ends == [tokenizer.eot_id]:
        return tokenizer
    if "eos_token" not in settings and tokenizer.eot_id not in ends:
        settings["eos_token"] = backend.id_to_token(ends[0])
    return Tokenizer(tokenizer.to_json(), settings | {"stop_ids": ends})


def _add_listed_tokens(
    backend: tokenizers.Tokenizer, stored: Mapping[str, Any], vocab_size: int | None, folder: Path
) -> None:
    """Adds the tokens that the settings have and `tokenizer.json` lacks, in their order."""
    numbered = sorted(stored["added_tokens_decoder"].items(), key=lambda item: int(item[0]))
    special = [stored[name] for name in _SPECIAL_TOKENS + _OTHER_TOKENS if stored.get(name)]
    for name in _TOKEN_LISTS:
        listed = stored.get(name) or []
        special += listed.values() if isinstance(listed, dict) else listed
    special_texts = set(map(_text, special))
    known = {token.content for token in backend.get_added_tokens_decoder().values()}
    size, unusable = backend.get_vocab_size(), []
    for token in [*(token for _, token in numbered), *special]:
        if (text := _text(token)) in known:
            continue
        known.add(text)
        if backend.token_to_id(text) is None:
            size += 1
            if vocab_size and size > vocab_size:
                unusable.append(text)
                continue
        given = token if isinstance(token, dict) else {}
        options = {key: given[key] for key in _TOKEN_OPTIONS if key in given}
        if text in special_texts:
            options["special"] = True
        backend.add_tokens([tokenizers.AddedToken(text, **options)])
    if unusable:
        logger.warning(
            "%s lists tokens that its model has no embedding for, so they are read as plain text: "
            "%.200s",
            *(folder, unusable),
        )


def _text(token: str | dict[str, Any]) -> str:
    return token["content"] if isinstance(token, dict) else token


def _chat_template(folder: Path, stored: Mapping[str, Any]) -> str | None:
    if of_processor := hub.read_json(folder / "chat_template.json").get("chat_template"):
        return of_processor
    if (file := folder / "chat_template.jinja").is_file():
        return file.read_text("utf-8", "replace")
    template = stored.get("chat_template")
    if isinstance(template, list):
        return next((t.get("template") for t in template if t.get("name") == "default"), None)
    return template
