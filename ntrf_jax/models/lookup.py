"""Gradients of an embedding table, alone or tied to a dense layer."""

from typing import Self

import jax
import jax.numpy as jnp

from ntrf_jax.compat.xla import matmul
from ntrf_jax.linalg.tiling import assemble, largest_tile
from ntrf_jax.models.blocks import Block, gram_in_pieces, piece_width
from ntrf_jax.models.outer import Outer, position_products
from ntrf_jax.pytrees import pytree, static


@pytree
class Lookup(Block):
    """φ(x) is a table of `words` rows, with backward[t] added to row tokens[t] for each t.

    `tokens` has shape (n, T), and `backward` (n, T, D).
    """

    tokens: jax.Array
    backward: jax.Array
    words: int = static()

    @property
    def size(self) -> int:
        """The number of entries in φ(x)."""
        return self.words * self.backward.shape[2]

    def _tables(self, backward: jax.Array) -> jax.Array:
        rows = jnp.arange(len(backward), dtype=jnp.int32)[:, None]
        zeros = jnp.zeros((len(backward), self.words, backward.shape[2]), backward.dtype)
        return zeros.at[rows, self.tokens].add(backward)

    def flat(self) -> jax.Array:
        """Return φ(x), shape (n, size)."""
        return self._tables(self.backward).reshape(len(self.tokens), -1)

    def gram(self, other: Self | None) -> jax.Array:
        _, positions, width = self.backward.shape
        if positions**2 <= 2 * self.words:
            return assemble(_over_pairs, self, other, largest=_tile_rows(positions))
        step = min(width, max(1, piece_width() // self.words))

        def piece(block: Lookup, i: jax.Array) -> jax.Array:
            columns = i * step + jnp.arange(step, dtype=i.dtype)
            part = block.backward.at[:, :, columns].get(mode="fill", fill_value=0)
            return block._tables(part).reshape(len(part), -1)

        return gram_in_pieces(piece, -(-width // step), self, other)

    def adjoint(self, coefficients: jax.Array) -> jax.Array:
        """Return Jᵀa, shape (words, D)."""
        zeros = jnp.zeros((self.words, self.backward.shape[2]), self.backward.dtype)
        return zeros.at[self.tokens].add(self.backward * coefficients[:, None, None])

    def apply(self, delta: jax.Array) -> jax.Array:
        return jnp.sum(delta[self.tokens] * self.backward, axis=(1, 2))


def _tile_rows(positions: float) -> int:
    return max(1, int(2 * largest_tile() / positions))


def _over_pairs(a: Lookup, b: Lookup) -> jax.Array:
    products = position_products(a.backward[:, None], b.backward[:, None])[0]
    same = a.tokens.T[:, :, None, None] == b.tokens.T[None, None]
    return jnp.sum(jnp.where(same, products, 0), axis=(0, 2))


@pytree
class Tied(Block):
    """The sum of a table's gradients from its lookups and from its products.

    `dense` has a matrix for each output, and its `inputs` run over the table's rows.
    """

    lookup: Lookup
    dense: Outer

    @property
    def size(self) -> int:
        """The number of entries in φ(x)."""
        return self.lookup.size

    def flat(self) -> jax.Array:
        """Return φ(x), shape (n, size)."""
        tables, dense = self.lookup.flat(), matmul(self.dense.inputs.mT, self.dense.backward)
        return tables + dense.swapaxes(1, 2).reshape(tables.shape)

    def gram(self, other: Self | None) -> jax.Array:
        _, outputs, positions, _ = self.dense.backward.shape
        rows = _tile_rows((outputs * positions * self.lookup.tokens.shape[1]) ** 0.5)

        def cross(a: Tied, b: Tied) -> jax.Array:
            # Only the looked-up words matter, so the tiles need not copy the whole vocabulary.
            numbers = jnp.arange(len(b.dense.inputs), dtype=jnp.int32)

            def tile(lookup: Lookup, chosen: jax.Array) -> jax.Array:
                weights = b.dense.inputs[chosen[None, None], :, :, lookup.tokens.T[:, :, None]]
                backward = lookup.backward.reshape(*lookup.tokens.shape, outputs, -1).swapaxes(1, 2)
                products = position_products(backward, b.dense.backward[chosen])
                return jnp.sum(products * weights.transpose(3, 0, 1, 4, 2), axis=(0, 1, 3))

            return assemble(tile, a.lookup, numbers, largest=rows)

        own = self.lookup.gram(other and other.lookup) + self.dense.gram(other and other.dense)
        forth = cross(self, other or self)
        return own + (forth + (forth if other is None else cross(other, self)).T)

    def adjoint(self, coefficients: jax.Array) -> jax.Array:
        table = self.lookup.adjoint(coefficients)
        return table + self.dense.adjoint(coefficients)[0].swapaxes(0, 1).reshape(table.shape)

    def apply(self, delta: jax.Array) -> jax.Array:
        by_output = delta.reshape(len(delta), self.dense.inputs.shape[1], -1).swapaxes(0, 1)
        return self.lookup.apply(delta) + self.dense.apply(by_output[None])
