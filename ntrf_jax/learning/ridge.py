"""Kernel ridge regression with duplicates merged, and its leave-one-out predictions."""

from typing import NamedTuple

import numpy as np

from ntrf_jax.kernels.sphere import SphereKernel
from ntrf_jax.learning.examples import Examples, LeftOut
from ntrf_jax.learning.held_out import GroupSolver, HeldOut, assign_folds
from ntrf_jax.progress import Progress, silent
from ntrf_jax.solve.problem import Problem
from ntrf_jax.solve.system import KernelSystem, Solution, Status

# Off the dense route, leverages come from neighbourhoods of this many rows,
_NEIGHBOURHOOD = 2048
# and are rescaled to agree with the exact ones of this many.
_CALIBRATION_ROWS = 32
# Other kernels than the sphere's place a row by its values with this many.
_LANDMARKS = 64
# Past this many distinct rows, a fit gives leave-one-out values for a sample of half as many.
LARGEST_EXACT = 2048
# One right-hand side serves this share of the rows, which then seldom disturb each other.
_PROBED_SHARE = 1 / 128
# Folds of groups are solved together, up to this many right-hand sides, and to this residual.
_MAX_FOLD_COLUMNS, _FOLD_TOLERANCE = 32, 1e-3


class RidgeFit(NamedTuple):
    """Coefficients of the distinct rows, the largest relative residual, and some rows left out."""

    coefficients: np.ndarray
    residual: float
    left_out: LeftOut | HeldOut


def sample_of(n: int, size: int) -> np.ndarray:
    """Return up to `size` indices below n, always the same, in rising order."""
    return np.sort(np.random.default_rng(0).permutation(n)[:size])


