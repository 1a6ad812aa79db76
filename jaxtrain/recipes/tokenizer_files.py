"""Reads the tokenizer of a run, or of a model's folder as `transformers` does."""

from pathlib import Path

from jaxtrain.data.tokenizer.tokenizer import Tokenizer
from jaxtrain.models.pretrained import hub
from jaxtrain.training.run_folder import is_run

_SPECIAL_TOKENS = ("bos_token", "eos_token", "pad_token", "unk_token")


def tokenizer_in(folder: str | Path) -> Tokenizer | None:
    """The tokenizer of a run or a model's folder, with its special tokens and chat template."""
    folder = Path(folder)
    if not (folder / "tokenizer.json").exists():
        return None
    stored = hub.read_json(folder / "tokenizer_config.json")
    if is_run(folder):
        return Tokenizer.from_file(folder, stored)
    settings = {name: stored[name] for name in _SPECIAL_TOKENS if stored.get(name)}
    settings = {k: v.get("content") if isinstance(v, dict) else v for k, v in settings.items()}
    template = stored.get("chat_template")
    if (file := folder / "chat_template.jinja").is_file():
        template = file.read_text("utf-8", "replace")
    elif isinstance(template, list):
        template = next((t.get("template") for t in template if t.get("name") == "default"), None)
    if template:
        settings["chat_template"] = template
    ends = stored.get("stop_ids") or hub.read_json(folder / "generation_config.json").get(
        "eos_token_id"
    )
    if isinstance(ends, list) and len(ends) > 1:
        settings["stop_ids"] = ends
    return Tokenizer.from_file(folder, settings)
