"""Where a sheet's table starts, what its columns are called, and which holds the labels."""

import itertools
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from ntrf_jax.checks import name_rows, name_some
from ntrf_jax.data.spelling import NO_NUMBER, is_number, read_numbers

Record = tuple[int, list[str]]
"""A row's number as a spreadsheet shows it, and its cells."""

SAMPLE_ROWS = 200
_LABEL_NAMES = ("label", "class", "target")


class Sheet(NamedTuple):
    """A file's cells. The index numbers the rows, and `row_names` are columns that name them."""

    table: pd.DataFrame
    notes: Sequence[str] = ()
    problems: Sequence[str] = ()
    decimal: str | None = None
    row_names: Sequence[int] = ()


class Layout(NamedTuple):
    """The columns' names ("" if a column has none), the first row of data, and what was chosen."""

    names: list[str]
    first_row: int
    notes: tuple[str, ...]


def find_layout(
    records: list[Record], label: str | None, header: bool | None, *, aligned: bool = False
) -> Layout:
    """Read a sheet's first rows that are not blank. `aligned` text has no empty cells."""
    table = _without_titles(records, aligned)
    if not table:
        raise ValueError("The file has no rows.")
    titles = [row for row, _ in records[: len(records) - len(table)]]
    notes = (f"{name_rows(titles)} taken for a title",) if titles else ()
    (row, first), below = table[0], [cells for _, cells in table[1:]]
    if first[0].startswith("#") and aligned:  # as numpy.savetxt writes a header
        first = " ".join(first).lstrip("# ").split()
    # R and pandas write no header cell above the rows' names.
    if below and all(_width(cells) == len(first) + 1 for cells in below) and _all_text(first):
        first = ["", *first]
    # Separators at the ends of the lines make no column.
    width = max(_width(first), _usual([_width(cells) for cells in below] or [0]))
    first = [*first, *[""] * width][:width]
    if _has_header(row, first, below, label) if header is None else header:
        return Layout([first[0].removeprefix("# "), *first[1:]], row + 1, notes)
    return Layout([str(i + 1) for i in range(width)], row, (*notes, "no header"))


def _width(cells: list[str]) -> int:
    return next((i for i in range(len(cells), 0, -1) if cells[i - 1]), 0)


def _usual(values: list[int]) -> int:
    return Counter(values).most_common(1)[0][0]


def _all_text(cells: list[str]) -> bool:
    return not any(map(is_number, cells))


def _without_titles(records: list[Record], aligned: bool) -> list[Record]:
    """A title is text that fills only its first cell, or two cells fewer than a usual row.

    In aligned text it can have any number of words, and is also known by the header below it.
    """
    filled = _usual([len(cells) - cells.count("") for _, cells in records[::-1]] or [0])
    has_numbers = bool(records) and not _all_text(records[-1][1])

    def is_title(pair: tuple[Record, Record]) -> bool:
        (_, cells), (_, following) = pair
        count = len(cells) - cells.count("")
        if filled < 2 or is_number(next(filter(None, cells))):
            return False
        if aligned:
            count -= cells[0] == "#"
            return count not in (filled, filled - 1) or (has_numbers and _all_text(following))
        return not any(cells[1:]) or count < filled - 1

    titles = len(list(itertools.takewhile(is_title, itertools.pairwise(records))))
    return records[titles:]


def _has_header(row: int, first: list[str], below: list[list[str]], label: str | None) -> bool:
    """Decide from the first row and the columns below it, or ask."""

    def column(i: int) -> list[str]:
        return [cells[i] for cells in below if i < len(cells) and cells[i]]

    numbers = [cell for cell in first if is_number(cell)]
    texts = [i for i, c in enumerate(first) if not is_number(c) and c.casefold() not in NO_NUMBER]
    if any(2 * sum(map(is_number, column(i)[:20])) > len(column(i)[:20]) for i in texts):
        return True
    if 2 * sum(first[i] in column(i) for i in texts) >= max(1, len(texts)):  # as categories do
        return False
    counts_columns = len(numbers) > 2 and numbers == [str(i) for i in range(len(numbers))]
    if not numbers or (texts and counts_columns) or (label and not label.isdigit()):
        return True
    # A header of numbers rises, has no scientific notation, and does not hold one of the labels.
    rises = not texts and (np.diff(read_numbers(numbers, ".")) > 0).all()
    recurs = first[-1] in column(len(first) - 1) or first[0] in column(0)
    if (recurs and not rises) or all("e" in cell.lower() for cell in numbers):
        return False
    raise ValueError(
        f"Row {row} holds numbers, so it could be an example or a header. "
        "Say which with --no-header or --header."
    )


def find_column(names: Sequence[str], name: str) -> int:
    """Return the place of the column with this name, in any letter case."""
    matches = [i for i, other in enumerate(names) if other == name] or [
        i for i, other in enumerate(names) if other.casefold() == name.strip().casefold()
    ]
    if len(matches) != 1:
        raise ValueError(
            f"{len(matches)} columns are called {name!r}. The columns: {name_some(names, 12)}."
        )
    return matches[0]


def find_label(
    names: Sequence[str], label: str | None, drop: Sequence[str], row_names: Sequence[int] = ()
) -> int:
    """Return the place of the labels: as named, under a usual name, or last but for identifiers."""
    if label:
        return find_column(names, label)
    dropped = {find_column(names, name) for name in drop}
    kept = [i for i in range(len(names)) if i not in dropped]
    usual = [i for i in kept if names[i].casefold() in _LABEL_NAMES]
    if len(usual) > 1:
        choices = " or ".join(names[i] for i in usual)
        raise ValueError(
            f"The labels could be {choices}. Choose with --label, and --drop the rest."
        )
    if len(kept) < 2:
        raise ValueError(
            "Found no feature columns beside the labels. If the separator was misjudged, "
            "name it with --delimiter."
        )
    last = (i for i in kept[::-1] if i not in row_names and names[i].casefold() != "id")
    return usual[0] if usual else next(last, kept[-1])
