"""How good can the kernel get on these data, and would more rows help?"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from ntrf_jax.bounds.online import Guarantee, bound_online_error, check_delta
from ntrf_jax.checks import (
    as_names,
    check_ridge,
    check_tolerance,
    rows_numbered,
)
from ntrf_jax.data.copies import RowGroups
from ntrf_jax.data.preparation import Preprocessing
from ntrf_jax.kernels.choice import (
    DEFAULT_DEPTH,
    KernelArgument,
    KernelChoice,
    MatrixChoice,
    choose_kernel,
)
from ntrf_jax.kernels.function import Kind
from ntrf_jax.learning.curve_order import (
    MIN_GROUP_COUNT,
    prepare_in_random_order,
    standardize_targets,
)
from ntrf_jax.learning.error_rates import HoldOut, average_groups, doubling, windows
from ntrf_jax.learning.evaluation_set import TrainingSet, read_test_set
from ntrf_jax.learning.examples import Examples
from ntrf_jax.learning.grouping import (
    GroupsArgument,
    split_groups,
)
from ntrf_jax.learning.inputs import ColumnOptions
from ntrf_jax.learning.prefixes import TIE, Prefixes, leads, require_room
from ntrf_jax.learning.targets import TargetKind, Targets
from ntrf_jax.learning.trained_kernel import explain_trained_kernel
from ntrf_jax.learning.tuning import RIDGE_SAMPLE, ridge_errors
from ntrf_jax.linalg.kernel import Kernel
from ntrf_jax.linalg.strips import kernel_matrix
from ntrf_jax.precision import float64
from ntrf_jax.progress import Progress, silent
from ntrf_jax.pytrees import Rows, row_count, take_rows

# Copies are not merged here, so a smaller ridge would leave their pivots to rounding.
_LEAST_RIDGE = 1e-8


class LearningCurve(NamedTuple):
    """Errors are shares of mistakes for classes, and mean squared errors for measurements.

    If rows form groups, each is predicted from the groups before its own, and the curve and the
    bounds are on the mean error of a group.

    Attributes:
        sizes: the mean number of training rows at each point of the curve.
        errors: there, the mean error of a window of rows, each predicted from those before it.
        lower: the lower edge of a band that covers each point about 1 - delta of the time.
        upper: its upper edge.
        doubling: the factor on the error per doubling of the rows, over the last two doublings,
            and the two ends of its interval. None if there are too few errors to tell.
        guarantee: on the error expected of the fit to a prefix whose size is drawn uniformly from
            the later half. None for measurements.
        hold_out: a bound for one model: the fit to all the rows if there are test rows, and
            otherwise to four fifths. None for measurements, or if the guarantee is withheld.
        test_errors: entry i is the test error of the fit to i + 1 rows. None without test rows.
        complexity: entry i is √(yᵀ(Θ + ridge)⁻¹y / (i + 1)) for the same prefix: the root mean
            square over each class against the rest, or over the columns of measurements.
        online_errors: entry i is the error on row order[i] of the fit to the groups before it.
        order: the rows that have a target, as they were shuffled.
        classes: the distinct labels, or None for measurements.
        ridge: as a share of the kernel's mean diagonal.
        preprocessing: "robust", "range", "unit" or "none".
        rounding: its measured effect on predictions, as a share of the targets' spread.
        notes: what was done with the targets, the rows and each column.
        group_count: the number of independent groups of rows.
        shared_test_rows: how many test rows do not count, as they belong to a training group.
    """

    sizes: np.ndarray
    errors: np.ndarray
    lower: np.ndarray
    upper: np.ndarray
    doubling: tuple[float, float, float] | None
    guarantee: Guarantee | None
    hold_out: HoldOut | None
    test_errors: np.ndarray | None
    complexity: np.ndarray
    online_errors: np.ndarray
    order: np.ndarray
    classes: np.ndarray | None
    ridge: float
    preprocessing: str
    rounding: float
    notes: tuple[str, ...]
    group_count: int
    shared_test_rows: int


def learning_curve(
    x: Any,
    y: ArrayLike,
    *,
    test: tuple[Any, ...] | None = None,
    targets: TargetKind = "auto",
    depth: int = DEFAULT_DEPTH,
    kernel: KernelArgument = None,
    get: Kind = "ntk",
    preprocessing: Preprocessing = "auto",
    ridge: float | str = "auto",
    delta: float = 0.05,
    keep_columns: Sequence[str] = (),
    keep_labels: Sequence[str] = (),
    categorical: Sequence[str] | None = None,
    groups: GroupsArgument = None,
    fitted_on_training: bool | None = None,
    seed: int = 0,
    tolerance: float = 1e-3,
    progress: Progress = silent,
) -> LearningCurve:
    """Shuffle the rows, and fit kernel ridge regression to every prefix of them at once.

    The ridge and the preprocessing are fitted on the first half, which the guarantee does not
    count. It assumes groups drawn independently from the distribution that new ones come from.

    Args:
        x: a DataFrame, raw features or images, as for `audit`.
        y: labels or measurements, shape (n,), or several measurements, shape (n, k). Rows without
            one are set aside.
        test: more rows and their targets, and their groups if `groups` is an array. For a
            precomputed kernel, those rows have shape (·, n).
        targets: "classes" or "real". "auto" goes by the values, and refuses doubtful ones.
        depth: L, for the paper's kernel.
        kernel: instead, a model, a `kernel_fn`, or "precomputed" if x is the matrix.
        get: "ntk" or "nngp".
        preprocessing: "auto", "robust", "range", "unit" or "none", as for `NTKClassifier`.
        ridge: a share of the kernel's mean diagonal. "auto" chooses by leave-one-out error.
        delta: the probability with which each of the two bounds may fail.
        keep_columns: a DataFrame's columns to use even though they seem to count or name the rows.
        keep_labels: labels to take as written, such as a real class called NA.
        categorical: columns whose numbers are codes. By default they are detected.
        groups: the independent unit: a column's name, or an identifier for each row. By default a
            recurring identifier column, and copies of a row. False takes all rows as independent.
        fitted_on_training: whether `kernel` was trained on these labels, which withholds both
            bounds. By default they are withheld if a model evidently knows the labels.
        seed: for the shuffle. Choosing it by the result voids the bounds.
        tolerance: the most that `rounding` may be. Past 2,048 rows a float32 factor is used if it
            keeps to that; below 1e-6 none is tried.
        progress: called as progress(stage, done, total).
    """
    check_delta(delta)
    check_tolerance(tolerance)
    choice, fixed_ridge = choose_kernel(kernel, depth, get, DEFAULT_DEPTH), check_ridge(ridge)
    features, keep_labels = choice.features(x), as_names(keep_labels)
    given = Targets.of(y, total := row_count(features), targets, keep_labels)
    n, is_classes = len(given.places), given.classes is not None
    if n < MIN_GROUP_COUNT:
        raise ValueError(f"A curve needs at least {MIN_GROUP_COUNT} rows with a target; got {n}.")
    require_room(n, 0, given.values.shape[1] + 1, costly=False)
    options = ColumnOptions.from_arguments(keep_columns, categorical)
    features, source = split_groups(features, groups, options.features, choice)
    features = features if n == total else choice.subset(features, given.places)
    source = source.take(given.places)
    with rows_numbered(given.places):
        prepared, row_groups, order = prepare_in_random_order(
            features,
            given,
            source,
            seed,
            preprocessing=preprocessing,
            choice=choice,
            options=options,
        )
    notes = [*given.notes, *given.describe_missing(total, "y"), *prepared.notes, *row_groups.notes]
    withheld = explain_trained_kernel(
        fitted_on_training, choice, prepared.rows, given.values, row_groups, measured=not is_classes
    )
    notes += [f"the errors are too low: {withheld}"] * bool(withheld)
    test_set = None
    if test is not None:
        training = TrainingSet(choice, prepared, given, source, total)
        test_set = read_test_set(test, training, keep_labels)
        notes += test_set.notes
    test_rows = [test_set.rows] if test_set and len(test_set.targets) else []
    values, group_count = given.values[order.rows], row_groups.group_count
    with float64():
        function, (rows, *new) = choice.on(prepared.rows, *test_rows)
        require_room(n, function.row_bytes(rows), values.shape[1] + 1, function.costly)
        progress("choosing the ridge", 0, 1)
        sample = order.sample_first_half(RIDGE_SAMPLE)
        sample_targets = standardize_targets(given, order)[sample]
        ridge, unit = _choose_ridge(
            choice, prepared.rows, function, rows, sample, sample_targets, row_groups, fixed_ridge
        )
        rows, split = take_rows(rows, order.rows), int(order.starts[-max(1, group_count // 5)])
        fits = Prefixes(
            function,
            rows,
            values,
            ridge * unit,
            split=split,
            tolerance=tolerance,
            progress=progress,
        )
        online = fits.online(order.starts[order.groups.indices])
        held = _Predictions(
            split, fits.later, values[split:], order.groups.take(np.arange(split, n))
        )
        test_errors = None
        if test_set and test_rows:
            columns_of = _columns_with(choice, function, rows, new[0])
            test_errors, scores = fits.tested(columns_of, test_set.targets, classes=is_classes)
            if test_set.groups is not None:
                held = _Predictions(n, scores, test_set.targets, test_set.groups)
    guarantee = hold_out = None
    if is_classes:
        lead = leads(online.T, values.T)
        errors = 1.0 * (lead <= TIE)
        # A lead is the difference of two scores, whose rounding was measured on one prefix.
        rounding = TIE + 8 * fits.error * fits.spread.max()
        guarantee, hold_out = _compute_bounds(lead, order.groups, held, rounding, delta)
        if withheld:
            guarantee = guarantee._replace(bound=None, paper_bound=None, withheld=withheld)
            hold_out = None
    else:
        errors = np.mean((online - values) ** 2, axis=1)
    group_errors = average_groups(errors, order.groups)
    sizes, means, lower, upper = windows(group_errors, delta, classes=is_classes)
    return LearningCurve(
        sizes=np.interp(sizes, np.arange(group_count), order.starts),
        errors=means,
        lower=lower,
        upper=upper,
        doubling=doubling(group_errors, delta),
        guarantee=guarantee,
        hold_out=hold_out,
        test_errors=test_errors,
        complexity=fits.complexity(2, -1) if is_classes else fits.complexity(1, 0),
        online_errors=errors,
        order=given.places[order.rows],
        classes=given.classes,
        ridge=ridge,
        preprocessing=prepared.preparation.method,
        rounding=fits.error,
        notes=tuple(notes),
        group_count=group_count,
        shared_test_rows=test_set.shared_count if test_set else 0,
    )


class _Predictions(NamedTuple):
    """The scores that the fit to `size` rows gives some other rows."""

    size: int
    scores: np.ndarray
    targets: np.ndarray
    groups: RowGroups


def _compute_bounds(
    lead: np.ndarray, groups: RowGroups, held: _Predictions, rounding: float, delta: float
) -> tuple[Guarantee, HoldOut]:
    """Both bounds count a row as a mistake unless its class leads by more than `rounding`."""
    losses = average_groups(~(lead > rounding), groups)[groups.group_count // 2 :]
    held_lead = leads(held.scores.T, held.targets.T)
    mistakes = ~(held_lead > TIE), ~(held_lead > rounding)
    return (
        bound_online_error(losses.mean(), len(losses), delta),
        HoldOut.from_mistakes(held.size, *mistakes, held.groups, delta),
    )


def _columns_with(
    choice: KernelChoice, kernel: Kernel, rows: Rows, new: Rows
) -> Callable[[np.ndarray], Any]:
    if isinstance(choice, MatrixChoice):
        return lambda numbers: new[np.ix_(numbers, rows)].T
    return lambda numbers: kernel_matrix(kernel, rows, take_rows(new, numbers))


def _choose_ridge(
    choice: KernelChoice,
    prepared: Rows,
    kernel: Kernel,
    rows: Rows,
    sample: np.ndarray,
    targets: np.ndarray,
    row_groups: RowGroups,
    fixed: float | None,
) -> tuple[float, float]:
    """Return the ridge and the mean diagonal that it is a share of, both from the sample alone."""
    groups = choice.duplicates(choice.take(prepared, sample))
    matrix = np.array(kernel_matrix(kernel, take_rows(rows, sample[groups.kept])), float)
    if not np.isfinite(matrix).all():
        raise ValueError("The kernel is not finite. Check the kernel_fn, or the model's weights.")
    unit = float(np.diagonal(matrix).mean())
    if fixed is not None:
        return fixed, unit
    errors = ridge_errors(
        matrix, Examples.from_groups(groups, row_groups.take(sample), targets), unit
    )
    least = max(_LEAST_RIDGE, 100 * row_count(rows) ** 0.5 * kernel.entry_error)
    return max(min(errors, key=errors.__getitem__), least), unit
