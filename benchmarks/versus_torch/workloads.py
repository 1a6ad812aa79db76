"""What is timed: a config, a few overrides, and its data, which may be generated."""

import dataclasses
from collections.abc import Callable
from pathlib import Path

import numpy as np

from jaxtrain.config.schema import Config
from jaxtrain.config.sources import read_settings, resolve, task_name

CONFIGS = Path(__file__).parents[2] / "configs"


@dataclasses.dataclass(frozen=True)
class Workload:
    """A config to train on every side.

    Attributes:
        turn: the steps that a side takes each time that it is timed.
        check_steps: the length of the loss curves that are compared.
        data: replaces the config's data, as `jaxtrain --data` does.
        fields: the `fields` of the task that `data` makes.
        generate: `generate(config, rows, folder)` writes data, and gives its path.
        padded: PyTorch gets each record of a batch as a row, padded to the longest.
    """

    title: str
    config: Path
    overrides: tuple[str, ...] = ()
    turn: int = 1
    rounds: int = 5
    check_steps: int = 4
    data: Path | None = None
    fields: str | None = None
    generate: Callable[[Config, int, Path], Path] | None = None
    padded: bool = False

    @property
    def steps(self) -> int:
        """Enough for the check, a turn of warm-up and the rounds."""
        return self.check_steps + self.turn * (1 + self.rounds)

    def read_config(self) -> Config:
        """The config as it is written, before a recipe works anything out."""
        data = self.data and str(self.data)
        return resolve(read_settings(str(self.config), data, self.overrides))

    def with_data(self, folder: Path) -> "Workload":
        """With its generated data written to `folder`: enough that no epoch ends."""
        if self.generate is None:
            return self
        config = self.read_config()
        rows = int(1.3 * config.data.batch_size * (self.steps + 10))
        overrides = ("data.val_fraction=0.1", *self.overrides)
        return dataclasses.replace(
            self, data=self.generate(config, rows, folder), overrides=overrides
        )

    def arguments(self, run_dir: Path) -> list[str]:
        """The command line of `jaxtrain train`."""
        task = f"data.tasks.{task_name(str(self.data))}"
        return [
            *("--config", str(self.config)),
            *(("--data", str(self.data)) if self.data else ()),
            *((f"{task}.fields={self.fields}",) if self.fields else ()),
            *self.overrides,
            f"run_dir={run_dir}",
            *("optimizer.schedule=constant", "optimizer.warmup_steps=0", "train.epochs=null"),
            *(f"train.steps={self.steps + 1}", f"train.log_every={min(self.turn, 50)}"),
            # What comes every few hundred steps is left out on all sides.
            *("train.eval_every=0", "samples.every=0"),
            *("checkpoint.every=0", "checkpoint.every_minutes=0"),
        ]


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
) -> Workload:
    """A language model on generated tokens. `shape` is rows, length and vocabulary."""
    rows, length, vocabulary = shape
    sizes = (f"data.batch_size={rows}", f"data.seq_len={length}", f"model.vocab_size={vocabulary}")
    return Workload(
        f"{title}, {rows} x {length:,}",
        CONFIGS / config,
        (*sizes, *overrides),
        turn,
        rounds,
        check_steps,
        generate=write_tokens,
    )


_TINY = ("model.d_model=16", "model.num_layers=1", "model.d_ff=16")
_LLAMA_1B = (
    *("model.pretrained=null", "model.d_model=2048", "model.num_layers=16", "model.d_ff=8192"),
    *("model.num_heads=32", "model.num_kv_heads=8", "model.rope_theta=500000"),
)

WORKLOADS = {
    "novel": _on_tokens("Novel model", "novel.yaml", (4, 512, 8000), turn=4),
    "long": _on_tokens(
        "Novel model", "novel.yaml", (4, 4096, 8000), turn=1, rounds=5, check_steps=4
    ),
    "char": _on_tokens("nanoGPT's CPU shape", "shakespeare_char.yaml", (12, 64, 65), turn=25),
    "diffusion": Workload(
        "Diffusion transformer, 32 x 80",
        CONFIGS / "latent_diffusion.yaml",
        ("data.batch_size=32",),
        turn=5,
        rounds=15,
        check_steps=20,
        generate=write_latents,
    ),
    "lora": Workload("SmolLM2-135M with LoRA", CONFIGS / "finetune_lora.yaml"),
    "lora_short": Workload(
        "SmolLM2-135M with LoRA, short records",
        CONFIGS / "finetune_lora.yaml",
        fields="{prompt: text, completion: category}",
        padded=True,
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
    ),
    "novel_gpu": _on_tokens("Novel model", "novel.yaml", (4, 512, 8000), turn=100, rounds=7),
    "tiny": _on_tokens("Tiny", "novel.yaml", (4, 16, 50), *_TINY, turn=2, rounds=2, check_steps=5),
}
DEFAULTS = {"cpu": ("novel", "long", "char", "diffusion"), "gpu": ("gpt2", "lora_1b", "novel_gpu")}
