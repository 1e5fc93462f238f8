"""What every kernel function does first."""

from typing import Any

import jax
from jax.typing import ArrayLike

from ntrf_jax.checks import check_matrix_shape
from ntrf_jax.memory import WORTH_CHECKING, require_memory
from ntrf_jax.precision import as_floats
from ntrf_jax.pytrees import is_traced


def kernel_inputs(
    x1: ArrayLike, x2: ArrayLike | None, matrices: int = 1
) -> tuple[jax.Array, jax.Array | None]:
    """Check shapes and the result's size. The second array is None for a symmetric kernel."""
    rows, *others = as_floats(x1) if x2 is None or x2 is x1 else as_floats(x1, x2)
    columns = others[0] if others else rows
    check_matrix_shape(rows.shape, "x1")
    check_matrix_shape(columns.shape, "x2")
    if rows.shape[1] != columns.shape[1]:
        raise ValueError(
            f"x1 and x2 must have the same features; got shapes {rows.shape} and {columns.shape}."
        )
    check_kernel_fits(matrices * rows.dtype.itemsize, len(rows), len(columns), rows)
    return rows, (columns if others else None)


def check_kernel_fits(bytes_per_pair: int, n1: int, n2: int, inputs: Any) -> None:
    """Refuse a matrix that cannot fit. A traced call may be sharded or never run, so it passes."""
    size = bytes_per_pair * n1 * n2
    if size > WORTH_CHECKING and not is_traced(inputs):
        require_memory(size, f"A {n1:,} × {n2:,} kernel", "Compute it in strips of rows.")
