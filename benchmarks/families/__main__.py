"""python -m benchmarks.families parity|plan|speed NAME [ARGUMENT ...]

parity  compares logits with those of `transformers`, at the published widths and a small depth.
plan    is `jaxtrain inspect` with `configs/finetune_7b.yaml` and the whole published shape.
speed   is `jaxtrain benchmark` of LoRA on a small model of that family.

Further arguments go to those commands.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.families.published import PUBLISHED, shallow
from jaxtrain.data.tokenizer.vocabulary import byte_tokenizer

CONFIGS = Path(__file__).parents[2] / "configs"
SMALL = {
    "hidden_size": 384, "intermediate_size": 1024, "num_attention_heads": 6, "head_dim": 64,
    "num_key_value_heads": 2, "vocab_size": 8192, "vocab_size_per_layer_input": 8192,
    "global_head_dim": 128, "hidden_size_per_layer_input": 64, "sliding_window": 128,
    "linear_num_key_heads": 4, "linear_num_value_heads": 4, "linear_key_head_dim": 64,
    "linear_value_head_dim": 64,
}  # fmt: skip


def write_folder(folder: Path, config: dict[str, Any], *, weights: bool) -> Any:
    """Gives the model of `transformers`, if weights are wanted. Its norms are moved too."""
    model = None
    if weights:
        import torch
        import transformers

        torch.manual_seed(0)
        settings = transformers.AutoConfig.for_model(**json.loads(json.dumps(config)))
        model = transformers.AutoModelForCausalLM.from_config(settings).eval()
        for tensor in model.state_dict().values():
            if tensor.ndim == 1:
                tensor += 0.1 * torch.randn_like(tensor)
        model.save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer.json").write_text(byte_tokenizer().to_json(), encoding="utf-8")
    return model


def parity(name: str, folder: Path) -> int:
    """Fails past 1e-4, unless float32 leaves `transformers` as far from the exact logits."""
    import jax
    import torch

    import jaxtrain

    config = shallow(name)
    model = write_folder(folder, config, weights=True)
    tokens = np.random.default_rng(0).integers(0, config["vocab_size"], (1, 576))
    logits = torch.no_grad(lambda: model(torch.tensor(tokens), logits_to_keep=16).logits.numpy())
    expected = logits()
    found = jax.jit(lambda ours: ours.logits(ours.hidden(tokens)[:, -16:]))(jaxtrain.load(folder))
    gap = np.abs(found - expected).max()
    print(f"{name}: the last 16 of 576 positions differ by {gap:.1e}, of {expected.std():.2f}")
    if gap < 1e-4:
        return 0
    # Its norms and rotary angles ask for float32, whatever the model's dtype.
    torch.Tensor.float, torch.float = torch.Tensor.double, torch.double
    model.double()
    exact = logits()
    ours, theirs = (np.abs(each - exact).max() for each in (found, expected))
    print(f"From the logits in float64: jaxtrain {ours:.1e}, transformers {theirs:.1e}")
    return int(not ours < 1.25 * theirs)


def plan(name: str, folder: Path, arguments: list[str]) -> int:
    write_folder(folder, PUBLISHED[name], weights=False)
    records = ({"prompt": f"{n} " * 20, "completion": f"{-n} " * 20} for n in range(3000))
    (data := folder / "records.jsonl").write_text("\n".join(map(json.dumps, records)))
    job = "--config", CONFIGS / "finetune_7b.yaml", "--data", data, "data.pack=true"
    return _command("inspect", folder, *job, *arguments)


def speed(name: str, folder: Path, arguments: list[str]) -> int:
    config = shallow(name)
    config |= {key: value for key, value in SMALL.items() if key in config}
    repeats = 4 // config["num_hidden_layers"]
    config |= {k: config[k] * repeats for k in ("num_hidden_layers", "layer_types") if k in config}
    write_folder(folder, config, weights=True)
    tokens = (np.random.default_rng(0).zipf(1.3, 1_000_000) - 1) % 256  # Its tokenizer has bytes.
    np.save(data := folder / "tokens.npy", tokens.astype("u2"))
    job = "--data", data, "model.lora={}", "data={batch_size: 2, seq_len: 512}"
    return _command("benchmark", folder, *job, "--out", folder / "results", *arguments)


def _command(command: str, folder: Path, *arguments: object) -> int:
    where = f"model.pretrained={folder}", f"run_dir={folder / 'run'}"
    words = [sys.executable, "-m", "jaxtrain.main", command, *where, *map(str, arguments)]
    return subprocess.run(words, check=False).returncode


if __name__ == "__main__":
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("job", choices=["parity", "plan", "speed"])
    parser.add_argument("name", choices=PUBLISHED)
    parser.add_argument("arguments", nargs=argparse.REMAINDER)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if given.job == "parity":
            sys.exit(parity(given.name, Path(scratch)))
        sys.exit(
            {"plan": plan, "speed": speed}[given.job](given.name, Path(scratch), given.arguments)
        )
