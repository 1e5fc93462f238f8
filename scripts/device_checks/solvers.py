"""The bounds, the estimators, the learning curve and the spectrum."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from benchmarks import peers
from benchmarks.accelerated import accelerated_path, paper_as_classifier
from benchmarks.harness import DEPTH, RADII
from jax.scipy.linalg import cho_factor, cho_solve, solve_triangular
from scipy.sparse.linalg import LinearOperator, eigsh

import ntrf_jax as ntrf
from device_checks.check import Check, Size, examples, typical_gap, widened
from device_checks.models import model_and_rows

_RIDGE = 1e-3
_CHOLESKY = "neural-tangents and Cholesky"


def _whitened(ridge: float) -> Callable[..., jax.Array]:
    kernel_fn = peers.analytic_kernel_fn(DEPTH, 784)

    @jax.jit
    def solve(x: jax.Array, y: jax.Array) -> jax.Array:
        kernel = kernel_fn(x)
        shifted = kernel + ridge * kernel[0, 0] * jnp.eye(len(x))
        return solve_triangular(
            jax.lax.linalg.cholesky(shifted, symmetrize_input=False), y, lower=True
        )

    return solve


def complexity(route: Any, size: Size) -> Check:
    (x, labels), whitened = examples(n := size(12_000, 3000, 40)), _whitened(0)

    def direct() -> float:
        return float(jnp.sqrt(jnp.mean(whitened(x, 2.0 * labels - 1) ** 2)))

    return Check(
        f"`ntk_bound`, {route}, n = {n:,}",
        partial(ntrf.ntk_bound, x, 2 * labels - 1, depth=DEPTH, route=route, infimum=False),
        _CHOLESKY,
        [direct],
        lambda found: abs(found.complexity / direct() - 1),
        1e-6 if route == "dense" else 1e-4,
        x64=True,
    )


def regression(size: Size) -> Check:
    n, kernel_fn = size(12_000, 3000, 40), peers.analytic_kernel_fn(DEPTH, 784)
    rows, labels = examples(n + n // 4)
    x, y, new = rows[:n], 1.0 * labels[:n], rows[n:]

    @jax.jit
    def direct(x: Any, y: Any, new: Any) -> jax.Array:
        kernel = kernel_fn(x)
        factor = cho_factor(kernel + _RIDGE * kernel[0, 0] * jnp.eye(n), lower=True)
        return kernel_fn(new, x) @ cho_solve(factor, y - y.mean()) + y.mean()

    model = ntrf.NTKRegressor(DEPTH, ridge=_RIDGE, preprocessing="none")
    return Check(
        f"`NTKRegressor`, {n:,} + {len(new):,} rows",
        lambda: model.fit(x, y).predict(new),
        _CHOLESKY,
        [partial(direct, x, y, new)],
        lambda found: typical_gap(found, direct(x, y, new)),
        1e-5,
        x64=True,
    )


def curve(size: Size) -> Check:
    (x, labels), whitened = examples(n := size(12_000, 3000, 40)), _whitened(_RIDGE)
    y = 2.0 * labels - 1

    def error(found: Any) -> float:
        squares = np.cumsum(whitened(x[found.order], y[found.order]) ** 2)
        return typical_gap(found.complexity, np.sqrt(squares / np.arange(1, n + 1)))

    return Check(
        f"`learning_curve`, n = {n:,}",
        partial(ntrf.learning_curve, x, labels, ridge=_RIDGE, preprocessing="none"),
        _CHOLESKY,
        [partial(whitened, x, y)],
        error,
        1e-4,
        x64=True,
    )


def eigenpairs(size: Size) -> Check:
    x, kernel_fn = examples(n := size(12_000, 3000, 40))[0], peers.analytic_kernel_fn(DEPTH, 784)

    def direct() -> np.ndarray:
        times = partial(jnp.matmul, kernel_fn(x))
        operator = LinearOperator((n, n), lambda v: np.array(times(v)), dtype=float)  # pyright: ignore
        return eigsh(operator, 20, tol=1e-4)[0][::-1]  # pyright: ignore

    return Check(
        f"`spectrum`, top 20, n = {n:,}",
        partial(ntrf.spectrum, x, k=20, depth=DEPTH),
        "neural-tangents and `eigsh`",
        [direct],
        lambda found: float(np.abs(found.values / direct() - 1).max()),
        1e-4,
        x64=True,
    )


def theorem(name: str, size: Size) -> Check:
    """The error is that of the loss at the last radius, found again from the returned weights."""
    n, width = size((12_000, 1024), (1000, 256), (20, 16))
    radii = RADII[: size(8, 6, 2)]
    if name == "paper":
        x, y = examples(n)
        model = ntrf.init_params(jax.random.key(0), 784, width, DEPTH)
        (apply_fn, params), labels = paper_as_classifier(model), 2 * y - 1
        rows, title = jnp.asarray(x), f"m = {width}"
    else:
        apply_fn, params, x, y = model_and_rows(name, n)
        model, labels, rows, title = ntrf.as_model(apply_fn, params), y, x, "MLP"

    def error(found: Any) -> float:
        change = found.weights[-1]
        change = paper_as_classifier(change)[1] if name == "paper" else change
        of_weights = partial(apply_fn, x=widened(x))
        logits = jnp.add(*jax.jvp(of_weights, (widened(params),), (change,)))
        loss = -4 * jax.nn.log_softmax(logits)[np.arange(n), y].mean()
        return float(abs(loss / found.upper[-1] - 1)) if found.certified.all() else np.inf

    return Check(
        f"`ntrf_bound`, {title}, n = {n:,}, {len(radii)} radii",
        partial(ntrf.ntrf_bound, model, x, labels, radii, return_weights=True),
        "accelerated projected gradient, to 1e-2",
        [lambda: list(accelerated_path(apply_fn, params, rows, y, radii, gap=1e-2))],
        error,
        1e-5,
    )


CHECKS: dict[str, Callable[[Size], Check]] = {
    **{f"complexity-{r}": partial(complexity, r) for r in ("dense", "cached", "matrix_free")},
    "regression": regression,
    "curve": curve,
    "spectrum": eigenpairs,
    **{f"theorem-{name}": partial(theorem, name) for name in ("paper", "mlp")},
}
