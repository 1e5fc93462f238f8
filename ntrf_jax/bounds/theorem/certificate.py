"""Lower and upper values for min Σ_i ℓ(z_i) over the NTRF class, by weak duality."""

from typing import Any, NamedTuple

import numpy as np
from scipy.special import entr

from ntrf_jax.bounds.theorem.features import Change, Features
from ntrf_jax.losses import Loss

RELATIVE_GAP, ABSOLUTE_GAP = 1e-4, 1e-6


class Certificate(NamedTuple):
    """Bounds on the least total loss, the change that attains the upper one, and ‖Σ a φ_g‖."""

    lower: float
    upper: float
    change: Any  # a Change of the features' own kind
    slopes: np.ndarray

    def is_closed(self, n: int) -> bool:
        """Whether the two are close enough to count as certified."""
        return self.upper - self.lower <= allowed_gap(self.upper, n)


def allowed_gap(upper: float, n: int) -> float:
    """Return the gap in total loss at which (4/n) Σ ℓ counts as certified."""
    return max(RELATIVE_GAP * upper / (1 + RELATIVE_GAP), ABSOLUTE_GAP * n / 4)


def total_loss(features: Features, change: Change) -> float:
    """Return Σ ℓ after a change."""
    return float(Loss.value(features.offset + change.margins).sum())


def as_chances(numbers: np.ndarray) -> np.ndarray:
    """Return numbers nearby that are not negative, and add up to at most 1 in each row."""
    positive = np.maximum(numbers, 0)
    return positive / np.maximum(positive.sum(axis=1, keepdims=True), 1)


def dual_value(chances: np.ndarray, offset: np.ndarray, penalty: float) -> float:
    """Return Σ entropy - Σ a c - penalty for the rivals' chances a, or the trivial bound 0."""
    entropy = entr(chances).sum() + entr(np.maximum(1 - chances.sum(axis=1), 0)).sum()
    return max(0.0, float(entropy - np.sum(chances * offset)) - penalty)


def certify(
    features: Features, radii: np.ndarray, primal: Change, numbers: np.ndarray, allowed: float
) -> Certificate:
    """Bracket the infimum from any point and any dual numbers, for a gap of about `allowed`."""
    chances = as_chances(numbers)
    feasible, norms = features.fresh(radii, primal, chances, 0.1 * allowed)
    upper = total_loss(features, feasible)
    lower = dual_value(chances, features.offset, float(radii @ norms))
    return Certificate(min(lower, upper), upper, feasible, norms)
