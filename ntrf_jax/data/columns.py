"""What each column of a table holds, and its cells as numbers or categories."""

import functools
import re
from collections.abc import Collection, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd
from pandas.api import types

from ntrf_jax.checks import name_rows, name_some, reject_all, row_numbers
from ntrf_jax.data.spelling import (
    DAY,
    MISSING,
    NO_NUMBER,
    date_formats,
    decimal_mark,
    read_dates,
    read_numbers,
    shared_unit,
    without_unit,
    word_key,
)

Kind = Literal["number", "date", "list", "category", "counter", "names", "empty"]
LEFT_OUT = {
    "counter": "left out, as it only counts the rows",
    "names": "left out, as nearly every row has its own text",
    "empty": "left out, as it is empty",
}
_IDENTIFIER = re.compile(
    r"(?i:(.*[\W_])?(id|idx|index)|row|no\.?|nr\.?|#|unnamed: \d+)|.*[a-z]I[dD]"
)
# These may step by one and still be features.
_TIME = re.compile(r"(.*[\W_])?(t|x|time|timestamp|step|year|month|week|day|hour|age)s?", re.I)


class Column(NamedTuple):
    """A column's name and kind, its decimal mark and unit or date format, and its lists' length."""

    name: str
    kind: Kind
    form: str = "."
    length: int = 1


class Cells(NamedTuple):
    """A table's features: numbers of shape (n, d), and categories. Gaps are NaN in both."""

    columns: list[Column]
    numbers: np.ndarray
    categories: list[np.ndarray]

    def number_names(self) -> list[str]:
        """Return a name for each column of `numbers`."""
        return [
            f"{column.name}[{i}]" if column.kind == "list" else column.name
            for column in self.columns
            if column.kind in ("number", "date", "list")
            for i in range(column.length)
        ]

    def category_names(self) -> list[str]:
        """Return a name for each of `categories`."""
        return [column.name for column in self.columns if column.kind == "category"]

    def to_table(self) -> pd.DataFrame:
        """Return the columns of numbers, and then the categories with pandas' category dtype."""
        numbers = pd.DataFrame(self.numbers, columns=self.number_names())
        get_dtype = functools.cache(pd.CategoricalDtype)  # the columns of a survey share theirs

        def build_categorical(words: np.ndarray) -> pd.Categorical:
            codes, distinct = pd.factorize(words, sort=True)
            return pd.Categorical.from_codes(codes, dtype=get_dtype(tuple(distinct)))

        categories = pd.DataFrame(dict(enumerate(map(build_categorical, self.categories))))
        return pd.concat([numbers, categories.set_axis(self.category_names(), axis=1)], axis=1)


def describe_columns(columns: Sequence[Column]) -> list[str]:
    """Say which columns were left out or converted."""
    actions = LEFT_OUT | {"date": "dates, used as days", "list": "lists, used as numbers"}
    named = {text: [c.name for c in columns if c.kind == kind] for kind, text in actions.items()}
    return [f"{name_some(names, 40)}: {text}" for text, names in named.items() if names]


