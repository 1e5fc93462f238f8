"""Choose the ridge by leave-one-out error."""

import contextlib
import warnings
from typing import NamedTuple

import numpy as np
import scipy.linalg

from ntrf_jax.compat.threads import serial_blas
from ntrf_jax.learning.examples import Examples, LeftOut
from ntrf_jax.learning.held_out import GroupSolver, sample_rows
from ntrf_jax.learning.ridge import LARGEST_EXACT, RidgeFit, RidgeRegression, sample_of

# As shares of the kernel's mean diagonal, times the mean weight of a distinct row. At the ends
# the fit interpolates as far as float64 allows, and predicts the mean.
_RIDGES = [float(f"{m}e{e}") for e in range(-10, 7) for m in (1, 2, 5)]
# Past `LARGEST_EXACT` distinct rows, the errors come from a sample of this many.
RIDGE_SAMPLE = 1536
_NEIGHBOURHOODS, _NEIGHBOURS = 4, 128
# A share of the error that is no reason to go further out along a flat curve.
_FLAT = 1e-3
_SMALL = 800


class RidgeChoice(NamedTuple):
    """The ridge, the mean squared leave-one-out error of those tried, and on how many rows."""

    ridge: float
    errors: dict[float, float]
    rows: int


def ridge_errors(matrix: np.ndarray, examples: Examples, unit: float) -> dict[float, float]:
    """Return the exact error of every ridge from one eigendecomposition, without the flat ends.

    `unit` is the kernel's mean diagonal.
    """
    # On small matrices, BLAS's threads would only wait for the cores that XLA's still hold.
    with serial_blas() if len(matrix) <= _SMALL else contextlib.nullcontext():
        errors = _all_errors(matrix, examples, unit)
    return _without_flat_ends(errors, middle=0.1 * examples.totals.mean())


