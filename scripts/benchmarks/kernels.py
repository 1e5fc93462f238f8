"""The analytic and the empirical kernel."""

from collections.abc import Iterator
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import ntrf_jax as ntrf
from benchmarks import peers
from benchmarks.harness import DEPTH, Case, Inputs, Row, race
from benchmarks.limits import analytic_need, empirical_need


def analytic(n: int, dtype: str, inputs: Inputs) -> Iterator[Row]:
    jax.config.update("jax_enable_x64", dtype == "float64")
    x = jnp.asarray(inputs.digits(n).x, dtype)
    kernel_fn = peers.analytic_kernel_fn(DEPTH, 784)
    ours, peer = race(partial(ntrf.analytic_ntk, x, depth=DEPTH), partial(kernel_fn, x))
    # neural-tangents' own diagonal is inexact.
    gap = np.abs(np.triu(ours.result - peer.result, 1)).max()
    assert gap < (1e-10 if dtype == "float64" else 3e-5), gap
    work, need = (
        f"analytic kernel, n = {len(x):,}, {dtype}",
        analytic_need(len(x), None, 784, dtype),
    )
    yield Row(work, ours, "neural-tangents", peer.best, share=need.share(ours))


def empirical(inputs: Inputs) -> Iterator[Row]:
    x, width = jnp.asarray(inputs.digits(4000).x), inputs.size(1024, 32)
    params = ntrf.init_params(jax.random.key(0), 784, width, DEPTH)
    kernel_fn = peers.empirical_kernel_fn(lambda p, x: peers.transposed_network(p, x) / width**0.5)
    flipped = [w.T for w in params]
    ours, peer = race(partial(ntrf.empirical_ntk, params, x), partial(kernel_fn, flipped, x))
    assert jnp.linalg.norm(ours.result - peer.result) < 1e-4 * jnp.linalg.norm(peer.result)
    work = f"empirical kernel, n = {len(x):,}, m = {width}"
    share = empirical_need(params, len(x), "float32").share(ours)
    yield Row(work, ours, "neural-tangents, implementation 3", peer.best, share=share)


CASES: dict[str, Case] = {
    **{
        f"analytic-{n}-{dtype}": partial(analytic, n, dtype)
        for n in (4000, 11982)
        for dtype in ("float32", "float64")
    },
    "empirical": empirical,
}
