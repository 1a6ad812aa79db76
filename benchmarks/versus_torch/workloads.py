"""The fixed workloads, whose data may be generated."""

import dataclasses
from collections.abc import Callable
from pathlib import Path

import numpy as np

from jaxtrain.config.schema import Config
from jaxtrain.config.sources import task_name
from jaxtrain.tools.benchmark.workload import Workload

CONFIGS = Path(__file__).parents[2] / "configs"


@dataclasses.dataclass(frozen=True)
class Fixed:
    """A workload that still lacks its data.

    Attributes:
        generate: `generate(config, rows, folder)` writes data, and gives its path.
        fields: the `fields` of the task, for data that is given.
    """

    workload: Workload
    generate: Callable[[Config, int, Path], Path] | None = None
    fields: str | None = None

    def with_data(self, given: str | None, folder: Path) -> Workload:
        """Generated data goes to `folder`, and is enough that no epoch ends."""
        workload = self.workload
        if self.generate is None:
            task = f"data.tasks.{task_name(str(given))}"
            data, more = given, [f"{task}.fields={self.fields}"] if self.fields else []
        else:
            config = workload.read_config()
            rows = int(1.3 * config.data.batch_size * (workload.steps + 10))
            data, more = str(self.generate(config, rows, folder)), ["data.val_fraction=0.1"]
        return dataclasses.replace(workload, data=data, overrides=(*more, *workload.overrides))


def write_tokens(config: Config, rows: int, folder: Path) -> Path:
    """Tokens as unevenly frequent as words, so that the loss falls."""
    vocabulary = config.model.vocab_size
    tokens = (np.random.default_rng(0).zipf(1.3, rows * config.data.seq_len) - 1) % vocabulary
    np.save(path := folder / "tokens.npy", tokens.astype("u2" if vocabulary <= 2**16 else "u4"))
    return path


def write_latents(config: Config, rows: int, folder: Path) -> Path:
    """Latents of 16 x 16 x 4 that depend on their texts, of up to 16 positions."""
    rng = np.random.default_rng(0)
    text = rng.standard_normal((rows, 16, 64), np.float32)
    latents = rng.standard_normal((rows, 16, 16, 4), np.float32) / 2 + text[:, None, :1, :4]
    mask = np.arange(16) < rng.integers(1, 17, (rows, 1))
    (path := folder / "latents").mkdir()
    for name, array in {"latents": latents, "text_embeddings": text, "text_mask": mask}.items():
        np.save(path / f"{name}.npy", array)
    return path


def _on_tokens(
    title: str,
    config: str,
    shape: tuple[int, int, int],
    *overrides: str,
    turn: int,
    rounds: int = 15,
    check_steps: int = 20,
    hand_written: bool = True,
) -> Fixed:
    """A language model on generated tokens. `shape` is rows, length and vocabulary."""
    rows, length, vocabulary = shape
    sizes = (f"data.batch_size={rows}", f"data.seq_len={length}", f"model.vocab_size={vocabulary}")
    workload = Workload(
        f"{title}, {rows} x {length:,}",
        str(CONFIGS / config),
        overrides=(*sizes, *overrides),
        turn=turn,
        rounds=rounds,
        check_steps=check_steps,
        hand_written=hand_written,
    )
    return Fixed(workload, write_tokens)


def _with_lora(title: str, padded: bool = False) -> Workload:
    config = str(CONFIGS / "finetune_lora.yaml")
    return Workload(
        title,
        config,
        overrides=("data.seq_len=256",),
        turn=1,
        rounds=5,
        check_steps=4,
        padded=padded,
    )


_TINY = ("model.d_model=16", "model.num_layers=1", "model.d_ff=16")
_DEFAULT_BLOCKS = (
    *("model.dropout=0", "model.positions=rotary", "model.norm=rmsnorm", "model.d_ff=null"),
    *("model.activation=swiglu", "model.bias=false", "model.tie_embeddings=true"),
)
_LLAMA_1B = (
    *("model.pretrained=null", "model.d_model=2048", "model.num_layers=16", "model.d_ff=8192"),
    *("model.num_heads=32", "model.num_kv_heads=8", "model.rope_theta=500000"),
)

WORKLOADS = {
    "novel": _on_tokens("Novel model", "novel.yaml", (4, 512, 8000), turn=4),
    "plain": _on_tokens("Default model", "novel.yaml", (4, 512, 8000), *_DEFAULT_BLOCKS, turn=4),
    "long": _on_tokens(
        "Novel model", "novel.yaml", (4, 4096, 8000), turn=1, rounds=5, check_steps=4
    ),
    "char": _on_tokens("nanoGPT's CPU shape", "shakespeare_char.yaml", (12, 64, 65), turn=25),
    "diffusion": Fixed(
        Workload(
            "Diffusion transformer, 32 x 80",
            str(CONFIGS / "latent_diffusion.yaml"),
            overrides=("data.batch_size=32",),
            turn=5,
            rounds=15,
            check_steps=20,
        ),
        write_latents,
    ),
    "lora": Fixed(_with_lora("SmolLM2-135M with LoRA")),
    "lora_short": Fixed(
        _with_lora("SmolLM2-135M with LoRA, short records", padded=True),
        fields="{prompt: text, completion: category}",
    ),
    "gpt2": _on_tokens(
        *("GPT-2 124M", "gpt2_124m.yaml", (16, 1024, 50304)),
        *("train.accumulation=1", "optimizer.lr=1e-4"),
        turn=10,
        rounds=7,
        check_steps=8,
    ),
    "lora_1b": _on_tokens(
        *("A 1B Llama with LoRA", "finetune_lora.yaml", (4, 1024, 128256)),
        *(*_LLAMA_1B, "model.frozen_dtype=bfloat16", "optimizer.lr=1e-4"),
        turn=10,
        rounds=7,
        check_steps=8,
        hand_written=False,
    ),
    "novel_gpu": _on_tokens("Novel model", "novel.yaml", (4, 512, 8000), turn=100, rounds=7),
    "tiny": _on_tokens("Tiny", "novel.yaml", (4, 16, 50), *_TINY, turn=2, rounds=2, check_steps=5),
}
DEFAULTS = {
    "cpu": ("plain", "novel", "long", "char", "diffusion"),
    "gpu": ("gpt2", "lora_1b", "novel_gpu"),
}
