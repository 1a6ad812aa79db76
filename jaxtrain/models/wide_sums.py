"""Operations whose gradient is a long sum, which is taken in float32 for 16-bit inputs.

JAX sums a gradient in the dtype of its input. bfloat16 has 8 bits, so a sum stops growing at about
256 equal terms. Matrix products and `jnp.sum` are safe; lookups and broadcasts are not.
"""

import jax
import jax.numpy as jnp

from jaxtrain.core import tuning


def widen(x: jax.Array) -> jax.Array:
    """`x` in at least float32."""
    return x.astype(jnp.promote_types(x.dtype, jnp.float32))


def add(x: jax.Array, shared: jax.Array) -> jax.Array:
    """`x + shared`, where `shared` is broadcast to the shape of `x`, as a bias is over rows."""
    return x + jnp.broadcast_to(widen(shared), x.shape).astype(shared.dtype)


@jax.custom_jvp
def lookup(table: jax.Array, ids: jax.Array) -> jax.Array:
    """Rows of `table [count, width]`, as `[*ids.shape, width]`. The table itself is never widened.

    An id past the table gives NaN, where indexing would silently use the last row.
    """
    return jnp.take(table, ids, axis=0)


@lookup.defjvp
def _lookup_jvp(primals: tuple, tangents: tuple) -> tuple[jax.Array, jax.Array]:
    (table, ids), (d_table, _) = primals, tangents
    if not tuning.has_quick_scatter():
        return lookup(table, ids), _lookup_by_product(d_table, ids)
    d_rows = jnp.take(widen(d_table), ids, axis=0, fill_value=0)
    return lookup(table, ids), d_rows.astype(table.dtype)


@jax.checkpoint  # The one-hot matrix lives only while it is used.
def _lookup_by_product(table: jax.Array, ids: jax.Array) -> jax.Array:
    """Its gradient is a matrix product, where that of indexing is a scatter."""
    return jax.nn.one_hot(ids, len(table), dtype=table.dtype) @ table


def at_positions(x: jax.Array, positions: jax.Array) -> jax.Array:
    """`[rows, length, ...]` at each row's `positions`, `[rows, count]`."""
    rows, length, *rest = x.shape
    found = jax.vmap(lookup)(jnp.asarray(x).reshape(rows, length, -1), jnp.asarray(positions))
    return found.reshape(rows, -1, *rest)
