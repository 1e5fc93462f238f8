"""Compare a PyTorch module's factored gradients with plain autograd on a batch."""

# pyright: reportMissingImports=false

from collections.abc import Mapping

import jax
import jax.core
import numpy as np

from ntrf_jax.compat.xla import QUICK_COMPILATION
from ntrf_jax.linalg.kernel import restarting
from ntrf_jax.models import independence, verification
from ntrf_jax.models.pytorch.derivative import TorchDerivative
from ntrf_jax.models.pytorch.modes import Widening
from ntrf_jax.models.pytorch.tensors import as_tensors
from ntrf_jax.pytrees import Rows

_compute_factored_norms = jax.jit(
    verification.compute_factored_norms, static_argnums=0, compiler_options=QUICK_COMPILATION
)


@restarting
def compare_with_autograd(
    derivative: TorchDerivative, x: Rows, group_of: Mapping[int, int]
) -> frozenset[int]:
    """Return the weights of the groups whose gradients differ on a sample of `x`."""
    runner, probes, mismatched = derivative.runner, independence.probe_rows(x), frozenset[int]()
    sizes = independence.PROBE_ROWS, derivative.output_count
    for coefficients, cotangent in verification.draw_directions(*sizes, derivative.dtype):
        recording = derivative.record_factors(probes, cotangent[None])[1]
        with jax.core.eval_context():  # a caller may be tracing
            actual = _compute_factored_norms(derivative.plan, recording, coefficients)
        with runner.isolate_run():
            inputs, cotangents = as_tensors(
                (probes, np.outer(coefficients, cotangent)), runner.like
            )
            outputs = runner.call(Widening(runner.like.dtype), inputs).reshape(sizes)
            gradients = runner.compute_gradients(outputs, cotangents)
        expected = {weight: gradient.square().sum() for weight, gradient in gradients.items()}
        mismatched |= verification.find_mismatched_weights(
            derivative.plan, actual, expected, group_of, derivative.dtype
        )
    return mismatched
