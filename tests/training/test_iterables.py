"""Batches that jaxtrain does not make. The oracles are NumPy and a plain loop over the source."""

import itertools
import subprocess
import sys

import grain
import jax
import numpy as np
import pytest

import jaxtrain
from jaxtrain import ConfigError, DataError
from tests.training import toy

X = np.random.default_rng(0).normal(size=(14, 3)).astype(np.float32)
Y, IDS = X @ toy.TRUE_WEIGHTS, np.arange(14)
SERIAL = grain.ReadOptions(0, 0)


def loss_fn(model, batch, key):
    return (batch[0] @ model["w"] - batch[1]) ** 2


def mean_loss(model, batch, key):
    x, y = batch
    return ((x @ model["w"] - y) ** 2).mean()


def batches():
    return [(X[i : i + 4], Y[i : i + 4]) for i in range(0, 14, 4)]


def endless(seed=0):
    random, buffer = np.random.default_rng(seed), np.empty((4, 3), np.float32)
    while True:
        rows = random.integers(14, size=4)
        buffer[:] = X[rows]
        yield buffer, Y[rows]


def grain_dataset():
    return grain.MapDataset.source(list(zip(X[:12], Y[:12], strict=True))).shuffle(0)


def data_loader(seed=0, **options):
    torch = pytest.importorskip("torch")
    torch.manual_seed(seed)
    dataset = torch.utils.data.TensorDataset(torch.tensor(X[:12]), torch.tensor(Y[:12]))
    return torch.utils.data.DataLoader(dataset, 4, shuffle=True, **options)


class Stateful:
    """Saves its place as torchdata's loader does. Starting over would give other batches."""

    def __init__(self, seed):
        self.random = np.random.default_rng(seed)

    def __iter__(self):
        while True:
            rows = self.random.integers(14, size=4)
            yield X[rows], Y[rows]

    def state_dict(self):
        return self.random.bit_generator.state

    def load_state_dict(self, state):
        self.random.bit_generator.state = state


class Seen(jaxtrain.Callback):
    """Notes each step's targets, and fails once between the fetch and the step of `fail_at`."""

    def __init__(self, fail_at=None):
        self.targets, self.fail_at = {}, fail_at

    def on_train_batch_begin(self, trainer, batch):
        if trainer.step == self.fail_at:
            self.fail_at = None
            raise RuntimeError("planted")
        self.targets[trainer.step] = batch[1].tolist()


def trainer(source, callbacks=(), run_dir=None, **options):
    options = {"val_loader": None, "loss": loss_fn, **options}
    return toy.trainer(callbacks, run_dir, train=source, **options)


def descend(source, steps):
    weights = np.zeros(3)
    for x, y in itertools.islice(source, steps):
        weights -= 0.05 * 2 * (x @ weights - y) @ x / len(x)
    return weights


class Errors:
    def reset(self):
        self.errors = []

    def update(self, predictions, batch):
        self.errors += np.abs(predictions - batch[1]).tolist()

    def compute(self):
        return {"median": np.median(self.errors), "count": len(self.errors)}


@pytest.mark.parametrize("loss", [loss_fn, mean_loss])
@pytest.mark.parametrize("form", ["columns", "list"])
def test_tuples_with_a_short_last_batch_train_and_validate_as_numpy_does(form, loss):
    def source():
        columns = jaxtrain.TaskLoader((X, Y), 4, shuffle=False, drop_last=False)
        return columns if form == "columns" else batches()

    history, options = toy.History(), {"mesh": jaxtrain.make_mesh(data=4), "loss": loss}
    options |= {"predict_fn": lambda model, batch: batch[0] @ model["w"]}
    run = trainer(source(), [history], val_loader=source(), metrics={"error": Errors()}, **options)
    weights = toy.weights(run.fit(epochs=2))
    np.testing.assert_allclose(weights, descend(batches() * 2, 8), rtol=1e-5)
    assert history["train/examples/default"] == {8: 28}
    assert [*history["train/epoch_loss"]] == [4, 8]
    errors = np.abs(X @ weights - Y)
    assert history["val/loss"][8] == pytest.approx((errors**2).mean(), rel=1e-5)
    assert history["val/error/median"][8] == pytest.approx(np.median(errors), rel=1e-5)
    assert history["val/error/count"][8] == 14


# For each source: how a script makes it, given how often it has been started before.
SOURCES = {
    "generator": lambda _: endless(),
    "grain": lambda _: grain_dataset().batch(4),
    "grain without a length": lambda _: grain_dataset().to_iter_dataset(SERIAL).batch(4),
    "grain iterator": lambda _: iter(grain_dataset().repeat().to_iter_dataset(SERIAL).batch(4)),
    "state_dict": Stateful,
    "unseeded DataLoader": data_loader,
}


