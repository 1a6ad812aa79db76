"""A classifier of your own, with BatchNorm and dropout, under `Trainer`.

python examples/nnx_classifier.py
"""

import numpy as np
import optax
from flax import nnx

import jaxtrain


class Classifier(nnx.Module):
    def __init__(self, rngs, width=64):
        self.hidden = nnx.Linear(2, width, rngs=rngs)
        self.norm = nnx.BatchNorm(width, momentum=0.9, rngs=rngs)
        self.dropout = nnx.Dropout(0.1, rngs=rngs)
        self.head = nnx.Linear(width, 3, rngs=rngs)

    def __call__(self, x):
        return self.head(self.dropout(nnx.relu(self.norm(self.hidden(x)))))


def loss_fn(model, batch, key):
    """The step sets train or eval mode, seeds the dropout and keeps the batch statistics."""
    logits, labels = model(batch["x"]), batch["label"]
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
    return jaxtrain.Loss(losses, metrics={"accuracy": logits.argmax(-1) == labels})


def rings(count, seed):
    """Points on three rings around (5, 5), labelled by ring."""
    random = np.random.default_rng(seed)
    labels, angles = random.integers(3, size=count), random.uniform(0, 2 * np.pi, count)
    points = 5 + labels[:, None] * np.stack([np.cos(angles), np.sin(angles)], -1)
    points += random.normal(0, 0.1, points.shape)
    return [{"x": x, "label": y} for x, y in zip(points.astype("float32"), labels, strict=True)]


def main(run_dir="runs/classifier"):
    """Run it again, and it goes on from its last checkpoint."""
    trainer = jaxtrain.Trainer(
        jaxtrain.TrainState.create(Classifier(nnx.Rngs(0)), optax.adamw(1e-2)),
        loss_fn,
        jaxtrain.TaskLoader(rings(4096, seed=0), batch_size=64),
        jaxtrain.TaskLoader(rings(200, seed=1), batch_size=64),
        [jaxtrain.ProgressBar(), jaxtrain.ModelCheckpoint(monitor="val/accuracy", mode="max")],
        run_dir,
    )
    return trainer.fit(epochs=2).model  # In eval mode.


if __name__ == "__main__":
    print(main()(np.array([[5.0, 5.0], [6.0, 5.0], [5.0, 3.0]])).argmax(-1))
