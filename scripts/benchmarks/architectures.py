"""The kernels of stax networks, per pair of rows, against neural-tangents' own."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import ntrf_jax as ntrf
from benchmarks.harness import Case, Inputs, Row, timed

# The title, our number of rows, and the peer's batch sizes.
SETTINGS = {
    "pooled": ("4 convolutions, global pooling", 32, (1, 2, 3)),
    "myrtle": ("Myrtle-5", 32, (1, 2, 3)),
    "residual": ("residual, with pooling", 32, (1, 2, 3)),
    "flattened": ("7 convolutions, `Flatten`", 500, (8, 16, 32, 64)),
    "dense": ("6 `Dense` layers, raw norms", 4000, (250, 500, 1000, 4000)),
    "deep": ("21 convolutions, global pooling, 32 × 32 × 3", 12, (1, 2)),
}


def network(name: str) -> Any:
    """Return a `kernel_fn`. Every layer has a bias."""
    stax, scales = ntrf.load_neural_tangents().stax, {"W_std": 2**0.5, "b_std": 0.1}
    conv, dense = partial(stax.Conv, 1, padding="SAME", **scales), stax.Dense(1, **scales)
    block, pool = [conv((3, 3)), stax.Relu()], stax.AvgPool((2, 2), (2, 2))

    def residual(stride: int) -> Any:
        main = stax.serial(stax.Relu(), conv((3, 3), (stride, stride)), stax.Relu(), conv((3, 3)))
        skip = stax.Identity() if stride == 1 else conv((1, 1), (stride, stride))
        return stax.serial(stax.FanOut(2), stax.parallel(main, skip), stax.FanInSum())

    layers = {
        "pooled": [*4 * block, stax.GlobalAvgPool()],
        "myrtle": [*2 * block, pool, *block, pool, *block, stax.GlobalAvgPool()],
        "residual": [conv((3, 3)), residual(1), residual(2), stax.Relu(), stax.GlobalAvgPool()],
        "flattened": [*7 * block, stax.Flatten()],
        "dense": 5 * [dense, stax.Relu()],
        "deep": [*21 * block, stax.GlobalAvgPool()],
    }
    return stax.serial(*layers[name], dense)[2]


def rows_for(name: str, n: int, inputs: Inputs) -> np.ndarray:
    if name == "deep":
        return np.random.default_rng(0).normal(size=(n, *[inputs.size(32, 4)] * 2, 3))
    images = inputs.images().x[:n, :: inputs.size(1, 4), :: inputs.size(1, 4)] / 255
    return images.reshape(n, -1) if name == "dense" else images[..., None]


def architecture(name: str, dtype: type, inputs: Inputs) -> Iterator[Row]:
    (title, n, batches), kernel_fn = SETTINGS[name], network(name)
    n, batches = inputs.size(n, 4), [2] if inputs.quick else batches
    peer, seconds = jax.jit(lambda a, b: kernel_fn(a, b, "ntk")), {}
    with jax.enable_x64(dtype is np.float64):
        x = jnp.asarray(rows_for(name, n, inputs), dtype)
        ours = timed(partial(ntrf.analytic_ntk, x, kernel=kernel_fn), repeats=1)
        for size in batches:
            timing = timed(peer, x[:size], x[-size:], repeats=1)
            gap = np.abs(timing.result - ours.result[:size, -size:]).max() / ours.result.max()
            assert gap < (1e-3 if dtype is np.float32 else 1e-7), gap  # the peer's own rounding
            seconds[size] = timing.best / size**2
    best, pairs = min(seconds, key=seconds.__getitem__), n * (n + 1) / 2
    note = f"{1e3 * ours.best / pairs:.3g} ms a pair against {1e3 * seconds[best]:.3g}"
    work = f"{title}, n = {n:,}, {np.dtype(dtype).name}"
    yield Row(work, ours, f"neural-tangents, batch {best}", pairs * seconds[best], note)


CASES: dict[str, Case] = {
    f"stax-{name}-{np.dtype(dtype).name}": partial(architecture, name, dtype)
    for name in SETTINGS
    for dtype in (np.float32, np.float64)
}
