"""Bring rows onto the unit sphere and labels to ±1."""

import numpy as np
from numpy.typing import ArrayLike

from ntrf_jax.checks import (
    check_matrix_shape,
    dense_array,
    nonzero_rows,
    real_array,
    reject_rows,
    sign_labels,
)


def normalize_rows(x: ArrayLike) -> np.ndarray:
    """Return each example flattened and scaled to unit norm, in float64.

    >>> normalize_rows([[3, 4]])
    array([[0.6, 0.8]])
    """
    rows = dense_array(x)
    rows = real_array(rows.reshape(len(rows), -1) if rows.ndim > 2 else rows, "x")
    check_matrix_shape(rows.shape)
    largest = np.maximum(rows.max(axis=1), -rows.min(axis=1))
    if not (np.isfinite(largest) & (largest > 0)).all():
        nonzero_rows(rows)  # names the cause and the rows
    # Dividing by the largest entry first keeps the squares from overflowing or vanishing.
    rows = rows / largest[:, None]
    rows /= np.sqrt(np.einsum("ij,ij->i", rows, rows))[:, None]
    return rows


def binary_labels(labels: ArrayLike, positive: object) -> np.ndarray:
    """Return +1 for the class `positive` and -1 for the other.

    >>> binary_labels(["cat", "dog"], positive="dog")
    array([-1.,  1.])
    """
    values = np.asarray(labels)
    if values.dtype.kind not in "biu":
        from ntrf_jax.data.labels import is_gap, read_labels, spelled_as  # it loads pandas

        found = read_labels(np.array(labels, object).ravel(), [str(positive)] * is_gap(positive))
        remedy = "Fill it in or remove the row. A real class such as NA must be `positive`."
        reject_rows(found.indices < 0, "The label is missing", remedy)
        values = found.values().reshape(values.shape)
        positive = spelled_as([positive], found.classes)[0]
    classes = np.unique(values).tolist()
    if len(classes) > 2 or positive not in classes:
        raise ValueError(f"Need two classes, one of them {positive!r}; got {classes[:10]}.")
    return np.where(values == positive, 1.0, -1.0)


def flip_labels(seed: int | np.random.Generator, y: ArrayLike, ratio: float) -> np.ndarray:
    """Return ±1 labels with exactly round(ratio · n) of them, chosen uniformly, negated."""
    if not 0 <= ratio <= 1:
        raise ValueError(f"A flip ratio must lie between 0 and 1; got {ratio}.")
    flipped = sign_labels(y, np.size(y))
    flipped[
        np.random.default_rng(seed).permutation(len(flipped))[: round(ratio * len(flipped))]
    ] *= -1
    return flipped
