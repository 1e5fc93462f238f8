"""The leading eigenpairs of a positive semidefinite operator, from a block Krylov space.

SciPy's `eigsh` reads the kernel once for every vector, and its `lobpcg` stalls on a low rank.
"""

from collections.abc import Callable

import numpy as np

from ntrf_jax.compat.threads import serial_blas
from ntrf_jax.progress import Progress

_MOST_STEPS = 500
MOST_BLOCKS = 10


def block_width(k: int) -> int:
    """More vectors than are wanted widen the gap on which the last one's progress depends."""
    return k + max(8, k // 2)


@serial_blas()
def leading_eigenpairs(
    times: Callable[[np.ndarray], np.ndarray],
    n: int,
    k: int,
    tolerance: float,
    rounding: float,
    progress: Progress,
) -> tuple[np.ndarray, np.ndarray]:
    """Return k eigenpairs whose residuals are within tolerance · λ, or the `rounding` of λ_max."""
    width, first = block_width(k), None
    basis = images = np.empty((n, 0))
    block = np.random.default_rng(0).normal(size=(n, width))
    for _ in range(_MOST_STEPS):
        for _ in range(2):  # a block that the basis already spans turns into new directions
            block = np.linalg.qr(block - basis @ (basis.T @ block))[0]
        basis, images = np.c_[basis, block], np.c_[images, times(block)]
        values, turn = np.linalg.eigh((projected := basis.T @ images) + projected.T)
        values, turn = values[::-1] / 2, turn[:, ::-1]
        vectors = basis @ turn[:, :width]
        block = images @ turn[:, :width] - vectors * values[:width]
        allowed = np.maximum(tolerance * values[:k], max(4 * rounding, 1e-14) * abs(values).max())
        sizes = np.linalg.norm(block[:, :k], axis=0)
        if (sizes <= allowed).all():
            return values[:k], vectors[:, :k]
        digits = np.log(np.max(sizes / allowed))
        first = first or digits
        progress("eigenpairs", max(0, first - digits), first)
        if len(values) >= MOST_BLOCKS * width:
            basis, images = basis @ turn[:, : 3 * width], images @ turn[:, : 3 * width]
    raise ArithmeticError(f"The eigenpairs did not reach {tolerance:g}. Use a looser tolerance.")
