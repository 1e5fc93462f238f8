"""Ways to precondition a system. A solver climbs from a cheap one until one is good enough."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

from ntrf_jax.linalg.cholesky import CholeskyFactor, cholesky
from ntrf_jax.linalg.iterative import Nystrom, nystrom
from ntrf_jax.linalg.operator import Operator, triangle_entries
from ntrf_jax.progress import Progress, silent


class Rung(NamedTuple):
    """The precision, and the rank of a Nyström approximation. No rank means a Cholesky factor."""

    dtype: type
    rank: int | None = None

    def peak_bytes(self, grid: tuple[int, int]) -> int:
        """Return the memory that building it takes."""
        if self.rank is None:
            return np.dtype(self.dtype).itemsize * triangle_entries(grid)
        return 3 * 8 * grid[0] * grid[1] * self.rank

    def inverse(
        self,
        kernel: Operator,
        shift: jax.Array,
        landmarks: Callable[[], np.ndarray],
        progress: Progress = silent,
    ) -> CholeskyFactor | Nystrom:
        """Approximate (kernel + diag(shift))⁻¹. `landmarks` gives rows, the most useful first."""
        if self.rank is None:
            return cholesky(kernel, shift, self.dtype, progress)
        progress("preconditioner", 0, 1)
        return nystrom(kernel, shift, landmarks()[: self.rank], self.dtype)
