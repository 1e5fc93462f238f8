"""Algorithm 1. Float32 runs drift apart, so their first margins are compared."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from benchmarks import peers
from benchmarks.harness import DEPTH

import ntrf_jax as ntrf
from device_checks.check import Check, Size, examples, typical_gap, widened

_COMPARED = 12


def _signed(n: int) -> tuple[jax.Array, jax.Array]:
    x, labels = examples(n)
    return jnp.asarray(x), jnp.asarray(2.0 * labels - 1)


@partial(jax.jit, static_argnums=(0, 1))
def _scan(linearized: bool, model: peers.Model, start: Any, x: Any, y: Any, step: Any) -> Any:
    if linearized:
        model = ntrf.load_neural_tangents().linearize(model, start)
    return peers.scan_sgd(model, start, x, y, step)


def _error(linearized: bool, params: Any, x: Any, y: Any, step: float, margins: Any) -> float:
    inputs = widened((params, x[:_COMPARED], y[:_COMPARED]))
    return typical_gap(margins[:_COMPARED], _scan(linearized, peers.network, *inputs, step)[1])


def single(width: int, linearized: bool, size: Size) -> Check:
    n, width = size((2048, width), (512, min(width, 1500)), (20, 16))
    (x, y), key = _signed(n), jax.random.key(0)
    params = ntrf.init_params(key, 784, width, DEPTH)
    trainer = ntrf.ntrf_sgd if linearized else ntrf.sgd
    return Check(
        f"`{trainer.__name__}`, m = {width}, n = {n:,}",
        lambda: trainer(key, params, x, y, step_size=1 / width).margins,
        "scan over optax",
        [partial(_scan, linearized, *layout, x, y, 1 / width) for layout in peers.layouts(params)],
        partial(_error, linearized, params, x, y, 1 / width),
        1e-4,
    )


def sweep(size: Size) -> Check:
    n, width, count = size((2048, 512, 16), (512, 256, 2), (20, 16, 1))
    (x, y), steps = _signed(n), np.array([0.5, 1]) / width
    first = ntrf.init_params(jax.random.key(0), 784, width, DEPTH)

    def one(seed: Any, step: Any, x: jax.Array, y: jax.Array) -> Any:
        params = ntrf.init_params(jax.random.key(seed), 784, width, DEPTH)
        return peers.scan_sgd(peers.network, params, x, y, step)[1]

    pairs = np.repeat(range(count), 2), np.tile(steps, count)
    return Check(
        f"`sgd_sweep`, {2 * count} runs, m = {width}, n = {n:,}",
        partial(ntrf.sgd_sweep, range(count), steps, x, y, width=width, depth=DEPTH, shuffle=False),
        "that scan, vmapped",
        [partial(jax.jit(jax.vmap(one, (0, 0, None, None))), *pairs, x, y)],
        lambda found: _error(False, first, x, y, steps[1], found.margins[0, 1]),
        1e-4,
    )


CHECKS: dict[str, Callable[[Size], Check]] = {
    **{f"sgd-{width}": partial(single, width, False) for width in (256, 1024, 4096)},
    "sgd-linearized": partial(single, 1024, True),
    "sgd-sweep": sweep,
}
