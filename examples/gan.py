"""A GAN with two optimizers: a step of your own under `Trainer`.

python examples/gan.py
"""

import jax
import numpy as np
from flax import nnx

import jaxtrain

NOISE = 4


def mlp(inputs, outputs, seed, width=32):
    rngs = nnx.Rngs(seed)
    first, last = nnx.Linear(inputs, width, rngs=rngs), nnx.Linear(width, outputs, rngs=rngs)
    return nnx.Sequential(first, nnx.leaky_relu, last)


def fakes(generator, key, count):
    return generator(jax.random.normal(key, (count, NOISE)))


def step(states, batch):
    """Pure, like `train_step`. Each loss is differentiated for its first argument alone."""
    g, d = states["g"], states["d"]
    count = len(batch["x"])

    def d_loss(critic, batch, key):
        real, fake = critic(batch["x"]), critic(fakes(g.model, key, count))
        return (nnx.softplus(-real) + nnx.softplus(fake))[:, 0]

    d, d_metrics = jaxtrain.train_step(d, batch, loss_fn=d_loss)

    def g_loss(generator, batch, key):
        return nnx.softplus(-d.model(fakes(generator, key, count)))[:, 0]

    g, g_metrics = jaxtrain.train_step(g, batch, loss_fn=g_loss)
    return {"g": g, "d": d}, {"loss": g_metrics["loss"], "d_loss": d_metrics["loss"]}


def main(run_dir="runs/gan", steps=1500, callbacks=None):
    """Learns a cloud of points around (2, -1). Kill it and run it again: it ends the same."""
    points = np.random.default_rng(0).normal((2, -1), 0.5, (4096, 2)).astype("float32")
    loader = jaxtrain.TaskLoader([{"x": point} for point in points], batch_size=64)
    slow, quick = (jaxtrain.optimizer("adamw", lr, betas=(0.5, 0.99)) for lr in (1e-3, 4e-3))
    states = {  # States with one seed would draw the same noise.
        "g": jaxtrain.TrainState.create(mlp(NOISE, 2, seed=0), slow, seed=0, ema_decay=0.99),
        "d": jaxtrain.TrainState.create(mlp(2, 1, seed=1), quick, seed=1),
    }
    trainer = jaxtrain.Trainer(
        states, None, loader, callbacks=callbacks, run_dir=run_dir, step_fn=step
    )
    return trainer.fit(steps=steps)


if __name__ == "__main__":
    samples = fakes(main()["g"].ema_model, jax.random.key(0), 1000)
    print(f"mean {samples.mean(0)}, deviation {samples.std(0)}")
