"""The paper's ReLU network, f(x) = √m · W_L σ(W_{L-1} … σ(W_1 x)), and its layer factors."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from ntrf_jax.checks import check_count, check_depth, check_matrix_shape
from ntrf_jax.compat.xla import matmul, row_products
from ntrf_jax.memory import WORTH_CHECKING, require_memory
from ntrf_jax.models.blocks import RankOne
from ntrf_jax.precision import as_floats, unlisted

Params = tuple[jax.Array, ...]
ParamsLike = Sequence[ArrayLike]


class LayerFactors(NamedTuple):
    """Rank-one gradients: ∇_{W_l} f(x_i) = √m · outer(backward[l][i], inputs[l][i]).

    Attributes:
        output: f(x), shape (n,).
        inputs: h_0 … h_{L-1}, each of shape (n, columns of W_l).
        backward: b_1 … b_L, each of shape (n, rows of W_l).
    """

    output: jax.Array
    inputs: tuple[jax.Array, ...]
    backward: tuple[jax.Array, ...]

    def blocks(self) -> tuple[RankOne, ...]:
        """Return each layer's gradients of f/√m."""
        return tuple(map(RankOne, self.inputs, self.backward))


def layer_shapes(input_dim: int, width: int, depth: int) -> list[tuple[int, ...]]:
    """Return the shapes of W_1 … W_L."""
    check_count(input_dim, "input_dim")
    check_count(width, "width")
    check_depth(depth)
    return [(width, input_dim), *[(width, width)] * (depth - 2), (1, width)]


def weight_count(input_dim: int, width: int, depth: int) -> int:
    """Return the number of weights in all the layers."""
    return sum(a * b for a, b in layer_shapes(input_dim, width, depth))


def init_params(
    key: jax.Array, input_dim: int, width: int, depth: int, *, dtype: DTypeLike = jnp.float32
) -> Params:
    """Draw W_1 (m×d), the middle layers (m×m) and W_L (1×m) as in Algorithm 1.

    Entries are N(0, 2/m), and N(0, 1/m) in the last layer. They are drawn in float32 and then
    converted to `dtype`, so a key gives the same network at any precision.

    >>> [w.shape for w in init_params(jax.random.key(0), input_dim=3, width=8, depth=3)]
    [(8, 3), (8, 8), (1, 8)]
    """
    shapes = layer_shapes(input_dim, width, depth)
    size = jnp.dtype(dtype).itemsize * weight_count(input_dim, width, depth)
    if size > WORTH_CHECKING:
        require_memory(2 * size, f"A network of width {width:,}", "Use a narrower one.")
    variances = [2 / width] * (depth - 1) + [1 / width]
    layers = zip(jax.random.split(key, depth), shapes, variances, strict=True)
    return tuple(_draw_layer(*layer, jnp.dtype(dtype)) for layer in layers)


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def _draw_layer(
    key: jax.Array, shape: tuple[int, ...], variance: float, dtype: DTypeLike
) -> jax.Array:
    # The scale would otherwise be folded into the sampler's constants, and change the last bit.
    draw = jax.lax.optimization_barrier(jax.random.normal(key, shape, jnp.float32))
    return (draw * variance**0.5).astype(dtype)


def check_network(params: ParamsLike, input_shape: tuple[int, ...]) -> None:
    """Require weight matrices that chain from the rows of x to one output."""
    check_matrix_shape(input_shape)
    check_depth(len(params))
    size = input_shape[1]
    for layer, shape in enumerate(map(jnp.shape, params)):
        if len(shape) != 2 or shape[1] != size:
            source = f"params[{layer - 1}] gives" if layer else "x has"
            raise ValueError(
                f"params[{layer}] has shape {shape}, but {source} {size} features. "
                "Weights have shape (outputs, inputs), as init_params returns them."
            )
        size = shape[0]
    if size != 1:
        raise ValueError(f"The last layer must have shape (1, width); it has {size} rows.")


def network_inputs(params: ParamsLike, x: ArrayLike) -> tuple[Params, jax.Array]:
    """Check shapes, and return the weights and rows in one floating dtype."""
    rows, *weights = as_floats(x, *params)
    check_network(weights, rows.shape)
    return tuple(weights), rows


def output_scale(params: ParamsLike) -> float:
    """Return √m."""
    return jnp.shape(params[-1])[-1] ** 0.5


def layer_factors(params: ParamsLike, x: ArrayLike) -> LayerFactors:
    """Return the output and both factors of every layer's gradient, for x of shape (n, d)."""
    return _factors(params, unlisted(x))


def forward(params: ParamsLike, x: ArrayLike) -> jax.Array:
    """Return f(x), shape (n,), for x of shape (n, d)."""
    return _output(params, unlisted(x))


@jax.jit
def _factors(params: ParamsLike, x: ArrayLike) -> LayerFactors:
    weights, rows = network_inputs(params, x)
    inputs = [rows]
    for w in weights[:-1]:
        inputs.append(jax.nn.relu(row_products(inputs[-1], w)))
    backward = [jnp.ones((len(rows), 1), rows.dtype)]
    for w, hidden in zip(weights[:0:-1], inputs[:0:-1], strict=True):
        backward.append(jnp.where(hidden > 0, matmul(backward[-1], w), 0))
    output = output_scale(weights) * jnp.sum(inputs[-1] * weights[-1], axis=1)
    return LayerFactors(output, tuple(inputs), tuple(reversed(backward)))


@jax.jit
def _output(params: ParamsLike, x: ArrayLike) -> jax.Array:
    return _factors(params, x).output  # jit drops the unused backward pass
