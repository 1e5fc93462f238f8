"""The kernel between new rows and the training rows, for variances."""

from collections.abc import Callable

import numpy as np

from ntrf_jax.linalg.kernel import Kernel
from ntrf_jax.linalg.strips import kernel_diagonal, kernel_matrix
from ntrf_jax.linalg.tiling import split_evenly
from ntrf_jax.pytrees import Rows, row_count, take_rows

NEW_ROWS_AT_ONCE = 512


def posterior_variances(
    kernel: Kernel, rows: Rows, new_rows: Rows, explained: Callable[[np.ndarray], np.ndarray]
) -> np.ndarray:
    """Return k(x, x) - explained(k(rows, x)) for each new row x."""
    count, size = split_evenly(n := row_count(new_rows), NEW_ROWS_AT_ONCE, 32)
    # Parts of one size share their programs.
    parts = np.minimum(np.arange(count * size), n - 1).reshape(count, size)
    columns = (kernel_matrix(kernel, rows, take_rows(new_rows, part)) for part in parts)
    known = np.concatenate([explained(np.asarray(matrix)) for matrix in columns])
    return kernel_diagonal(kernel, new_rows) - known[:n]
