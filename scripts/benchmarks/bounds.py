"""The two bounds."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import ntrf_jax as ntrf
from benchmarks import peers
from benchmarks.accelerated import against_accelerated, paper_as_classifier
from benchmarks.harness import DEPTH, RADII, Case, Inputs, Row, race, timed
from benchmarks.limits import empirical_need, solve_need


def theorem_row(work: str, params: Any, x: Any, y: Any, repeats: int = 0) -> Row:
    """Time `ntrf_bound` of the paper's network."""
    ours = timed(ntrf.ntrf_bound, params, x, y, RADII, repeats=repeats)
    classes = np.asarray(y > 0, np.int32)
    apply_fn, weights = paper_as_classifier(params)
    row = against_accelerated(work, ours, apply_fn, weights, jnp.asarray(x), classes, patience=4)
    share = empirical_need(params, len(x), "float64").share(ours)
    return row._replace(share=share * (ours.result.route == "dense"))


def theorem(inputs: Inputs) -> Iterator[Row]:
    task, width = inputs.digits(), inputs.size(1024, 32)
    params = ntrf.init_params(jax.random.key(0), 784, width, DEPTH)
    work = f"Theorem 3.3, n = {len(task.x):,}, m = {width}, 8 radii"
    yield theorem_row(work, params, task.x, task.y)


def complexity(inputs: Inputs) -> Iterator[Row]:
    task, random = inputs.digits(), np.random.default_rng(0)
    labels = np.array(
        [ntrf.flip_labels(random, task.y, k / 20) for k in range(11) for _ in range(20)]
    )
    kernel_fn = peers.analytic_kernel_fn(DEPTH, 784)

    def direct() -> np.ndarray:
        with jax.enable_x64(True):
            halves = peers.whitened(kernel_fn(task.x), labels.T)
        return np.sqrt(np.mean(halves**2, axis=0))

    ours, peer = race(partial(ntrf.ntk_bound, task.x, labels, depth=DEPTH), direct, repeats=1)
    np.testing.assert_allclose(ours.result.complexity, peer.result, rtol=1e-6)
    work = f"complexity curve, n = {len(task.x):,}, 220 label vectors"
    share = solve_need(len(task.x), 784).share(ours)
    yield Row(work, ours, "neural-tangents and Cholesky", peer.best, share=share)


CASES: dict[str, Case] = {"theorem": theorem, "complexity": complexity}
