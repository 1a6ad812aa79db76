"""jaxtrain's diffusion loss and sampler with a model of your own: a small convolutional network.

It learns to draw a bar, lying or standing as a class label says, in any place.

    python examples/conv_diffusion.py
"""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import jaxtrain

SIDE, WIDTH = 6, 24
LYING, STANDING, NO_LABEL = 0, 1, 2
OBJECTIVE = {
    "prediction": "v",
    "schedule": jaxtrain.cosine_noise_schedule,
    "unconditional": NO_LABEL,
}


class ConvDenoiser(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.label = nnx.Embed(3, WIDTH, rngs=rngs)
        self.time = nnx.Linear(1, WIDTH, rngs=rngs)
        self.first = nnx.Conv(1, WIDTH, (5, 5), rngs=rngs)
        self.middle = nnx.Conv(WIDTH, WIDTH, (3, 3), rngs=rngs)
        self.overview = nnx.Linear(WIDTH, WIDTH, rngs=rngs)
        self.last = nnx.Conv(WIDTH, 1, (3, 3), kernel_init=nnx.initializers.zeros, rngs=rngs)

    def __call__(self, x: jax.Array, t: jax.Array, label: jax.Array) -> jax.Array:
        condition = self.label(label) + self.time(t[:, None])
        h = jax.nn.silu(self.first(x) + condition[:, None, None])
        h += jax.nn.silu(self.middle(h) + self.overview(h.mean((1, 2), keepdims=True)))
        return self.last(h)


def loss_fn(model: ConvDenoiser, batch: dict, key: jax.Array, train: bool) -> jax.Array:
    dropout = 0.1 if train else 0.0
    return jaxtrain.diffusion_loss(
        model, batch["image"], batch["label"], key, context_dropout=dropout, **OBJECTIVE
    )


@jax.jit
def draw(model: ConvDenoiser, labels: jax.Array, key: jax.Array) -> jax.Array:
    noise = jax.random.normal(key, (len(labels), SIDE, SIDE, 1))
    return jaxtrain.guided_sample(model, noise, labels, guidance_scale=2, clip=1, **OBJECTIVE)


def bar(label: int, place: int) -> dict:
    image = np.full((SIDE, SIDE, 1), -1, np.float32)
    image[place] = 1
    return {"image": image if label == LYING else image.swapaxes(0, 1), "label": label}


def main(steps: int = 1000) -> np.ndarray:
    """Trains, and gives four lying and four standing bars, `[8, SIDE, SIDE]`."""
    rows = [bar(label, place) for label in (LYING, STANDING) for place in range(SIDE)] * 100
    tx = jaxtrain.optimizer("adamw", 1e-2, schedule="linear", decay_steps=steps)
    state = jaxtrain.TrainState.create(
        ConvDenoiser(nnx.Rngs(0)), tx, ema_decay=0.99, ema_warmup=True
    )
    loader = jaxtrain.TaskLoader({"bars": rows}, batch_size=32)
    state = jaxtrain.Trainer(state, loss_fn, loader).fit(steps=steps)
    labels = jnp.array([LYING] * 4 + [STANDING] * 4)
    return np.asarray(draw(state.ema_model, labels, jax.random.key(0)))[..., 0]


if __name__ == "__main__":
    for line in main().swapaxes(0, 1):
        print("  ".join("".join("#" if value > 0 else "." for value in row) for row in line))
