"""How alike two kernels are, or a kernel and labels."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ntrf_jax.checks import check_unused, reject_rows
from ntrf_jax.learning.spectra import complete_targets
from ntrf_jax.learning.targets import TargetKind
from ntrf_jax.models.rows import as_array

_ENTRIES_AT_ONCE = 2**20


def alignment(
    a: ArrayLike, b: ArrayLike, *, centred: bool = True, targets: TargetKind = "auto"
) -> Any:
    """Return ⟨A, B⟩ / (‖A‖ ‖B‖) in float64: a float, or one for each kernel of a stack.

    A kernel that is zero, or if centred constant, has no direction and gives NaN.

    Args:
        a: a kernel, shape (n, n), or several, such as those of `layer_ntks`.
        b: likewise; or labels or measurements Y, shape (n,) or (n, k), which stand for Y Yᵀ. Two
            classes count as ±1, and more as the corners of a simplex.
        centred: first remove the mean of the features, as centred kernel alignment (CKA) does.
        targets: "classes" or "real". "auto" goes by the values, and refuses doubtful ones.

    >>> round(alignment([[2, 1], [1, 2]], ["cat", "dog"]), 6)
    1.0
    """
    first, shape = _kernels(a, "a"), np.shape(b)
    n = first.shape[-1]
    if len(shape) > 2 or shape == (n, n):
        check_unused("two kernels", targets=(targets, "auto"))
        second = _kernels(b, "b")
        if second.shape[-1] != n:
            raise ValueError(f"The kernels need the same rows; got shapes {first.shape}, {shape}.")
        first, second = np.broadcast_arrays(first, second)
        values = [_between(first[i], second[i], centred) for i in np.ndindex(first.shape[:-2])]
    else:
        columns = complete_targets(b, n, targets, centred=centred)
        values = [_with_targets(first[i], columns, centred) for i in np.ndindex(first.shape[:-2])]
    return np.reshape(values, first.shape[:-2]) if first.ndim > 2 else values[0]


def _kernels(value: Any, name: str) -> np.ndarray:
    array = np.asarray(as_array(value))
    if array.ndim < 2 or array.shape[-1] != array.shape[-2] or not array.size:
        raise ValueError(f"{name} must be a square kernel, or a stack; got shape {array.shape}.")
    return array


def _strips(kernel: np.ndarray, centred: bool) -> Iterator[tuple[slice, np.ndarray]]:
    """Yield a few rows at a time, so that no second matrix is needed."""
    n, means = len(kernel), kernel.mean(axis=1, dtype=float)
    reject_rows(~np.isfinite(means), "The kernel is not finite", "Check what computed it.")
    scale = float(np.abs(np.diagonal(kernel)).max()) or 1
    if np.abs(kernel.mean(axis=0, dtype=float) - means).max() > 1e-3 * scale:
        raise ValueError("A kernel must be symmetric: that of one set of rows with itself.")
    for start in range(0, n, size := max(1, _ENTRIES_AT_ONCE // n)):
        rows = slice(start, start + size)
        strip = kernel[rows].astype(float)
        if centred:
            strip -= means[rows, None]
            strip -= means[None] - means.mean()
        strip /= scale
        yield rows, strip


def _cosine(inner: float, own: float, other: float, n: int) -> float:
    least = (1e-13 * n) ** 2  # what rounding leaves of a constant kernel
    return (
        float(np.clip(inner / np.sqrt(own * other), -1, 1)) if min(own, other) > least else np.nan
    )


def _between(a: np.ndarray, b: np.ndarray, centred: bool) -> float:
    pairs = zip(_strips(a, centred), _strips(b, centred), strict=True)
    sums = [(np.vdot(p, q), np.vdot(p, p), np.vdot(q, q)) for (_, p), (_, q) in pairs]
    inner, own, other = map(sum, zip(*sums, strict=True))
    return _cosine(inner, own, other, len(a))


def _with_targets(kernel: np.ndarray, columns: np.ndarray, centred: bool) -> float:
    sums = [(np.vdot(columns[i], p @ columns), np.vdot(p, p)) for i, p in _strips(kernel, centred)]
    inner, own = map(sum, zip(*sums, strict=True))
    return _cosine(inner, own, np.sum((columns.T @ columns) ** 2), len(kernel))
