"""The neural tangent random feature (NTRF) class of Definition 3.2."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from ntrf_jax.checks import name_some
from ntrf_jax.models.base import Arrays, Linear, Model
from ntrf_jax.models.blocks import RankOne
from ntrf_jax.models.given import given_model
from ntrf_jax.models.jacobian import Jacobian
from ntrf_jax.models.network import LayerFactors, Params, ParamsLike, layer_factors, output_scale
from ntrf_jax.models.paper import PaperNetwork
from ntrf_jax.models.rows import as_array, as_rows
from ntrf_jax.precision import as_floats, unlisted
from ntrf_jax.pytrees import is_traced, tree_bytes


def linearized_output(factors: LayerFactors, delta: Params) -> jax.Array:
    """Return f + ⟨∇f, delta⟩ from factors that are already known."""
    responses = map(RankOne.apply, factors.blocks(), delta)
    return factors.output + output_scale(delta) * sum(responses)


def linearized_outputs(linear: Linear, delta: Arrays, scale: float = 1.0) -> jax.Array:
    """The same for the rows of any model, shape (n, k)."""
    return linear.outputs + scale * linear.push(delta)


def ntrf_forward(params: Model | ParamsLike, delta: Any, x: Any) -> jax.Array:
    """Return f_W(x) + ⟨∇f_W(x), delta⟩: shape (n,) for one output, and (n, k) for more.

    `params` is the paper's W or a model, and delta a pytree like its weights. For a model, None
    stands for no change, as does a name that is left out of PyTorch's dict.
    """
    model = given_model(params)
    if isinstance(model, PaperNetwork):
        return _ntrf_output(model.params, delta, unlisted(x))
    zeros = [0] * len(model.group_of)
    arrays = zeros if delta is None else _trainable_values(model, delta, zeros, {})
    rows = model.taken(as_rows(x))
    derivative = model.derivative(rows, grouped=False)
    change = [
        jnp.broadcast_to(jnp.asarray(a, derivative.dtype), w.shape)
        for a, w in zip(arrays, model.trainable, strict=True)
    ]
    jacobian = Jacobian(derivative, rows, tree_bytes(change))
    parts = [jax.block_until_ready(linearized_outputs(part, change)) for part in jacobian.chunks()]
    outputs = jnp.concatenate(parts)[: jacobian.n]
    return outputs[:, 0] if derivative.output_count == 1 else outputs


def _trainable_values(model: Model, tree: Any, missing: Arrays, frozen: dict[str, Any]) -> Arrays:
    """Return the trainable part of a tree, whose other arrays must be those in `frozen`, or 0."""
    arrays, others = model.from_tree(tree)

    def differs(name: str, value: Any) -> bool:
        own = frozen.get(name, 0)
        return value is not None and not is_traced(value, own) and bool(np.any(value != own))

    if changed := [name for name, value in others.items() if differs(name, value)]:
        raise ValueError(
            f"The model holds {name_some(changed)} fixed, so the linearization cannot follow a "
            "change there. Leave those as they are, or make them trainable in as_model."
        )
    for array, w in zip(arrays, model.trainable, strict=True):
        if array is not None and np.shape(array) != w.shape:
            raise ValueError(f"A weight of shape {w.shape} was given one of {np.shape(array)}.")
    return [own if a is None else as_array(a) for a, own in zip(arrays, missing, strict=True)]


@jax.jit
def _ntrf_output(params: ParamsLike, delta: ParamsLike, x: ArrayLike) -> jax.Array:
    shapes, delta_shapes = [jnp.shape(w) for w in params], [jnp.shape(w) for w in delta]
    if shapes != delta_shapes:
        raise ValueError(f"delta must have the shapes of params, {shapes}; got {delta_shapes}.")
    rows, *arrays = as_floats(x, *params, *delta)
    depth = len(params)
    return linearized_output(layer_factors(arrays[:depth], rows), tuple(arrays[depth:]))


def displacement(params: Model | ParamsLike, moved: Any) -> Any:
    """Return moved - params, weight by weight: the `delta` of `ntrf_forward`."""
    model = given_model(params)
    if not isinstance(model, PaperNetwork):
        moved = _trainable_values(model, moved, model.trainable, model.frozen)
    return model.as_tree(subtracted(list(moved), model.trainable), change=True)


@jax.jit
def added(a: Arrays, b: Arrays) -> Arrays:
    """Return a + b."""
    return [jnp.add(p, q) for p, q in zip(a, b, strict=True)]


@jax.jit
def subtracted(a: Arrays, b: Arrays) -> Arrays:
    """Return a - b, in float32 or wider."""
    return [jnp.subtract(*as_floats(p, q)) for p, q in zip(a, b, strict=True)]


def layer_norms(delta: ParamsLike) -> jax.Array:
    """Return each layer's Frobenius norm, shape (L,)."""
    return jnp.stack([jnp.linalg.norm(jnp.ravel(w)) for w in delta])


@jax.jit
def project(delta: ParamsLike, radius: ArrayLike) -> Params:
    """Project each layer on its own ball ‖W_l‖_F ≤ radius/√m. A negative radius gives NaN."""
    layers = as_floats(*delta)
    limit = jnp.asarray(radius, layers[0].dtype) / output_scale(layers)
    limit = jnp.where(limit < 0, jnp.nan, limit)

    def shrink(w: jax.Array) -> jax.Array:
        squared = jnp.vdot(w, w, precision="highest")
        inside = squared <= limit**2
        # The inner `where` keeps the gradient finite at zero.
        return w * jnp.where(inside, 1, limit * jax.lax.rsqrt(jnp.where(inside, 1, squared)))

    return tuple(map(shrink, layers))
