"""Algorithm 1, alone and in sweeps."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import ntrf_jax as ntrf
from benchmarks import peers
from benchmarks.harness import DEPTH, Case, Inputs, Row, race
from benchmarks.limits import sgd_need

# In float32 a unit that rounds to the other side of zero makes runs drift apart, so their
# beginnings are compared here. The tests compare whole runs in float64.
COMPARED = 64


def _examples(inputs: Inputs, n: int) -> tuple[jax.Array, jax.Array]:
    task = inputs.digits(n)
    return jnp.asarray(task.x), jnp.asarray(task.y)


def _check(ours: Any, theirs: Any) -> None:
    gap = np.abs(np.asarray(ours) - np.asarray(theirs))[..., :COMPARED]
    assert np.median(gap) < 1e-3, np.median(gap)


def single(width: int, n: int, linearized: bool, inputs: Inputs) -> Iterator[Row]:
    (x, y), width = _examples(inputs, n), inputs.size(width, 32)
    key = jax.random.key(0)
    params = ntrf.init_params(key, 784, width, DEPTH)
    trainer = ntrf.ntrf_sgd if linearized else ntrf.sgd

    @partial(jax.jit, static_argnums=0)
    def scan(model: peers.Model, start: Any, x: jax.Array, y: jax.Array) -> Any:
        if linearized:
            model = ntrf.load_neural_tangents().linearize(model, start)
        return peers.scan_sgd(model, start, x, y, 1 / width)

    scans = [partial(scan, *layout, x, y) for layout in peers.layouts(params)]
    ours, peer = race(partial(trainer, key, params, x, y, step_size=1 / width), *scans, repeats=2)
    _check(ours.result.margins, peer.result[1])
    name = "scan over `neural_tangents.linearize`" if linearized else "scan over optax"
    work = f"`{trainer.__name__}`, m = {width}, n = {len(x):,}"
    yield Row(work, ours, name, peer.best, share=sgd_need(params, len(x), linearized).share(ours))


def sweep(width: int, n: int, inputs: Inputs) -> Iterator[Row]:
    (x, y), width = _examples(inputs, n), inputs.size(width, 32)
    seeds, steps = range(4), [0.5 / width, 1 / width]

    def one(layout: int, seed: Any, step_size: Any, x: jax.Array, y: jax.Array) -> Any:
        params = ntrf.init_params(jax.random.key(seed), 784, width, DEPTH)
        return peers.scan_sgd(*peers.layouts(params)[layout], x, y, step_size)[1]

    def looped(run: Any) -> list[Any]:
        return [run(*pair, x, y) for pair in zip(*pairs, strict=True)]

    pairs, runs = (np.repeat(seeds, 2), np.tile(steps, 4)), [partial(one, 0), partial(one, 1)]
    ours, peer = race(
        partial(ntrf.sgd_sweep, seeds, steps, x, y, width=width, depth=DEPTH, shuffle=False),
        *(partial(looped, jax.jit(run)) for run in runs),
        *(partial(jax.jit(jax.vmap(run, (0, 0, None, None))), *pairs, x, y) for run in runs),
        repeats=2,
    )
    _check(ours.result.margins.reshape(8, -1), peer.result)
    name = f"that scan, {'looped' if isinstance(peer.result, list) else 'vmapped'}"
    need = sgd_need(ntrf.init_params(jax.random.key(0), 784, width, DEPTH), 8 * len(x))
    work = f"`sgd_sweep`, 8 runs, m = {width}, n = {len(x):,}"
    yield Row(work, ours, name, peer.best, share=need.share(ours))


CASES: dict[str, Case] = {
    **{
        f"sgd-{width}": partial(single, width, n, False)
        for width, n in ((256, 8000), (500, 4000), (896, 2000), (1024, 2000), (1792, 700))
    },
    "sweep-256": partial(sweep, 256, 2000),
    "sweep-1024": partial(sweep, 1024, 256),
    "ntrf-sgd": partial(single, 1024, 2000, True),
}
