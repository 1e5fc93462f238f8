"""From a table's categories and gaps to numbers."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ntrf_jax.checks import name_some
from ntrf_jax.data.columns import Cells, Column, describe_columns, read_cells
from ntrf_jax.memory import require_host_memory

MOST_CATEGORIES = 256


class Encoding(NamedTuple):
    """A table's columns, and the categories that get an indicator each, with "" for a gap."""

    columns: list[Column]
    categories: list[list[str]]

    @staticmethod
    def fit(
        table: pd.DataFrame, keep: Sequence[str]
    ) -> tuple["Encoding", np.ndarray, list[str], list[str]]:
        """Return the encoding, the table in it, the names of its columns of numbers, and notes."""
        cells = read_cells(table, keep=keep)
        counts = [
            Counter(np.where(pd.isna(words), "", words).tolist()) for words in cells.categories
        ]
        commonest = [sorted(dict(count.most_common(MOST_CATEGORIES))) for count in counts]
        encoding = Encoding(cells.columns, commonest)
        plain = [column.name for column in cells.columns if column.kind == "number"]
        notes = [f"{name_some(plain, 40)}: numbers"] * bool(plain) + describe_columns(cells.columns)
        for name, count in zip(cells.category_names(), counts, strict=True):
            note = f"{name}: {len(count):,} categories"
            note += ", one of them for empty cells" * ("" in count)
            notes.append(
                note + f", all but {MOST_CATEGORIES} pooled" * (len(count) > MOST_CATEGORIES)
            )
        return encoding, encoding._encoded(cells), cells.number_names(), notes

    def __call__(self, table: Any) -> np.ndarray:
        """Return numbers, with NaN for their gaps. A new category has no indicator set."""
        table = pd.DataFrame(table)
        if table.shape[1] != len(self.columns):
            raise ValueError(f"x must have {len(self.columns)} columns; got {table.shape[1]}.")
        return self._encoded(read_cells(table, self.columns))

    def _encoded(self, cells: Cells) -> np.ndarray:
        if not self.categories:
            return cells.numbers
        n, width = len(cells.numbers), cells.numbers.shape[1] + sum(map(len, self.categories))
        require_host_memory(
            32 * n * width, f"A table of {n:,} × {width:,} numbers", "Drop some columns."
        )
        encoded, start = np.zeros((n, width)), cells.numbers.shape[1]
        encoded[:, :start] = cells.numbers
        for words, known in zip(cells.categories, self.categories, strict=True):
            codes, distinct = pd.factorize(words)
            indices = _find_categories([*distinct.tolist(), ""], known)[codes]
            rows = np.flatnonzero(indices >= 0)
            encoded[rows, start + indices[rows]] = 1
            start += len(known)
        return encoded


def _find_categories(words: list[str], known: list[str]) -> np.ndarray:
    """Return each word's index in `known`, or -1.

    A reader that finds only the codes 01 … 04 in a column returns them as 1 … 4.
    """
    indices = {word.lstrip("0") or word[:1]: i for i, word in enumerate(known) if word.isdigit()}
    indices |= {word: i for i, word in enumerate(known)}
    return np.array([indices.get(word, -1) for word in words])
