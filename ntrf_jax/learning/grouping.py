"""The `groups` argument: which rows form one independent unit."""

from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple

import jax
import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from ntrf_jax.data.columns import LEFT_OUT
from ntrf_jax.data.copies import RowGroups, find_copies, merge_groups
from ntrf_jax.data.identifiers import encode_identifiers, find_identifier
from ntrf_jax.data.layout import find_column
from ntrf_jax.data.preparation import Preparation
from ntrf_jax.kernels.choice import KernelChoice, ModelChoice
from ntrf_jax.models.rows import as_array
from ntrf_jax.precision import float64
from ntrf_jax.pytrees import Rows, row_count

GroupsArgument = str | ArrayLike | Literal[False] | None
"""A column's name, an identifier for each row, False for independent rows, or None to detect."""

OVERRULE = "groups=False (--no-groups) overrules that"


class GroupSource(NamedTuple):
    """What is known of the groups before the rows are compared.

    Attributes:
        identifiers: each row's unit, or None.
        name: the column or index level that holds them, or None.
        column_index: the position of that column, if it was removed from the features.
        detects_copies: whether copies of a row are to join its group.
    """

    identifiers: np.ndarray | None
    name: str | None = None
    column_index: int | None = None
    detects_copies: bool = True

    def get_named_groups(self, example_count: int) -> RowGroups:
        """Return the groups by the identifiers alone."""
        if self.identifiers is None:
            return RowGroups(np.arange(example_count), "rows")
        indices = encode_identifiers(self.identifiers)
        note = f"{self.name or 'groups'}: {indices.max() + 1:,} groups, each held out whole"
        note += ", and not a feature" * (self.column_index is not None)
        note += f"; {OVERRULE}" * self.detects_copies
        return RowGroups(
            indices, "clusters" if indices.max() + 1 < example_count else "rows", (note,)
        )

    def take(self, rows: np.ndarray) -> "GroupSource":
        """Return the source for some rows."""
        return (
            self if self.identifiers is None else self._replace(identifiers=self.identifiers[rows])
        )


def split_groups(
    x: Any, groups: GroupsArgument, keep_columns: Sequence[str], choice: KernelChoice
) -> tuple[Any, GroupSource]:
    """Return the features without the column of identifiers, and the source of the groups.

    Raises:
        ValueError: if `groups` names no column, or does not have one entry per row.
    """
    if groups is False:
        return x, GroupSource(None, detects_copies=False)
    if groups is not None and not isinstance(groups, str):
        return x, GroupSource(check_identifiers(groups, row_count(x)), detects_copies=False)
    if not isinstance(x, pd.DataFrame):
        if groups is not None:
            raise ValueError(f"groups={groups!r} names a column, so x must be a DataFrame.")
        return x, GroupSource(None)
    table = add_index_columns(x)
    names = list(map(str, table.columns.tolist()))
    index = find_identifier(table, keep_columns) if groups is None else find_column(names, groups)
    if index is None:
        return x, GroupSource(None)
    source = GroupSource(table.iloc[:, index].to_numpy(), names[index], None, groups is None)
    # A model has a fixed number of inputs, among which may be an embedding of the identifier.
    is_model_input = groups is None and isinstance(choice, ModelChoice)
    if index >= x.shape[1] or is_model_input or source.name in keep_columns:
        return x, source
    return drop_column(x, index), source._replace(column_index=index)


def check_identifiers(groups: Any, example_count: int) -> np.ndarray:
    """Return `groups` as an array with one identifier for each of `example_count` rows."""
    identifiers = np.asarray(as_array(groups))
    if identifiers.shape != (example_count,):
        raise ValueError(
            f"groups must be a column's name, False, or have shape ({example_count},); got shape "
            f"{identifiers.shape}."
        )
    return identifiers


def add_index_columns(table: pd.DataFrame) -> pd.DataFrame:
    """Return `table` with each named level of its index as a further column at the end."""
    levels = [name for name in table.index.names if name is not None and name not in table.columns]
    return pd.concat([table, table.index.to_frame()[levels]], axis=1) if levels else table


def drop_column(table: Any, index: int) -> Any:
    """Return a DataFrame or an array without the column at `index`."""
    return getattr(table, "iloc", table)[:, np.arange(table.shape[1]) != index]


def find_row_groups(
    source: GroupSource,
    rows: Rows,
    targets: np.ndarray,
    weights: np.ndarray | None,
    columns: Iterator[np.ndarray],
    choice: KernelChoice,
) -> RowGroups:
    """Return the groups of the kernel's `rows`. `find_copies` explains the other arguments."""
    n = len(targets)
    named = source.get_named_groups(n)
    if not source.detects_copies:
        return named
    with float64():
        groups = find_copies(rows, choice.duplicates(rows), targets, columns, weights)
    if named.kind != "rows":
        groups = RowGroups(merge_groups(named.indices, groups.indices), "clusters")
        # A common row, such as a blank one, would chain most groups together.
        if np.bincount(groups.indices).max() > n / 2:
            return named
    elif groups.group_count == n:  # whole weights may act as copies
        return groups._replace(notes=named.notes)
    if not (merged_count := named.group_count - groups.group_count):
        return named
    note = (
        f"{merged_count:,} {'rows' if named.kind == 'rows' else 'groups'} repeat another as copies "
        f"or near-copies, which leaves {groups.group_count:,} groups, each held out whole; "
        f"{OVERRULE}"
    )
    return groups._replace(notes=(*named.notes, note))


def iterate_columns(preparation: Preparation, *tables: Any) -> Iterator[np.ndarray]:
    """Yield each raw feature that `preparation` uses, over the rows of all the `tables`."""
    if isinstance(tables[0], pd.DataFrame):
        kinds = preparation.encoding and [column.kind for column in preparation.encoding.columns]
        for index in range(tables[0].shape[1]):
            if not kinds or kinds[index] not in LEFT_OUT:
                cells = pd.concat([pd.DataFrame(table).iloc[:, index] for table in tables])
                yield pd.factorize(cells.astype(str), use_na_sentinel=False)[0]
        return
    for leaves in zip(*map(jax.tree.leaves, tables), strict=True):
        flat = [np.asarray(leaf).reshape(len(leaf), -1) for leaf in leaves]
        for index in range(flat[0].shape[1]):
            yield pd.factorize(np.concatenate([a[:, index] for a in flat]), use_na_sentinel=False)[
                0
            ]
