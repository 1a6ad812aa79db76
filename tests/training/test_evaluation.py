import types

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxtrain
from jaxtrain.testing import RecordLoss, RecordMetric
from tests.training import toy


def numbers(values, batch_size):
    tasks = values if isinstance(values, dict) else {"default": values}
    rows = {name: [{"v": np.float32(v), "text": f"n{v}"} for v in vs] for name, vs in tasks.items()}
    return jaxtrain.TaskLoader(rows, batch_size)


def value(model, batch, key):
    return batch["v"] + 0 * model["w"].sum()


def evaluate(val_loader, loss=value, **options):
    mesh = jaxtrain.make_mesh()
    trainer = toy.trainer(
        loss=loss, train=numbers(range(4), 4), val_loader=val_loader, mesh=mesh, **options
    )
    return trainer.evaluate()


@pytest.mark.parametrize("batch_size", [1, 5, 64])
@pytest.mark.parametrize("loss", [value, lambda *a: value(*a).mean()], ids=["rows", "scalar"])
def test_each_row_counts_once_on_four_devices(batch_size, loss):
    results = evaluate(numbers(range(13), batch_size), loss)
    assert (results["val/tokens"], results["val/loss"]) == (13, pytest.approx(6))


@pytest.mark.parametrize("loss", [value, lambda *a: value(*a).mean()], ids=["rows", "scalar"])
def test_evaluation_and_prediction_take_the_microbatches_of_training(loss):
    seen, predicted = set(), []

    def noting(model, batch, key=None):
        seen.add(len(batch["v"]))
        return (
            loss(model, batch, key)
            if key is not None
            else {"v": jnp.outer(batch["v"], jnp.array([1, 2]))}
        )

    metric = types.SimpleNamespace(
        reset=list, update=lambda found, _: predicted.extend(found["v"].tolist()), compute=int
    )
    options = {"accumulation": 3, "predict_fn": noting, "metrics": {"none": metric}}
    train, val = numbers(range(12), 12), numbers(range(31), 12)
    results = toy.trainer(loss=noting, train=train, val_loader=val, **options).evaluate()
    assert (results["val/tokens"], results["val/loss"]) == (31, pytest.approx(15))
    assert predicted == [[v, 2 * v] for v in range(31)]
    assert max(seen - {12}) == 4  # The whole batch is only traced, for the form of the result.


def test_evaluation_needs_no_more_memory_than_training():
    def loss(model, batch, key):
        hidden = jnp.tanh(batch[:, None, None] * model["w"])
        return (jnp.sort(hidden) @ hidden).sum((1, 2))  # No compiler fuses a sort away.

    state = jaxtrain.TrainState.create({"w": jnp.ones((32, 32))}, optax.sgd(0.1))
    scratch = [
        make(loss, 64).trace(state, np.ones(512, "f")).lower().compile().memory_analysis()
        for make in (jaxtrain.make_eval_step, jaxtrain.make_train_step)
    ]
    assert 0 < scratch[0].temp_size_in_bytes <= scratch[1].temp_size_in_bytes


def test_tasks_of_5_and_103_rows_are_each_counted_once_under_a_balanced_loader():
    results = evaluate(numbers({"small": range(5), "large": range(103)}, 8))
    assert (results["val/tokens/small"], results["val/loss/small"]) == (5, 2)
    assert (results["val/tokens/large"], results["val/loss/large"]) == (103, 51)
    assert results["val/loss"] == pytest.approx((5 * 2 + 103 * 51) / 108)


def test_several_validation_sets_and_metrics_with_weights_of_their_own():
    def loss(model, batch, key):
        v = value(model, batch, key)
        odd = v % 2
        return jaxtrain.Loss(v, jnp.ones_like(v), {"double": 2 * v, "odd": (v * odd, odd)})

    results = evaluate(
        {"one": numbers([1, 2, 3], 4), "two": numbers({"a": [4], "b": [5]}, 4)}, loss
    )
    assert (results["val/loss/one"], results["val/loss/two/b"], results["val/loss"]) == (2, 5, 3)
    assert (results["val/double"], results["val/odd"], results["val/odd/one"]) == (6, 3, 2)
    assert "val/odd/two/a" not in results