def probe_count(n: int) -> int:
    """Return how many right-hand sides a fit of n rows adds for its leave-one-out values."""
    return 0 if n <= LARGEST_EXACT else int(np.ceil(LARGEST_EXACT // 2 / (n * _PROBED_SHARE)))


class RidgeRegression:
    """Rows that coincide act as one, with their mean target and the ridge over their weight."""

    def __init__(
        self,
        problem: Problem,
        totals: np.ndarray,
        *,
        tolerance: float | None = None,
        progress: Progress = silent,
    ) -> None:
        """`totals` are the groups' weights. Use it inside `float64()`, and `set_ridge` first."""
        self.totals, self.ridge = totals, np.nan
        self.system = KernelSystem(problem, ridge=None, progress=progress)
        self.tolerance = tolerance or self.system.usual_tolerance
        self._inverse_diagonals: dict[float, np.ndarray] = {}
        self._inverse = np.nan, np.empty(0)  # a ridge, and (K + ridge)⁻¹

    def set_ridge(self, ridge: float) -> None:
        """Use another ridge, as a share of the kernel's mean diagonal."""
        if ridge != self.ridge:
            self.ridge = ridge
            self.system.set_ridge(ridge / self.totals)

    def _solve(self, rhs: np.ndarray, rough: int = 0) -> tuple[np.ndarray, np.ndarray]:
        """Solve to the tolerance or not at all. The last `rough` columns need only two digits."""
        tolerances = np.r_[np.full(rhs.shape[1] - rough, self.tolerance), np.full(rough, 1e-2)]
        solution = self._check_solution(self.system.solve(rhs, tolerances))
        return solution.coefficients, solution.residual

    def _check_solution(self, solution: Solution) -> Solution:
        if solution.status is Status.SOLVED:
            return solution
        raise ArithmeticError(
            f"With ridge {self.ridge:g} the kernel is too close to singular to solve to "
            f"{self.tolerance:g}, or is not positive semidefinite. Use a larger ridge."
        )

    def fit(self, examples: Examples) -> RidgeFit:
        """Solve, and leave out each row, or each of a sample, at little further cost."""
        n, k, system = self.system.n, examples.targets.shape[1], self.system
        if examples.clusters is not None:
            a, residuals = self._solve(examples.means())
            held_out = self._hold_out_groups(examples, a, LARGEST_EXACT // 2)
            return RidgeFit(a, float(residuals.max()), held_out)
        if n <= LARGEST_EXACT:
            a, residuals = self._solve(examples.means())
            return RidgeFit(a, float(residuals.max()), self._left_out(examples, a))
        # With random signs z on scattered rows, z_i (A⁻¹z)_i is close to (A⁻¹)_ii.
        chosen, random = sample_of(n, LARGEST_EXACT // 2), np.random.default_rng(0)
        count = probe_count(n)
        columns, probes = random.permutation(len(chosen)) % count, np.zeros((n, count))
        probes[chosen, columns] = random.choice([-1, 1], len(chosen))
        solved, residuals = self._solve(np.c_[examples.means(), probes], rough=count)
        a, ridge = solved[:, :k], system.ridge[chosen]
        inverse = (probes * solved[:, k:])[chosen, columns]
        inverse = np.clip(inverse, 1 / (system.diagonal[chosen] + ridge), 1 / (ridge + 1e-300))
        left_out = LeftOut(examples.within(chosen), a[chosen], inverse, ridge)
        return RidgeFit(a, float(residuals[:k].max()), left_out)

    def quadratic_forms(self, columns: np.ndarray) -> np.ndarray:
        """Return bᵀ(K + ridge)⁻¹b for each column b, with the solver's error entering squared."""
        a = self._solve(columns)[0]
        return np.sum((2 * columns - self.system.apply(a)) * a, axis=0)

    def leave_one_out(self, examples: Examples) -> np.ndarray:
        """Predict each of the n rows from the others, or from the other clusters."""
        if examples.clusters is not None:
            a = self._solve(examples.means())[0] if self.has_exact_groups else None
            return examples.targets - self._hold_out_groups(examples, a, np.inf).residuals()
        a = self._solve(examples.means())[0]
        return examples.targets - self._left_out(examples, a).residuals()

    @property
    def has_exact_groups(self) -> bool:
        """Whether each cluster is held out by itself, and not in a fold with others."""
        return self.system.factor is not None and self.system.n <= LARGEST_EXACT

    def _hold_out_groups(
        self, examples: Examples, coefficients: np.ndarray | None, min_row_count: float
    ) -> HeldOut:
        """Hold out every cluster, or folds of them with at least `min_row_count` rows in all."""
        system = self.system
        if coefficients is not None and self.has_exact_groups:
            if self._inverse[0] != self.ridge:
                self._inverse = self.ridge, system.precondition(np.eye(system.n))
            inverse = self._inverse[1]
            return GroupSolver(examples).hold_out_groups(
                coefficients,
                system.ridge,
                lambda rows: inverse[rows[:, :, None], rows[:, None]],
                with_variances=True,
            )
        folds, means = assign_folds(examples, min_row_count), examples.means()
        predictions, distinct_row = np.empty_like(examples.targets), examples.groups.of_row
        k, fold_count = means.shape[1], folds.max() + 1
        for batch in np.array_split(
            range(fold_count), min(fold_count, -(-fold_count * k // _MAX_FOLD_COLUMNS))
        ):
            # A row that another group repeats leaves too, which can only raise the error.
            kept = [np.bincount(distinct_row, folds == fold) == 0 for fold in batch]
            mask = np.repeat(np.transpose(kept), k, axis=1)
            solution = system.solve(np.tile(means, len(batch)), _FOLD_TOLERANCE, mask=mask)
            fitted = np.split(self._check_solution(solution).fitted, len(batch), axis=1)
            for fold, values in zip(batch, fitted, strict=True):
                predictions[folds == fold] = values[distinct_row[folds == fold]]
        sample = examples.take(folds >= 0)
        return HeldOut(sample, sample.targets - predictions[folds >= 0], None)

    def _left_out(self, examples: Examples, coefficients: np.ndarray) -> LeftOut:
        return LeftOut(examples, coefficients, self._inverse_diagonal(), self.system.ridge)

    def _inverse_diagonal(self) -> np.ndarray:
        """The diagonal of (K + ridge)⁻¹."""
        if self.ridge not in self._inverse_diagonals:
            exact = self.system.factor is not None
            values = self.system.inverse_diagonal() if exact else self._local_inverse_diagonal()
            self._inverse_diagonals[self.ridge] = values
        return self._inverse_diagonals[self.ridge]

    def _local_inverse_diagonal(self) -> np.ndarray:
        """How well the others predict a row depends mostly on those near it."""
        system, values = self.system, np.empty(self.system.n)
        # Rows that are tokens, images or mere indices lie near each other if their kernels do.
        is_sphere = isinstance(system.kernel, SphereKernel)
        places = system.rows if is_sphere else system.columns(sample_of(system.n, _LANDMARKS))
        for near in _neighbourhoods(places, np.arange(system.n)):
            ridge = self.ridge / self.totals[near]
            values[near] = KernelSystem(system.part(near), ridge=ridge).inverse_diagonal()
        if system.n <= _NEIGHBOURHOOD:
            return values
        chosen = np.random.default_rng(0).permutation(system.n)[:_CALIBRATION_ROWS]
        units = (np.arange(system.n)[:, None] == chosen).astype(float)
        exact = np.sum(units * system.solve(units, 1e-2).coefficients, axis=0)
        return values * np.median(exact / values[chosen])


def _neighbourhoods(x: np.ndarray, indices: np.ndarray) -> list[np.ndarray]:
    """Halve the rows across their principal direction until the parts are small."""
    if len(indices) <= _NEIGHBOURHOOD:
        return [indices]
    centred = x[indices] - x[indices].mean(axis=0)
    along = np.random.default_rng(0).normal(size=len(indices))
    for _ in range(8):
        along = centred @ (along @ centred)
        along /= np.abs(along).max() or 1
    halves = np.array_split(indices[np.argsort(along)], 2)
    return [part for half in halves for part in _neighbourhoods(x, half)]
