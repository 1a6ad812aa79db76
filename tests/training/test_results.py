"""What a run leaves its user with: a state that lasts, and a word if it has overfitted."""

import numpy as np
import pytest

import jaxtrain
from tests.training import toy


def test_what_fit_returned_outlives_the_next_fit_of_any_trainer():
    mesh = jaxtrain.make_mesh(data=2)
    unbroken, trainer = (toy.trainer(mesh=mesh, val_loader=None) for _ in range(2))
    first = trainer.fit(steps=2)
    second = trainer.fit(steps=4)
    third = toy.trainer(start=second, mesh=mesh, val_loader=None).fit(steps=6)
    for steps, state in {2: first, 4: second, 6: third}.items():
        expected = toy.weights(unbroken.fit(steps=steps))
        for shard in state.model["w"].addressable_shards:
            np.testing.assert_array_equal(shard.data, expected)


@pytest.mark.parametrize("share, overfits", [(0.1, True), (1.0, False)])
def test_a_run_that_ends_clearly_past_its_best_names_that_checkpoint(
    tmp_path, caplog, share, overfits
):
    held_out = [{**row, "y": share * row["y"]} for row in toy.rows(8, seed=1)]
    toy.trainer([], tmp_path, val_loader=jaxtrain.TaskLoader(held_out, 4)).fit(epochs=6)
    losses = toy.logged(tmp_path, "val/loss")
    best = min(losses, key=losses.get)
    assert ("overfit" in caplog.text) == overfits == (best < 18)
    if overfits:
        assert f"ended at {losses[18]:.4g}, but its best was {losses[best]:.4g}" in caplog.text
        assert f"{tmp_path}/checkpoints/{best}: " in caplog.text
        assert (tmp_path / "checkpoints" / str(best)).is_dir()
