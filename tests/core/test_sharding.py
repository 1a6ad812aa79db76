import pytest

import jaxtrain
from jaxtrain.core.sharding import check_batch_size
from tests.core import toys


def test_a_state_created_sharded_trains_like_one_on_a_single_device():
    def create():
        model = toys.Net()
        model.layers[0].kernel.set_metadata(tensor_axis=1)
        return jaxtrain.TrainState.create(model, jaxtrain.optimizer(lr=0.1), ema_decay=0.5)

    step = jaxtrain.make_train_step(toys.net_loss)
    state, _ = step(jaxtrain.create_sharded(create, jaxtrain.make_mesh(1, 2, 2)), toys.rows())
    expected, _ = step(create(), toys.rows())
    toys.assert_close((state.params, state.model_state), (expected.params, expected.model_state))
    for tree in (state.params, state.ema, state.opt_state.moments.mu):
        assert tree["layers"][0]["kernel"].addressable_shards[0].data.shape == (2, 1)


@pytest.mark.parametrize(
    ("sizes", "message"),
    [((8,), "does not fit 4"), ((-1, 3), "fit: 1, 2, 4"), ((-1, -1), "one of them may be -1")],
)
def test_a_mesh_that_does_not_fit_is_explained(sizes, message):
    with pytest.raises(jaxtrain.ConfigError, match=message):
        jaxtrain.make_mesh(*sizes)


def test_a_batch_that_does_not_divide_is_offered_sizes_that_do():
    check_batch_size(16, 2, jaxtrain.make_mesh())
    with pytest.raises(jaxtrain.ConfigError, match="such as 8 or 16"):
        check_batch_size(12, 2, jaxtrain.make_mesh())
