"""A model's inputs and outputs as users bring them."""

import inspect
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from ntrf_jax.checks import dense_array
from ntrf_jax.pytrees import Rows, is_several


def as_rows(x: Any, name: str = "x") -> Rows:
    """Return an array, or a pytree of arrays with equally many rows.

    A tuple of arrays is several inputs. A list is a list of rows, unless its items differ in
    shape or type.
    """
    rows = x if isinstance(x, jax.Array) else _converted(x)
    leaves = {name + jax.tree_util.keystr(p): a for p, a in jax.tree.leaves_with_path(rows)}
    for path, leaf in leaves.items():
        if getattr(leaf.dtype, "kind", "O") in "OSUMm":  # random keys have no kind
            raise ValueError(f"{path} must hold numbers; got dtype {leaf.dtype}. Encode it first.")
    counts = {leaf.shape[:1] for leaf in leaves.values()}
    if len(counts) != 1 or counts & {(), (0,)}:
        shapes = ", ".join(f"{path} has shape {leaf.shape}" for path, leaf in leaves.items())
        raise ValueError(f"Each input needs the same rows on its first axis: {shapes or 'none'}.")
    return rows


def as_array(value: Any) -> Any:
    """Return a PyTorch tensor as a NumPy array, and anything else as it is."""
    if not hasattr(value, "detach"):
        return value
    is_half = value.is_floating_point() and value.element_size() < 4  # NumPy has no bfloat16
    return (value.float() if is_half else value).numpy(force=True)


def _converted(x: Any) -> Rows:
    if x is None or isinstance(x, jax.Array | np.ndarray):
        return x
    if isinstance(x, Mapping):
        return {key: _converted(value) for key, value in x.items()}
    if hasattr(x, "detach"):
        return as_array(x)
    if type(x) in (list, tuple) and not any(map(_is_array, jax.tree.leaves(x[:1]))):
        return np.asarray(x)
    if jax.tree_util.all_leaves([x]):
        return dense_array(x)
    parts = jax.tree.map(_converted, x, is_leaf=lambda node: node is not x)
    if (
        type(x) is list
        and all(map(_is_array, parts))
        and len({(p.shape, p.dtype) for p in parts}) == 1
    ):
        return jax.numpy.stack(parts) if isinstance(parts[0], jax.Array) else np.stack(parts)
    return parts


def has_several_inputs(x: Any) -> bool:
    """Return whether `as_rows` takes `x` for a pytree of inputs, and not for one array."""
    if not isinstance(x, Mapping | list | tuple):
        return False
    return any(map(_is_array, jax.tree.leaves(x if isinstance(x, Mapping) else x[:1]))) and (
        is_several(_converted(x))
    )


def _is_array(value: Any) -> bool:
    return hasattr(value, "shape") and not isinstance(value, np.generic)


def row_signature(rows: Rows) -> Any:
    """Return what a model must be traced again for."""
    leaves, structure = jax.tree.flatten(rows)
    return structure, tuple((leaf.shape[1:], leaf.dtype) for leaf in leaves)


def describe_row_shapes(x: Rows) -> Any:
    """Return the pytree `x` with the shape of one row, as text, for each array."""
    return jax.tree.map(lambda leaf: str(leaf.shape[1:]), x)


def matching_rows(x1: Rows, x2: Rows, *, names: str = "x1 and x2") -> tuple[Rows, Rows]:
    """Require the same inputs with equally many axes, and give them one type."""
    if jax.tree.map(np.ndim, x1) != jax.tree.map(np.ndim, x2):
        shapes = [describe_row_shapes(x) for x in (x1, x2)]
        raise ValueError(f"{names} need rows of one shape; got {shapes[0]} and {shapes[1]}.")

    def like(a: Any, b: Any) -> Any:
        return a if a.dtype == b.dtype else a.astype(np.promote_types(a.dtype, b.dtype))

    return jax.tree.map(like, x1, x2), jax.tree.map(like, x2, x1)


def one_output(result: Any) -> Any:
    """Return the array that a model's result stands for."""
    result = getattr(result, "logits", result)
    if isinstance(result, Mapping | tuple | list):
        if len(result) != 1:
            found = list(result) if isinstance(result, Mapping) else f"{len(result)} values"
            raise ValueError(
                f"The model must return one array, but returned {found}. Choose one, such as with "
                "as_model(module, call=lambda module, x: module(x)[0])."
            )
        return one_output(next(iter(result.values() if isinstance(result, Mapping) else result)))
    return result


def called(module: Any, method: Any, x: Rows) -> Any:
    """Call a module with a tuple or dict spread over the arguments of `method`, if they fit."""
    if type(x) not in (tuple, list, dict):
        return module(x)
    args, kwargs = ((), x) if isinstance(x, dict) else (x, {})
    try:
        inspect.signature(method).bind(*args, **kwargs)
    except TypeError:
        return module(x)
    return module(*args, **kwargs)
