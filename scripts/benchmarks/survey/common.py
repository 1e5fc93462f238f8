"""The sizes of the survey, and its one way to make a row."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import ntrf_jax as ntrf
from benchmarks.harness import Inputs, Row, race, random_rows
from benchmarks.limits import Need

Call = Callable[[], Any]
KEY_SEED = 7


class Shape(NamedTuple):
    """A data set and a network."""

    n: int
    d: int
    width: int
    depth: int
    dtype: str = "float32"

    def __str__(self) -> str:
        text = f"n = {self.n:,}, d = {self.d:,}, m = {self.width}, L = {self.depth}"
        return text if self.dtype == "float32" else f"{text}, {self.dtype}"

    def arrays(self) -> tuple[tuple[jax.Array, ...], jax.Array, jax.Array]:
        """Return weights, rows and labels, and set the float64 flag to suit them."""
        jax.config.update("jax_enable_x64", self.dtype == "float64")
        x = jnp.asarray(random_rows(self.n, self.d), self.dtype)
        key = jax.random.key(KEY_SEED)
        params = ntrf.init_params(key, self.d, self.width, self.depth, dtype=self.dtype)
        return params, x, jnp.sign(x[:, 0])


def shapes(inputs: Inputs) -> list[Shape]:
    """From a call that is all overhead to one that is all products."""
    return [
        Shape(10, 784, 100, 5),
        Shape(1001, 2, 200, 20),
        Shape(3001, 3072, 700, 2),
        Shape(2111, 784, 555, 5, "float64"),
    ][: inputs.size(4, 1)]


def compare(
    work: str,
    ours: Call,
    peer: str,
    *peers: Call,
    need: Need | None = None,
    repeats: int = 3,
    tolerance: float = 2e-3,
) -> Row:
    """Time ours beside the fastest of a peer's set-ups, whose result must be the same."""
    mine, theirs = race(ours, *peers, repeats=repeats)
    for a, b in zip(jax.tree.leaves(mine.result), jax.tree.leaves(theirs.result), strict=True):
        assert np.linalg.norm(np.subtract(a, b)) <= tolerance * np.linalg.norm(b), work
    return Row(work, mine, peer, theirs.best, share=need.share(mine) if need else "")
