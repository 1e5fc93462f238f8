"""The bounds and the estimators."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg
import scipy.optimize

import ntrf_jax as ntrf
from benchmarks import peers
from benchmarks.bounds import theorem_row
from benchmarks.harness import Case, Inputs, Row, random_rows
from benchmarks.limits import solve_need
from benchmarks.survey.common import compare, shapes

# Rows, features and depth.
SIZES = ((10, 784, 5), (333, 2, 20), (1501, 784, 5), (5003, 3072, 2))
_RIDGE = 1e-3


def _kernel_rows(n: int, d: int, depth: int) -> Iterator[Row]:
    x, new, kernel_fn = (
        random_rows(n, d),
        random_rows(n // 3, d, 1),
        peers.analytic_kernel_fn(depth, d),
    )
    y, size = np.sign(x[:, 0]), f"n = {n:,}, d = {d:,}, L = {depth}"
    row = partial(compare, need=solve_need(n, d), repeats=2 if n < 5000 else 1, tolerance=1e-4)

    def complexity() -> float:
        return np.sqrt(np.mean(peers.whitened(kernel_fn(x), y) ** 2))

    def infimum() -> float:
        """The dual problem is least squares over α ≥ 0, on the Cholesky factor."""
        upper = scipy.linalg.cholesky(kernel_fn(x), check_finite=False) * y
        target = scipy.linalg.solve_triangular(upper, np.ones(n), trans=1)
        return np.sqrt(scipy.optimize.nnls(upper, target, maxiter=30 * n)[0].sum() / n)

    @jax.jit
    def regression(x: Any, y: Any, new: Any) -> jax.Array:
        kernel = kernel_fn(x)
        factor = jax.scipy.linalg.cho_factor(kernel + _RIDGE * kernel[0, 0] * jnp.eye(n))
        return kernel_fn(new, x) @ jax.scipy.linalg.cho_solve(factor, y - y.mean()) + y.mean()

    bound, peer = partial(ntrf.ntk_bound, x, y, depth=depth), "neural-tangents and Cholesky"
    model = ntrf.NTKRegressor(depth, ridge=_RIDGE, preprocessing="none")
    yield row(f"`ntk_bound`, {size}", lambda: bound(infimum=False).complexity, peer, complexity)
    if n < 5000:
        yield row(
            f"`ntk_bound` with the infimum, {size}",
            lambda: bound().infimum,
            "that and SciPy's `nnls`",
            infimum,
        )
    yield row(
        f"`NTKRegressor`, {size}",
        lambda: model.fit(x, y).predict(new),
        peer,
        partial(regression, x, y, new),
    )


def kernel_solvers(inputs: Inputs) -> Iterator[Row]:
    jax.config.update("jax_enable_x64", True)
    for size in SIZES[: inputs.size(len(SIZES), 1)]:
        yield from _kernel_rows(*size)


def theorem(inputs: Inputs) -> Iterator[Row]:
    for shape in shapes(inputs)[:3]:
        params, x, y = shape.arrays()
        yield theorem_row(f"`ntrf_bound`, 8 radii, {shape}", params, x, y, repeats=1)


CASES: dict[str, Case] = {"solvers": kernel_solvers, "theorem": theorem}
