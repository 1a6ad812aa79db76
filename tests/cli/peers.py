"""What the real processes of `test_processes` import, or run as a script."""

import json
import os
import signal

import jax
import numpy as np

import jaxtrain


class SignalLastProcess(jaxtrain.Callback):
    """Obeys `SIGNAL_AT=NAME:STEP`, on process 1 alone."""

    def on_train_batch_end(self, trainer, metrics):
        name, _, step = os.environ.get("SIGNAL_AT", "").partition(":")
        if trainer.process_index == 1 and step == str(trainer.step):
            os.kill(os.getpid(), signal.Signals[name])


class Names:
    def reset(self):
        self.names = []

    def update(self, predictions, batch):
        self.names += zip(batch["name"], predictions.tolist(), strict=True)

    def compute(self):
        return len(self.names)


def from_python(**mesh):
    """A scalar loss, short batches, a host metric, a new rate, and a stop on one process only."""
    rows = [{"x": np.float32([i / 10, 1]), "name": f"row {i}"} for i in range(11)]
    names, is_last = Names(), jax.process_index() == jax.process_count() - 1
    trainer = jaxtrain.Trainer(
        jaxtrain.TrainState.create({"w": np.ones(2, np.float32)}, jaxtrain.optimizer("sgd", 0.1)),
        lambda model, batch, key: ((batch["x"] @ model["w"]) ** 2).mean(),
        jaxtrain.TaskLoader(rows, 4, drop_last=False),
        jaxtrain.TaskLoader(rows[:7], 4),
        [
            jaxtrain.LearningRateScheduler(lambda step: 0.9**step),
            jaxtrain.on("on_evaluate_end", once=2)(lambda trainer, _: is_last and trainer.stop()),
        ],
        mesh=jaxtrain.make_mesh(**mesh),
        predict_fn=lambda model, batch: (10 * batch["x"][:, 0]).round(),
        metrics={"rows": names},
    )
    trainer.fit(steps=50)
    return json.loads(json.dumps([trainer.step, names.names, trainer.val_results]))


if __name__ == "__main__":
    heard = []
    signal.signal(signal.SIGTERM, lambda number, _: heard.append(number))
    jaxtrain.init_distributed()
    signal.raise_signal(signal.SIGTERM)
    assert heard, "joining took the handler of SIGTERM away"
    print("RESULT", json.dumps([from_python(), from_python(data=1, tensor=-1)]))
