"""Kernels whose values, or whose diagonal, were computed beforehand."""

import jax
import jax.numpy as jnp
import numpy as np

from ntrf_jax.linalg.kernel import Kernel
from ntrf_jax.pytrees import Rows, pytree, static


@pytree
class Precomputed(Kernel):
    """A given matrix, whose rows are known by their indices."""

    matrix: jax.Array
    dtype: type = static()  # the precision in which it was computed

    @property
    def entry_error(self) -> float:
        return float(np.finfo(self.dtype).eps)

    def __call__(self, a: jax.Array, b: jax.Array) -> jax.Array:
        return self.matrix[a[:, None], b[None, :]]

    def diagonal(self, a: jax.Array) -> jax.Array:
        return self.matrix[a, a]


def own_dtype(matrix: np.ndarray) -> type:
    """Float32 if the entries use its last digits and no more, whatever they were cast to since."""
    with np.errstate(over="ignore"):
        narrow = matrix.astype(np.float32)
    is_rounded = (narrow == matrix).all() and (narrow.view(np.uint32) & 1).any()
    return np.float32 if is_rounded else np.float64


@pytree
class WithDiagonal(Kernel):
    """A kernel on rows (x, index, own value), so that any tile knows a row from its copy."""

    base: Kernel

    def __call__(self, a: Rows, b: Rows) -> jax.Array:
        values = self.base(a[0], b[0]).astype(a[2].dtype)
        return jnp.where(a[1][:, None] == b[1][None, :], a[2][:, None], values)

    def diagonal(self, a: Rows) -> jax.Array:
        return a[2]
