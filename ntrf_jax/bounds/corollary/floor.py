"""A proven lower bound on a kernel's smallest eigenvalue, from one pass over its tiles.

On the sphere the kernel is Σ_j c_j ρʲ with c_j ≥ 0, and every term is positive semidefinite. The
terms from some high power J on form a diagonally dominant matrix, so Gershgorin's theorem bounds
their eigenvalues, and with them the kernel's, from below.
"""

import jax
import jax.numpy as jnp
import numpy as np

from ntrf_jax.compat.xla import matmul
from ntrf_jax.kernels.sphere import SphereKernel
from ntrf_jax.linalg.kernel import Kernel
from ntrf_jax.linalg.operator import product
from ntrf_jax.linalg.sharding import to_host
from ntrf_jax.pytrees import pytree
from ntrf_jax.solve.system import KernelSystem

# Enough for rows down to about 1e-2, 1e-4 and 1e-6 rad apart.
_POWERS = (2.0**15, 2.0**28, 2.0**41)


@pytree
class _CosinePower(Kernel):
    power: jax.Array

    def __call__(self, a: jax.Array, b: jax.Array) -> jax.Array:
        # exp(-J(1 - |ρ|)) ≥ |ρ|ᴶ
        return jnp.exp(self.power * (jnp.abs(matmul(a, b.T)) - 1))


def eigenvalue_floor(system: KernelSystem) -> float:
    """Return a number at most λ_min: 0 if some c_j may be negative, or rows are opposite."""
    if not (isinstance(system.kernel, SphereKernel) and system.kernel.positive_series):
        return 0.0
    table = dict(system.kernel.tables)["float64"]

    def drop(decay: float) -> float:
        """Σ_j c_j (1 - qʲ) for q = exp(-decay)."""
        angle = 2 * np.arcsin(np.sqrt(-np.expm1(-decay) / 2))
        return table.at_zero - float(table(jnp.asarray(np.tan(angle / 4))))

    ones = np.ones((system.exact.order, 1))
    for power in _POWERS:
        sums = to_host(product(system.on_same_rows(_CosinePower(jnp.asarray(power))), ones))
        others = sums.max() - 1 + 0.01  # with room for the rounding of the diagonal
        if others < 0.6:
            # Σ c_j (1 - qʲ)² less what the terms below J can hold, with qᴶ = exp(-0.2).
            step = 0.2 / power
            tail = (1 + np.exp(-0.2)) * drop(step) - drop(2 * step)
            return max(0.0, tail * (1 - others) - 1e-9 * table.at_zero)
    return 0.0
