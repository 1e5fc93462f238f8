"""Cut a kernel matrix into tiles, and assemble it from them."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ntrf_jax.compat.xla import materialize
from ntrf_jax.devices import on_cpu
from ntrf_jax.memory import available_bytes, require_memory
from ntrf_jax.pytrees import Rows, row_count, slice_rows

TileFunction = Callable[[Rows, Rows], jax.Array]
"""Maps two sets of rows to their kernel tile, shape (..., rows, columns)."""


def largest_tile() -> int:
    """A CPU tile stays in cache; an accelerator needs a larger one to be kept busy."""
    return 512 if on_cpu() else 4096


def tile_within_memory(tile: Callable[..., jax.Array], row: Any, *rest: Any, at_most: int) -> int:
    """Return the rows per side at which XLA's plan for tile(a, b, *rest) takes little memory."""
    budget = min(available_bytes() / 4, 2e9 if on_cpu() else 8e9)
    size = at_most
    while True:
        rows = jax.tree.map(lambda a, n=size: jax.ShapeDtypeStruct((n, *a.shape), a.dtype), row)
        plan: Any = jax.jit(tile).lower(rows, rows, *rest).compile().memory_analysis()
        needed = plan.temp_size_in_bytes + plan.output_size_in_bytes
        if needed <= budget or size == 1:
            require_memory(needed, "The kernel of one pair of rows", "Use a smaller model.")
            return size
        size = max(1, int(0.8 * size * (budget / needed) ** 0.5))


