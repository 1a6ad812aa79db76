import jax
import numpy as np
import optax
import pytest

import jaxtrain
from tests.core import toys
from tests.core.toys import assert_close, by_hand, linear_state, rows

BATCHES = [rows(seed=seed) for seed in range(6)]


def trained(tx):
    state, step = linear_state(tx), jaxtrain.make_train_step(toys.row_loss)
    for batch in BATCHES:
        state, metrics = step(state, batch)
    return state.params, metrics


@pytest.mark.parametrize("clip_norm", [None, 0.5, 100.0])
def test_adamw_matches_numpy_and_decays_only_matrices(clip_norm):
    params = toys.weights()
    mean, square = dict.fromkeys(params, 0), dict.fromkeys(params, 0)
    for count, batch in enumerate(BATCHES, 1):
        grads = by_hand(params, batch)[1]
        norm = np.sqrt(sum((grad**2).sum() for grad in grads.values()))
        for name, decay in (("w", 0.3), ("b", 0)):
            grad = grads[name] * min(1, (clip_norm or np.inf) / norm)
            mean[name] = 0.8 * mean[name] + 0.2 * grad
            square[name] = 0.9 * square[name] + 0.1 * grad**2
            size = np.sqrt(square[name] / (1 - 0.9**count)) + 0.01
            update = mean[name] / (1 - 0.8**count) / size + decay * params[name]
            params[name] = params[name] - 0.1 * update
    actual, metrics = trained(
        jaxtrain.optimizer(
            lr=0.1, weight_decay=0.3, betas=(0.8, 0.9), eps=0.01, clip_norm=clip_norm
        )
    )
    assert_close(actual, params)
    assert_close(metrics["grad_norm"], norm)


@pytest.mark.parametrize(
    ("name", "options"), [("AdamW", {"weight_decay": 0.1}), ("SGD", {"momentum": 0.9})]
)
def test_clipped_cosine_training_matches_pytorch(name, options):
    torch = pytest.importorskip("torch")
    params = {k: torch.tensor(v, requires_grad=True) for k, v in toys.weights().items()}
    optimizer = getattr(torch.optim, name)(params.values(), lr=0.1, **options)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 6, eta_min=0.01)
    for batch in BATCHES:
        optimizer.zero_grad()
        toys.scalar_loss(params, jax.tree.map(torch.tensor, batch), None).backward()
        torch.nn.utils.clip_grad_norm_(params.values(), 0.5)
        optimizer.step()
        schedule.step()
    options = {"weight_decay": 0, "decay_on": "all", "clip_norm": 0.5} | options
    tx = jaxtrain.optimizer(
        name.lower(), 0.1, schedule="cosine", decay_steps=6, min_lr=0.01, **options
    )
    assert_close(trained(tx)[0], {k: v.detach().numpy() for k, v in params.items()})


def test_muon_orthogonalizes_hidden_matrices_and_leaves_the_rest_to_adam():
    shapes = {"wide": (4, 16), "tall": (16, 4), "embed": (4, 4), "lm_head": (4, 4), "bias": (4,)}
    rng = np.random.default_rng(0)
    grads = {name: rng.normal(size=shape).astype("f4") for name, shape in shapes.items()}
    tx = jaxtrain.optimizer("muon", 1.0, weight_decay=0, clip_norm=None)
    updates, _ = jax.jit(lambda g: tx.update(g, tx.init(g), g))(grads)
    for name, grad in grads.items():
        expected = np.sign(grad)
        if name in ("wide", "tall"):
            left, values, right = np.linalg.svd(grad, full_matrices=False)
            values = values / np.linalg.norm(values)
            for _ in range(5):
                values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
            expected = 0.2 * 16**0.5 * (left * values) @ right
        assert_close(updates[name], -expected, 1e-3)


def test_muon_trains_an_nnx_module():
    state = jaxtrain.TrainState.create(toys.Net(), jaxtrain.optimizer("muon", 0.05))
    step, losses = jaxtrain.make_train_step(toys.net_loss, mesh=jaxtrain.make_mesh(2, 2)), []
    for _ in range(50):
        state, metrics = step(state, rows())
        losses.append(float(metrics["loss"]))
    assert losses[-1] < losses[0] / 2


@pytest.mark.parametrize("accumulation", [1, 4])
def test_the_rate_follows_the_step_past_a_skipped_batch(accumulation):
    ours = jaxtrain.optimizer(
        "sgd", 0.1, weight_decay=0, clip_norm=None, schedule="linear", decay_steps=4
    )
    state = linear_state(optax.chain(optax.identity(), ours))
    step = jaxtrain.make_train_step(toys.row_loss, accumulation)
    state, first = step(state, rows() | {"y": rows()["y"] * np.nan})
    state, second = step(state, rows())
    assert_close((first["lr"], second["lr"]), (0.1, 0.075))
    assert_close(state.params, toys.after_sgd(rows(), lr=0.075))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"name": "adam"}, "adamw, sgd, muon"),
        ({"decay_on": "biases"}, "matrices or all"),
        ({"clip_norm": -1}, "clip_norm is -1"),
        ({"schedule": "cos"}, "cosine, linear, constant, wsd"),
        ({"schedule": "cosine"}, "needs decay_steps"),
        ({"schedule": "linear", "decay_steps": 9, "min_lr": 1.0}, "would rise"),
        ({"schedule": "wsd", "decay_steps": 9, "decay_fraction": 2}, "from 0 to 1"),
    ],
)
def test_a_wrong_setting_is_explained(options, message):
    with pytest.raises(jaxtrain.ConfigError, match=message):
        jaxtrain.optimizer(**options)
