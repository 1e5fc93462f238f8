"""The matrix of a user's `kernel_fn`: on the fused path if it covers the network."""

import functools
import math
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from ntrf_jax.compat.stax_layers import layer_of
from ntrf_jax.kernels.function import DirectKernel, KernelFn, Kind, Probed, one_per_pair
from ntrf_jax.kernels.fused.kernel import FusedKernel
from ntrf_jax.kernels.fused.plan import NotCovered, plan_for
from ntrf_jax.kernels.fused.tiles import Tiles
from ntrf_jax.kernels.inputs import check_kernel_fits
from ntrf_jax.kernels.packing import attach_pattern, has_bound_pattern, pack_inputs, unbind_pattern
from ntrf_jax.linalg.strips import kernel_matrix
from ntrf_jax.linalg.tiling import assemble, largest_tile
from ntrf_jax.models.rows import as_array, as_rows, has_several_inputs
from ntrf_jax.precision import as_floats, unlisted
from ntrf_jax.progress import Progress
from ntrf_jax.pytrees import Rows, is_several, is_traced

# What a traced tile may hold, if every pair of a row's numbers takes a few arrays.
_TRACED_ENTRIES = 2**24


class KernelPath(NamedTuple):
    """How a `kernel_fn` is computed.

    Attributes:
        path: "fused", or "direct" if the function itself is called on tiles.
        layer: the first layer that the fused path does not cover, or None.
        reason: that in a sentence.
    """

    path: Literal["fused", "direct"]
    layer: str | None
    reason: str


def kernel_path(kernel: KernelFn, x: ArrayLike) -> KernelPath:
    """Say whether the kernel of rows like these takes the fused path, and if not, why."""
    if not callable(kernel):
        raise TypeError(_NOT_A_FUNCTION)
    if has_several_inputs(x):
        return KernelPath("direct", None, "The fused path takes one input per row.")
    try:
        plan_for(layer_of(kernel), _row_shape(np.shape(x), "x"))
    except NotCovered as error:
        name, why = error.args
        return KernelPath("direct", name, f"{name} {why}.")
    return KernelPath("fused", None, "The fused path covers every layer.")


_NOT_A_FUNCTION = "kernel must be a kernel_fn, the last of the three functions that stax returns."


def _row_shape(shape: tuple[int, ...], name: str) -> tuple[int, ...]:
    if len(shape) < 2 or 0 in shape:
        raise ValueError(
            f"{name} needs rows on its first axis and channels on its last; got {shape}."
        )
    return shape[1:]


def fused_kernel(
    kernel_fn: KernelFn, get: Kind, shape: tuple[int, ...], dtype: Any
) -> FusedKernel | None:
    """Return the kernel for rows of this shape, if the fused path covers it."""
    try:
        plan = plan_for(layer_of(kernel_fn), shape)
    except NotCovered:
        return None
    kernel = FusedKernel(Tiles(plan, get == "ntk", np.dtype(dtype)))
    kernel.check_fits()
    return kernel


def as_kernel_fn_inputs(x: Any) -> Rows:
    """Return a pytree of arrays for several inputs, and otherwise one array."""
    if has_several_inputs(x):
        return as_rows(x)
    return unlisted(x) if isinstance(x, list | tuple) else as_array(x)


def function_matrix(
    kernel_fn: KernelFn, get: Kind, x1: Any, x2: Any, progress: Progress, *, direct: bool
) -> jax.Array:
    """Return the matrix in the rows' dtype. It is traceable, and has reverse-mode derivatives."""
    if not callable(kernel_fn):
        raise TypeError(_NOT_A_FUNCTION)
    is_symmetric = x2 is None or (x2 is x1 and not has_bound_pattern(kernel_fn))
    inputs = [as_kernel_fn_inputs(x) for x in ([x1] if is_symmetric else [x1, x2])]
    if has_bound_pattern(kernel_fn):
        inputs = [attach_pattern(kernel_fn, x, side) for side, x in enumerate(inputs)]
        kernel_fn = unbind_pattern(kernel_fn)
    if is_several(inputs[0]):
        kernel_fn, inputs = pack_inputs(kernel_fn, *inputs)
    a, *others = as_floats(*inputs)
    b, shape = others[0] if others else None, _row_shape(a.shape, "x1")
    if b is not None and _row_shape(b.shape, "x2") != shape:
        raise ValueError(f"x1 and x2 need rows of one shape; got {a.shape} and {b.shape}.")
    n1, n2 = len(a), len(a if b is None else b)
    check_kernel_fits(a.dtype.itemsize, n1, n2, (a, b))
    options = {"reserved": a.dtype.itemsize * n1 * n2, "progress": progress}
    # An enclosing jit traces even constants, and a closure may hold a traced hyperparameter.
    is_staged = is_traced(a, b, jax.jit(jnp.negative)(0))
    if fused := None if direct else fused_kernel(kernel_fn, get, shape, a.dtype):
        if is_staged:
            return _traced(fused, a, b)
        with jax.enable_x64(True):
            return kernel_matrix(fused, a, b, **options)
    function = Probed.of(kernel_fn, get, a)
    if not is_staged and not function.encloses_tracers:
        return kernel_matrix(DirectKernel.of(function), a, b, **options)
    return _traced_directly(function, a, b)


def _traced_directly(function: Probed, a: jax.Array, b: jax.Array | None) -> jax.Array:
    def tile(a: jax.Array, b: jax.Array | None) -> jax.Array:
        with jax.default_matmul_precision("highest"):
            values = function.kernel_fn(a, b, function.get)
        return one_per_pair(values, a, a if b is None else b).astype(a.dtype)

    def diagonal(rows: jax.Array) -> jax.Array:  # which differs from a copy's value under dropout
        return jax.lax.map(lambda row: tile(row[None], None)[0, 0], rows)

    size = int(np.clip(math.sqrt(_TRACED_ENTRIES) / math.prod(a.shape[1:-1]), 1, largest_tile()))
    has_own = b is None and function.takes_none
    return assemble(tile, a, b, diagonal=diagonal if has_own else None, largest=size)


@functools.partial(jax.jit, static_argnums=0)
def _whole(kernel: FusedKernel, a: jax.Array, b: jax.Array | None) -> jax.Array:
    rows = kernel.embed(a)
    return kernel.embedded.among(rows) if b is None else kernel(rows, kernel.embed(b))


# JAX would differentiate later, when float64 is no longer enabled.
@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _traced(kernel: FusedKernel, a: jax.Array, b: jax.Array | None) -> jax.Array:
    with jax.enable_x64(True):
        return _whole(kernel, a, b)


def _pulled_back(kernel: FusedKernel, rows: Any, cotangent: jax.Array) -> Any:
    with jax.enable_x64(True):
        return jax.vjp(functools.partial(_whole, kernel), *rows)[1](cotangent)


_traced.defvjp(lambda kernel, a, b: (_traced(kernel, a, b), (a, b)), _pulled_back)
