"""The one view of a symmetric kernel that every solver uses: tiles, products and columns.

An operator has `count` × `count` tiles of `size` rows. Rows past the data are zero.
"""

import abc
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from ntrf_jax.compat.xla import materialize, matmul
from ntrf_jax.linalg.kernel import FeatureKernel, Kernel
from ntrf_jax.linalg.strips import embed_in_grid
from ntrf_jax.linalg.tiling import grid_for, in_grid, packed, split_evenly
from ntrf_jax.progress import Progress, silent
from ntrf_jax.pytrees import Rows, pytree, row_count

Index = jax.Array | int

# Up to this many vectors, copying a stored tile out costs more than multiplying by it.
FEW_VECTORS = 2


class Operator(abc.ABC):
    """A symmetric matrix of order N = count · size."""

    @property
    @abc.abstractmethod
    def grid(self) -> tuple[int, int]:
        """The tile count along one side, and the tile size."""

    @abc.abstractmethod
    def tile(self, i: Index, j: Index) -> jax.Array:
        """Return tile (i, j) for i ≥ j, shape (size, size)."""

    @abc.abstractmethod
    def columns(self, indices: jax.Array) -> jax.Array:
        """Return the given columns, shape (N, k)."""

    @abc.abstractmethod
    def diagonal(self) -> jax.Array:
        """Return the diagonal, shape (N,)."""

    @property
    def order(self) -> int:
        """N, the number of rows with padding."""
        return self.grid[0] * self.grid[1]

    def product(self, vectors: jax.Array) -> jax.Array:
        """Return K @ vectors for shape (N, k), reading each tile of one triangle once."""
        return tile_product(
            lambda _, i, j: self.tile(i, j), triangle(self.grid[0]), vectors, self.grid
        )


def tile_product(
    tile_at: Callable[[jax.Array, jax.Array, jax.Array], jax.Array],
    pairs: jax.Array | np.ndarray,
    vectors: jax.Array,
    grid: tuple[int, int],
) -> jax.Array:
    """Multiply by tile_at(k, i, j) and its mirror image for each (i, j) = pairs[k] with i ≥ 0."""
    strips = vectors.reshape(*grid, -1)

    def add_tile(total: jax.Array, item: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, None]:
        k, (i, j) = item
        tile = tile_at(k, i, j)
        down = jnp.where(i >= 0, matmul(tile, strips[j].astype(tile.dtype)), 0)
        across = jnp.where(i != j, matmul(strips[i].astype(tile.dtype).T, tile).T, 0)
        return total.at[i].add(down).at[j].add(across), None

    total, _ = lax.scan(
        add_tile, jnp.zeros_like(strips), (jnp.arange(len(pairs)), jnp.asarray(pairs))
    )
    return total.reshape(vectors.shape)


@pytree
class LazyKernel(Operator):
    """Computes each tile when it is needed, from embedded rows: memory is linear in n."""

    kernel: Kernel
    rows: Rows  # shape (count, size, ...)
    present: jax.Array  # (count, size); false for padding

    @staticmethod
    def of(kernel: Kernel, x: Rows, devices: int = 1, progress: Progress = silent) -> "LazyKernel":
        """Embed n host rows, in strips that divide evenly among the devices."""
        n = row_count(x)
        grid = grid_for(n, devices)
        rows = embed_in_grid(kernel, x, grid, progress)
        return LazyKernel(kernel.embedded, rows, in_grid(np.ones(n, bool), grid))

    @property
    def grid(self) -> tuple[int, int]:
        return self.present.shape[0], self.present.shape[1]

    def _strip(self, where: Any) -> tuple[Rows, jax.Array]:
        """Return some rows, and the mask of those that are data."""
        return jax.tree.map(lambda array: array[where], (self.rows, self.present))

    def _masked(self, a: tuple[Rows, jax.Array], b: tuple[Rows, jax.Array]) -> jax.Array:
        return jnp.where(a[1][:, None] & b[1][None, :], self.kernel(a[0], b[0]), 0)

    def tile(self, i: Index, j: Index) -> jax.Array:
        return self._masked(self._strip(i), self._strip(j))

    def product(self, vectors: jax.Array) -> jax.Array:
        if not isinstance(self.kernel, FeatureKernel):
            return super().product(vectors)
        present, rows = self.present.reshape(-1, 1), flat_rows(self.rows)
        return jnp.where(present, self.kernel.product(rows, jnp.where(present, vectors, 0)), 0)

    def columns(self, indices: jax.Array) -> jax.Array:
        return self.columns_in(jnp.arange(self.grid[0]), indices)

    def columns_in(self, strips: jax.Array, indices: jax.Array) -> jax.Array:
        """Return the given columns in the rows of some strips."""
        chosen = self._strip(jnp.divmod(indices, self.grid[1]))
        parts = lax.map(
            lambda i: materialize(lambda: self._masked(self._strip(i), chosen), i), strips
        )
        return parts.reshape(-1, parts.shape[-1])

    def diagonal(self) -> jax.Array:
        return self.diagonal_in(jnp.arange(self.grid[0]))

    def diagonal_in(self, strips: jax.Array) -> jax.Array:
        """Return the diagonal in some strips."""

        def of_strip(i: jax.Array) -> jax.Array:
            rows, present = self._strip(i)
            return jnp.where(present, self.kernel.diagonal(rows), 0)

        return lax.map(of_strip, strips).ravel()


