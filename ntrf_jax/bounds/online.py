"""A guarantee for Algorithm 1 that holds at any width, from its own online mistakes."""

from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import ArrayLike

from ntrf_jax.bounds.order import order_fault
from ntrf_jax.bounds.prior_fit import find_prior_fit
from ntrf_jax.checks import check_count
from ntrf_jax.data.copies import count_repeated_rows
from ntrf_jax.training.run import select_initial_rows

# Fixed beforehand. Choosing λ freely after seeing the mistakes would void the guarantee.
LAMBDAS = np.geomspace(0.004, 8, 20)
# Up to this fraction of repeated rows counts as mistakes. More withholds the guarantee.
_MAX_REPEATED_FRACTION = 0.01

UNCHECKED = (
    "This assumes what cannot be detected: that no unmarked rows share a patient or a time "
    "series, that new rows come from the same distribution, and that no "
    "setting, kernel or starting weight was chosen by looking at these rows."
)


class Run(Protocol):
    """What the guarantee reads from a `TrainingRun` or a `Sweep`."""

    @property
    def margins(self) -> Any: ...
    @property
    def diverged_at(self) -> Any: ...
    @property
    def epochs(self) -> Any: ...
    @property
    def labels(self) -> Any: ...
    @property
    def nearer(self) -> Any: ...


class Guarantee(NamedTuple):
    """Bounds on the error expected over the draw of the iterate: a float, or one per run.

    Attributes:
        online_error: the share of examples misclassified just before they were learned from.
        bound: holds for all runs at once with probability 1 - delta; None if withheld.
        paper_bound: the looser online_error + √(2 log(runs/δ)/n); None if withheld.
        delta: the probability, over the i.i.d. data, that any of the bounds fails.
        runs: the number of runs among which delta is divided.
        withheld: why there is no guarantee, or None.
        order_checked: false for bare margins, which do not show the order of the rows.
        repeated_rows: how many rows repeat another, in the run with the most. The bounds count
            them as mistakes.
    """

    online_error: Any
    bound: Any
    paper_bound: Any
    delta: float
    runs: int
    withheld: str | None
    order_checked: bool
    repeated_rows: int = 0

    def __str__(self) -> str:
        if self.withheld:
            return f"No guarantee: {self.withheld}."
        limit = np.ceil(1e4 * np.max(self.bound)) / 1e4  # rounding down would overstate it
        which = f" in each of {np.size(self.bound)} runs" if np.size(self.bound) > 1 else ""
        repeats = f" {self.repeated_rows:,} repeated rows count as mistakes."
        return (
            f"With probability at least {1 - self.delta:.10g} over i.i.d. data, the error expected "
            f"over the draw of the iterate is at most {limit:.2%}{which}. "
            "A single iterate, the last included, can be worse."
            f"{repeats * bool(self.repeated_rows)} {UNCHECKED}"
        ) + " This assumes that the rows were in random order." * (not self.order_checked)


def online_guarantee(
    run: Run | ArrayLike,
    *,
    delta: float = 0.05,
    runs: int | None = None,
    fitted_on_training: bool | None = None,
    labels: ArrayLike | None = None,
    independent_rows: bool = False,
) -> Guarantee:
    """Return min over a fixed grid of λ of (1 - exp(-λê - log(1/δ′)/n)) / (1 - exp(-λ)).

    Here ê is the online error, and δ′ is δ divided among the grid and the runs. The guarantee
    is withheld after several epochs, if over 1% of the rows of any run repeat another, and if they
    were not in random order, which happens to shuffled rows at most once in 10,000 calls.

    Args:
        run: a `TrainingRun` (vmapped or not), a `Sweep`, or the margins of single passes with
            shape (..., n).
        delta: the allowed probability of failure.
        runs: how many runs are compared in all, if more than are given here.
        fitted_on_training: whether the starting weights, the step size or the preprocessing came
            from the training rows. If so the guarantee is withheld. By default it is withheld if
            the starting weights evidently know the labels.
        labels: with bare margins, their labels, so that the order can be checked.
        independent_rows: states that this was one pass over independent draws. Bare margins need
            it, and for a run it overrules the test for repeated rows.

    Returns:
        A `Guarantee`, whose bounds are None if it is withheld.
    """
    check_delta(delta)
    margins = np.asarray(getattr(run, "margins", run), float)
    if not margins.ndim or not margins.size:
        raise ValueError(f"Need the margins of at least one example; got shape {margins.shape}.")
    n, given = margins.shape[-1], margins[..., 0].size
    runs = given if runs is None else runs
    check_count(runs, "runs", given)
    diverged = ~np.isfinite(margins).all(axis=-1) | (
        np.asarray(getattr(run, "diverged_at", -1)) >= 0
    )
    error = np.where(diverged, 1.0, np.mean(margins <= 0, axis=-1))[()]
    if labels is None:
        labels = getattr(run, "labels", None)
    elif hasattr(run, "labels") or np.shape(labels) not in (margins.shape, (n,)):
        raise ValueError(f"labels go with bare margins, and need their shape, {margins.shape}.")
    is_checked = labels is not None
    repeat_counts = np.zeros(()) if independent_rows else _count_repeats(run)
    repeat_count = int(repeat_counts.max())
    reason = _find_violation(run, labels, fitted_on_training, repeat_count, n)
    if not (reason or hasattr(run, "margins") or independent_rows):
        reason = (
            "bare margins do not show whether rows repeat or were sorted. Pass the run, or "
            "independent_rows=True if they are one pass over independent rows"
        )
    if reason:
        return Guarantee(error, None, None, delta, runs, reason, is_checked, repeat_count)
    counted = np.minimum(error + repeat_counts / n, 1)
    guarantee = bound_online_error(counted, n, delta, runs)
    return guarantee._replace(
        online_error=error, order_checked=is_checked, repeated_rows=repeat_count
    )


