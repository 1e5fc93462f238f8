"""Predict each group of rows from all the other groups.

With A = K + Λ on the distinct rows and B = A⁻¹, leaving out group g leaves the residual
(B_gg)⁻¹ (B y)_g. A cell is a group's part of a distinct row. If it has only the fraction s of that
row's weight, the residual ρ of its mean solves (diag(1 - s) + Λ B_gg diag(s)) ρ = r, where r is
that residual under the fit to all the rows.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ntrf_jax.data.duplicates import Groups
from ntrf_jax.learning.examples import Examples

_MAX_BATCH_CELLS = 2048
_FOLD_COUNT = 10
# A sample of groups stands for all of them only if it has this many.
_MIN_SAMPLE_GROUPS = 32


class HeldOut(NamedTuple):
    """Each row's residual, and its Gaussian-process variance if known, without its group."""

    examples: Examples
    row_residuals: np.ndarray
    row_variances: np.ndarray | None

    def residuals(self) -> np.ndarray:
        """Return each row's target less its prediction, shape (n, k)."""
        return self.row_residuals

    def error(self) -> float:
        """Return the mean squared residual."""
        squares = np.sum(self.row_residuals**2, axis=1)
        return float(np.average(squares, weights=self.examples.weights))


class GroupSolver:
    """Leaves out each of the `clusters` of some examples, for any number of ridges."""

    def __init__(self, examples: Examples) -> None:
        assert examples.clusters is not None
        distinct_row, weights = examples.groups.of_row, examples.weights
        cells = Groups.of(examples.clusters * len(examples.groups.kept) + distinct_row)
        self.examples, self.cell_of_row = examples, cells.of_row
        self.distinct_rows = distinct_row[cells.kept]
        self.fractions = np.bincount(cells.of_row, weights) / examples.totals[self.distinct_rows]
        sums = np.zeros((len(cells.kept), examples.targets.shape[1]))
        np.add.at(sums, cells.of_row, weights[:, None] * examples.targets)
        self.cell_means = sums / np.bincount(cells.of_row, weights)[:, None]
        self.offsets = self.cell_means - examples.means()[self.distinct_rows]
        # The cells are sorted by group. Groups of one size are solved together.
        starts, _, sizes = Groups.of(examples.clusters[cells.kept])
        self.batches = [
            batch
            for size in np.unique(sizes)
            for indices in [starts[sizes == size, None] + np.arange(size)]
            for batch in np.array_split(
                indices, min(len(indices), 1 + indices.size // _MAX_BATCH_CELLS)
            )
        ]

    def hold_out_groups(
        self,
        coefficients: np.ndarray,
        ridge: np.ndarray,
        get_inverse_blocks: Callable[[np.ndarray], np.ndarray],
        *,
        with_variances: bool = False,
    ) -> HeldOut:
        """Return the held-out values.

        Args:
            coefficients: B y, for the distinct rows.
            ridge: the diagonal of Λ.
            get_inverse_blocks: maps indices of shape (groups, m) to B_gg, shape (groups, m, m).
            with_variances: whether to compute the variances.
        """
        residuals, variances = np.empty_like(self.offsets), np.empty(len(self.offsets))
        for cells in self.batches:
            rows, fractions = self.distinct_rows[cells], self.fractions[cells][..., None]
            inverse, identity = get_inverse_blocks(rows), np.eye(cells.shape[1])
            # Where a whole row leaves, the ridge cancels out, and so may be 0.
            scales = np.where(fractions < 1, ridge[rows][..., None], 1)
            system = (1 - fractions) * identity + scales * inverse * fractions.mT
            rhs = self.offsets[cells] * (fractions < 1) + scales * coefficients[rows]
            residuals[cells] = np.linalg.solve(system, rhs)
            if with_variances:
                covariance = scales * (identity - inverse * ridge[rows][:, None])
                variances[cells] = np.linalg.solve(system, covariance).diagonal(axis1=1, axis2=2)
        predictions = (self.cell_means - residuals)[self.cell_of_row]
        row_variances = np.maximum(variances, 0)[self.cell_of_row] if with_variances else None
        return HeldOut(self.examples, self.examples.targets - predictions, row_variances)


def assign_folds(examples: Examples, min_row_count: float) -> np.ndarray:
    """Return each row's fold, so that a cluster lies in one, or -1 if its fold is not needed.

    Folds are used until they hold `min_row_count` rows and enough clusters.
    """
    assert examples.clusters is not None
    clusters = Groups.of(examples.clusters)
    cluster_folds = np.random.default_rng(0).permutation(len(clusters.kept)) % _FOLD_COUNT
    folds = cluster_folds[clusters.of_row]
    is_too_few = np.cumsum(np.bincount(folds)) < min_row_count
    is_too_few |= np.cumsum(np.bincount(cluster_folds)) < _MIN_SAMPLE_GROUPS
    return np.where(folds <= np.count_nonzero(is_too_few), folds, -1)


def sample_rows(clusters: np.ndarray | None, n: int, size: int) -> np.ndarray:
    """Return up to `size` of n row indices, always the same and sorted.

    They make up whole `clusters`, unless those are so large that few would be in the sample.
    """
    random = np.random.default_rng(0)
    order = random.permutation(n)
    if clusters is not None:
        by_cluster = np.argsort(random.permutation(clusters.max() + 1)[clusters], kind="stable")
        if len(np.unique(clusters[by_cluster[:size]])) >= _MIN_SAMPLE_GROUPS:
            order = by_cluster
    return np.sort(order[:size])
