"""Columns of numbers that are the codes of categories, such as stores numbered 1 to 45."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from ntrf_jax.data.columns import Column
from ntrf_jax.data.encoding import MOST_CATEGORIES
from ntrf_jax.data.layout import find_column

# A kernel resolves fewer levels than this along a line.
_MIN_LEVEL_COUNT, _MIN_LEVEL_SIZE, _MAX_CANDIDATE_COUNT = 6, 4, 3
# The fraction of the targets' variance that is due to jumps between neighbouring levels.
_MIN_ROUGHNESS = 0.05


def mark_categorical(x: Any, names: Sequence[str]) -> tuple[Any, list[str]]:
    """Return `x` with pandas' category dtype in the columns `names`, and their exact names.

    The columns of an array are named by their indices.
    """
    if not names:
        return x, []
    table = pd.DataFrame(x).copy(deep=False)
    all_names = list(map(str, table.columns.tolist()))
    indices = [find_column(all_names, name) for name in names]
    for index in indices:
        table.isetitem(index, table.iloc[:, index].astype("category"))
    return table, [all_names[index] for index in indices]


def find_code_candidates(
    table: pd.DataFrame, columns: Sequence[Column], targets: np.ndarray, weights: np.ndarray | None
) -> list[str]:
    """Return the whole-number columns along which the mean target jumps, the roughest first."""
    weights = np.ones(len(targets)) if weights is None else weights
    indices = [
        index
        for index, (column, dtype) in enumerate(zip(columns, table.dtypes.tolist(), strict=True))
        if column.kind == "number" and dtype.kind in "iuf"
    ]
    names, roughness = [column.name for column in columns], {}
    for index, values in zip(indices, table.iloc[:, indices].to_numpy(float).T, strict=True):
        if not (values[:64] % 1 > 0).any() and names.count(names[index]) == 1:
            roughness[names[index]] = _measure_roughness(values, targets, weights)
    ranking = sorted(roughness, key=lambda name: -roughness[name])[:_MAX_CANDIDATE_COUNT]
    return [name for name in ranking if roughness[name] >= _MIN_ROUGHNESS]


def _measure_roughness(values: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> float:
    """Return the variance of the level means about their neighbours', beyond sampling noise."""
    levels, distinct = pd.factorize(values, sort=True, use_na_sentinel=False)
    max_count = min(MOST_CATEGORIES, len(values) / _MIN_LEVEL_SIZE)
    if not _MIN_LEVEL_COUNT <= len(distinct) <= max_count or (distinct % 1 > 0).any():
        return 0.0
    sizes = np.bincount(levels, weights)
    means = np.transpose([np.bincount(levels, weights * column) / sizes for column in targets.T])
    noise, total = (
        np.average(np.sum((targets - centre) ** 2, axis=1), weights=weights)
        for centre in (means[levels], np.average(targets, 0, weights))
    )
    precisions = 1 / (1 / sizes[2:] + 4 / sizes[1:-1] + 1 / sizes[:-2])
    jumps = np.sum(np.diff(means, 2, axis=0) ** 2, axis=1) @ precisions
    # Sampling noise alone gives each term the mean `noise`, and their sum this deviation.
    excess = jumps - noise * (len(precisions) + 3 * (4 * len(precisions)) ** 0.5)
    return float(excess / (6 * precisions.sum()) / (total or 1))
