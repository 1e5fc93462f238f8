"""Other ways to a model's exact NTK, tiled so that each fits in the same memory."""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

import ntrf_jax as ntrf

MEMORY_GB = 8
# Of five tiles of Jacobians that fit, one is streamed past these, and one is working memory.
_HELD = 3


def rows_of(x: Any, start: int, size: int) -> Any:
    return jax.tree.map(lambda leaf: leaf[start : start + size], x)


def _clock(function: Callable[..., Any], *args: Any) -> tuple[float, Any]:
    start = time.perf_counter()
    result = jax.block_until_ready(function(*args))
    return time.perf_counter() - start, result


class Tiled(NamedTuple):
    """A peer. `pair(a, b)` takes what `prepare` makes of rows; b is None on the diagonal."""

    name: str
    tile: int
    pair: Callable[[Any, Any], Any]
    prepare: Callable[[Any], Any] = lambda rows: rows
    held: int = 1
    joins: bool = False  # whether a pair is computed as one tile of twice the rows

    def matrix(self, x: Any) -> np.ndarray:
        """Compute one triangle of equal tiles."""
        n = len(jax.tree.leaves(x)[0])
        size = n if self.joins and n <= 2 * self.tile else -(-n // -(-n // self.tile))
        starts, out = np.minimum(np.arange(0, n, size), n - size).tolist(), np.empty((n, n), "f")
        for first in range(0, len(starts), self.held):
            panel = {}
            for j in starts[first:]:
                strip = self.prepare(rows_of(x, j, size))
                panel |= {j: strip} if len(panel) < self.held else {}
                for i in panel:
                    values = np.asarray(self.pair(panel[i], None if i == j else strip))
                    out[i : i + size, j : j + size], out[j : j + size, i : i + size] = (
                        values,
                        values.T,
                    )
                del strip
        return out

    def estimate(self, x: Any) -> tuple[float, np.ndarray]:
        """Return the seconds for the triangle, from its second tile, and that tile.

        The tiles on the diagonal are counted as free, and the last, smaller ones by their share.
        """
        count = len(jax.tree.leaves(x)[0]) / self.tile
        strips = [_clock(self.prepare, rows_of(x, start, self.tile)) for start in (0, self.tile)]
        tiles = [_clock(self.pair, strips[0][1], strips[1][1]) for _ in range(2)]
        preparing, pairing = (min(seconds for seconds, _ in runs) for runs in (strips, tiles))
        prepared = np.arange(count, 0, -self.held).sum()
        return preparing * prepared + pairing * count * (count - 1) / 2, np.asarray(tiles[0][1])


def by_jacobians(name: str, jacobians: Callable[[Any], list[Any]], numbers: int, k: int) -> Tiled:
    """`jacobians` gives host arrays with `numbers` entries a row. BLAS multiplies them fastest."""

    def pair(a: list[Any], b: list[Any] | None) -> np.ndarray:
        flat = [[np.asarray(j).reshape(len(j), -1) for j in side] for side in (a, b or a)]
        return np.stack([p @ q.T for p, q in zip(*flat, strict=True)]).sum(axis=0) / k

    return Tiled(name, int(MEMORY_GB * 1e9 / (4 * numbers) / (_HELD + 2)), pair, jacobians, _HELD)


def vmapped_grad(apply_fn: Callable[..., jax.Array], params: Any, k: int) -> Tiled:
    jacobians = jax.jit(jax.vmap(jax.jacrev(lambda p, row: apply_fn(p, row[None])[0]), (None, 0)))
    numbers = k * sum(leaf.size for leaf in jax.tree.leaves(params))
    return by_jacobians("`vmap(grad)`", lambda x: jax.tree.leaves(jacobians(params, x)), numbers, k)


def neural_tangents(
    apply_fn: Callable[..., jax.Array], params: Any, implementation: int, tile: int
) -> Tiled:
    options = {"vmap_axes": 0, "implementation": implementation}
    kernel_fn = jax.jit(ntrf.load_neural_tangents().empirical_ntk_fn(apply_fn, **options))
    return Tiled(f"neural-tangents {implementation}", tile, lambda a, b: kernel_fn(a, b, params))
