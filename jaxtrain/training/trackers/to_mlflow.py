"""MLflow as a `Tracker`."""

import base64
import io
import os
import re
import time
import zlib
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import urlparse

import mlflow
from mlflow.entities import Metric, Param, RunTag
from PIL import Image

from jaxtrain.training.trackers.tracker import StepLog, TrackedRun

_ID_TAG = "jaxtrain_id"
_STATUS = {"finished": "FINISHED", "failed": "FAILED", "killed": "KILLED"}


class MlflowTracker:
    """Sends rows to MLflow. It chooses a run's id itself, so a resume finds the run by a tag."""

    def __init__(self, run: TrackedRun) -> None:
        # The relay tries again by itself. The client's own retries would take minutes.
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_TIMEOUT", "20")
        self._client = client = mlflow.MlflowClient()
        self._store = urlparse(mlflow.get_tracking_uri())
        experiment = self._experiment()
        found = client.search_runs([experiment], f"tags.{_ID_TAG} = '{run.id}'")
        if found:
            tracked = found[0]
        else:
            tracked = client.create_run(experiment, tags={_ID_TAG: run.id}, run_name=run.name)
        self._id = tracked.info.run_id
        client.update_run(self._id, status="RUNNING")
        self._last_steps = {
            key: max(metric.step for metric in client.get_metric_history(self._id, key))
            for key in tracked.data.metrics
        }
        self._send_config(run, tracked.data.params)

    def __str__(self) -> str:
        # Not the whole address, which may hold a password.
        place = self._store.hostname or self._store.path.replace("//", "/")
        return f"run {self._id}, at {place}"

    def _experiment(self) -> str:
        if given := os.environ.get("MLFLOW_EXPERIMENT_ID"):
            return given
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME", "jaxtrain")
        found = self._client.get_experiment_by_name(name)
        return found.experiment_id if found else self._client.create_experiment(name)

    def _send_config(self, run: TrackedRun, known: Mapping[str, str]) -> None:
        """Logs the config as parameters. Those cannot change, so a resume's changes become tags."""
        values = {self._name(key): str(value)[:6000] for key, value in _flat(run.config)}
        params = [Param(key, value) for key, value in values.items() if key not in known]
        tags = [
            RunTag(f"from step {run.first_step}/{key}", value)
            for key, value in values.items()
            if known.get(key, value) != value
        ]
        self._client.log_batch(self._id, params=params, tags=tags)

    def _name(self, key: str) -> str:
        """`key` in the characters that MLflow takes. Keys that differ stay different."""
        parts = [re.sub(r"[^\w. -]|^\.+$", "_", part) or "_" for part in key.split("/")]
        name = "/".join(parts)[:200]
        if name != key:
            name += f"-{zlib.crc32(key.encode(errors='replace')):08x}"
        # In a store of plain files, `train/loss` cannot be both a file and a folder.
        return name.replace("/", " ") if self._store.scheme in ("", "file") else name

    def send(self, rows: list[StepLog]) -> None:
        now = int(1000 * time.time())
        metrics = [
            Metric(self._name(key), value, now, row.step)
            for row in rows
            for key, value in row.numbers.items()
            if row.step > self._last_steps.get(self._name(key), -1)
        ]
        if metrics:
            self._client.log_batch(self._id, metrics)
        self._last_steps |= {metric.key: metric.step for metric in metrics}
        for row in rows:  # A file that is sent again replaces itself.
            for tag, text in row.texts.items():
                self._client.log_text(self._id, text, f"{self._name(tag)}/{row.step:08d}.txt")
            for tag, png in row.images.items():
                image = Image.open(io.BytesIO(base64.b64decode(png)))
                self._client.log_image(self._id, image, f"{self._name(tag)}/{row.step:08d}.png")

    def finish(self, outcome: str) -> None:
        self._client.set_terminated(self._id, _STATUS[outcome])


def _flat(config: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in config.items():
        if isinstance(value, Mapping) and value:
            yield from _flat(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value
