"""A plan's steps, applied to one row's variances and to a pair of rows' covariances.

The NNGP covariance is kept in float64, because a ReLU's slope magnifies its rounding where two
patches are nearly parallel. The tangent kernel and the activations' small terms may be narrower.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from ntrf_jax.kernels.fused.activations import rule_for
from ntrf_jax.kernels.fused.plan import (
    SMOOTH,
    Activation,
    Affine,
    Flatten,
    Normalize,
    Pool,
    Repeat,
    Span,
    Step,
    Steps,
    Sum,
    Window,
)
from ntrf_jax.kernels.fused.windows import convolved, equal_positions, pooled

Sides = tuple[Any, ...]
"""What each step needs to know about one row, with the row's grid on the last axes."""


class Pair(NamedTuple):
    """Two rows' covariances and their tangent kernel, if that is wanted."""

    nngp: jax.Array
    ntk: jax.Array | None

    def each(self, function: Callable[[jax.Array], jax.Array]) -> "Pair":
        return jax.tree.map(function, self)


class Layout:
    """How pairs of positions lie in an array: here on two grids, or on one if they are equal."""

    def __init__(self, grids: int, dtype: Any) -> None:
        self.grids, self.dtype = grids, dtype

    def summed(self, values: jax.Array, window: tuple[Span, ...]) -> jax.Array:
        """Add up a convolution's window."""
        return convolved(values, window, self.grids)

    def masked(self, values: jax.Array) -> jax.Array:
        """Return zeros for the entries that are no pair of positions."""
        return values

    def placed(self, left: Any, right: Any) -> tuple[Any, Any]:
        """Return two rows' sides so that they broadcast with the pairs."""

        def spread(own: jax.Array, before: bool) -> jax.Array:
            ones = (1,) * (own.ndim * (self.grids - 1))
            return own.reshape(own.shape + ones if before else ones + own.shape)

        return (
            jax.tree.map(functools.partial(spread, before=True), left),
            jax.tree.map(functools.partial(spread, before=False), right),
        )


def advanced(steps: Steps, pair: Pair, left: Sides, right: Sides, layout: Layout) -> Pair:
    """Return the pair after the steps."""
    for step, *sides in zip(steps, left, right, strict=True):
        pair = _advanced(step, pair, sides[0], sides[1], layout)
    return pair


def _advanced(step: Step, pair: Pair, left: Any, right: Any, layout: Layout) -> Pair:
    nngp, ntk = pair
    match step:
        case Window(spans):
            return pair.each(lambda values: layout.summed(values, spans))
        case Affine(gain, bias, own_gain, own_bias):
            if ntk is not None:
                ntk = gain * ntk + (own_gain * nngp.astype(ntk.dtype) + own_bias)
            return Pair(gain * nngp + bias, ntk)
        case Activation(layer):
            if layer.name in SMOOTH:  # their formulas need true covariances, even where unused
                nngp = layout.masked(nngp)
            nngp, slope = rule_for(layer).pair(nngp, *layout.placed(left, right), layout.dtype)
            return Pair(nngp, None if ntk is None else slope * ntk)
        case Normalize():
            factor = jnp.multiply(*layout.placed(left, right))
            return pair.each(lambda values: factor.astype(values.dtype) * values)
        case Pool():
            return pair.each(lambda values: pooled(values, step))
        case Flatten():
            return pair.each(lambda values: equal_positions(values, layout.grids).mean())
        case Sum(branches):
            parts = zip(branches, left, right, strict=True)
            return _added([advanced(steps, pair, a, b, layout) for steps, a, b in parts])
        case Repeat(steps):

            def again(pair: Pair, sides: tuple[Sides, Sides]) -> tuple[Pair, None]:
                return advanced(steps, pair, *sides, layout), None

            pair = pair.each(lambda values: jnp.broadcast_to(values, nngp.shape))
            return lax.scan(again, pair, (left, right), step.count)[0]


def _added(parts: list[Any]) -> Any:
    return jax.tree.map(lambda *each: functools.reduce(jnp.add, each), *parts)


class Own(NamedTuple):
    """A row's variances, and its pair with itself, without which pooling leaves them unknown."""

    variances: Any
    pair: Pair | None


def sides_of(steps: Steps, own: Own, dtype: Any) -> tuple[Own, Sides]:
    """Follow one row through the steps, and return what each needs of it."""
    sides = []
    for step in steps:
        own, side = _side_of(step, own, dtype)
        sides.append(side)
    return own, tuple(sides)


def _side_of(step: Step, own: Own, dtype: Any) -> tuple[Own, Any]:
    (variances, pair), side = own, None
    match step:
        case Sum(branches):
            ends, sides = zip(*(sides_of(steps, own, dtype) for steps in branches), strict=True)
            return _added(list(ends)), sides
        case Repeat(steps, count):
            return lax.scan(lambda own, _: sides_of(steps, own, dtype), own, None, count)
        case Activation(layer):
            rule = rule_for(layer)
            side, variances = rule.sided(variances, dtype), rule.variance(variances)
        case Normalize(eps):
            side, variances = lax.rsqrt(variances + eps), variances / (variances + eps)
        case Pool():
            variances = None
        case Window() | Affine() | Flatten() if variances is not None:
            variances = _advanced(step, Pair(variances, None), None, None, Layout(1, dtype)).nngp
    if pair is not None:
        pair = _advanced(step, pair, side, side, Layout(2, dtype))
        if isinstance(step, Pool):
            variances = equal_positions(pair.nngp, 2)
    return Own(variances, pair), side
