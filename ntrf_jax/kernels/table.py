"""Tabulate a neural-tangents kernel on the sphere as a polynomial.

For fully connected layers the kernel depends on the angle θ alone. It has a kink in cos θ, but
is smooth in t = tan(θ/4), where a short Chebyshev series reproduces it to rounding.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpy.polynomial import chebyshev

from ntrf_jax.precision import float64

_NODES = 1024
_DEGREES = (64, 192, 512)
# Error of the fit, as a share of the largest value.
_TOLERANCE = {"float32": 1e-6, "float64": 1e-12}
# The rounding error of neural-tangents grows with depth. Up to here it may stop the decay.
_NOISE_LIMIT = 5e-11


class AngleTable(NamedTuple):
    """The kernel of two unit rows, Σ_k coefficients[k] · T_k(2t - 1), and its value at t = 0."""

    at_zero: float
    coefficients: tuple[float, ...]

    def __call__(self, t: jax.Array) -> jax.Array:
        """Evaluate by Clenshaw's recurrence, which XLA fuses into one pass."""
        twice_u = 4 * t - 2
        current, previous = jnp.zeros_like(t), jnp.zeros_like(t)
        for coefficient in self.coefficients[:0:-1]:
            current, previous = twice_u * current + (coefficient - previous), current
        return 0.5 * twice_u * current + (self.coefficients[0] - previous)

    def steep_within(self, limit: float) -> float:
        """Return the 1 - |cos θ| beyond which |dK / d cos θ| stays below `limit` · `at_zero`."""
        small = np.geomspace(1e-6, np.pi / 2, 200)
        angles = np.r_[small, np.pi - small]
        t = np.tan(angles / 4)
        slopes = chebyshev.chebval(2 * t - 1, chebyshev.chebder(self.coefficients)) * (1 + t**2) / 2
        steep = np.abs(slopes) > limit * self.at_zero * np.sin(angles)
        return float(np.max(1 - np.abs(np.cos(angles[steep])), initial=0))


def tabulate(
    kernel: Callable[[jax.Array, jax.Array], jax.Array],
    input_dim: int = 2,
    at_zero: float | None = None,
) -> dict[str, AngleTable]:
    """Sample `kernel` once in float64 and return its table for each dtype name.

    Raises ArithmeticError if the kernel is not smooth in t.
    """
    u = chebyshev.chebpts1(_NODES)
    t = (u + 1) / 2
    angles = 4 * np.arctan(t)
    circle = np.zeros((_NODES, input_dim))
    circle[:, 0], circle[:, 1] = np.cos(angles), np.sin(angles)
    pole = np.eye(1, input_dim)
    with float64():  # a program compiled ahead of time also runs while a caller is being traced
        program = jax.jit(kernel).lower(circle, pole).compile()
        values = np.asarray(program(circle, pole))[:, 0]
    # neural-tangents recovers θ from cos θ, so its rounding error grows like 1/sin θ.
    weights = np.minimum(1, 200 * np.sin(angles)) / np.abs(values).max()
    for degree in _DEGREES:
        if tables := _fit(u, values, weights, degree, at_zero):
            return tables
    raise ArithmeticError("The kernel is not a smooth function of the angle between rows.")


def _fit(
    u: np.ndarray, values: np.ndarray, weights: np.ndarray, degree: int, at_zero: float | None
) -> dict[str, AngleTable] | None:
    """Fit the shortest series that meet the tolerances, if `degree` is enough."""
    # With T_k(u) - T_k(-1) as the basis, the constant term is the value at θ = 0.
    ends = (-1.0) ** np.arange(degree + 1)
    basis = chebyshev.chebvander(u, degree) - ends
    basis[:, 0] = 1
    known = [] if at_zero is None else [at_zero]
    target = (values - sum(known)) * weights
    # One QR factorization gives the least-squares fits of all lower degrees as well.
    q, r = np.linalg.qr(basis[:, len(known) :] * weights[:, None])
    parts = target @ q
    errors = np.abs(np.cumsum(q * parts, axis=1) - target[:, None]).max(axis=0)
    reachable = max(_TOLERANCE["float64"], 2 * errors[-1])
    if reachable > _NOISE_LIMIT or errors[3 * degree // 4] > reachable:
        return None
    tables = {}
    for name, tolerance in _TOLERANCE.items():
        k = np.argmax(errors <= max(tolerance, reachable)) + 1
        constant, *series = [*known, *np.linalg.solve(r[:k, :k], parts[:k])]
        first = constant - np.dot(series, ends[1 : len(series) + 1])
        tables[name] = AngleTable(float(constant), tuple(map(float, [first, *series])))
    return tables
