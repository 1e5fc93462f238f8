"""The quantities that the paper's lemmas bound, as pure functions.

`params` is W and `moved` is W′. Rows of x have unit norm.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from ntrf_jax.compat.xla import matmul
from ntrf_jax.linalg.lanczos import spectral_norm
from ntrf_jax.linalg.tiling import split_evenly
from ntrf_jax.losses import logistic_loss
from ntrf_jax.models.blocks import RankOne
from ntrf_jax.models.linearized import displacement, ntrf_forward
from ntrf_jax.models.network import (
    Params,
    ParamsLike,
    forward,
    layer_factors,
    network_inputs,
    output_scale,
)
from ntrf_jax.precision import as_floats
from ntrf_jax.training import deferred
from ntrf_jax.training.run import training_inputs

_BLOCK = 64


def linearization_error(params: ParamsLike, moved: ParamsLike, x: ArrayLike) -> jax.Array:
    """Lemma 4.1: |f_W′(x) - f_W(x) - ⟨∇f_W(x), W′ - W⟩|, shape (n,)."""
    return jnp.abs(forward(moved, x) - ntrf_forward(params, displacement(params, moved), x))


def spectral_distance(params: ParamsLike, moved: ParamsLike) -> jax.Array:
    """Σ_{l<L} ‖W′_l - W_l‖₂, the last factor of Lemma 4.1's bound."""
    layers = as_floats(*displacement(params, moved))[:-1]
    norms = [spectral_norm(functools.partial(matmul, w), w.shape[1], w.dtype) for w in layers]
    return jnp.sum(jnp.stack(norms))


def convexity_defect(
    params: ParamsLike, moved: ParamsLike, x: ArrayLike, y: ArrayLike
) -> jax.Array:
    """Lemma 4.2: L_i(W) + ⟨∇L_i(W), W′ - W⟩ - L_i(W′), shape (n,). Convexity would make it ≤ 0."""
    weights, x, y = training_inputs(params, x, y)
    margins = y * forward(weights, x)
    change = y * ntrf_forward(weights, displacement(weights, moved), x) - margins
    tangent = logistic_loss(margins) - jax.nn.sigmoid(-margins) * change
    return tangent - logistic_loss(y * forward(moved, x))


class Regret(NamedTuple):
    """Σ L_i(W⁽ⁱ⁻¹⁾) - Σ L_i(W*), and ε, the run's largest convexity defect (at least 0)."""

    regret: jax.Array
    largest_defect: jax.Array


class Trail(NamedTuple):
    """Algorithm 1's steps, their margins, and the step size at which they were taken."""

    updates: deferred.Updates
    margins: jax.Array
    step_size: jax.Array


@jax.jit
def sgd_trail(params: ParamsLike, x: ArrayLike, y: ArrayLike, step_size: ArrayLike) -> Trail:
    """Run Algorithm 1, and keep every step."""
    start, x, y = training_inputs(params, x, y)
    # The gradients are recovered from the steps, which therefore must not vanish.
    rate = jnp.maximum(jnp.asarray(step_size).astype(x.dtype), 1e-20)
    count, size = split_evenly(len(x), _BLOCK)

    def block(weights: Params, steps: jax.Array) -> tuple[Params, Any]:
        rows, labels = (a.at[steps].get(mode="fill", fill_value=0) for a in (x, y))
        found = deferred.network_block(start, weights, rows, labels, rate * output_scale(start))
        return found[0].applied(weights), found

    blocks = lax.scan(block, start, jnp.arange(count * size).reshape(count, size))[1]
    updates, margins = jax.tree.map(lambda a: a.reshape(-1, *a.shape[2:])[: len(x)], blocks)
    return Trail(updates, margins, rate)


