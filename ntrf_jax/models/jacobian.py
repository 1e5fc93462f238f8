"""Products with a model's Jacobian on any number of rows, a chunk at a time."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ntrf_jax.models.base import Arrays, Derivative, Linear, chunk_size
from ntrf_jax.pytrees import Rows, row_count, take_rows


class Jacobian:
    """Keeps the chunks that fit in `room` bytes, and computes the others again for each product."""

    def __init__(self, derivative: Derivative, x: Rows, weight_bytes: int, room: float = 0) -> None:
        self.derivative, self.x, self.n = derivative, x, row_count(x)
        self.size = chunk_size(self.n, 2 * derivative.linear_bytes, weight_bytes)
        self.chunk_bytes = self.size * derivative.linear_bytes + weight_bytes
        self.room, self._kept = room, dict[int, Linear]()

    @property
    def whole_bytes(self) -> int:
        """The memory of all the chunks."""
        return -(-self.n // self.size) * self.chunk_bytes

    def _rows(self, start: int) -> Rows:
        return take_rows(self.x, np.minimum(start + np.arange(self.size), self.n - 1))

    def chunks(self) -> Iterator[Linear]:
        """Yield each chunk's linearization. Copies of the last row fill the last one."""
        for start in range(0, self.n, self.size):
            linear = self._kept.get(start)
            if linear is None:
                linear = self.derivative.linear(self._rows(start))
                if (len(self._kept) + 1) * self.chunk_bytes <= self.room:
                    self._kept[start] = linear
            yield linear

    @functools.cached_property
    def outputs(self) -> np.ndarray:
        """f(x), shape (n, k)."""
        parts = (self.derivative.outputs(self._rows(i)) for i in range(0, self.n, self.size))
        return np.concatenate(list(map(np.asarray, parts)))[: self.n]

    def push(self, delta: Arrays) -> np.ndarray:
        """Return JΔ, shape (n, k)."""
        return self.push_and_pull(delta, None)[0]

    def pull(self, cotangents: np.ndarray) -> Arrays:
        """Return Jᵀa for a of shape (n, k)."""
        return self.push_and_pull(None, cotangents)[1]

    def pull_by_group(self, cotangents: np.ndarray, group_of: tuple[int, ...]) -> Arrays:
        """The same with an a for each group, shape (groups, n, k)."""
        parts = zip(self.chunks(), self._cut(cotangents), strict=True)
        return functools.reduce(_plus, (p.pull_by_group(a, group_of) for p, a in parts), [])

    def push_and_pull(self, delta: Arrays | None, cotangents: np.ndarray | None) -> tuple[Any, Any]:
        """Return either or both, from one pass over the rows."""
        pushed, total = [], []
        delta = delta and _converted(delta, self.derivative.dtype)
        parts = [] if cotangents is None else self._cut(cotangents)
        for i, linear in enumerate(self.chunks()):
            if delta:
                pushed.append(np.asarray(linear.push(delta)))
            if parts:
                total = _plus(total, linear.pull(parts[i]))
        return delta and np.concatenate(pushed)[: self.n], total

    def _cut(self, cotangents: np.ndarray) -> list[np.ndarray]:
        widths = [(0, 0)] * (cotangents.ndim - 2) + [(0, -self.n % self.size), (0, 0)]
        padded = np.pad(cotangents, widths).astype(self.derivative.dtype)
        return np.split(padded, padded.shape[-2] // self.size, axis=-2)


def _plus(total: Arrays, part: Arrays) -> Arrays:
    # Running ahead of the device would keep every chunk alive.
    return jax.block_until_ready(_added(total, part) if total else part)


@functools.partial(jax.jit, static_argnums=1)
def _converted(arrays: Arrays, dtype: np.dtype) -> Arrays:
    return [array.astype(dtype) for array in arrays]


@functools.partial(jax.jit, donate_argnums=0)
def _added(total: Arrays, part: Arrays) -> Arrays:
    return list(map(jnp.add, total, part))
