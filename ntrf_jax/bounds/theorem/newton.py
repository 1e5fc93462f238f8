"""Minimize the loss over the NTRF class until the duality gap closes.

Projected Newton steps along the balls' surfaces take three to five steps per radius. They can jam
when some balls stop binding, and then a logarithmic barrier, slower but sure, takes over.

With a multiplier μ_g per ball, a step is δw_g = Σ a φ_g / μ_g - ν_g w_g. The numbers a solve one
linear system on the single kernel Σ_g K_g / μ_g.
"""

from collections.abc import Callable

import numpy as np

from ntrf_jax.bounds.theorem.certificate import (
    Certificate,
    allowed_gap,
    as_chances,
    certify,
    dual_value,
    total_loss,
)
from ntrf_jax.bounds.theorem.features import Change, Curvature, Features, Multipliers, shrinkage
from ntrf_jax.bounds.theorem.system import NewtonSystem
from ntrf_jax.compat.threads import serial_blas
from ntrf_jax.losses import Loss

_PROJECTED_STEPS = 15
# Any μ > 0 gives a projected step that descends, so its proportions may be this stale.
_MULTIPLIER_DRIFT = 0.1
_BARRIER_DECAY = 0.2


class NewtonPath:
    """Solves for one radius after another, each from the solution before."""

    def __init__(self, features: Features, free: np.ndarray, max_steps: int) -> None:
        """`free` marks the groups that may move."""
        self.features, self.max_steps, self.n = features, max_steps, len(features.offset)
        self.dual = features.dual(Loss.chances(features.offset))
        self.primal = self.dual.change.scaled(0.0)
        # A group that no margin depends on has no gradient for any numbers, such as random ones.
        random = np.random.default_rng(0).uniform(size=features.offset.shape)
        self.free = free & (features.dual(random).change.norms > 0)
        self.system, self.radius = NewtonSystem(features), 0.0
        self._best: Certificate | None = None

    @serial_blas()
    def solve(self, radius: float) -> Certificate:
        """Radii must not decrease."""
        self._warm_start(radius)
        self._best = None
        barrier, progressing, count = 0.0, True, self.free.sum()
        for step in range(self.max_steps if radius and count else 0):
            loss = self._loss(self.primal)
            allowed = allowed_gap(loss, self.n)
            penalty = radius * self.dual.change.norms[self.free].sum()
            gap = loss - dual_value(as_chances(self.dual.chances), self.features.offset, penalty)
            # That gap is an estimate, which rounding may inflate once the barrier is low.
            if gap <= allowed or 0 < barrier * count <= 10 * allowed:
                if (certificate := self._tightest()).is_closed(self.n):
                    return certificate
                if (self.dual.chances >= 0).all():  # so rounding is to blame
                    self._use_float64()
            gap = max(gap, allowed)
            if progressing and step < _PROJECTED_STEPS:
                progressing = self._projected_step(gap, allowed) or self._use_float64()
                continue
            if not barrier:
                self._use_float64()
                lower = self._tightest().lower
                self.primal = self.primal.scaled(0.9)
                barrier = max(self._loss(self.primal) - lower, 10 * allowed) / count
            barrier = max(self._barrier_step(barrier), 0.5 * allowed / count)
        return self._tightest()

    def _loss(self, change: Change) -> float:
        return total_loss(self.features, change)

    def _use_float64(self) -> bool:
        if changed := self.features.use_float64():
            self.dual = self.features.dual(self.dual.chances)
            self.primal = self.primal.scaled(np.ones(len(self.free)))  # for new margins
        return changed

    def _warm_start(self, radius: float) -> None:
        """Stretch the last solution as far towards the new surface as lowers the loss."""
        if self.radius > 0:
            offset, margins = self.features.offset, self.primal.margins
            stretches = np.geomspace(1, radius / self.radius, 9).tolist()
            best = min(stretches, key=lambda s: Loss.value(offset + s * margins).sum())
            self.primal = self.primal.scaled(best)
        self.radius = radius

    def _tightest(self) -> Certificate:
        """Certify the current point, and keep the best of each end for this radius."""
        allowed, radii = allowed_gap(self._loss(self.primal), self.n), self.radius * self.free
        now = certify(self.features, radii, self.primal, self.dual.chances, allowed)
        options = [now, self._best or now]
        best = min(options, key=lambda option: option.upper)
        highest = max(options, key=lambda option: option.lower)
        self._best = best._replace(lower=min(highest.lower, best.upper), slopes=highest.slopes)
        return self._best

    def _direction(self, multipliers: Multipliers, accuracy: float) -> Change:
        """Move the dual to the step's a, whose error adds at most `accuracy` to the gap."""
        margins, previous = self.features.offset + self.primal.margins, self.dual.chances
        chances, own = Loss.chances(margins), np.exp(-Loss.value(margins))[:, None]
        # The floors keep the system well scaled where a chance has fallen far below the last a.
        moved = chances - previous
        curvature = Curvature(
            np.maximum(chances, 1e-2 * np.abs(moved)) + 1e-100,
            np.maximum(own, 1e-2 * np.abs(moved.sum(axis=1, keepdims=True))) + 1e-10,
        )
        # Solving for the change in a makes each step refine the rounding errors of the last.
        response = multipliers.direction(self.primal, self.dual.change).margins
        rhs = curvature.solve(moved) - response
        target = np.sqrt(min(accuracy, 1e-2 * np.sum(rhs * curvature.times(rhs))))
        # The balls make the system nearly singular along the last a, whose product is at hand.
        known = None if multipliers.pull.any() else (previous, response)
        change = self.system.solve(multipliers, self.primal, curvature, rhs, target, known)
        self.dual = self.features.dual(previous + change)
        return multipliers.direction(self.primal, self.dual.change)

    def _projected_step(self, gap: float, allowed: float) -> bool:
        """Take a step that is tangent to the balls. Return whether it went far."""
        primal, pull, radius = self.primal, self.dual.change, self.radius
        # A ball that does not bind has μ = 0. The floor adds about μR² to the gap.
        mu = np.maximum(pull.norms / radius, 0.1 * gap / (self.free.sum() * radius**2))
        inverse_mu = self.features.nearest_prepared(self.free / mu, _MULTIPLIER_DRIFT)
        # A group that the loss pulls inwards may leave the surface.
        radial = (primal.dots(pull) > 0) * inverse_mu * 2 / (radius**2 + primal.norms**2)
        multipliers = Multipliers(inverse_mu, radial, np.zeros_like(radial))
        direction = self._direction(multipliers, max(0.3 * allowed, 0.03 * gap))
        return self._search(direction, self._loss, radius * self.free) >= 0.1

    def _barrier_step(self, barrier: float) -> float:
        """Take a step on loss - barrier · Σ log(R² - ‖w_g‖²). Return the next barrier."""

        def objective(change: Change) -> float:
            room = self.radius**2 - change.norms**2
            return self._loss(change) - barrier * np.log(room).sum() if room.min() > 0 else np.inf

        primal, before = self.primal, objective(self.primal)
        slack = (self.radius**2 - primal.norms**2) / 2
        inverse_mu, reach = self.free * slack / barrier, slack + primal.norms**2
        multipliers = Multipliers(inverse_mu, inverse_mu / reach, slack / reach)
        if not self._search(self._direction(multipliers, 1e-3 * barrier), objective):
            return barrier / _BARRIER_DECAY**2  # rounding spoilt the step: back off and come again
        centred = before - objective(self.primal) <= 0.1 * barrier
        return _BARRIER_DECAY * barrier if centred else barrier

    def _search(
        self,
        direction: Change,
        objective: Callable[[Change], float],
        radii: np.ndarray | None = None,
    ) -> float:
        """Move to the best of halving step lengths, projected on any balls. Return that length."""
        start, ones = self.primal, np.ones(len(self.free))
        least, taken = objective(start), 0.0
        is_cheap = self.features.is_cheap
        for length in (2.0 ** -np.arange(-is_cheap, 30)).tolist():
            trial = start.mixed(ones, direction, length * ones)
            trial = trial if radii is None else trial.scaled(shrinkage(trial.norms, radii))
            if (value := objective(trial)) < least:
                self.primal, least, taken = trial, value, length
                if not is_cheap and length == 1:
                    break
            elif taken:
                break
        return taken
