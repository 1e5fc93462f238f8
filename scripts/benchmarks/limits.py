"""The machine's rate of matrix products, and the share of it that a timing reaches."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.harness import Timing, timed


@functools.cache
def product_rate(dtype: str) -> float:
    """The most operations per second of a square product at full precision, in XLA or NumPy."""
    on_cpu, rates = jax.default_backend() == "cpu", []
    product = jax.jit(functools.partial(jnp.matmul, precision="highest"))
    for size in (1024, 2048) if on_cpu else (8192,):
        with jax.enable_x64(dtype == "float64"):
            a, b = jax.random.normal(jax.random.key(0), (2, size, size), dtype)
            rates.append(2 * size**3 / timed(product, a, b).best)
    if on_cpu:  # last, since the threads of BLAS spin on for a while
        rates.append(2 * 2048**3 / timed(np.matmul, *np.ones((2, 2048, 2048), dtype)).best)
    return max(rates)


def describe_limits() -> str:
    """Name both rates."""
    narrow, wide = (product_rate(dtype) / 1e9 for dtype in ("float32", "float64"))
    return f"products {narrow:,.0f} GFLOP/s in float32 and {wide:,.0f} in float64"


class Need(NamedTuple):
    """The operations of matrix products that a result needs.

    Memory sets no such limit, since how much of it stays in cache is unknown.
    """

    operations: float
    dtype: str = "float32"

    def share(self, timing: Timing) -> str:
        """Return the time that they must take, as a share of the time taken."""
        return f"{self.operations / product_rate(self.dtype) / timing.best:.0%}"


def analytic_need(n1: int, n2: int | None, d: int, dtype: str) -> Need:
    """One triangle of inner products, or all of them if there are n2 columns."""
    return Need(d * n1 * (2 * n2 if n2 else n1), dtype)


def pass_operations(params: Sequence[Any], n: int) -> tuple[float, float]:
    """Operations of the forward and of the backward pass over n rows."""
    return 2 * n * sum(w.size for w in params), 2 * n * sum(w.size for w in params[1:])


def empirical_need(params: Sequence[Any], n: int, dtype: str) -> Need:
    """Both passes, and one triangle of each factor's inner products."""
    operations = sum(pass_operations(params, n)) + n * n * sum(sum(w.shape) for w in params)
    return Need(operations, dtype)


def sgd_need(params: Sequence[Any], n: int, linearized: bool = False) -> Need:
    """Both passes and the update of each step, and for a linearization its change of output."""
    forward, backward = pass_operations(params, n)
    return Need((2 + linearized) * forward + backward, params[0].dtype.name)


def solve_need(n: int, d: int, factorizations: int = 1) -> Need:
    """One triangle in float64, and factorizations at the float32 rate."""
    slower = product_rate("float32") / product_rate("float64")
    return Need(slower * d * n * n + factorizations * n**3 / 3)
