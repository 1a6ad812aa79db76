"""Trains a diffusion model with the command line, and has a classifier judge its samples.

    python benchmarks/diffusion_quality.py digits|digits-latent|fashion WORK_DIR [key=value ...]

It needs scikit-learn, and for `fashion` Debian's dataset-fashion-mnist. The classifier learns from
real images that the diffusion model never sees. A second call reuses WORK_DIR's data and run.
"""

import argparse
import gzip
import json
import os
import subprocess
import sys
import time
import zlib
from pathlib import Path

import numpy as np
from PIL import Image

from jaxtrain.training.callbacks.sample_grid import captioned_grid

ROOT = Path(__file__).resolve().parent.parent
DIGITS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
CLOTHES = "t-shirt,trouser,pullover,dress,coat,sandal,shirt,sneaker,bag,ankle boot"
SMALL = "model.d_model=64 model.num_heads=2 model.num_layers=2 data.batch_size=64 train.steps=400"
SETTINGS = {
    "digits": f"{SMALL} data.image_size=8",
    "digits-latent": f"{SMALL} optimizer.name=muon optimizer.lr=5e-3",
    "fashion": "data.image_size=28 train.steps=1500",
}
SAMPLES_A_CLASS = 30
LATENT_SHAPE = (2, 4, 4)

Labelled = tuple[np.ndarray, np.ndarray]


def digits() -> tuple[Labelled, Labelled]:
    """Images and labels for the diffusion model, and others for the classifier."""
    from sklearn.datasets import load_digits

    data = load_digits()
    order = np.random.default_rng(0).permutation(len(data.target))
    images, labels = np.rint(data.images[order] * 255 / 16).astype(np.uint8), data.target[order]
    return (images[:1200], labels[:1200]), (images[1200:], labels[1200:])


def fashion(folder: Path) -> tuple[Labelled, Labelled]:
    """The first 20,000 training images, and the 10,000 test images."""

    def read(part: str, count: int) -> Labelled:
        images = gzip.decompress((folder / f"{part}-images-idx3-ubyte.gz").read_bytes())
        labels = gzip.decompress((folder / f"{part}-labels-idx1-ubyte.gz").read_bytes())
        pixels = np.frombuffer(images, np.uint8, offset=16).reshape(-1, 28, 28)
        return pixels[:count], np.frombuffer(labels, np.uint8, offset=8)[:count]

    return read("train", 20_000), read("t10k", 10_000)


def save_folder(folder: Path, images: np.ndarray, captions: list[str]) -> None:
    folder.mkdir()
    lines = []
    for number, (image, caption) in enumerate(zip(images, captions, strict=True)):
        Image.fromarray(image).save(folder / f"{number}.png")
        lines.append(json.dumps({"file_name": f"{number}.png", "text": caption}) + "\n")
    (folder / "metadata.jsonl").write_text("".join(lines), encoding="utf-8")


def save_latents(file: Path, images: np.ndarray, captions: list[str]) -> None:
    """The autoencoder is a projection on 32 principal components."""
    from sklearn.decomposition import PCA

    flat = images.reshape(len(images), -1) / 127.5 - 1
    pca = PCA(int(np.prod(LATENT_SHAPE)), random_state=0).fit(flat)
    np.savez(file.with_name("pca.npz"), components=pca.components_, mean=pca.mean_)
    latents = pca.transform(flat).reshape(-1, *LATENT_SHAPE).astype(np.float32)
    np.savez(file, latents=latents, text_embeddings=encode(captions))


def encode(prompts: list[str]) -> np.ndarray:
    """The text encoder: a fixed random vector for each word."""
    seeds = [[zlib.crc32(word.encode()) for word in prompt.split()] for prompt in prompts]
    vectors = [[np.random.default_rng(seed).normal(size=24) for seed in row] for row in seeds]
    return np.array(vectors, np.float32)


def decode(latents: np.ndarray) -> np.ndarray:
    """The decoder. Commands run in the work folder."""
    with np.load("pca.npz") as pca:
        flat = latents.reshape(len(latents), -1) @ pca["components"] + pca["mean"]
    return flat.reshape(-1, 8, 8)


