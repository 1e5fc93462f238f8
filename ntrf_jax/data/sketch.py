"""A short random projection of each row, which roughly preserves the distances between rows."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ntrf_jax.pytrees import Rows

SKETCH_SIZE = 32


def sketch_rows(x: Rows) -> Any:
    """Return shape (n, SKETCH_SIZE), as a NumPy array for NumPy inputs. It can be traced.

    Entry j sums every SKETCH_SIZE-th feature from the j-th on, each times a fixed random weight.
    Equal rows get equal sketches, and rows of up to SKETCH_SIZE features lose nothing.
    """
    random, sketches = np.random.default_rng(0), []
    for leaf in jax.tree.leaves(x):
        xp, rows = jnp if isinstance(leaf, jax.Array) else np, leaf.reshape(len(leaf), -1)
        if rows.dtype != np.float64:
            rows = rows.astype(np.float32 if xp is jnp else float)
        full_count, remainder = divmod(rows.shape[1], SKETCH_SIZE)
        shape = full_count + 1, SKETCH_SIZE
        weights = random.choice([-1, 1], shape) * random.uniform(0.75, 1.25, shape)
        weights = weights.astype(rows.dtype)
        head = rows[:, : full_count * SKETCH_SIZE].reshape(len(rows), full_count, SKETCH_SIZE)
        tail = xp.pad(rows[:, full_count * SKETCH_SIZE :], [(0, 0), (0, SKETCH_SIZE - remainder)])
        if xp is np:  # without a temporary as large as the rows
            sketches.append(np.einsum("nab,ab->nb", head, weights[:-1]) + tail * weights[-1])
        else:
            sketches.append(jnp.sum(head * weights[None, :-1], axis=1) + tail * weights[-1:])
    return sum(sketch.astype(sketches[0].dtype) for sketch in sketches)
