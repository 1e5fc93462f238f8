"""From raw features to the rows of a kernel, for the commands, the audit and the estimators."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np

from ntrf_jax.checks import check_matrix_shape, dense_array, name_some, real_array, reject_rows
from ntrf_jax.data.preprocessing import normalize_rows
from ntrf_jax.data.scaling import Compression, RangeScaling

if TYPE_CHECKING:
    from ntrf_jax.data.encoding import Encoding

Preprocessing = Literal["auto", "robust", "range", "unit", "none"]
DESCRIPTIONS = {
    "robust": "columns centred, their tails drawn in and their ranges equalized, a constant "
    "appended, rows scaled to unit norm",
    "range": "columns centred and divided by their range, a constant appended, rows scaled to "
    "unit norm",
    "unit": "examples scaled to unit norm",
    "none": "rows as given",
}


def as_features(x: Any) -> Any:
    """Return a pandas DataFrame for any data frame or array with text, and otherwise an array."""
    if hasattr(x, "to_pandas"):
        x = x.to_pandas()
    if hasattr(x, "columns") and hasattr(x, "iloc"):
        check_matrix_shape(x.shape)
        return x
    array = dense_array(x)
    if array.ndim == 2 and array.dtype.kind in "OU":
        import pandas as pd

        cells = np.array(x, object)
        if any(isinstance(cell, str) or cell is pd.NA for cell in cells.flat):
            return pd.DataFrame(cells).infer_objects()
    return array


class Filling(NamedTuple):
    """What goes into each column's gaps, and the columns that get an indicator of theirs."""

    fill: np.ndarray
    marked: np.ndarray

    def __call__(self, x: np.ndarray) -> np.ndarray:
        if x.shape[1] != len(self.fill):
            raise ValueError(f"x must have {len(self.fill)} columns; got {x.shape[1]}.")
        gaps = np.isnan(x)
        if not gaps.any() and not len(self.marked):
            return x
        return np.c_[np.where(gaps, self.fill, x), gaps[:, self.marked]]


class Preparation(NamedTuple):
    """A fitted preprocessing. Call it on features to get a kernel's rows."""

    method: str
    encoding: "Encoding | None" = None
    filling: Filling | None = None
    compression: Compression | None = None
    scaling: RangeScaling | None = None
    notes: tuple[str, ...] = ()

    @staticmethod
    def fit(
        method: str, x: Any, weights: np.ndarray | None = None, keep: Sequence[str] = ()
    ) -> tuple["Preparation", np.ndarray]:
        """Return the preprocessing of the result of `as_features`, and those rows prepared.

        The columns in `keep` are never taken for a counter or for names.
        """
        if keep and (isinstance(x, np.ndarray) or method in ("unit", "none")):
            raise ValueError("keep_columns is for a DataFrame that is scaled. Here all are used.")
        if method in ("unit", "none"):
            return Preparation(method), Preparation(method)(x)
        encoding, names, notes = None, [], []
        if not isinstance(x, np.ndarray):
            from ntrf_jax.data.encoding import Encoding

            encoding, x, names, notes = Encoding.fit(x, keep)
        x = _flat_numbers(x)
        width, gaps = x.shape[1], np.isnan(x).sum(axis=0)
        names = names or [f"column {i}" for i in range(width)]
        filling = None
        if gaps.any():
            from sklearn.impute import SimpleImputer

            imputer = SimpleImputer(strategy="median", keep_empty_features=True).fit(x)
            filling = Filling(np.asarray(imputer.statistics_), np.flatnonzero(gaps))
            x = filling(x)
            counts = [f"{names[i]} ({gaps[i]:,})" for i in filling.marked]
            notes.append(f"{name_some(counts, 40)}: empty cells marked, and given the median")
        compression = Compression.fit(x, weights) if method == "robust" else None
        if compression is None:
            scaling = RangeScaling.fit(x, weights)
        else:
            x = compression(x)
            scaling = RangeScaling.with_spread(x, compression.spread(x), weights)
        if constant := [name for name, s in zip(names, scaling.spread, strict=False) if not s]:
            notes.append(f"{name_some(constant)}: ignored, as constant")
        centres = scaling.centre if compression is None else compression.median
        filling = filling or Filling(centres, np.zeros(0, int))
        return Preparation(method, encoding, filling, compression, scaling, tuple(notes)), scaling(
            x
        )

    def __call__(self, x: Any) -> np.ndarray:
        """Return float64 rows. Under "unit" and "none" they keep their shape."""
        x = as_features(x)
        if self.encoding is not None:
            x = self.encoding(x)
        elif not isinstance(x, np.ndarray):
            x = _numbers_only(x)
        if self.scaling is None:
            return normalize_rows(x).reshape(x.shape) if self.method == "unit" else x
        x = _flat_numbers(x)
        for step in (self.filling, self.compression, self.scaling):
            x = x if step is None else step(x)
        return x


def _flat_numbers(x: np.ndarray) -> np.ndarray:
    rows = real_array(x.reshape(len(x), -1) if x.ndim > 2 and len(x) else x, "x")
    check_matrix_shape(rows.shape)
    reject_rows(np.isinf(rows).any(axis=1), "x has infinite values", "Mend them, or make them NaN.")
    return rows


def _numbers_only(table: Any) -> np.ndarray:
    table = table.infer_objects()
    if others := [name for name, dtype in table.dtypes.items() if dtype.kind not in "biuf"]:
        raise ValueError(
            f"These rows are taken as they are, and need numbers in {name_some(others)}. "
            'Fit a DataFrame with preprocessing="robust" to have its columns encoded.'
        )
    is_whole = all(isinstance(t, np.dtype) and t.kind in "iu" for t in table.dtypes)
    return table.to_numpy(None if is_whole else float)  # a kernel may take them for tokens
