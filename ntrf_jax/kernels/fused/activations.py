"""What an activation does to a covariance, taken from neural-tangents.

A smooth one runs that library's own formulas. For a piecewise linear one they are sampled once, and
replaced by two polynomials that need no arccosine and no division.
"""

import abc
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.polynomial import Chebyshev, Polynomial, chebyshev

from ntrf_jax.compat.neural_tangents import load_neural_tangents
from ntrf_jax.compat.stax_layers import Layer
from ntrf_jax.kernels.fused.plan import SMOOTH
from ntrf_jax.precision import float64

_DEGREES = {"float32": (5, 4), "float64": (16, 15)}
# A cosine within this many roundings of ±1 is ±1. Its root would magnify them to half the digits.
_PARALLEL = 32


class Rule(abc.ABC):
    """For jointly Gaussian u and v."""

    @abc.abstractmethod
    def variance(self, own: jax.Array) -> jax.Array:
        """Return E φ(u)²."""

    @abc.abstractmethod
    def pair(self, shared: jax.Array, left: Any, right: Any, dtype: Any) -> tuple[Any, Any]:
        """Return E φ(u)φ(v), and E φ′(u)φ′(v) in `dtype`. The variances are `sided` first."""

    def sided(self, variance: jax.Array, dtype: Any) -> Any:
        """Return what `pair` needs of each variance."""
        return variance


def _mapping(layer: Layer) -> Callable[..., tuple[jax.Array, ...]]:
    """Return the layer's map of (covariance, two variances) to the new ones and the slope."""
    stax = load_neural_tangents().stax
    kernel_fn = layer.built(stax)[2]

    @jax.jit
    def mapped(shared: jax.Array, left: jax.Array, right: jax.Array) -> tuple[jax.Array, ...]:
        one = jnp.ones((1, 1), shared.dtype)
        before = stax.Dense(1)[2](one, one).replace(
            nngp=shared.reshape(1, 1), cov1=left[None], cov2=right[None], ntk=one
        )
        after = kernel_fn(before)
        return after.nngp[0, 0], after.cov1[0], after.ntk[0, 0]

    return jnp.vectorize(mapped)


@dataclasses.dataclass(frozen=True)
class _Smooth(Rule):
    mapped: Callable[..., tuple[jax.Array, ...]]

    def variance(self, own: jax.Array) -> jax.Array:
        return self.mapped(own, own, own)[1]

    def pair(self, shared: jax.Array, left: Any, right: Any, dtype: Any) -> tuple[Any, Any]:
        value, _, slope = self.mapped(shared, left, right)
        return value, slope.astype(dtype)


@dataclasses.dataclass(frozen=True)
class _Kinked(Rule):
    """With m = 1 - |cos|, the slope is end ∓ √m P(m) and the value end · cos + m√m Q(m).

    `ends` are the slopes at cos = 1 and -1. Only the small terms are computed in `dtype`, so the
    next layer still sees how close to parallel its inputs are.
    """

    ends: tuple[float, float]
    series: dict[str, tuple[list[float], list[float]]]

    def variance(self, own: jax.Array) -> jax.Array:
        return self.ends[0] * own

    def sided(self, variance: jax.Array, dtype: Any) -> Any:
        is_live = variance > 0
        root = jnp.sqrt(jnp.where(is_live, variance, 1))
        return jnp.where(is_live, root, 0).astype(dtype), jnp.where(is_live, 1 / root, 0)

    def pair(self, shared: jax.Array, left: Any, right: Any, dtype: Any) -> tuple[Any, Any]:
        cosine = shared * left[1] * right[1]
        m = (1 - jnp.abs(cosine)).astype(dtype)
        root = _root(jnp.where(m <= _PARALLEL * float(jnp.finfo(shared.dtype).eps), 0, m))
        m, is_negative = root * root, shared < 0  # so that XLA finds the cosine only once
        p, q = (_horner(series, m) for series in self.series[np.dtype(dtype).name])
        up, down = self.ends
        slope = jnp.where(is_negative, down + root * p, up - root * p)
        rest = left[0] * right[0] * (m * root * q)
        linear = jnp.where(is_negative, down * shared, up * shared)
        return _with_blank_slope(linear, shared, left[0] * right[0], (up + down) / 2) + rest, slope


@jax.custom_jvp
def _root(m: jax.Array) -> jax.Array:
    """Parallel patches lie at the tip of a cone, whose slope is taken to be 0."""
    return jnp.sqrt(m)


@_root.defjvp
def _root_tangent(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    root = _root(*primals)
    return root, tangents[0] * jnp.where(root > 0, 0.5 / jnp.where(root > 0, root, 1), 0)


@functools.partial(jax.custom_jvp, nondiff_argnums=(3,))
def _with_blank_slope(value: Any, shared: Any, scale: Any, slope: float) -> jax.Array:
    """Beside a blank patch every angle is as near, and the derivative is a right angle's."""
    return value


@_with_blank_slope.defjvp
def _blank_tangent(slope: float, primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    return primals[0], jnp.where(primals[2] > 0, tangents[0], slope * tangents[1])


def _horner(coefficients: list[float], m: jax.Array) -> Any:
    return functools.reduce(lambda total, c: total * m + c, coefficients[::-1])


@functools.cache
def rule_for(layer: Layer) -> Rule:
    """Return the rule of an activation that the plan covers."""
    mapped = _mapping(layer)
    if layer.name in SMOOTH:
        return _Smooth(mapped)
    cosines = np.r_[1, -1, (1 + chebyshev.chebpts1(400)) / 2 * 0.9999]
    with float64():  # a program compiled ahead of time also runs while a caller is being traced
        program = jax.jit(lambda c: mapped(c, *jnp.ones(2))).lower(cosines).compile()
        values, _, slopes = map(np.asarray, program(cosines))
    (up, down), m = slopes[:2].tolist(), 1 - cosines[2:]
    curves = (up - slopes[2:]) / m**0.5, (values[2:] - up * cosines[2:]) / m**1.5

    def fitted(curve: np.ndarray, degree: int, weights: np.ndarray) -> list[float]:
        series = Chebyshev.fit(m, curve, degree, domain=[0, 1], w=weights)
        return series.convert(kind=Polynomial).coef.tolist()

    # The samples lose digits near m = 0, where the factors before the polynomials are small.
    weights = np.minimum(1, 10 * m) ** 0.5, np.minimum(1, 10 * m) ** 1.5
    series = {name: tuple(map(fitted, curves, d, weights)) for name, d in _DEGREES.items()}
    return _Kinked((up, down), series)  # pyright: ignore[reportArgumentType]
