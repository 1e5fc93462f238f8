"""Tables whose cells have types: Excel workbooks, JSON Lines and Parquet."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow
from pandas.api.types import is_object_dtype
from python_calamine import CalamineError

from ntrf_jax.checks import name_rows, name_some
from ntrf_jax.data.layout import SAMPLE_ROWS, Sheet, find_layout
from ntrf_jax.files import open_text


def read_workbook(
    path: Path, label: str | None, *, sheet: str | None, skip: int, header: bool | None
) -> Sheet:
    """Read the named sheet, or the only one with a table. Rows are numbered as Excel shows them."""
    try:
        with pd.ExcelFile(path, engine="calamine") as book:
            titles = list(map(str, book.sheet_names))
            chosen = [t for t in titles if sheet is None or t.casefold() == sheet.casefold()]
            as_written: Any = {"header": None, "dtype": object, "na_filter": False}
            sheets = {title: pd.read_excel(book, title, **as_written) for title in chosen}
    except CalamineError as error:
        raise ValueError(f"Cannot read {path.name} as a workbook: {error}") from None
    tables = [title for title, cells in sheets.items() if min(cells.shape) > 1]
    if sheets and not tables:
        raise ValueError(f"{path.name} has no table of at least two rows and two columns.")
    if len(tables) != 1:
        raise ValueError(
            f"Need one sheet with a table, and found {len(tables)}. "
            f"Choose with --sheet among {name_some(titles)}."
        )
    cells = sheets[tables[0]]
    cells = cells.set_axis(cells.index + 1).iloc[skip:].mask(lambda cells: cells == "")
    cells = cells.dropna(how="all").dropna(how="all", axis=1)
    top = cells[:SAMPLE_ROWS].fillna("").map(lambda cell: str(cell).strip())
    layout = find_layout(list(zip(top.index, top.to_numpy().tolist(), strict=True)), label, header)
    names = [*layout.names, *[""] * (cells.shape[1] - len(layout.names))]
    table = cells.loc[layout.first_row :].infer_objects().set_axis(names, axis=1)
    return Sheet(table, (*[f"sheet {tables[0]}"] * (len(titles) > 1), *layout.notes))


def read_json_lines(path: Path) -> Sheet:
    """Read an object a line, with a column for each nested key. Rows are the lines, from 1."""
    records, bad = {}, []
    try:
        with open_text(path, "utf-8-sig") as file:
            for row, line in enumerate(file, 1):
                if line.strip():
                    try:
                        records[row] = {**json.loads(line)}
                    except (ValueError, TypeError):
                        bad.append(row)
    except UnicodeError as error:
        raise ValueError(f"{path.name} is not UTF-8, as JSON Lines must be ({error}).") from None
    problems = [f"Each line must hold one JSON object. Mend {name_rows(bad)}."] * bool(bad)
    if not records:
        raise ValueError(" ".join([f"{path.name} has no rows.", *problems]))
    return Sheet(_flat(pd.DataFrame(list(records.values()), list(records))), problems=problems)


def read_parquet(path: Path) -> Sheet:
    """Read a Parquet file. Rows are numbered from 0, and an index from pandas names them."""
    try:
        with path.open("rb") as file:
            table = _flat(pd.read_parquet(file))
    except (pyarrow.ArrowException, OSError) as error:
        raise ValueError(f"Cannot read {path.name} as Parquet: {error}") from None
    if table.index.name is None and table.index.equals(pd.RangeIndex(len(table))):
        return Sheet(table)
    index = table.index.set_names([n or "index" for n in table.index.names]).to_frame(index=False)
    table = pd.concat([index, table.reset_index(drop=True)], axis=1)
    return Sheet(table, row_names=range(index.shape[1]))


def _flat(table: pd.DataFrame) -> pd.DataFrame:
    """Give each key of a column of objects a column of its own."""
    for i in np.flatnonzero([is_object_dtype(dtype) for dtype in table.dtypes])[::-1]:
        cells = table.iloc[:, i]
        if any(isinstance(cell, dict) for cell in cells):
            objects = [{} if cell is None or cell != cell else {cells.name: cell} for cell in cells]
            inner = pd.json_normalize(objects).set_axis(table.index)
            table = pd.concat([table.iloc[:, :i], inner, table.iloc[:, i + 1 :]], axis=1)
    return table
