"""Gradients that are sums of outer products over positions: dense layers and convolutions."""

import math
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ntrf_jax.compat.xla import matmul
from ntrf_jax.linalg.tiling import assemble, largest_tile
from ntrf_jax.models.blocks import Block, gram_in_pieces, piece_width
from ntrf_jax.pytrees import pytree, static

# What writing or adding one number costs, in multiplications within a matrix product.
_TOUCH = 40


class Window(NamedTuple):
    """How a convolution's filter moves over its input. Each field has a value per spatial axis."""

    pixels: tuple[int, ...]
    filter: tuple[int, ...]
    positions: tuple[int, ...]
    strides: tuple[int, ...]
    before: tuple[int, ...]  # the padding there
    pixel_dilation: tuple[int, ...]
    filter_dilation: tuple[int, ...]

    def table(self) -> np.ndarray:
        """Return the pixel under each entry of the filter at each position, or -1 for padding."""
        table, inside = np.zeros((1, 1), np.int32), np.ones((1, 1), bool)
        for size, width, count, stride, before, gap, step in zip(*self, strict=True):
            pixel, between = np.divmod(
                step * np.arange(width)[:, None] + stride * np.arange(count) - before, gap
            )
            table = np.kron(size * table, np.ones_like(pixel)) + np.tile(pixel, table.shape)
            inside = np.kron(inside, (between == 0) & (pixel >= 0) & (pixel < size))
        return np.where(inside, table, -1).astype(np.int32)


def _patch_table(windows: tuple[Window, ...]) -> np.ndarray:
    """The tables of several inputs that lie end to end. Padding points past the last pixel."""
    ends = np.cumsum([0, *(math.prod(window.pixels) for window in windows)])
    tables = [window.table() for window in windows]
    moved = [np.where(t < 0, ends[-1], t + start) for t, start in zip(tables, ends, strict=False)]
    return np.concatenate(moved, axis=1).astype(np.int32)


def _take(array: jax.Array, indices: jax.Array | np.ndarray, axis: int) -> jax.Array:
    return array.at[(slice(None),) * axis + (indices,)].get(mode="promise_in_bounds")


@pytree
class Outer(Block):
    """φ(x) = Σ_t outer(backward[g, t], inputs[g, t]) for each of G separate matrices.

    `backward` has shape (n, G, T, Q). For a dense layer `inputs` has shape (n, G, T, P). For a
    convolution it holds the pixels and one of zeros, and `windows` say which each position sees.
    """

    inputs: jax.Array
    backward: jax.Array
    windows: tuple[Window, ...] = static()

    @property
    def offsets(self) -> int:
        """The number of entries in the filter."""
        return math.prod(self.windows[0].filter) if self.windows else 1

    @property
    def size(self) -> int:
        """The number of entries in φ(x)."""
        _, groups, _, width = self.backward.shape
        return groups * width * self.offsets * self.inputs.shape[3]

    def _patches(self) -> jax.Array:
        if not self.windows:
            return self.inputs
        patches = _take(self.inputs, _patch_table(self.windows).T, 2)
        return patches.reshape(*self.backward.shape[:3], -1)

    def _at_offset(self, offset: jax.Array) -> jax.Array:
        if not self.windows:
            return self.inputs
        return _take(self.inputs, jnp.asarray(_patch_table(self.windows))[offset], 2)

    def flat(self) -> jax.Array:
        """Return φ(x) in the order that is quickest, which transposes the smaller factor."""
        patches = self._patches()
        left, right = sorted((patches, self.backward), key=lambda side: side.shape[3])
        return matmul(left.mT, right).reshape(len(left), -1)

    def gram(self, other: Self | None) -> jax.Array:
        n, groups, positions, width = self.backward.shape
        pixels, channels = self.inputs.shape[2:]
        by_pairs = pixels**2 * channels + positions**2 * (width + _TOUCH * self.offsets)
        # Each row is written out once for all the rows on the other side.
        shared = 1 / n + 1 / (n if other is None else len(other.backward))
        if groups * by_pairs < self.size * (1 + 2 * (positions + _TOUCH) * shared):
            rows = int(2 * largest_tile() / max(pixels, positions) / groups**0.5)
            return assemble(_over_pairs, self, other, largest=max(1, rows))
        return self._gram_in_pieces(other)

    def _gram_in_pieces(self, other: "Outer | None") -> jax.Array:
        _, groups, _, width = self.backward.shape
        count = -(-width // max(16, piece_width() // (groups * self.inputs.shape[3])))
        step = -(-width // count)

        def cut(block: Outer) -> jax.Array:
            padded = jnp.pad(block.backward, [(0, 0)] * 3 + [(0, count * step - width)])
            return padded.reshape(*padded.shape[:3], count, step).transpose(3, 0, 1, 4, 2)

        blocks = [self] if other is None else [self, other]
        backward = list(map(cut, blocks))

        def at_offset(offset: jax.Array) -> jax.Array:
            sides = [(b._at_offset(offset), c) for b, c in zip(blocks, backward, strict=True)]
            return gram_in_pieces(
                lambda side, i: matmul(side[1][i], side[0]).reshape(len(side[0]), -1), count, *sides
            )

        offsets = jnp.arange(self.offsets, dtype=jnp.int32)
        return lax.map(at_offset, offsets).sum(axis=0) if self.windows else at_offset(offsets)

    def adjoint(self, coefficients: jax.Array) -> jax.Array:
        """Return Jᵀa, shape (offsets, G, P, Q)."""

        def by_group(array: jax.Array) -> jax.Array:
            return array.swapaxes(0, 1).reshape(array.shape[1], -1, array.shape[3])

        weighted = by_group(self.backward * coefficients[:, None, None, None])
        return lax.map(
            lambda offset: matmul(by_group(self._at_offset(offset)).mT, weighted),
            jnp.arange(self.offsets, dtype=jnp.int32),
        )

    def apply(self, delta: jax.Array) -> jax.Array:
        def at_offset(item: tuple[jax.Array, jax.Array]) -> jax.Array:
            response = matmul(self._at_offset(item[0]), item[1][None])
            return jnp.sum(response * self.backward, axis=(1, 2, 3))

        return lax.map(at_offset, (jnp.arange(self.offsets, dtype=jnp.int32), delta)).sum(axis=0)


def position_products(a: jax.Array, b: jax.Array) -> jax.Array:
    """Return all products of vectors in shapes (n, G, T, C), as shape (G, T1, n1, T2, n2)."""
    left, right = (x.transpose(1, 2, 0, 3).reshape(x.shape[1], -1, x.shape[3]) for x in (a, b))
    return matmul(left, right.mT).reshape(a.shape[1], a.shape[2], len(a), b.shape[2], len(b))


def _over_pairs(a: Outer, b: Outer) -> jax.Array:
    """Σ_{t,s} (h_t · h′_s)(b_t · b′_s). Two patches' product is a sum of their pixels'."""
    pixels = position_products(a.inputs, b.inputs)
    if a.windows:
        table = _patch_table(a.windows)
        pairs = pixels.transpose(0, 1, 3, 2, 4).reshape(len(pixels), -1, *pixels.shape[2::2])
        places = table[:, :, None] * pixels.shape[1] + table[:, None, :]
        pixels = _take(pairs, places, 1).sum(axis=1).transpose(0, 1, 3, 2, 4)
    return jnp.sum(pixels * position_products(a.backward, b.backward), axis=(0, 1, 3))
