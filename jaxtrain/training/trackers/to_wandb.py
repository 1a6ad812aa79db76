"""Weights & Biases as a `Tracker`."""

import base64
import html
import io
import os
from pathlib import Path

import wandb
from PIL import Image

from jaxtrain.training.trackers.tracker import StepLog, TrackedRun

_NEXT_STEP = "jaxtrain-next-step"  # A file in each offline segment that was closed in order.


class WandbTracker:
    """Sends rows to Weights & Biases, which takes whole steps in rising order."""

    def __init__(self, run: TrackedRun) -> None:
        # Its console, system figures and code would be those of this process, not the trainer's.
        settings = wandb.Settings(
            console="off", silent=True, x_disable_meta=True, save_code=False, init_timeout=20
        )
        self._run = wandb.init(
            id=run.id,
            resume="allow",
            project=os.environ.get("WANDB_PROJECT", "jaxtrain"),
            name=os.environ.get("WANDB_NAME", run.name),
            dir=os.environ.get("WANDB_DIR", run.folder),
            settings=settings,
        )
        self._run.config.update(run.config, allow_val_change=True)
        self._segment = Path(self._run.settings.sync_dir)
        self._next_step = self._after_earlier_segments() if self._run.offline else self._run.step

    def __str__(self) -> str:
        return f"offline, in {self._segment}" if self._run.offline else str(self._run.url)

    def _after_earlier_segments(self) -> int:
        """Offline, each start writes a segment that knows nothing of the others.

        One that was cut off has an unknown end. It is set aside, and its numbers are sent again.
        """
        next_step = 0
        for file in self._segment.parent.glob(f"offline-run-*/run-{self._run.id}.wandb"):
            mark = file.with_name(_NEXT_STEP)
            if mark.exists() and mark.read_text().isdigit():
                next_step = max(next_step, int(mark.read_text()))
            elif file.parent != self._segment:
                file.rename(f"{file}.cut-off")
        return next_step

    def send(self, rows: list[StepLog]) -> None:
        for row in rows:
            if row.step < self._next_step:
                continue
            texts = {
                tag: wandb.Html(f"<pre>{html.escape(text)}</pre>", data_is_not_path=True)
                for tag, text in row.texts.items()
            }
            images = {
                tag: wandb.Image(Image.open(io.BytesIO(base64.b64decode(png))))
                for tag, png in row.images.items()
            }
            self._run.log(row.numbers | texts | images, step=row.step, commit=True)
            self._next_step = row.step + 1

    def finish(self, outcome: str) -> None:
        is_offline = self._run.offline
        self._run.finish(exit_code=int(outcome != "finished"))
        if is_offline:
            (self._segment / _NEXT_STEP).write_text(str(self._next_step))
        wandb.teardown()
