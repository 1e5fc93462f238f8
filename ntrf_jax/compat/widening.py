"""Run a traced function in a wider floating type than it was written for.

Tracing it again on wider arguments would keep its own casts, and break loops that start from
float32 zeros. So the types are replaced in the trace.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from ntrf_jax.compat.programs import ClosedJaxpr, Program, Traced

# These hand their arguments to code that JAX cannot see, or read their bits.
_FIXED = ("callback", "ffi_call", "pallas_call", "bitcast", "custom_partitioning", "attention")
_PRODUCTS = ("dot_general", "conv_general_dilated")
_FULL_PRECISION = (lax.Precision.HIGHEST, lax.Precision.HIGHEST)


def can_widen(program: Program) -> bool:
    """Whether every step works in any floating type."""
    return not any(word in step.name for _, step in program.all_steps() for word in _FIXED)


def has_inexact_products(program: Program) -> bool:
    """Whether a product or a convolution may run below full precision on an accelerator."""
    products = (step for _, step in program.all_steps() if step.name in _PRODUCTS)
    return any(step.params["precision"] != _FULL_PRECISION for step in products)


def wider(dtype: Any, least: np.dtype) -> Any:
    """Return a floating or complex type with the digits of `least` or more. Others stay."""
    if not jnp.issubdtype(dtype, jnp.inexact) or jnp.finfo(dtype).bits >= 8 * least.itemsize:
        return dtype
    return least if jnp.issubdtype(dtype, jnp.floating) else np.result_type(least, np.complex64)


def widened(traced: Traced, least: np.dtype) -> Traced:
    """Return the trace with no floating type narrower than `least`, and full-precision products.

    Cast its inputs to match.
    """
    jaxpr = _widened_jaxpr(traced.jaxpr.jaxpr, least)
    return traced._replace(jaxpr=ClosedJaxpr(jaxpr, traced.jaxpr.consts))


def _widened(value: Any, least: np.dtype) -> Any:
    """Return any parameter of an operation with its types replaced."""
    if isinstance(value, core.Jaxpr | ClosedJaxpr):
        closed = isinstance(value, ClosedJaxpr)
        jaxpr = _widened_jaxpr(value.jaxpr if closed else value, least)
        consts = [_converted(c, least) for c in getattr(value, "consts", ())]
        return ClosedJaxpr(jaxpr, consts) if closed else jaxpr
    if isinstance(value, np.dtype):
        return wider(value, least)
    if isinstance(value, tuple) and any(_holds_types(item) for item in value):
        items = [_widened(item, least) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else tuple(items)
    return value


def _holds_types(value: Any) -> bool:
    return isinstance(value, core.Jaxpr | ClosedJaxpr | np.dtype)


def _converted(value: Any, least: np.dtype) -> Any:
    dtype = getattr(value, "dtype", np.int32)
    return value if wider(dtype, least) == dtype else np.asarray(value).astype(wider(dtype, least))


def _widened_jaxpr(jaxpr: Any, least: np.dtype) -> Any:
    renamed: dict[Any, Any] = {}

    def atom(old: Any) -> Any:
        dtype = getattr(old.aval, "dtype", np.int32)
        if (new := wider(dtype, least)) == dtype:
            return old
        aval = old.aval.update(dtype=new)
        if isinstance(old, core.Literal):
            return core.Literal(np.asarray(old.val).astype(new), aval)
        return renamed.setdefault(old, type(old)(aval))

    def equation(old: Any) -> Any:
        params: dict[str, Any] = {
            name: _widened(value, least) for name, value in old.params.items()
        }
        if old.primitive.name == "reduce_precision":
            params = {"exponent_bits": np.finfo(least).nexp, "mantissa_bits": np.finfo(least).nmant}
        if old.primitive.name in _PRODUCTS:
            params["precision"] = _FULL_PRECISION
        inputs, outputs = (list(map(atom, atoms)) for atoms in (old.invars, old.outvars))
        return old.replace(invars=inputs, outvars=outputs, params=params)

    lists = {name: list(map(atom, getattr(jaxpr, name))) for name in ("constvars", "invars")}
    equations = list(map(equation, jaxpr.eqns))
    return jaxpr.replace(**lists, eqns=equations, outvars=list(map(atom, jaxpr.outvars)))
