"""Two real processes save one sharded array, and the second of them fails inside a save."""

import os
import resource
import signal
import sys

import jax
import numpy as np
import optax
import pytest

import jaxtrain
from jaxtrain.storage.paths import as_path
from jaxtrain.training.checkpoints import checkpoint, store, writer
from jaxtrain.training.checkpoints.layout import saved_steps
from jaxtrain.training.checkpoints.saver import Saver
from tests.processes import IMPATIENT, launch


def weights(seed):
    return np.random.default_rng(seed).random((4, 2**14), np.float32)


def state(seed):
    mesh = jax.sharding.Mesh(jax.devices(), "rows")

    def placed(x):
        spec = jax.P("rows") if x.ndim == 2 else jax.P()
        sharding = jax.NamedSharding(mesh, spec)
        return jax.make_array_from_callback(x.shape, sharding, np.asarray(x).__getitem__)

    return jax.tree.map(placed, jaxtrain.TrainState.create({"w": weights(seed)}, optax.identity()))


@pytest.mark.parametrize(("place", "fault"), [("bucket", "dies"), ("tmp_path", "has no room")])
def test_a_process_that_fails_inside_a_save_leaves_no_checkpoint(request, place, fault):
    run = as_path(request.getfixturevalue(place)) / "run"
    statuses, outputs = launch(__name__, str(run), fault, **IMPATIENT)
    assert all("read back" in output for output in outputs), outputs
    assert statuses[0] != 0 and statuses[1] == (-9 if fault == "dies" else 7), outputs
    assert (saved_steps(run), store.prepare_resume(run)) == ([2], 2)
    assert [path.name for path in run.glob("checkpoints/*")] == ["2"]
    np.testing.assert_array_equal(jaxtrain.load(run, model={"w": weights(0)})["w"], weights(3))


def save_and_fail(run, fault):
    def save(step, seed):
        saver.save(state(seed), {"step": step}, writer.Retention(1, ()))
        saver.wait()

    jaxtrain.init_distributed()
    run.mkdir(exist_ok=True)
    saver = Saver(run)
    for step, seed in [(1, 1), (2, 2), (2, 3)]:
        save(step, seed)
    restored = saver.read(run, "latest", lambda folder: checkpoint.restore(folder, state(0)))
    for shard in restored.params["w"].addressable_shards:
        np.testing.assert_array_equal(shard.data, weights(3)[shard.index])
    print("read back", flush=True)
    if jax.process_index() == 1 and fault == "dies":
        writer._barrier = lambda key, timeout_ms: (
            "write_complete" in key and os.kill(os.getpid(), signal.SIGKILL)
        )
    elif jax.process_index() == 1:
        resource.setrlimit(resource.RLIMIT_FSIZE, (2**14, resource.RLIM_INFINITY))
    try:
        save(3, 4)
    except jaxtrain.CheckpointError:
        os._exit(7)


if __name__ == "__main__":
    save_and_fail(as_path(sys.argv[1]), sys.argv[2])
