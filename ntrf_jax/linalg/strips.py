"""Walk over a kernel's tiles from the host, embedding each row as seldom as memory allows.

Rows are cut into strips of one size, so the same few programs serve any n. The last strip
overlaps its neighbour.
"""

import functools
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ntrf_jax.compat.xla import matmul
from ntrf_jax.linalg.kernel import Kernel, restarting
from ntrf_jax.linalg.tiling import in_grid, packed, split_evenly, write_tile
from ntrf_jax.memory import WORTH_CHECKING, available_bytes, require_memory
from ntrf_jax.progress import Progress, silent
from ntrf_jax.pytrees import Rows, row_count, take_rows


def rows_in_memory(row_bytes: int, n: int, reserved: float = 0) -> int:
    """Return how many of n embedded rows to keep at once, beside `reserved` bytes."""
    if n * row_bytes <= WORTH_CHECKING:
        return n
    free = available_bytes() - reserved
    remedy = "Use fewer outputs or trainable weights."
    require_memory(4 * row_bytes, "Working on two rows", remedy, free)
    return min(n, int(free / 2 // row_bytes))  # the other half is for the work on them


class _Strips:
    """Rows in equal strips. Fewer rows than a strip are filled up with copies of the last."""

    def __init__(self, kernel: Kernel, x: Rows, size: int) -> None:
        self.kernel, self.x, self.size, self.n = kernel, x, size, row_count(x)
        self.starts = np.clip(np.arange(0, self.n, size), 0, max(0, self.n - size)).tolist()

    def embed(self, start: int) -> Rows:
        if self.n == self.size:
            return self.kernel.embed(self.x)
        numbers = np.minimum(start + np.arange(self.size), self.n - 1)
        return self.kernel.embed(take_rows(self.x, numbers))


def _cut(
    kernel: Kernel, sides: list[Rows], size: int | None, reserved: float
) -> tuple[list[_Strips], int]:
    """Return the strips of each side, and how many of the first side's fit in memory."""
    counts = list(map(row_count, sides))
    sizes = [min(size, n) if size else kernel.strip_size(n) for n in counts]
    wanted = -(-counts[0] // sizes[0]) * sizes[0] + sum(sizes[1:])
    room = rows_in_memory(kernel.row_bytes(sides[0]), wanted, reserved)
    if room < wanted:
        # A power of two, so that a little less free memory needs no new programs.
        most = 2 ** int(np.log2(max(1, room / 3)))
        sizes = [split_evenly(n, min(most, s))[1] for n, s in zip(counts, sizes, strict=True)]
    held = counts[0] if room == wanted else max(1, (room - sizes[-1]) // sizes[0])
    return [_Strips(kernel, x, s) for x, s in zip(sides, sizes, strict=True)], held


def _tiles(
    kernel: Kernel, strips: list[_Strips], held: int, progress: Progress
) -> Iterator[tuple[int, int, jax.Array]]:
    """Yield (first row, first column, tile). With one side, those on and above the diagonal."""
    rows, columns, symmetric = strips[0], strips[-1], len(strips) == 1
    count, pair, done = len(rows.starts), kernel.embedded, 0
    total = count * (count + 1) // 2 if symmetric else count * len(columns.starts)
    progress("kernel", 0, total)
    for first in range(0, count, held):
        own = rows.starts[first : first + held]
        panel = {} if symmetric else {i: rows.embed(i) for i in own}
        for j in columns.starts[first * symmetric :]:
            strip = columns.embed(j)
            if symmetric and j in own:
                panel[j] = strip
            for i in panel:
                values = pair.among(strip) if symmetric and i == j else pair(panel[i], strip)
                # Running ahead of the device would keep every strip alive.
                yield i, j, jax.block_until_ready(values)
                done += 1
                progress("kernel", done, total)
            del strip
        del panel


@restarting
def kernel_matrix(
    kernel: Kernel,
    x1: Rows,
    x2: Rows | None = None,
    *,
    size: int | None = None,
    reserved: float = 0,
    progress: Progress = silent,
) -> jax.Array:
    """Return the matrix, shape (..., n1, n2). Without x2, one triangle is mirrored.

    A kernel may give each example k rows of the matrix. `size` overrules its strip size, and
    `reserved` is the memory that the result needs.
    """
    if x2 is not None and row_count(x2) < row_count(x1):  # keep the smaller side in memory
        return kernel_matrix(kernel, x2, x1, size=size, reserved=reserved, progress=progress).mT
    strips, held = _cut(kernel, [x1] if x2 is None else [x1, x2], size, reserved)
    out = None
    for i, j, values in _tiles(kernel, strips, held, progress):
        k = values.shape[-1] // strips[-1].size
        shape = (*values.shape[:-2], k * strips[0].n, k * strips[-1].n)
        if values.shape == shape:
            out = values
            continue
        out = jnp.zeros(shape, values.dtype) if out is None else out
        out = _written(out, values, k * i, k * j, mirrored=x2 is None)
    assert out is not None
    return out


@functools.partial(jax.jit, static_argnames="mirrored", donate_argnums=0)
def _written(out: jax.Array, values: jax.Array, i: int, j: int, mirrored: bool) -> jax.Array:
    values = values[..., : out.shape[-2], : out.shape[-1]]
    out = write_tile(out, values, i, j)
    return write_tile(out, values.mT, j, i) if mirrored else out


@restarting
def lower_tiles(
    kernel: Kernel, x: Rows, reserved: float, progress: Progress = silent
) -> list[jax.Array]:
    """Return the tiles of the lower triangle, row by row, for each of the kernel's matrices.

    Copies of the last row fill the last tile. `reserved` is the memory that the result needs.
    """
    n = row_count(x)
    (rows,), held = _cut(kernel, [x], None, reserved)
    count, size = len(rows.starts), rows.size
    padded = _Strips(kernel, take_rows(x, np.minimum(np.arange(count * size), n - 1)), size)
    out: list[jax.Array] = []
    for j, i, values in _tiles(kernel, [padded], held, progress):
        values = values.reshape(-1, *values.shape[-2:])
        shape = packed(count, 0), *values.shape[1:]
        out = out or [jnp.zeros(shape, values.dtype) for _ in range(len(values))]
        out = _tiles_written(out, values, packed(i // size, j // size))
    return out


@functools.partial(jax.jit, donate_argnums=0)
def _tiles_written(out: list[jax.Array], values: jax.Array, place: int) -> list[jax.Array]:
    return [lax.dynamic_update_index_in_dim(a, values[g].T, place, 0) for g, a in enumerate(out)]


@restarting
def kernel_sums(kernel: Kernel, new: Rows, old: Rows, weights: np.ndarray) -> np.ndarray:
    """Return K(new, old) @ weights without forming that matrix."""
    (rows, columns), held = _cut(kernel, [new, old], None, 0)
    parts, covered = {}, 0
    for j in columns.starts:  # a row that two strips share counts in the first
        part = np.zeros((columns.size, weights.shape[1]))
        part[covered - j : columns.n - j] = weights[covered : j + columns.size]
        parts[j], covered = jax.device_put(part), j + columns.size
    sums = {i: jax.device_put(np.zeros((rows.size, weights.shape[1]))) for i in rows.starts}
    for i, j, values in _tiles(kernel, [rows, columns], held, silent):
        sums[i] = _added(sums[i], values, parts[j])
    out = np.empty((max(rows.n, rows.size), weights.shape[1]))
    for i, values in sums.items():
        out[i : i + rows.size] = values
    return out[: rows.n]


@jax.jit
def _added(total: jax.Array, values: jax.Array, weights: jax.Array) -> jax.Array:
    return total + matmul(values, weights)


@restarting
def kernel_diagonal(kernel: Kernel, x: Rows) -> np.ndarray:
    """Return each row's own value."""
    (rows,), _ = _cut(kernel, [x], None, 0)
    out = np.empty(max(rows.n, rows.size))
    for i in rows.starts:
        out[i : i + rows.size] = _diagonal(kernel.embedded, rows.embed(i))
    return out[: rows.n]


@jax.jit
def _diagonal(kernel: Kernel, a: Rows) -> jax.Array:
    return kernel.diagonal(a)


@restarting
def embed_in_grid(kernel: Kernel, x: Rows, grid: tuple[int, int], progress: Progress) -> Rows:
    """Return all the embedded rows with shape (count, size, ...). Padding holds anything."""
    if kernel.embedded is kernel:  # there is nothing to compute
        return jax.tree.map(lambda array: in_grid(array, grid), x)
    numbers = np.minimum(np.arange(grid[0] * grid[1]), row_count(x) - 1).reshape(grid)
    out = None
    for i, strip in enumerate(numbers):
        progress("gradients", i, grid[0])
        part = kernel.embed(take_rows(x, strip))
        out = jax.block_until_ready(
            _placed(_stack_like(part, grid[0]) if out is None else out, part, i)
        )
    progress("gradients", 1, 1)
    return out


@functools.partial(jax.jit, static_argnums=1)
def _stack_like(part: Rows, count: int) -> Rows:
    return jax.tree.map(lambda array: jnp.zeros((count, *array.shape), array.dtype), part)


@functools.partial(jax.jit, donate_argnums=0)
def _placed(stack: Rows, part: Rows, index: int) -> Rows:
    return jax.tree.map(lambda a, b: lax.dynamic_update_index_in_dim(a, b, index, 0), stack, part)
