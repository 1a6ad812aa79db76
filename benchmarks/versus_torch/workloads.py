"""What is timed: a shipped config, a few overrides, and generated data of the right shape."""

import dataclasses
from pathlib import Path

import numpy as np

CONFIGS = Path(__file__).parents[2] / "configs"


@dataclasses.dataclass(frozen=True)
class Workload:
    """`vocabulary` is 0 for diffusion. A side takes `turn` steps each time that it is timed."""

    title: str
    config: str
    vocabulary: int
    batch_size: int
    length: int
    turn: int
    rounds: int
    check_steps: int = 20
    overrides: tuple[str, ...] = ()

    @property
    def steps(self) -> int:
        """Enough for a first step, a turn of warm-up and the rounds."""
        return max(self.check_steps, 1 + self.turn * (1 + self.rounds))

    def write_data(self, folder: Path) -> Path:
        """Data with some structure, so that the loss falls, and enough that no epoch ends."""
        rng, rows = np.random.default_rng(0), int(1.3 * self.batch_size * (self.steps + 10))
        if self.vocabulary:
            tokens = (rng.zipf(1.3, rows * self.length) - 1) % self.vocabulary
            np.save(path := folder / "tokens.npy", tokens.astype(np.uint16))
            return path
        text = rng.standard_normal((rows, self.length, 64), np.float32)
        latents = rng.standard_normal((rows, 16, 16, 4), np.float32) / 2 + text[:, None, :1, :4]
        mask = np.arange(self.length) < rng.integers(1, self.length + 1, (rows, 1))
        (path := folder / "latents").mkdir()
        for name, array in {"latents": latents, "text_embeddings": text, "text_mask": mask}.items():
            np.save(path / f"{name}.npy", array)
        return path

    def arguments(self, data: Path, run_dir: Path) -> list[str]:
        """The command line of `jaxtrain train`."""
        sizes = [f"model.vocab_size={self.vocabulary}", f"data.seq_len={self.length}"]
        return [
            *("--config", str(CONFIGS / self.config), "--data", str(data), f"run_dir={run_dir}"),
            *(sizes if self.vocabulary else []),
            *(f"data.batch_size={self.batch_size}", "data.val_fraction=0.1"),
            *("optimizer.schedule=constant", "optimizer.warmup_steps=0"),
            *(f"train.steps={self.steps + 1}", f"train.log_every={min(self.turn, 50)}"),
            # What comes every few hundred steps is left out on all sides.
            *("train.eval_every=0", "checkpoint.every=0", "samples.every=0"),
            *self.overrides,
        ]


_TINY = ("model.d_model=16", "model.num_layers=1", "model.d_ff=16")

WORKLOADS = {
    "novel": Workload("Novel model, 4 x 512", "novel.yaml", 8000, 4, 512, 4, 15),
    "long": Workload("Novel model, 4 x 4,096", "novel.yaml", 8000, 4, 4096, 1, 5, check_steps=4),
    "char": Workload("nanoGPT's CPU shape, 12 x 64", "shakespeare_char.yaml", 65, 12, 64, 25, 15),
    "diffusion": Workload(
        "Diffusion transformer, 32 x 80", "latent_diffusion.yaml", 0, 32, 16, 5, 15
    ),
    "gpt2": Workload(
        "GPT-2 124M, 16 x 1,024",
        *("gpt2_124m.yaml", 50304, 16, 1024, 10, 7),
        check_steps=8,
        overrides=("train.accumulation=1", "optimizer.lr=1e-4"),
    ),
    "novel_gpu": Workload("Novel model, 4 x 512", "novel.yaml", 8000, 4, 512, 100, 7),
    "tiny": Workload("Tiny, 4 x 16", "novel.yaml", 50, 4, 16, 2, 2, 5, _TINY),
}
DEFAULTS = {"cpu": ("novel", "long", "char", "diffusion"), "gpu": ("gpt2", "novel_gpu")}