def read_cells(
    table: pd.DataFrame,
    columns: Sequence[Column] | None = None,
    *,
    keep: Sequence[str] = (),
    decimal: str | None = None,
    problems: Sequence[str] = (),
) -> Cells:
    """Return the features, or raise one ValueError for these `problems` and all that it finds.

    The columns' kinds are found unless they are given. Those in `keep` are never taken for a
    counter or for names.
    """
    rows = row_numbers(np.arange(len(table)))
    names, problems = [str(name) for name in table.columns.tolist()], list(problems)
    kept_names = set(keep)
    if unknown := kept_names - set(names):
        raise ValueError(f"There is no column to keep called {name_some(sorted(unknown))}.")
    found = list(columns or (Column(name, "number") for name in names))
    # Columns that are numbers already are taken together, which keeps wide tables fast.
    ready = np.array([dtype.kind in "biuf" for dtype in table.dtypes.tolist()], bool)
    ready &= np.array([column.kind == "number" for column in found], bool)
    block = (table if ready.all() else table.loc[:, ready]).to_numpy(float)
    parts: dict[int, np.ndarray] = dict(zip(np.flatnonzero(ready).tolist(), block.T, strict=True))
    for i in np.flatnonzero(~ready).tolist():
        series = table.iloc[:, i]
        if columns is None and names[i] not in kept_names and _plainly_names(series):
            found[i] = Column(names[i], "names")
        if found[i].kind in LEFT_OUT:
            continue
        cells = _Distinct(series)
        if columns is None:
            found[i] = cells.column(names[i], decimal, kept=names[i] in kept_names)
        if found[i].kind == "date" and not found[i].form:
            problems.append(
                f"Column {names[i]} has dates such as {cells.texts[0]!r}, whose day and month "
                "could be either way round. Write them as 2024-12-31, or --drop the column."
            )
            found[i] = Column(names[i], "names")
        if found[i].kind not in LEFT_OUT:
            parts[i], wrong = cells.read(found[i])
            if wrong.any():
                problems.append(cells.complaint(found[i], wrong, rows))
    if columns is None:
        plain = [i for i in parts if found[i].kind == "number"]
        for i, kind in _unusable(plain, parts, names, kept_names, alone=len(names) == 1).items():
            found[i] = Column(names[i], kind)
    used = [i for i, column in enumerate(found) if column.kind not in LEFT_OUT]
    numeric = [i for i in used if found[i].kind != "category"]
    if numeric != np.flatnonzero(ready).tolist():
        block = np.vstack([np.empty((0, len(table))), *(parts[i].T for i in numeric)]).T
    cells = Cells(found, block, [parts[i] for i in used if found[i].kind == "category"])
    for i in np.flatnonzero(np.isinf(block).any(axis=0)):
        where = name_rows(rows[np.isinf(block[:, i])])
        problems.append(f"Column {cells.number_names()[i]} is infinite in {where}. {_MEND}")
    if not used:
        reasons = "".join(f" ({text})" for text in describe_columns(found))
        problems.append(f"No column can serve as a feature{reasons}. {_KEEP}")
    reject_all(problems)
    return cells


_MEND = "Mend or empty those cells, or leave the column out (--drop)."
_KEEP = "keep_columns (--keep-column) overrules that."


class _Distinct:
    """A column as its distinct texts, so that each is examined once."""

    def __init__(self, cells: pd.Series) -> None:
        self.declared = isinstance(cells.dtype, pd.CategoricalDtype)
        if types.is_timedelta64_dtype(cells.dtype):
            cells = cells / DAY
        values: Any = cells.to_numpy() if cells.dtype == object else cells.array
        self.lists = cells.dtype == object and any(map(_is_list, values))
        self.codes, distinct = (
            (np.arange(len(cells)), values) if self.lists else pd.factorize(values)
        )
        self.values = distinct.tolist()
        self.texts = [] if self.lists else [_text(value) for value in self.values]
        self.counts = np.bincount(self.codes + 1, minlength=len(self.values) + 1)[1:]

    def _among(self, words: frozenset[str]) -> np.ndarray:
        return np.array([text.casefold() in words for text in self.texts], bool)

    def column(self, name: str, decimal: str | None, *, kept: bool) -> Column:
        """Decide what the column holds."""
        filled = ~self._among(NO_NUMBER)
        texts, counts = [t for t, f in zip(self.texts, filled, strict=True) if f], self.counts
        if self.lists or (texts and all(text[0] + text[-1] == "[]" for text in texts)):
            lengths = [len(v) for v in map(_vector, self.values[:1000]) if v is not None]
            if lengths or self.lists:
                return Column(name, "list", length=int(np.bincount(lengths or [1]).argmax()))
        if not texts:
            return Column(name, "category" if len(self.texts) > 1 else "empty")
        counts = counts[filled]
        if not self.declared:
            if forms := date_formats(texts):
                return Column(name, "date", forms[0] if len(forms) == 1 else "")
            bare = without_unit(texts, unit := shared_unit(texts))
            mark = decimal or decimal_mark(bare)
            if mark is None and any("," in text for text in bare):  # 1,234 kg could be either
                bare, unit = texts, ""
            mark = mark or "."
            is_number = ~np.isnan(read_numbers(bare, mark))
            # Text that recurs among a few numbers, as in 0, 1, 2, 3+, is a category and no slip.
            slips = is_number.sum() > 20 or counts[~is_number].sum() <= 2
            if counts[is_number].sum() >= 0.75 * counts.sum() and slips:
                return Column(name, "number", mark + unit)
        own = len(texts) == len(self.codes) > 2 or len(texts) > max(20, counts.sum() / 2)
        return Column(name, "names" if own and not kept else "category")

    def read(self, column: Column) -> tuple[np.ndarray, np.ndarray]:
        """Return each row's value, and a mask of the cells that are not of the column's kind."""
        if column.kind == "list":
            vectors = [_vector(value) for value in self.values]
            good = np.array([v is not None and len(v) == column.length for v in vectors], bool)
            values = np.full((len(vectors) + 1, column.length), np.nan)
            for i in np.flatnonzero(good):
                values[i] = vectors[i]
            gaps = np.array([_is_gap(value) for value in self.values], bool)
            return values[self.codes], np.r_[~good & ~gaps, False][self.codes]
        if self.lists:
            return np.full(len(self.codes), np.nan), np.ones(len(self.codes), bool)
        if column.kind == "category":
            words = np.array([*map(word_key, self.texts), np.nan], object)
            words[:-1][self._among(MISSING)] = np.nan
            return words[self.codes], np.zeros(len(self.codes), bool)
        if column.kind == "date":
            values = read_dates(self.texts, column.form)
            if np.isnan(values).all() and len(forms := date_formats(self.texts)) == 1:
                values = read_dates(self.texts, forms[0])  # new rows may have another format
        else:
            values = read_numbers(without_unit(self.texts, column.form[1:]), column.form[:1])
        wrong = np.isnan(values) & ~self._among(NO_NUMBER)
        return np.r_[values, np.nan][self.codes], np.r_[wrong, False][self.codes]

    def complaint(self, column: Column, wrong: np.ndarray, rows: np.ndarray) -> str:
        """Name the first cell that cannot be read, and all such rows."""
        text = _text(self.values[self.codes[wrong.argmax()]])[:40]
        expected = (
            f"a list of {column.length} numbers" if column.kind == "list" else f"a {column.kind}"
        )
        expected += f" in {column.form[1:]}" * (column.kind == "number" and len(column.form) > 1)
        others = f" (and other text in {name_rows(rows[wrong][1:])})" * bool(wrong.sum() > 1)
        return (
            f"Column {column.name} has the text {text!r} in row {rows[wrong][0]}{others}, "
            f"not {expected}. {_MEND}"
        )


