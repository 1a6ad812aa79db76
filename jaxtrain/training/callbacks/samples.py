"""`SampleGenerator`: shows what the model makes of fixed prompts as it learns."""

from __future__ import annotations

import io
import itertools
import json
import os
import uuid
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxtrain.core.placement import real_rows
from jaxtrain.core.states import joined
from jaxtrain.errors import ConfigError
from jaxtrain.intervals import Every, Interval
from jaxtrain.storage.cache import digest
from jaxtrain.storage.paths import as_path
from jaxtrain.training import processes
from jaxtrain.training.callbacks.callback import Callback
from jaxtrain.training.callbacks.sample_grid import CaptionedSample, captioned_grid
from jaxtrain.training.callbacks.view import TrainerView
from jaxtrain.training.run_folder import write_file, writing

_OWNER = ".run"

SampleFn = Callable[[Any, Sequence[Any], jax.Array], Sequence[Any]]
"""`sample_fn(model, prompts, key)`: for each prompt a string, a uint8 image, another array or a
`CaptionedSample`."""


class SampleGenerator(Callback):
    """Samples at an interval and at the run's last step, into files and to the loggers.

    It uses the averaged weights if there are any, and a key of its own that never changes.

    Args:
        sample_fn: see `SampleFn`. Every process calls it.
        every: the interval; 0 for never.
        prompts: by default the first `count` validation rows, as dicts, or else training rows.
        seed: makes the key.
        sample_dir: by default `samples/` in the run folder. Of runs that share one, the later
            ones write into subfolders.
    """

    def __init__(
        self,
        sample_fn: SampleFn,
        every: Every = 500,
        *,
        prompts: Sequence[Any] | None = None,
        count: int = 4,
        seed: int = 0,
        sample_dir: str | os.PathLike[str] | None = None,
    ) -> None:
        self.sample_fn, self.every = sample_fn, Interval.parse(every, "every")
        self.prompts, self.count, self.seed = prompts, count, seed
        self.sample_dir = None if sample_dir is None else as_path(sample_dir).absolute()
        self._identity = uuid.uuid4()

    def on_train_batch_end(self, trainer: TrainerView, metrics: dict[str, Any]) -> None:
        is_on = self.every.steps or self.every.epochs
        is_last = trainer.step == trainer.total_steps
        if self.every.due(trainer.step, trainer.steps_per_epoch) or (is_on and is_last):
            self.sample(trainer)

    def sample(self, trainer: TrainerView) -> None:
        """Samples now."""
        if self.prompts is None:
            self.prompts = _first_rows(trainer, self.count)
        model = joined(trainer.state).ema_model
        samples = self.sample_fn(model, self.prompts, jax.random.key(self.seed))
        samples = [samples] if isinstance(samples, str) else list(jax.device_get(samples))
        folder = self.sample_dir or (trainer.run_dir and trainer.run_dir / "samples")
        if not trainer.is_main_process:
            return
        for number, sample in enumerate(samples):
            if isinstance(sample, str):
                trainer.log_text(f"samples/{number}", sample)
            elif isinstance(sample, CaptionedSample) and sample.text:
                trainer.log_text(f"samples/{number}", sample.text)
            elif _is_image(sample):
                trainer.log_image(f"samples/{number}", sample)
        shown = [
            (sample.image, sample.caption)
            for sample in samples
            if isinstance(sample, CaptionedSample) and sample.image is not None
        ]
        grid = captioned_grid(*zip(*shown, strict=True)) if shown else None
        if grid is not None:
            trainer.log_image("samples/grid", grid)
        if folder:
            with writing(folder):
                folder = self._own_place(folder, trainer) if self.sample_dir else folder
                folder.mkdir(parents=True, exist_ok=True)
            write_samples(folder / f"step_{trainer.step:08d}", samples, grid)

    def _own_place(self, folder: Path, trainer: TrainerView) -> Path:
        """`folder`, or if another run's samples are there, a subfolder named after this run."""
        owner = digest(str(trainer.run_dir or self._identity)).encode()
        name = trainer.run_dir.name if trainer.run_dir else "run"
        numbered = (folder / f"{name}-{number}" for number in itertools.count(2))
        for place in itertools.chain([folder, folder / name], numbered):
            if (file := place / _OWNER).exists():
                if file.read_bytes() == owner:
                    break
            elif not any(place.glob("step_*")):
                place.mkdir(parents=True, exist_ok=True)
                write_file(file, owner)
                break
        return place


def _is_image(sample: Any) -> bool:
    is_bytes = isinstance(sample, np.ndarray) and sample.dtype == np.uint8 and sample.ndim >= 2
    return is_bytes and sample.shape[2:] in ((), (1,), (3,), (4,))


def write_samples(stem: Path, samples: Sequence[Any], grid: np.ndarray | None = None) -> None:
    """Writes texts to `STEM.txt`, images to `STEM_N.png` and other arrays to `STEM_N.npy`.

    A `grid` goes to `STEM.png`, in place of the images of the `CaptionedSample`s.
    """
    parts: list[tuple[int, Any]] = []
    for number, sample in enumerate(samples):
        if isinstance(sample, CaptionedSample):
            image = sample.image if grid is None else None
            own = (sample.text or sample.caption, image, sample.array)
            parts += [(number, part) for part in own if part is not None]
        else:
            parts.append((number, sample))
    if grid is not None:
        write_file(as_path(f"{stem}.png"), png_bytes(grid))
    texts = []
    for number, sample in parts:
        if _is_image(sample):
            write_file(as_path(f"{stem}_{number}.png"), png_bytes(sample))
        elif isinstance(sample, np.ndarray | np.generic):
            np.save(data := io.BytesIO(), sample, allow_pickle=False)
            write_file(as_path(f"{stem}_{number}.npy"), data.getvalue())
        else:
            text = sample if isinstance(sample, str) else json.dumps(sample, default=str)
            texts.append(f"--- sample {number} ---\n{text}\n")
    if texts:
        write_file(stem.with_suffix(".txt"), "\n".join(texts))


def png_bytes(image: np.ndarray) -> bytes:
    """A uint8 image, `[height, width]` or with 1, 3 or 4 channels, as a PNG file."""
    from PIL import Image

    pixels = image[..., 0] if image.shape[2:] == (1,) else image
    Image.fromarray(pixels).save(data := io.BytesIO(), "PNG")
    return data.getvalue()


def _first_rows(trainer: TrainerView, count: int) -> list[dict[str, Any]]:
    """The rows to use as prompts. Process 0 chooses, so that all processes have the same."""
    if count < 1:
        raise ConfigError(f"SampleGenerator: count is {count}. It must be at least 1.")
    loader = next(iter(trainer.evaluator.loaders.values())) if trainer.evaluator else trainer.loader
    rows: list[dict[str, Any]] = []
    for batch in loader.sweep():
        for row in np.flatnonzero(real_rows(batch)):
            rows.append(jax.tree.map(lambda x, row=row: x[row] if np.ndim(x) else x, batch))
        if len(rows) >= count:
            break
    return processes.gather(rows[:count])[0]
