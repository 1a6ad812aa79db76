import collections
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from jaxtrain.training.checkpoints.plain_data import decode, encode

KEYS = st.none() | st.booleans() | st.integers() | st.text() | st.binary() | st.just("__type__")
VALUES = st.recursive(
    KEYS | st.floats(),
    lambda inner: (
        st.lists(inner)
        | st.tuples(inner, inner)
        | st.dictionaries(KEYS | st.tuples(KEYS), inner)
        | st.lists(inner).map(lambda items: collections.deque(items, 3))
    ),
    max_leaves=10,
)


def round_trip(value):
    return decode(json.loads(json.dumps(encode(value))))


@given(VALUES)
def test_values_come_back_with_their_types(value):
    assert repr(round_trip(value)) == repr(value)


@given(hnp.arrays(hnp.scalar_dtypes() | hnp.byte_string_dtypes(), hnp.array_shapes(min_side=0)))
def test_arrays_come_back_bit_for_bit(array):
    back = round_trip(array)
    assert (back.dtype, back.shape, back.tobytes()) == (array.dtype, array.shape, array.tobytes())
    assert back.flags.writeable


@pytest.mark.parametrize(
    "value",
    [
        {1, 2},
        frozenset("a"),
        np.float32(0.1),
        np.str_("红"),
        np.array(["a", "红楼"]),
        np.array([1, None]),
        np.ones(2, jnp.bfloat16),
        collections.Counter("aab"),
        collections.OrderedDict(b=1, a=2),
        collections.defaultdict(list, a=[1]),
        np.random.default_rng(0).bit_generator.state,
    ],
)
def test_what_callbacks_often_keep_comes_back(value):
    assert repr(round_trip(value)) == repr(value)


def test_a_random_key_comes_back_as_a_key():
    assert round_trip(jax.random.key(3)) == jax.random.key(3)


@pytest.mark.parametrize("value", [object(), np.zeros(1, [("a", int)])])
def test_anything_else_is_refused(value):
    with pytest.raises(TypeError, match="cannot be stored"):
        encode([value])
