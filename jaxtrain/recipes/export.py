"""Writes a language model as a folder that `transformers` opens."""

import json
import tempfile
from pathlib import Path

from jaxtrain.config.schema import Config
from jaxtrain.data.tokenizer.tokenizer import Tokenizer
from jaxtrain.errors import ConfigError
from jaxtrain.models.pretrained.hub_weights import write_folder
from jaxtrain.models.weights import Weights
from jaxtrain.recipes.pretrained import tokenizer_in


def check_target(out: Path) -> None:
    """Refuses a folder that holds anything: old shards would be read along with the new."""
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise ConfigError(
            f"--out {out} exists and is not an empty folder. Choose another, or remove it."
        )


def export(config: Config, weights: Weights, out: Path, dtype: str) -> str:
    """Fills the new folder `out`, all at once or not at all. Gives the model's family."""
    check_target(out)
    tokenizer = tokenizer_in(config.run_dir)
    ids = _special_ids(tokenizer)
    own = {"jaxtrain_seq_len": config.data.seq_len, "jaxtrain_format": config.samples.format}
    out = out.resolve()
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=out.parent, prefix=".exporting-") as scratch:
            (folder := Path(scratch, "model")).mkdir()
            family = write_folder(folder, weights, dtype, {**ids, **own})
            files = {"generation_config.json": json.dumps(ids, indent=2)}
            if tokenizer:
                files |= _tokenizer_files(tokenizer, weights.shape.max_len)
            for name, text in files.items():
                (folder / name).write_text(text, encoding="utf-8")
            folder.replace(out)
    except OSError as error:
        raise ConfigError(f"--out {out} cannot be written: {error}") from None
    return family


def _special_ids(tokenizer: Tokenizer | None) -> dict[str, int | list[int] | None]:
    # Written even when null, or `transformers` would assume its own models' ids.
    if tokenizer is None:
        return dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"))
    stops, start = tokenizer.stop_ids, tokenizer.encode(tokenizer.settings.get("bos_token", ""))
    return {
        "bos_token_id": start[0] if start else tokenizer.eot_id,
        "eos_token_id": stops if stops[1:] else tokenizer.eot_id,
        "pad_token_id": None,
    }


def _tokenizer_files(tokenizer: Tokenizer, max_len: int) -> dict[str, str]:
    end = None if tokenizer.eot_id is None else tokenizer.decode([tokenizer.eot_id])
    settings = {
        # The generic class takes tokenizer.json as it is; a model's own class may rebuild it.
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_input_names": ["input_ids", "attention_mask"],
        "model_max_length": max_len,
        "clean_up_tokenization_spaces": False,
        "eos_token": end,
        "pad_token": end,
        **tokenizer.settings,
    }
    return {**tokenizer.files(), "tokenizer_config.json": json.dumps(settings, indent=2)}
