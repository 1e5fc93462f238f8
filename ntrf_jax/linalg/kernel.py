"""What the tilers and the solvers know about a kernel."""

import abc
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from ntrf_jax.linalg.tiling import grid_for
from ntrf_jax.pytrees import Rows, row_count, tree_bytes


def restarting[**P, T](job: Callable[P, T]) -> Callable[P, T]:
    """Begin a job again whenever its embedding changes."""

    @functools.wraps(job)
    def run(*args: P.args, **kwargs: P.kwargs) -> T:
        while True:
            try:
                return job(*args, **kwargs)
            except EmbeddingChanged:
                continue

    return run


class Kernel(abc.ABC):
    """`embed` does the work of each row once, and the other methods take its result.

    `embedded` is a pytree whose values are leaves, so a program never keeps an old one.
    """

    costly = False
    """Whether an entry takes so long that the matrix is worth keeping from the start."""

    knows_copies = False
    """Whether a row may have another value with itself, in `among`, than with a copy."""

    @property
    def entry_error(self) -> float:
        """The share of the diagonal by which the entries' errors may shift an eigenvalue."""
        return float(np.finfo(float).eps)

    @property
    def is_rounded(self) -> bool:
        """Whether the entries were computed in float32."""
        return self.entry_error >= float(np.finfo(np.float32).eps)

    def embed(self, x: Rows) -> Rows:
        """Return what tiles need to know about these rows."""
        return jax.device_put(x)

    @property
    def embedded(self) -> "Kernel":
        """The part of this kernel that works on embedded rows. It may be passed to jit."""
        return self

    @abc.abstractmethod
    def __call__(self, a: Rows, b: Rows, /) -> jax.Array:
        """Return the tile of two sets of rows, in their dtype."""

    def among(self, a: Rows) -> jax.Array:
        """Return the tile of rows with themselves."""
        return self(a, a)

    def diagonal(self, a: Rows) -> jax.Array:
        """Return each row's own value."""
        return jnp.diagonal(self.among(a))

    def row_bytes(self, x: Rows) -> int:
        """Return the size of one embedded row."""
        return tree_bytes(x) // row_count(x)

    def strip_size(self, n: int) -> int:
        """Return how many of n rows to embed at a time, memory allowing."""
        return grid_for(n)[1]


class FeatureKernel(Kernel):
    """A kernel ⟨φ(a), φ(b)⟩ whose products need no tiles, and so are linear in n."""

    @abc.abstractmethod
    def product(self, a: Rows, vectors: jax.Array) -> jax.Array:
        """Return among(a) @ vectors for shape (n, k)."""


class EmbeddingChanged(Exception):
    """Raised by `embed` if rows embedded earlier no longer match, so that the job starts again."""
