"""Which tokenizer a run uses: its own, that of `model.pretrained`, a named one, or a new one."""

from collections.abc import Callable
from pathlib import Path

from jaxtrain.config.changes import refusal
from jaxtrain.config.schema import Config
from jaxtrain.data.tokenizer.tokenizer import Tokenizer
from jaxtrain.errors import ConfigError
from jaxtrain.models.pretrained import hub
from jaxtrain.recipes.origins import has_own_weights, pretrained_folder
from jaxtrain.training.run_folder import is_run

_SPECIAL_TOKENS = ("bos_token", "eos_token", "pad_token", "unk_token")


def choose_tokenizer(config: Config, train: Callable[[], Tokenizer | None]) -> Tokenizer | None:
    """The one that the run's first weights need, or else `tokenizer.path`, or else `train()`."""
    path = config.tokenizer.path
    named: Tokenizer | None
    if has_own_weights(config) and (own := tokenizer_in(config.run_dir)):
        # A run keeps its own copy, so the named file need not outlive the first start.
        if path and config.purpose == "train" and Path(path).exists():
            named = Tokenizer.from_file(path)
            if named.to_json() != own.to_json():
                raise refusal(config.run_dir, ["tokenizer.path: it is not the run's tokenizer"])
        return own
    named = Tokenizer.from_file(path) if path else None
    if (folder := pretrained_folder(config)) is None:
        return named or train()
    source, theirs = config.model.pretrained, tokenizer_in(folder)
    if theirs and named and named.to_json() != theirs.to_json():
        raise ConfigError(
            f"tokenizer.path is not the tokenizer that {source} was trained with. Leave it out: "
            "model.pretrained brings its own."
        )
    if not (theirs or named or is_run(folder)):
        raise ConfigError(f"model.pretrained ({source}) has no tokenizer.json. Set tokenizer.path.")
    return theirs or named or train()


def tokenizer_in(folder: str | Path) -> Tokenizer | None:
    """The tokenizer of a run or a model's folder, with its special tokens and chat template."""
    folder = Path(folder)
    if not (folder / "tokenizer.json").exists():
        return None
    stored = hub.read_json(folder / "tokenizer_config.json")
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