def _all_errors(matrix: np.ndarray, examples: Examples, unit: float) -> dict[float, float]:
    totals = examples.totals
    root = np.sqrt(totals)[:, None]
    values, vectors = scipy.linalg.eigh(matrix * root * root.T, driver="evd", overwrite_a=True)
    if values[0] < -1e-4 * values[-1] or not unit > 0:
        raise ValueError(
            f"The kernel is zero or not positive semidefinite: eigenvalue {values[0]:.3g}."
        )
    # Below the kernel's own rounding, errors would be those of the rounding.
    least = max(-10 * values[0], 1e-13 * values[-1]) / unit
    ridges = [r for r in (totals.mean() * np.array(_RIDGES)).tolist() if r > least]
    vectors = np.ascontiguousarray(vectors * root)
    gains = 1 / (values + unit * np.array(ridges)[:, None])
    parts, inverses = vectors.T @ examples.means(), gains @ (vectors**2).T
    errors, solver = [], None if examples.clusters is None else GroupSolver(examples)

    def compute_error(index: int, coefficients: np.ndarray) -> float:
        ridge = unit * ridges[index] / totals
        if solver is None:
            return LeftOut(examples, coefficients, inverses[index], ridge).error()

        def get_inverse_blocks(rows: np.ndarray) -> np.ndarray:
            factors = vectors[rows] * np.sqrt(gains[index])
            return factors @ factors.mT

        return solver.hold_out_groups(coefficients, ridge, get_inverse_blocks).error()

    for batch in np.array_split(np.arange(len(ridges)), min(len(ridges), 1 + parts.shape[1] // 10)):
        scaled = gains[batch].T[:, :, None] * parts[:, None]
        solved = (vectors @ scaled.reshape(len(parts), -1)).reshape(scaled.shape).swapaxes(0, 1)
        errors += map(compute_error, batch.tolist(), solved)
    return dict(zip(ridges, errors, strict=True))


def _without_flat_ends(curve: dict[float, float], middle: float) -> dict[float, float]:
    """Of ridges that do equally well, the moderate ones are the easiest to solve with."""
    ridges, errors = list(curve), list(curve.values())
    centre = int(np.searchsorted(ridges, 0.99 * middle))
    first, last = 0, len(ridges) - 1
    while first < min(centre, last) and abs(errors[first + 1] - errors[0]) <= _FLAT * errors[0]:
        first += 1
    while last > max(centre, first) and abs(errors[last - 1] - errors[-1]) <= _FLAT * errors[-1]:
        last -= 1
    return dict(zip(ridges[first : last + 1], errors[first : last + 1], strict=True))


def tuned_fit(
    model: RidgeRegression, examples: Examples, ridge: float | None
) -> tuple[RidgeChoice, RidgeFit]:
    """Fit with this ridge, or with the best if it is None. Use it inside `float64()`."""
    if ridge is not None:
        model.set_ridge(ridge)
        return RidgeChoice(ridge, {}, 0), model.fit(examples)
    system = model.system
    system.progress("choosing the ridge", 0, 1)
    clusters = None if examples.clusters is None else examples.clusters[examples.groups.kept]
    chosen = sample_rows(
        clusters, system.n, LARGEST_EXACT if system.n <= LARGEST_EXACT else RIDGE_SAMPLE
    )
    sample = examples.within(chosen)
    errors = ridge_errors(system.submatrix(chosen), sample, system.diagonal.mean())
    while True:
        model.set_ridge(min(errors, key=errors.__getitem__))
        try:
            fit = model.fit(examples)
            break
        except ArithmeticError:  # all the rows together need a larger ridge than these
            errors = {r: error for r, error in errors.items() if r > 9 * model.ridge}
            if not errors:
                raise
    choice = RidgeChoice(model.ridge, errors, len(sample.targets))
    _warn_at_the_edge(choice, sample)
    return (choice, fit) if len(chosen) == system.n else _lowered(model, examples, choice, fit)


def _variance(examples: Examples) -> float:
    centred = examples.targets - np.average(examples.targets, 0, examples.weights)
    return float(np.average(np.sum(centred**2, axis=1), weights=examples.weights))


def _warn_at_the_edge(choice: RidgeChoice, sample: Examples) -> None:
    """The largest ridges predict the mean, so only the small end can cut the search short."""
    (least, error), *others = choice.errors.items()
    gain = others[0][1] - error if others and choice.ridge == least else 0
    if gain > 0.02 * error and gain > 1e-10 * _variance(sample):
        warnings.warn(
            f"The leave-one-out error still falls at ridge {least:g}, the least that this kernel's "
            "precision allows. A less smooth or more precise kernel may fit better.",
            stacklevel=5,
        )


def _lowered(
    model: RidgeRegression, examples: Examples, choice: RidgeChoice, fit: RidgeFit
) -> tuple[RidgeChoice, RidgeFit]:
    """Try a smaller ridge on all the rows, if the sample took fine detail for noise.

    That shows in neighbourhoods, where the rows lie as close together as in the whole.
    """
    system = model.system
    if choice.ridge <= 0.01 * model.totals.mean():
        return choice, fit
    anchors = sample_of(system.n, _NEIGHBOURHOODS)
    distances = system.diagonal[:, None] - 2 * system.columns(anchors)
    near = np.unique(np.argsort(distances, axis=0)[:_NEIGHBOURS])
    local = ridge_errors(system.submatrix(near), examples.within(near), system.diagonal.mean())
    ridge = min(local, key=local.__getitem__)
    as_chosen = np.interp(np.log(choice.ridge), np.log(list(local)), list(local.values()))
    if ridge > choice.ridge / 5 or local[ridge] > 0.85 * as_chosen:
        return choice, fit
    fits = {choice.ridge: fit}
    with contextlib.suppress(ArithmeticError):  # the first fit stands
        model.set_ridge(ridge)
        fits = {ridge: model.fit(examples)} | fits
    errors = {ridge: fit.left_out.error() for ridge, fit in fits.items()}
    best = min(errors, key=errors.__getitem__)
    return RidgeChoice(best, errors, len(fit.left_out.examples.targets)), fits[best]
