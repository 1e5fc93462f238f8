"""Labels or measurements, as the columns that a kernel is fitted to."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, get_args

import numpy as np
import pandas as pd

from ntrf_jax.checks import check_choice, name_rows, name_some, real_array, reject_rows, row_numbers
from ntrf_jax.data.labels import Labels, check_classes, read_labels, spelled_as
from ntrf_jax.data.spelling import decimal_mark, read_numbers
from ntrf_jax.models.rows import as_array

TargetKind = Literal["auto", "classes", "real"]
_FEW_CLASSES = 20


class Targets(NamedTuple):
    """A row of `values` for each row in `places`: one-hot for classes, else the measurements."""

    values: np.ndarray
    places: np.ndarray
    classes: np.ndarray | None
    notes: tuple[str, ...]

    @staticmethod
    def of(y: Any, n: int, kind: TargetKind, keep: Sequence[str] = ()) -> "Targets":
        """Read n targets, and leave out the rows that have none."""
        check_choice(kind, "targets", get_args(TargetKind))
        y = _columns(y, n)
        if np.ndim(y) == 2:
            if kind == "classes":
                raise ValueError("Classes need shape (n,). For one-hot rows pass y.argmax(axis=1).")
            return _measured(real_array(y, "y"), ())
        labels = read_labels(y, keep)
        numbers, places = _numbers(labels.classes), np.flatnonzero(labels.indices >= 0)
        if kind == "real":
            wrong = np.r_[np.isnan(numbers), False][labels.indices]
            reject_rows(wrong, "y is not a number", "Mend or empty those cells.")
        if kind == "real" or (kind == "auto" and _are_measured(labels, numbers)):
            _check_commas(labels.classes)
            notes = ("the targets are taken as measurements",) * (kind == "auto")
            return _measured(np.r_[numbers, np.nan][labels.indices, None], notes)
        check_classes(labels)
        values = 1.0 * (labels.indices[places, None] == np.arange(len(labels.classes)))
        return Targets(values, places, labels.classes, labels.notes)

    def others(self, y: Any, n: int, keep: Sequence[str] = ()) -> "Targets":
        """Read test targets in the same way. A new class gets a row of zeros."""
        if self.classes is None:
            found = Targets.of(y, n, "real", keep)
            if found.values.shape[1] != self.values.shape[1]:
                raise ValueError(f"The test targets need {self.values.shape[1]} columns, like y.")
            return found
        labels = read_labels(_columns(y, n), keep)
        known = self.classes.astype(str) if labels.classes.dtype.kind == "U" else self.classes
        codes = pd.Index(known).get_indexer(spelled_as(labels.classes, known))
        if not (codes >= 0).any():
            raise ValueError(f"No test label is one of y's classes, {name_some(self.classes)}.")
        places = np.flatnonzero(labels.indices >= 0)
        values = 1.0 * (codes[labels.indices[places], None] == np.arange(len(self.classes)))
        new = labels.classes[codes < 0]
        notes = (f"test labels that y lacks count as errors: {name_some(new)}",) * bool(len(new))
        return Targets(values, places, self.classes, notes)

    def describe_missing(self, total: int, name: str) -> list[str]:
        """Return a note on those of `total` rows that have no target, if there are any."""
        missing = row_numbers(np.setdiff1d(np.arange(total), self.places))
        return [f"{name_rows(missing)} set aside, as empty in {name}"] if len(missing) else []

    def around_zero(self) -> np.ndarray:
        """Return the values, with classes at the corners of a simplex: ±1/2 for two."""
        return self.values - (self.classes is not None) / self.values.shape[1]


def _columns(y: Any, n: int) -> Any:
    y = np.array(y, object) if isinstance(y, list | tuple) else np.asarray(as_array(y))
    if y.ndim not in (1, 2) or len(y) != n or not y.size:
        raise ValueError(f"There are {n} rows, so y must have shape ({n},); got {y.shape}.")
    return y[:, 0] if y.shape[1:] == (1,) else y


def _measured(values: np.ndarray, notes: tuple[str, ...]) -> Targets:
    reject_rows(np.isinf(values).any(axis=1), "y is infinite", "Remove those rows.")
    places = np.flatnonzero(~np.isnan(values).any(axis=1))
    if not len(places):
        raise ValueError("No row has a target.")
    return Targets(values[places].astype(float), places, None, notes)


def _numbers(classes: np.ndarray) -> np.ndarray:
    if classes.dtype.kind in "biuf":
        return classes.astype(float)
    texts = list(map(str, classes.tolist()))
    return read_numbers(texts, decimal_mark(texts) or ".")


def _check_commas(classes: np.ndarray) -> None:
    texts = [value for value in classes.tolist() if isinstance(value, str)]
    if (example := next((text for text in texts if "," in text), None)) and not decimal_mark(texts):
        raise ValueError(
            f"The comma in the target {example!r} could mark decimals or thousands. Pass numbers, "
            "or say which with --decimal."
        )


def with_decimal_points(labels: np.ndarray, decimal: str | None) -> np.ndarray:
    """Return text that is all numbers with this decimal mark as numbers, and others as they are."""
    if decimal is None or labels.dtype.kind not in "OU":
        return labels
    numbers = read_numbers(list(map(str, labels.tolist())), decimal)
    return numbers if np.isfinite(numbers).all() else labels


def _are_measured(labels: Labels, numbers: np.ndarray) -> bool:
    """Fractions and scattered whole numbers are measurements, and numbers that recur classes."""
    count, sizes = len(numbers), np.bincount(labels.indices + 1)[1:]
    if count <= 2 or np.isnan(numbers).any():
        return False
    if (numbers != np.floor(numbers)).any() or count > sizes.sum() / 2 > 10:
        return True
    if count <= _FEW_CLASSES or np.mean(sizes <= 2) < 0.1:
        return False
    if np.ptp(numbers) > 1.2 * count:
        return True
    raise ValueError(
        f"The targets are {count:,} whole numbers, some of them rare, and could be classes or "
        'measurements. Say which, with targets="classes" or "real" (--targets).'
    )
