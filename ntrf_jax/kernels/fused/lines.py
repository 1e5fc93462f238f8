"""A pair of rows, one displacement at a time.

A convolution adds only covariances of positions with the same displacement. With each grid laid
out as a line, with gaps for the padding, a displacement is an offset and a window a few shifts. The
whole state then stays in the fastest cache, and every loop is a plain vector loop.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ntrf_jax.kernels.fused.plan import Plan, Span
from ntrf_jax.kernels.fused.steps import Layout, Pair, Sides, advanced

# Up to this many channels are multiplied one by one, which fuses with what follows.
_FEW_CHANNELS = 4


class Row(NamedTuple):
    """An embedded row: its channels and the first steps' sides as lines, and the other sides."""

    channels: jax.Array
    head: Sides
    tail: Sides


class Line:
    """Where a plan's positions lie."""

    def __init__(self, plan: Plan) -> None:
        self.grid, self.gaps = plan.grid, plan.gaps
        self.sizes = tuple(map(sum, zip(self.grid, self.gaps, strict=True)))
        self.period = math.prod(self.sizes)
        self.strides = [math.prod(self.sizes[axis + 1 :]) for axis in range(len(self.sizes))]
        self.length = self.grid[0] * self.strides[0]  # the last gap is needed only to go round
        self.places = np.ravel_multi_index(np.indices(self.grid), self.sizes)
        self.is_real = np.isin(np.arange(self.period), self.places)

    def laid_out(self, values: jax.Array) -> jax.Array:
        """Return values on a grid as a line, with zeros in the gaps."""
        leading = values.shape[: -len(self.grid)]
        widths = [(0, 0)] * len(leading) + [(0, gap) for gap in self.gaps]
        return jnp.pad(values, widths).reshape(*leading, -1)

    def gridded(self, values: jax.Array) -> jax.Array:
        """Undo `laid_out`, for the first `length` entries."""
        return values.reshape(-1, *self.sizes[1:])[tuple(map(slice, self.grid))]


class _Displaced(Layout):
    """The pairs (p, p + offset), where the second line is given twice over."""

    def __init__(self, line: Line, offset: jax.Array | int, dtype: Any) -> None:
        super().__init__(1, dtype)
        self.line, self.offset = line, offset
        self.is_real = jnp.logical_and(*self.placed(line.is_real, np.tile(line.is_real, 2)))

    def placed(self, left: Any, right: Any) -> tuple[Any, Any]:
        def cut(values: jax.Array, start: Any) -> jax.Array:
            length = self.line.length
            return lax.dynamic_slice_in_dim(values, start, length, -1, allow_negative_indices=False)

        return (
            jax.tree.map(lambda values: values[..., : self.line.length], left),
            jax.tree.map(lambda values: cut(values, self.offset), right),
        )

    def masked(self, values: jax.Array) -> jax.Array:
        return jnp.where(self.is_real, values, 0)

    def summed(self, values: jax.Array, window: tuple[Span, ...]) -> jax.Array:
        if not values.ndim:  # the tangent kernel before the first weights
            return values
        spans = list(zip(window, self.line.strides, strict=True))
        ends = [sum(span.padding[end] * stride for span, stride in spans) for end in (0, 1)]
        # XLA's CPU backend would test every index of a `pad`, at several times the cost.
        before, after = (jnp.zeros(size, values.dtype) for size in ends)
        values = jnp.concatenate([before, self.masked(values), after])
        for span, stride in reversed(spans):
            length = len(values) - (span.size - 1) * stride
            taps = [values[i * stride : i * stride + length] for i in range(span.size)]
            values = functools.reduce(jnp.add, taps)
        return values


def pair_of(plan: Plan, a: Row, b: Row, dtype: Any, *, tangent: bool, at_once: int) -> Pair:
    """Return the kernels of two rows with a grid, taking `at_once` displacements at a time."""
    line, tail = Line(plan), plan.tail
    theirs = b.channels, b.head
    if plan.pools:
        theirs = jax.tree.map(lambda values: jnp.concatenate([values] * 2, axis=-1), theirs)

    def displaced(offset: jax.Array | int) -> Pair:
        layout = _Displaced(line, offset, dtype)
        products = jnp.multiply(*layout.placed(a.channels, theirs[0]))
        few = plan.channels <= _FEW_CHANNELS
        first = (functools.reduce(jnp.add, products) if few else products.sum(0)) / plan.channels
        pair = Pair(first, jnp.zeros((), dtype) if tangent else None)
        return advanced(plan.head, pair, a.head, theirs[1], layout).each(layout.masked)

    offsets = jnp.arange(line.period, dtype=jnp.int32)
    if not plan.pools:
        pair = displaced(0).each(line.gridded)
    elif plan.pools_at_once:
        pair = _total(displaced, offsets, at_once)
        pair = pair.each(
            lambda total: total.reshape((1,) * 2 * len(plan.grid)) / line.places.size**2
        )
        return advanced(tail[1:], pair, a.tail[1:], b.tail[1:], Layout(2, dtype))
    else:
        each = lax.map(
            jax.checkpoint(displaced), offsets, batch_size=at_once if at_once > 1 else None
        )
        pair = each.each(functools.partial(_by_position, line))
    return advanced(tail, pair, a.tail, b.tail, Layout(1 + plan.pools, dtype))


def _total(displaced: Any, offsets: jax.Array, at_once: int) -> Pair:
    """Add up all the pairs of positions, in the wider type."""
    if at_once > 1:
        return lax.map(displaced, offsets, batch_size=at_once).each(jnp.sum)
    like = jax.eval_shape(displaced, offsets[0])

    def add(total: Pair, offset: jax.Array) -> tuple[Pair, None]:
        return jax.tree.map(jnp.add, total, jax.checkpoint(displaced)(offset)), None

    zeros = like.each(lambda part: jnp.zeros(part.shape, like.nngp.dtype))
    sums = lax.scan(add, zeros, offsets)[0].each(jnp.sum)
    return jax.tree.map(lambda total, part: total.astype(part.dtype), sums, like)


def _by_position(line: Line, values: jax.Array) -> jax.Array:
    """From (displacement, position) to two grids."""
    places = jnp.asarray(line.places, jnp.int32)
    p, q = Layout(2, None).placed(places, places)
    offsets = jnp.where(q < p, q - p + line.period, q - p)
    return values.ravel().at[offsets * line.length + p].get(mode="promise_in_bounds")
