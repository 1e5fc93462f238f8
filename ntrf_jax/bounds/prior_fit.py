"""Detect a model whose outputs show that it was trained on the labels at hand."""

import numpy as np
from scipy.linalg import cholesky, solve_triangular
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import pdist, squareform
from scipy.special import bdtr, log_softmax

# As fractions of the error and the loss of always predicting the class frequencies.
_NEGLIGIBLE_ERROR, _SMALL_ERROR, _SMALL_LOSS = 0.04, 0.4, 0.5
_SIGNIFICANCE = 1e-6
# An untrained network also correlates with the labels: the more so, the smoother they are.
_ROUGHNESSES, _MIN_CORRELATIONS = (0.8, 1.0), (0.35, 0.2)
_MIN_Z_SCORE, _RIDGE = 5.0, 0.01

OVERRULE = "If it was not trained on these rows, pass fitted_on_training=False"


def find_prior_fit(
    outputs: np.ndarray, classes: np.ndarray, sketch: np.ndarray, *, is_aligned: bool
) -> str | None:
    """Return the evidence that `outputs` were fitted to `classes`, or None if there is none.

    Args:
        outputs: the model's, shape (n, k). A single output is the logit of class 1.
        classes: each row's class, numbered from 0.
        sketch: the inputs, from `sketch_rows`.
        is_aligned: whether output j is known to belong to class j.
    """
    outputs, counts = np.asarray(outputs, float), np.bincount(classes)
    if outputs.shape[1] == 1:
        outputs = np.c_[-outputs, outputs] / 2
    n, frequencies = len(classes), counts[counts > 0] / len(classes)
    if len(frequencies) < 2 or len(counts) > outputs.shape[1] or not np.isfinite(outputs).all():
        return None
    targets = np.eye(len(counts))[classes]
    if not is_aligned:
        covariances = targets.T @ (outputs - outputs.mean(axis=0))
        outputs = outputs[:, linear_sum_assignment(covariances, maximize=True)[1]]
    mistake_count = np.count_nonzero(outputs.argmax(axis=1) != classes)
    baseline = 1 - frequencies.max()
    loss = -log_softmax(outputs, axis=1)[np.arange(n), classes].mean()
    is_confident = loss <= _SMALL_LOSS * -(frequencies @ np.log(frequencies))
    max_error = baseline * (_SMALL_ERROR if is_confident else _NEGLIGIBLE_ERROR)
    is_accurate = (
        mistake_count <= max_error * n and bdtr(mistake_count, n, baseline) <= _SIGNIFICANCE
    )
    centred = [a - a.mean(axis=1, keepdims=True) for a in (outputs[:, : len(counts)], targets)]
    if is_accurate or _correlates_in_detail(centred[0], centred[1], sketch):
        return (
            f"the model already knows these labels: it predicts {1 - mistake_count / n:.0%} of "
            f"{n:,} of them. {OVERRULE}"
        )
    return None


def find_prior_regression_fit(
    outputs: np.ndarray, targets: np.ndarray, sketch: np.ndarray
) -> str | None:
    """Return the evidence that `outputs` were fitted to the measurements `targets`, or None."""
    if outputs.shape != targets.shape or not np.isfinite(outputs).all():
        return None
    if _correlates_in_detail(np.asarray(outputs, float), targets, sketch):
        return f"the model's outputs already follow the detail of these targets. {OVERRULE}"
    return None


def _correlates_in_detail(outputs: np.ndarray, targets: np.ndarray, sketch: np.ndarray) -> bool:
    """Whether `outputs` and `targets` correlate in the norm of a Laplace kernel on `sketch`.

    That norm gives little weight to what nearby rows have in common.
    """
    if (n := len(targets)) <= _MIN_Z_SCORE**2:
        return False
    distances = pdist(np.nan_to_num(np.asarray(sketch, float), posinf=0, neginf=0))
    kernel = np.exp(-squareform(distances) / (np.median(distances) or 1))
    factor = cholesky(kernel + _RIDGE * np.eye(len(kernel)), lower=True)

    def whiten_columns(values: np.ndarray) -> np.ndarray:
        return solve_triangular(factor, values - values.mean(axis=0), lower=True).ravel()

    first, second = whiten_columns(outputs), whiten_columns(targets)
    shuffled = whiten_columns(np.random.default_rng(0).permutation(targets))
    roughness = second @ second / (shuffled @ shuffled or 1)
    threshold = max(np.interp(roughness, _ROUGHNESSES, _MIN_CORRELATIONS), _MIN_Z_SCORE / n**0.5)
    return bool(first @ second > threshold * np.linalg.norm(first) * np.linalg.norm(second))
