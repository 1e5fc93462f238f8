"""How learnable are these labels, and which of them are probably wrong?"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh
from numpy.typing import ArrayLike

from ntrf_jax.bounds.corollary.forms import QuadraticForms
from ntrf_jax.checks import as_names, check_ridge, name_some
from ntrf_jax.data.copies import RowGroups
from ntrf_jax.data.labels import check_classes, read_labels
from ntrf_jax.data.preparation import Preprocessing
from ntrf_jax.kernels.choice import DEFAULT_DEPTH, KernelArgument, choose_kernel
from ntrf_jax.kernels.function import Kind
from ntrf_jax.learning.examples import Examples
from ntrf_jax.learning.grouping import GroupsArgument, split_groups
from ntrf_jax.learning.inputs import ColumnOptions, prepare
from ntrf_jax.learning.label_noise import LabelNoise, label_noise
from ntrf_jax.learning.ridge import RidgeRegression
from ntrf_jax.learning.trained_kernel import explain_trained_kernel
from ntrf_jax.learning.tuning import RidgeChoice, tuned_fit
from ntrf_jax.precision import float64
from ntrf_jax.progress import Progress, silent
from ntrf_jax.solve.problem import pose
from ntrf_jax.solve.routes import Route

# The suspicion above which a row takes its suggested label before the scores are redone.
_CLEAR = 0.5
# Exact leave-one-out values are worth a larger factorization than a single solve is.
_LARGEST_EXACT = 30_000
# Where less of the labels' entropy is explained, flips and overlapping classes look alike.
_WELL_EXPLAINED = 0.35


class Audit(NamedTuple):
    """The findings. Rows are indices from 0.

    Attributes:
        n: the number of rows with a label.
        classes: the distinct labels, sorted.
        complexity: Corollary 3.10's √(yᵀΘ⁻¹y / n), without a ridge. For many classes, the root
            mean square over each class against the rest. Infinite if duplicates conflict.
        distinct_complexity: the same when each group of duplicates takes its first row's label.
        shuffled_complexity: the same with those labels shuffled. These two are NaN if the kernel
            is too close to singular to give them.
        class_complexity: `distinct_complexity` of each class against the rest.
        leave_one_out_error: the share of rows whose label the other groups do not predict. NaN if
            the kernel was trained on these labels.
        confusion: counts of given class (rows) against leave-one-out prediction (columns).
        suspicion: per row, the best other class's score minus the given one's; about -1 to 1.
        suggested: per row, the label that the other rows point to.
        ranking: all labelled rows, most suspect first.
        suspects: the start of `ranking`: the rows whose `probability` exceeds one half or, if a
            cut-off is given, whose suspicion exceeds that.
        duplicates: groups of rows that coincide.
        conflicts: those groups whose labels differ.
        ridge: the one used, as a share of the kernel's mean diagonal.
        ridge_errors: the leave-one-out squared error of each ridge tried, if it was chosen.
        ridge_rows: on how many rows: all, or past 2,048 distinct ones a sample.
        preprocessing: "robust", "range", "unit" or "none".
        route: how the systems were solved.
        approximate: whether leave-one-out values are approximated, as off the dense route,
            or for groups among more than 2,048 distinct rows.
        probability: per row, that its label is wrong. NaN if the labels are near random.
        explained: the share of the labels' entropy that the features explain, from 0 to 1.
        caution: why rows or classes cannot be judged, or None.
        unlabelled: the rows that were set aside. Their values per row are NaN or None.
        notes: what was done with the labels, the rows and each column.
        group_count: the number of independent groups of rows, each of which was held out whole.
    """

    n: int
    classes: np.ndarray
    complexity: float
    distinct_complexity: float
    shuffled_complexity: float
    class_complexity: np.ndarray
    leave_one_out_error: float
    confusion: np.ndarray
    suspicion: np.ndarray
    suggested: np.ndarray
    ranking: np.ndarray
    suspects: np.ndarray
    duplicates: list[np.ndarray]
    conflicts: list[np.ndarray]
    ridge: float
    ridge_errors: dict[float, float]
    ridge_rows: int
    preprocessing: str
    route: str
    approximate: bool
    probability: np.ndarray
    explained: float
    caution: str | None
    unlabelled: np.ndarray
    notes: tuple[str, ...]
    group_count: int


def audit(
    x: Any,
    labels: ArrayLike,
    *,
    depth: int = DEFAULT_DEPTH,
    kernel: KernelArgument = None,
    get: Kind = "ntk",
    preprocessing: Preprocessing = "auto",
    ridge: float | str = "auto",
    cutoff: float | None = None,
    keep_columns: Sequence[str] = (),
    keep_labels: Sequence[str] = (),
    categorical: Sequence[str] | None = None,
    groups: GroupsArgument = None,
    fitted_on_training: bool | None = None,
    seed: int = 0,
    route: Route = "auto",
    mesh: Mesh | None = None,
    progress: Progress = silent,
) -> Audit:
    """Measure how well the kernel explains the labels, and rank the rows by suspicion.

    Each row is scored by kernel ridge regression on all the others. Clear suspects then take
    their suggested labels and the scores are redone, so that wrong labels do not vouch for
    each other.

    Args:
        x: a DataFrame or raw features, shape (n, d), or images, shape (n, height, width, ...).
        labels: numbers or text, two or more classes, shape (n,). Rows whose label is None, NaN,
            empty, NA, N/A, null or ? are set aside.
        depth: L, for the paper's kernel.
        kernel: instead, a model, a `kernel_fn`, or "precomputed" if x is the matrix.
        get: "ntk" or "nngp".
        preprocessing: "auto", "robust", "range", "unit" or "none", as for `NTKClassifier`.
        ridge: a share of the kernel's mean diagonal. "auto" chooses by leave-one-out error.
        cutoff: the suspicion above which a row is a suspect, instead of going by probability.
        keep_columns: a DataFrame's columns to use even though they seem to count or name the rows.
        keep_labels: labels to take as written, such as a real class called NA.
        categorical: columns whose numbers are codes. By default they are detected.
        groups: the independent unit: a column's name, or an identifier for each row. By default a
            recurring identifier column, and copies of a row. False takes all rows as independent.
        fitted_on_training: whether `kernel` was trained on these labels, which withholds the
            suspects. By default they are withheld if a model evidently knows the labels.
        seed: for the shuffled labels.
        route: "dense", "cached" or "matrix_free"; "auto" takes the best that fits in memory.
        mesh: devices over which to spread the kernel.
        progress: called as progress(stage, done, total).
    """
    chosen = choose_kernel(kernel, depth, get, DEFAULT_DEPTH)
    fixed_ridge, features = check_ridge(ridge), chosen.features(x)
    if cutoff is not None and not np.isfinite(cutoff):
        raise ValueError(f"cutoff must be a finite number or None; got {cutoff}.")
    read = read_labels(labels, as_names(keep_labels))
    if (shape := jax.tree.leaves(features)[0].shape)[:1] != read.indices.shape:
        raise ValueError(f"x has shape {shape}, but there are {len(read.indices)} labels.")
    check_classes(read)
    places, classes = np.flatnonzero(read.indices >= 0), read.classes
    given, n, count = read.indices[places], len(places), len(classes)
    targets = np.eye(count) - 1 / count
    options = ColumnOptions.from_arguments(keep_columns, categorical)
    features, source = split_groups(features, groups, options.features, chosen)
    preparation, rows, row_groups = prepare(
        preprocessing,
        features,
        targets[given],
        None,
        chosen=places,
        choice=chosen,
        options=options,
        groups=source,
    )
    row_groups.check_count(2)
    withheld = explain_trained_kernel(fitted_on_training, chosen, rows, targets[given], row_groups)
    with float64():
        problem, duplicate_sets = pose(
            chosen,
            rows,
            route=route,
            vectors=2 * count + 32,
            mesh=mesh,
            largest_dense=_LARGEST_EXACT,
        )
        examples = Examples.from_groups(duplicate_sets, row_groups, targets[given])
        model = RidgeRegression(problem, examples.totals, tolerance=1e-4, progress=progress)
        kept = duplicate_sets.kept
        order = _shuffle_groups(row_groups.take(kept), seed)
        own, shuffled = _complexities(model, given[kept], order, count) / n**0.5
        choice = RidgeChoice(fixed_ridge or 0.0, {}, 0)
        if fixed_ridge is None:
            choice = tuned_fit(model, examples, None)[0]
        model.set_ridge(choice.ridge)

        def rescore(others: np.ndarray) -> np.ndarray:
            return model.leave_one_out(examples._replace(targets=others))

        first = model.leave_one_out(examples)
        predicted, noise = first.argmax(axis=1), label_noise(first, given, rescore)
        scores = rescore(targets[np.where(_suspicion(first, given) > _CLEAR, predicted, given)])
    suspicion = _suspicion(scores, given)
    if withheld:
        noise = noise._replace(probability=np.full(n, np.nan), explained=np.nan)
    measure, limit = (
        (np.nan_to_num(noise.probability), 0.5) if cutoff is None else (suspicion, cutoff)
    )
    ranking = np.lexsort((-suspicion, -measure))
    duplicates = duplicate_sets.duplicates()
    conflicts = [group for group in duplicates if np.ptp(given[group])]
    distinct = float(np.sqrt(np.mean(own**2)))

    def by_row(values: np.ndarray, gap: Any) -> np.ndarray:
        spread = np.full(len(read.indices), gap)
        spread[places] = values
        return spread

    suggested = by_row(_suggestions(scores, given, noise.probability > 0.5), -1)
    return Audit(
        n=n,
        classes=classes,
        complexity=np.inf if conflicts else distinct,
        distinct_complexity=distinct,
        shuffled_complexity=float(np.sqrt(np.mean(shuffled**2))),
        class_complexity=own,
        leave_one_out_error=np.nan if withheld else float(np.mean(predicted != given)),
        confusion=np.bincount(given * count + predicted, minlength=count**2).reshape(count, -1),
        suspicion=by_row(suspicion, np.nan),
        suggested=read._replace(indices=suggested).values(),
        ranking=places[ranking],
        suspects=places[ranking[(measure[ranking] > limit) & (not withheld)]],
        duplicates=[places[group] for group in duplicates],
        conflicts=[places[group] for group in conflicts],
        ridge=choice.ridge,
        ridge_errors=choice.errors,
        ridge_rows=choice.rows,
        preprocessing=preparation.method,
        route=problem.route,
        approximate=problem.route != "dense"
        or (examples.clusters is not None and not model.has_exact_groups),
        probability=by_row(noise.probability, np.nan),
        explained=noise.explained,
        caution=f"The suspects and the error are withheld: {withheld}."
        if withheld
        else _caution(noise, classes),
        unlabelled=np.flatnonzero(read.indices < 0),
        notes=(*read.notes, *preparation.notes, *row_groups.notes),
        group_count=row_groups.group_count,
    )


def _suggestions(scores: np.ndarray, given: np.ndarray, wrong: np.ndarray) -> np.ndarray:
    """Return the best class, and for a row that is probably wrong the best other one."""
    ruled_out = np.eye(scores.shape[1], dtype=bool)[given] & wrong[:, None]
    return np.where(ruled_out, -np.inf, scores).argmax(axis=1)


def _caution(noise: LabelNoise, classes: np.ndarray) -> str | None:
    share = f"The features explain {noise.explained:.0%} of the labels' entropy"
    if np.isnan(noise.probability).all():
        if noise.explained >= _WELL_EXPLAINED:
            return "There are too few rows to tell which labels are wrong."
        return (
            f"{share}: the labels are near random, or the features say little about them. "
            "The audit cannot tell which labels are wrong."
        )
    cautions = []
    if noise.explained < _WELL_EXPLAINED:
        cautions.append(
            f"{share}: many labels are wrong, or the features say little about them. "
            "Wrong labels may go unnoticed, and suspects may only be hard cases."
        )
    if noise.unrecognized.any():
        cautions.append(
            "These classes are too rare, or the features say too little about them, to judge "
            f"their rows: {name_some(classes[noise.unrecognized], 20)}."
        )
    return " ".join(cautions) or None


def _shuffle_groups(groups: RowGroups, seed: int) -> np.ndarray:
    """Return for each row another row to take the label of, so that a group takes one group's."""
    random = np.random.default_rng(seed)
    if groups.kind != "clusters":
        return random.permutation(len(groups.indices))
    sizes, members = np.bincount(groups.indices), np.argsort(groups.indices, kind="stable")
    starts, donors = np.cumsum(sizes) - sizes, random.permutation(len(sizes))[groups.indices]
    ranks = np.argsort(members) - starts[groups.indices]
    return members[starts[donors] + ranks % sizes[donors]]


def _complexities(model: RidgeRegression, given: np.ndarray, order: np.ndarray, count: int) -> Any:
    """Return √(yᵀΘ⁻¹y) for each class against the rest, as given and shuffled: shape (2, count)."""
    signs = 2 * np.eye(count)[given] - 1
    both = np.c_[signs, signs[order]]
    try:
        model.set_ridge(0.0)
        forms = QuadraticForms(model.system).of(both, np.zeros(2 * count, bool))
    except (ArithmeticError, MemoryError):  # the ranking has a ridge, and does not need these
        return np.full((2, count), np.nan)
    return np.sqrt(forms.value).reshape(2, count)


def _suspicion(scores: np.ndarray, given: np.ndarray) -> np.ndarray:
    is_given = np.eye(scores.shape[1], dtype=bool)[given]
    return np.where(is_given, -np.inf, scores).max(axis=1) - scores[is_given]
