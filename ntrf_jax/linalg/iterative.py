"""Conjugate gradients on many right-hand sides, and the Nyström preconditioner."""

import functools
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.linalg import solve_triangular
from jax.typing import ArrayLike, DTypeLike

from ntrf_jax.compat.xla import cross_product, matmul
from ntrf_jax.linalg.operator import Operator
from ntrf_jax.pytrees import pytree


class Preconditioner(Protocol):
    """A pytree that applies an approximate inverse to vectors of shape (N, k)."""

    def solve(self, vectors: jax.Array) -> jax.Array: ...


@pytree
class Nystrom:
    """The inverse of D + F Fᵀ, where F Fᵀ reproduces the kernel's landmark columns."""

    root: jax.Array  # D^(-1/2), shape (N, 1)
    features: jax.Array  # G = D^(-1/2) F, shape (N, rank)
    core: jax.Array  # inverse Cholesky factor of I + GᵀG

    def solve(self, vectors: jax.Array) -> jax.Array:
        scaled = self.root * vectors
        inner = matmul(self.core, matmul(scaled.T, self.features).T)
        return self.root * (scaled - matmul(self.features, matmul(inner.T, self.core).T))


@functools.partial(jax.jit, static_argnames="dtype")
def nystrom(kernel: Operator, shift: jax.Array, landmarks: ArrayLike, dtype: DTypeLike) -> Nystrom:
    """Approximate the inverse of kernel + diag(shift), for entries accurate to `dtype`."""
    landmarks = jnp.asarray(landmarks)
    columns = kernel.columns(landmarks).astype(shift.dtype)
    corner = columns[landmarks]
    identity = jnp.eye(len(landmarks), dtype=shift.dtype)
    # This jitter can change the number of iterations, but not their limit.
    jitter = 8 * len(landmarks) * jnp.finfo(dtype).eps * jnp.abs(jnp.diagonal(corner))
    jitter += 1e-8 * shift[landmarks] + 1e-30
    features = matmul(columns, _inverse_factor(corner + jnp.diag(jitter)).T)
    missed = jnp.maximum(kernel.diagonal() - jnp.sum(features**2, axis=1), 0)
    root = lax.rsqrt(shift + missed + 1e-2 * jnp.mean(missed))[:, None]
    features *= root
    return Nystrom(root, features, _inverse_factor(identity + cross_product(features, features)))


def _inverse_factor(matrix: jax.Array) -> jax.Array:
    identity = jnp.eye(len(matrix), dtype=matrix.dtype)
    return solve_triangular(jnp.linalg.cholesky(matrix), identity, lower=True)


class Iterate(NamedTuple):
    """The state of conjugate gradients, from which a run can go on."""

    solution: jax.Array
    residual: jax.Array
    direction: jax.Array
    energy: jax.Array  # rᵀ P⁻¹ r at the last step, per column
    steps: jax.Array


@jax.jit
def start_iterate(rhs: ArrayLike) -> Iterate:
    """Return the state at the zero vector."""
    rhs = jnp.asarray(rhs)
    zeros = jnp.zeros_like(rhs)
    return Iterate(zeros, rhs, zeros, jnp.ones_like(rhs[0]), jnp.zeros((), jnp.int32))


@jax.jit
def conjugate_gradients(
    kernel: Operator,
    shift: jax.Array,
    preconditioner: Preconditioner,
    state: Iterate,
    target: ArrayLike,
    step_limit: ArrayLike,
    mask: ArrayLike = 1.0,
) -> Iterate:
    """Iterate on kernel + diag(shift) until each column's residual norm is at most `target`.

    A 0/1 `mask` of shape (N, k) restricts each column's system to its own rows. The run also ends
    at `step_limit` steps in all, or on NaN.
    """

    def open_columns(state: Iterate) -> jax.Array:
        return jnp.linalg.norm(state.residual, axis=0) > target

    def step(state: Iterate) -> Iterate:
        moving = open_columns(state)
        smoothed = preconditioner.solve(state.residual) * mask
        energy = jnp.sum(state.residual * smoothed, axis=0)
        direction = smoothed + jnp.where(moving, energy / state.energy, 0) * state.direction
        image = (kernel.product(direction) + shift[:, None] * direction) * mask
        length = jnp.where(moving, energy / jnp.sum(direction * image, axis=0), 0)
        solution, residual = state.solution + length * direction, state.residual - length * image
        return Iterate(solution, residual, direction, energy, state.steps + 1)

    return lax.while_loop(lambda s: open_columns(s).any() & (s.steps < step_limit), step, state)