@pytest.mark.parametrize("kind", SOURCES)
def test_a_resumed_run_gets_the_batches_of_a_plain_loop(kind, tmp_path, caplog):
    make = SOURCES[kind]
    plain = itertools.chain.from_iterable(itertools.repeat(make(0)))
    expected = [y.tolist() for _, y in itertools.islice(plain, 10)]

    seen = Seen(fail_at=4)
    with pytest.raises(RuntimeError, match="planted"):
        trainer(make(0), [seen], tmp_path).fit(steps=10)
    for restarts, steps in [(1, 6), (2, 10)]:  # From within an epoch, and then from its end.
        trainer(make(restarts), [seen], tmp_path).fit(steps=steps)
    assert [*seen.targets.values()] == expected
    is_replayed = kind in ("generator", "unseeded DataLoader")
    assert ("cannot save its position" in caplog.text) == is_replayed
    assert "not exact" not in caplog.text


def test_validation_leaves_the_shuffle_of_a_data_loader_alone():
    loader = data_loader()
    expected = [y.tolist() for _ in range(3) for _, y in loader]
    trainer(data_loader(), [seen := Seen()], val_loader={"a": loader}).fit(epochs=3)
    assert [*seen.targets.values()] == expected


@pytest.mark.parametrize("has_folder", [False, True])
def test_further_fits_neither_lose_nor_repeat_a_batch_of_an_iterator(has_folder, tmp_path):
    run = trainer(endless(), [Seen(fail_at=3)], tmp_path if has_folder else None)
    run.fit(steps=2)
    with pytest.raises(RuntimeError, match="planted"):
        run.fit(steps=7)
    np.testing.assert_allclose(toy.weights(run.fit(steps=7)), descend(endless(), 7), rtol=1e-5)


def test_a_resume_on_other_batches_is_refused_or_called_inexact(tmp_path, caplog):
    trainer(endless(), run_dir=tmp_path).fit(steps=2)
    with pytest.raises(ConfigError, match="length changed from None to 4"):
        trainer(batches(), run_dir=tmp_path).fit(steps=3)
    with pytest.raises(ConfigError, match="Only one of the two loaders is a TaskLoader"):
        trainer(jaxtrain.TaskLoader((X, Y), 4), run_dir=tmp_path).fit(steps=3)
    trainer(endless(seed=1), run_dir=tmp_path).fit(steps=3)
    assert "this resume is not exact" in caplog.text


def test_an_iterator_that_runs_out_is_an_error_after_a_save(tmp_path):
    run = trainer(iter(batches()[:3]), run_dir=tmp_path)
    with pytest.raises(ConfigError, match="has no epochs"):
        run.fit(epochs=1)
    with pytest.raises(DataError, match="ended after 3 batches"):
        run.fit(steps=5)
    assert (tmp_path / "checkpoints" / "3").is_dir()


def test_lists_of_numbers_become_arrays_and_text_stays_on_the_host():
    table = [{"x": X.tolist(), "y": Y.tolist(), "name": ["a"] * 14}]
    for source, loss in [(table, toy.loss_fn), ([[X, Y, ("a",) * 14]], loss_fn)]:
        weights = toy.weights(trainer(source, loss=loss).fit(steps=2))
        np.testing.assert_allclose(weights, descend([(X, Y)] * 2, 2), rtol=1e-5)


@pytest.mark.parametrize(
    ("train", "validation", "message"),
    [
        ((X, Y), None, "TaskLoader"),
        (batches(), {"x": X, "y": Y}, "val_loader .* not an iterable of batches"),
        (toy.rows(8), None, "Item 0 .* is no batch.*TaskLoader"),
        (grain_dataset().to_iter_dataset(), None, "Item 0 .* is no batch.*TaskLoader"),
        ([(X, Y[1:])], None, "share their first axis"),
        ([{"x": X, "task_id": IDS}], None, "Rename it"),
        ([], None, "ended after 0 batches"),
        (batches(), endless(), "can be read only once"),
        (batches(), grain_dataset().repeat().batch(4), "is endless"),
        (batches(), [], "gave no batches"),
    ],
)
def test_what_is_no_source_of_batches_is_refused(train, validation, message):
    with pytest.raises(jaxtrain.JaxtrainError, match=message):
        trainer(train, val_loader=validation).fit(steps=1)


def test_several_processes_refuse_an_iterable(monkeypatch):
    monkeypatch.setattr(jax, "process_count", lambda: 2)
    with pytest.raises(ConfigError, match=r"on 2 processes.*TaskLoader"):
        trainer(batches())


def test_pytorch_is_not_imported_for_those_who_do_without():
    program = """
import sys, numpy
from jaxtrain.training.iterables.loader import as_loader, as_validation
loader, validation = as_loader([(numpy.ones(2),)]), as_validation([(numpy.ones(2),)])[""]
loader.position(0), list(validation.sweep())
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True)
