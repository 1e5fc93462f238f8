"""The spectral norm of a linear map that is only known by its products."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from ntrf_jax.compat.xla import matmul

_STEPS = 40


def spectral_norm(
    apply: Callable[[jax.Array], jax.Array], size: int, dtype: DTypeLike
) -> jax.Array:
    """Return ‖A‖₂ for v ↦ Av by 40 Lanczos steps: exact up to that size, else just below."""
    start = jax.random.normal(jax.random.key(0), (size,), jnp.float32).astype(dtype)
    transpose = jax.linear_transpose(apply, start)

    def extend(
        carry: tuple[jax.Array, jax.Array], row: jax.Array
    ) -> tuple[tuple[jax.Array, jax.Array], jax.Array]:
        basis, vector = carry
        before = jnp.linalg.norm(vector)
        for _ in range(2):  # twice restores orthogonality to rounding
            vector -= matmul(matmul(basis, vector), basis)
        length = jnp.linalg.norm(vector)
        # What is left of a vector that the basis already spans is rounding, and is dropped.
        fresh = length > 16 * jnp.finfo(dtype).eps * before
        vector = jnp.where(fresh, vector / jnp.where(fresh, length, 1), 0)
        image = apply(vector)
        return (basis.at[row].set(vector), transpose(image)[0]), image

    steps = min(_STEPS, size)
    _, images = lax.scan(extend, (jnp.zeros((steps, size), dtype), start), jnp.arange(steps))
    return jnp.sqrt(jnp.linalg.eigvalsh(matmul(images, images.T))[-1])
