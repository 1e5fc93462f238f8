"""Separated or space-aligned text, read by pandas, with rows numbered as in a spreadsheet."""

import contextlib
import csv
import itertools
import re
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TextIO

import numpy as np
import pandas as pd

from ntrf_jax.checks import name_rows
from ntrf_jax.data.layout import SAMPLE_ROWS, Layout, Record, Sheet, find_label, find_layout
from ntrf_jax.data.spelling import MISSING, decimal_mark, is_number
from ntrf_jax.data.tables import TableOptions
from ntrf_jax.files import open_text

# Commas and spaces count for less, since they also occur inside cells.
_SEPARATORS = {"\t": 1, ";": 1, "|": 1, ",": 0.9, " ": 0.6}
_INTEGER = re.compile(r"-?(0|[1-9]\d{0,14})")
_GAPS = sorted({form for word in MISSING for form in (word, word.upper())} | {"NaN"})
# Enough of a wide table to see its layout, without parsing much of it twice.
_SAMPLE_CHARACTERS, _LEAST_SAMPLE = 50_000, 12


class _Source(NamedTuple):
    path: Path
    encoding: str
    gaps: list[str]
    separator: str = ","

    def open(self) -> TextIO:
        return open_text(self.path, self.encoding)

    def split(self, lines: Iterable[str], *, strict: bool = False) -> Any:
        if self.separator == " ":
            lines = (line.replace("\t", " ").strip() for line in lines)
        return csv.reader(lines, delimiter=self.separator, skipinitialspace=True, strict=strict)

    def records(self, lines: list[str], skip: int) -> list[Record]:
        rows = enumerate((list(map(str.strip, cells)) for cells in self.split(lines)), 1)
        return [(row, cells) for row, cells in rows if row > skip and any(cells)]


def read_text(
    path: Path,
    options: TableOptions,
    *,
    delimiter: str | None,
    decimal: str | None,
    encoding: str | None,
    skip: int,
    header: bool | None,
) -> Sheet:
    """Read a text file, gzipped or not. Labels such as 007 or 1.10 stay as written."""
    source = _Source(
        path, encoding or "utf-8-sig", [gap for gap in _GAPS if gap not in options.keep_labels]
    )
    try:
        with _cells_of_any_length():
            lines = _first_lines(source, skip)
            source = source._replace(separator=delimiter or _separator(source, lines, skip))
            records = source.records(lines, skip)
            layout = find_layout(records, options.label, header, aligned=source.separator == " ")
            place = find_label(layout.names, options.label, options.not_labels)
            examples = [cells for row, cells in records if row >= layout.first_row]
            labels = [cells.pop(place) for cells in examples if len(cells) > place]
            # Asking for a type slows pandas down, so it is done only where it would merge codes.
            coded = any(is_number(text) and not _INTEGER.fullmatch(text) for text in labels)
            top = itertools.islice(source.split(lines), layout.first_row - 1, None)
            longest = max([len(layout.names), *map(len, top)])
            text_names = {name.casefold() for name in options.text_columns}
            as_text = [i for i, name in enumerate(layout.names) if name.casefold() in text_names]
            dtypes = dict.fromkeys([*as_text, *[place] * coded], "str")
            read = partial(_read, source, layout, longest, dtypes or None)
            mark = decimal or decimal_mark(list(itertools.chain(*examples)))
            mark = mark or (options.schema.decimal if options.schema else None)
            table, problems = read(mark or ".")
            if mark is None and (mark := _later_mark(table, place)) == ",":
                table, problems = read(mark)
    except (UnicodeError, LookupError) as error:
        raise ValueError(
            f"Cannot read {path.name} as {source.encoding.removesuffix('-sig')} text ({error}). "
            "Name its encoding with --encoding, such as cp1252 or utf-16."
        ) from None
    return Sheet(table, layout.notes, problems, mark)


@contextlib.contextmanager
def _cells_of_any_length() -> Iterator[None]:
    usual = csv.field_size_limit(2**31 - 1)
    try:
        yield
    finally:
        csv.field_size_limit(usual)


def _first_lines(source: _Source, skip: int) -> list[str]:
    with source.open() as file:
        lines, filled, size = list(itertools.islice(file, skip)), 0, 0
        for line in file:
            lines.append(line)
            filled, size = filled + bool(line.strip("\t;|, \r\n")), size + len(line)
            if filled >= (_LEAST_SAMPLE if size > _SAMPLE_CHARACTERS else SAMPLE_ROWS):
                break
    if any("\0" in line for line in lines):
        raise UnicodeError("it holds zero bytes")
    return lines


def _separator(source: _Source, lines: list[str], skip: int) -> str:
    """Return the one that cuts the most rows into the same number of cells."""
    filled = [line for line in lines[skip:] if line.strip()]

    def regularity(separator: str) -> float:
        if not any(separator in line for line in filled):
            return 0
        widths = Counter(map(len, source._replace(separator=separator).split(filled)))
        most = max((count for width, count in widths.items() if width > 1), default=0)
        return most / widths.total() * _SEPARATORS[separator]

    return max(_SEPARATORS, key=regularity)


