"""Sums over windows of positions, for arrays whose last axes are one grid or a pair of grids."""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from ntrf_jax.kernels.fused.plan import Pool, Span


def _summed(values: jax.Array, axes: Sequence[int], span: Span) -> jax.Array:
    """Add up the window, moving along all of `axes` at once."""
    widths = [span.padding if axis in axes else (0, 0) for axis in range(-values.ndim, 0)]
    padded = jnp.pad(values, widths, "wrap" if span.wraps else "constant")
    reach = padded.shape[axes[0]] - span.size + 1

    def shifted(start: int) -> jax.Array:
        cut = slice(start, start + reach, span.stride)
        return padded[tuple(cut if a in axes else slice(None) for a in range(-values.ndim, 0))]

    return functools.reduce(jnp.add, map(shifted, range(span.size)))


def convolved(values: jax.Array, window: tuple[Span, ...], grids: int) -> jax.Array:
    """Shared weights add only the covariances of pairs with the same displacement."""
    rank = len(window)
    for i, span in enumerate(window):
        values = _summed(values, [i - rank * (g + 1) for g in range(grids)], span)
    return values


def equal_positions(values: jax.Array, grids: int) -> jax.Array:
    """Return the values of each position with itself."""
    grid = values.shape[: values.ndim // grids]
    return values if grids == 1 else jnp.diagonal(values.reshape(-1, math.prod(grid))).reshape(grid)


def pooled(values: jax.Array, pool: Pool) -> jax.Array:
    """Average over the window in each of two grids."""
    for axis, span in enumerate(2 * pool.window, -2 * len(pool.window)):
        size = values.shape[axis]
        counts = np.convolve(np.pad(np.ones(size), span.padding), np.ones(span.size), "valid")
        counts = counts[:: span.stride] if pool.inside_only else np.array([span.size])
        shares = (1 / counts).astype(values.dtype)
        shares = np.expand_dims(shares, np.delete(np.arange(values.ndim), axis).tolist())
        if span.size == size and span.padding == (0, 0):
            values = values.sum(axis, keepdims=True) * shares
        else:
            values = _summed(values, [axis], span) * shares
    return values
