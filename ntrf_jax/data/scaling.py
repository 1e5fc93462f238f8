"""Put a table's rows on the sphere without regard to units, and keep distinct rows distinct.

Each column is centred and scaled. A constant coordinate is appended, which separates x from 2x and
gives the zero row a direction, and the row is scaled to unit norm.
"""

from typing import NamedTuple

import numpy as np

from ntrf_jax.data.preprocessing import normalize_rows

# Where asinh gives way to a second logarithm: about five standard deviations of a normal column.
_TAIL = 2.0


class RangeScaling(NamedTuple):
    """Divides each column by its range."""

    centre: np.ndarray
    spread: np.ndarray  # 0 for a constant column, which is then ignored
    constant: float

    @staticmethod
    def fit(x: np.ndarray, weights: np.ndarray | None = None) -> "RangeScaling":
        """Learn the columns' centres and ranges."""
        return RangeScaling.with_spread(x, np.ptp(x, axis=0), weights)

    @staticmethod
    def with_spread(
        x: np.ndarray, spread: np.ndarray, weights: np.ndarray | None
    ) -> "RangeScaling":
        """Learn the centres, and make the constant a typical row's norm."""
        low = x.min(axis=0)
        scaling = RangeScaling(low + np.average(x - low, 0, weights), spread, 1.0)
        scaled = scaling._scaled(x)
        weighted = scaled if weights is None else scaled * (weights / weights.mean())[:, None]
        typical = np.sqrt(np.einsum("ij,ij->", weighted, scaled) / len(x))
        return scaling._replace(constant=float(typical) or 1.0)

    def _scaled(self, x: np.ndarray) -> np.ndarray:
        scaled = x - self.centre
        scaled /= np.where(self.spread > 0, self.spread, np.inf)
        return scaled

    def __call__(self, x: np.ndarray) -> np.ndarray:
        """Return unit rows with one more column than x."""
        return normalize_rows(np.c_[self._scaled(x), np.full(len(x), self.constant)])


class Compression(NamedTuple):
    """Draws in each column's tails, so that outliers and codes such as 9999 do not set its scale.

    It is linear near the median and rises everywhere, so no two values become one.
    """

    median: np.ndarray
    width: np.ndarray

    @staticmethod
    def fit(x: np.ndarray, weights: np.ndarray | None = None) -> "Compression":
        """The width ignores cells at the median, so that sparse and binary columns have one too."""
        columns = np.ascontiguousarray(x.T)
        median = _medians(columns, weights, skip_zeros=False)
        width = 2 * _medians(np.abs(columns - median[:, None]), weights, skip_zeros=True)
        return Compression(median, np.where(width > 0, width, np.inf))

    def __call__(self, x: np.ndarray) -> np.ndarray:
        with np.errstate(over="ignore"):
            values = x - self.median
            values /= self.width
        np.arcsinh(values, out=values)
        far = (values > _TAIL) | (values < -_TAIL)
        beyond = np.minimum(np.abs(values[far]), 1000) - _TAIL
        values[far] = np.copysign(_TAIL + np.log1p(beyond) / 2, values[far])
        return values

    @staticmethod
    def spread(compressed: np.ndarray) -> np.ndarray:
        """Return each column's range, without its tails."""
        inner = np.abs(compressed) <= _TAIL
        return compressed.max(0, where=inner, initial=0) - compressed.min(0, where=inner, initial=0)


def _medians(columns: np.ndarray, weights: np.ndarray | None, *, skip_zeros: bool) -> np.ndarray:
    """Return the lower median of each row of `columns`: the same for weights and copies."""
    rows = np.arange(len(columns))
    if weights is None:
        skipped = np.count_nonzero(columns == 0, axis=1) if skip_zeros else 0
        return np.sort(columns)[rows, (columns.shape[1] - 1 + skipped) // 2]
    order = np.argsort(columns)
    counted = weights[order] * (np.take_along_axis(columns, order, 1) > 0 if skip_zeros else 1)
    totals = np.cumsum(counted, axis=1)
    return columns[rows, order[rows, np.argmax(totals >= totals[:, -1:] * (0.5 - 1e-12), axis=1)]]
