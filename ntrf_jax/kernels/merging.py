"""Shorten a dense layer's factors where all the outputs' gradients at a unit are proportional.

That is so in the last hidden layer, where they differ only by the output weights.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp

from ntrf_jax.linalg.operator import LazyKernel
from ntrf_jax.models.blocks import Block, RankOne


def with_outputs_merged(lazy: LazyKernel, outputs: int) -> LazyKernel:
    """Return the same kernel, given one of a model's blocks for so many outputs side by side."""

    def merged(block: Block) -> Block:
        if outputs == 1 or not isinstance(block, RankOne):
            return block
        lengths, is_exact = _along_one_direction(block.backward, outputs)
        return RankOne(block.inputs, lengths) if is_exact else block

    return dataclasses.replace(lazy, rows=tuple(tuple(map(merged, group)) for group in lazy.rows))


@functools.partial(jax.jit, static_argnums=1)
def _along_one_direction(backward: jax.Array, outputs: int) -> tuple[jax.Array, jax.Array]:
    b = backward.reshape(-1, outputs, backward.shape[-1] // outputs)
    squares = jnp.sum(b * b, axis=1)
    longest = jnp.take_along_axis(b, squares.argmax(axis=0)[None, None], axis=0)
    direction = jnp.nan_to_num(longest / jnp.sqrt(squares.max(axis=0))[None, None])
    lengths = jnp.sum(b * direction, axis=1)
    missed = jnp.sum((b - lengths[:, None] * direction) ** 2, axis=(1, 2))
    is_exact = (missed <= (16 * jnp.finfo(b.dtype).eps) ** 2 * squares.sum(axis=1)).all()
    return lengths.reshape(*backward.shape[:-1], -1), is_exact
