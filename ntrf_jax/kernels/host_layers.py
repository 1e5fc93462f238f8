"""The paper's network's layer kernels in float64 on a CPU, where BLAS is 1.5 times as fast as XLA.

It goes layer by layer, so beside the tiles it holds two layers' values and each unit's sign.
"""

import itertools
from collections.abc import Sequence

import jax
import numpy as np

from ntrf_jax.linalg.operator import StoredKernel
from ntrf_jax.linalg.tiling import packed, split_evenly
from ntrf_jax.precision import shareable
from ntrf_jax.progress import Progress

_LARGEST_TILE = 1024


def working_bytes(weights: Sequence[np.ndarray], n: int) -> int:
    """Return the memory that `layer_kernels` takes beside its result."""
    return n * (16 * max(max(w.shape) for w in weights) + sum(map(len, weights)))


def layer_kernels(
    weights: Sequence[np.ndarray], x: np.ndarray, progress: Progress
) -> tuple[np.ndarray, list[StoredKernel]]:
    """Return f(x) and each layer's kernel. Use it inside `float64()`."""
    count, size = split_evenly(len(x), _LARGEST_TILE, 8)
    tiles = [shareable((packed(count, 0), size, size)) for _ in weights]
    pairs, scratch = np.transpose(np.tril_indices(count)), np.empty((size, size))
    total, done = len(pairs) * (2 * len(weights) - 1), itertools.count()

    def gram(values: np.ndarray, layer: int, multiplied: bool) -> None:
        strips = values.reshape(count, size, -1)
        for tile, (i, j) in zip(tiles[layer], pairs, strict=True):
            progress("kernel", next(done), total)
            np.matmul(strips[i], strips[j].T, out=scratch if multiplied else tile)
            if multiplied:
                tile *= scratch

    values, active = np.pad(x, [(0, count * size - len(x)), (0, 0)]), []
    for layer, w in enumerate(weights[:-1]):
        gram(values, layer, False)
        values = values @ w.T
        active.append(np.maximum(values, 0, out=values) > 0)
    gram(values, -1, False)
    outputs = values.shape[1] ** 0.5 * (values @ weights[-1][0])[: len(x)]
    values[:] = weights[-1]
    for layer in reversed(range(len(active))):
        values *= active.pop()
        gram(values, layer, True)
        values = values @ weights[layer] if layer else values
    return outputs, [StoredKernel(jax.device_put(array, may_alias=True)) for array in tiles]
