"""Find rows that coincide, in about n log n time."""

from typing import NamedTuple

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree

DUPLICATE_DISTANCE = 1e-7
_SKETCH_SIZE = 8


def first_copies(x: np.ndarray, distance: float = DUPLICATE_DISTANCE) -> np.ndarray:
    """For each row, return the first row joined to it by steps of at most `distance`.

    On the unit sphere that is the angle in radians.
    """
    # Projecting shortens distances, so neither the line nor the sketch misses a close pair.
    d = x.shape[1]
    axes = np.linalg.qr(np.random.default_rng(0).normal(size=(d, min(d, _SKETCH_SIZE))))[0]
    order = np.argsort(line := np.einsum("ij,j->i", x, axes[:, 0].copy()))
    is_near = np.diff(line[order]) <= distance * (1 + 1e-4)
    suspects, first = np.union1d(order[1:][is_near], order[:-1][is_near]), np.arange(len(x))
    if len(suspects):
        rows = x if len(suspects) == len(x) else x[suspects]
        first[suspects] = suspects[_first_linked(rows, rows @ axes, distance)]
    return first


def _first_linked(x: np.ndarray, sketch: np.ndarray, distance: float) -> np.ndarray:
    n, d = x.shape
    # Rows equal to rounding are linked to one of them, since all their pairs could be too many.
    cells = np.round(sketch / (1e-5 * distance)) + 0.0
    _, kept, cell = np.unique(cells, axis=0, return_index=True, return_inverse=True)
    near = KDTree(sketch[kept]).query_pairs(distance * (1 + 1e-4), output_type="ndarray")
    pairs = np.concatenate([np.c_[np.arange(n), kept[cell.ravel()]], kept[near]])
    pairs = pairs[pairs[:, 0] != pairs[:, 1]]
    chunks = np.array_split(pairs, 1 + len(pairs) * d // 10**7)
    gaps = np.concatenate([np.linalg.norm(x[p[:, 0]] - x[p[:, 1]], axis=1) for p in chunks])
    links = pairs[gaps <= distance]
    graph = coo_array((np.ones(len(links)), tuple(links.T)), shape=(n, n))
    group = connected_components(graph, directed=False)[1]
    return np.unique(group, return_index=True)[1][group]


def first_equals(x: np.ndarray) -> np.ndarray:
    """For each row, return the first row with exactly its values."""
    rows = np.ascontiguousarray(x + x.dtype.type(0))  # which turns -0 into 0
    whole = rows.view(np.dtype((np.void, rows[0].nbytes))).ravel()
    _, first, group = np.unique(whole, return_index=True, return_inverse=True)
    return first[group]


class Groups(NamedTuple):
    """Duplicates taken together: each group's first row, each row's group, and the group sizes."""

    kept: np.ndarray
    of_row: np.ndarray
    sizes: np.ndarray

    @staticmethod
    def of(keys: np.ndarray) -> "Groups":
        """Group the rows whose keys, such as their `first_copies`, are equal."""
        return Groups(*np.unique_all(keys)[1:])

    def conflicting_pairs(self, labels: np.ndarray) -> np.ndarray:
        """Return pairs (first copy, later copy) whose labels differ, shape (pairs, 2)."""
        first = self.kept[self.of_row]
        rows = np.flatnonzero(labels != labels[first])
        return np.c_[first[rows], rows]

    def duplicates(self) -> list[np.ndarray]:
        """Return the rows of each group that has more than one."""
        members = np.split(np.argsort(self.of_row, kind="stable"), np.cumsum(self.sizes)[:-1])
        return [rows for rows in members if len(rows) > 1]
