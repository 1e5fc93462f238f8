"""Signs, classes or measurements, as the vectors y of the corollary."""

from typing import Any, NamedTuple

import numpy as np

from ntrf_jax.checks import check_choice, real_array, reject_rows, sign_labels, vector_shape
from ntrf_jax.models.rows import as_array


class LabelVectors(NamedTuple):
    """Vectors of shape (k, n) with entries up to 1, and what their measures are multiplied by.

    `is_single` if they make one result. `classes` numbers each row's class, if they stand for any.
    """

    vectors: np.ndarray
    scales: np.ndarray | float
    is_single: bool
    classes: np.ndarray | None = None

    @staticmethod
    def of(y: Any, n: int, targets: str) -> "LabelVectors":
        check_choice(targets, "targets", ("signs", "classes", "real"))
        y = as_array(y)
        if targets == "classes":
            return _against_the_rest(y, n)
        if targets == "signs":
            signs = sign_labels(y, n, stacked=True)
            return LabelVectors(np.atleast_2d(signs), 1.0, signs.ndim == 1)
        vector_shape(np.shape(y), n, stacked=True)
        values = np.atleast_2d(real_array(y, "y")).astype(float)
        reject_rows(~np.isfinite(values).all(axis=0), "y is NaN or infinite", "Remove those rows.")
        scales = np.abs(values).max(axis=1)
        vectors = values / np.where(scales > 0, scales, 1)[:, None]
        return LabelVectors(vectors, scales, np.ndim(y) == 1)


def _against_the_rest(y: Any, n: int) -> LabelVectors:
    from ntrf_jax.data.labels import check_classes, read_labels  # pandas is slow to import

    vector_shape(np.shape(y), n, stacked=False)
    labels = read_labels(y)
    reject_rows(labels.indices < 0, "The label is missing", "Remove those rows.")
    check_classes(labels)
    count = len(labels.classes)
    tested = np.arange(count == 2, count)  # two classes give one vector, up to its sign
    return LabelVectors(2.0 * (labels.indices == tested[:, None]) - 1, 1.0, True, labels.indices)
