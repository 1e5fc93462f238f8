"""What a sequence of errors says about the true ones."""

from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import brentq
from scipy.special import betaincinv, ndtri, rel_entr

from ntrf_jax.data.copies import RowGroups

_SMALLEST_WINDOW = 16


class HoldOut(NamedTuple):
    """One model's error on rows that it has not seen.

    Attributes:
        size: the number of rows that the model was fitted to.
        rows: the number that it was tested on.
        error: its share of mistakes there, as the mean over the groups.
        bound: a limit on its true error, with probability 1 - delta: Clopper and Pearson's, or
            Hoeffding's if the rows of a group can differ.
        group_count: the number of independent groups among those rows.
    """

    size: int
    rows: int
    error: float
    bound: float
    group_count: int

    @staticmethod
    def from_mistakes(
        size: int, mistakes: np.ndarray, doubtful: np.ndarray, groups: RowGroups, delta: float
    ) -> "HoldOut":
        """The bound counts the `doubtful` rows: mistakes, and those that rounding could turn."""
        error, losses = average_groups(mistakes, groups).mean(), average_groups(doubtful, groups)
        count = len(losses)
        is_binary = count == len(mistakes) or (groups.kind == "copies" and not (losses % 1).any())
        if is_binary:
            bound = _most(losses.sum(), count, delta)
        else:
            bound = _invert_divergence(losses.mean(), np.log(1 / delta) / count)
        return HoldOut(size, len(mistakes), float(error), float(bound), count)


def average_groups(values: np.ndarray, groups: RowGroups) -> np.ndarray:
    """Return the mean of `values` in each group."""
    return np.bincount(groups.indices, values) / np.bincount(groups.indices)


def _invert_divergence(mean: float, limit: float) -> float:
    """Return the largest p with kl(mean, p) ≤ limit, which bounds the mean of losses in [0, 1]."""

    def compute_excess(p: float) -> float:
        return rel_entr(mean, p) + rel_entr(1 - mean, 1 - p) - limit

    top = 1 - 1e-12
    if mean >= top or compute_excess(top) <= 0:
        return 1.0
    return float(brentq(compute_excess, mean, top))  # pyright: ignore


def _most(mistakes: Any, rows: np.ndarray | int, delta: float) -> np.ndarray:
    right = rows - mistakes
    return np.where(
        right > 0, betaincinv(mistakes + 1, np.where(right > 0, right, 1), 1 - delta), 1.0
    )


def windows(errors: np.ndarray, delta: float, *, classes: bool) -> tuple[np.ndarray, ...]:
    """Return the middle, the mean and a 1 - delta band of windows that grow by √2.

    errors[i] is that of the fit to i rows. The first has seen nothing, and is left out.
    """
    n = len(errors)
    edges = np.round(n / 2 ** (np.arange(64) / 2)).astype(int)
    edges = np.r_[1, edges[1:-1][-np.diff(edges[1:]) >= _SMALLEST_WINDOW][::-1], n]
    parts = np.split(errors, edges)[1:-1]
    rows, totals = np.diff(edges), np.array([part.sum() for part in parts])
    sizes, means = (edges[:-1] + edges[1:] - 1) / 2, totals / rows
    if classes:
        return (
            sizes,
            means,
            1 - _most(rows - totals, rows, delta / 2),
            _most(totals, rows, delta / 2),
        )
    # Squared errors are skewed, so the band is even on a logarithmic scale.
    factor = np.exp(ndtri(1 - delta / 2) * np.sqrt([_relative_variance(part) for part in parts]))
    return sizes, means, means / factor, means * factor


def _relative_variance(errors: np.ndarray) -> float:
    return float(np.var(errors / errors.mean()) / max(1, len(errors) - 1)) if errors.any() else 0.0


def doubling(errors: np.ndarray, delta: float) -> tuple[float, float, float] | None:
    """Return the factor on the error per doubling of the rows, and a 1 - delta interval for it."""
    n = len(errors)
    before, after = errors[n // 8 : n // 4], errors[n // 2 :]
    if min(np.count_nonzero(before), np.count_nonzero(after)) < 5:
        return None
    factor = float(np.sqrt(after.mean() / before.mean()))
    spread = np.sqrt(_relative_variance(before) + _relative_variance(after)) / 2
    reach = float(np.exp(ndtri(1 - delta / 2) * spread))
    return factor, factor / reach, factor * reach
