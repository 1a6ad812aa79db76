"""A run with all that a resume could forget, and ways to break it and to compare it."""

import json
import signal

import jax
import numpy as np
from tensorboard.compat.proto.event_pb2 import Event

import jaxtrain
from tests.training import toy

START = toy.state("adamw", 0.1, ema_decay=0.9, schedule="cosine", decay_steps=12)
_COMPILED = {}


def dropout_loss(model, batch, key):
    kept = jax.random.bernoulli(key, 0.8, batch["x"].shape)
    return ((batch["x"] * kept) @ model["w"] - batch["y"]) ** 2


class Killed(BaseException):
    """Ends `fit` with no save, as SIGKILL would."""


class At(jaxtrain.Callback):
    """Calls `action(trainer)` once, in `hook` at `step`."""

    def __init__(self, hook, step, action):
        actions = [action]

        def fire(trainer, *arguments):
            if trainer.step == step and actions:
                actions.pop()(trainer)

        setattr(self, hook, fire)


def raising(error):
    def action(trainer):
        trainer.saver.wait()
        raise error

    return action


def sending(number):
    return lambda trainer: signal.raise_signal(number)


class Memory(jaxtrain.Callback):
    """Remembers each loss, with the latest results that the trainer showed at the time."""

    def __init__(self):
        self.seen = []

    def on_train_batch_end(self, trainer, metrics):
        results = dict(trainer.val_results), dict(trainer.epoch_metrics)
        self.seen.append((float(metrics["loss"]), *results))

    def on_save_checkpoint(self, trainer):
        return self.seen

    def on_load_checkpoint(self, trainer, state):
        self.seen = state


def trainer(run_dir, *extra, **checkpoint):
    """Three steps an epoch, a line every 4 steps and a save every 5: none of them in step."""
    callbacks = [
        *extra,
        jaxtrain.TensorBoardLogger(),
        jaxtrain.ModelCheckpoint(**{"every": 5, "keep_best": 0, **checkpoint}),
        Memory(),
    ]
    made = toy.trainer(callbacks, run_dir, start=START, loss=dropout_loss, log_every=4)
    # Compiling is most of the cost of these tests.
    made.train_step = _COMPILED.setdefault("train", made.train_step)
    made.evaluator = _COMPILED.setdefault("eval", made.evaluator)
    return made


def arrays(state):
    return [np.asarray(x).tobytes() for x in jax.tree.leaves(state)]


def lines(run_dir):
    """Every `(step, key, value)` of metrics.jsonl but the timings."""
    return [
        (line["step"], key, value)
        for line in map(json.loads, (run_dir / "metrics.jsonl").read_text().splitlines())
        for key, value in line.items()
        if key != "step" and not key.startswith("perf/")
    ]


def events(run_dir):
    """The same from the raw event files, of which a viewer would hide repeated steps."""
    found = []
    for path in sorted((run_dir / "tensorboard").iterdir()):
        data = path.read_bytes()
        while data:
            size = int.from_bytes(data[:8], "little")
            event, data = Event.FromString(data[12 : 12 + size]), data[size + 16 :]
            found += [(event.step, v.tag, v.simple_value) for v in event.summary.value]
    return [entry for entry in found if not entry[1].startswith("perf/")]


def outcome(made, steps=11):
    """Fits, and gives all that must not depend on what befell the run."""
    state = made.fit(steps)
    (memory,) = made.callbacks.of_type(Memory)
    return arrays(state), memory.seen, lines(made.run_dir), events(made.run_dir)
