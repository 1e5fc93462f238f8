"""Tell copies and near-copies of a row from repeats that independent draws produce."""

import itertools
from collections.abc import Iterable
from typing import Any, Literal, NamedTuple

import jax
import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from ntrf_jax.data.duplicates import Groups, first_copies, first_equals
from ntrf_jax.data.sketch import sketch_rows
from ntrf_jax.pytrees import Rows, take_rows

# A table with at most this many distinct rows is expected to repeat them.
_MAX_SMALL_SUPPORT = 64
# With fewer clusters than this, they may be the modes of the distribution.
_MIN_CLUSTER_COUNT = 20
# Near-copies are at most this far apart, as a fraction of the median distance between rows.
_MAX_RADIUS = 0.1
# Independent rows have at least _GAP times as many pairs within _GAP times the radius.
# Near-copies have at most _MAX_GROWTH times as many, which _MIN_PAIR_COUNT makes significant.
_GAP, _MAX_GROWTH, _MIN_PAIR_COUNT = 3, 1.25, 12
_MAX_DISTANCE_COUNT, _MIN_ANCHOR_COUNT = 2_000_000, 256


class RowGroups(NamedTuple):
    """The independent units of a data set.

    Attributes:
        indices: each row's group, numbered from 0.
        kind: "rows" if each row is a group, "copies" if a group's rows are equal, else "clusters".
        notes: how the groups were found.
    """

    indices: np.ndarray
    kind: Literal["rows", "copies", "clusters"]
    notes: tuple[str, ...] = ()

    @property
    def group_count(self) -> int:
        """The number of groups."""
        return int(self.indices.max()) + 1

    def check_count(self, min_count: int) -> None:
        """Raise ValueError if there are too few groups to hold some out."""
        if self.kind != "rows" and self.group_count < min_count:
            raise ValueError(
                f"Holding out groups needs at least {min_count}, and the rows form "
                f"{self.group_count}: {'; '.join(self.notes)}."
            )

    def take(self, rows: np.ndarray) -> "RowGroups":
        """Return the groups of some rows."""
        return self._replace(indices=Groups.of(self.indices[rows]).of_row)


def find_copies(
    rows: Rows,
    duplicates: Groups,
    targets: np.ndarray,
    columns: Iterable[np.ndarray],
    weights: np.ndarray | None = None,
) -> RowGroups:
    """Group each row with its copies and near-copies.

    Args:
        rows: numeric features, as a pytree of arrays.
        duplicates: the rows that coincide.
        targets: shape (n, k).
        columns: the raw features, a column at a time. They are read only if rows coincide.
        weights: positive weights, of which whole ones act as that many repeats.
    """
    n = len(targets)
    distinct = rows if len(duplicates.kept) == n else take_rows(rows, duplicates.kept)
    clusters = _cluster_near_copies(distinct)
    # If each class is a single tight cluster, the clusters are the signal.
    if clusters is not None and not _are_classes(clusters[duplicates.of_row], targets):
        return RowGroups(clusters[duplicates.of_row], "clusters")
    if _are_independent_draws(duplicates, targets, columns, weights):
        return RowGroups(np.arange(n), "rows")
    return RowGroups(duplicates.of_row, "copies")


def count_repeated_rows(sketch: np.ndarray, labels: np.ndarray) -> int:
    """Return how many rows are copies or near-copies of an earlier one, given their `sketch`."""
    return len(sketch) - find_sketched_copies(sketch, labels).group_count


def find_sketched_copies(sketch: np.ndarray, labels: np.ndarray) -> RowGroups:
    """Return `find_copies` for rows that are known only by their `sketch`."""
    points = np.nan_to_num(sketch.astype(float), posinf=0, neginf=0)
    rounding = 8 * np.finfo(sketch.dtype).eps * (np.median(np.linalg.norm(points, axis=1)) or 1)
    duplicates = Groups.of(first_copies(points, rounding))
    return find_copies(points, duplicates, labels[:, None], points.T)


