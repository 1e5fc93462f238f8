"""Cholesky factorization by tiles: half the memory of LAPACK's, at the matrix-product rate."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.linalg import solve_triangular
from jax.typing import DTypeLike

from ntrf_jax.compat.threads import serial_blas
from ntrf_jax.compat.xla import matmul
from ntrf_jax.linalg.operator import Index, Operator, StoredKernel
from ntrf_jax.linalg.tiling import packed
from ntrf_jax.progress import Progress, silent
from ntrf_jax.pytrees import pytree


@pytree
class CholeskyFactor:
    """L with L Lᵀ = A. Diagonal tiles hold their inverses, so that solving only multiplies."""

    lower: StoredKernel

    def _forward(self, strips: jax.Array, first: Index = 0) -> jax.Array:
        """Return L⁻¹ b, where b is zero above strip `first`."""
        tile = self.lower.tile

        def solve_strip(i: jax.Array, z: jax.Array) -> jax.Array:
            rest = lax.fori_loop(first, i, lambda j, r: r - matmul(tile(i, j), z[j]), z[i])
            return z.at[i].set(matmul(tile(i, i), rest))

        return lax.fori_loop(first, len(strips), solve_strip, strips)

    def _backward(self, strips: jax.Array) -> jax.Array:
        """Return L⁻ᵀ b."""
        count, tile = len(strips), self.lower.tile

        def solve_strip(step: jax.Array, z: jax.Array) -> jax.Array:
            j = count - 1 - step
            rest = lax.fori_loop(j + 1, count, lambda i, r: r - matmul(z[i], tile(i, j)), z[j])
            return z.at[j].set(matmul(rest, tile(j, j)))

        # Going back on row vectors saves transposing every tile.
        return lax.fori_loop(0, count, solve_strip, strips.mT).mT

    def solve(self, vectors: jax.Array) -> jax.Array:
        """Return A⁻¹ vectors for shape (N, k), to the precision of the factor."""
        strips = vectors.reshape(*self.lower.grid, -1).astype(self.lower.tiles.dtype)
        return self._backward(self._forward(strips)).reshape(vectors.shape).astype(vectors.dtype)

    @jax.jit
    def forward(self, vectors: Any) -> jax.Array:
        """Return L⁻¹ vectors for shape (N, k), in their dtype, which may be the wider."""
        return self._forward(vectors.reshape(*self.lower.grid, -1)).reshape(vectors.shape)

    @jax.jit
    def backward(self, vectors: Any) -> jax.Array:
        """Return L⁻ᵀ vectors likewise."""
        return self._backward(vectors.reshape(*self.lower.grid, -1)).reshape(vectors.shape)

    @jax.jit
    def multiply_within_groups(self, vectors: Any, starts: Any) -> jax.Array:
        """Return Σ_j L_ij vectors_j over j from starts[i] to i. `starts` does not decrease."""
        count, size = self.lower.grid
        strips, starts = vectors.reshape(count, size, -1), starts.reshape(count, size)

        def multiply_strip(i: jax.Array) -> jax.Array:
            def multiply_tile(j: jax.Array, tile: jax.Array) -> jax.Array:
                is_in_group = j * size + jnp.arange(size)[None] >= starts[i][:, None]
                return matmul(jnp.where(is_in_group, tile, 0), strips[j])

            inverse = self.lower.tile(i, i).astype(strips.dtype)
            diagonal = solve_triangular(inverse, jnp.eye(size, dtype=strips.dtype), lower=True)
            return lax.fori_loop(
                starts[i, 0] // size,
                i,
                lambda j, total: total + multiply_tile(j, self.lower.tile(i, j)),
                multiply_tile(i, diagonal),
            )

        return lax.map(multiply_strip, jnp.arange(count)).reshape(vectors.shape)

    @jax.jit
    def pivots(self) -> jax.Array:
        """Return the squared diagonal of L. NaN shows that the factorization broke down."""
        return self.lower.diagonal() ** -2

    @jax.jit
    def inverse_diagonal(self) -> jax.Array:
        """Return the diagonal of A⁻¹: the squared column norms of L⁻¹."""
        count, size = self.lower.grid
        identity = jnp.eye(size, dtype=self.lower.tiles.dtype)

        def of_strip(j: jax.Array) -> jax.Array:
            unit = jnp.zeros((count, size, size), identity.dtype).at[j].set(identity)
            return jnp.sum(self._forward(unit, j) ** 2, axis=(0, 1))

        return lax.map(of_strip, jnp.arange(count)).ravel()


@serial_blas()
def cholesky(
    kernel: Operator, shift: jax.Array, dtype: DTypeLike, progress: Progress = silent
) -> CholeskyFactor:
    """Factor kernel + diag(shift) in `dtype`."""
    count, size = kernel.grid
    tiles = jnp.zeros((packed(count, 0), size, size), dtype)
    for i in range(count):
        progress("factorization", i**3, count**3)
        tiles = _factor_row(tiles, kernel, shift, i).block_until_ready()
    progress("factorization", count**3, count**3)
    return CholeskyFactor(StoredKernel(tiles))


@functools.partial(jax.jit, donate_argnums=0)
def _factor_row(tiles: jax.Array, kernel: Operator, shift: jax.Array, i: jax.Array) -> jax.Array:
    identity = jnp.eye(kernel.grid[1], dtype=tiles.dtype)

    def factor_tile(j: jax.Array, tiles: jax.Array) -> jax.Array:
        def subtract(p: jax.Array, rest: jax.Array) -> jax.Array:
            return rest - matmul(tiles[packed(i, p)], tiles[packed(j, p)].T)

        rest = lax.fori_loop(0, j, subtract, kernel.tile(i, j).astype(tiles.dtype))

        def on_diagonal() -> jax.Array:
            shifted = rest + jnp.diag(shift.reshape(kernel.grid)[i].astype(rest.dtype))
            return solve_triangular(jnp.linalg.cholesky(shifted), identity, lower=True)

        inverse = tiles[packed(j, j)]
        tile = lax.cond(i == j, on_diagonal, lambda: matmul(rest, inverse.T))
        return lax.dynamic_update_index_in_dim(tiles, tile, packed(i, j), 0)

    return lax.fori_loop(0, i + 1, factor_tile, tiles)
