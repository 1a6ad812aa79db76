"""A small student learns from a frozen teacher that has BatchNorm and dropout.

python examples/distillation.py
"""

import numpy as np
import optax
from flax import nnx

import jaxtrain

TEMPERATURE = 2.0


def classifier(width, rngs):
    return nnx.Sequential(
        nnx.Linear(2, width, rngs=rngs),
        nnx.BatchNorm(width, momentum=0.9, rngs=rngs),
        nnx.relu,
        nnx.Dropout(0.1, rngs=rngs),
        nnx.Linear(width, 4, rngs=rngs),
    )


class Pair(nnx.Module):
    def __init__(self, teacher, student):
        self.teacher, self.student = teacher, student


def label_loss(model, batch, key):
    return optax.softmax_cross_entropy_with_integer_labels(model(batch["x"]), batch["label"])


def distillation_loss(pair, batch, key):
    taught, said = pair.teacher(batch["x"]), pair.student(batch["x"])
    losses = optax.softmax_cross_entropy(said / TEMPERATURE, nnx.softmax(taught / TEMPERATURE))
    return TEMPERATURE**2 * losses, {"agreement": said.argmax(-1) == taught.argmax(-1)}


def quadrants(count, seed):
    points = np.random.default_rng(seed).normal(size=(count, 2)).astype("float32")
    return [{"x": point, "label": 2 * (point[0] > 0) + (point[1] > 0)} for point in points]


def train(model, loss_fn, steps, freeze=()):
    state = jaxtrain.TrainState.create(model, optax.adam(2e-2), freeze=freeze)
    loader = jaxtrain.TaskLoader(quadrants(4096, seed=0), batch_size=64)
    return jaxtrain.Trainer(state, loss_fn, loader).fit(steps=steps).model


def main(steps=128):
    """Gives the teacher, and the pair after distillation."""
    teacher = train(classifier(64, nnx.Rngs(0)), label_loss, steps)
    teacher.eval()  # In eval mode and frozen, it keeps its statistics and drops nothing.
    pair = Pair(teacher, classifier(8, nnx.Rngs(1)))
    return teacher, train(pair, distillation_loss, steps, freeze=["teacher"])


if __name__ == "__main__":
    _, pair = main()
    print(pair.student(np.array([[-1.0, -1.0], [-1.0, 1.0], [1.0, -1.0], [1.0, 1.0]])).argmax(-1))