def test_host_metrics_get_every_row_once_with_its_text_and_no_padding():
    class Collect:
        def reset(self):
            self.pairs = []

        def update(self, predictions, batch):
            self.pairs += zip(predictions["twice"].tolist(), batch["text"], strict=True)

        def compute(self):
            return {"rows": len(self.pairs)}

    collect = Collect()
    results = evaluate(
        numbers(range(13), 5),
        predict_fn=lambda model, batch: {"twice": 2 * batch["v"]},
        metrics={"seen": collect},
    )
    assert collect.pairs == [(2 * v, f"n{v}") for v in range(13)]
    assert results["val/seen/rows"] == 13


def test_validation_noise_is_the_same_at_every_step():
    import jax

    history = toy.History()
    noise = lambda model, batch, key: jax.random.normal(key, (4,)) + 0 * model["w"].sum()  # noqa: E731
    toy.trainer([history], loss=noise, eval_every=1, log_every=1).fit(steps=3)
    assert len(set(history["val/loss"].values())) == 1
    assert len(set(history["train/loss"].values())) == 3


def macro_f1(predicted, labels):
    hits = [((predicted == c) & (labels == c)).sum() for c in range(3)]
    return np.mean([2 * hits[c] / ((predicted == c).sum() + (labels == c).sum()) for c in range(3)])


class MacroF1:
    def reset(self):
        self.predicted, self.labels = [], []

    def update(self, predictions, batch):
        self.predicted += list(predictions)
        self.labels += list(batch["label"])

    def compute(self):
        return macro_f1(np.array(self.predicted), np.array(self.labels))


@pytest.mark.parametrize(
    "key, score", [("val/accuracy", lambda p, y: (p == y).mean()), ("val/f1", macro_f1)]
)
def test_a_classifier_stops_early_and_keeps_its_best_checkpoint(tmp_path, key, score):
    random = np.random.default_rng(0)
    labels = random.choice(3, 150, p=[0.6, 0.3, 0.1])
    xs = (1.5 * np.eye(3, 8)[labels] + random.normal(size=(150, 8))).astype(np.float32)
    rows = [{"x": x, "label": y} for x, y in zip(xs, labels, strict=True)]

    def loss(model, batch, key):
        logits = model(batch["x"])
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch["label"])
        correct = logits.argmax(-1) == batch["label"]
        return jaxtrain.Loss(losses, jnp.ones_like(losses), {"accuracy": correct})

    model = nnx.Linear(8, 3, rngs=nnx.Rngs(0))
    model.kernel[...] = -jnp.eye(8, 3) / 2  # Wrong on purpose, so that there is much to learn.
    trainer = jaxtrain.Trainer(
        jaxtrain.TrainState.create(model, optax.adam(0.03)),
        loss,
        jaxtrain.TaskLoader(rows[:64], 16),
        jaxtrain.TaskLoader(rows[64:], 16),
        [
            jaxtrain.EarlyStopping(key, "max", patience=6),
            jaxtrain.ModelCheckpoint(0, keep_last=1, monitor=key, mode="max", load_best=True),
            RecordLoss(1.0),
            RecordMetric(key, 0.5, "max"),
        ],
        tmp_path,
        predict_fn=lambda model, batch: model(batch["x"]).argmax(-1),
        metrics={"f1": MacroF1()},
    )
    model = trainer.fit(epochs=100).model

    scores = toy.logged(tmp_path, key)
    best = max(scores, key=scores.get)
    assert trainer.step == best + 6 * 4 < 400
    assert {int(p.name) for p in (tmp_path / "checkpoints").iterdir()} == {best, trainer.step}
    assert score(np.array(model(xs[64:]).argmax(-1)), labels[64:]) == pytest.approx(scores[best])


@pytest.mark.parametrize("seconds, lines", [(0, []), (20, [2, 4])])
def test_only_a_long_evaluation_says_how_far_it_is(monkeypatch, caplog, seconds, lines):
    now = [0]

    def slowly(state, batch):
        now[0] += seconds
        return batch

    monkeypatch.setattr("jaxtrain.training.progress_lines.monotonic", lambda: now[0])
    with caplog.at_level("INFO", "jaxtrain"):
        toy.trainer(val_loader=jaxtrain.TaskLoader(toy.rows(20), 4), batch_fn=slowly).evaluate()
    assert caplog.messages == [f"Batches evaluated: {done}" for done in lines]
