import dataclasses
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from hypothesis import given
from hypothesis import strategies as st

from jaxtrain.errors import ConfigError
from jaxtrain.models.lm.transformer import Transformer
from jaxtrain.models.transformer_config import TransformerConfig

TOKENS = np.random.default_rng(0).integers(0, 37, (2, 16))
BASE = TransformerConfig(200, 64, d_model=64, num_heads=4, num_layers=2, d_ff=96)
both_families = pytest.mark.parametrize("family", ["gpt2", "llama"])


def named(model):
    return {".".join(map(str, p)): v.get_value() for p, v in nnx.to_flat_state(nnx.state(model))}


@both_families
@given(cut=st.integers(1, 15), shift=st.integers(1, 36))
def test_a_later_token_cannot_change_an_earlier_prediction(tiny, forward, family, cut, shift):
    changed = np.where(np.arange(16) < cut, TOKENS, (TOKENS + shift) % 37)
    before, after = (np.asarray(forward(tiny(family), x)) for x in (TOKENS, changed))
    np.testing.assert_array_equal(before[:, :cut], after[:, :cut])
    assert not np.allclose(before[:, cut], after[:, cut])


@both_families
@given(cut=st.integers(1, 15))
def test_a_packed_record_is_predicted_as_if_alone(tiny, forward, family, cut):
    second = np.broadcast_to(np.arange(16) >= cut, TOKENS.shape)
    positions = np.arange(16) - cut * second
    packed = forward(tiny(family), TOKENS, segment_ids=1 + second, positions=positions)
    alone = forward(tiny(family), np.roll(TOKENS, -cut, axis=1))
    np.testing.assert_allclose(np.asarray(packed)[:, cut:], np.asarray(alone)[:, :-cut], atol=1e-4)


def test_dropout_follows_the_key_and_is_off_without_one_or_in_eval_mode(tiny, forward):
    model, plain = nnx.clone(tiny(dropout=0.5)), forward(tiny(), TOKENS)
    first, again, other = (forward(model, TOKENS, key=jax.random.key(n)) for n in (0, 0, 1))
    np.testing.assert_array_equal(first, again)
    assert not np.allclose(first, other)
    np.testing.assert_array_equal(forward(model, TOKENS), plain)
    model.eval()
    np.testing.assert_array_equal(forward(model, TOKENS, key=jax.random.key(0)), plain)


@both_families
def test_it_computes_in_the_dtype_of_its_parameters(tiny, family):
    half = jax.tree.map(lambda x: x.astype(jnp.bfloat16), tiny(family, dropout=0.5))
    assert jax.eval_shape(lambda: half(TOKENS, key=jax.random.key(0))).dtype == jnp.bfloat16


def test_initial_weights_are_independent_with_nanogpts_scales():
    weights = named(jax.jit(lambda key: Transformer(BASE, key))(jax.random.key(0)))
    matrices = {name: np.asarray(x) for name, x in weights.items() if x.ndim == 2}
    for name, matrix in matrices.items():
        std = 0.01 if name.endswith(("out.kernel", "down.kernel")) else 0.02
        assert matrix.std() == pytest.approx(std, rel=0.05), name
    correlations = np.corrcoef([matrix.ravel()[:4096] for matrix in matrices.values()])
    assert np.abs(correlations - np.eye(len(matrices))).max() < 0.08


def test_only_tables_are_called_embed_and_only_the_output_head(tiny):
    names = named(tiny("gpt2", tie_embeddings=False, qk_norm=True, bias=False))
    assert {n for n in names if "embed" in n} == {"embed_tokens", "embed_positions"}
    assert {n for n in names if "head" in n} == {"head.kernel"}
    assert not [n for n in names if "bias" in n]


def test_an_id_past_the_vocabulary_is_not_read_as_another(tiny, forward):
    assert np.isnan(forward(tiny(), np.full_like(TOKENS, 37))).all()


def test_rows_longer_than_the_position_table_are_refused(tiny):
    with pytest.raises(ConfigError, match=r"model\.max_len is 16.*17 tokens"):
        tiny("gpt2")(np.zeros((1, 17), int))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_heads": 5}, r"model\.num_heads is 5.*d_model to 70.*1, 2, 4, 8, 16, 32\."),
        ({"num_kv_heads": 3}, r"model\.num_kv_heads is 3.*1, 2, 4"),
        ({"head_dim": 7}, r"model\.head_dim is 7.*8"),
        ({"num_layers": 0}, r"model\.num_layers is 0"),
        ({"dropout": 1.0}, r"model\.dropout is 1\.0"),
        ({"norm_eps": float("nan")}, r"model\.norm_eps is nan"),
        ({"activation": "relu"}, r"model\.activation is 'relu'.*relu2"),
    ],
)
def test_a_wrong_shape_names_the_key_and_what_would_work(changes, message):
    with pytest.raises(ConfigError, match=message):
        dataclasses.replace(BASE, **changes)


@given(st.integers(1, 300), st.integers(1, 20), st.sampled_from(["rotary", "learned"]))
def test_the_suggested_width_is_accepted(d_model, num_heads, positions):
    shape = {"num_heads": num_heads, "positions": positions}
    try:
        config = dataclasses.replace(BASE, d_model=d_model, **shape)
    except ConfigError as error:
        width = int(re.search(r"d_model to (\d+)", str(error))[1])
        config = dataclasses.replace(BASE, d_model=width, **shape)
    assert config.head_width * num_heads == config.d_model
