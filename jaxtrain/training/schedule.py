"""`Schedule`: what is due after each step."""

import dataclasses

from jaxtrain.intervals import Interval


@dataclasses.dataclass(frozen=True)
class Schedule:
    """When the loop logs, evaluates and ends an epoch."""

    steps_per_epoch: int
    log_every: Interval
    eval_every: Interval

    def due_after(self, step: int) -> list[str]:
        """In order. An evaluation that is due by steps and by epochs runs once, at the end."""
        due = []
        evaluate_by_epochs = self.eval_every.by_epochs(step, self.steps_per_epoch)
        if self.log_every.due(step, self.steps_per_epoch):
            due.append("log")
        if self.eval_every.by_steps(step) and not evaluate_by_epochs:
            due.append("evaluate")
        if step % self.steps_per_epoch == 0:
            due.append("end_epoch")
        if evaluate_by_epochs:
            due.append("evaluate")
        return due
