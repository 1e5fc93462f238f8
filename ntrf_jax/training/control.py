"""Loops and choices that are compiled for a JAX model, and made on the host for PyTorch's."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ntrf_jax.models.base import Model
from ntrf_jax.pytrees import row_count


def scan(model: Model, step: Callable[[Any, Any], Any], carry: Any, items: Any) -> tuple[Any, Any]:
    """`lax.scan` of a step that runs the model."""
    if model.is_traceable:
        return lax.scan(step, carry, items)
    items, results = jax.device_get(items), []
    for i in range(row_count(items)):
        carry, result = step(carry, jax.tree.map(lambda array, i=i: array[i], items))
        results.append(jax.device_get(result))
    return carry, jax.tree.map(lambda *each: jnp.asarray(np.stack(each)), *results)


def kept(model: Model, is_due: Any, new: Any, old: Any) -> Any:
    """Return `new` if it is due. Weights kept as the next step will see them spare XLA a copy."""
    if model.is_traceable:
        return lax.cond(is_due, lambda: new, lambda: old)
    return new if is_due else old