def split_evenly(n: int, largest: int, multiple: int = 1) -> tuple[int, int]:
    """Return the fewest tiles that cover n rows, and the smallest size with which they do."""
    count = -(-n // largest)
    return count, -(-n // (count * multiple)) * multiple


def grid_for(n: int, devices: int = 1) -> tuple[int, int]:
    """Return the tile count, a multiple of `devices`, and the tile size for n rows."""
    # Rounding sizes up lets small data sets of similar size share compiled programs.
    count, size = split_evenly(-(-n // devices), largest_tile(), 32 if n <= largest_tile() else 8)
    return count * devices, size


def packed(i: Any, j: Any) -> Any:
    """Return the position of tile (i, j), i ≥ j, in a stored triangle."""
    return i * (i + 1) // 2 + j


def pad_rows(array: np.ndarray, order: int) -> np.ndarray:
    """Append zero rows up to `order`."""
    return np.pad(array, [(0, order - len(array))] + [(0, 0)] * (array.ndim - 1))


def in_grid(array: np.ndarray, grid: tuple[int, int]) -> jax.Array:
    """Pad host rows, and put them on the device with shape (count, size, ...)."""
    array, (count, size) = np.asarray(array), grid
    if on_cpu() or count == 1:
        return jax.device_put(pad_rows(array, count * size).reshape(*grid, *array.shape[1:]))
    # Copying every row on the host would take longer than an accelerator's whole kernel.
    strips = [array[i * size : (i + 1) * size] for i in range(count)]
    return _stacked([s if len(s) == size else pad_rows(s, size) for s in strips])


_stacked = jax.jit(jnp.stack)


def mirrored_lower(values: jax.Array) -> jax.Array:
    """Return the exactly symmetric matrices with these lower triangles."""
    i, j = _indices(values)
    return jnp.where(i >= j, values, values.mT)


def _indices(values: jax.Array) -> tuple[jax.Array, ...]:
    return tuple(lax.broadcasted_iota(np.int32, values.shape, values.ndim - k) for k in (2, 1))


def assemble(
    tile: TileFunction,
    rows: Rows,
    columns: Rows | None = None,
    *,
    diagonal: Callable[[Rows], jax.Array] | None = None,
    largest: int | None = None,
) -> jax.Array:
    """Return the kernel matrix, shape (..., n1, n2), computed one tile at a time.

    Without `columns` one triangle is computed and mirrored, and `diagonal` may supply exact
    diagonal values. The last tile overlaps its neighbour, so any n works without padding.
    """
    largest, symmetric = largest or largest_tile(), columns is None
    columns = rows if symmetric else columns
    shape = row_count(rows), row_count(columns)

    def on_diagonal(values: jax.Array, strip: Rows) -> jax.Array:
        values = mirrored_lower(values)
        if diagonal is None:
            return values
        return jnp.where(jnp.equal(*_indices(values)), diagonal(strip)[..., None], values)

    if max(shape) <= largest:
        return on_diagonal(tile(rows, rows), rows) if symmetric else tile(rows, columns)
    like = jax.eval_shape(lambda: tile(slice_rows(rows, 0, 1), slice_rows(columns, 0, 1)))
    out = jnp.zeros((*like.shape[:-2], *shape), like.dtype)
    if symmetric:
        return _fill_triangle(out, tile, rows, largest, on_diagonal)
    (starts, height), (others, width) = (_cover(n, -(-n // largest)) for n in shape)
    partners = np.tile(others, (len(starts), 1))
    return _fill(out, tile, (rows, starts, height), (columns, partners, width))


def _fill_triangle(
    out: jax.Array,
    tile: TileFunction,
    rows: Rows,
    largest: int,
    on_diagonal: Callable[[jax.Array, Rows], jax.Array],
) -> jax.Array:
    # With an odd count of strips, each meets the next half of the others, going round.
    count = -(-row_count(rows) // largest) | 1
    starts, size = _cover(row_count(rows), count)
    partners = starts[(np.arange(count)[:, None] + np.arange(1, count // 2 + 1)) % count]
    out = _fill(out, tile, (rows, starts, size), (rows, partners, size), lambda values, *_: values)

    def finish(values: jax.Array, strip: Rows, same: jax.Array) -> jax.Array:
        return lax.cond(same, lambda: on_diagonal(values, strip), lambda: values)

    # A diagonal tile takes three of its quarters. Those on the diagonal come last, so that they
    # also overwrite the corners where tiles overlap.
    half = -(-size // 2)
    upper, lower = starts, starts + size - half
    i, j = np.r_[lower, upper, lower], np.r_[upper, upper, lower]
    return _fill(out, tile, (rows, i, half), (rows, j[:, None], half), finish)


def _fill(
    out: jax.Array,
    tile: TileFunction,
    rows: tuple[Rows, np.ndarray, int],
    columns: tuple[Rows, np.ndarray, int],
    mirrored: Callable[[jax.Array, Rows, jax.Array], jax.Array] | None = None,
) -> jax.Array:
    """Write tiles of (examples, starts, size), with a row of column starts for each row start.

    With `mirrored`, each tile passes through it and is also written across the diagonal.
    """

    # Recomputing tiles in the backward pass keeps the memory of `grad` at one matrix.
    @jax.checkpoint
    def tile_at(strip: Rows, i: jax.Array, j: jax.Array) -> jax.Array:
        values = materialize(lambda: tile(strip, slice_rows(columns[0], j, columns[2])), j)
        return mirrored(values, strip, i == j) if mirrored else values

    def write_row(out: jax.Array, starts: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, None]:
        i, partners = starts
        strip = slice_rows(rows[0], i, rows[2])

        def write_next(out: jax.Array, j: jax.Array) -> tuple[jax.Array, None]:
            values = tile_at(strip, i, j)
            out = write_tile(out, values, i, j)
            return (write_tile(out, values.mT, j, i) if mirrored else out), None

        return lax.scan(write_next, out, partners)

    return lax.scan(write_row, out, (jnp.asarray(rows[1]), jnp.asarray(columns[1])))[0]


def _cover(n: int, count: int) -> tuple[np.ndarray, int]:
    """Return the starts and the size of `count` equal strips that cover n rows."""
    size = -(-n // count)
    return np.minimum(np.arange(count) * size, n - size).astype(np.int32), size


def write_tile(out: jax.Array, values: jax.Array, i: Any, j: Any) -> jax.Array:
    """Return `out` with a tile whose first entry is at (i, j)."""
    return lax.dynamic_update_slice(out, values, (*[jnp.zeros_like(i)] * (out.ndim - 2), i, j))
