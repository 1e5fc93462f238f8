"""Input checks. Each error names the cause, the rows (from 0) and the fix."""

import contextlib
from collections.abc import Collection, Iterator, Sequence
from contextvars import ContextVar
from numbers import Integral, Real
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ntrf_jax.memory import require_host_memory

MAX_DEPTH = 500
# Wide enough for rows that were normalized in float32.
UNIT_NORM_TOLERANCE = 1e-5
_ROW_NUMBERS: ContextVar[np.ndarray | None] = ContextVar("row_numbers", default=None)


@contextlib.contextmanager
def rows_numbered(numbers: np.ndarray, *, anew: bool = False) -> Iterator[None]:
    """Have errors call the rows by these numbers, such as those of a file.

    They pick from the rows that are already numbered, unless they start `anew`.
    """
    token = _ROW_NUMBERS.set(numbers if anew else row_numbers(numbers))
    try:
        yield
    finally:
        _ROW_NUMBERS.reset(token)


def row_numbers(indices: np.ndarray) -> np.ndarray:
    """Return what errors call these rows."""
    numbers = _ROW_NUMBERS.get()
    return indices if numbers is None else numbers[indices]


def name_some(items: Sequence[Any] | np.ndarray, most: int = 8) -> str:
    """Return text such as "3, 7 and 12 more"."""
    rest = f" and {len(items) - most:,} more" if len(items) > most else ""
    return ", ".join(map(str, items[:most])) + rest


def name_rows(rows: ArrayLike, most: int = 8) -> str:
    """Return text such as "rows 3, 7 and 12 more"."""
    rows = np.ravel(rows)
    return f"{'row' if len(rows) == 1 else 'rows'} {name_some(rows, most)}"


def reject_all(problems: Sequence[str]) -> None:
    """Raise one ValueError for all the problems, so that they can be mended in one go."""
    if len(problems) > 1:
        listed = " ".join(f"({i}) {problem}" for i, problem in enumerate(problems, 1))
        raise ValueError(f"{len(problems)} problems. {listed}")
    if problems:
        raise ValueError(problems[0])


def reject_rows(bad: np.ndarray, cause: str, remedy: str) -> None:
    """Raise ValueError if any entry of the mask `bad` is set."""
    if bad.any():
        raise ValueError(f"{cause} in {name_rows(row_numbers(np.flatnonzero(bad)))}. {remedy}")


def as_names(names: str | Sequence[Any]) -> tuple[str, ...]:
    """Return one name, or several, as a tuple."""
    return (names,) if isinstance(names, str) else tuple(map(str, names))


def check_count(value: Any, name: str, least: int = 1) -> None:
    """Require an integer of at least `least`."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise ValueError(f"{name} must be an integer of at least {least}; got {value!r}.")


def check_depth(depth: Any) -> None:
    """Require a depth, counted in weight matrices, from 2 to MAX_DEPTH."""
    check_count(depth, "depth (the number of weight matrices)", 2)
    if depth > MAX_DEPTH:
        raise ValueError(f"depth must be at most {MAX_DEPTH}; got {depth}.")


def check_choice(value: Any, name: str, choices: Collection[Any]) -> None:
    """Require one of the named options."""
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}; got {value!r}.")


def unused_options(setting: str, **options: tuple[Any, Any]) -> list[str]:
    """Return a sentence for each option, given as (value, default), that a setting ignores."""
    given = [f"{name}={value!r}" for name, (value, default) in options.items() if value != default]
    return [f"{option} has no effect with {setting}. Leave it out." for option in given]


def check_unused(setting: str, **options: tuple[Any, Any]) -> None:
    """Refuse such options."""
    reject_all(unused_options(setting, **options))


def check_matrix_shape(shape: tuple[int, ...], name: str = "x") -> None:
    """Require at least one row and one column. Shapes are known under jit too."""
    if len(shape) != 2:
        raise ValueError(
            f"{name} must have shape (rows, features); got shape {shape}. "
            f"Use {name}.reshape(len({name}), -1) for images and {name}[None] for one row."
        )
    if 0 in shape:
        raise ValueError(f"{name} has no {'rows' if shape[0] == 0 else 'features'}: shape {shape}.")


def dense_array(values: Any) -> np.ndarray:
    """Return a NumPy array, also for a SciPy sparse matrix."""
    if not hasattr(values, "toarray"):
        return np.asarray(values)
    size = f"{values.shape[0]:,} × {values.shape[-1]:,}"
    require_host_memory(
        32 * np.prod(values.shape, dtype=float), f"A dense {size} table", "Use fewer columns."
    )
    return values.toarray()


def real_array(values: ArrayLike, name: str) -> np.ndarray:
    """Return float64 values, refusing text and complex numbers."""
    array = dense_array(values)
    if array.dtype.kind in "cSU":
        raise ValueError(f"{name} must hold real numbers; got dtype {array.dtype}.")
    return array.astype(np.float64, copy=False)


def finite_rows(x: ArrayLike, name: str = "x") -> np.ndarray:
    """Return a finite float64 matrix."""
    rows = real_array(x, name)
    check_matrix_shape(rows.shape, name)
    if not np.isfinite(rows).all():
        remedy = "Drop those rows, or fill them in (numpy.nan_to_num), before normalize_rows."
        reject_rows(np.isnan(rows).any(axis=1), f"{name} has NaN", remedy)
        reject_rows(np.isinf(rows).any(axis=1), f"{name} has infinite values", remedy)
    return rows


def nonzero_rows(x: ArrayLike, name: str = "x") -> np.ndarray:
    """Return a finite float64 matrix whose rows all have a direction."""
    rows = finite_rows(x, name)
    remedy = "A zero row has no direction: drop it before ntrf_jax.normalize_rows."
    reject_rows(~rows.any(axis=1), f"{name} is all zero", remedy)
    return rows


def unit_rows(x: ArrayLike, name: str = "x", *, rescaled: bool = False) -> np.ndarray:
    """Return a float64 matrix that satisfies Assumption 3.1; if `rescaled`, to float64's digits."""
    rows = real_array(x, name)
    check_matrix_shape(rows.shape, name)
    norms = np.sqrt(np.einsum("ij,ij->i", rows, rows))
    if not (gaps := np.abs(norms - 1)).max() <= UNIT_NORM_TOLERANCE:
        nonzero_rows(rows, name)  # names the other causes
        remedy = f"Scale it with ntrf_jax.normalize_rows({name})."
        reject_rows(gaps > UNIT_NORM_TOLERANCE, f"{name} does not have unit norm", remedy)
    return rows / norms[:, None] if rescaled and gaps.max() > 8 * np.finfo(float).eps else rows