@pytree
class StoredKernel(Operator):
    """Keeps the tiles of the lower triangle, row by row: half the memory of the matrix."""

    tiles: jax.Array

    @property
    def grid(self) -> tuple[int, int]:
        return int((2 * len(self.tiles)) ** 0.5), self.tiles.shape[-1]

    def tile(self, i: Index, j: Index) -> jax.Array:
        return self.tiles[packed(i, j)]

    def product(self, vectors: jax.Array) -> jax.Array:
        if vectors.shape[1] > FEW_VECTORS:
            return super().product(vectors)
        count, (i, j) = self.grid[0], triangle(self.grid[0]).T
        strips = vectors.reshape(*self.grid, -1).astype(self.tiles.dtype)
        down = matmul(self.tiles, strips[j])
        across = matmul(strips.mT[i], self.tiles).mT
        parts = jnp.concatenate([down, across]).astype(vectors.dtype)
        # A gather, because a GPU adds scattered terms in no fixed order.
        a, b = np.indices((count, count))
        places = packed(np.maximum(a, b), np.minimum(a, b)) + (a < b) * len(i)
        return parts[places].sum(axis=1).reshape(vectors.shape)

    def entries(self, rows: jax.Array, columns: jax.Array) -> jax.Array:
        """Return the entries at indices that broadcast together."""
        i, row = jnp.divmod(jnp.maximum(rows, columns), self.grid[1])
        j, column = jnp.divmod(jnp.minimum(rows, columns), self.grid[1])
        return self.tiles[packed(i, j), row, column]

    def columns(self, indices: jax.Array) -> jax.Array:
        return self.entries(jnp.arange(self.order)[None, :], indices[:, None]).T

    def diagonal(self) -> jax.Array:
        return self.entries(jnp.arange(self.order), jnp.arange(self.order))


def flat_rows(rows: Rows) -> Rows:
    """Join strips of shape (count, size, ...) into N rows."""
    return jax.tree.map(lambda array: array.reshape(-1, *array.shape[2:]), rows)


def triangle(count: int) -> np.ndarray:
    """Return the pairs (i, j) of the lower triangle, in storage order."""
    return np.stack(np.tril_indices(count), axis=1).astype(np.int32)


def triangle_entries(grid: tuple[int, int]) -> int:
    """Return how many numbers a stored triangle holds."""
    return grid[0] * (grid[0] + 1) // 2 * grid[1] ** 2


@jax.jit
def product(operator: Operator, vectors: jax.Array | np.ndarray) -> jax.Array:
    """`Operator.product`, compiled."""
    return operator.product(jnp.asarray(vectors))


def product_in_steps(operator: Operator, vectors: np.ndarray, progress: Progress) -> jax.Array:
    """The same in up to 32 parts, for a lazy kernel whose product may take minutes."""
    pairs, total = triangle(operator.grid[0]), jnp.zeros(vectors.shape)
    count, size = split_evenly(len(pairs), max(64, -(-len(pairs) // 32)))
    for done, part in enumerate(with_idle_pairs(pairs, size).reshape(count, size, 2)):
        progress("float64 product", done, count)
        total = _add_product(total, operator, part, vectors).block_until_ready()
    return total


def with_idle_pairs(pairs: np.ndarray, multiple: int) -> np.ndarray:
    """Pad to a multiple with pairs that `tile_product` skips."""
    return np.pad(pairs, [(0, -len(pairs) % multiple), (0, 0)], constant_values=-1)


@jax.jit
def _add_product(
    total: jax.Array, operator: Operator, pairs: jax.Array, vectors: jax.Array
) -> jax.Array:
    return total + tile_product(lambda _, i, j: operator.tile(i, j), pairs, vectors, operator.grid)


@jax.jit
def diagonal(operator: Operator) -> jax.Array:
    """`Operator.diagonal`, compiled."""
    return operator.diagonal()


def store(operator: Operator, dtype: DTypeLike, progress: Progress = silent) -> StoredKernel:
    """Compute one triangle and keep it in `dtype`."""
    count, size = operator.grid
    total = packed(count, 0)
    tiles = jnp.zeros((total, size, size), dtype)
    for i in range(count):
        progress("kernel", packed(i, 0), total)
        tiles = _store_row(tiles, operator, i).block_until_ready()
    progress("kernel", total, total)
    return StoredKernel(tiles)


@functools.partial(jax.jit, donate_argnums=0)
def _store_row(tiles: jax.Array, operator: Operator, i: jax.Array) -> jax.Array:
    def write(j: jax.Array, tiles: jax.Array) -> jax.Array:
        tile = materialize(lambda: operator.tile(i, j).astype(tiles.dtype), j)
        return lax.dynamic_update_index_in_dim(tiles, tile, packed(i, j), 0)

    return lax.fori_loop(0, i + 1, write, tiles)


@jax.jit
def whole_matrix(operator: Operator) -> jax.Array:
    """Return the whole matrix, padding included."""
    return operator.columns(jnp.arange(operator.order))


def with_dtype[T](tree: T, dtype: DTypeLike) -> T:
    """Convert the floating arrays of an operator."""
    return jax.tree.map(
        lambda leaf: leaf.astype(dtype) if jnp.issubdtype(leaf.dtype, jnp.floating) else leaf, tree
    )
