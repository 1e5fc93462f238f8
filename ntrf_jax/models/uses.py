"""The ways of using a weight whose gradient has factors, described alike for every framework.

Axes are those of a run on one row. The recorded arrays have a leading axis of rows, and the
cotangents a second one of outputs.
"""

import dataclasses
import math
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ntrf_jax.models.outer import Window

Axes = tuple[int, ...]


class View(NamedTuple):
    """Which entries of a weight an operand holds, counted along the weight's own memory."""

    weight: int
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @staticmethod
    def whole(weight: int, shape: tuple[int, ...]) -> "View":
        return View(weight, 0, shape, tuple(math.prod(shape[i + 1 :]) for i in range(len(shape))))

    @property
    def extent(self) -> int:
        """One more than the last entry's place."""
        return (
            1
            + self.offset
            + sum((n - 1) * s for n, s in zip(self.shape, self.strides, strict=True))
        )

    def within(self, memory: np.ndarray) -> np.ndarray:
        """Return the same view of an array of bytes, which need never be written or read."""
        return np.ndarray(self.shape, np.int8, memory, self.offset, self.strides)

    def reshaped(self, shape: tuple[int, ...]) -> "View | None":
        """Return the view in another shape, if that takes no copy."""
        try:
            strides = np.reshape(
                self.within(np.empty(self.extent, np.int8)), shape, copy=False
            ).strides
        except ValueError:
            return None
        return self._replace(shape=tuple(shape), strides=strides)

    def overlaps(self, other: "View") -> bool:
        memory = np.empty(max(self.extent, other.extent), np.int8)
        return bool(np.shares_memory(self.within(memory), other.within(memory)))

    def ordered(self, axes: Sequence[int], *partners: Sequence[int]) -> list[Axes]:
        """Sort axes, and those that correspond to them, into the order of the weight's memory."""
        order = sorted(range(len(axes)), key=lambda i: -self.strides[axes[i]])
        return [tuple(each[i] for i in order) for each in (axes, *partners)]

    def side(self, axes: Sequence[int]) -> Hashable:
        """Return a key that is equal for any axes which run over the same entries."""
        runs: list[tuple[int, int]] = []
        for axis in self.ordered(axes)[0]:
            size, stride = self.shape[axis], self.strides[axis]
            if runs and runs[-1][1] == size * stride:
                runs[-1] = runs[-1][0] * size, stride
            elif size > 1:
                runs.append((size, stride))
        return tuple(runs)


def _arranged(array: jax.Array, leading: int, groups: Axes, features: Axes) -> jax.Array:
    """Return shape (*leading axes, G, T, C), where all other axes count as positions."""
    shape = array.shape[leading:]
    positions = tuple(axis for axis in range(len(shape)) if axis not in groups + features)
    order = (*range(leading), *(leading + axis for axis in groups + positions + features))
    sizes = (math.prod(shape[axis] for axis in axes) for axes in (groups, positions, features))
    return array.transpose(order).reshape(*array.shape[:leading], *sizes)


@dataclasses.dataclass(frozen=True)
class Product:
    """A weight multiplies an input, as in a dense layer or any einsum of two operands.

    Each pair of axes is the weight's and its partner's. `bias` is a weight that is only ever
    added to this product.
    """

    view: View
    groups: tuple[Axes, Axes, Axes]  # in the weight, the input and the output
    summed: tuple[Axes, Axes]  # in the weight and the input
    kept: tuple[Axes, Axes]  # in the weight and the output
    positions: int
    bias: int | None = None

    @property
    def sides(self) -> tuple[Hashable, Hashable, Hashable]:
        """Keys of the weight's groups, inputs and outputs."""
        side = self.view.side
        return (self.view.offset, side(self.groups[0])), side(self.summed[0]), side(self.kept[0])

    def factors(self, inputs: jax.Array, backward: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Return shapes (n, G, T, P) and (n, K, G, T, Q)."""
        _, in_input, in_output = self.view.ordered(*self.groups)
        return (
            _arranged(inputs, 1, in_input, self.view.ordered(*self.summed)[1]),
            _arranged(backward, 2, in_output, self.view.ordered(*self.kept)[1]),
        )


@dataclasses.dataclass(frozen=True)
class Convolution:
    """A weight is a filter. Axes list the batch, the channels and then space."""

    view: View
    window: Window
    groups: int
    input_axes: Axes
    output_axes: Axes
    layout: Hashable  # equal for uses that read the view alike

    @property
    def sides(self) -> tuple[Hashable, Hashable, Hashable]:
        return (self.view, self.groups, self.layout), "pixels", "channels"

    def factors(self, inputs: jax.Array, backward: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Return shapes (n, G, pixels, C) and (n, K, G, T, Q)."""

        def by_group(array: jax.Array, leading: int, axes: Axes) -> jax.Array:
            array = array.transpose(
                *range(leading), *(leading + a for a in (axes[0], *axes[2:], axes[1]))
            )
            split = array.reshape(
                *array.shape[:leading], -1, self.groups, array.shape[-1] // self.groups
            )
            return split.swapaxes(-2, -3)

        return by_group(inputs, 1, self.input_axes), by_group(backward, 2, self.output_axes)


def window_over_frames(frames: int, window: Window) -> Window:
    """Count the convolution's own batch axis, such as a video's frames, as one more of space."""
    first = frames, 1, frames, 1, 0, 1, 1
    return Window(*((a, *map(int, rest)) for a, rest in zip(first, window, strict=True)))


@dataclasses.dataclass(frozen=True)
class Indexing:
    """Integers choose slices of a weight along one axis. Those out of range have no gradient."""

    view: View
    axis: int
    kept: tuple[Axes, Axes]  # in the weight and the output

    @property
    def sides(self) -> tuple[Hashable, Hashable, Hashable]:
        return (self.view.offset, ()), self.view.side([self.axis]), self.view.side(self.kept[0])

    def factors(self, tokens: jax.Array, backward: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Return shapes (n, T) and (n, K, 1, T, Q)."""
        tokens, words = tokens.reshape(len(tokens), -1), self.view.shape[self.axis]
        valid = (tokens >= 0) & (tokens <= min(words - 1, jnp.iinfo(tokens.dtype).max))
        backward = _arranged(backward, 2, (), self.view.ordered(*self.kept)[1])
        masked = jnp.where(valid[:, None, None, :, None], backward, 0)
        return jnp.where(valid, tokens, 0).astype(jnp.int32), masked


Use = Product | Convolution | Indexing