def merge_groups(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the finest groups that keep together the rows of each group in both arguments."""
    size = first.max() + second.max() + 2
    links = coo_array((np.ones(len(first)), (first, second + first.max() + 1)), (size, size))
    return Groups.of(connected_components(links, directed=False)[1][first]).of_row


def _are_classes(clusters: np.ndarray, targets: np.ndarray) -> bool:
    counts = Groups.of(first_equals(targets)).sizes
    is_discrete = max(len(np.unique(column)) for column in targets.T) <= 2
    return is_discrete and clusters.max() + 1 < 2 * len(counts)


def _are_independent_draws(
    duplicates: Groups,
    targets: np.ndarray,
    columns: Iterable[np.ndarray],
    weights: np.ndarray | None,
) -> bool:
    """Whether independent draws from a discrete distribution explain the repeats."""
    distinct_row = duplicates.of_row
    repeats = np.ones(len(targets)) if weights is None or (weights % 1).any() else weights
    counts = np.bincount(distinct_row, repeats)
    if counts.max() == 1:
        return True
    examples = Groups.of(first_equals(np.c_[distinct_row, targets]))
    example_counts = np.bincount(examples.of_row, repeats).astype(int)
    if len(example_counts) >= _MIN_CLUSTER_COUNT and np.gcd.reduce(example_counts) > 1:
        # The whole table was repeated, unless it is a balanced design over a few categories.
        return len(counts) <= _MAX_SMALL_SUPPORT and not _has_identifying_columns(
            len(counts), columns
        )
    has_several_targets = np.bincount(distinct_row[examples.kept]) > 1
    if has_several_targets.sum() >= 0.1 * np.count_nonzero(counts > 1):
        return True
    if len(counts) <= _MAX_SMALL_SUPPORT and np.count_nonzero(counts == 1) <= 0.1 * counts.sum():
        return True
    return _are_collisions_expected(counts, repeats, columns)


def _has_identifying_columns(distinct_count: int, columns: Iterable[np.ndarray]) -> bool:
    """Whether two columns each tell most of the distinct rows apart, as measurements do."""
    identifying = (column for column in columns if len(np.unique(column)) > distinct_count / 2)
    return len(list(itertools.islice(identifying, 2))) == 2


def _are_collisions_expected(
    counts: np.ndarray, repeats: np.ndarray, columns: Iterable[np.ndarray]
) -> bool:
    """Whether independent columns with these marginals would give as many equal pairs of rows."""

    def count_pairs(sizes: Any) -> float:
        return float(np.sum(sizes * (sizes - 1)) / 2)

    total, actual = count_pairs(counts.sum()), count_pairs(counts)
    expected, varying_count = total, 0
    for column in columns:
        fraction = count_pairs(np.bincount(Groups.of(column).of_row, repeats)) / total
        expected, varying_count = expected * fraction, varying_count + (fraction < 1)
        if actual > 1.25 * expected + 3 * expected**0.5:
            return False
    return varying_count > 1  # one column always explains its own repeats


def _cluster_near_copies(rows: Rows) -> np.ndarray | None:
    """Return each distinct row's cluster, or None if no gap sets near-copies apart."""
    points = np.nan_to_num(sketch_rows(rows), posinf=0, neginf=0).astype(float)
    points -= np.median(points[:: 1 + len(points) // 512], axis=0)
    points /= np.abs(points).max() or 1
    radius, pairs = _find_gap(points)
    if not radius or _share_only_categories(rows, pairs):
        return None
    from sklearn.neighbors import radius_neighbors_graph  # slow to import, and seldom needed

    clusters = connected_components(radius_neighbors_graph(points, radius), directed=False)[1]
    n = len(points)
    is_mode = np.bincount(clusters)[clusters] > 2 * n / _MIN_CLUSTER_COUNT
    clusters = Groups.of(np.where(is_mode, n + np.arange(n), clusters)).of_row
    return clusters if _MIN_CLUSTER_COUNT <= clusters.max() + 1 < n else None


def _find_gap(points: np.ndarray) -> tuple[float, np.ndarray]:
    """Return the largest radius that a gap in the distances follows, or 0, and pairs within it."""
    n = len(points)
    no_gap = 0.0, np.empty((0, 2), int)
    if n <= _MIN_CLUSTER_COUNT:
        return no_gap
    order = np.random.default_rng(0).permutation(n)
    points, anchor_count = points[order], max(_MIN_ANCHOR_COUNT, _MAX_DISTANCE_COUNT // n)
    norms = np.einsum("ij,ij->i", points, points)
    squares = -2 * points[:anchor_count] @ points.T
    squares += norms[:anchor_count, None]
    squares += norms
    max_radius = _MAX_RADIUS * np.median(np.linalg.norm(np.diff(points[:1024], axis=0), axis=1))
    first, second = np.nonzero(squares <= (_GAP * max_radius) ** 2)
    first, second = first[first < second], second[first < second]
    distances = np.sqrt(np.maximum(squares[first, second], 0)) + 1e-7 * max_radius
    ranking = np.argsort(distances)
    distances, pair_counts = distances[ranking], np.arange(1, len(ranking) + 1)
    is_gap = np.searchsorted(distances, _GAP * distances, "right") <= _MAX_GROWTH * pair_counts
    is_gap &= (distances <= max_radius) & (pair_counts >= _MIN_PAIR_COUNT)
    is_gap &= pair_counts <= squares.size / _MIN_CLUSTER_COUNT
    if not is_gap.any():
        return no_gap
    last = np.flatnonzero(is_gap)[-1]
    sample = ranking[: last + 1 : 1 + last // 512]
    return float(_MAX_GROWTH * distances[last]), order[np.c_[first[sample], second[sample]]]


def _share_only_categories(rows: Rows, pairs: np.ndarray) -> bool:
    """Whether the pairs are close only because they share their categories.

    They then differ as much as any two rows do in the columns that make up their distance.
    """
    leaves = [leaf[pairs].reshape(*pairs.shape, -1) for leaf in jax.tree.leaves(rows)]
    values = np.nan_to_num(np.concatenate(leaves, axis=2, dtype=float), posinf=0, neginf=0)
    squares = np.mean((values[:, 0] - values[:, 1]) ** 2, axis=0)
    differs = squares > 0.5 * values.var(axis=(0, 1))
    return bool(squares[differs].sum() > 0.6 * squares.sum())
