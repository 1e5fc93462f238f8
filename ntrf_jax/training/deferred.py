"""The updates of a block of SGD steps, found without writing to the weights.

Each update has rank one. Within a block the current weights are therefore the block's first
weights plus a few outer products, which are applied later in one matrix product.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from ntrf_jax.compat.xla import cross_product, matmul
from ntrf_jax.models.blocks import RankOne, gram_sum
from ntrf_jax.models.linearized import linearized_output
from ntrf_jax.models.network import Params, layer_factors, output_scale

Factors = tuple[Params, Params]
Carry = tuple[Factors, Factors, jax.Array]

# Up to this many entries, dividing a product between threads gains nothing.
_LARGEST_UNDIVIDED = 400**2


class Updates(NamedTuple):
    """Step j adds outer(left[l][j], right[l][j]) to layer l."""

    left: Params
    right: Params

    @staticmethod
    def none(weights: Params, size: int) -> "Updates":
        """Return `size` steps that change nothing."""
        sides = ([jnp.zeros((size, w.shape[axis]), w.dtype) for w in weights] for axis in (0, 1))
        return Updates(*map(tuple, sides))

    def applied(self, weights: Params, count: jax.Array | None = None) -> Params:
        """Return the weights after all the steps, or after the first `count`."""
        factors = self
        if count is not None:
            taken = jnp.arange(len(self.left[0]), dtype=count.dtype)[:, None] < count
            factors = jax.tree.map(lambda array: jnp.where(taken, array, 0), self)
        return tuple(w + cross_product(u, v) for w, u, v in zip(weights, *factors, strict=True))


class _Matrix(NamedTuple):
    """A layer's weights as one or two bands of rows, with a zero row if they do not divide."""

    bands: jax.Array
    rows: int

    @staticmethod
    def of(w: jax.Array) -> "_Matrix":
        # XLA's CPU threads would share b W by columns, at half the memory rate of whole rows.
        count = 2 if w.size > _LARGEST_UNDIVIDED else 1
        padded = jnp.pad(w, ((0, -len(w) % count), (0, 0)))
        return _Matrix(padded.reshape(count, -1, w.shape[1]), len(w))

    def forward(self, h: jax.Array) -> jax.Array:
        return matmul(self.bands.reshape(-1, len(h)), h)[: self.rows]

    def backward(self, b: jax.Array) -> jax.Array:
        count, height, _ = self.bands.shape
        if count == 1:
            return matmul(b, self.bands[0])
        parts = jnp.pad(b, (0, count * height - self.rows)).reshape(count, 1, height)
        return matmul(parts, self.bands).sum(axis=(0, 1))


def gain_of(rate: ArrayLike, y: jax.Array, output: jax.Array) -> jax.Array:
    """The multiple of b hᵀ that a step adds: -η √m · y ℓ′(y f), with rate = η √m."""
    return y * rate * jax.nn.sigmoid(-y * output)


def network_block(
    start: Params, weights: Params, x: jax.Array, y: jax.Array, rate: jax.Array
) -> tuple[Updates, jax.Array]:
    """Return a block's updates to the network, and its margins. A label 0 changes nothing."""
    size, scale = len(x), output_scale(weights)
    middle = [_Matrix.of(w) for w in weights[1:-1]]
    # The first layer's inputs are known beforehand, so its products are done for the whole block.
    first, gram = matmul(x, weights[0].T), matmul(x, x.T)

    def recorded(factors: Factors, newest: Factors, row: jax.Array) -> Factors:
        return jax.tree.map(
            lambda a, b: lax.dynamic_update_index_in_dim(a, b, row, 0), factors, newest
        )

    def step(carry: Carry, row: tuple[jax.Array, ...]) -> tuple[Carry, tuple[jax.Array, jax.Array]]:
        (factors, newest, top), (previous, first_j, gram_j, label) = carry, row
        # Writing the last step's row before any read lets XLA update the factors in place.
        left, right = factors = recorded(factors, newest, previous)
        hidden = [jax.nn.relu(first_j + matmul(gram_j, left[0]))]
        for w, u, v in zip(middle, left[1:], right, strict=True):
            h = hidden[-1]
            hidden.append(jax.nn.relu(w.forward(h) + matmul(matmul(v, h), u)))
        output = scale * matmul(top, hidden[-1])
        gain = gain_of(rate, label, output)
        back = [jnp.where(hidden[-1] > 0, gain * top, 0)]
        for w, u, v, h in reversed(list(zip(middle, left[1:], right, hidden[:-1], strict=True))):
            b = back[0]
            back.insert(0, jnp.where(h > 0, w.backward(b) + matmul(matmul(u, b), v), 0))
        top_step = gain * hidden[-1]
        return (factors, (tuple(back), tuple(hidden[:-1])), top + top_step), (
            top_step,
            label * output,
        )

    zeros = tuple(jnp.zeros((size, len(w)), x.dtype) for w in weights[:-1])
    empty = zeros, zeros[:-1]
    previous = jnp.roll(jnp.arange(size, dtype=jnp.uint32), 1)
    initial = empty, jax.tree.map(lambda a: a[0], empty), weights[-1][0]
    (factors, newest, _), (top_steps, margins) = lax.scan(step, initial, (previous, first, gram, y))
    left, right = recorded(factors, newest, previous[0])
    return Updates((*left, jnp.ones((size, 1), x.dtype)), (x, *right, top_steps)), margins


def network_probe(
    start: Params, weights: Params, updates: Updates, x: jax.Array, seen: jax.Array
) -> jax.Array:
    """Return f(x_i) at the iterate that has taken the steps marked in seen[i]."""
    for layer, (w, u, v) in enumerate(zip(weights, *updates, strict=True)):
        x = jax.nn.relu(x) if layer else x
        x = matmul(x, w.T) + matmul(jnp.where(seen, matmul(x, v.T), 0), u)
    return output_scale(weights) * x[:, 0]


def linearized_block(
    start: Params, delta: Params, x: jax.Array, y: jax.Array, rate: jax.Array
) -> tuple[Updates, jax.Array]:
    """As `network_block` for the linearized model, whose steps interact through a small kernel."""
    factors = layer_factors(start, x)
    effects = output_scale(start) * gram_sum(factors.blocks(), factors.blocks())
    gains, margins = linearized_steps(linearized_output(factors, delta), effects, y, rate)
    return Updates(tuple(gains[:, None] * b for b in factors.backward), factors.inputs), margins


@jax.jit
def linearized_steps(
    outputs: ArrayLike, effects: ArrayLike, y: ArrayLike, rate: ArrayLike
) -> tuple[jax.Array, jax.Array]:
    """Return each step's gain and margin, if a unit of gain j adds effects[j] to the outputs."""

    def step(outputs: Any, row: tuple[Any, ...]) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
        j, effect, label = row
        gain = gain_of(rate, label, outputs[j])
        return outputs + gain * effect, (gain, label * outputs[j])

    return lax.scan(step, outputs, (jnp.arange(jnp.size(y), dtype=jnp.uint32), effects, y))[1]


def linearized_probe(
    start: Params, delta: Params, updates: Updates, x: jax.Array, seen: jax.Array
) -> jax.Array:
    """As `network_probe` for the linearized model."""
    factors = layer_factors(start, x)
    effects = gram_sum(factors.blocks(), list(map(RankOne, updates.right, updates.left)))
    return linearized_output(factors, delta) + output_scale(start) * jnp.sum(
        jnp.where(seen, effects, 0), axis=1
    )
