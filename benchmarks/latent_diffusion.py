"""Latent diffusion from PNGs to PNGs: Fashion-MNIST, an autoencoder trained here, and T5-small.

    python -m benchmarks.latent_diffusion WORK_DIR [--kills] [key=value ...]

It needs the `encoders` extra, scikit-learn and Debian's dataset-fashion-mnist. The classifier that
judges the samples learns from real pictures that no other model sees. A second call reuses
WORK_DIR. With `--kills`, a short run is killed while it encodes and while it trains instead, and is
compared with an unbroken one.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np

import jaxtrain
from benchmarks.diffusion_quality import (
    CLOTHES,
    ROOT,
    SAMPLES_A_CLASS,
    fashion,
    report,
    run,
    save_folder,
)

PROMPTS = [f"a photo of a {name}".replace("a a", "an a") for name in CLOTHES.split(",")]
PICTURES, AUTOENCODER_STEPS = 10_000, 500


def train_autoencoder(images: np.ndarray, folder: Path) -> None:
    """From 28 x 28 grey pixels to 7 x 7 x 4 latents, whose scale and shift are then measured."""
    import diffusers
    import torch

    torch.manual_seed(0)
    model = diffusers.AutoencoderKL(
        in_channels=1,
        out_channels=1,
        block_out_channels=(8, 16, 32),
        down_block_types=("DownEncoderBlock2D",) * 3,
        up_block_types=("UpDecoderBlock2D",) * 3,
        norm_num_groups=4,
        sample_size=28,
        mid_block_add_attention=False,
    )
    pictures = torch.tensor(images)[:, None] / 127.5 - 1
    optimizer = torch.optim.Adam(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 4e-3, AUTOENCODER_STEPS)
    for _ in range(AUTOENCODER_STEPS):
        batch = pictures[torch.randint(len(pictures), (16,))]
        posterior = model.encode(batch).latent_dist
        error = (model.decode(posterior.sample()).sample - batch).abs().mean()
        optimizer.zero_grad()
        (error + 2e-5 * posterior.kl().mean()).backward()
        optimizer.step()
        schedule.step()
    with torch.no_grad():
        latents = model.encode(pictures[:500]).latent_dist.sample()
    model.register_to_config(
        shift_factor=float(latents.mean()), scaling_factor=float(1 / latents.std())
    )
    model.save_pretrained(folder)
    print(f"The autoencoder's last mean error: {error.item() * 127.5:.1f} of 255", flush=True)


def kill_when(command: list[str], work: Path, cache: str, is_due: Callable[[], bool]) -> None:
    """Runs a command with the cache `work / cache`, until it ends or is due to be killed."""
    environment = os.environ | {"JAXTRAIN_CACHE": str(work / cache), "PYTHONPATH": str(ROOT)}
    with subprocess.Popen(command, cwd=work, env=environment) as process:
        while process.poll() is None and not is_due():
            time.sleep(0.02)
        process.kill()
    print(f"Exit status {process.returncode}", flush=True)


def survives_kills(work: Path, job: list[str]) -> bool:
    command = [sys.executable, "-m", "jaxtrain.main", *job, "train.steps=60", "samples.every=0"]
    command += ["checkpoint.every=20", "data.flip=true"]
    kill_when([*command, "run_dir=unbroken"], work, "cache-a", lambda: False)
    for is_due in (
        lambda: len(list(work.glob("cache-b/encoded/*/values"))) > 4,
        lambda: (work / "killed/checkpoints/20/checkpoint.json").exists(),
        lambda: False,
    ):
        kill_when([*command, "run_dir=killed"], work, "cache-b", is_due)
    models = (jax.tree.leaves(jaxtrain.load(work / name)) for name in ("unbroken", "killed"))
    is_same = all(np.array_equal(a, b) for a, b in zip(*models, strict=True))
    print(f"The killed run has the unbroken run's weights, bit for bit: {is_same}")
    return is_same


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path)
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    parser.add_argument("--kills", action="store_true")
    parser.add_argument("--fashion-dir", type=Path, default="/usr/share/datasets/fashion-mnist")
    arguments = parser.parse_intermixed_args()
    work = arguments.work.resolve()
    work.mkdir(parents=True, exist_ok=True)
    (images, labels), unseen = fashion(arguments.fashion_dir)
    images, labels = images[:PICTURES], labels[:PICTURES]
    if not (work / "pictures").exists():
        save_folder(work / "pictures", images, [PROMPTS[label] for label in labels])
    if not (work / "vae").exists():
        train_autoencoder(images, work / "vae")

    job = [f"--config={ROOT / 'configs/latent_diffusion.yaml'}", "--data=pictures", "run_dir=run"]
    job += ["diffusion.autoencoder=vae", "diffusion.text_encoder=google-t5/t5-small"]
    job += ["model={d_model: 64, num_heads: 2, num_layers: 3}", "data.val_fraction=0.02"]
    job += ["optimizer={name: muon, lr: 5e-3}", "train.steps=1000", "samples.guidance_scale=3"]
    job += [f"samples.prompts={json.dumps(PROMPTS)}", *arguments.overrides]
    if arguments.kills:
        sys.exit(not survives_kills(work, job))
    run(work, "train", *job)
    run(work, "export", "run", "--out=export")
    run(work, "generate", "export", "--out=drawn", f"--num-samples={SAMPLES_A_CLASS}")
    report(work, CLOTHES.split(","), (images, labels), unseen)


if __name__ == "__main__":
    main()
