"""The infinite-width kernels of Definition 3.7 and of stax networks, from neural-tangents."""

import functools
from collections.abc import Callable
from typing import Literal, cast

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from ntrf_jax.checks import check_choice, check_depth, check_unused
from ntrf_jax.compat.neural_tangents import load_neural_tangents
from ntrf_jax.kernels.angles import quarter_tangents
from ntrf_jax.kernels.architecture import function_matrix
from ntrf_jax.kernels.function import KernelFn, Kind
from ntrf_jax.kernels.inputs import kernel_inputs
from ntrf_jax.kernels.table import AngleTable, tabulate
from ntrf_jax.linalg.tiling import assemble
from ntrf_jax.progress import Progress, silent

Method = Literal["table", "neural_tangents"]
Polar = tuple[jax.Array, jax.Array]

# By how much the kernel may magnify a cosine's rounding error, which is up to about 1e-6 or 2e-15.
_STEEPEST = {"float32": 6, "float64": 1e4}


def analytic_ntk(
    x1: ArrayLike,
    x2: ArrayLike | None = None,
    *,
    depth: int | None = None,
    kernel: KernelFn | None = None,
    method: Method = "table",
    progress: Progress = silent,
) -> jax.Array:
    """Return the paper's Θ⁽ᴸ⁾ = (Θ̃⁽ᴸ⁾ + Σ⁽ᴸ⁾)/2, or a stax network's "ntk", shape (n1, n2).

    Args:
        x1: rows of any norm, shape (n1, d), or for a `kernel` whatever its network takes.
        x2: more rows. Leave it out for the exactly symmetric kernel of x1.
        depth: the number L of weight matrices of the paper's network.
        kernel: instead, a `kernel_fn`. `kernel_path` says whether it takes the fused path.
        method: "table" evaluates polynomials fitted to neural-tangents' kernel;
            "neural_tangents" calls that library on every pair.
        progress: called as progress(stage, done, total). Under jit it sees only the tracing.

    >>> float(analytic_ntk(jnp.eye(2), depth=5)[0, 0])
    3.0
    """
    return _analytic(x1, x2, depth, kernel, "ntk", method, progress)


def analytic_nngp(
    x1: ArrayLike,
    x2: ArrayLike | None = None,
    *,
    depth: int | None = None,
    kernel: KernelFn | None = None,
    method: Method = "table",
    progress: Progress = silent,
) -> jax.Array:
    """Return Σ⁽ᴸ⁾, the covariance of the outputs at initialization. See `analytic_ntk`."""
    return _analytic(x1, x2, depth, kernel, "nngp", method, progress)


def paper_kernel_fn(
    depth: int, input_dim: int, kind: Kind = "ntk"
) -> Callable[[jax.Array, jax.Array | None], jax.Array]:
    """Return the paper's kernel as neural-tangents computes it."""
    stax = load_neural_tangents().stax
    first, hidden = (
        stax.serial(stax.Dense(1, W_std=variance**0.5), stax.Relu())
        for variance in (2 * input_dim, 2)
    )
    middle = stax.repeat(hidden, depth - 2)  # a loop, so compile time is the same at any depth
    kernel_fn = stax.serial(first, middle, stax.Dense(1, W_std=1.0))[2]

    def kernel(x1: jax.Array, x2: jax.Array | None) -> jax.Array:
        with jax.default_matmul_precision("highest"):
            if kind == "nngp":
                return kernel_fn(x1, x2, "nngp")
            both = kernel_fn(x1, x2, ("ntk", "nngp"))
            return (both.ntk + both.nngp) / 2

    return kernel


@functools.cache
def paper_tables(depth: int, kind: Kind) -> dict[str, AngleTable]:
    """Return the tables of the paper's kernel, by dtype name."""
    at_zero = (depth + 1) / 2 if kind == "ntk" else 1.0
    return tabulate(paper_kernel_fn(depth, 2, kind), at_zero=at_zero)


def _analytic(
    x1: ArrayLike,
    x2: ArrayLike | None,
    depth: int | None,
    kernel: KernelFn | None,
    kind: Kind,
    method: Method,
    progress: Progress,
) -> jax.Array:
    check_choice(method, "method", ("table", "neural_tangents"))
    if kernel is not None:
        check_unused("your own kernel", depth=(depth, None))
        return function_matrix(kernel, kind, x1, x2, progress, direct=method == "neural_tangents")
    check_depth(depth := cast(int, depth))
    rows, columns = kernel_inputs(x1, x2)
    progress("kernel", 0, 1)
    if method == "neural_tangents":
        values = _direct(rows, columns, depth, kind)
    else:
        values = _tabulated(rows, columns, paper_tables(depth, kind)[rows.dtype.name])
    progress("kernel", 1, 1)
    return values


@functools.partial(jax.jit, static_argnames=("depth", "kind"))
def _direct(x1: jax.Array, x2: jax.Array | None, depth: int, kind: Kind) -> jax.Array:
    return paper_kernel_fn(depth, x1.shape[1], kind)(x1, x2)


@functools.partial(jax.jit, static_argnames="table")
def _tabulated(x1: jax.Array, x2: jax.Array | None, table: AngleTable) -> jax.Array:
    close = max(table.steep_within(_STEEPEST[x1.dtype.name]), 64 * float(jnp.finfo(x1.dtype).eps))

    def tile(a: Polar, b: Polar) -> jax.Array:
        values = table(quarter_tangents(a[0], b[0], close))
        return values * (a[1][:, None] * b[1][None, :])

    columns = None if x2 is None else _polar(x2)
    return assemble(tile, _polar(x1), columns, diagonal=lambda a: table.at_zero * a[1] ** 2)


def _polar(x: jax.Array) -> Polar:
    """Split rows into directions and norms. A zero row has both zero."""
    # Dividing by the largest entry first keeps the squares from overflowing or vanishing.
    largest = jax.lax.stop_gradient(jnp.abs(x).max(axis=1, keepdims=True))
    zero = largest == 0
    scaled = x / jnp.where(zero, 1, largest)
    length = jnp.sqrt(jnp.where(zero, 1, jnp.sum(scaled**2, axis=1, keepdims=True)))
    norm = (largest * length)[:, 0]
    # A norm within rounding of 1 is 1, so unit rows get the exact diagonal.
    rounding = jnp.where(jnp.abs(norm - 1) <= 4 * jnp.finfo(x.dtype).eps, 1 - norm, 0)
    return scaled / length, norm + jax.lax.stop_gradient(rounding)
