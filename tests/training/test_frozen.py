"""Frozen weights are stored once in a run."""

import jax.numpy as jnp
import numpy as np
import pytest

import jaxtrain
from jaxtrain.training.checkpoints.checkpoint import read_info
from jaxtrain.training.checkpoints.fingerprint import fingerprint
from tests.training import toy


def fit(run_dir, steps, callbacks=(), table=1.0):
    model = {"w": jnp.zeros(3), "table": jnp.full(3, table, jnp.bfloat16)}
    start = jaxtrain.TrainState.create(model, jaxtrain.optimizer(lr=0.1), freeze=["table"])

    def loss(model, batch, key):
        return toy.loss_fn({"w": model["w"] * model["table"]}, batch, key)

    policy = jaxtrain.ModelCheckpoint(1, keep_best=0)
    return toy.trainer([policy, *callbacks], run_dir, start=start, loss=loss, val_loader=None).fit(
        steps
    )


def test_one_copy_serves_every_checkpoint_and_its_damage_is_noticed(tmp_path):
    fit(tmp_path, 2)
    resumed = fit(tmp_path, 4, table=9.0)
    assert resumed.frozen["table"].tolist() == [1, 1, 1]
    assert toy.weights(resumed).tolist() == toy.weights(fit(tmp_path / "unbroken", 4)).tolist()
    (shared,) = tmp_path.glob("checkpoints/frozen-*")
    assert read_info(shared)["arrays"] == {"frozen/table": [[3], "bfloat16"]}
    assert read_info(shared)["step"] == 1
    assert not any("table" in name for name in read_info(tmp_path / "checkpoints/4")["arrays"])

    max((p for p in shared.rglob("*") if p.is_file()), key=lambda p: p.stat().st_size).write_text(
        ""
    )
    with pytest.raises(jaxtrain.CheckpointError, match="damaged"):
        fit(tmp_path, 5)


def test_frozen_weights_that_a_hook_replaces_are_stored_anew(tmp_path):
    @jaxtrain.on("on_train_batch_end", once=2)
    def double(trainer, metrics):
        frozen = {**trainer.state.frozen, "table": 2 * trainer.state.frozen["table"]}
        trainer.state = trainer.state.replace(frozen=frozen)

    fit(tmp_path, 2, [double])
    model = {"w": jnp.zeros(3), "table": jnp.zeros(3)}
    assert [jaxtrain.load(tmp_path, step, model=model)["table"][0] for step in (1, 2)] == [1, 2]
    fit(tmp_path, 3)
    assert len(list(tmp_path.glob("checkpoints/frozen-*"))) == 1


def test_the_fingerprint_sees_signs_and_order():
    x = np.arange(1, 7, dtype=np.float32).reshape(2, 3)
    variants = [x, -x, x[::-1], x[:, ::-1], x.reshape(3, 2), np.nextafter(x, 9)]
    assert len({fingerprint({"x": jnp.array(variant)}) for variant in variants}) == len(variants)


def test_a_pattern_that_freezes_nothing_is_refused():
    with pytest.raises(jaxtrain.ConfigError, match=r"'tabel'.*table"):
        jaxtrain.TrainState.create({"table": jnp.zeros(3)}, jaxtrain.optimizer(), freeze=["tabel"])