def _read(
    source: _Source, layout: Layout, longest: int, dtypes: Any, decimal: str
) -> tuple[pd.DataFrame, list[str]]:
    """Return the rows that are sound and not blank, and what is wrong with the others.

    `longest` counts the cells of the longest row at the top, of which pandas would otherwise take
    the first for an index.
    """
    width = len(layout.names)

    def parse(columns: int, *, in_chunks: bool = True) -> pd.DataFrame:
        with warnings.catch_warnings(action="ignore", category=pd.errors.DtypeWarning):
            table = pd.read_csv(
                source.path,
                sep=r"\s+" if source.separator == " " else source.separator,
                encoding=source.encoding,
                compression="gzip" if source.path.suffix.lower() == ".gz" else None,
                names=range(columns),
                skiprows=layout.first_row - 1,
                skip_blank_lines=False,
                skipinitialspace=source.separator != "\t",
                decimal=decimal,
                dtype=dtypes,
                keep_default_na=False,
                na_values=source.gaps,
                low_memory=in_chunks,
            )
        # Chunks are read in parallel, but may each take a column for something else.
        if in_chunks and np.dtype(object) in table.dtypes.tolist():
            return parse(columns, in_chunks=False)
        return table.set_axis(table.index + layout.first_row)

    try:
        table = parse(longest)
    except pd.errors.ParserError:
        ragged, widest = _ragged_rows(source, layout)
        table = parse(max(longest, widest))
    else:
        # pandas pads a short row, and lets a stray quote swallow the rows up to the next one.
        extra = table.iloc[:, width:].notna().to_numpy(bool).any(axis=1)
        doubtful = np.flatnonzero(table[width - 1].isna().to_numpy() | extra) + layout.first_row
        if len(_select_containing(_stack_text_cells(table), "[\n\r]")):
            ragged = _ragged_rows(source, layout)[0]
        else:
            ragged = _ragged_rows(source, layout, doubtful)[0] if len(doubtful) else {}
    problems = []
    if ragged:
        (row, cells), *others = ragged.items()
        more = f", nor do {name_rows([row for row, _ in others])} fit" * bool(others)
        problems.append(
            f"Row {row} has {cells} cells where the table has {width} columns{more}. "
            "Mend that, or set the layout with --delimiter and --skip."
        )
        table = table.drop(index=list(ragged))
    table = table.iloc[:, :width] if table.shape[1] > width else table
    return table.set_axis(layout.names, axis=1), problems


def _stack_text_cells(table: pd.DataFrame, excluded: int | None = None) -> pd.Series:
    """Return the cells of all the text columns as one series, which is searched in one call."""
    columns = [c for i, (_, c) in enumerate(table.items()) if c.dtype.kind == "O" and i != excluded]
    return pd.concat(columns).astype("str") if columns else pd.Series([], dtype="str")


def _select_containing(cells: Any, pattern: str) -> pd.Series:
    return cells[cells.str.contains(pattern)]


def _ragged_rows(
    source: _Source, layout: Layout, only: np.ndarray | None = None
) -> tuple[dict[int, int], int]:
    """Return the length of each row that does not fit, and the greatest of any row.

    `only` limits that to some rows, in a file where each takes one line.
    """
    width, ragged, widest = len(layout.names), {}, len(layout.names)
    with source.open() as file:
        for _ in itertools.islice(source.split(file), layout.first_row - 1):
            pass
        rows, lines = itertools.count(layout.first_row), file
        if only is not None:
            rows = only.tolist()
            lines = itertools.compress(file, np.bincount(only - layout.first_row).tolist())
        row = layout.first_row - 1
        try:
            for row, cells in zip(rows, source.split(lines, strict=True), strict=False):
                widest = max(widest, len(cells))
                if len(cells) != width and "".join(cells[width:] or cells).strip():
                    ragged[row] = len(cells)
        except csv.Error as error:
            raise ValueError(
                f"{source.path.name} has bad quoting after row {row} ({error})."
            ) from None
    return ragged, widest


def _later_mark(table: pd.DataFrame, label: int) -> str | None:
    """Return the decimal mark that the whole file shows, or ask if it is in doubt."""
    cells = _stack_text_cells(table, label)
    commas = _select_containing(cells, ",").drop_duplicates()
    commas = commas.loc[[is_number(text) for text in commas.tolist()]]
    if not len(commas):
        return None
    texts = [*commas, *_select_containing(cells, r"\.").unique()]
    if mark := decimal_mark(
        texts, dotted=bool((table.select_dtypes(float) % 1 > 0).any(axis=None))
    ):
        return mark
    raise ValueError(
        f"{commas.iloc[0]!r} in row {commas.index[0]} could have a decimal comma or a "
        "thousands separator. Name the decimal mark with --decimal , or --decimal ."
    )
