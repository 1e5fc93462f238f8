"""Products with a JAX model's Jacobian, which keep all that does not depend on the vector.

JΔ is the transpose of the backward pass, so it also exists where a layer has only a custom VJP.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from ntrf_jax.compat.cpu_steps import with_fast_steps
from ntrf_jax.compat.programs import Program
from ntrf_jax.models.base import Arrays, Linear
from ntrf_jax.models.row_program import RowProgram
from ntrf_jax.pytrees import compiled, pytree, static


def pulled_back(
    forward: Program, trainable: tuple[int, ...], inputs: list[Any], cotangent: jax.Array
) -> tuple[Arrays, jax.Array]:
    """Return the gradients of cotangent · outputs, and the outputs."""

    def run(weights: Arrays) -> jax.Array:
        own = dict(zip(trainable, weights, strict=True))
        return jnp.ravel(forward(*(own.get(i, value) for i, value in enumerate(inputs)))[0])

    outputs, pull = jax.vjp(run, [inputs[i] for i in trainable])
    return pull(cotangent)[0], outputs


@pytree
class JaxLinear(Linear):
    """`product` is a pytree that holds the activations."""

    values: jax.Array
    product: Callable[[Arrays], jax.Array]
    shapes: tuple[tuple[int, ...], ...] = static()

    @property
    def outputs(self) -> jax.Array:
        return self.values

    @compiled
    def push(self, delta: Arrays) -> jax.Array:
        return with_fast_steps(self.product, [d.astype(self.values.dtype) for d in delta])

    @compiled
    def pull(self, cotangents: Any) -> Arrays:
        zeros = [jnp.zeros(shape, self.values.dtype) for shape in self.shapes]
        pull = jax.vjp(self.product, zeros)[1]
        return with_fast_steps(pull, cotangents.astype(self.values.dtype))[0]


@functools.partial(jax.jit, static_argnums=(0, 1))
def linearized(
    pullback: RowProgram, trainable: tuple[int, ...], values: list[Any], rows: list[jax.Array]
) -> JaxLinear:
    """Linearize the rows, given the program's other inputs."""
    run, cotangent = pullback.given(values), jnp.zeros(pullback.output_count, pullback.dtype)

    def of_row(row: list[jax.Array], delta: Arrays) -> tuple[jax.Array, jax.Array]:
        _, push, outputs = jax.vjp(functools.partial(run, row), cotangent, has_aux=True)
        return push(delta)[0], outputs

    zeros = [jnp.zeros(jnp.shape(values[place]), pullback.dtype) for place in trainable]
    of_rows = functools.partial(jax.vmap(of_row, (0, None)), rows)
    _, product, outputs = jax.linearize(of_rows, zeros, has_aux=True)
    return JaxLinear(outputs, product, tuple(zero.shape for zero in zeros))
