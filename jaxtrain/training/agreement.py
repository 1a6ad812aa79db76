"""Whether to stop or to save, as decided by all processes at the same step."""

from collections.abc import Callable

import jax

from jaxtrain.training import processes
from jaxtrain.training.run import Run

Vote = Callable[[], list[int]]


class Agreement:
    """The requests to stop or to save that the processes have agreed on in their last vote.

    Attributes:
        signal: the number of a signal that one of them received, or 0.
        stop, save: whether a hook asked for it.
    """

    def __init__(self, run: Run) -> None:
        self._run = run
        self._own_signal = 0
        self.signal, self.stop, self.save = 0, False, False

    def note_signal(self, number: int) -> None:
        """Takes a signal that this process received to the next vote."""
        self._own_signal = number

    def start_vote(self) -> Vote:
        """Sends this process's requests to the others, without waiting for theirs."""
        run = self._run
        return processes.start_vote(
            [self._own_signal, run.stop_reason is not None, run.save_requested]
        )

    def settle(self, vote: Vote | None = None) -> None:
        """Waits for `vote`, or holds a new one. A lone process always holds a new one."""
        if vote is None or jax.process_count() == 1:
            vote = self.start_vote()
        self.signal, stop, save = vote()
        self.stop, self.save = bool(stop), bool(save)
        if self.stop:
            self._run.stop("another process asked to stop")  # An earlier reason is kept.

    def is_interrupted(self) -> bool:
        """Holds a vote, and tells whether any process has received a signal."""
        self.settle()
        return bool(self.signal)
