"""From a file's cells to a data set: which column is what."""

import collections
import re
from collections.abc import Sequence
from decimal import Decimal
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd

from ntrf_jax.checks import name_some, reject_all, rows_numbered
from ntrf_jax.data.columns import LEFT_OUT, Cells, Column, describe_columns, read_cells
from ntrf_jax.data.dataset import Dataset, Schema
from ntrf_jax.data.identifiers import find_identifier
from ntrf_jax.data.labels import Labels, read_labels
from ntrf_jax.data.layout import Sheet, find_column, find_label

_INDEX_NAMES = ("unnamed: 0", "__index_level_0__")
# Whole numbers are one class however they are written. Codes such as 007 stay text.
_WHOLE = re.compile(r"[+-]?(0|[1-9]\d{0,17})([.,]0{1,2}|[.,]0{4,})?|[+-]?\d(\.\d+)?[eE]\+\d\d")


class TableOptions(NamedTuple):
    """The arguments of `load_dataset` that say which column is what. `schema` is that of `like`."""

    label: str | None
    drop: Sequence[str]
    keep_columns: Sequence[str]
    keep_labels: Sequence[str]
    categorical: Sequence[str]
    groups: str | Literal[False] | None
    schema: Schema | None

    @property
    def not_labels(self) -> list[str]:
        """The columns that are named for another purpose."""
        return [*self.drop, *([self.groups] if self.groups else [])]

    @property
    def text_columns(self) -> list[str]:
        """The columns in which 01 and 1 are different values."""
        columns = self.schema.columns if self.schema else ()
        return [*self.categorical, *(c.name for c in columns if c.kind == "category")]


def sheet_dataset(name: str, sheet: Sheet, options: TableOptions) -> Dataset:
    """Return the features and the labels. Columns that only name or count rows are set apart."""
    given = [str(title).strip() for title in sheet.table.columns.tolist()]
    names = [title or f"column {i + 1}" for i, title in enumerate(given)]
    place = find_label(names, options.label, options.not_labels, sheet.row_names)
    dropped, kept, categorical = (
        {find_column(names, n) for n in group}
        for group in (options.drop, options.keep_columns, options.categorical)
    )
    table = _without_blank_rows(sheet.table.set_axis(names, axis=1), place)
    if not len(table):
        reject_all([*sheet.problems, f"{name} has a header but no rows."])
    for i in categorical:
        table.isetitem(i, table.iloc[:, i].astype("category"))
    kept |= categorical
    group = _find_group_column(table, options, [names[i] for i in (*kept, *dropped, place)])
    kept |= set() if group is None else {group}
    index = {*sheet.row_names, *(i for i, n in enumerate(given) if n.casefold() in _INDEX_NAMES)}
    index = (index | {0} if not given[0] else index) - kept - dropped - {place}
    features = [i for i in range(len(names)) if i != place and i not in dropped and i not in index]
    columns = None
    if options.schema:
        features, columns = _match_columns(names, place, options.schema, sheet.decimal)
    rows, keep = table.index.to_numpy(), [names[i] for i in kept if i in features]
    labels, problems = _labels(table.iloc[:, place], options.keep_labels), list(sheet.problems)
    if not len(labels.classes):
        problems.append(f"Column {names[place]}, taken for the labels, has none. Use --label.")
    with rows_numbered(rows):
        cells = read_cells(
            table.iloc[:, features], columns, keep=keep, decimal=sheet.decimal, problems=problems
        )
    notes = [f"labels from column {names[place]}", *sheet.notes, *labels.notes]
    for indices, action in ((dropped - {place}, "left out, as asked"), (index, "names the rows")):
        notes += [f"{name_some([names[i] for i in sorted(indices)], 40)}: {action}"] * bool(indices)
    kinds = zip(features, cells.columns, strict=True)
    naming = [*sorted(index), *(i for i, column in kinds if column.kind in ("counter", "names"))]
    group_name = None if group is None else names[group]
    return Dataset(
        name,
        _features(cells),
        labels.values(),
        rows,
        (*notes, *describe_columns(cells.columns)),
        (*cells.number_names(), *cells.category_names()),
        table.iloc[:, naming[0]].to_numpy() if naming else None,
        Schema(cells.columns, given[place] or None, sheet.decimal, group_name),
    )


def _find_group_column(
    table: pd.DataFrame, options: TableOptions, excluded: Sequence[str]
) -> int | None:
    """Return the index of the column of identifiers, which is kept however seldom they recur."""
    if options.groups:
        return find_column(table.columns.tolist(), options.groups)
    return None if options.groups is False or options.schema else find_identifier(table, excluded)


def _match_columns(
    names: list[str], label_index: int, schema: Schema, decimal: str | None
) -> tuple[list[int], list[Column]]:
    """Return the index in `names` of each column that `schema` uses, and how to read it."""
    known = {_get_name_key(name) for name in names}
    columns = [
        column._replace(form=(decimal or column.form[0]) + column.form[1:])
        if column.kind == "number"
        else column
        for column in schema.columns
        if column.kind not in LEFT_OUT
        and (column.name != schema.group or _get_name_key(column.name) in known)
    ]
    if missing := [column.name for column in columns if _get_name_key(column.name) not in known]:
        raise ValueError(f"The file lacks the columns {name_some(missing)} of the training file.")
    indices = collections.defaultdict(list)  # columns of one name keep their order
    for index, name in enumerate(names):
        indices[_get_name_key(name)] += [index] * (index != label_index)
    # New groups have new identifiers, which need not look like the earlier ones.
    columns = [Column(c.name, "category") if c.name == schema.group else c for c in columns]
    return [indices[_get_name_key(column.name)].pop(0) for column in columns], columns


def _get_name_key(name: str) -> str:
    """The same for patient_id and Patient ID."""
    return re.sub(r"[\s_]", "", name).casefold()


def _without_blank_rows(table: pd.DataFrame, label: int) -> pd.DataFrame:
    unlabelled = table.iloc[:, label].isna().to_numpy()
    if not unlabelled.any():
        return table
    blank = table[unlabelled].replace(r"^\s*$", np.nan, regex=True).isna()
    rows = blank.index[blank.to_numpy().all(axis=1)]
    return table.drop(index=rows) if len(rows) else table


def _features(cells: Cells) -> np.ndarray | pd.DataFrame:
    return cells.to_table() if cells.categories else np.ascontiguousarray(cells.numbers)


def _labels(cells: pd.Series, keep: Sequence[str]) -> Labels:
    try:
        codes, distinct = pd.factorize(cells)
    except TypeError:
        raise ValueError(
            f"Column {cells.name} holds lists, not one label a row. --label picks another."
        ) from None
    texts = np.array([*(str(value).strip() for value in distinct.tolist()), None], object)
    found = read_labels(texts, keep, counts=np.bincount(codes % len(texts), minlength=len(texts)))
    found = found._replace(indices=found.indices[codes])
    if not all(_WHOLE.fullmatch(text) for text in found.classes.tolist()):
        return found
    numbers = [Decimal(text.replace(",", ".")) for text in found.classes.tolist()]
    if any(number != int(number) or abs(number) >= 2**63 for number in numbers):
        return found
    classes, places = np.unique(np.array(list(map(int, numbers)), np.int64), return_inverse=True)
    return Labels(classes, np.r_[places, -1][found.indices], ())
