"""Solve a Newton step's linear system by conjugate gradients, with as little effort as works."""

from collections.abc import Callable

import numpy as np

from ntrf_jax.bounds.theorem.features import Change, Curvature, Features, Multipliers
from ntrf_jax.bounds.theorem.low_rank import LowRank, exact_low_rank, shared_low_rank
from ntrf_jax.memory import available_bytes

Map = Callable[[np.ndarray], np.ndarray]

_CG_STEPS = 100
# Up to this many steps without a preconditioner are cheaper than building one.
_PLAIN_STEPS = 2
_ROUGH_RANK, _MOST_ROUGH_LANDMARKS = 1280, 256
_FIRST_EXACT_RANK = 1024


class NewtonSystem:
    """Keeps what the systems of one data set can share.

    The effort rises from no preconditioner (0) to a rough one (1), and then to exact columns in
    float64, four times as many each time.
    """

    def __init__(self, features: Features) -> None:
        self.features, self.effort = features, 0
        self._low_rank: LowRank | None = None
        self._scale = 1.0
        self._random = np.random.default_rng(0)

    def solve(
        self,
        multipliers: Multipliers,
        primal: Change,
        curvature: Curvature,
        rhs: np.ndarray,
        target: float,
        known: tuple[np.ndarray, np.ndarray] | None,
    ) -> np.ndarray:
        """Solve (Λ⁻¹ + K′) a = rhs, until the residual r has √(rᵀΛr) ≤ target.

        K′a are the margins of the direction that a alone gives. `known` is some a with its K′a.
        """
        linear = multipliers._replace(pull=0 * multipliers.pull)

        def times(a: np.ndarray) -> np.ndarray:
            return curvature.solve(a) + self.features.response(linear, primal, a)

        def is_small(residual: np.ndarray) -> bool:
            return not np.sum(residual * curvature.times(residual)) > target**2

        solution = np.zeros_like(rhs)
        deflated = known and (known[0], curvature.solve(known[0]) + known[1])
        while True:
            inverse = self._preconditioner(multipliers.inverse_mu, curvature)
            limit = _CG_STEPS if self.effort else _PLAIN_STEPS
            change, rhs = _conjugate_gradients(times, inverse, rhs, is_small, limit, deflated)
            solution += np.nan_to_num(change, posinf=0, neginf=0)
            if (is_small(rhs) and np.isfinite(rhs).all()) or not self._raise_effort():
                return solution
            rhs = np.nan_to_num(rhs, posinf=0, neginf=0)

    def _rank(self, effort: int) -> int:
        return min(self.features.offset.size, _FIRST_EXACT_RANK * 4 ** (effort - 2))

    def _raise_effort(self) -> bool:
        """Move to the next effort, if it is greater and fits in memory."""
        if self.effort:
            order, rank = self.features.offset.size, self._rank(self.effort + 1)
            is_exact = self.effort > 1 and self._rank(self.effort) == order
            if is_exact or 8 * 6 * order * rank > available_bytes():
                return False
            self.features.use_float64()
        self.effort, self._low_rank = self.effort + 1, None
        return True

    def _preconditioner(self, inverse_mu: np.ndarray, curvature: Curvature) -> Map:
        if not self.effort:
            return curvature.times
        features, scale = self.features, inverse_mu.max()
        # The rows that matter change slowly, along with the scale.
        if self._low_rank is None or self.effort > 1 or abs(np.log(scale / self._scale)) > 1:
            rows = np.argsort(-curvature.by_chance(self._random).max(axis=1))
            if self.effort == 1:
                count = int(np.clip(_ROUGH_RANK // features.loss.outputs, 1, _MOST_ROUGH_LANDMARKS))
                self._low_rank = shared_low_rank(features, inverse_mu / scale, rows[:count])
            else:
                count = -(-self._rank(self.effort) // features.loss.rivals)
                self._low_rank = exact_low_rank(features, inverse_mu / scale, rows[:count])
            self._scale = scale
        return self._low_rank.inverse(curvature, scale, features.labels)


def _conjugate_gradients(
    times: Map,
    inverse: Map,
    residual: np.ndarray,
    is_small: Callable[[np.ndarray], bool],
    limit: int,
    known: tuple[np.ndarray, np.ndarray] | None,
) -> tuple[np.ndarray, np.ndarray]:
    """Return a solution and its residual. `known` is a first direction, with its image.

    Each product is a pass over the data, so every direction is made conjugate to all before it.
    """
    solution, earlier = np.zeros_like(residual), list[tuple[np.ndarray, np.ndarray]]()
    for step in range(-(known is not None), limit):
        if is_small(residual):
            break
        if known and step < 0:
            direction, image = known
        else:
            direction = inverse(residual)
            for before, dual in earlier:
                direction = direction - np.sum(direction * dual) * before
            image = times(direction)
        if not (energy := np.sum(direction * image)) > 0:
            if step < 0:
                continue
            break
        length = np.sum(direction * residual) / energy
        solution, residual = solution + length * direction, residual - length * image
        earlier.append((direction, image / energy))
    return solution, residual
