"""yᵀΘ⁻¹y and its infimum: by the solver, or by eigenvectors where Θ is singular."""

import functools
from typing import NamedTuple

import numpy as np
from scipy.sparse.linalg import LinearOperator, eigsh

from ntrf_jax.bounds.corollary.floor import eigenvalue_floor
from ntrf_jax.bounds.corollary.margin import hard_margin
from ntrf_jax.bounds.corollary.spectral import ROUNDED_TOLERANCE, Spectrum, rounding_noise
from ntrf_jax.solve.system import KernelSystem, Solution, Status


class Forms(NamedTuple):
    """Per label vector: yᵀΘ⁻¹y, proven bounds on it, its infimum, and the relative residual."""

    value: np.ndarray
    lower: np.ndarray
    upper: np.ndarray
    infimum: np.ndarray
    residual: np.ndarray


class QuadraticForms:
    """Computes the forms of one kernel so that their square roots are right to `tolerance`."""

    def __init__(self, system: KernelSystem, tolerance: float | None = None) -> None:
        self.system = system
        self.tolerance = tolerance or system.usual_tolerance
        error = system.kernel.entry_error
        # An error ε in the entries changes yᵀΘ⁻¹y by about ε · diagonal · ‖Θ⁻¹y‖².
        self._sensitivity_limit = self.tolerance / (error * (system.diagonal.max() or 1))
        if system.kernel.is_rounded:
            self._sensitivity_limit = ROUNDED_TOLERANCE / rounding_noise(system)

    @functools.cached_property
    def _spectrum(self) -> Spectrum:
        return Spectrum(self.system, self._sensitivity_limit)

    def of(self, labels: np.ndarray, asked: np.ndarray) -> Forms:
        """Return the forms for labels of shape (n, k), with NaN for an infimum not `asked`."""
        forms = Forms(*np.full((5, labels.shape[1]), np.nan))
        solution = self._solve(labels, forms)
        if asked.any() and solution.status is not Status.SINGULAR:
            start = solution.of_columns(asked)
            forms.infimum[asked] = hard_margin(self.system, labels[:, asked], start, self.tolerance)
        for k, y in enumerate(labels.T):
            if unsolved := np.isnan(forms.value[k]):
                forms.value[k] = forms.lower[k] = forms.upper[k] = self._spectrum.quadratic_form(y)
                forms.residual[k] = 0
            if asked[k] and (unsolved or np.isnan(forms.infimum[k])):
                forms.infimum[k] = self._spectrum.hard_margin(y)
        # Where every constraint binds, the two differ by rounding alone.
        np.minimum(forms.infimum, forms.value, out=forms.infimum)
        return forms

    def _solve(self, labels: np.ndarray, forms: Forms) -> Solution:
        """Fill in `forms`, from yᵀΘ⁻¹y = (y + r)ᵀa + rᵀΘ⁻¹r for any a with residual r."""
        system, tolerance, dense = self.system, self.tolerance, self.system.route == "dense"
        floor = 0.0 if dense else eigenvalue_floor(system)
        accuracy, start = 1e-2 if dense else tolerance, None
        while True:
            solution = system.solve(labels, accuracy, start=start)
            if solution.status is Status.SINGULAR:
                return solution
            start, residual = solution.coefficients, labels - solution.fitted
            lower = np.sum((labels + residual) * start, axis=0)
            # A Cholesky factor all but equals Θ, so it gives the last term closely.
            rest = np.sum(residual * system.precondition(residual), axis=0)
            most = np.sum(residual**2, axis=0) / floor if floor else np.inf
            excess = (most if floor else rest if dense else 100 * rest) / (tolerance * lower)
            if (excess <= 1).all() or solution.status is Status.STALLED or accuracy < 1e-14:
                break
            accuracy = solution.residual.max() * min(0.1, 0.5 / np.sqrt(np.abs(excess).max()))
        stable = np.sum(start**2, axis=0) <= self._sensitivity_limit * lower
        sound = (lower > 0) & (excess <= 1) & stable
        forms.value[:] = np.where(sound, lower + np.minimum(rest, most), np.nan)
        forms.lower[:], forms.upper[:], forms.residual[:] = lower, lower + most, solution.residual
        return solution

    def smallest_eigenvalue(self) -> float:
        """Return λ_min by the Lanczos method on Θ⁻¹."""
        n = self.system.n
        if n <= 64 or self.system.preconditioner is None:  # a singular kernel has no inverse
            return self._spectrum.smallest

        def inverse(vector: np.ndarray) -> np.ndarray:
            return self.system.solve(vector.reshape(n, 1), 1e-3 * self.tolerance).coefficients

        start = np.random.default_rng(0).normal(size=n)
        operator = LinearOperator(shape=(n, n), matvec=inverse, dtype=float)  # pyright: ignore
        largest = eigsh(operator, 1, v0=start, tol=0.1 * self.tolerance)[0]  # pyright: ignore
        return float(1 / largest[0])
