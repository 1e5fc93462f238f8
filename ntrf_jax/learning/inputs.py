"""Which preprocessing a kernel's rows get."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, get_args

import jax
import numpy as np
import pandas as pd

from ntrf_jax.checks import as_names, check_choice, check_unused, name_some, rows_numbered
from ntrf_jax.data.codes import find_code_candidates, mark_categorical
from ntrf_jax.data.columns import describe_columns, read_cells
from ntrf_jax.data.copies import RowGroups
from ntrf_jax.data.preparation import Preparation, Preprocessing
from ntrf_jax.kernels.choice import KernelChoice, ModelChoice, PaperChoice
from ntrf_jax.learning.examples import Examples
from ntrf_jax.learning.grouping import GroupSource, find_row_groups, iterate_columns
from ntrf_jax.learning.held_out import sample_rows
from ntrf_jax.learning.tuning import ridge_errors
from ntrf_jax.linalg.operator import LazyKernel, whole_matrix
from ntrf_jax.models.rows import describe_row_shapes
from ntrf_jax.precision import float64
from ntrf_jax.pytrees import Rows, is_several, row_count

_TRIAL_ROWS = 512
# The usual method is given up only for this much less leave-one-out error.
_CLEARLY_LESS = 0.9


class ColumnOptions(NamedTuple):
    """The `keep_columns` and `categorical` arguments, as names. None detects categorical codes."""

    keep: Sequence[str] = ()
    categorical: Sequence[str] | None = None

    @staticmethod
    def from_arguments(keep_columns: Any, categorical: Any) -> "ColumnOptions":
        """Accept one name or several for each."""
        names = None if categorical is None else as_names(categorical)
        return ColumnOptions(as_names(keep_columns), names)

    @property
    def features(self) -> tuple[str, ...]:
        """The columns that the caller named as features."""
        return (*self.keep, *(self.categorical or ()))


def prepare(
    preprocessing: Preprocessing,
    x: Any,
    targets: np.ndarray,
    weights: np.ndarray | None,
    *,
    chosen: np.ndarray,
    choice: KernelChoice,
    options: ColumnOptions,
    groups: GroupSource | RowGroups,
    measured: bool = False,
) -> tuple[Preparation, Rows, RowGroups]:
    """Return the fitted preprocessing of `choice.features(x)`, the kernel's rows and their groups.

    Only the `chosen` rows count, which are those of the targets and weights.
    By default the user's own kernel gets "none". Images get "unit", unless their amplitude tells
    the targets apart. A table gets "robust", unless `measured` targets follow its tails in
    proportion, which "range" keeps.
    """
    check_choice(preprocessing, "preprocessing", get_args(Preprocessing))
    method: str = choice.preprocessings[0] if preprocessing == "auto" else preprocessing
    check_choice(method, "preprocessing for this kernel", choice.preprocessings)
    if len(chosen) < row_count(x):
        x, groups = choice.subset(x, chosen), groups.take(chosen)
    default, alternative = _candidates(x, measured) if method == "auto" else (method, None)
    if default in ("unit", "none") or is_several(x):
        check_unused(f"preprocessing={default!r}", categorical=(options.categorical or (), ()))

    def fit_preparation(method: str, codes: Sequence[str]) -> tuple[Preparation, Rows]:
        table, names = mark_categorical(x, codes)
        preparation, rows = Preparation.fit(method, table, weights, [*options.keep, *names])
        return preparation, for_kernel(preparation, choice, rows)

    codes = list(options.categorical or ())
    with rows_numbered(chosen):
        if is_several(x):
            check_unused(
                "several inputs", preprocessing=(method, "none"), keep_columns=(options.keep, ())
            )
            preparation, rows = Preparation("none"), choice.rows(x)
        else:
            preparation, rows = fit_preparation(default, codes)
    if isinstance(groups, GroupSource):
        columns = iterate_columns(preparation, x)
        groups = find_row_groups(groups, rows, targets, weights, columns, choice)
    trial = sample_rows(
        groups.indices if groups.kind == "clusters" else None, len(targets), _TRIAL_ROWS
    )
    trial_weights = None if weights is None else weights[trial]
    compute_error = partial(_least_error, targets[trial], trial_weights, groups.take(trial), choice)
    if options.categorical is None and preparation.encoding and isinstance(choice, PaperChoice):
        for name in find_code_candidates(x, preparation.encoding.columns, targets, weights):
            candidate = fit_preparation(default, [*codes, name])
            if compute_error(candidate[1][trial]) < _CLEARLY_LESS * compute_error(rows[trial]):
                preparation, rows = candidate
                codes.append(name)
    if alternative is not None:
        # Robust scaling is much the same from a sample, but a range is not.
        whole = fit_preparation(alternative, codes) if alternative == "range" else None
        others = (
            whole[1][trial] if whole else Preparation.fit(alternative, x[trial], trial_weights)[1]
        )
        if compute_error(others) < _CLEARLY_LESS * compute_error(rows[trial]):
            preparation, rows = whole or fit_preparation(alternative, codes)
    if options.categorical is None and codes:
        note = f"{name_some(codes)}: numbers taken as codes"
        note += "; categorical= (--categorical) overrules that"
        preparation = preparation._replace(notes=(*preparation.notes, note))
    return preparation, rows, groups


class Prepared(NamedTuple):
    """A kernel's rows, and how they were made.

    Attributes:
        rows: the prepared rows.
        features: the features from which `preparation` made them.
        preparation: the fitted preprocessing.
        prepare_new: maps new raw features to their `rows` and `features`.
        notes: what was done with each column.
        column_count: the width of the raw features.
    """

    rows: Rows
    features: Any
    preparation: Preparation
    prepare_new: Callable[[Any], tuple[Rows, Any]]
    notes: tuple[str, ...]
    column_count: int


def prepare_on_part(
    preprocessing: Preprocessing,
    x: Any,
    targets: np.ndarray,
    *,
    part: np.ndarray,
    choice: KernelChoice,
    options: ColumnOptions,
    groups: GroupSource | RowGroups,
    measured: bool,
) -> Prepared:
    """Prepare all the rows with what `prepare` learns from a part, whose targets these are.

    Only the format is read from all of them: the kinds of the columns, and whether an image is
    blank. A part could not tell a counter, or a rare word among numbers.
    """
    method = choice.preprocessings[0] if preprocessing == "auto" else preprocessing
    columns, notes, original = None, [], x
    if isinstance(x, pd.DataFrame) and method not in ("unit", "none"):
        table, names = mark_categorical(x, options.categorical or ())
        cells = read_cells(table, keep=[*options.keep, *names])
        columns, notes, x = cells.columns, describe_columns(cells.columns), cells.to_table()
        options = options._replace(keep=list(x.columns))
    elif method == "auto" and x.ndim > 2 and _candidates(x, measured)[0] == "robust":
        preprocessing = "robust"
    settings = {"choice": choice, "options": options, "groups": groups, "measured": measured}
    preparation = prepare(preprocessing, x, targets, None, chosen=part, **settings)[0]

    def prepare_rows(x: Any) -> Rows:
        return for_kernel(preparation, choice, x if is_several(x) else preparation(x))

    def prepare_new(new: Any) -> tuple[Rows, Any]:
        if isinstance(original, pd.DataFrame):
            new = _with_columns(new, list(map(str, original.columns)))
        shapes = [describe_row_shapes(part) for part in (new, original)]
        if shapes[0] != shapes[1] and not isinstance(choice, ModelChoice):
            raise ValueError(f"The test rows have shape {shapes[0]}, but those of x {shapes[1]}.")
        new = new if columns is None else read_cells(new, columns).to_table()
        return prepare_rows(new), new

    notes, column_count = (*notes, *preparation.notes), jax.tree.leaves(original)[0].shape[-1]
    return Prepared(prepare_rows(x), x, preparation, prepare_new, notes, column_count)


def _with_columns(table: Any, names: list[str]) -> pd.DataFrame:
    if not isinstance(table, pd.DataFrame):
        table = pd.DataFrame(table, columns=names if table.shape[1:] == (len(names),) else None)
    table = table.rename(columns=str)
    if missing := [name for name in names if name not in table.columns]:
        raise ValueError(f"The test rows lack the columns {name_some(missing)}.")
    return table if list(table.columns) == names else table.loc[:, names]


def _candidates(x: Any, measured: bool) -> tuple[str, str | None]:
    """Return the usual method, and one that may suit these targets better."""
    if x.ndim <= 2:
        return "robust", "range" if measured else None
    flat = x.reshape(len(x), -1)
    has_directions = flat.any(axis=1).all() and np.isfinite(flat).all()
    return ("unit", "robust") if has_directions else ("robust", None)


def for_kernel(preparation: Preparation, choice: KernelChoice, rows: Rows) -> Rows:
    """Return prepared rows checked. Images keep their shape for the user's own kernel."""
    if isinstance(choice, PaperChoice) and rows.ndim > 2:
        rows = rows.reshape(len(rows), -1)
    return choice.rows(rows) if preparation.method == "none" else rows


def _least_error(
    targets: np.ndarray,
    weights: np.ndarray | None,
    row_groups: RowGroups,
    choice: KernelChoice,
    rows: np.ndarray,
) -> float:
    rows = rows.reshape(len(rows), -1)
    with float64():
        groups, kernel = choice.duplicates(rows), choice.on(rows)[0]
        whole = whole_matrix(LazyKernel.of(kernel, rows))
    matrix = np.asarray(whole)[np.ix_(groups.kept, groups.kept)]
    examples = Examples.from_groups(groups, row_groups, targets, weights)
    return min(ridge_errors(matrix, examples, matrix[0, 0]).values())
