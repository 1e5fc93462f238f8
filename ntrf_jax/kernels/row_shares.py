"""A kernel matrix whose rows are spread over devices."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from numpy.typing import ArrayLike

from ntrf_jax.checks import check_count
from ntrf_jax.linalg.sharding import SPLIT, WHOLE, flat_mesh, per_device, place, to_host
from ntrf_jax.memory import memory_shares, require_memory
from ntrf_jax.precision import unlisted


class ShardedRows(NamedTuple):
    """`padded` is sharded by rows. JAX needs equal shares, so rows from `n` on are zero."""

    padded: jax.Array
    n: int

    def gather(self) -> np.ndarray:
        """Return the whole (n1, n2) matrix on every process."""
        return to_host(self.padded)[: self.n]


def sharded_kernel(
    kernel: Callable[..., jax.Array], x1: ArrayLike, x2: ArrayLike | None = None, *, mesh: Mesh
) -> ShardedRows:
    """Return kernel(x1, x2) with each device computing and holding its own rows.

    Args:
        kernel: such as `functools.partial(analytic_ntk, depth=5)`.
        x1: any number of rows. Every process passes the same values.
        x2: by default x1, with the diagonal as `kernel(x1)` has it.
        mesh: the devices, of any shape.
    """
    rows, mesh = np.asarray(unlisted(x1)), flat_mesh(mesh)
    columns, n = rows if x2 is None else np.asarray(unlisted(x2)), len(rows)
    check_count(n, "the number of rows")
    itemsize = jax.dtypes.canonicalize_dtype(np.result_type(rows, np.float32)).itemsize
    size = 2 * itemsize * n * len(columns) / memory_shares(mesh)
    require_memory(size, f"Each share of a {n:,} × {len(columns):,} kernel", "Use more devices.")
    numbers = np.arange(n + -n % mesh.size, dtype=np.int32)
    shares = place((rows[np.minimum(numbers, n - 1)], numbers), mesh, SPLIT)
    return ShardedRows(_rows(*shares, place(columns, mesh, WHOLE), kernel, mesh, n, x2 is None), n)


@functools.partial(jax.jit, static_argnums=(3, 4, 5, 6))
def _rows(
    x1: jax.Array,
    numbers: jax.Array,
    x2: jax.Array,
    kernel: Callable[..., jax.Array],
    mesh: Mesh,
    n: int,
    symmetric: bool,
) -> jax.Array:
    def share(x1: jax.Array, numbers: jax.Array, x2: jax.Array) -> jax.Array:
        values = kernel(x1, x2)
        if symmetric:
            own = jax.vmap(lambda row: kernel(row[None], None)[0, 0])(x1)
            values = values.at[jnp.arange(len(x1)), numbers].set(own, mode="drop")
        return jnp.where(numbers[:, None] < n, values, 0)

    return per_device(share, mesh, SPLIT, SPLIT, WHOLE)(x1, numbers, x2)
