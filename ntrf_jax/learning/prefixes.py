"""Kernel ridge regression on every prefix of the rows, from one Cholesky factor.

With K + ridge = L Lᵀ, z = L⁻¹y and a = L⁻¹k(x), the fit to the first i rows is a[:i]ᵀ z[:i]. For
the next row, a is that row of L. A column of ones beside y centres each fit on its own mean.
"""

import bisect
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ntrf_jax.compat.threads import serial_blas
from ntrf_jax.linalg.cholesky import CholeskyFactor, cholesky
from ntrf_jax.linalg.kernel import Kernel
from ntrf_jax.linalg.operator import LazyKernel, product, product_in_steps, store, triangle_entries
from ntrf_jax.linalg.tiling import grid_for, pad_rows, split_evenly
from ntrf_jax.memory import available_bytes, require_memory
from ntrf_jax.progress import Progress
from ntrf_jax.pytrees import Rows, row_count
from ntrf_jax.solve.problem import Problem
from ntrf_jax.solve.routes import LARGEST_FACTORED
from ntrf_jax.solve.system import LARGEST_SMALL, for_tiles

# A class must lead by more than rounding to count as predicted.
TIE = 1e-9
# The entries of the kernel with test rows that are held at a time.
_TEST_ENTRIES = 3e7


def _bytes(n: int, dtype: type, row_bytes: int, columns: int, costly: bool) -> float:
    rows = 8 * n * n if costly else 2 * n * row_bytes
    scratch = 8 * (16 * n * columns + 4 * min(_TEST_ENTRIES, 1024 * n) + 16 * grid_for(n)[1] ** 2)
    return np.dtype(dtype).itemsize * triangle_entries(grid_for(n)) + rows + scratch


def require_room(n: int, row_bytes: int, columns: int, costly: bool) -> None:
    """Refuse more rows than can be factored, and say how many can."""
    available = available_bytes()

    def needed(n: int) -> float:
        return _bytes(n, np.float32, row_bytes, columns, costly)

    fitting = bisect.bisect(range(1, n), 0.95 * available, key=needed)
    remedy = f"Up to {fitting:,} rows fit: take a random sample of them (--subsample)."
    require_memory(needed(n), f"The learning curve of {n:,} rows", remedy, available)


def leads(scores: Any, targets: Any) -> Any:
    """Return how far the marked class is ahead of the others, along the first axis."""
    xp = scores.__array_namespace__()
    own = xp.where(targets > 0, scores, -xp.inf).max(axis=0)
    return own - xp.where(targets > 0, -xp.inf, scores).max(axis=0)


