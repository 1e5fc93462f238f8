"""Corollary 3.10's values for a singular kernel, from its eigendecomposition."""

import warnings

import numpy as np
import scipy.linalg
import scipy.optimize

from ntrf_jax.data.duplicates import DUPLICATE_DISTANCE, first_copies
from ntrf_jax.kernels.function import DirectKernel
from ntrf_jax.kernels.fused.kernel import FusedKernel
from ntrf_jax.kernels.matrix import Precomputed
from ntrf_jax.linalg.operator import whole_matrix
from ntrf_jax.linalg.sharding import to_host
from ntrf_jax.memory import require_host_memory
from ntrf_jax.solve.system import KernelSystem

# Kernel entries are known to about this share of the diagonal.
_ENTRY_ERROR = 1e-11
_GAP = 100
# The share of a value that a precomputed kernel's own rounding may leave in doubt.
ROUNDED_TOLERANCE = 1e-2


def rounding_noise(system: KernelSystem) -> float:
    """Return about how far float32 entries move a small eigenvalue."""
    return float(np.finfo(np.float32).eps * (system.diagonal.max() or 1))


class Spectrum:
    """The kernel's range and null space. Refuses a kernel in which they cannot be told apart.

    In a precomputed kernel, all that is below its own rounding counts as null.
    """

    def __init__(self, system: KernelSystem, sensitivity_limit: float) -> None:
        n, kernel = system.n, system.kernel
        require_host_memory(40 * n**2, f"A singular kernel of {n:,} rows", "Use fewer rows.")
        if isinstance(kernel, DirectKernel | FusedKernel):
            _check_rows_differ(system.rows.reshape(n, -1).astype(float))
        values, vectors = scipy.linalg.eigh(
            to_host(whole_matrix(system.exact))[:n, :n], driver="evd"
        )
        noise = max(_ENTRY_ERROR * system.diagonal.max(), 8 * np.finfo(float).eps * values[-1])
        self.rounding = 0.0
        if kernel.is_rounded or (isinstance(kernel, Precomputed) and values[0] < -noise):
            # Rounding shows its size in the negative eigenvalues, which may grow like √n.
            most = 30 * rounding_noise(system) * n**0.5
            own = rounding_noise(system) * kernel.is_rounded
            self.rounding = float(np.clip(-values[0], own, most))
            noise = 3 * self.rounding
            sensitivity_limit = min(sensitivity_limit, ROUNDED_TOLERANCE / self.rounding)
        if values[0] < -noise * (1 if self.rounding else _GAP):
            raise ValueError(
                f"The kernel is not positive semidefinite: eigenvalue {values[0]:.3g}."
            )
        kept = values > noise
        self.has_gap = not (values[kept] < _GAP * noise).any()
        if not self.has_gap and not self.rounding:
            raise ArithmeticError(
                "The kernel is too close to singular for float64 to give the value: "
                f"its eigenvalues run from {values[-1]:.3g} down to {values[0]:.3g}."
            )
        self.values, self.range, self.null = values[kept], vectors[:, kept], vectors[:, ~kept]
        self.smallest = float(values[0]) if kept.all() else 0.0
        self.sensitivity_limit = sensitivity_limit

    def quadratic_form(self, y: np.ndarray) -> float:
        """Return yᵀΘ⁻¹y, which is infinite if y has a part in the null space."""
        terms = (y @ self.range) ** 2 / self.values
        squared_coefficients = np.sum(terms / self.values)
        # Rounding turns each eigenvector by up to its share of the eigenvalue, so it can explain
        # a small part in the null space, but only where the value is stable.
        stable = squared_coefficients <= self.sensitivity_limit * terms.sum()
        leak = 3 * self.rounding * np.sqrt(squared_coefficients) * stable
        if np.linalg.norm(y @ self.null) > max(1e-6, leak):
            return self._infinite()
        self._check_stable(squared_coefficients, terms.sum())
        return float(terms.sum())

    def hard_margin(self, y: np.ndarray) -> float:
        """Return the least ỹᵀΘ⁻¹ỹ with ỹ_i y_i ≥ 1."""
        points = y[:, None] * self.range * np.sqrt(self.values)
        nearest, weights = _nearest_combination(points)
        squared = nearest @ nearest
        if squared <= 3 * self.rounding * (weights @ weights):
            return self._infinite()
        if self.rounding:
            self._check_stable(weights @ weights / squared**2, 1 / squared)
        return float(1 / squared)

    def _infinite(self) -> float:
        if not self.has_gap:
            warnings.warn(
                "No function fits these labels within the precision of the kernel's entries, so "
                "the value is given as infinite. Computed in float64, it may be finite but huge.",
                stacklevel=5,
            )
        return np.inf

    def _check_stable(self, squared_coefficients: float, value: float) -> None:
        if squared_coefficients > self.sensitivity_limit * value:
            remedy = "Compute it in float64" if self.rounding else "A looser tolerance may do"
            raise ArithmeticError(
                "The kernel is too close to singular to give the value to this tolerance: "
                f"its least eigenvalue is {self.values[0]:.3g}. {remedy}."
            )


def _check_rows_differ(rows: np.ndarray) -> None:
    """A kernel that is singular only because an offset swamps the rows has no infinite value."""
    distance = DUPLICATE_DISTANCE * np.median(np.linalg.norm(rows, axis=1))
    if distance and (first_copies(rows, distance) != np.arange(len(rows))).any():
        raise ArithmeticError(
            "Some rows differ by less than 1e-7 of their size, and this kernel cannot tell them "
            "apart in float64. Centre and scale the columns."
        )


def nearest_hull_point(points: np.ndarray) -> np.ndarray:
    """Return the point of the rows' convex hull nearest the origin; zero if that is inside.

    For rows y_i φ_i its direction separates the labels best, and its length is that margin.
    """
    return _nearest_combination(points)[0]


def _nearest_combination(points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    matrix = np.r_[points.T, np.ones((1, len(points)))]
    target = np.r_[np.zeros(points.shape[1]), 1]
    weights = scipy.optimize.nnls(matrix, target, maxiter=30 * len(points))[0]
    nearest = weights @ points / weights.sum()
    return nearest * (
        np.linalg.norm(nearest) > 1e-9 * np.abs(points).max(initial=0)
    ), weights / weights.sum()
