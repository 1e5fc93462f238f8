"""Targets and weights on a problem's rows, and what it means to leave one row out."""

from typing import NamedTuple

import numpy as np

from ntrf_jax.data.copies import RowGroups
from ntrf_jax.data.duplicates import Groups


class Examples(NamedTuple):
    """Targets, shape (n, k), and positive weights.

    `shares` is the part of a distinct row's weight that leaves with each row. Copies would predict
    each other, so they leave together unless their targets differ. Whole weights act exactly as so
    many repeats. `clusters` numbers the groups of rows that leave together although they differ.
    """

    groups: Groups
    targets: np.ndarray
    weights: np.ndarray
    shares: np.ndarray
    clusters: np.ndarray | None = None

    @staticmethod
    def from_groups(
        duplicates: Groups,
        row_groups: RowGroups,
        targets: np.ndarray,
        weights: np.ndarray | None = None,
    ) -> "Examples":
        """Return the examples, given the rows that are equal to the kernel and the units."""
        row = duplicates.of_row
        weights = np.ones(len(row)) if weights is None else weights
        draws = weights if (weights % 1).any() else np.ones(len(row))
        shares = draws / np.bincount(row, weights)[row]
        if row_groups.kind == "copies":
            differs = (targets != targets[duplicates.kept][row]).any(axis=1)
            shares = np.where(np.bincount(row, differs)[row] > 0, shares, 1)
        clusters = row_groups.indices if row_groups.kind == "clusters" else None
        return Examples(duplicates, targets, weights, shares, clusters)

    @property
    def totals(self) -> np.ndarray:
        """Each group's weight."""
        return np.bincount(self.groups.of_row, self.weights)

    @property
    def draws(self) -> np.ndarray:
        """For how many independent observations each row counts."""
        return self.weights / (self.shares * self.totals[self.groups.of_row])

    @property
    def evidence(self) -> np.ndarray:
        """The weights, scaled so that they add up to the number of independent observations."""
        count = self.draws.sum() if self.clusters is None else len(np.unique(self.clusters))
        return self.weights * count / self.weights.sum()

    def means(self) -> np.ndarray:
        """Return each group's mean target."""
        if len(self.groups.kept) == len(self.targets):
            return self.targets
        sums = np.zeros((len(self.groups.kept), self.targets.shape[1]))
        np.add.at(sums, self.groups.of_row, self.weights[:, None] * self.targets)
        return sums / self.totals[:, None]

    def within(self, chosen: np.ndarray) -> "Examples":
        """Return the rows of some groups, given in rising order."""
        return self.take(np.isin(self.groups.of_row, chosen))

    def take(self, rows: np.ndarray) -> "Examples":
        """Return some rows."""
        clusters = None if self.clusters is None else self.clusters[rows]
        arrays = self.targets[rows], self.weights[rows], self.shares[rows]
        return Examples(Groups.of(self.groups.of_row[rows]), *arrays, clusters)


class LeftOut(NamedTuple):
    """Leave-one-out values, from each group's coefficients, entry of (K + ridge)⁻¹, and ridge."""

    examples: Examples
    coefficients: np.ndarray
    inverse: np.ndarray
    ridge: np.ndarray

    def _slack(self) -> np.ndarray:
        """1 - each row's leverage."""
        shares = self.examples.shares
        return 1 - shares + shares * (self.ridge * self.inverse)[self.examples.groups.of_row]

    def residuals(self) -> np.ndarray:
        """Return each row's target less its prediction from the others, (y - f)/(1 - leverage)."""
        examples, row = self.examples, self.examples.groups.of_row
        # Where a whole group leaves, the ridge cancels out, and so may be 0.
        residuals = (self.coefficients / self.inverse[:, None])[row]
        if (part := examples.shares < 1).any():
            fitted = examples.means() - self.ridge[:, None] * self.coefficients
            residuals[part] = (examples.targets - fitted[row])[part] / self._slack()[part, None]
        return residuals

    def group_variances(self) -> np.ndarray:
        """Return the Gaussian-process variance at each group, given the other groups."""
        return np.maximum(1 / self.inverse - self.ridge, 0)

    def variances(self) -> np.ndarray:
        """Return the same at each row, given all that does not leave with it."""
        row, part = self.examples.groups.of_row, self.examples.shares < 1
        variances = self.group_variances()[row]
        variances[part] *= (self.ridge * self.inverse)[row][part] / self._slack()[part]
        return variances

    def error(self) -> float:
        """Return the mean squared residual."""
        return float(
            np.average(np.sum(self.residuals() ** 2, axis=1), weights=self.examples.weights)
        )
