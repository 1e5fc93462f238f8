"""The bounds on all of MNIST, even against odd digits."""

from collections.abc import Iterator
from functools import partial

import jax
import numpy as np

import ntrf_jax as ntrf
from benchmarks.harness import DEPTH, RADII, Case, Inputs, Row, timed


def _parity(inputs: Inputs, n: int) -> tuple[np.ndarray, np.ndarray]:
    data = inputs.images().take(np.arange(0, 5000, 20) if inputs.quick else np.arange(n))
    return ntrf.normalize_rows(data.x), ntrf.binary_labels(data.labels % 2, positive=0)


def complexity(inputs: Inputs) -> Iterator[Row]:
    x, y = _parity(inputs, 60_000)
    route = "cached" if inputs.quick else "auto"
    ours = timed(partial(ntrf.ntk_bound, x, y, depth=DEPTH, infimum=False, route=route), repeats=0)
    lower, upper = ours.result.bracket
    assert upper <= (1 + 1e-4) * lower
    note = f"from {lower:.7f} to {upper:.7f}, {ours.result.route} route"
    yield Row(f"complexity, even against odd, n = {len(x):,}", ours, note=note)


def theorem(inputs: Inputs) -> Iterator[Row]:
    (x, y), width = _parity(inputs, 60_000), inputs.size(256, 16)
    params = ntrf.init_params(jax.random.key(0), 784, width, DEPTH)
    ours = timed(ntrf.ntrf_bound, params, x, y, RADII, repeats=0)
    assert ours.result.certified.all()
    note = f"all certified, {ours.result.route} route"
    yield Row(f"Theorem 3.3, n = {len(x):,}, m = {width}, 8 radii", ours, note=note)


def matrix_free(n: int, inputs: Inputs) -> Iterator[Row]:
    """The peak comes in the first steps, so a rough solve shows it."""
    x, y = _parity(inputs, n)
    model = ntrf.NTKRegressor(preprocessing="none", route="matrix_free", tolerance=0.5)
    yield Row(
        f"matrix-free solve to a residual of 0.5, n = {len(x):,}", timed(model.fit, x, y, repeats=0)
    )


CASES: dict[str, Case] = {
    "scale-complexity": complexity,
    "scale-theorem": theorem,
    **{f"scale-memory-{n}": partial(matrix_free, n) for n in (6000, 30_000, 60_000)},
}
