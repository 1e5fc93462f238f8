"""The kernel functions."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import ntrf_jax as ntrf
from benchmarks import peers
from benchmarks.harness import DEPTH, Case, Inputs, Row, random_rows, timed
from benchmarks.limits import analytic_need, empirical_need
from benchmarks.survey.common import Shape, compare, shapes

# Rows, columns (None for a symmetric kernel), features and depth.
SIZES = (
    (10, None, 784, 5),
    (333, None, 2, 20),
    (3001, None, 2, 2),
    (2503, 777, 784, 20),
    (6007, None, 784, 5),
    (5003, None, 3072, 2),
)


def analytic(dtype: str, inputs: Inputs) -> Iterator[Row]:
    jax.config.update("jax_enable_x64", dtype == "float64")
    sizes = SIZES[: inputs.size(len(SIZES), 2)]
    calls = [(ntrf.analytic_ntk, "ntk", size) for size in sizes]
    for function, get, (n1, n2, d, depth) in [*calls, (ntrf.analytic_nngp, "nngp", sizes[-2])]:
        x1 = jnp.asarray(random_rows(n1, d))
        x2 = None if n2 is None else jnp.asarray(random_rows(n2, d, 1))
        yield compare(
            f"`{function.__name__}`, {n1:,} × {n2 or n1:,}, d = {d:,}, L = {depth}, {dtype}",
            partial(function, x1, x2, depth=depth),
            "neural-tangents",
            partial(peers.analytic_kernel_fn(depth, d, get), x1, x2),
            need=analytic_need(n1, n2, d, dtype),
        )


def largest(inputs: Inputs) -> Iterator[Row]:
    """A matrix of 10 GB, which the peer can only make in strips. One of them is timed."""
    x, strips = jnp.asarray(random_rows(inputs.size(50_021, 1021), 784)), 50
    strip, work = x[: len(x) // strips], f"`analytic_ntk`, {len(x):,} × {len(x):,}, d = 784, L = 5"
    # Keeping only the rows that are compared leaves room for a second call.
    ours = timed(lambda: ntrf.analytic_ntk(x, depth=DEPTH)[: len(strip)], repeats=1)
    peer = timed(peers.analytic_kernel_fn(DEPTH, 784), strip, x)
    assert np.abs(np.triu(ours.result - peer.result, 1)).max() < 3e-5
    share = analytic_need(len(x), None, 784, "float32").share(ours)
    yield Row(work, ours, "neural-tangents", strips * peer.best, f"{strips} × one strip", share)

    x, mesh = x[: len(x) // 10], jax.make_mesh((jax.device_count(),), ("devices",))
    kernel, kernel_fn = (
        partial(ntrf.analytic_ntk, depth=DEPTH),
        peers.analytic_kernel_fn(DEPTH, 784),
    )
    yield compare(
        f"`sharded_kernel` and `gather`, {len(x):,} × {len(x):,}, d = 784, L = 5",
        lambda: ntrf.sharded_kernel(kernel, x, mesh=mesh).gather(),
        "neural-tangents",
        lambda: np.asarray(kernel_fn(x)),
        need=analytic_need(len(x), len(x), 784, "float32"),
    )


def _empirical_rows(shape: Shape) -> Iterator[Row]:
    params, x, _ = shape.arrays()
    flipped, model = [w.T for w in params], peers.transposed_network
    whole = peers.empirical_kernel_fn(lambda p, x: model(p, x) / shape.width**0.5)

    @jax.jit
    def by_layer(p: Any, x: jax.Array) -> jax.Array:
        def kernel(i: int) -> jax.Array:
            one = peers.empirical_kernel_fn(lambda w, x: model([*p[:i], w, *p[i + 1 :]], x))
            return one(p[i], x) / shape.width

        return jnp.stack([kernel(i) for i in range(len(p))])

    need = empirical_need(params, shape.n, shape.dtype)
    for name, ours, peer in (
        ("empirical_ntk", partial(ntrf.empirical_ntk, params), whole),
        ("layer_ntks", partial(ntrf.layer_ntks, params), by_layer),
        ("model_ntk", partial(ntrf.model_ntk, model, flipped), peers.empirical_kernel_fn(model)),
    ):
        work, theirs = f"`{name}`, {shape}", partial(peer, flipped, x)
        yield compare(work, partial(ours, x), "neural-tangents", theirs, need=need)


def empirical(inputs: Inputs) -> Iterator[Row]:
    for shape in shapes(inputs):
        yield from _empirical_rows(shape)


CASES: dict[str, Case] = {
    **{f"analytic-{dtype}": partial(analytic, dtype) for dtype in ("float32", "float64")},
    "largest": largest,
    "empirical": empirical,
}
