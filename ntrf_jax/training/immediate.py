"""SGD steps that write to the weights at once, where putting that off would cost more.

That is so on an accelerator, which pays for each kernel that it launches, and on a CPU for a
network that stays in cache.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from ntrf_jax.compat.xla import matmul
from ntrf_jax.models.network import Params, output_scale
from ntrf_jax.training.deferred import Updates, gain_of

Product = Callable[[jax.Array], jax.Array]

UNROLLED = 8
_MOST_NARROW_WIDTH, _MOST_NARROW_FIRST_LAYER = 384, 2**17


def _step(
    forward: Sequence[Product],
    backward: Sequence[Product],
    top: jax.Array,
    rate: jax.Array,
    row: jax.Array,
    label: jax.Array,
) -> tuple[Updates, jax.Array]:
    """Return one example's update and margin, given the hidden layers' products and W_L."""
    hidden = [row]
    for times in forward:
        hidden.append(jax.nn.relu(times(hidden[-1])))
    output = output_scale([top]) * _row_sums(top, hidden[-1])
    back = [gain_of(rate, label, output)]
    back.insert(0, jnp.where(hidden[-1] > 0, back[0] * top[0], 0))
    for times, h in zip(backward[::-1], hidden[-2:0:-1], strict=True):
        back.insert(0, jnp.where(h > 0, times(back[0]), 0))
    return Updates(tuple(back), tuple(hidden)), label * output[0]


def _plus_outer(w: jax.Array, u: jax.Array, v: jax.Array) -> jax.Array:
    return w + u[:, None] * v[None, :]


def _row_sums(w: jax.Array, h: jax.Array) -> jax.Array:
    return jnp.sum(w * h[None, :], axis=1)


def network_block(
    start: Params, weights: Params, x: jax.Array, y: jax.Array, rate: jax.Array
) -> tuple[Updates, jax.Array]:
    """`deferred.network_block` in one kernel per step, layer and direction.

    XLA fuses a sum along rows with the last step's update of that matrix. The backward pass has a
    transposed copy to that end.
    """

    def step(carry: Any, example: tuple[jax.Array, jax.Array]) -> tuple[Any, Any]:
        layers, flipped, (left, right) = carry
        layers = list(map(_plus_outer, layers, left, right))
        flipped = list(map(_plus_outer, flipped, right[1:], left[1:]))
        products = ([partial(_row_sums, w) for w in side] for side in (layers[:-1], flipped))
        update, margin = _step(*products, layers[-1], rate, *example)  # pyright: ignore
        return (layers, flipped, update), (update.left, update.right[1:], margin)

    nothing = jax.tree.map(lambda a: a[0], Updates.none(weights, 1))
    initial = list(weights), [w.T for w in weights[1:-1]], nothing
    _, (left, right, margins) = lax.scan(step, initial, (x, y), unroll=UNROLLED)
    return Updates(left, (x, *right)), margins


def is_narrow(weights: Params) -> bool:
    """Whether `narrow_pass` is a CPU's fastest form."""
    width = max(map(len, weights))
    return width < _MOST_NARROW_WIDTH and weights[0].size < _MOST_NARROW_FIRST_LAYER


def narrow_pass(
    start: Params, x: jax.Array, y: jax.Array, rate: jax.Array, index: jax.Array
) -> tuple[Params, Params, jax.Array]:
    """Return the weights before step `index`, the last weights, and the margins."""

    def step(carry: tuple[Params, Params], item: tuple[jax.Array, ...]) -> tuple[Any, jax.Array]:
        (flipped, drawn), (*example, is_before_drawn) = carry, item
        forward = [partial(matmul, b=w) for w in flipped[:-1]]
        backward = [partial(matmul, w) for w in flipped[1:-1]]
        update, margin = _step(forward, backward, flipped[-1].T, rate, *example)
        moved = tuple(map(_plus_outer, flipped, update.right, update.left))
        return (moved, lax.cond(is_before_drawn, lambda: moved, lambda: drawn)), margin

    # Inside a further loop, XLA would copy the weights at each step.
    flipped, numbers = tuple(w.T for w in start), jnp.arange(len(x), dtype=index.dtype)
    ends, margins = lax.scan(step, (flipped, flipped), (x, y, numbers + 1 == index))
    last, drawn = jax.tree.map(jnp.transpose, ends)
    return drawn, last, margins
