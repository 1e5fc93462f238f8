"""Tests of whether a stream of examples was in random order, as the online guarantee needs."""

import numpy as np
from scipy.special import bdtr, bdtrc, gammaln

# The most often that shuffled streams are rejected, by all the tests together.
FALSE_ALARMS = 1e-4
_TESTS = 5
# MNIST's own file is measurably not shuffled: its labels alternate up to 7% too often, and a row's
# neighbour is the nearer in 53% of cases. These two tests pass anything so mild.
_MOST_ALTERNATION, _MOST_NEARER = 1.25, 0.6
_MAX_PERIOD = 64


def order_fault(labels: np.ndarray, nearer: np.ndarray | None = None) -> str | None:
    """Say how any stream departs from random order, or return None.

    `labels` has shape (..., n). `nearer`, shape (..., 2), is `TrainingRun.nearer`.
    """
    streams = np.nan_to_num(labels.reshape(-1, labels.shape[-1]))
    level = FALSE_ALARMS / (_TESTS * len(streams))
    for stream in streams:
        classes = np.unique(stream)
        tested = classes[-1:] if len(classes) <= 2 else classes  # each against the rest
        for label in tested:
            if fault := _label_fault(stream == label, level / len(tested)):
                return fault
        if fault := _find_cycle(stream, len(classes), level):
            return fault
    for near, far in [] if nearer is None else nearer.reshape(-1, 2).tolist():
        if near > _MOST_NEARER * (near + far) and bdtrc(near - 1, near + far, 0.5) <= level:
            return "each row resembles the next, as if they were sorted or grouped"
    return None


def _label_fault(positive: np.ndarray, level: float) -> str | None:
    n, k = len(positive), int(positive.sum())
    if k in (0, n):
        return "they all have the same label" if n > 1 else None
    runs, expected = 1 + np.count_nonzero(np.diff(positive)), 1 + 2 * k * (n - k) / n
    chances = _run_chances(k, n - k)
    too_few = chances[: runs + 1].sum() <= level
    too_many = runs > _MOST_ALTERNATION * expected and chances[runs:].sum() <= level
    if too_few or too_many:
        return f"the labels form {runs:,} runs, where shuffled ones form about {expected:,.0f}"
    if _drift_chance(positive) <= level:
        return "one stretch has far more of one label than the rest"
    return None


def _find_cycle(labels: np.ndarray, class_count: int, level: float) -> str | None:
    """Describe labels that repeat with a period, or that avoid their predecessor.

    In independent draws, each of some disjoint pairs has equal labels with the same probability.
    """
    n, counts = len(labels), np.unique(labels, return_counts=True)[1]
    probability = np.sum(counts * (counts - 1)) / max(1, n * (n - 1))
    lags = range(1, min(n // 2, max(_MAX_PERIOD, 2 * class_count)) + 1)
    for lag in lags:
        blocks = labels[: n - n % (2 * lag)].reshape(-1, 2, lag)
        pair_count, equal_count = blocks[:, 0].size, np.count_nonzero(blocks[:, 0] == blocks[:, 1])
        is_high = equal_count >= pair_count * (1 + probability) / 2
        if is_high and bdtrc(equal_count - 1, pair_count, probability) <= level / 2 / len(lags):
            return f"the labels repeat with a period of {lag}"
        is_low = lag == 1 and equal_count <= pair_count * probability / 2
        if is_low and bdtr(equal_count, pair_count, probability) <= level / 2:
            return "successive labels are too seldom equal, as if the classes took turns"
    return None


def _log_choose(n: np.ndarray | int, k: np.ndarray | int) -> np.ndarray:
    return gammaln(n + 1) - gammaln(k + 1) - gammaln(n - k + 1)


def _run_chances(a: int, b: int) -> np.ndarray:
    """Return, by r, the chance that a shuffle of a and b equal labels has r runs."""
    runs = np.arange(2, 2 * min(a, b) + 2)
    more, fewer, total = (runs - 1) // 2, runs // 2 - 1, _log_choose(a + b, a)
    chances = sum(
        np.exp(_log_choose(p - 1, more) + _log_choose(q - 1, fewer) - total)
        for p, q in ((a, b), (b, a))
    )
    return np.r_[0, 0, chances]


def _drift_chance(positive: np.ndarray) -> float:
    """Bound the chance that a shuffle has so lopsided a stretch, of 8, 16, 32, … rows."""
    n, k, totals = len(positive), int(positive.sum()), np.r_[0, np.cumsum(positive)]
    lengths, least = 2 ** np.arange(3, int(np.log2(n)) + 1), 1.0
    for length in lengths[lengths < n].tolist():
        starts = np.r_[0 : n - length : length // 4, n - length]
        found = totals[starts + length] - totals[starts]
        counts = np.arange(max(0, length - (n - k)), min(k, length) + 1)
        chances = np.exp(
            _log_choose(k, counts) + _log_choose(n - k, length - counts) - _log_choose(n, length)
        )
        tail = min(chances[counts <= found.min()].sum(), chances[counts >= found.max()].sum())
        least = min(least, 2 * len(starts) * len(lengths) * tail)
    return least
