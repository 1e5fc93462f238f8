"""Products at full precision, and the forms in which XLA runs them fast and right."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from ntrf_jax.devices import on_cpu

# For scripts/check_device.py, which also runs on older GPU images.
_FUSES_WRONGLY = jax.__version_info__ < (0, 12)

QUICK_COMPILATION = {"xla_backend_optimization_level": 0}
"""Compiler options for a program that runs once or twice."""


def matmul(a: jax.Array, b: jax.Array) -> jax.Array:
    """Return a @ b at full precision: the default is TF32 on GPUs and bfloat16 on TPUs."""
    pinned = functools.partial(jnp.matmul, precision=jax.lax.Precision.HIGHEST)
    if a.ndim > 1 and b.ndim > 1 and a.shape[-2] > 1 and b.shape[-1] > 1:
        product = pinned(a, b)
        # On a CPU, JAX 0.10 reads stray memory if it fuses a product with a constant matrix, such
        # as zeros, into a later sum. It fuses nothing across this selection.
        return jnp.where(product != product, jnp.nan, product) if _FUSES_WRONGLY else product
    # A CPU always multiplies at full precision, yet asking for it makes JAX 0.12's
    # matrix-vector products there up to 15 times slower.
    plain = functools.partial(jnp.matmul, precision=jax.lax.Precision.DEFAULT)
    return jax.lax.platform_dependent(a, b, cpu=plain, default=pinned)


def row_products(a: jax.Array, b: jax.Array) -> jax.Array:
    """Return a bᵀ. For one row of a, XLA's CPU backend would read bᵀ across its memory."""
    return matmul(b, a[0])[None] if len(a) == 1 else matmul(a, b.T)


def cross_product(a: jax.Array, b: jax.Array) -> jax.Array:
    """Return aᵀ b. XLA's fastest CPU product takes only a left factor that is really transposed."""
    return matmul(jax.lax.optimization_barrier(a.T), b)


def materialize(compute: Callable[[], jax.Array], index: jax.Array) -> jax.Array:
    """Return compute() as a buffer of its own, given any traced, non-negative index.

    XLA's CPU backend otherwise fuses a tile's arithmetic into the slice update that stores it,
    which runs on one thread. It ignores optimization barriers there, but not a branch.
    """
    if not on_cpu():  # a branch would make the host wait for the device
        return compute()
    like = jax.eval_shape(compute)
    return lax.cond(index >= 0, compute, lambda: jnp.zeros(like.shape, like.dtype))
