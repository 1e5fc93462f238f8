"""Shuffle a learning curve's groups, and fit its preprocessing to the first half of them."""

from typing import Any, NamedTuple

import numpy as np

from ntrf_jax.data.copies import RowGroups
from ntrf_jax.learning.grouping import GroupSource, find_row_groups, iterate_columns
from ntrf_jax.learning.held_out import sample_rows
from ntrf_jax.learning.inputs import Prepared, prepare_on_part
from ntrf_jax.learning.targets import Targets

MIN_GROUP_COUNT = 4


class GroupOrder(NamedTuple):
    """A random order in which each group is contiguous.

    Attributes:
        rows: the index of the row at each position.
        groups: the group at each position, numbered in this order.
        starts: each group's first position.
    """

    rows: np.ndarray
    groups: RowGroups
    starts: np.ndarray

    @staticmethod
    def from_groups(groups: RowGroups, seed: int) -> "GroupOrder":
        ranks = np.argsort(np.random.default_rng(seed).permutation(groups.group_count))
        rows = np.argsort(ranks[groups.indices], kind="stable")
        ordered = groups._replace(indices=ranks[groups.indices][rows])
        return GroupOrder(rows, ordered, np.searchsorted(ordered.indices, np.arange(len(ranks))))

    @property
    def first_half(self) -> np.ndarray:
        """The rows of the groups that the guarantee does not count, in this order."""
        return self.rows[: self.starts[len(self.starts) // 2]]

    def sample_first_half(self, size: int) -> np.ndarray:
        """Return up to `size` of those rows, sorted."""
        rows = self.first_half
        if self.groups.kind == "rows":
            return np.sort(rows[:size])
        return np.sort(rows[sample_rows(self.groups.indices[: len(rows)], len(rows), size)])


def standardize_targets(targets: Targets, order: GroupOrder) -> np.ndarray:
    """Whatever their units, the columns count equally for the ridge."""
    first = targets.values[np.sort(order.first_half)]
    scales = first.std(axis=0) if targets.classes is None else 1
    return (targets.values - first.mean(axis=0)) / np.where(scales > 0, scales, 1)


def prepare_in_random_order(
    features: Any, targets: Targets, source: GroupSource, seed: int, **settings: Any
) -> tuple[Prepared, RowGroups, GroupOrder]:
    """Return the prepared rows, their groups and order. `settings` go to `prepare_on_part`."""

    def prepare_rows(groups: RowGroups) -> tuple[Prepared, GroupOrder]:
        groups.check_count(MIN_GROUP_COUNT)
        order = GroupOrder.from_groups(groups, seed)
        first = np.sort(order.first_half)
        standard, measured = standardize_targets(targets, order)[first], targets.classes is None
        return prepare_on_part(
            x=features, targets=standard, part=first, groups=groups, measured=measured, **settings
        ), order

    named = source.get_named_groups(len(targets.values))
    prepared, order = prepare_rows(named)
    # Copies show only in prepared rows, so the rare data set that has some is prepared again.
    columns = iterate_columns(prepared.preparation, prepared.features)
    groups = find_row_groups(
        source, prepared.rows, targets.values, None, columns, settings["choice"]
    )
    if groups.group_count < named.group_count:
        prepared, order = prepare_rows(groups)
    return prepared, groups, order
