"""Dataclasses that jit can take, and pytrees whose arrays share a first axis of rows."""

import dataclasses
from typing import Any, cast, dataclass_transform

import jax
import jax.core
import numpy as np
from jax import lax

Rows = Any
"""A pytree of arrays whose first axis runs over examples."""


@dataclass_transform(frozen_default=True)
def pytree[T](cls: type[T]) -> type[T]:
    """Make a frozen dataclass that can be passed to jitted functions."""
    return jax.tree_util.register_dataclass(dataclasses.dataclass(frozen=True, eq=False)(cls))


def compiled[T](method: T) -> T:
    """`jax.jit` for a pytree's method, which keeps the type of the method that it overrides."""
    return cast(T, jax.jit(cast(Any, method)))


def static() -> Any:
    """Mark a field of a `pytree` as part of the program and not of its data."""
    return dataclasses.field(metadata={"static": True})


def row_count(rows: Rows) -> int:
    """Return the number of examples."""
    return jax.tree.leaves(rows)[0].shape[0]


def is_several(x: Any) -> bool:
    """Return whether `x` is a pytree of several inputs, and not one array or table."""
    return not jax.tree_util.all_leaves([x])


def take_rows(rows: Rows, which: np.ndarray | jax.Array | slice) -> Rows:
    """Return some examples of arrays or of a DataFrame."""
    return jax.tree.map(lambda array: getattr(array, "iloc", array)[which], rows)


def slice_rows(rows: Rows, start: jax.Array | int, size: int) -> Rows:
    """Return `size` examples from a start that may be traced."""
    return jax.tree.map(lambda array: lax.dynamic_slice_in_dim(array, start, size), rows)


def tree_bytes(tree: Any) -> int:
    """Return the size of a pytree of arrays, or of their shapes."""
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def is_traced(*trees: Any) -> bool:
    """Whether any array is being transformed by jit, vmap or grad."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))
