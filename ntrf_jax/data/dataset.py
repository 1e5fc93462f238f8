"""The record that every data source returns."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from ntrf_jax.pytrees import take_rows

if TYPE_CHECKING:
    from ntrf_jax.data.columns import Column


class Schema(NamedTuple):
    """How a table was read, so that another file can be read in the same way.

    Attributes:
        columns: the name, kind and format of each column but the labels'.
        label: the name of the labels' column, if the file gives it one.
        decimal: the decimal mark, if the file shows it.
        group: the column that identifies each row's group, or None.
    """

    columns: Sequence["Column"]
    label: str | None
    decimal: str | None
    group: str | None


class Dataset(NamedTuple):
    """Examples as their source has them, before any preprocessing.

    Attributes:
        name: what outputs call the data.
        x: shape (n, features) for a table, with NaN in empty cells, or (n, height, width[,
            channels]) for images. A table with categories is a pandas DataFrame.
        labels: shape (n,), numbers or text, and None for an unlabelled row.
        rows: where the source has each example: the row number that a spreadsheet or an editor
            shows, or for other sources the index from 0.
        notes: what the reader chose, such as the column of labels.
        columns: the names of a table's features.
        row_names: the table's index, counter or column of names, if it has one.
        schema: how a table was read.
    """

    name: str
    x: Any
    labels: np.ndarray
    rows: np.ndarray
    notes: tuple[str, ...] = ()
    columns: tuple[str, ...] = ()
    row_names: np.ndarray | None = None
    schema: Schema | None = None

    @property
    def group_column(self) -> str | None:
        """The one of `columns` that identifies each row's group, and is no feature."""
        return self.schema.group if self.schema else None

    @property
    def feature_columns(self) -> tuple[str, ...]:
        """The other `columns`."""
        return tuple(name for name in self.columns if name != self.group_column)

    @property
    def is_images(self) -> bool:
        """Whether each example has more than one axis."""
        return self.x.ndim > 2

    @property
    def labelled(self) -> np.ndarray:
        """A mask of the rows that have a label."""
        return np.not_equal(self.labels, np.array(None))

    def features(self) -> Any:
        """Return x, as a DataFrame if its columns have names."""
        if not self.columns:
            return self.x
        import pandas as pd

        return pd.DataFrame(self.x, copy=False).set_axis(self.columns, axis=1)

    def take(self, indices: np.ndarray) -> "Dataset":
        """Return the chosen examples."""
        return self._replace(
            x=take_rows(self.x, indices),
            labels=self.labels[indices],
            rows=self.rows[indices],
            row_names=None if self.row_names is None else self.row_names[indices],
        )
