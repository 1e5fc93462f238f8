"""How probable it is that each label is wrong, from leave-one-out scores.

The true class follows a softmax of the scores, and the given label follows from the true class by a
matrix of flip rates. Both are fitted to the given labels by expectation maximization.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize
from scipy.special import softmax

# Flipped labels and overlapping classes look much alike, and a prior on the logarithm of the
# softmax's sharpness decides. Its mean rises between these with the share of labels explained.
_SHARPNESS, _SHARPNESS_DEVIATION = (1.7, 3.1), 0.4
# Flip rates are drawn towards one common rate as strongly as by this many rows a class.
_COMMON_ROWS = 300
_ROUNDS = 12
# Below this recall the features do not show a class, and its rows would be blamed for that alone.
_LEAST_RECALL = 0.3
# Below this share of the labels' entropy, or this many nats in all, no row can be judged.
_LEAST_EXPLAINED, _LEAST_EVIDENCE = 0.05, 3.0


class LabelNoise(NamedTuple):
    """The fitted model's findings.

    Attributes:
        probability: per row, that its label is wrong. NaN if the labels are near random.
        explained: the share of the labels' entropy that the scores explain.
        unrecognized: a mask of the classes whose rows get only the other classes' mean probability.
    """

    probability: np.ndarray
    explained: float
    unrecognized: np.ndarray


def label_noise(
    scores: np.ndarray, given: np.ndarray, rescore: Callable[[np.ndarray], np.ndarray]
) -> LabelNoise:
    """Fit the model to scores of shape (n, classes) and the given classes' indices.

    `rescore` returns the scores for other targets. With the true classes' probabilities as targets
    they are cleaner, but each row's label has reached its own, so they prove nothing explained.
    """
    n, sizes = len(given), np.bincount(given)
    joint = _fitted_joint(scores, given, np.interp(0.2, (0, 1), _SHARPNESS))
    entropy = -np.log(sizes[given] / n).sum()
    evidence = max(0.0, entropy + np.log(joint.sum(axis=1)).sum())
    truth = joint / joint.sum(axis=1, keepdims=True)
    # Leaving a row out tilts its scores against its own label, which explains nothing.
    if truth[np.arange(n), given].mean() <= truth.mean(axis=0) @ sizes / n:
        evidence = 0.0
    unrecognized = np.bincount(given, scores.argmax(axis=1) == given) < _LEAST_RECALL * sizes
    explained, blind = float(evidence / entropy), unrecognized[given]
    if blind.all() or evidence < max(_LEAST_EXPLAINED * entropy, _LEAST_EVIDENCE):
        return LabelNoise(np.full(n, np.nan), explained, unrecognized)
    truth[blind] = np.eye(len(sizes))[given[blind]]
    cleaner = rescore(truth - 1 / len(sizes))
    joint = _fitted_joint(cleaner, given, np.interp(explained, (0, 1), _SHARPNESS))
    probability = 1 - joint[np.arange(n), given] / joint.sum(axis=1)
    probability[blind] = min(probability[~blind].mean(), 0.5)
    return LabelNoise(probability, explained, unrecognized)


def _fitted_joint(scores: np.ndarray, given: np.ndarray, usual: float) -> np.ndarray:
    """Return the chance of each true class together with the given label, shape (n, classes)."""
    (n, count), deviation = scores.shape, _SHARPNESS_DEVIATION
    scores = scores - scores.mean(axis=0)
    scores /= scores.std() * count**0.5 or 1
    offsets, same = np.log(np.bincount(given) / n), np.eye(count)
    flips = 0.9 * same + 0.1 / count  # by given label, then true class

    def truth(point: np.ndarray) -> np.ndarray:
        return softmax(np.exp(point[0]) * scores + point[1:] + offsets, axis=1)

    def loss(point: np.ndarray) -> tuple[float, np.ndarray]:
        prior, unusual = truth(point), (point[0] - usual) / deviation
        joint = prior * flips[given]
        chances = joint.sum(axis=1, keepdims=True)
        slopes = prior - joint / chances
        value = -np.log(chances).sum() + (unusual**2 + point[1:] @ point[1:]) / 2
        by_sharpness = np.exp(point[0]) * np.sum(slopes * scores) + unusual / deviation
        return value, np.r_[by_sharpness, slopes.sum(axis=0) + point[1:]]

    point, limits = np.r_[usual, np.zeros(count)], [(-5, 8)] + [(-50, 50)] * count
    order, starts = np.argsort(given), np.r_[0, np.cumsum(np.bincount(given))[:-1]]
    for _ in range(_ROUNDS):
        prior = truth(point)
        for _ in range(5):
            joint = prior * flips[given]
            counts = np.add.reduceat((joint / joint.sum(axis=1, keepdims=True))[order], starts)
            rate = max(1 - np.trace(counts) / n, 1e-3 / n)
            counts += _COMMON_ROWS * ((1 - rate) * same + rate * (1 - same) / (count - 1))
            flips = counts / counts.sum(axis=0)
        point = minimize(loss, point, jac=True, bounds=limits, options={"maxiter": 5}).x
    return truth(point) * flips[given]
