"""Give a `kernel_fn` several inputs per row, packed into the one array that the tilers take."""

import dataclasses
import functools
import itertools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ntrf_jax.kernels.function import KernelFn, Kind
from ntrf_jax.models.rows import describe_row_shapes
from ntrf_jax.pytrees import Rows, row_count


@dataclasses.dataclass(frozen=True)
class UnpackingKernelFn:
    """Calls `kernel_fn` on the inputs that packed rows hold. `types` are those of one row."""

    kernel_fn: KernelFn
    structure: Any
    types: tuple[tuple[tuple[int, ...], np.dtype], ...]

    def __call__(self, a: jax.Array, b: jax.Array | None, get: Kind) -> Any:
        return self.kernel_fn(self._unpack_rows(a), b if b is None else self._unpack_rows(b), get)

    def _unpack_rows(self, packed: jax.Array) -> Rows:
        ends = itertools.accumulate(math.prod(shape) for shape, _ in self.types[:-1])
        leaves = []
        for part, (shape, dtype) in zip(jnp.split(packed, list(ends), 1), self.types, strict=True):
            is_index = dtype.kind in "iu"
            leaves.append(part.reshape(-1, *shape).astype(int if is_index else packed.dtype))
        return jax.tree.unflatten(self.structure, leaves)


def pack_inputs(kernel_fn: KernelFn, *inputs: Rows) -> tuple[KernelFn, list[Any]]:
    """Return an equivalent function of arrays with shape (n, size, 1), and `inputs` as such."""
    shapes = [describe_row_shapes(x) for x in inputs]
    if shapes[0] != shapes[-1]:
        raise ValueError(f"A kernel_fn needs rows of one shape; got {shapes[0]} and {shapes[-1]}.")
    leaves, structure = jax.tree.flatten(inputs[0])
    types = tuple((leaf.shape[1:], leaf.dtype) for leaf in leaves)

    def pack_rows(x: Rows) -> Any:
        parts = [leaf.reshape(len(leaf), -1, 1) for leaf in jax.tree.leaves(x)]
        is_on_host = all(isinstance(part, np.ndarray) for part in parts)
        return (np if is_on_host else jnp).concatenate(parts, axis=1)

    return UnpackingKernelFn(kernel_fn, structure, types), list(map(pack_rows, inputs))


@dataclasses.dataclass(frozen=True)
class _PatternKernelFn:
    """A function of rows (x, pattern), which hands each tile its own part of the patterns."""

    bound: functools.partial[Any]

    def __call__(self, a: Rows, b: Rows | None, get: Kind) -> Any:
        patterns = a[1], (a if b is None else b)[1]
        return self.bound(a[0], b and b[0], get, pattern=patterns)


def has_bound_pattern(kernel_fn: KernelFn) -> bool:
    """Return whether this is `functools.partial(kernel_fn, pattern=...)`, as for `Aggregate`."""
    return isinstance(kernel_fn, functools.partial) and bool(kernel_fn.keywords.get("pattern"))


def unbind_pattern(kernel_fn: Any) -> KernelFn:
    """Return the function that takes the result of `attach_pattern`."""
    return _PatternKernelFn(kernel_fn)


def attach_pattern(kernel_fn: Any, x: Rows, side: int) -> Rows:
    """Return (x, pattern) with the pattern that `kernel_fn` binds for x1 (`side` 0) or x2 (1)."""
    patterns = kernel_fn.keywords["pattern"]
    pattern = patterns[0] if patterns[side] is None else patterns[side]
    if len(pattern) != row_count(x):
        raise ValueError(f"pattern[{side}] has {len(pattern)} rows; expected {row_count(x)}.")
    return x, pattern
