"""A learning curve's test rows, less those that the training rows already contain."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import pandas as pd
from scipy.special import bdtrc

from ntrf_jax.checks import finite_rows, rows_numbered
from ntrf_jax.data.copies import RowGroups
from ntrf_jax.kernels.choice import KernelChoice, MatrixChoice
from ntrf_jax.learning.grouping import (
    OVERRULE,
    GroupSource,
    add_index_columns,
    check_identifiers,
    drop_column,
    find_row_groups,
    iterate_columns,
)
from ntrf_jax.learning.inputs import Prepared
from ntrf_jax.learning.targets import Targets
from ntrf_jax.precision import float64
from ntrf_jax.pytrees import Rows, row_count, take_rows

_SIGNIFICANCE = 1e-4


class TrainingSet(NamedTuple):
    """The labelled training rows. `total` also counts those without a target."""

    choice: KernelChoice
    prepared: Prepared
    targets: Targets
    source: GroupSource
    total: int


class EvaluationSet(NamedTuple):
    """The test rows that count.

    Attributes:
        rows: as the kernel takes them.
        targets: one-hot or measured, shape (rows, k).
        groups: their independent units, or None if those are not known.
        shared_count: how many others were removed, since they belong to a training group.
        notes: what was done with the rows.
    """

    rows: Rows
    targets: np.ndarray
    groups: RowGroups | None
    shared_count: int
    notes: list[str]


def read_test_set(test: Any, training: TrainingSet, keep_labels: Sequence[str]) -> EvaluationSet:
    """Prepare `test`, which is (x, y) or (x, y, groups), as the training rows were prepared."""
    if not isinstance(test, tuple | list) or len(test) not in (2, 3):
        raise ValueError("test must be a pair of rows and targets, or those and their groups.")
    features, identifiers = _split_identifiers(test, training)
    with rows_numbered(np.arange(count := row_count(features)), anew=True):
        targets = training.targets.others(test[1], count, keep_labels)
        notes = [*targets.notes, *targets.describe_missing(count, "the test targets")]
        with rows_numbered(targets.places):
            features = take_rows(features, targets.places)
            rows, features = _prepare_rows(features, training)
    source, has_groups = training.source, True
    if source.identifiers is not None and identifiers is not None:
        parts = source.identifiers, identifiers[targets.places]
        source = source._replace(
            identifiers=np.concatenate(parts, dtype=object), detects_copies=True
        )
    elif source.identifiers is not None:
        source, has_groups = GroupSource(None), False
        notes.append(
            "the test rows have no groups, so the hold-out bound is on training groups; "
            "pass test=(x, y, groups), or include that column"
        )
    groups, is_shared = _find_shared_rows(rows, features, targets.values, source, training)
    if shared_count := int(is_shared.sum()):
        notes.append(
            f"{shared_count:,} of {len(is_shared):,} test rows do not count, since they repeat a "
            f"training row or belong to its group; {OVERRULE}"
        )
    new = np.flatnonzero(~is_shared)
    groups = groups.take(new) if has_groups and len(new) else None
    return EvaluationSet(take_rows(rows, new), targets.values[new], groups, shared_count, notes)


def _split_identifiers(test: Any, training: TrainingSet) -> tuple[Any, np.ndarray | None]:
    features, source = training.choice.new_features(test[0]), training.source
    if len(test) == 3:
        if source.identifiers is None:
            raise ValueError("test has groups, but the training rows have none. Pass groups=.")
        return features, check_identifiers(test[2], row_count(features))
    if isinstance(features, pd.DataFrame):
        table = add_index_columns(features).rename(columns=str)
        return features, table[source.name].to_numpy() if source.name in table else None
    index = source.column_index
    if index is not None and features.shape[1:] == (training.prepared.column_count + 1,):
        return drop_column(features, index), features[:, index]
    return features, None


def _prepare_rows(features: Any, training: TrainingSet) -> tuple[Rows, Any]:
    """Return the kernel's rows, and the features in the form of the training features."""
    if not isinstance(training.choice, MatrixChoice):
        return training.prepared.prepare_new(features)
    matrix = finite_rows(features, "The test kernel")
    if matrix.shape[1] != training.total:
        raise ValueError(f"The test kernel needs {training.total} columns; got {matrix.shape}.")
    matrix = matrix[:, training.targets.places]
    return matrix, matrix


def _find_shared_rows(
    rows: Rows, features: Any, targets: np.ndarray, source: GroupSource, training: TrainingSet
) -> tuple[RowGroups, np.ndarray]:
    """Return the groups of the test rows, and a mask of those in a group with a training row."""
    n, choice = len(training.targets.values), training.choice
    all_rows = jax.tree.map(_concatenate_padded, training.prepared.rows, rows)
    all_targets = np.r_[training.targets.values, targets]
    columns = iterate_columns(training.prepared.preparation, training.prepared.features, features)
    groups = find_row_groups(source, all_rows, all_targets, None, columns, choice)
    is_shared = np.isin(groups.indices[n:], groups.indices[:n])
    if source.detects_copies:
        # Even among real repeats, a new row matches the training rows as often as they each other.
        with float64():
            distinct = choice.duplicates(all_rows).of_row
        counts = np.bincount(distinct[:n], minlength=distinct.max() + 1)
        has_match, singleton_count = counts[distinct[n:]] > 0, np.count_nonzero(counts == 1)
        match_rate = min(1, 1 - (singleton_count - 3 * singleton_count**0.5) / n)
        if bdtrc(has_match.sum() - 1, len(has_match), match_rate) <= _SIGNIFICANCE:
            is_shared |= has_match
    return groups.take(np.arange(n, len(all_targets))), is_shared


def _concatenate_padded(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Sequences of different lengths are padded with zeros."""
    if first.shape[1:] == second.shape[1:]:
        return np.concatenate([first, second])
    shape = np.maximum(first.shape[1:], second.shape[1:])
    widths = [[(0, 0), *((0, size) for size in shape - a.shape[1:])] for a in (first, second)]
    return np.concatenate([np.pad(first, widths[0]), np.pad(second, widths[1])])
