"""Means and spreads of repeated measurements."""

import numpy as np
from numpy.typing import ArrayLike


def mean_and_spread(values: ArrayLike, axis: int = -1) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean and the sample standard deviation, which is 0 for a single value."""
    array = np.asarray(values, float)
    with np.errstate(invalid="ignore"):  # infinite values have no spread
        return array.mean(axis), array.std(axis, ddof=int(array.shape[axis] > 1))


def fitted_slope(x: ArrayLike, y: ArrayLike) -> float | None:
    """Return the least-squares exponent p of y ∝ xᵖ, or None without two positive points."""
    x, y = np.asarray(x, float), np.asarray(y, float)
    usable = (x > 0) & (y > 0) & np.isfinite(y)
    if len(np.unique(x[usable])) < 2:
        return None
    return float(np.polyfit(np.log(x[usable]), np.log(y[usable]), 1)[0])
