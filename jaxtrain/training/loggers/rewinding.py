"""How a log on disk holds each step once, however often its run resumes."""

from typing import Generic, TypeVar

from jaxtrain.errors import CheckpointError, StorageError
from jaxtrain.storage.paths import is_remote
from jaxtrain.training.callbacks.callback import Logger
from jaxtrain.training.callbacks.view import TrainerView
from jaxtrain.training.checkpoints.layout import saved_steps
from jaxtrain.training.loggers.log_file import LogFile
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
        self._file: LogFile | None = None
        self._is_fitting = False

    def _rewind(self, trainer: TrainerView) -> None:
        """Removes what was written after the point that the run goes on from."""
        raise NotImplementedError

    def _append(self, trainer: TrainerView, entries: list[Entry]) -> None:
        """Writes one entry or more, to `_file`."""
        raise NotImplementedError

    def on_train_begin(self, trainer: TrainerView) -> None:
        if trainer.is_main_process and self._rewound_for is not trainer.progress:
            self._rewind(trainer)
            self._rewound_for = trainer.progress
        self._is_fitting = True

    def on_save_model(self, trainer: TrainerView) -> None:
        # A checkpoint must not be whole ahead of the entries that lead up to it.
        self._sync(trainer)

    def on_train_end(self, trainer: TrainerView) -> None:
        self._is_fitting = False
        # After a failure of the storage, another write would only fail again.
        if not isinstance(trainer.exception, StorageError | CheckpointError):
            self._sync(trainer)

    def _sync(self, trainer: TrainerView) -> None:
        self._flush(trainer)
        if self._file and self._rewound_for is trainer.progress:
            self._file.sync()

    def _is_resuming(self, trainer: TrainerView) -> bool:
        """Whether the checkpoint is the run folder's own, so that its logs should be there."""
        return trainer.run_dir is not None and trainer.step in saved_steps(trainer.run_dir)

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
                if self._file and not self._is_fitting and is_remote(self._file.path):
                    self._file.sync()  # No save will follow.
