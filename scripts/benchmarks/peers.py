"""What a user would write without ntrf_jax, in its fastest fair form."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
import optax
import scipy.linalg

import ntrf_jax as ntrf

Model = Callable[[Any, jax.Array], jax.Array]


def analytic_kernel_fn(depth: int, input_dim: int, get: str = "ntk") -> Callable[..., jax.Array]:
    """The paper's kernel from neural-tangents, unrolled and jitted."""
    stax = ntrf.load_neural_tangents().stax
    layers = []
    for variance in [2 * input_dim] + [2] * (depth - 2):
        layers += [stax.Dense(1, W_std=variance**0.5), stax.Relu()]
    kernel_fn = stax.serial(*layers, stax.Dense(1, W_std=1.0))[2]

    @jax.jit
    def kernel(x1: jax.Array, x2: jax.Array | None = None) -> jax.Array:
        with jax.default_matmul_precision("highest"):
            if get == "nngp":
                return kernel_fn(x1, x2, "nngp")
            both = kernel_fn(x1, x2, ("ntk", "nngp"))
        return (both.ntk + both.nngp) / 2

    return kernel


def empirical_kernel_fn(model: Model) -> Model:
    """(params, x) ↦ the empirical NTK by neural-tangents' structured derivatives, jitted."""
    kernel_fn = ntrf.load_neural_tangents().empirical_ntk_fn(
        model, trace_axes=(), vmap_axes=0, implementation=3
    )

    @jax.jit
    def kernel(params: Any, x: jax.Array) -> jax.Array:
        with jax.default_matmul_precision("highest"):
            return kernel_fn(x, None, params)

    return kernel


def whitened(kernel: jax.Array, vectors: np.ndarray) -> np.ndarray:
    """L⁻¹ vectors for the kernel's Cholesky factor L: by SciPy, or on an accelerator by JAX."""
    if jax.default_backend() != "cpu":
        return np.asarray(_whitened_on_device(kernel, vectors))
    lower = scipy.linalg.cholesky(np.asarray(kernel).T, lower=True, check_finite=False)
    return scipy.linalg.solve_triangular(lower, vectors, lower=True, check_finite=False)


@jax.jit
def _whitened_on_device(kernel: jax.Array, vectors: Any) -> jax.Array:
    lower = jax.lax.linalg.cholesky(kernel, symmetrize_input=False)
    return jax.scipy.linalg.solve_triangular(lower, vectors, lower=True)


def network(params: Sequence[jax.Array], x: jax.Array) -> jax.Array:
    """The paper's network on weights stored (out, in)."""
    return transposed_network([w.T for w in params], x)


def transposed_network(params: Sequence[jax.Array], x: jax.Array) -> jax.Array:
    """The same on weights stored (in, out)."""
    # Default precision is full precision on a CPU, and faster there.
    with jax.default_matmul_precision(None if jax.default_backend() == "cpu" else "highest"):
        for w in params[:-1]:
            x = jax.nn.relu(x @ w)
        return len(params[-1]) ** 0.5 * (x @ params[-1])[..., 0]


def layouts(params: Sequence[jax.Array]) -> list[tuple[Model, Any]]:
    """Both ways to store the weights. A peer is timed in each, and the faster counts."""
    return [(network, tuple(params)), (transposed_network, tuple(w.T for w in params))]


def scan_sgd(model: Model, params: Any, x: jax.Array, y: jax.Array, step_size: Any) -> Any:
    """Algorithm 1 as `lax.scan` over `jax.grad` and `optax.sgd`: the last weights and margins."""
    optimizer = optax.sgd(step_size)

    def step(carry: Any, example: tuple[jax.Array, jax.Array]) -> tuple[Any, jax.Array]:
        def loss(weights: Any) -> tuple[jax.Array, jax.Array]:
            margin = example[1] * model(weights, example[0])
            return jax.nn.softplus(-margin), margin

        gradient, margin = jax.grad(loss, has_aux=True)(carry[0])
        updates, state = optimizer.update(gradient, carry[1])
        return (optax.apply_updates(carry[0], updates), state), margin

    (last, _), margins = jax.lax.scan(step, (params, optimizer.init(params)), (x, y))
    return last, margins
