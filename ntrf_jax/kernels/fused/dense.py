"""The covariances of flat rows: in float32 where no two of them are nearly parallel."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from ntrf_jax.compat.xla import matmul

# Beyond this cosine, a ReLU's slope magnifies float32's rounding to more than 1e-6.
_STEEP = 0.98


class Factor(NamedTuple):
    """Rows as they were given, their mean squares in the wider type, and a number for each."""

    rows: jax.Array
    variances: jax.Array
    numbers: jax.Array

    @staticmethod
    def of(rows: jax.Array, wide: Any, first: int) -> "Factor":
        numbers = first + jnp.arange(len(rows), dtype=jnp.int32)
        return Factor(rows, jnp.mean(rows.astype(wide) ** 2, axis=1), numbers)


def covariances(a: Factor, b: Factor, narrow: Any) -> jax.Array:
    """Return the mean products of the rows, in the wider type."""
    width, wide = a.rows.shape[1], a.variances.dtype
    is_same = a.numbers[:, None] == b.numbers[None]

    def products(dtype: Any) -> jax.Array:
        return matmul(a.rows.astype(dtype), b.rows.astype(dtype).T)

    def finished(products: jax.Array) -> jax.Array:
        return jnp.where(is_same, a.variances[:, None], products.astype(wide) / width)

    if narrow == wide:
        return finished(products(wide))
    rough = products(narrow)
    left, right = (jnp.sqrt(_STEEP * width * side.variances).astype(narrow) for side in (a, b))
    is_safe = (jnp.abs(rough) <= left[:, None] * right[None]) | is_same
    return lax.cond(is_safe.all(), lambda: finished(rough), lambda: finished(products(wide)))
