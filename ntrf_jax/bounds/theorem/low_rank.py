"""Precondition Newton's system without its kernel, from the columns of a few examples.

With K ≈ F Fᵀ + δ and Λ̃ = (Λ⁻¹ + δ)⁻¹, the inverse of Λ⁻¹ + K is Λ̃ - Λ̃F (I + FᵀΛ̃F)⁻¹ FᵀΛ̃.
"""

import abc
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import cho_solve, solve_triangular

from ntrf_jax.bounds.theorem.features import Curvature, Features
from ntrf_jax.compat.xla import cross_product, matmul
from ntrf_jax.losses import Loss
from ntrf_jax.pytrees import pytree, static


class LowRank(abc.ABC):
    """F, and the typical diagonal entry δ that it misses."""

    features: jax.Array
    missed: jax.Array
    loss: Loss

    @abc.abstractmethod
    def times(self, inner: jax.Array, y: jax.Array) -> jax.Array:
        """Return Fv, shape (n, rivals)."""

    @abc.abstractmethod
    def transposed(self, numbers: jax.Array, y: jax.Array) -> jax.Array:
        """Return Fᵀa."""

    @abc.abstractmethod
    def core(self, curvature: Curvature, y: jax.Array) -> jax.Array:
        """Return FᵀΛF."""

    def inverse(
        self, curvature: Curvature, scale: float, y: np.ndarray
    ) -> Callable[[np.ndarray], np.ndarray]:
        """Return a function that applies about (Λ⁻¹ + scale · K)⁻¹."""
        damped, factor = _factored(self, curvature, scale, y)
        return lambda vectors: np.asarray(_solved(self, damped, factor, y, vectors))


@jax.jit
def _factored(
    low_rank: LowRank, curvature: Curvature, scale: float, y: jax.Array
) -> tuple[Curvature, jax.Array]:
    missed = scale * low_rank.missed
    own = curvature.own / (1 + missed * curvature.own * (low_rank.loss.outputs > 1))
    damped = Curvature(curvature.rivals / (1 + missed * curvature.rivals), own)
    core = low_rank.core(damped, y)
    # A larger core leaves the preconditioner positive definite, whatever the rounding.
    jitter = 32 * jnp.finfo(core.dtype).eps * jnp.diagonal(core).max()
    return damped, jnp.linalg.cholesky(
        core.astype(float) + (1 / scale + jitter) * jnp.eye(len(core))
    )


@jax.jit
def _solved(
    low_rank: LowRank, damped: Curvature, factor: jax.Array, y: jax.Array, vectors: jax.Array
) -> jax.Array:
    inner = cho_solve((factor, True), low_rank.transposed(damped.times(vectors), y))
    return damped.times(vectors - low_rank.times(inner, y))


@pytree
class _Shared(LowRank):
    """Every output has the same kernel, with `features` of shape (n, rank), and no two interact."""

    features: jax.Array
    missed: jax.Array
    loss: Loss = static()

    def times(self, inner: jax.Array, y: jax.Array) -> jax.Array:
        return self.loss.margins(matmul(self.features, inner.reshape(self.loss.outputs, -1).T), y)

    def transposed(self, numbers: jax.Array, y: jax.Array) -> jax.Array:
        return cross_product(self.loss.cotangents(numbers, y), self.features).ravel()

    def core(self, curvature: Curvature, y: jax.Array) -> jax.Array:
        (n, rank), k = self.features.shape, self.loss.outputs
        # Two outputs are tied by the product of their chances, and each row of ties adds up to 0.
        signed = self.loss.cotangents(curvature.rivals, y)
        chances = jnp.where(signed > 0, curvature.own, -signed)
        if k == 1:
            chances = jnp.sqrt(curvature.own * curvature.rivals)
        chances /= jnp.sqrt(curvature.total)
        rows = chances.astype(jnp.float32)[:, :, None] * self.features.astype(jnp.float32)[:, None]
        ties = cross_product(rows.reshape(n, -1), rows.reshape(n, -1))
        if k == 1:
            return ties
        same = jnp.eye(k, dtype=bool)[:, None, :, None]
        ties = jnp.where(same, 0, ties.reshape(k, rank, k, rank))
        return jnp.where(same, ties.sum(axis=2, keepdims=True), -ties).reshape(k * rank, -1)


@pytree
class _Exact(LowRank):
    """`features` has shape (rank, n, rivals), in the loss's basis."""

    features: jax.Array
    missed: jax.Array
    loss: Loss = static()

    def times(self, inner: jax.Array, y: jax.Array) -> jax.Array:
        return self.loss.from_basis(jnp.tensordot(inner, self.features, 1), y)

    def transposed(self, numbers: jax.Array, y: jax.Array) -> jax.Array:
        return jnp.tensordot(self.features, self.loss.to_basis(numbers, y), 2)

    def core(self, curvature: Curvature, y: jax.Array) -> jax.Array:
        margins = self.loss.from_basis(self.features, y)
        return jnp.tensordot(margins, curvature.times(margins), ((1, 2), (1, 2)))


@jax.jit
def _nystrom(columns: jax.Array, landmarks: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Return F, and how much of a landmark's own value the others typically miss."""
    corner, identity = columns[landmarks].astype(float), jnp.eye(len(landmarks))
    jitter = 8 * len(landmarks) * jnp.finfo(columns.dtype).eps * jnp.diagonal(corner).max() + 1e-100
    inverse = solve_triangular(
        jnp.linalg.cholesky(corner + jitter * identity), identity, lower=True
    )
    return matmul(columns.astype(float), inverse.T), jnp.median(1 / jnp.sum(inverse**2, axis=0))


def shared_low_rank(features: Features, weights: np.ndarray, landmarks: np.ndarray) -> LowRank:
    """Approximate Σ_g weights_g K_g from some examples, by one kernel for all the outputs."""
    columns = features.typical_columns(weights, landmarks)
    factor, missed = _nystrom(columns, landmarks)
    return _Shared(factor, missed, features.loss)


def exact_low_rank(features: Features, weights: np.ndarray, landmarks: np.ndarray) -> LowRank:
    """The same with the true kernel of every pair of outputs."""
    loss = features.loss
    factor, missed = _nystrom(features.columns(weights, landmarks), loss.places(landmarks))
    missed *= len(landmarks) < len(features.offset)
    return _Exact(factor.T.reshape(-1, *features.offset.shape), missed, loss)