def bound_online_error(error: Any, n: int, delta: float, runs: int = 1) -> Guarantee:
    """Return the guarantee for the mean `error` of n independent losses in [0, 1]."""
    exponent = LAMBDAS * np.asarray(error)[..., None] + np.log(len(LAMBDAS) * runs / delta) / n
    bound = np.minimum(np.min(np.expm1(-exponent) / np.expm1(-LAMBDAS), axis=-1), 1)
    paper_bound = np.minimum(error + np.sqrt(2 * np.log(runs / delta) / n), 1)
    return Guarantee(error, bound, paper_bound, delta, runs, None, True)


def check_delta(delta: float) -> None:
    """Require a probability of failure."""
    if not 0 < delta < 1:
        raise ValueError(f"delta must lie strictly between 0 and 1; got {delta}.")


def _split_runs(run: Any) -> Iterator[tuple[np.ndarray, ...]]:
    """Yield the labels, the sketch and the initial outputs of each run of a `TrainingRun`."""
    labels, sketches, outputs = map(np.asarray, (run.labels, run.sketch, run.initial_outputs))
    for index in np.ndindex(labels.shape[:-1]):
        yield np.nan_to_num(labels[index]), sketches[index], outputs[index]


def _count_repeats(run: Any) -> np.ndarray:
    """Return how many rows of each run are copies or near-copies of another."""
    if not hasattr(run, "sketch") or np.max(run.epochs) > 1:
        return np.asarray(getattr(run, "repeated_rows", 0))
    counts, known = [], {}
    for labels, sketch, _ in _split_runs(run):
        key = np.sort(sketch[:, 0] + labels).tobytes()  # runs often differ only in their order
        if key not in known:
            known[key] = count_repeated_rows(sketch, labels)
        counts.append(known[key])
    return np.reshape(counts, np.shape(run.labels)[:-1])


def _find_violation(
    run: Any, labels: ArrayLike | None, fitted_on_training: bool | None, repeat_count: int, n: int
) -> str | None:
    """Return the reason to withhold the guarantee, or None."""
    if np.max(getattr(run, "epochs", 1)) > 1:
        return "examples were seen in several epochs"
    if fitted_on_training:
        return "the weights, the step size or the preprocessing was fitted on the training rows"
    nearer = getattr(run, "nearer", None)
    if labels is not None and (
        fault := order_fault(np.asarray(labels), None if nearer is None else np.asarray(nearer))
    ):
        return f"the rows were not in random order ({fault}). Shuffle them and train again"
    if repeat_count > _MAX_REPEATED_FRACTION * n:
        return (
            f"{repeat_count:,} of {n:,} rows repeat another. Train on one of each, or pass "
            "independent_rows=True (--no-groups) if the repeats are independent draws"
        )
    if fitted_on_training is None and hasattr(run, "initial_outputs"):
        indices = select_initial_rows(n)
        for stream, sketch, outputs in _split_runs(run):
            classes = np.maximum(stream[indices], 0).astype(int)  # -1 becomes class 0
            if evidence := find_prior_fit(outputs, classes, sketch[indices], is_aligned=True):
                return evidence
    return None
