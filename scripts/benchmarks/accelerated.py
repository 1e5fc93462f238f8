"""Theorem 3.3's term for any model, by accelerated projected gradient on `jax.linearize`.

It runs in float32, keeps the linearization's residuals, adapts its step, restarts its momentum,
starts each radius from the last, and takes one product each way per step. A step size of its own
for each layer gains nothing.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.scipy.special import entr

from benchmarks.harness import Row, Timing


def _norm(layer: Any) -> jax.Array:
    return jnp.sqrt(sum(jnp.vdot(leaf, leaf) for leaf in jax.tree.leaves(layer)))


def _loss(logits: jax.Array, y: jax.Array) -> jax.Array:
    """The cross-entropy, written so that float32 keeps the digits of a small loss."""
    own = jax.nn.one_hot(y, logits.shape[1], dtype=bool)
    rivals = jax.nn.logsumexp(logits, axis=1, where=~own)
    return jax.nn.softplus(rivals - logits.sum(axis=1, where=own)).sum()


@jax.jit
def _extrapolated(
    push: Any,
    offset: jax.Array,
    y: jax.Array,
    now: Any,
    before: Any,
    momentum: float,
    radius: float,
) -> Any:
    """Return the point ahead, its loss and gradient, and the lower bound that this gives."""
    delta, logits = jax.tree.map(lambda a, b: a + momentum * (a - b), now, before)
    p = jax.nn.softmax(logits)
    own = jax.nn.one_hot(y, p.shape[1], dtype=bool)
    residual = jnp.where(own, -p.sum(axis=1, where=~own, keepdims=True), p)
    (gradient,) = jax.linear_transpose(push, delta)(residual)
    lower = entr(p).sum() + jnp.vdot(residual, offset) - radius * sum(map(_norm, gradient.values()))
    return delta, _loss(logits, y), gradient, lower


@jax.jit
def _stepped(
    push: Any, offset: jax.Array, y: jax.Array, ahead: Any, step: float, radius: float
) -> Any:
    """Return the projected step, its loss, and the most that a safe step may have."""
    delta, loss, gradient, _ = ahead
    moved, most = {}, loss
    for name in delta:
        layer = optax.tree.add_scale(delta[name], -step, gradient[name])
        moved[name] = optax.tree.scale(jnp.minimum(1, radius / _norm(layer)), layer)
        change = optax.tree.sub(moved[name], delta[name])
        most += optax.tree.vdot(change, gradient[name]) + _norm(change) ** 2 / (2 * step)
    logits = offset + push(moved)
    return (moved, logits), _loss(logits, y), most


def paper_as_classifier(params: Sequence[Any]) -> tuple[Callable[..., jax.Array], dict[str, Any]]:
    """Return the paper's network with logits for classes 0 and 1, and weights in the unit of R."""
    scale = params[-1].shape[1] ** 0.5

    def apply_fn(weights: dict[str, Any], x: jax.Array) -> jax.Array:
        for i, name in enumerate(sorted(weights)):
            x = (jax.nn.relu(x) if i else x) @ (weights[name] / scale)
        return jnp.pad(scale * x, [(0, 0), (1, 0)])

    return apply_fn, {f"{i:03}": scale * w.T for i, w in enumerate(params)}


def accelerated_path(
    apply_fn: Callable[..., jax.Array],
    params: dict[str, Any],
    x: Any,
    y: Any,
    radii: Sequence[float],
    *,
    gap: float,
    seconds: float = np.inf,
) -> Iterator[tuple[float, float, int]]:
    """Yield the lower and upper value and the steps of each radius, until the time is up."""
    deadline = time.perf_counter() + seconds
    offset, push = jax.linearize(lambda p: jax.jit(apply_fn)(p, x), params)
    now, step, last = (optax.tree.zeros_like(params), offset), 1e-4, 0.0
    for radius in radii:
        if last:
            stretches = np.geomspace(1, radius / last, 9).tolist()
            best = min(stretches, key=lambda s, z=now[1]: _loss(offset + s * (z - offset), y))
            now = optax.tree.scale(best, now[0]), offset + best * (now[1] - offset)
        before, upper, lower, age, steps, last = now, float(_loss(now[1], y)), 0.0, 0, 0, radius
        while upper - lower > max(gap * lower, 1e-6 * len(y) / 4):
            if time.perf_counter() > deadline:
                return
            ahead = _extrapolated(push, offset, y, now, before, age / (age + 3), radius)
            lower, step, steps = max(lower, float(ahead[3])), 1.1 * step, steps + 1
            least = 1e-6 * step
            while True:
                point, loss, most = _stepped(push, offset, y, ahead, step, radius)
                if loss <= most + 1e-5 * upper or step < least:
                    break
                step /= 2
            before, now, age, upper = now, point, (age + 1) * (float(loss) <= upper), float(loss)
        yield 4 * lower / len(y), 4 * upper / len(y), steps


def against_accelerated(
    work: str, ours: Timing, apply_fn: Any, params: Any, x: Any, y: Any, patience: int = 10
) -> Row:
    """Race a timed `ntrf_bound`, whose gap is 1e-4, with this peer at a gap of 1e-2.

    The peer is stopped at `patience` times our time.
    """
    assert ours.result.certified.all()
    radii = np.asarray(ours.result.radii).tolist()
    path = partial(accelerated_path, apply_fn, params, x, y)
    list(path(radii[:2], gap=0.1))  # compiles
    start = time.perf_counter()
    found = list(path(radii, gap=1e-2, seconds=max(5, patience * ours.best)))
    seconds = time.perf_counter() - start
    for (lower, upper, _), value in zip(found, ours.result.upper, strict=False):
        assert (1 - 1e-3) * lower - 1e-6 <= value <= (1 + 1e-3) * upper + 1e-6
    note = f"{ours.result.route}; the peer closes {len(found)} of {len(radii)} radii to 1e-2"
    return Row(work, ours, "accelerated projected gradient", seconds, note)
