"""Algorithm 1 for a user's model, or for its linearization.

Linearized steps interact only through the kernel of their rows. A block of them is therefore taken
on its outputs alone, with one product with the Jacobian before and one after.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from ntrf_jax.compat.xla import matmul
from ntrf_jax.linalg.kernel import restarting
from ntrf_jax.linalg.tiling import split_evenly
from ntrf_jax.losses import Loss, loss_for
from ntrf_jax.models.aligned import build_derivative
from ntrf_jax.models.base import Arrays, Derivative, Model
from ntrf_jax.models.blocks import Block, gram_sum
from ntrf_jax.models.linearized import added, linearized_outputs
from ntrf_jax.pytrees import Rows, take_rows
from ntrf_jax.training.control import kept, scan
from ntrf_jax.training.run import (
    PROBES,
    TrainingRun,
    draw_index,
    finish_run,
    probed_rows,
)

# What a block costs for each weight that it reads and writes, and for leaving JAX, in operations.
_PER_WEIGHT, _PER_HOST_CALL = 400, 1e9
_LEAST_BLOCK, _MOST_BLOCK, _BLOCK_BYTES = 8, 256, 2e8


def block_size(model: Model, derivative: Derivative, loss: Loss) -> int:
    """Balance the passes over the weights against the block's kernel. One row needs no kernel."""
    row_bytes = derivative.row_bytes(loss.rivals, paired=loss.rivals > 1)
    fixed = _PER_WEIGHT * sum(w.size for w in model.trainable)
    fixed += _PER_HOST_CALL * (not model.is_traceable)
    per_pair = 2 * loss.rivals * max(row_bytes, 1) / derivative.dtype.itemsize
    fitting = _BLOCK_BYTES / (row_bytes + derivative.linear_bytes)
    size = int(min(math.sqrt(fixed / per_pair), fitting, _MOST_BLOCK))
    return size if size >= _LEAST_BLOCK else 1


@functools.partial(jax.jit, static_argnums=0)
def _steps(
    loss: Loss, outputs: jax.Array, blocks: Any, y: jax.Array, rates: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Return each step's multiple of its row's Jacobian, shape (size, k), and its margin."""

    def step(values: jax.Array, row: tuple[jax.Array, ...]) -> tuple[jax.Array, jax.Array]:
        j, effect, label, rate = row
        margins = loss.from_basis(values[j][None], label)
        gain = loss.to_basis(rate * Loss.chances(margins), label)
        return values + matmul(gain, effect).reshape(values.shape), margins[0]

    if blocks is None:
        margins = loss.margins(outputs, y)
    else:
        values = matmul(outputs, jnp.asarray(loss.basis.T, outputs.dtype))
        effects = gram_sum(blocks, blocks).reshape(len(y), loss.rivals, -1)
        rows = jnp.arange(len(y), dtype=jnp.uint32), effects, y[:, None], rates
        margins = lax.scan(step, values, rows)[1]
    return loss.cotangents(rates[:, None] * Loss.chances(margins), y), margins.min(axis=1)


@functools.partial(jax.jit, static_argnums=0)
def _earlier_steps(loss: Loss, probes: Any, blocks: Any, gains: jax.Array) -> jax.Array:
    """Return what the block's steps before each probe's own add to it, in the loss's basis."""
    size = len(gains)
    seen = np.repeat(np.tri(size, k=-1, dtype=bool), PROBES, axis=0)
    effects = gram_sum(probes, blocks).reshape(len(seen), loss.rivals, size, loss.rivals)
    each = jnp.sum(effects * gains[None, None, :, -loss.rivals :], axis=-1)
    return jnp.where(seen[:, None], each, 0).sum(axis=-1)


@restarting
def _pass(
    key: jax.Array,
    model: Model,
    x: Rows,
    y: jax.Array,
    step_size: ArrayLike,
    held_out: tuple[Rows, jax.Array] | None,
    *,
    linearized: bool,
) -> TrainingRun:
    derivative, n = build_derivative(model, x, held_out and held_out[0], grouped=False), len(y)
    loss, rate = loss_for(derivative.output_count), jnp.asarray(step_size).astype(y.dtype)
    count, size = split_evenly(n, block_size(model, derivative, loss) if linearized else 1)
    draw_key, probe_key = jax.random.split(key)
    index = draw_index(draw_key, n)
    drawn_block = index // size
    order = held_out and jax.random.permutation(probe_key, len(held_out[1]))

    def seen(state: Arrays, rows: Rows) -> tuple[Any, jax.Array, tuple[Block, ...] | None]:
        linear = (derivative if linearized else derivative.at(state)).linear(rows)
        outputs = linearized_outputs(linear, state) if linearized else linear.outputs
        if size == 1:
            return linear, outputs, None
        return linear, outputs, derivative.tangent(rows, loss.basis, paired=loss.rivals > 1)[1][0]

    def run_block(carry: tuple[Arrays, Arrays], item: Any) -> tuple[Any, Any]:
        (state, drawn), (numbers, rates, is_before_drawn, chosen) = carry, item
        linear, outputs, blocks = seen(state, take_rows(x, numbers))
        gains, margins = _steps(loss, outputs, blocks, y[numbers], rates)
        tested = None
        if held_out is not None:
            rows, labels = take_rows(held_out, chosen)
            _, outputs, probes = seen(state, rows)
            tested = loss.margins(outputs, labels)
            if probes is not None:
                tested += loss.from_basis(_earlier_steps(loss, probes, blocks, gains), labels)
            tested = tested.min(axis=1)
        moved = added(state, linear.pull(gains))
        return (moved, kept(model, is_before_drawn, moved, drawn)), (gains, margins, tested)

    start = [jnp.asarray(w, y.dtype) for w in model.trainable]
    state = list(map(jnp.zeros_like, start)) if linearized else start
    steps = jnp.arange(count * size, dtype=jnp.int32).reshape(count, size)
    numbers = jnp.minimum(steps, n - 1)  # steps past the end have no rate
    chosen = None if order is None else probed_rows(order, 0, count * size).reshape(count, -1)
    is_before_drawn = steps[:, 0] + size == drawn_block * size
    items = numbers, jnp.where(steps < n, rate, 0), is_before_drawn, chosen
    (last, drawn), (gains, margins, tested) = scan(model, run_block, (state, state), items)
    if size > 1:
        linear = derivative.linear(take_rows(x, numbers[drawn_block]))
        is_taken = steps[drawn_block][:, None] < index
        drawn = added(drawn, linear.pull(jnp.where(is_taken, gains[drawn_block], 0)))
    if linearized:
        last, drawn = added(start, last), added(start, drawn)
    tested = None if tested is None else tested.ravel()[: PROBES * n]
    return finish_run(model, drawn, last, margins.ravel()[:n], index, y, x, held_out_margins=tested)


_compiled_pass = jax.jit(_pass, static_argnames="linearized")


def model_pass(key: jax.Array, model: Model, *args: Any, linearized: bool) -> TrainingRun:
    """`one_pass` for a model and checked examples. The iterates are lists of trainable arrays."""
    run = _compiled_pass if model.is_traceable else _pass
    return run(key, model, *args, linearized=linearized)
