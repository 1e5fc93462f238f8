"""The classifier, at a size that fits one matrix and at one that does not."""

import time
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg
from sklearn.ensemble import RandomForestClassifier

import ntrf_jax as ntrf
from benchmarks import peers
from benchmarks.harness import DEPTH, Case, Inputs, Row, race, timed
from benchmarks.limits import solve_need

_MOST_EPOCHS = 5


class _Kernels(NamedTuple):
    """The paper's kernel under both names that `predict` reads."""

    ntk: jax.Array
    nngp: jax.Array


def _split(inputs: Inputs, train: int, test: int) -> tuple[ntrf.Dataset, ntrf.Dataset]:
    if inputs.quick:
        return inputs.images().take(np.arange(0, 5000, 10)), inputs.images().take(
            np.arange(1, 5000, 50)
        )
    return inputs.images().take(np.arange(train)), inputs.images("test").take(np.arange(test))


def classifier(inputs: Inputs) -> Iterator[Row]:
    train, test = _split(inputs, 10_000, 2000)
    kernel_fn, nt = peers.analytic_kernel_fn(DEPTH, 784), ntrf.load_neural_tangents()

    def as_neural_tangents(x1: Any, x2: Any, get: Any) -> Any:
        kernel = kernel_fn(x1, x2)
        return kernel if isinstance(get, str) else _Kernels(kernel, kernel)

    @jax.jit
    def ensemble(x: jax.Array, labels: jax.Array, new: jax.Array) -> jax.Array:
        predict = nt.predict.gradient_descent_mse_ensemble(
            as_neural_tangents, x, jnp.eye(10)[labels] - 0.1, diag_reg=1e-3
        )
        return jnp.argmax(predict(x_test=new, get="ntk"), axis=1)

    def theirs() -> jax.Array:
        return ensemble(ntrf.normalize_rows(train.x), train.labels, ntrf.normalize_rows(test.x))

    model = ntrf.NTKClassifier()  # it also chooses its ridge and calibrates, unlike the peer
    ours, peer = race(lambda: model.fit(train.x, train.labels).predict(test.x), theirs, repeats=1)
    accuracy = [np.mean(timing.result == test.labels) for timing in (ours, peer)]
    assert np.mean(ours.result == peer.result) > 0.985
    work = f"`NTKClassifier`, {len(train.x):,} + {len(test.x):,} images"
    note = f"accuracy {accuracy[0]:.2%} against {accuracy[1]:.2%}"
    share = solve_need(len(train.x), 784).share(ours)
    yield Row(work, ours, "`gradient_descent_mse_ensemble`, jitted", peer.best, note, share)


def ridge_choice(inputs: Inputs) -> Iterator[Row]:
    train = _split(inputs, 10_000, 1)[0]
    table = np.random.default_rng(0).normal(size=(len(train.x), 21))
    noisy = np.sin(table[:, 0]) + table[:, 1] * table[:, 2] + table[:, 20]
    for name, kind, x, y in (
        ("images", ntrf.NTKClassifier, train.x, train.labels),
        ("noisy rows of 20 columns", ntrf.NTKRegressor, table[:, :20], noisy),
    ):
        first = timed(kind().fit, x, y, repeats=0)
        fixed = kind(ridge=first.result.ridge_)
        ours, peer = race(partial(kind().fit, x, y), partial(fixed.fit, x, y))
        note = f"ridge {ours.result.ridge_:g}; choosing it adds {ours.best / peer.best - 1:.0%}"
        work = f"`{kind.__name__}.fit`, {len(x):,} {name}"
        yield Row(
            work, first._replace(best=ours.best), "the same with that ridge given", peer.best, note
        )


def tables(inputs: Inputs) -> Iterator[Row]:
    """Mean accuracy over the sets and folds of an archive with NAME/x, y, train and test."""
    if inputs.tables is None:
        return
    archive = dict(np.load(inputs.tables))
    names = sorted({key.split("/")[0] for key in archive})[: inputs.size(len(archive), 1)]

    def accuracy(model: Any) -> float:
        folds = (
            [archive[f"{name}/{part}"] for part in ("x", "y", "train", "test")] for name in names
        )
        return float(
            np.mean(
                [
                    model.fit(x[train], y[train]).score(x[test], y[test])
                    for x, y, trains, tests in folds
                    for train, test in zip(trains, tests, strict=True)
                ]
            )
        )

    ours, forest = (
        timed(accuracy, model, repeats=0)
        for model in (ntrf.NTKClassifier(), RandomForestClassifier(random_state=0, n_jobs=-1))
    )
    note = f"mean accuracy {ours.result:.2%} against {forest.result:.2%}"
    yield Row(
        f"`NTKClassifier`, {len(names)} tables", ours, "a forest of 100 trees", forest.best, note
    )


