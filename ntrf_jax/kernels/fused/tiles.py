"""Tiles of embedded rows, cut up to suit the device."""

import dataclasses
import functools
import math
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import joblib
import numpy as np
from jax import lax

from ntrf_jax.devices import default_device, has_float64, on_cpu
from ntrf_jax.kernels.fused.dense import Factor, covariances
from ntrf_jax.kernels.fused.lines import Row, pair_of
from ntrf_jax.kernels.fused.plan import Plan
from ntrf_jax.kernels.fused.steps import Layout, Pair, Sides, advanced
from ntrf_jax.linalg.kernel import Kernel
from ntrf_jax.linalg.operator import with_dtype
from ntrf_jax.linalg.tiling import assemble, packed
from ntrf_jax.pytrees import is_traced, row_count, take_rows

# An accelerator takes this many pairs of positions at a time, a few dozen bytes each.
_ACCELERATOR_ENTRIES = 2**25
# Pairs are numbered in int32.
_MOST_ROWS_AT_ONCE = 46_340


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Tiles(Kernel):
    """Use it with float64 enabled. `dtype` is that of the result."""

    plan: Plan
    tangent: bool
    dtype: np.dtype

    @property
    def threads(self) -> int:
        """How many host threads share the pairs of a tile."""
        return joblib.cpu_count() if on_cpu() else 1

    @property
    def dtypes(self) -> tuple[Any, Any]:
        """Those of the covariances, and of all that may be narrower. A TPU has only float32."""
        wide = np.dtype(np.float64) if has_float64(default_device()) else self.dtype
        return wide, wide if self.plan.is_delicate else self.dtype

    @property
    def pairs_at_once(self) -> int | None:
        """The `batch_size` of a map over pairs of rows."""
        count = 1 if on_cpu() else _ACCELERATOR_ENTRIES // self.plan.entries
        return count if count > 1 else None

    def _value(self, pair: Pair) -> jax.Array:
        return (pair.nngp if pair.ntk is None else pair.ntk).astype(self.dtype)

    def _dense_value(self, first: jax.Array, left: Sides, right: Sides) -> jax.Array:
        narrow = self.dtypes[1]
        pair = Pair(first, jnp.zeros((), narrow) if self.tangent else None)
        return self._value(advanced(self.plan.tail, pair, left, right, Layout(1, narrow)))

    @jax.jit
    def _dense(self, a: Row, b: Row | None) -> jax.Array:
        def tile(a: tuple[Factor, Sides], b: tuple[Factor, Sides]) -> jax.Array:
            values = jax.vmap(jax.vmap(self._dense_value, (0, None, 0)), (0, 0, None))
            return values(covariances(a[0], b[0], self.dtypes[1]), a[1], b[1])

        def side(row: Row, first: int) -> tuple[Factor, Sides]:
            return Factor.of(row.channels, self.dtypes[0], first), row.tail

        return assemble(tile, side(a, 0), b and side(b, row_count(a)))

    @jax.jit
    def _listed(self, a: Row, b: Row, pairs: jax.Array, count: jax.Array | None) -> jax.Array:
        """Return the values of pairs of row numbers, or of the first `count`, in one program."""
        at_once = 1 if on_cpu() else max(1, _ACCELERATOR_ENTRIES // math.prod(self.plan.grid))

        @jax.checkpoint
        def of_pair(numbers: jax.Array) -> jax.Array:
            rows = take_rows(a, numbers[0]), take_rows(b, numbers[1])
            if self.dtype == np.float64:  # a solver may hand them back in float32
                rows = with_dtype(rows, self.dtype)
            options = {"tangent": self.tangent, "at_once": at_once}
            return self._value(pair_of(self.plan, *rows, self.dtypes[1], **options))

        if count is None:
            return lax.map(of_pair, pairs, batch_size=self.pairs_at_once)
        zeros = jnp.zeros(len(pairs), self.dtype)
        return lax.fori_loop(0, count, lambda i, out: out.at[i].set(of_pair(pairs[i])), zeros)

    def _values(self, a: Row, b: Row, i: Any, j: Any) -> jax.Array:
        if is_traced(a, b, i):
            return self._listed(a, b, jnp.stack([i, j], axis=1), None)
        pairs = np.stack([i, j], axis=1).astype(np.int32)
        if not on_cpu():
            return self._listed(a, b, pairs, None)
        # A pair's loops are too short for XLA to divide, so each core gets its own pairs.
        parts = np.array_split(pairs, cores := self.threads)
        room = -(-row_count(a) * row_count(b) // cores)  # the same for a tile and a triangle
        device = default_device()

        def of_part(part: np.ndarray) -> np.ndarray:
            with jax.enable_x64(True), jax.default_device(device):
                padded = np.pad(part, [(0, room - len(part)), (0, 0)])
                return np.asarray(self._listed(a, b, padded, np.int32(len(part))))[: len(part)]

        with ThreadPoolExecutor(cores) as threads:
            # Compile once, and in such a thread: the caller's JAX settings would make another key.
            threads.submit(of_part, pairs[:0]).result()
            return jax.device_put(np.concatenate(list(threads.map(of_part, parts))))

    def __call__(self, a: Row, b: Row) -> jax.Array:
        if not self.plan.grid:
            return self._dense(a, b)
        shape, xp = (row_count(a), row_count(b)), jnp if is_traced(a, b) else np
        return self._values(a, b, *xp.indices(shape, np.int32).reshape(2, -1)).reshape(shape)

    def among(self, a: Row) -> jax.Array:
        if not self.plan.grid:
            return self._dense(a, None)
        n, xp = row_count(a), jnp if is_traced(a) else np
        if n > _MOST_ROWS_AT_ONCE:
            raise ValueError(
                f"Under jit, vmap or grad this kernel takes at most {_MOST_ROWS_AT_ONCE:,} rows; "
                f"got {n:,}. Call it outside them, or on strips of rows."
            )
        # Each row meets the next half of the rows, going round.
        ahead, i = xp.divmod(xp.arange(packed(n, 0), dtype=np.int32), np.int32(n))
        return _mirrored(self._values(a, a, i, (i + ahead) % n), n)

    def diagonal(self, a: Row) -> jax.Array:
        if self.plan.grid:
            return self._values(a, a, *[np.arange(row_count(a))] * 2)
        own = Factor.of(a.channels, self.dtypes[0], 0).variances
        return jax.vmap(self._dense_value)(own, a.tail, a.tail)


@functools.partial(jax.jit, static_argnums=1)
def _mirrored(triangle: jax.Array, n: int) -> jax.Array:
    i, j = jnp.indices((n, n), np.int32)
    return triangle[jnp.minimum((j - i) % n * n + i, (i - j) % n * n + j)]
