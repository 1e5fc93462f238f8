"""Probabilities and intervals, calibrated on leave-one-out values."""

from typing import NamedTuple

import numpy as np
from scipy.special import ndtri, softmax, stdtrit

from ntrf_jax.learning.examples import LeftOut
from ntrf_jax.learning.held_out import HeldOut

# Grids, on which weights and copies give exactly the same result.
_SHARPNESSES = np.geomspace(0.1, 300, 71)
_LINEAR_SHARES = np.array([0, 0.001, 0.003, 0.01, 0.03, 0.1, 0.2, 0.3, 0.5, 0.7, 0.9, 1])
_UNIFORM_SHARES = np.array([1e-4, 0.001, 0.003, 0.01, 0.03, 0.1, 0.2, 0.4, 0.7])
# The mean and deviation of log(sharpness) beforehand. Separable classes would make it infinite.
_USUAL_SHARPNESS = np.log(8), 1.0

_NOISE_RATIOS = np.geomspace(1e-10, 1e4, 57)
# The gain in log-likelihood for which the noise may differ from what the ridge implies.
_CLEAR_GAIN = 3.0
# Intervals are Gaussian, unless they would then cover less or more of the residuals than this.
_COVERAGE = 0.93, 0.965


class Probabilities(NamedTuple):
    """A mixture of the scores' softmax, positive parts and a constant, which keeps their order."""

    sharpness: float
    linear: float
    uniform: float

    @staticmethod
    def fit(scores: np.ndarray, given: np.ndarray, draws: np.ndarray) -> "Probabilities":
        """Return the likeliest mixture for leave-one-out scores, shape (n, classes)."""
        distinct, places = np.unique(np.c_[given, scores], axis=0, return_inverse=True)
        scores, given, draws = (
            distinct[:, 1:],
            distinct[:, 0].astype(int),
            np.bincount(places, draws),
        )
        rows, count = np.arange(len(given)), scores.shape[1]
        linear, uniform = _LINEAR_SHARES[:, None, None], _UNIFORM_SHARES[:, None]
        plain = _positive_parts(scores)[rows, given]

        def likelihoods(sharpness: float) -> np.ndarray:
            sharp = softmax(sharpness * scores, axis=1)[rows, given]
            chances = _mixed(sharp, plain, linear, uniform, count)
            unusual = (np.log(sharpness) - _USUAL_SHARPNESS[0]) / _USUAL_SHARPNESS[1]
            # One imagined row with a random label keeps small samples from claiming certainty.
            imagined = np.log(uniform[:, 0]) * (1 - 1 / count)
            return np.log(chances) @ draws - unusual**2 / 2 + imagined

        table = np.array([likelihoods(sharpness) for sharpness in _SHARPNESSES])
        i, j, k = np.unravel_index(np.argmax(table >= table.max() - 1e-7), table.shape)
        return Probabilities(*map(float, (_SHARPNESSES[i], _LINEAR_SHARES[j], _UNIFORM_SHARES[k])))

    def __call__(self, scores: np.ndarray) -> np.ndarray:
        sharp, plain = softmax(self.sharpness * scores, axis=1), _positive_parts(scores)
        return _mixed(sharp, plain, self.linear, self.uniform, scores.shape[1])


def _positive_parts(scores: np.ndarray) -> np.ndarray:
    parts = np.maximum(scores, 1e-12)
    return parts / parts.sum(axis=1, keepdims=True)


def _mixed(
    sharp: np.ndarray,
    plain: np.ndarray,
    linear: np.ndarray | float,
    uniform: np.ndarray | float,
    count: int,
) -> np.ndarray:
    return (1 - uniform) * ((1 - linear) * sharp + linear * plain) + uniform / count


def interval_terms(left_out: LeftOut | HeldOut, ridge: float, unit: float) -> np.ndarray:
    """Return, per target, a new value's variance in three terms: shape (3, targets).

    It is the first times the Gaussian-process variance, plus the second. The third stands in for
    that sum where k(x, x) is not known. `ridge` is a share of `unit`, the kernel's mean diagonal.
    """
    examples, squares = left_out.examples, left_out.residuals() ** 2
    weights, groups, n = examples.evidence, examples.groups, len(squares)
    if isinstance(left_out, LeftOut):
        # Repeats show the noise alone. Leaving their whole group out shows the signal's size.
        repeated = examples.shares[groups.kept] < 1
        all_variances = np.r_[left_out.variances(), left_out.group_variances()[repeated]]
        noise_shares = np.r_[np.ones(n), 1 / np.bincount(groups.of_row, examples.draws)[repeated]]
        all_weights = np.r_[weights, np.ones(repeated.sum())]
        group_residuals = (left_out.coefficients / left_out.inverse[:, None])[repeated]
        all_squares = np.r_[squares, group_residuals**2]
    elif left_out.row_variances is None:
        overall = [_covering_variance(column, weights) for column in squares.T]
        return np.outer([0, 1, 1], overall)
    else:
        all_variances, noise_shares = left_out.row_variances, np.ones(n)
        all_weights, all_squares = weights, squares
    ratios = unit * np.r_[ridge * weights.sum() / examples.weights.sum(), _NOISE_RATIOS]
    shapes = np.maximum(all_variances + ratios[:, None] * noise_shares, 1e-16 * unit)
    scales = (all_weights / shapes) @ all_squares / all_weights.sum()
    costs = all_weights.sum() * np.log(scales + 1e-300) + (np.log(shapes) @ all_weights)[:, None]
    costs[0] -= 2 * _CLEAR_GAIN
    terms = []
    for best, column in zip(costs.argmin(axis=0), squares.T, strict=True):
        amplitude = _covering_variance(column / shapes[best, :n], weights)
        terms.append([amplitude, amplitude * ratios[best], _covering_variance(column, weights)])
    return np.array(terms).T


def _covering_variance(squares: np.ndarray, weights: np.ndarray) -> float:
    """Return the variance at which ±1.96 deviations cover about 95% of new residuals."""
    count = weights.sum()
    levels = np.minimum(np.array(_COVERAGE) * (1 + 1 / count), 1)
    least, most = np.quantile(squares, levels, weights=weights, method="inverted_cdf")
    gaussian = np.average(squares, weights=weights) * stdtrit(count, 0.975) ** 2
    return float(np.clip(gaussian, least, most if levels[1] < 1 else np.inf) / ndtri(0.975) ** 2)
