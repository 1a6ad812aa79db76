"""How a log on disk holds each step once, however often its run resumes."""

from typing import Generic, TypeVar

from jaxtrain.training.callbacks.callback import Logger
from jaxtrain.training.callbacks.view import TrainerView
from jaxtrain.training.progress import Progress

Entry = TypeVar("Entry")


class RewindingLogger(Logger, Generic[Entry]):
    """Cuts its log back to where the run stands when `fit` begins, and then appends to it.

    Loading a checkpoint replaces `trainer.progress`, and leaves the log ahead of the run. Entries
    wait until the log is rewound; those from before the load are dropped. Only process 0 writes.
    """

    def __init__(self) -> None:
        self._rewound_for: Progress | None = None
        self._waiting: list[tuple[Progress, Entry]] = []

    def _rewind(self, trainer: TrainerView) -> None:
        """Removes what was written after the point that the run goes on from."""
        raise NotImplementedError

    def _append(self, trainer: TrainerView, entries: list[Entry]) -> None:
        """Writes one entry or more, so that a kill just afterwards loses none."""
        raise NotImplementedError

    def on_train_begin(self, trainer: TrainerView) -> None:
        if trainer.is_main_process and self._rewound_for is not trainer.progress:
            self._rewind(trainer)
            self._rewound_for = trainer.progress

    def _queue(self, trainer: TrainerView, entry: Entry) -> None:
        if trainer.is_main_process:
            self._waiting.append((trainer.progress, entry))

    def _queued(self, trainer: TrainerView) -> list[Entry]:
        return [entry for progress, entry in self._waiting if progress is trainer.progress]

    def _flush(self, trainer: TrainerView) -> None:
        if self._rewound_for is trainer.progress:
            entries, self._waiting = self._queued(trainer), []
            if entries:
                self._append(trainer, entries)
