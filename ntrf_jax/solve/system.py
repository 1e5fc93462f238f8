"""One solver for (K + ridge) a = b on every route.

It runs preconditioned conjugate gradients and measures the residual in float64. The dense route
is preconditioned by a Cholesky factor; the others iterate in float32 with a Nyström one.
"""

import enum
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from ntrf_jax.checks import reject_rows
from ntrf_jax.devices import on_cpu
from ntrf_jax.kernels.matrix import Precomputed, WithDiagonal
from ntrf_jax.linalg.cholesky import CholeskyFactor
from ntrf_jax.linalg.iterative import Preconditioner, conjugate_gradients, start_iterate
from ntrf_jax.linalg.kernel import FeatureKernel, Kernel
from ntrf_jax.linalg.operator import (
    LazyKernel,
    Operator,
    StoredKernel,
    diagonal,
    flat_rows,
    product,
    product_in_steps,
    store,
    whole_matrix,
    with_dtype,
)
from ntrf_jax.linalg.sharding import ShardedKernel, to_host
from ntrf_jax.linalg.strips import kernel_diagonal, kernel_matrix
from ntrf_jax.linalg.tiling import grid_for, pad_rows
from ntrf_jax.progress import Progress, silent
from ntrf_jax.pytrees import Rows, row_count, take_rows
from ntrf_jax.solve.ladder import Rung
from ntrf_jax.solve.problem import Problem
from ntrf_jax.solve.routes import nystrom_rank

# Up to this n, a float32 factor saves too little time to be worth trying.
LARGEST_SMALL = 2048
# The least pivot, as a share of the diagonal, at which a factor of each precision is trusted.
_LEAST_PIVOT = {np.float32: 1e-3, np.float64: 1e-9}
_STEP_LIMIT = 1000


class Status(enum.Enum):
    """How a solve ended."""

    SOLVED = "every column met its tolerance"
    STALLED = "the residual stopped falling above the tolerance"
    SINGULAR = "even the float64 factorization broke down"


class Solution(NamedTuple):
    """Coefficients a and (K + ridge) a, both (n, k), and each column's ‖residual‖ / ‖b‖."""

    coefficients: np.ndarray
    fitted: np.ndarray
    residual: np.ndarray
    status: Status

    def of_columns(self, chosen: np.ndarray) -> "Solution":
        """Return the solution for some right-hand sides."""
        a, fitted, residual, status = self
        return Solution(a[:, chosen], fitted[:, chosen], residual[chosen], status)


def for_tiles(problem: Problem, progress: Progress) -> tuple[Kernel, Rows]:
    """Return the kernel and the rows from which tiles are to be computed."""
    kernel, rows = problem.kernel, problem.rows
    numbers = np.arange(row_count(rows))
    if problem.precompute:
        matrix = kernel_matrix(kernel, rows, reserved=8 * len(numbers) ** 2, progress=progress)
        return Precomputed(matrix, np.float32 if kernel.is_rounded else np.float64), numbers
    if kernel.knows_copies:
        return WithDiagonal(kernel), (rows, numbers, kernel_diagonal(kernel, rows))
    return kernel, rows


