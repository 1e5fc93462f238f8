"""The paper's bound and algorithm on users' models, their spectra, and learning curves."""

import os
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from scipy.sparse.linalg import eigsh

import ntrf_jax as ntrf
from benchmarks import tiled
from benchmarks.accelerated import against_accelerated
from benchmarks.harness import RADII, Case, Inputs, Row, race, timed
from benchmarks.own_models import SETTINGS, rows_for

_STEP_SIZE = 0.01


def digits_for(name: str, n: int, inputs: Inputs) -> tuple[Callable[..., Any], Any, Any, Any]:
    """Return a model's function and weights, and n of MNIST's rows with their classes."""
    from benchmarks.networks import NETWORKS

    network, x = NETWORKS[name](), rows_for(name, n, inputs)
    params = jax.jit(network.init)(jax.random.key(0), x[:1])["params"]

    def apply_fn(params: Any, x: jax.Array) -> Any:
        return network.apply({"params": params}, x)

    return apply_fn, params, x, np.asarray(inputs.images().labels[:n], np.int32)


def theorem(name: str, n: int, inputs: Inputs) -> Iterator[Row]:
    apply_fn, params, x, y = digits_for(name, inputs.size(n, 6), inputs)
    radii = RADII[: inputs.size(8, 1)]
    ours = timed(ntrf.ntrf_bound, ntrf.as_model(apply_fn, params), x, y, radii, repeats=1)
    work = f"`ntrf_bound`, {SETTINGS[name].title}, n = {len(y):,}"
    yield against_accelerated(work, ours, apply_fn, params, x, y)


def one_pass(name: str, n: int, inputs: Inputs) -> Iterator[Row]:
    apply_fn, params, x, y = digits_for(name, inputs.size(n, 6), inputs)

    @jax.jit
    def step(params: Any, moved: Any, row: jax.Array, label: jax.Array) -> Any:
        linearized = ntrf.load_neural_tangents().linearize(apply_fn, params)

        def loss(weights: Any) -> jax.Array:
            logits = linearized(weights, row[None])[0]
            return optax.softmax_cross_entropy_with_integer_labels(logits, label)

        return optax.tree.add_scale(moved, -_STEP_SIZE, jax.grad(loss)(moved))

    @jax.jit
    def scanned(params: Any, x: jax.Array, y: jax.Array) -> Any:
        return jax.lax.scan(lambda w, row: (step(params, w, *row), None), params, (x, y))[0]

    model = ntrf.as_model(apply_fn, params)
    learn = partial(ntrf.ntrf_sgd, jax.random.key(0), model, x, y, step_size=_STEP_SIZE)
    ours, peer = race(learn, partial(scanned, params, x, y), repeats=1)
    gap = optax.tree.norm(optax.tree.sub(ours.result.last, peer.result))
    assert gap < 1e-2 * jnp.linalg.norm(ours.result.distances), gap
    work = f"`ntrf_sgd`, {SETTINGS[name].title}, n = {len(y):,}"
    note = f"its first call {peer.first:.3g}"
    yield Row(work, ours, "scan over `neural_tangents.linearize`", peer.best, note)


def eigenpairs(inputs: Inputs) -> Iterator[Row]:
    apply_fn, params, x, _ = digits_for("mlp", inputs.size(20_000, 30), inputs)
    ((implementation, tile),) = SETTINGS["mlp"].neural_tangents.items()
    formed = tiled.neural_tangents(apply_fn, params, implementation, tile)
    formed.matrix(x[: 2 * tile])  # compiles

    def direct() -> np.ndarray:
        return eigsh(np.asarray(formed.matrix(x)), 20, tol=1e-4)[0][::-1]  # pyright: ignore

    ours = timed(partial(ntrf.spectrum, x, k=20, kernel=ntrf.as_model(apply_fn, params)), repeats=1)
    peer = timed(direct, repeats=0)
    np.testing.assert_allclose(ours.result.values, peer.result, rtol=1e-4)
    work = f"`spectrum`, top 20, {SETTINGS['mlp'].title}, n = {len(x):,}"
    yield Row(work, ours, "neural-tangents and `eigsh`", peer.best, ours.result.route)


def curve(inputs: Inputs) -> Iterator[Row]:
    images = inputs.images()
    chosen = np.flatnonzero(np.isin(images.labels, (3, 8)))[:: inputs.size(1, 10)]
    x, y = images.x[chosen], images.labels[chosen]
    ours, fit = race(partial(ntrf.learning_curve, x, y), lambda: ntrf.NTKClassifier().fit(x, y))
    work, note = f"`learning_curve`, n = {len(y):,}", f"guarantee {ours.result.guarantee.bound:.3%}"
    yield Row(work, ours, "one fit of `NTKClassifier`", fit.best, note)


def whole_curve(inputs: Inputs) -> Iterator[Row]:
    os.environ["NTRF_MEMORY_GB"] = "12"
    train, test = (inputs.images(split) for split in ("train", "test"))
    if inputs.quick:
        train, test = (train.take(np.arange(first, 5000, 50)) for first in (0, 1))
    call = partial(ntrf.learning_curve, train.x, train.labels, test=(test.x, test.labels))
    found = (ours := timed(call, repeats=0)).result
    note = f"guarantee {found.guarantee.bound:.3%}; test error {found.test_errors[-1]:.2%}"
    work = f"`learning_curve`, ten classes, n = {len(train.x):,} and {len(test.x):,} test rows"
    yield Row(work, ours, note=f"{note}; rounding {found.rounding:.1g}")


CASES: dict[str, Case] = {
    "theory-bound-mlp": partial(theorem, "mlp", 5000),
    "theory-bound-cnn": partial(theorem, "cnn", 1000),
    "theory-sgd-mlp": partial(one_pass, "mlp", 5000),
    "theory-sgd-cnn": partial(one_pass, "cnn", 1000),
    "theory-spectrum": eigenpairs,
    "theory-curve-binary": curve,
    "theory-curve-whole": whole_curve,
}