def run(work: Path, *arguments: str) -> None:
    """Runs a jaxtrain command, and prints what it took."""
    start, before = time.perf_counter(), sum(os.times()[2:4])
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    command = [sys.executable, "-m", "jaxtrain.main", *arguments]
    subprocess.run(command, cwd=work, env=environment, check=True, stdout=subprocess.DEVNULL)
    wall, cpu = time.perf_counter() - start, sum(os.times()[2:4]) - before
    print(f"{arguments[0]}: {wall:.0f} s of wall time, {cpu:.0f} s of CPU time", flush=True)


def judge(samples: Labelled, trained_on: Labelled, unseen: Labelled) -> dict[str, float]:
    """Accuracy, and two distances as shares of what real unseen images give."""
    from sklearn.decomposition import PCA
    from sklearn.metrics import pairwise_distances
    from sklearn.pipeline import make_pipeline
    from sklearn.svm import SVC

    (made, wanted), (train, train_labels), (real, labels) = (
        (images.reshape(len(images), -1).astype(np.float32) / 255, classes)
        for images, classes in (samples, trained_on, unseen)
    )
    classifier = make_pipeline(PCA(50, random_state=0), SVC(C=10)).fit(real, labels)

    def spread(images: np.ndarray, classes: np.ndarray) -> float:
        return float(np.mean([images[classes == n].var(0, ddof=1).sum() ** 0.5 for n in range(10)]))

    def novelty(images: np.ndarray) -> float:
        return float(pairwise_distances(images[:1000], train).min(1).mean())

    return {
        "accuracy": classifier.score(made, wanted),
        "accuracy_on_real_images": classifier.score(train[:2000], train_labels[:2000]),
        "spread_within_a_class": spread(made, wanted) / spread(real, labels),
        "distance_to_nearest_training_image": novelty(made) / novelty(real),
    }


def report(work: Path, prompts: list[str], trained_on: Labelled, unseen: Labelled) -> None:
    """Prints the verdict on the samples in `drawn`, and draws the first of each prompt."""
    wanted = np.arange(10).repeat(SAMPLES_A_CLASS)
    files = (work / "drawn" / f"sample_{number}.png" for number in range(len(wanted)))
    images = np.stack([np.asarray(Image.open(file).convert("L")) for file in files])
    print(json.dumps(judge((images, wanted), trained_on, unseen)))
    shown = [label * SAMPLES_A_CLASS + row for row in range(4) for label in range(10)]
    grid = captioned_grid(list(images[shown, ..., None]), [prompts[n] for n in wanted[shown]], 10)
    Image.fromarray(grid).convert("L").save(work / "grid.png", optimize=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("check", choices=SETTINGS)
    parser.add_argument("work", type=Path)
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    parser.add_argument("--guidance-scale", default="2")
    parser.add_argument("--fashion-dir", type=Path, default="/usr/share/datasets/fashion-mnist")
    arguments = parser.parse_intermixed_args()
    check, work = arguments.check, arguments.work.resolve()
    is_latent = check == "digits-latent"

    trained_on, unseen = fashion(arguments.fashion_dir) if check == "fashion" else digits()
    prompts = CLOTHES.split(",") if check == "fashion" else [f"digit {name}" for name in DIGITS]
    data = work / ("latents.npz" if is_latent else "images")
    work.mkdir(parents=True, exist_ok=True)
    if not data.exists():
        save = save_latents if is_latent else save_folder
        save(data, trained_on[0], [prompts[label] for label in trained_on[1]])

    settings = [*SETTINGS[check].split(), "run_dir=run", "data.val_fraction=0.02"]
    settings.append(f"samples.prompts={json.dumps(prompts)}")
    if is_latent:
        settings += [
            "data.tasks.latents.layout=channels_first",
            "data.tasks.latents.latent_scale=1.5",
        ]
        settings += [f"samples.{n}r=benchmarks.diffusion_quality:{n}" for n in ("encode", "decode")]
    config = ROOT / "configs" / ("latent_diffusion.yaml" if is_latent else "diffusion.yaml")
    run(work, "train", f"--config={config}", f"--data={data}", *settings, *arguments.overrides)
    options = [f"--num-samples={SAMPLES_A_CLASS}", f"--guidance-scale={arguments.guidance_scale}"]
    run(work, "generate", "run", "--out=drawn", *options)
    report(work, prompts, trained_on, unseen)


if __name__ == "__main__":
    main()
