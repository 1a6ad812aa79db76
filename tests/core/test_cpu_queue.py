"""JAX 0.10 deadlocks when many programs queue up on CPU devices that have no spare threads."""

import jax
import numpy as np
import optax
import pytest
from jax.sharding import NamedSharding, PartitionSpec

import jaxtrain
from jaxtrain.training.checkpoints.fingerprint import fingerprint
from tests import processes


def work_after_steps():
    def loss_fn(model, batch, key):
        return (batch["x"] @ model["w"] @ model["w"] @ model["w"]).mean(-1)

    step = jaxtrain.make_train_step(loss_fn, mesh=jaxtrain.make_mesh())
    state = jaxtrain.TrainState.create({"w": np.eye(256, dtype="f")}, optax.sgd(0.0))
    for _ in range(30):
        for _ in range(2):
            state, _ = step(state, {"x": np.ones((256, 256), "f")})
        copies = [-state.params["w"] for _ in range(100)]
        assert copies[-1][0, 0] == -1


def name_many_split_arrays():
    split = NamedSharding(jaxtrain.make_mesh(data=1, fsdp=-1), PartitionSpec("fsdp"))
    whole = dict.fromkeys(map(str, range(200)), np.ones((512, 512), "f"))
    arrays = dict.fromkeys(whole, jax.device_put(whole["0"], split))
    assert {fingerprint(arrays) for _ in range(5)} == {fingerprint(whole)}


@pytest.mark.parametrize("target", [work_after_steps, name_many_split_arrays])
def test_a_long_queue_does_not_deadlock(target):
    variables = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2", "PJRT_NPROC": "2"}
    status, output = processes.run(target, **variables)
    assert status == 0, output