def trail_regret(trail: Trail, comparator: ParamsLike, x: ArrayLike, y: ArrayLike) -> Regret:
    """`cumulative_regret` of a run that is already known."""
    rival, x, y = training_inputs(comparator, x, y)
    steps = map(RankOne, trail.updates.right, trail.updates.left)
    towards = sum(map(RankOne.apply, steps, rival)) / trail.step_size
    # The network is homogeneous in each layer, so ⟨∇f, W⟩ = L·f.
    away = len(rival) * trail.margins * jax.nn.sigmoid(-trail.margins)
    excess = logistic_loss(trail.margins) - logistic_loss(y * forward(rival, x))
    return Regret(jnp.sum(excess), jnp.max(excess + away - towards, initial=0))


def cumulative_regret(
    params: ParamsLike, comparator: ParamsLike, x: ArrayLike, y: ArrayLike, *, step_size: ArrayLike
) -> Regret:
    """Lemma 4.3: Algorithm 1's cumulative loss against that of the fixed weights W*."""
    return trail_regret(sgd_trail(params, x, y, step_size), comparator, x, y)


def largest_output(params: ParamsLike, x: ArrayLike) -> jax.Array:
    """Lemma 4.4: max_i |f_W(x_i)|."""
    return jnp.abs(forward(params, x)).max()


def _row_norms(arrays: Params) -> jax.Array:
    return jnp.stack([jnp.linalg.norm(array, axis=1) for array in arrays], axis=1)


def hidden_norms(params: ParamsLike, x: ArrayLike) -> jax.Array:
    """Lemma B.1: ‖h_l‖₂ for l = 1 … L-1, shape (n, L-1)."""
    return _row_norms(layer_factors(params, x).inputs[1:])


def chain_norms(params: ParamsLike, x: ArrayLike) -> jax.Array:
    """Lemma B.2: ‖Π_{r=l}^{L-1} D_r W_r‖₂ for l = 1 … L-1, shape (n, L-1)."""
    weights, x = network_inputs(params, x)

    def of_row(hidden: Params) -> jax.Array:
        def chain(first: int, vector: jax.Array) -> jax.Array:
            for w, h in zip(weights[first:-1], hidden[first:], strict=True):
                vector = jnp.where(h > 0, matmul(w, vector), 0)
            return vector

        norms = [
            spectral_norm(functools.partial(chain, first), w.shape[1], w.dtype)
            for first, w in enumerate(weights[:-1])
        ]
        return jnp.stack(norms)

    return lax.map(of_row, layer_factors(weights, x).inputs[1:])


def _backward_chains(params: ParamsLike, x: ArrayLike) -> Params:
    weights, x = network_inputs(params, x)
    return tuple(map(matmul, layer_factors(weights, x).backward[:-1], weights[:-1]))


def backward_norms(params: ParamsLike, x: ArrayLike) -> jax.Array:
    """Lemma B.2: ‖W_L Π_{r=l}^{L-1} D_r W_r‖₂ for l = 1 … L-1, shape (n, L-1)."""
    return _row_norms(_backward_chains(params, x))


def backward_change(params: ParamsLike, moved: ParamsLike, x: ArrayLike) -> jax.Array:
    """Lemma B.2: the norm of that product's change from W to W′, shape (n, L-1)."""
    return _row_norms(displacement(_backward_chains(params, x), _backward_chains(moved, x)))


def gradient_norms(params: ParamsLike, x: ArrayLike, y: ArrayLike | None = None) -> jax.Array:
    """Lemma B.3: ‖∇_{W_l} f(x_i)‖_F, or ‖∇_{W_l} L_i‖_F if y is given; shape (n, L)."""
    factors = layer_factors(params, x)
    norms = output_scale(params) * _row_norms(factors.inputs) * _row_norms(factors.backward)
    if y is None:
        return norms
    return norms * jax.nn.sigmoid(-training_inputs(params, x, y)[2] * factors.output)[:, None]


def activation_changes(params: ParamsLike, moved: ParamsLike, x: ArrayLike) -> jax.Array:
    """Lemma D.1: how many units are on under one of W and W′ only, shape (n, L-1)."""
    pairs = zip(
        layer_factors(params, x).inputs[1:], layer_factors(moved, x).inputs[1:], strict=True
    )
    return jnp.stack([jnp.sum((a > 0) != (b > 0), axis=1) for a, b in pairs], axis=1)