def _plainly_names(cells: pd.Series) -> bool:
    """Judge a long column of text by a sample first, which spares parsing all of it."""
    if len(cells) < 5000 or not isinstance(cells.dtype, pd.StringDtype):
        return False
    sample = _Distinct(cells.iloc[:: len(cells) // 500])
    return len(sample.values) > 490 and sample.column("", None, kept=False).kind == "names"


def _is_list(value: Any) -> bool:
    return isinstance(value, list | tuple | np.ndarray | dict | set)


def _is_gap(value: Any) -> bool:
    return not _is_list(value) and (bool(pd.isna(value)) or _text(value).casefold() in NO_NUMBER)


def _text(value: Any) -> str:
    """The same for 2 and 2.0, since a gap turns a column of integers into floats."""
    return str(value).removesuffix(".0") if isinstance(value, float) else str(value).strip()


def _vector(value: Any) -> np.ndarray | None:
    """Return a list of numbers, also one printed by Python or NumPy, or None for anything else."""
    try:
        if isinstance(value, str):
            value = value[1:-1].replace(",", " ").split() if value.startswith("[") else None
        vector = np.asarray(value, float)
    except (TypeError, ValueError):
        return None
    return vector.ravel() if vector.ndim and vector.size else None


def _unusable(
    places: list[int],
    parts: dict[int, np.ndarray],
    names: list[str],
    keep: Collection[str],
    *,
    alone: bool,
) -> dict[int, Kind]:
    """Return which columns of numbers are empty, or count the rows."""
    if not places:
        return {}
    top = np.sort([parts[i][:64] for i in places], axis=1)
    varied = np.mean(top[:, 1:] != top[:, :-1], axis=1) > 0.8 if top.shape[1] > 1 else False
    whole = ~(np.floor(top) < top).any(axis=1)
    found: dict[int, Kind] = {}
    for i in np.array(places)[np.isnan(top[:, 0]) | (varied & whole)].tolist():
        values = parts[i][~np.isnan(parts[i])]
        if not len(values):
            found[i] = "empty"
        elif not (alone or names[i] in keep) and _counts_rows(names[i], values):
            found[i] = "counter"
    return found


def _counts_rows(name: str, values: np.ndarray) -> bool:
    """Whether whole numbers repeat far less than chance would have it, in any order and subset."""
    n, span = len(values), float(values.max()) - float(values.min()) + 1
    if not 0.9 * n <= span < np.inf or (np.floor(values) != values).any():
        return False
    repeats = n - len(np.unique(values))
    if _IDENTIFIER.fullmatch(name):
        return repeats <= 0.1 * n
    by_chance = n + span * np.expm1(-n / span)
    return bool(by_chance >= 7 + 10 * repeats) and not _TIME.fullmatch(name)
