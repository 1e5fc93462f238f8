"""The `fitted_on_training` argument: whether a kernel was trained on the labels that it fits."""

import numpy as np

from ntrf_jax.bounds.prior_fit import find_prior_fit, find_prior_regression_fit
from ntrf_jax.data.copies import RowGroups
from ntrf_jax.data.sketch import sketch_rows
from ntrf_jax.kernels.choice import KernelChoice, ModelChoice
from ntrf_jax.learning.ridge import sample_of
from ntrf_jax.models.jacobian import Jacobian
from ntrf_jax.precision import float64
from ntrf_jax.pytrees import Rows, take_rows, tree_bytes

_SAMPLE_SIZE = 512


def explain_trained_kernel(
    fitted_on_training: bool | None,
    choice: KernelChoice,
    rows: Rows,
    targets: np.ndarray,
    groups: RowGroups,
    *,
    measured: bool = False,
) -> str | None:
    """Return why rows that are held out of the fit are not new to the kernel, or None.

    `targets` are one-hot, up to a shift of each column, unless they are `measured`.
    """
    if fitted_on_training:
        return "the kernel was fitted on these rows (fitted_on_training=True)"
    if fitted_on_training is not None or not isinstance(choice, ModelChoice):
        return None
    first_rows = np.unique(groups.indices, return_index=True)[1]
    indices = first_rows[sample_of(len(first_rows), _SAMPLE_SIZE)]
    sample, model = take_rows(rows, indices), choice.model
    with float64():
        derivative = model.derivative(rows, least=np.float64, grouped=False)
        outputs = Jacobian(derivative, sample, tree_bytes(model.trainable)).outputs
    if measured:
        return find_prior_regression_fit(outputs, targets[indices], sketch_rows(sample))
    classes = (targets - targets.min(axis=0))[indices].argmax(axis=1)
    return find_prior_fit(outputs, classes, sketch_rows(sample), is_aligned=False)
