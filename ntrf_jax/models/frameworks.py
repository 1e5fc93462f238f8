"""`as_model`: one door for functions and for Flax, Equinox and PyTorch modules."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import jax

from ntrf_jax.models.base import Model
from ntrf_jax.models.jax_model import Function, JaxModel
from ntrf_jax.models.names import COMPLEX, Grouping, Selector, group_weights
from ntrf_jax.models.rows import called
from ntrf_jax.models.weights import Layout, is_a, is_jax_module
from ntrf_jax.pytrees import Rows

Call = Callable[[Any, Rows], Any]

_OLDEST_TORCH = "2.13"


def as_model(
    model: Any,
    params: Any = None,
    *,
    trainable: Selector | None = None,
    groups: Grouping | None = None,
    call: Call | None = None,
) -> Model:
    """Return a snapshot of a model, for its kernels, its bounds and training.

    Running statistics, integers and PyTorch weights without `requires_grad` are frozen.

    Args:
        model: `apply_fn(params, x)` or a Flax linen module, with `params`; or an NNX, Equinox or
            PyTorch module alone.
        params: any pytree of weights, or a linen module's variables.
        trainable: the weights to differentiate: a name, a list of names, or a function of a
            weight's name. A name may be a layer's, or hold wildcards.
        groups: for `layer_ntks`: a dict from group names to choices like `trainable`, or a
            function from a weight's name to its group's. By default each layer is a group.
        call: `call(module, x)`, if the module takes more arguments or returns several values.
            Equinox gets one example, and a linen module comes bound to its variables.

    >>> layer = {"w": jax.numpy.eye(2), "b": jax.numpy.ones(2)}
    >>> as_model(lambda p, x: x @ p["w"] + p["b"], layer).groups
    ('w',)
    """
    has_weights = is_module(model)
    is_linen = is_a(model, "flax.linen", "Module")
    if not callable(model) and not has_weights:
        raise TypeError(f"as_model takes a function or a module; got {type(model).__name__}.")
    if has_weights == (params is not None):
        rule = "holds its own weights, so leave out" if has_weights else "needs its weights as"
        raise TypeError(f"A {type(model).__name__} {rule} params.")
    if call is not None and not (has_weights or is_linen):
        raise TypeError("call is for modules. Let your function do that itself.")
    if is_a(model, "torch.nn", "Module"):
        if (version := sys.modules["torch"].__version__) < _OLDEST_TORCH:  # compared as versions
            remedy = f'Run pip install "torch>={_OLDEST_TORCH}".'
            raise ImportError(f"PyTorch {version} is too old for as_model. {remedy}", name="torch")
        from ntrf_jax.models.pytorch.model import TorchModel

        return TorchModel(model, trainable, groups, call)
    if has_weights:
        apply_fn, params = call or _call_module, model
        if is_a(model, "equinox", "Module"):
            apply_fn = functools.partial(_on_each_row, apply_fn)
    else:
        apply_fn = functools.partial(_call_linen, model, call) if is_linen else model
    owner = getattr(getattr(model, "func", model), "__self__", model)
    layout, arrays, weights = Layout.of(params, is_a(owner, "flax.linen", "Module"))
    function = Function(
        apply_fn,
        layout,
        *group_weights(weights, trainable, groups),
        jax.config.jax_enable_x64,
    )
    if complex_ones := [w.name for w in weights if arrays[w.place].dtype.kind == "c"]:
        raise ValueError(COMPLEX.format(name=complex_ones[0]))
    return JaxModel(arrays, function)


def is_module(value: Any) -> bool:
    """Whether this is a module that holds its own weights."""
    return is_a(value, "torch.nn", "Module") or is_jax_module(value)


def _call_module(module: Any, x: Rows) -> Any:
    return called(module, module.__call__, x)


def _on_each_row(call: Call, module: Any, x: Rows) -> Any:
    return jax.vmap(functools.partial(call, module))(x)


def _call_linen(module: Any, call: Call | None, variables: Any, x: Rows) -> Any:
    variables = variables if "params" in variables else {"params": variables}
    return module.apply(variables, x, method=call or _call_module)
