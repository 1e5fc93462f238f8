"""The paper's network as a `Model`, whose factors are written by hand."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from ntrf_jax.models.base import Arrays, Derivative, Linear, Model, Tangent
from ntrf_jax.models.blocks import RankOne
from ntrf_jax.models.network import (
    LayerFactors,
    ParamsLike,
    check_network,
    forward,
    layer_factors,
    output_scale,
)
from ntrf_jax.precision import as_floats
from ntrf_jax.pytrees import Rows, compiled, pytree


@pytree
class PaperNetwork(Model):
    """A group for each weight matrix, and the scale √m."""

    params: ParamsLike

    @property
    def scale(self) -> float:
        return output_scale(self.params)

    @property
    def groups(self) -> tuple[str, ...]:
        return tuple(map(str, range(len(self.params))))

    @property
    def trainable(self) -> Arrays:
        return list(self.params)

    @property
    def group_of(self) -> tuple[int, ...]:
        return tuple(range(len(self.params)))

    def as_tree(self, arrays: Arrays, *, change: bool = False) -> Any:
        return tuple(arrays)

    def from_tree(self, tree: Any) -> tuple[Arrays, dict[str, Any]]:
        return list(tree), {}

    def with_weights(self, weights: Any) -> "PaperNetwork":
        return PaperNetwork(weights)

    def derivative(
        self, x: Rows, *, least: DTypeLike = np.float32, grouped: bool = True
    ) -> Derivative:
        check_network(self.params, x.shape)
        return _Factors(self.params, np.promote_types(as_floats(x, *self.params)[0].dtype, least))


class _Factors(Derivative):
    output_count = 1

    def __init__(self, params: ParamsLike, dtype: np.dtype) -> None:
        self.params, self.dtype, self.exact_dtype = params, dtype, dtype

    def tangent(self, x: Rows, cotangents: np.ndarray, *, paired: bool = False) -> Tangent:
        factors, gain = layer_factors(self.params, jnp.asarray(x, self.dtype)), cotangents.item()
        blocks = factors.blocks()
        if gain != 1:
            blocks = tuple(RankOne(block.inputs, gain * block.backward) for block in blocks)
        return Tangent(factors.output[:, None], tuple((block,) for block in blocks))

    def row_bytes(self, count: int, *, paired: bool = False) -> int:
        return self.dtype.itemsize * sum(sum(np.shape(w)) for w in self.params)

    def linear(self, x: Rows) -> Linear:
        return _Linear(layer_factors(self.params, jnp.asarray(x, self.dtype)))

    @property
    def linear_bytes(self) -> int:
        return self.row_bytes(1)

    def outputs(self, x: Rows) -> jax.Array:
        return forward(self.params, jnp.asarray(x, self.dtype))[:, None]

    def at(self, weights: Arrays) -> "_Factors":
        return _Factors(weights, self.dtype)


@pytree
class _Linear(Linear):
    factors: LayerFactors

    @property
    def outputs(self) -> jax.Array:
        return self.factors.output[:, None]

    @compiled
    def push(self, delta: Arrays) -> jax.Array:
        return jnp.stack(list(map(RankOne.apply, self.factors.blocks(), delta))).sum(axis=0)[
            :, None
        ]

    @compiled
    def pull(self, cotangents: Any) -> Arrays:
        return [block.adjoint(cotangents[:, 0]) for block in self.factors.blocks()]

    @compiled
    def pull_by_group(self, cotangents: Any, group_of: tuple[int, ...]) -> Arrays:
        return list(map(RankOne.adjoint, self.factors.blocks(), cotangents[..., 0]))
