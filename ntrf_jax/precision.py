"""Dtype and precision rules shared by the whole package."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from ntrf_jax.devices import float64_device


def _unwrapped(values: Any) -> Any:
    """Turn host integers into floats if JAX, without float64, would wrap them round."""
    if isinstance(values, jax.Array) or jax.config.jax_enable_x64:
        return values
    array = np.asarray(values)
    is_wide = array.dtype.kind in "iu" and array.itemsize > 4 and array.size
    return (
        array.astype(np.float32) if is_wide and (array != array.astype(np.int32)).any() else array
    )


def unlisted(values: Any) -> Any:
    """Return one array. Passed to jit, each number of a list would be an argument."""
    if not isinstance(values, list | tuple):
        return _unwrapped(values)
    try:
        return jnp.asarray(values)
    except OverflowError:
        return jnp.asarray(values, float)


def as_floats(*arrays: ArrayLike) -> tuple[jax.Array, ...]:
    """Convert to the widest floating dtype among the arrays, and at least float32."""
    converted = [a if isinstance(a, jax.Array) else jnp.asarray(unlisted(a)) for a in arrays]
    dtypes = [array.dtype for array in converted]
    if any(dtype.kind == "c" for dtype in dtypes):
        raise ValueError("Complex arrays are not supported.")
    dtype = jax.dtypes.canonicalize_dtype(
        np.float64 if np.dtype(np.float64) in dtypes else np.float32
    )
    return tuple(a if a.dtype == dtype and not a.weak_type else a.astype(dtype) for a in converted)


def shareable(shape: tuple[int, ...]) -> np.ndarray:
    """Return an empty float64 array that starts at a multiple of 64, so JAX need not copy it."""
    size = 8 * math.prod(shape)
    raw = np.empty(size + 64, np.uint8)
    return raw[-raw.ctypes.data % 64 :][:size].view(float).reshape(shape)


def float64_copy(values: Any) -> jax.Array:
    """Widen an array without compiling a program for its shape. Use it inside `float64()`."""
    (wide := shareable(np.shape(values)))[...] = values
    return jax.device_put(wide, may_alias=True)


@contextlib.contextmanager
def float64() -> Iterator[None]:
    """Compute in float64 with JAX's standard promotion, whatever the caller's flags say."""
    with (
        jax.enable_x64(True),
        jax.default_device(float64_device()),
        jax.default_matmul_precision("highest"),
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("allow"),
    ):
        yield