class Prefixes:
    """The fits to all the prefixes. Use it inside `float64()`.

    Attributes:
        split: the prefix whose predictions of all later rows are known.
        later: those predictions.
        error: the largest effect of the factor's rounding on a later row's prediction, as a share
            of the targets' spread, or on the complexity.
    """

    def __init__(
        self,
        kernel: Kernel,
        rows: Rows,
        targets: np.ndarray,
        shift: float,
        *,
        split: int,
        tolerance: float,
        progress: Progress,
    ) -> None:
        n, k = targets.shape
        self.n, self.split, self.shift, self.progress = n, split, shift, progress
        self.centre, self.spread = targets.mean(axis=0), targets.std(axis=0)
        self.columns = np.c_[targets - self.centre, np.ones(n)]
        self.means = np.cumsum(self.columns[:, :k], axis=0) / np.arange(1, n + 1)[:, None]
        sizes = kernel.row_bytes(rows), k + 1, kernel.costly
        fits = _bytes(n, np.float64, *sizes) <= available_bytes()
        is_roomy = 2 * _bytes(n, np.float64, *sizes) <= available_bytes() and n <= LARGEST_FACTORED
        problem = Problem(kernel, rows, "dense", precompute=kernel.costly)
        self.kernel = LazyKernel.of(*for_tiles(problem, progress), progress=progress)
        if is_roomy and not kernel.costly:  # the check reads it again
            self.kernel = store(self.kernel, jnp.float64, progress)
        is_narrow_first = not fits or (n > LARGEST_SMALL and tolerance >= 1e-6)
        for dtype in [np.float32] * is_narrow_first + [np.float64] * fits:
            self._factor(dtype)
            if self.error <= tolerance:
                return
            del self.factor
        remedy = "Use a larger ridge" + " or tolerance, or fewer rows, so that float64 fits" * (
            not fits
        )
        raise ArithmeticError(
            f"The kernel is too close to singular for predictions right to {tolerance:g}, or is "
            f"not positive semidefinite. {remedy}."
        )

    def _factor(self, dtype: type) -> None:
        n, split, order = self.n, self.split, self.kernel.order
        shift = np.r_[np.full(n, self.shift), np.ones(order - n)]
        self.factor = cholesky(self.kernel, jnp.asarray(shift), dtype, self.progress)
        self.diagonal = np.sqrt(np.asarray(self.factor.pivots(), float))[:n, None]
        self.error = np.inf
        if not np.isfinite(self.diagonal).all():
            return
        self.z = np.asarray(self.factor.forward(pad_rows(self.columns, order)))[:n]
        own = self.z[:split, :-1] - self.z[:split, -1:] * self.means[split - 1]
        a = np.asarray(self.factor.backward(pad_rows(own, order)))
        if isinstance(self.kernel, LazyKernel):
            fitted = np.asarray(product_in_steps(self.kernel, a, self.progress))
        else:
            fitted = np.asarray(product(self.kernel, a))
        self.later = fitted[split:n] + self.means[split - 1] + self.centre
        # With an exact factor this would give `own` again, and zeros below it.
        again = np.asarray(self.factor.forward(fitted + shift[:, None] * a))[:n]
        drift = np.abs(self.diagonal * again)[split:].max() / (self.spread.max() or 1)
        form = abs(np.sum(own * (again[:split] - own))) / (np.sum(own**2) or 1)
        self.error = float(np.max([drift, form / 2]))

    @serial_blas()
    def online(self, starts: np.ndarray) -> np.ndarray:
        """Return the prediction of each row i from the first starts[i] rows, or zeros from none."""
        if (starts == np.arange(self.n)).all():
            residuals = self.diagonal * self.z
        else:
            order = self.kernel.order
            padded = pad_rows(self.z, order), np.r_[starts, self.n : order]
            residuals = np.asarray(self.factor.multiply_within_groups(*padded))[: self.n]
        sums = self.columns - residuals
        scores = sums[:, :-1] + (1 - sums[:, -1:]) * self.means[starts - 1] + self.centre
        return np.where(starts[:, None] > 0, scores, 0)

    def complexity(self, gain: float, offset: float) -> np.ndarray:
        """Return each prefix's √(vᵀ(K + ridge)⁻¹v / size) for v = gain · y + offset."""
        z = gain * self.z[:, :-1] + self.z[:, -1:] * (gain * self.centre + offset)
        return np.sqrt(np.cumsum(np.mean(z**2, axis=1)) / np.arange(1, self.n + 1))

    def tested(
        self, columns_of: Callable[[np.ndarray], Any], targets: np.ndarray, *, classes: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return each prefix's mean test error, and the predictions of the last.

        `columns_of` gives the kernel between all the rows and some test rows.
        """
        total, last, tests = np.zeros(self.n), [], len(targets)
        count, size = split_evenly(tests, max(1, int(_TEST_ENTRIES / (self.n + targets.shape[1]))))
        for done, numbers in enumerate(np.arange(count * size).reshape(count, size)):
            self.progress("test rows", done, count)
            real, numbers = numbers < tests, np.minimum(numbers, tests - 1)
            steps, test = (self.z, self.means), (targets[numbers].T, real)
            errors, scores = _tested(
                classes, self.factor, columns_of(numbers), steps, self.centre, test
            )
            total, last = total + np.asarray(errors), [*last, np.asarray(scores).T]
        return total / tests, np.concatenate(last)[:tests]


@functools.partial(jax.jit, static_argnums=0)
def _tested(
    classes: bool,
    factor: CholeskyFactor,
    columns: jax.Array,
    steps: tuple[jax.Array, jax.Array],
    centre: jax.Array,
    test: tuple[jax.Array, jax.Array],
) -> tuple[jax.Array, jax.Array]:
    (z, means), (targets, real), n = steps, test, row_count(steps)
    narrow = columns.astype(factor.lower.tiles.dtype)
    a = factor.forward(jnp.pad(narrow, [(0, factor.lower.order - n), (0, 0)]))[:n]

    def scores_of(sums: jax.Array, mean: jax.Array) -> jax.Array:
        return sums[:-1] + (1 - sums[-1:]) * mean[:, None] + centre[:, None]

    def step(sums: jax.Array, row: tuple[jax.Array, ...]) -> tuple[jax.Array, jax.Array]:
        a_i, z_i, mean = row
        sums += jnp.outer(z_i, a_i)
        scores = scores_of(sums, mean)
        errors = ~(leads(scores, targets) > TIE) if classes else ((scores - targets) ** 2).mean(0)
        return sums, jnp.sum(errors, where=real)

    sums, errors = lax.scan(step, jnp.zeros((z.shape[1], len(real))), (a, z, means))
    return errors, scores_of(sums, means[-1])
