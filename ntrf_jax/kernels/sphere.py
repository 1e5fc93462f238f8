"""A tabulated kernel on unit rows, accurate at every angle: what the host drivers solve with."""

import functools

import jax
import numpy as np
from numpy.polynomial import chebyshev

from ntrf_jax.kernels.angles import quarter_tangents
from ntrf_jax.kernels.table import AngleTable
from ntrf_jax.linalg.kernel import Kernel
from ntrf_jax.pytrees import pytree, static

# Where 1 - |cos θ| is below this, rounding in the cosine would show in the angle.
_CLOSE = {"float32": 1e-5, "float64": 5e-7}


@pytree
class SphereKernel(Kernel):
    """The kernel of unit rows.

    `positive_series` says that its power series in the cosine is known to have no negative term,
    as for any fully connected network.
    """

    tables: tuple[tuple[str, AngleTable], ...] = static()
    positive_series: bool = static()

    @staticmethod
    def of(tables: dict[str, AngleTable], *, positive_series: bool) -> "SphereKernel":
        return SphereKernel(tuple(tables.items()), positive_series)

    @property
    def entry_error(self) -> float:
        """The share of the diagonal by which the table may shift a small eigenvalue.

        With a kink at θ = 0, as the ReLU NTK has, those scale like the table's own error at small
        angles, and only rounding remains. A smooth kernel's are far smaller than that.
        """
        table = dict(self.tables)["float64"]
        kink = abs(chebyshev.chebval(-1, chebyshev.chebder(table.coefficients)))
        return float(np.finfo(float).eps) if kink > 1e-3 * table.at_zero else 1e-12

    def __call__(self, a: jax.Array, b: jax.Array) -> jax.Array:
        return _tile(dict(self.tables)[a.dtype.name], a, b)


@functools.partial(jax.jit, static_argnums=0)
def _tile(table: AngleTable, a: jax.Array, b: jax.Array) -> jax.Array:
    return table(quarter_tangents(a, b, _CLOSE[a.dtype.name]))
