import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxtrain.core.target import building_for
from jaxtrain.models.lm.loss import cross_entropy, language_model_loss
from tests.targets import CPU, H100

pytestmark = pytest.mark.usefixtures("optimized_compilation")


@pytest.fixture(params=[CPU, H100], ids=["cpu", "gpu"])
def target(request):
    with building_for(request.param):
        yield


def make_batch(rows=4, length=16):
    rng = np.random.default_rng(0)
    inputs, targets = rng.integers(0, 37, (2, rows, length), dtype=np.int32)
    return {"inputs": inputs, "targets": targets, "mask": rng.random((rows, length)) < 0.7}


@pytest.mark.parametrize(
    ("chunk", "objective"),
    [
        (16, lambda total, rows: total / 3),
        (4, lambda total, rows: total / 3),
        (4, lambda total, rows: rows @ jnp.array([1.0, -2.0, 0.5])),
        (4, lambda total, rows: total + rows[0] ** 2 / 50),
    ],
)
@pytest.mark.usefixtures("target")
@pytest.mark.parametrize("is_tied", [False, True])
def test_chunks_give_the_plain_loss_and_gradients(chunk, objective, is_tied):
    rng = np.random.default_rng(0)
    hidden, matrix = rng.normal(size=(3, 11, 8)), rng.normal(size=(8, 37))
    batch = make_batch(3, 11)
    targets, weights = batch["targets"], batch["mask"].astype("f")

    def chunked(hidden, matrix):
        return objective(*cross_entropy(hidden, matrix, targets, weights, chunk, is_tied)[:2])

    def plain(hidden, matrix):
        nats = optax.softmax_cross_entropy_with_integer_labels(hidden @ matrix, targets) * weights
        return objective(nats.sum(), nats.sum(1))

    found, expected = (
        jax.tree.leaves(jax.jit(jax.value_and_grad(f, (0, 1)))(hidden, matrix))
        for f in (chunked, plain)
    )
    for a, b in zip(found, expected, strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-5, atol=2e-5)


def test_rows_sum_their_scored_targets_and_padding_rows_count_for_nothing(tiny, forward):
    batch = make_batch()
    logits = np.asarray(forward(tiny(), batch["inputs"]))
    targets = np.where(np.arange(16) % 2, batch["targets"], logits.argmax(-1))
    nats = (
        np.log(np.exp(logits).sum(-1)) - np.take_along_axis(logits, targets[..., None], 2)[..., 0]
    )
    batch["mask"][1] = False
    batch |= {"targets": np.where(batch["mask"], targets, -100), "task_id": np.array([0, 0, 1, -1])}
    scored = batch["mask"] & [[True], [True], [True], [False]]

    loss = jax.jit(lambda: language_model_loss(tiny(), batch, None, accuracy=True))()
    np.testing.assert_allclose(loss.total, (nats * scored).sum(1), rtol=1e-5)
    np.testing.assert_allclose(loss.fused_total, (nats * scored).sum(), rtol=1e-5)
    np.testing.assert_array_equal(loss.weight, scored.sum(1))
    hits = (logits.argmax(-1) == targets) & scored
    np.testing.assert_array_equal(loss.metrics["token_accuracy"], hits.sum(1))


@pytest.mark.parametrize("scored", [[], [0], [10], [1, 4, 5, 9], [0, 2, 3, 7, 10]])
def test_chunks_without_a_target_are_not_computed(scored):
    rng = np.random.default_rng(0)
    hidden, matrix = rng.normal(size=(2, 11, 8)).astype("f"), rng.normal(size=(8, 37)).astype("f")
    targets, weights = rng.integers(0, 37, (2, 11)), np.zeros((2, 11), "f")
    weights[0, scored] = weights[1, scored[:1]] = 1
    nats = optax.softmax_cross_entropy_with_integer_labels(hidden @ matrix, targets) * weights
    # In chunks of 4 positions, the last unscored one is never reached. Else NaN would show.
    hidden[:, np.flatnonzero(weights[0] == 0)[-1]] = np.nan
    hidden[1] = np.nan_to_num(hidden[1])

    rows = jax.jit(cross_entropy, static_argnums=4)(hidden, matrix, targets, weights, 4)[1]
    np.testing.assert_allclose(rows, nats.sum(1), rtol=1e-5)


@pytest.mark.usefixtures("target")
def test_logits_of_any_size_give_the_exact_loss_and_an_id_past_the_vocabulary_none():
    logits = np.array([[-900, -901, -2000], [500, -500, 499], [0, 0, 0], [-1e30, 3, 3], [0, 0, 0]])
    hidden, targets = logits[:, None].astype("f"), np.array([[1], [1], [2], [1], [3]])
    rows = cross_entropy(hidden, np.eye(3, dtype="f"), targets, np.ones((5, 1), "f"), 4)[1]
    gap = np.log1p(np.exp(-1))
    np.testing.assert_allclose(rows, [1 + gap, 1000 + gap, np.log(3), np.log(2), np.nan], 1e-4)


@pytest.mark.usefixtures("target")
def test_a_target_that_shares_the_top_logit_is_not_counted_as_right():
    logits = np.array([[0, 0, 0], [2, 2, 1], [2, 1, 1], [1, 3, 1]], "f")[:, None]
    given = np.eye(3, dtype="f"), np.zeros((4, 1), int), np.ones((4, 1), "f")
    np.testing.assert_array_equal(cross_entropy(logits, *given, 4)[2], [0, 0, 1, 0])


def test_a_frozen_output_matrix_gets_no_gradient():
    arrays = np.ones((2, 8, 4), "f"), np.ones((4, 5), "f"), np.ones((2, 8), int), np.ones((2, 8))

    def products(argnums):
        gradient = jax.grad(lambda *given: cross_entropy(*given, *arrays[2:], 4)[0], argnums)
        return str(jax.make_jaxpr(gradient)(*arrays[:2])).count("dot_general")

    assert (products(0), products((0, 1))) == (2, 3)


def test_evaluation_does_not_pay_for_gradients():
    arrays = np.ones((2, 8, 4), "f"), np.ones((4, 5), "f"), np.ones((2, 8), int), np.ones((2, 8))
    assert str(jax.make_jaxpr(lambda: cross_entropy(*arrays, 4))()).count("dot_general") == 1


def test_a_long_sharded_batch_needs_neither_all_its_logits_nor_other_devices_rows(tiny):
    mesh = Mesh(np.array(jax.devices()), ("data",))
    rows, length, vocabulary = mesh.size, 4096, 20000
    batch = jax.device_put(make_batch(rows, length), NamedSharding(mesh, PartitionSpec("data")))
    model = tiny(vocab_size=vocabulary, num_layers=1, dropout=0.1)
    gradient = jax.grad(lambda m, b: language_model_loss(m, b, jax.random.key(0)).fused_total)
    compiled = jax.jit(gradient).lower(model, batch).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < length * vocabulary * 4 / 4
    for collective in ("all-gather", "all-to-all", "collective-permute"):
        assert collective not in compiled.as_text()
