"""Algorithm 1: one pass of SGD, one example a step, and a uniformly drawn iterate."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import Tracer
from jax.typing import ArrayLike

from ntrf_jax.devices import on_cpu
from ntrf_jax.linalg.tiling import split_evenly
from ntrf_jax.models.base import Model
from ntrf_jax.models.given import given_model
from ntrf_jax.models.network import Params, ParamsLike, output_scale
from ntrf_jax.models.paper import PaperNetwork
from ntrf_jax.models.rows import matching_rows
from ntrf_jax.precision import as_floats
from ntrf_jax.training import deferred, immediate
from ntrf_jax.training.model_pass import model_pass
from ntrf_jax.training.run import (
    PROBES,
    Examples,
    TrainingRun,
    checked_examples,
    draw_index,
    finish_run,
    in_form_of,
    model_examples,
    probed_rows,
    training_inputs,
)

# The weights; and the first weights and the updates of the block in which the draw falls.
_Carry = tuple[Params, Params, deferred.Updates]


def sgd(
    key: jax.Array,
    params: Model | ParamsLike,
    x: Any,
    y: ArrayLike,
    *,
    step_size: ArrayLike,
    held_out: Examples | None = None,
) -> TrainingRun:
    """Run W ← W - η ∇ℓ(y_i f_W(x_i)) over the rows in the order given.

    ℓ is the logistic loss for one output, and softmax cross-entropy for more.

    Args:
        key: draws the output from W⁽⁰⁾ … W⁽ⁿ⁻¹⁾.
        params: the paper's W⁽⁰⁾, or a JAX model from `as_model`.
        x: rows, shape (n, d) for the paper's network.
        y: labels ±1 for one output, or 0 … k - 1 for k outputs; shape (n,).
        step_size: η. In the paper's network, values of η·m from 1 to 10 learn well.
        held_out: rows and labels for `held_out_error`. Each iterate is tested on four of them.
    """
    return _checked(key, params, x, y, step_size, held_out, linearized=False)


def ntrf_sgd(
    key: jax.Array,
    params: Model | ParamsLike,
    x: Any,
    y: ArrayLike,
    *,
    step_size: ArrayLike,
    held_out: Examples | None = None,
) -> TrainingRun:
    """Run `sgd` on the linearization at `params`, which may also be a PyTorch model."""
    return _checked(key, params, x, y, step_size, held_out, linearized=True)


def _checked(
    key: jax.Array,
    params: Model | ParamsLike,
    x: Any,
    y: ArrayLike,
    step_size: ArrayLike,
    held_out: Examples | None,
    *,
    linearized: bool,
) -> TrainingRun:
    if jnp.ndim(step_size):
        raise ValueError("step_size must be one number. Use jax.vmap or sgd_sweep for several.")
    if not isinstance(step_size, Tracer) and not 0 <= np.asarray(step_size) < np.inf:
        raise ValueError(f"step_size must be finite and not negative; got {step_size}.")
    model = given_model(params)
    if isinstance(model, PaperNetwork):
        x, y = checked_examples(x, y)
        held_out = None if held_out is None else checked_examples(*held_out)
        return one_pass(key, model.params, x, y, step_size, held_out, linearized=linearized)
    x, y = model_examples(model, x, y)
    if held_out is not None:
        rows, labels = model_examples(model, *held_out)
        x, rows = matching_rows(x, rows, names="x and held_out")
        y, labels = as_floats(y, labels)
        held_out = rows, labels
    run = model_pass(key, model, x, y, step_size, held_out, linearized=linearized)
    return in_form_of(model, run)


def block_size(width: int, linearized: bool) -> int:
    """Longer blocks write the weights less often, but add work to each step."""
    return 256 if linearized or not on_cpu() else int(np.clip(width // 16, 32, 64))


@functools.partial(jax.jit, static_argnames="linearized")
def one_pass(
    key: jax.Array,
    params: ParamsLike,
    x: ArrayLike,
    y: ArrayLike,
    step_size: ArrayLike,
    held_out: Examples | None,
    *,
    linearized: bool,
) -> TrainingRun:
    """`sgd` or `ntrf_sgd` for the paper's network, without the checks of values."""
    start, x, y = training_inputs(params, x, y)
    rate = jnp.asarray(step_size).astype(x.dtype) * output_scale(start)
    draw_key, probe_key = jax.random.split(key)
    index, probes, tested = draw_index(draw_key, len(x)), None, None
    if held_out is not None:
        _, rows, labels = training_inputs(start, *held_out)
        order = jax.random.permutation(probe_key, len(rows))
        probes = rows.astype(x.dtype), labels.astype(x.dtype), order
    if on_cpu() and not linearized and probes is None and immediate.is_narrow(start):
        drawn, last, margins = immediate.narrow_pass(start, x, y, rate, index)
    else:
        drawn, last, margins, tested = _in_blocks(start, x, y, rate, index, probes, linearized)
    return finish_run(
        PaperNetwork(start), drawn, last, margins, index, y, x, held_out_margins=tested
    )


def _in_blocks(
    start: Params,
    x: jax.Array,
    y: jax.Array,
    rate: jax.Array,
    index: jax.Array,
    probes: tuple[jax.Array, ...] | None,
    linearized: bool,
) -> tuple[Params, Params, jax.Array, jax.Array | None]:
    """Return the drawn and the last weights, and the margins of the examples and the probes."""
    n, largest = len(x), block_size(start[-1].shape[1], linearized)
    count, size = split_evenly(n, largest, 1 if on_cpu() else immediate.UNROLLED)
    network_block = deferred.network_block if on_cpu() else immediate.network_block
    learn = deferred.linearized_block if linearized else network_block
    probe = deferred.linearized_probe if linearized else deferred.network_probe
    drawn_first = index - index % size

    def run_block(carry: _Carry, first: jax.Array) -> tuple[_Carry, tuple[jax.Array, Any]]:
        state, drawn_start, drawn_updates = carry
        steps = first + jnp.arange(size, dtype=jnp.int32)
        # Steps past the end get zeros, which change nothing.
        rows, labels = (a.at[steps].get(mode="fill", fill_value=0) for a in (x, y))
        updates, margins = learn(start, state, rows, labels, rate)
        moved = updates.applied(state)
        # Keeping the weights as the next block will see them spares XLA a copy of each block's.
        drawn_start = lax.cond(first + size == drawn_first, lambda: moved, lambda: drawn_start)
        drawn_updates = lax.cond(first == drawn_first, lambda: updates, lambda: drawn_updates)
        tested = None
        if probes is not None:
            test_x, test_y, order = probes
            chosen = probed_rows(order, first, size)
            seen = np.repeat(np.tri(size, k=-1, dtype=bool), PROBES, axis=0)
            tested = test_y[chosen] * probe(
                start, state, updates, test_x[chosen], jnp.asarray(seen)
            )
        return (moved, drawn_start, drawn_updates), (margins, tested)

    state = tuple(map(jnp.zeros_like, start)) if linearized else start
    firsts = size * jnp.arange(count, dtype=jnp.int32)
    carry = state, state, deferred.Updates.none(state, size)
    (last, drawn_start, drawn_updates), (margins, tested) = lax.scan(run_block, carry, firsts)
    drawn = drawn_updates.applied(drawn_start, index - drawn_first)
    if linearized:
        last, drawn = (tuple(map(jnp.add, start, delta)) for delta in (last, drawn))
    tested = None if tested is None else tested.ravel()[: PROBES * n]
    return drawn, last, margins.ravel()[:n], tested