def _eigenpro(train: ntrf.Dataset, test: ntrf.Dataset, goal: float) -> tuple[float, int, float]:
    """Ma and Belkin's EigenPro 2 on our float32 kernel: seconds, epochs and accuracy.

    It stops at the first epoch that reaches `goal`, and only its last prediction is charged.
    """
    start, kernel = time.perf_counter(), partial(ntrf.analytic_ntk, depth=3)
    x, new = (jnp.asarray(ntrf.normalize_rows(data.x)) for data in (train, test))
    targets, random, n = jnp.eye(10)[train.labels] - 0.1, np.random.default_rng(0), len(x)
    size, batch = min(4000, n), min(1000, n)
    sample, top = random.choice(n, size, replace=False), size // 10
    values, vectors = scipy.linalg.eigh(
        kernel(x[sample]), subset_by_index=(size - top - 1, size - 1)
    )
    damping = jnp.asarray(vectors[:, 1:] * np.sqrt((1 - values[0] / values[1:]) / values[1:]))
    rate = 1 / (2 + (batch - 1) * values[0] / size)  # 2 is the kernel's diagonal

    @jax.jit
    def step(alpha: jax.Array, rows: jax.Array, x: jax.Array) -> jax.Array:
        block = kernel(x[rows], x)
        error = rate * (block @ alpha - targets[rows])
        return (
            alpha.at[rows]
            .add(-error)
            .at[sample]
            .add(damping @ (damping.T @ (block[:, sample].T @ error)))
        )

    alpha, seconds, epoch = jnp.zeros((n, 10)), 0.0, 0
    while True:
        epoch += 1
        for rows in random.permutation(n).reshape(-1, batch):
            alpha = step(alpha, rows, x).block_until_ready()
        trained = time.perf_counter()
        scores = np.concatenate([kernel(part, x) @ alpha for part in jnp.split(new, 10)])
        seconds += trained - start
        accuracy, start = float(np.mean(scores.argmax(axis=1) == test.labels)), time.perf_counter()
        if accuracy >= goal or epoch == _MOST_EPOCHS:
            return seconds + start - trained, epoch, accuracy


def full_mnist(inputs: Inputs) -> Iterator[Row]:
    train, test = _split(inputs, 60_000, 10_000)
    model = ntrf.NTKClassifier(depth=3)
    ours = timed(lambda: model.fit(train.x, train.labels).score(test.x, test.labels), repeats=0)
    work, note = (
        f"`NTKClassifier`, {len(train.x):,} + {len(test.x):,} images",
        f"accuracy {ours.result:.2%}, {model.route_} route",
    )
    seconds, epochs, accuracy = _eigenpro(train, test, ours.result - 0.001)
    yield Row(
        work,
        ours,
        "EigenPro 2 on our kernel",
        seconds,
        f"{note}; the peer {accuracy:.2%} after {epochs} epochs",
    )


def default_mnist(inputs: Inputs) -> Iterator[Row]:
    (train, test), model = _split(inputs, 60_000, 10_000), ntrf.NTKClassifier()
    ours = timed(lambda: model.fit(train.x, train.labels).predict_proba(test.x), repeats=0)
    accuracy, confidence = (
        np.mean(ours.result.argmax(axis=1) == test.labels),
        ours.result.max(axis=1).mean(),
    )
    note = (
        f"accuracy {accuracy:.2%} at a mean confidence of {confidence:.2%}, ridge {model.ridge_:g}"
    )
    yield Row(f"`NTKClassifier()`, {len(train.x):,} + {len(test.x):,} images", ours, note=note)


CASES: dict[str, Case] = {
    "classifier": classifier,
    "ridge": ridge_choice,
    "tables": tables,
    "scale-classifier": full_mnist,
    "scale-defaults": default_mnist,
}
