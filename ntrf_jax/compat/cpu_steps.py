"""Two operations that XLA's CPU backend runs up to 60 times slower than it could."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from ntrf_jax.compat.programs import Step, trace, with_host_calls_in_turn
from ntrf_jax.devices import on_cpu

_LARGEST_WINDOW = 27


def apply_step(step: Step, *values: Any) -> list[Any]:
    """Do a step as JAX does, or on a CPU in an equal form that is faster."""
    params = step.params
    if not on_cpu():
        return with_host_calls_in_turn(step, *values)
    if step.name == "conv_general_dilated":
        return [_convolved(step, *values)]
    if step.name == "select_and_scatter_add" and params["select_prim"] is lax.ge_p:
        window = params["window_dimensions"]
        if math.prod(window) <= _LARGEST_WINDOW:
            cotangent, x = values
            return [_unpooled(cotangent, x, window, params["window_strides"], params["padding"])]
    return with_host_calls_in_turn(step, *values)


def with_fast_steps(function: Callable[..., Any], *args: Any) -> Any:
    """Call a function with `apply_step` for its steps, such as those that autodiff adds."""
    traced = trace(function, *args)
    program, constants = traced.program()
    results = program(*jax.tree.leaves(args), *constants, apply=apply_step)
    return jax.tree.unflatten(jax.tree.structure(traced.result), map(jnp.asarray, results))


def _convolved(step: Step, x: jax.Array, weights: jax.Array) -> jax.Array:
    """Put the channels last. XLA does so itself for its fast code, but not inside a loop."""
    inputs, kernel, outputs = step.params["dimension_numbers"]
    space, last = tuple(range(x.ndim - 2)), x.ndim - 1
    images = (0, last, *(axis + 1 for axis in space))
    axes = lax.ConvDimensionNumbers(images, (last, last - 1, *space), images)
    standard = step._replace(params=step.params | {"dimension_numbers": axes})
    x = lax.transpose(x, (inputs[0], *inputs[2:], inputs[1]))
    (result,) = standard(x, lax.transpose(weights, (*kernel[2:], kernel[1], kernel[0])))
    return lax.transpose(result, [images[outputs.index(axis)] for axis in range(x.ndim)])


def _unpooled(
    cotangent: jax.Array,
    x: jax.Array,
    window: tuple[int, ...],
    strides: tuple[int, ...],
    padding: tuple[tuple[int, int], ...],
) -> jax.Array:
    """The backward pass of max pooling: send each window's cotangent to its first largest entry."""
    padded = lax.pad(x, jnp.array(-jnp.inf, x.dtype), [(*pair, 0) for pair in padding])
    spans = [(count - 1) * s + 1 for count, s in zip(cotangent.shape, strides, strict=True)]
    offsets = list(itertools.product(*map(range, window)))
    entries = [
        lax.slice(padded, o, list(map(sum, zip(o, spans, strict=True))), strides) for o in offsets
    ]
    best, winner = entries[0], jnp.zeros(cotangent.shape, x.dtype)
    for number, entry in enumerate(entries[1:], 1):
        best, winner = jnp.maximum(best, entry), jnp.where(entry > best, number, winner)

    # Windows that lie side by side are spread out by a broadcast. Overlapping ones take turns.
    def spread(array: jax.Array) -> jax.Array:
        return jnp.expand_dims(array, range(1, 2 * array.ndim, 2))

    cells = [size for pair in zip((1,) * x.ndim, strides, strict=True) for size in pair]
    parts = []
    for corner in itertools.product(*map(range, (0,) * x.ndim, window, strides)):
        inside = itertools.product(*(range(c, c + s) for c, s in zip(corner, strides, strict=True)))
        numbers = jnp.array([offsets.index(o) if o in offsets else -1 for o in inside], x.dtype)
        part = jnp.where(spread(winner) == numbers.reshape(cells), spread(cotangent), 0)
        part = part.reshape([n * s for n, s in zip(cotangent.shape, strides, strict=True)])
        edges = zip(corner, padding, part.shape, x.shape, strict=True)
        config = [(c - low, size - have - c + low, 0) for c, (low, _), have, size in edges]
        parts.append(lax.pad(part, jnp.zeros((), x.dtype), config))
    return functools.reduce(jnp.add, parts)
