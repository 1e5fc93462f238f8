"""A block holds the per-example gradients φ(x) of some weights, in a form that is cheap to use.

With several outputs, φ(x) is their gradients side by side, so a Gram matrix sums over them.
"""

import abc
import functools
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import lax

from ntrf_jax.compat.xla import cross_product, matmul, row_products
from ntrf_jax.linalg.tiling import largest_tile, mirrored_lower
from ntrf_jax.pytrees import pytree, row_count

# Rows with more numbers than this are multiplied in pieces, and not copied for each tile.
_NARROW = 2**14


def piece_width() -> int:
    """Return how many numbers of each row to multiply at a time: on a CPU they stay in cache."""
    return 16 * largest_tile()


class Block(abc.ABC):
    """A pytree of arrays whose first axis runs over the rows."""

    @property
    def is_narrow(self) -> bool:
        """Whether a tile is a few plain products, which are best done with other blocks'."""
        return False

    @abc.abstractmethod
    def gram(self, other: Any) -> jax.Array:
        """Return ⟨φ(a_i), φ(b_j)⟩ with the same block of other rows, or with None of its own."""

    @abc.abstractmethod
    def adjoint(self, coefficients: jax.Array) -> jax.Array:
        """Return Jᵀa = Σ_i a_i φ(x_i), in the block's own layout."""

    @abc.abstractmethod
    def apply(self, delta: jax.Array) -> jax.Array:
        """Return JΔ = ⟨φ(x_i), Δ⟩ for a Δ in that layout."""

    def squared_norms(self) -> jax.Array:
        """Return ‖φ(x_i)‖²."""
        return lax.map(
            lambda row: jax.tree.map(lambda array: array[None], row).gram(None)[0, 0], self
        )

    def product(self, vectors: jax.Array) -> jax.Array:
        """Return J Jᵀ vectors for shape (n, k), in time linear in n."""
        return lax.map(lambda column: self.apply(self.adjoint(column)), vectors.T).T


@pytree
class RankOne(Block):
    """φ(x) = outer(backward, inputs): a dense layer that is used once.

    If `backward` has k times as many rows, each row of `inputs` serves k in turn.
    """

    inputs: jax.Array
    backward: jax.Array

    @property
    def is_narrow(self) -> bool:
        widest = max(self.inputs.shape[1], self.backward.shape[1])
        return len(self.inputs) == len(self.backward) and widest <= _NARROW

    def gram(self, other: Self | None) -> jax.Array:
        theirs = other and (other.inputs, other.backward)
        h, b = map(gram_of, (self.inputs, self.backward), theirs or (None, None))
        k = len(b) // len(h)
        return (
            (h[:, None, :, None] * b.reshape(len(h), k, -1, k)).reshape(b.shape) if k > 1 else h * b
        )

    def adjoint(self, coefficients: jax.Array) -> jax.Array:
        return cross_product(self.backward * coefficients[:, None], self.inputs)

    def apply(self, delta: jax.Array) -> jax.Array:
        return jnp.sum(row_products(self.inputs, delta) * self.backward, axis=1)

    def squared_norms(self) -> jax.Array:
        return jnp.sum(self.inputs**2, axis=-1) * jnp.sum(self.backward**2, axis=-1)


@pytree
class Gradients(Block):
    """φ(x) written out, shape (n, size)."""

    values: jax.Array

    @property
    def is_narrow(self) -> bool:
        return self.values.shape[1] <= _NARROW

    def gram(self, other: Self | None) -> jax.Array:
        return gram_of(self.values, other and other.values)

    def adjoint(self, coefficients: jax.Array) -> jax.Array:
        return matmul(coefficients, self.values)

    def apply(self, delta: jax.Array) -> jax.Array:
        return matmul(self.values, delta)

    def squared_norms(self) -> jax.Array:
        return jnp.sum(self.values**2, axis=-1)

    def product(self, vectors: jax.Array) -> jax.Array:
        return matmul(self.values, matmul(vectors.T, self.values).T)


def gram_of(a: jax.Array, b: jax.Array | None) -> jax.Array:
    """Return a bᵀ, or a aᵀ."""
    width = piece_width()
    if b is not None or len(a) < largest_tile() or a.shape[1] < 2 * width:
        return matmul(a, (a if b is None else b).T)
    count, rest = divmod(a.shape[1], width)
    whole = gram_in_pieces(lambda a, i: lax.dynamic_slice_in_dim(a, i * width, width, 1), count, a)
    return whole + gram_of(a[:, -rest:], None) if rest else whole


def gram_in_pieces(
    piece: Callable[[Any, jax.Array], jax.Array], count: int, a: Any, b: Any = None
) -> jax.Array:
    """Return Σ_i piece(a, i) piece(b, i)ᵀ. Without b, only three of its quarters are computed."""
    n = row_count(a)
    sides, pairs = ([a], [(0, 0)]) if b is None else ([a, b], [(0, 1)])
    cuts = [slice(None)] * 2
    if halved := b is None and n >= largest_tile():
        sides, cuts = [a, a], [slice(n // 2), slice(n // 2, n)]
        pairs = [(0, 0), (1, 0), (1, 1)]

    def products(i: jax.Array) -> list[jax.Array]:
        pieces = [piece(side, i)[cut] for side, cut in zip(sides, cuts, strict=False)]
        return [matmul(pieces[p], pieces[q].T) for p, q in pairs]

    def add(totals: list[jax.Array], i: jax.Array) -> tuple[list[jax.Array], None]:
        return list(map(jnp.add, totals, jax.checkpoint(products)(i))), None

    steps = jnp.arange(count, dtype=jnp.int32)
    zeros = [jnp.zeros(s.shape, s.dtype) for s in jax.eval_shape(products, jnp.int32(0))]
    parts = lax.scan(add, zeros, steps)[0]
    if halved:
        return mirrored_lower(jnp.block([[parts[0], parts[1].T], [parts[1], parts[2]]]))
    return parts[0]


def gram_sum(a: Sequence[Block], b: Sequence[Block]) -> jax.Array:
    """Return the kernel of several blocks together."""
    return functools.reduce(jnp.add, [p.gram(q) for p, q in zip(a, b, strict=True)])
