import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxtrain
from jaxtrain import ConfigError, TrainState
from jaxtrain.core.model_def import named_leaves
from tests.core import toys
from tests.core.toys import assert_close, assert_same, rows

SGD = optax.sgd(0.1)


def test_an_nnx_module_trains_as_under_flax_itself():
    model = toys.Net()
    state, _ = jaxtrain.make_train_step(toys.net_loss)(TrainState.create(model, SGD), rows())

    @nnx.jit
    def flax_step(model, optimizer):
        optimizer.update(model, nnx.grad(lambda m: toys.net_loss(m, rows(), None).mean())(model))

    flax_step(model, nnx.Optimizer(model, SGD, wrt=nnx.Param))
    kept = (nnx.Param, nnx.BatchStat)
    assert isinstance(state.model, toys.Net)
    assert_close(nnx.state(state.model, kept), nnx.state(model, kept))


def test_batch_statistics_see_each_microbatch_in_turn():
    step = jaxtrain.make_train_step(toys.net_loss, accumulation=2)
    state, _ = step(TrainState.create(toys.Net(), SGD), rows())
    x = rows()["x"]
    assert_close(state.model.norm.mean[...], x[::2].mean(0) / 4 + x[1::2].mean(0) / 2)


def test_dropout_varies_by_step_and_is_off_in_evaluation():
    model = toys.Net(dropout=0.5)
    model.eval()
    start = TrainState.create(model, optax.sgd(0.0))
    step = jaxtrain.make_train_step(toys.net_loss, donate=False)
    later, first = step(start, rows())
    assert step(start, rows())[1]["loss"] == first["loss"] != step(later, rows())[1]["loss"]
    expected = toys.net_loss(model, rows(), None).mean()
    assert_close(jaxtrain.make_eval_step(toys.net_loss)(start, rows())["loss"], expected)
    assert_close(toys.net_loss(start.model, rows(), None).mean(), expected)


def test_tied_weights_stay_tied_with_an_average_and_donation():
    class Tied(nnx.Module):
        def __init__(self):
            self.a = self.b = nnx.Param(jnp.full(2, 3.0))

    model = Tied()
    step = jaxtrain.make_train_step(lambda m, batch, key: (m.a[...] * m.b[...]).sum())
    state, _ = step(TrainState.create(model, SGD, ema_decay=0.5), rows())
    trained = state.model
    assert trained.a is trained.b
    assert_close((state.model.b[...], state.ema_model.b[...], model.b[...]), (2.4, 2.7, 3.0))


def test_linen_variables_keep_their_statistics_and_get_the_mode():
    module, batch = nn.BatchNorm(momentum=0.5), rows()

    def loss_fn(variables, batch, key, train):
        out, changed = module.apply(variables, batch["x"], not train, mutable=["batch_stats"])
        variables.update(changed)
        return out.sum(-1)

    variables = module.init(jax.random.key(0), batch["x"], True)
    state, _ = jaxtrain.make_train_step(loss_fn)(TrainState.create(variables, SGD), batch)
    assert list(named_leaves(state.params)) == ["params/bias", "params/scale"]
    assert_close(state.model["batch_stats"]["mean"], batch["x"].mean(0) / 2)
    assert_close(state.model["params"]["bias"], -0.1)
    expected = module.apply(state.model, batch["x"], True).sum(-1).mean()
    assert_close(jaxtrain.make_eval_step(loss_fn)(state, batch)["loss"], expected)
    assert_same(variables["batch_stats"]["mean"], 0)


def test_a_pytree_may_hold_integers_keys_and_python_numbers():
    model = [2.0, np.arange(3), jax.random.key(7)]
    step = jaxtrain.make_train_step(lambda m, batch, key: m[0] * m[1].sum())
    state, _ = step(TrainState.create(model, SGD), rows())
    assert_close(state.model[:2], [1.7, np.arange(3)])
    assert state.model[2] == model[2]


@pytest.mark.parametrize("trainable", ["w", ["w*", "none"], lambda path: path == "w"])
def test_frozen_parameters_neither_learn_nor_decay(trainable):
    tx = jaxtrain.optimizer("sgd", 0.1, weight_decay=1.0, decay_on="all", clip_norm=None)
    state = toys.linear_state(tx, trainable=trainable)
    state, _ = jaxtrain.make_train_step(toys.row_loss)(state, rows())
    assert_same(state.model["b"], toys.weights()["b"])
    assert_close(state.model["w"], toys.after_sgd(rows())["w"] - 0.1 * toys.weights()["w"])


@pytest.mark.parametrize("trainable", [nnx.LoRAParam, "lora", "*/lora_?"])
def test_nnx_parameters_are_chosen_by_type_or_path(trainable):
    model = nnx.LoRALinear(4, 2, lora_rank=1, rngs=nnx.Rngs(0))
    state = TrainState.create(model, SGD, trainable=trainable)
    assert list(named_leaves(state.params)) == ["lora/lora_a", "lora/lora_b"]
    assert list(named_leaves(state.frozen)) == ["bias", "kernel"]


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (toys.weights(), {"trainable": "kernel"}, "Nothing would be trained.*b, w"),
        (toys.weights(), {"ema_decay": 1.0}, "ema_decay is 1.0"),
        (nn.Dense(2), {}, "holds a Dense at its root"),
        ({"w": 1.0, "name": "x"}, {}, "holds a str at name"),
    ],
)
def test_a_state_that_could_not_train_is_refused(model, options, message):
    with pytest.raises(ConfigError, match=message):
        TrainState.create(model, SGD, **options)