def vector_shape(shape: tuple[int, ...], n: int, *, stacked: bool) -> None:
    """Require y to have shape (n,) or, if `stacked`, also (vectors, n)."""
    if len(shape) not in ((1, 2) if stacked else (1,)) or shape[-1] != n or 0 in shape:
        shapes = f"({n},) or (label vectors, {n})" if stacked else f"({n},)"
        raise ValueError(f"x has {n} rows, so y must have shape {shapes}; got {shape}.")


def sign_labels(y: ArrayLike, n: int, *, stacked: bool = False) -> np.ndarray:
    """Return ±1 labels as float64, shape (n,) or, if `stacked`, also (vectors, n)."""
    labels = np.asarray(y)
    vector_shape(labels.shape, n, stacked=stacked)
    reject_rows(
        ((labels != 1) & (labels != -1)).reshape(-1, n).any(axis=0),
        "y has labels other than +1 and -1",
        "Convert two classes with ntrf_jax.binary_labels(y, positive=...)."
        + ' Or say what they are, with targets="classes" or "real".' * stacked,
    )
    return labels.astype(np.float64)


def nonnegative_values(values: ArrayLike, name: str) -> np.ndarray:
    """Return a number or a flat list of them as a float64 vector."""
    array = np.atleast_1d(real_array(values, name))
    if array.ndim != 1 or not array.size or not (np.isfinite(array) & (array >= 0)).all():
        raise ValueError(f"{name} must be one or more finite, non-negative numbers; got {values}.")
    return array


def positive_weights(weights: ArrayLike | None, n: int) -> tuple[np.ndarray, np.ndarray | None]:
    """Return the rows whose weight is not zero, and those weights."""
    if weights is None:
        return np.arange(n), None
    values = real_array(weights, "sample_weight")
    if values.shape not in ((), (n,)):
        raise ValueError(f"sample_weight must have shape ({n},); got {values.shape}.")
    values = np.broadcast_to(values, n)
    bad = ~(np.isfinite(values) & (values >= 0))
    reject_rows(bad, "sample_weight is negative or not finite", "Use 0 to leave a row out.")
    if not values.any():
        raise ValueError("Every sample weight is zero. At least one must be positive.")
    return np.flatnonzero(values), values[values > 0]


def check_ridge(ridge: Any) -> float | None:
    """Return a ridge as a number, or None for "auto"."""
    if isinstance(ridge, str) and ridge == "auto":
        return None
    if not isinstance(ridge, Real) or not 0 <= float(ridge) < np.inf:
        raise ValueError(f'ridge must be "auto" or a finite number of at least 0; got {ridge!r}.')
    return float(ridge)


def check_tolerance(tolerance: float | None) -> None:
    """Require None, or a relative error that float64 can deliver."""
    if tolerance is not None and not 1e-10 <= tolerance < 1:
        raise ValueError(f"tolerance must be at least 1e-10 and below 1; got {tolerance}.")