class KernelSystem:
    """The kernel of n rows, ready for any number of right-hand sides. Use it inside `float64()`."""

    def __init__(
        self, problem: Problem, *, ridge: ArrayLike | None = 0.0, progress: Progress = silent
    ) -> None:
        """With a ridge of None, nothing is factored until `set_ridge`."""
        self.kernel, self.rows, self.route, _, self.mesh = problem
        self.n, self.progress = row_count(self.rows), progress
        self.usual_tolerance = 1e-6 if self.route == "dense" else 1e-4
        devices = self.mesh.size if self.mesh else 1
        self.lazy = LazyKernel.of(*for_tiles(problem, progress), devices, progress)
        self.exact = self._spread(self.lazy)
        if self.route == "dense":
            self.exact = store(self.lazy, jnp.float64, silent if problem.precompute else progress)
        self.diagonal = to_host(diagonal(self.exact))[: self.n]
        remedy = "Check the kernel_fn, or the model's weights."
        reject_rows(~np.isfinite(self.diagonal), "The kernel is not finite", remedy)
        self.factor: CholeskyFactor | None = None
        self.preconditioner: Preconditioner | None = None
        if ridge is not None:
            self.set_ridge(ridge)

    def _spread(self, lazy: LazyKernel) -> Operator:
        return lazy if self.mesh is None else ShardedKernel.of(lazy, self.mesh)

    def _float32_kernel(self) -> Operator:
        kernel = self._spread(with_dtype(self.lazy, jnp.float32))
        if self.route != "cached":
            return kernel
        return (
            kernel.stored()
            if isinstance(kernel, ShardedKernel)
            else store(kernel, jnp.float32, self.progress)
        )

    def on_same_rows(self, kernel: Kernel) -> Operator:
        """Return another kernel of these rows, on the same devices."""
        return self._spread(LazyKernel(kernel, self.lazy.rows, self.lazy.present))

    def columns(self, indices: np.ndarray) -> np.ndarray:
        """Return a few of the kernel's columns, on the host."""
        return to_host(_columns(self.exact, indices))[: self.n]

    def submatrix(self, indices: np.ndarray) -> np.ndarray:
        """Return the kernel among some rows, on the host."""
        if isinstance(self.exact, StoredKernel):
            padded = pad_rows(indices, math.prod(grid_for(len(indices))))
            matrix = _entries(self.exact, padded)
        else:
            matrix = whole_matrix(LazyKernel.of(*self.part(indices)[:2]))
        return np.array(matrix)[: len(indices), : len(indices)]

    def part(self, indices: np.ndarray) -> Problem:
        """Return the dense problem of some rows, which need not be embedded again."""
        rows = flat_rows(jax.device_get(self.lazy.rows))
        return Problem(self.lazy.kernel, take_rows(rows, indices), "dense")

    def set_ridge(self, ridge: ArrayLike) -> None:
        """Prepare for another ridge: a share of the kernel's mean diagonal, or one per row."""
        self.ridge = np.asarray(ridge) * np.full(self.n, self.diagonal.mean())
        self.shift = jnp.asarray(np.r_[self.ridge, np.ones(self.exact.order - self.n)])
        self.factor = self.preconditioner = None  # frees the old ones first
        self.fast = self.exact
        rungs = [Rung(np.float32), Rung(np.float64)][self.n <= LARGEST_SMALL :]
        if self.route != "dense":
            rungs = [
                Rung(np.float32 if self.kernel.is_rounded else np.float64, nystrom_rank(self.n))
            ]
        for rung in rungs:
            inverse = rung.inverse(self.exact, self.shift, self._landmarks, self.progress)
            if not isinstance(inverse, CholeskyFactor):
                self.preconditioner = jax.block_until_ready(inverse)
                self.fast = self._float32_kernel()  # only now, when the scratch space is free again
            elif self._is_trusted(inverse, rung):
                self.factor = self.preconditioner = inverse
                return
            del inverse

    def _landmarks(self) -> np.ndarray:
        return np.random.default_rng(0).permutation(self.n)

    def _is_trusted(self, factor: CholeskyFactor, rung: Rung) -> bool:
        least = _LEAST_PIVOT[rung.dtype] * (self.diagonal + self.ridge)
        if rung.dtype == np.float64 and self.ridge.all():  # no true pivot is below its ridge
            least = np.minimum(least, self.ridge / 2)
        return bool((np.asarray(factor.pivots())[: self.n] > least).all())

    def _padded(self, vectors: np.ndarray) -> np.ndarray:
        return pad_rows(vectors.astype(np.float64), self.exact.order)

    def apply(self, vectors: np.ndarray) -> np.ndarray:
        """Return (K + ridge) @ vectors in float64, for shape (n, k)."""
        if isinstance(self.exact, LazyKernel) and not isinstance(self.lazy.kernel, FeatureKernel):
            outputs = to_host(product_in_steps(self.exact, self._padded(vectors), self.progress))
        else:
            outputs = to_host(product(self.exact, self._padded(vectors)))
        return outputs[: self.n] + self.ridge[:, None] * vectors

    def precondition(self, vectors: np.ndarray) -> np.ndarray:
        """Apply the approximate inverse alone."""
        return to_host(_precondition(self.preconditioner, self._padded(vectors)))[: self.n]

    def inverse_diagonal(self) -> np.ndarray:
        """Return the diagonal of (K + ridge)⁻¹ on the dense route, at the factor's precision."""
        if self.factor is None:
            raise ArithmeticError("The kernel matrix is singular. Use a larger ridge.")
        self.progress("leave-one-out", 0, 1)
        return np.asarray(self.factor.inverse_diagonal(), float)[: self.n]

    def solve(
        self,
        rhs: np.ndarray,
        tolerance: float | np.ndarray,
        *,
        mask: np.ndarray | None = None,
        start: np.ndarray | None = None,
    ) -> Solution:
        """Solve for rhs of shape (n, k) until ‖residual‖ ≤ tolerance · ‖rhs‖, or no longer falls.

        A boolean `mask` like rhs restricts each column's system to some rows. The tolerance may
        differ by column. Check the result's `status`: a nearly singular system cannot reach it.
        """
        if self.preconditioner is None:
            return Solution(0 * rhs, 0 * rhs, np.ones(rhs.shape[1]), Status.SINGULAR)
        keep = np.ones(rhs.shape) if mask is None else mask
        size = np.maximum(_column_norms(keep * rhs), np.finfo(float).tiny)
        if start is not None:
            a = keep * start
        else:  # a Cholesky factor alone is often close enough
            a = keep * self.precondition(keep * rhs) if self.factor else np.zeros(rhs.shape)
        fitted = self.apply(a) if a.any() else np.zeros(rhs.shape)
        best, least = None, np.inf
        while True:
            residual = keep * (rhs - fitted)
            solution = Solution(a, fitted, _column_norms(residual) / size, Status.STALLED)
            worst = (solution.residual / tolerance).max()
            if worst <= 1:
                return solution._replace(status=Status.SOLVED)
            if best is not None and not worst < 0.5 * least:
                if self.fast is self.exact:
                    return solution if worst < least else best
                self.fast = self.exact  # float32 is too coarse for this kernel
                a, fitted = best.coefficients, best.fitted
                best = None
                continue
            best, least = solution, worst
            reduction = 1e-10 if self.fast is self.exact else 1e-5
            target = size * np.maximum(0.7 * tolerance, reduction * solution.residual)
            a = a + self._iterate(residual, target, keep)
            fitted = self.apply(a)

    def _iterate(self, rhs: np.ndarray, target: np.ndarray, keep: np.ndarray) -> np.ndarray:
        """Run conjugate gradients in chunks, and report progress in digits gained."""
        state, mask = start_iterate(self._padded(rhs)), jnp.asarray(self._padded(keep))
        digits = np.log((_column_norms(rhs) / target).max())
        # About a second's work between two visits to the host.
        chunk = max(1, int((2e9 if on_cpu() else 5e11) / self.n**2))
        for limit in range(chunk, _STEP_LIMIT + chunk, chunk):
            limit = min(limit, _STEP_LIMIT)
            state = conjugate_gradients(
                self.fast, self.shift, self.preconditioner, state, target, limit, mask
            )
            excess = (_column_norms(to_host(state.residual)) / target).max()
            if not excess > 1:
                break
            self.progress("conjugate gradients", max(0, digits - np.log(excess)), digits)
        self.progress("conjugate gradients", 1, 1)
        return to_host(state.solution)[: self.n]


@jax.jit
def _columns(kernel: Operator, indices: Any) -> jax.Array:
    return kernel.columns(indices)


@jax.jit
def _entries(kernel: StoredKernel, indices: Any) -> jax.Array:
    return kernel.entries(indices[:, None], indices[None, :])


@jax.jit
def _precondition(preconditioner: Preconditioner, vectors: jax.Array) -> jax.Array:
    return preconditioner.solve(vectors)


def _column_norms(vectors: np.ndarray) -> np.ndarray:
    return np.sqrt(np.einsum("ij,ij->j", vectors, vectors))
