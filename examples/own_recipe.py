"""Your own model and data under the `jaxtrain` command. In this folder:

jaxtrain --config own_recipe.yaml recipe_args.width=64
jaxtrain eval runs/own_recipe
jaxtrain generate runs/own_recipe --prompt 0.5
"""

import numpy as np
from flax import nnx

import jaxtrain


def loss_fn(model, batch, key):
    return ((model(batch["x"]) - batch["y"]) ** 2).mean(-1)


def sample_fn(model, prompts, key):
    return [f"f({x}) = {model(np.array([float(x)]))[0]:.2f}" for x in prompts]


def sine(config: jaxtrain.Config, frequency: float, width: int = 32) -> jaxtrain.Recipe:
    """Every parameter after `config` is a key of `recipe_args`. A misspelt one is refused."""

    def init_model(key):
        rngs = nnx.Rngs(key)
        return nnx.Sequential(
            nnx.Linear(1, width, rngs=rngs), nnx.tanh, nnx.Linear(width, 1, rngs=rngs)
        )

    points = np.random.default_rng(config.seed).uniform(-1, 1, (4096, 1)).astype("float32")
    rows = [{"x": x, "y": np.sin(frequency * x)} for x in points]
    return jaxtrain.Recipe(
        init_model, loss_fn, {"sine": rows[128:]}, {"sine": rows[:128]}, sample_fn, prompts=["0.5"]
    )
