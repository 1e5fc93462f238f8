"""The NTRF features of a labelled data set, as Theorem 3.3's solvers see them.

With φ_g(i, b) the gradient of example i's margin b in group g, the class has the margins
c + Σ_g ⟨φ_g(i, b), w_g⟩ with ‖w_g‖ ≤ R. For the paper's network, w_g = √m · Δ_g.
"""

import abc
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from ntrf_jax.losses import Loss
from ntrf_jax.models.base import Arrays


class Change(abc.ABC):
    """A w for every group."""

    @property
    @abc.abstractmethod
    def margins(self) -> np.ndarray:
        """Σ_g ⟨φ_g, w_g⟩, shape (n, rivals)."""

    @property
    @abc.abstractmethod
    def norms(self) -> np.ndarray:
        """‖w_g‖."""

    @abc.abstractmethod
    def dots(self, other: Any) -> np.ndarray:
        """Return each group's inner product with another change."""

    @abc.abstractmethod
    def scaled(self, factors: np.ndarray | float) -> Self:
        """Multiply all groups by one factor, or each by its own."""

    @abc.abstractmethod
    def mixed(self, own: np.ndarray, other: Any, theirs: np.ndarray) -> Self:
        """Return own_g · w_g + theirs_g · w′_g."""


def shrinkage(norms: np.ndarray, radii: np.ndarray) -> np.ndarray:
    """Return the factors that project each group on its ball."""
    return np.divide(radii, norms, out=np.ones_like(radii), where=norms > radii)


class Dual(NamedTuple):
    """Numbers a, shape (n, rivals), which at the optimum are the rivals' chances; and Σ a φ."""

    chances: np.ndarray
    change: Change


class Multipliers(NamedTuple):
    """How the balls enter a step, per group: ν_g = pull_g + radial_g · ⟨w_g, Σ a φ_g⟩."""

    inverse_mu: np.ndarray  # 0 for a group that stays fixed
    radial: np.ndarray
    pull: np.ndarray

    def direction(self, primal: Change, dual: Change) -> Change:
        """Return δw_g = Σ a φ_g / μ_g - ν_g w_g."""
        return dual.mixed(self.inverse_mu, primal, -self.pull - self.radial * primal.dots(dual))


class Curvature(NamedTuple):
    """The loss's Hessian Λ in each example's margins: Λ⁻¹ = diag(1 / rivals) + 11ᵀ / own."""

    rivals: Any  # shape (n, rivals)
    own: Any  # shape (n, 1)

    @property
    def total(self) -> Any:
        """The sum of each example's chances."""
        return self.own + self.rivals.sum(axis=-1, keepdims=True)

    def times(self, vectors: Any) -> Any:
        """Return Λv."""
        return self.rivals * (
            vectors - (self.rivals * vectors).sum(axis=-1, keepdims=True) / self.total
        )

    def solve(self, vectors: Any) -> Any:
        """Return Λ⁻¹v."""
        return vectors / self.rivals + vectors.sum(axis=-1, keepdims=True) / self.own

    def by_chance(self, random: np.random.Generator) -> np.ndarray:
        """Return shape (n, rivals), whose largest entries are a sample weighted by diag(Λ)."""
        return (
            self.rivals
            * (1 - self.rivals / self.total)
            / random.exponential(size=self.rivals.shape)
        )


class Features(abc.ABC):
    """Products with the features.

    Attributes:
        offset: the margins c before any change, shape (n, rivals).
        group_count: the number of groups.
    """

    loss: Loss
    labels: np.ndarray
    offset: np.ndarray
    group_count: int

    is_cheap = True
    """Whether a mixture of changes has its margins without another pass over the data."""

    @abc.abstractmethod
    def dual(self, chances: np.ndarray) -> Dual:
        """Return Σ a φ beside a."""

    @abc.abstractmethod
    def fresh(
        self, radii: np.ndarray, primal: Any, chances: np.ndarray, rounding: float
    ) -> tuple[Change, np.ndarray]:
        """Return the primal inside the balls, and upper bounds on ‖Σ a φ_g‖, anew in float64.

        The allowance for rounding should widen the bracket by no more than `rounding`.
        """

    @abc.abstractmethod
    def weights(self, change: Any) -> Arrays:
        """Return the w as the model's trainable arrays."""

    def nearest_prepared(self, inverse_mu: np.ndarray, drift: float) -> np.ndarray:
        """Return values within `drift` with which a step is cheaper, if there are any."""
        return inverse_mu

    def response(self, multipliers: Multipliers, primal: Any, numbers: np.ndarray) -> np.ndarray:
        """Return the margins of the direction that these numbers a give."""
        return multipliers.direction(primal, self.dual(numbers).change).margins

    @abc.abstractmethod
    def columns(self, weights: np.ndarray, landmarks: np.ndarray) -> jax.Array:
        """Return some examples' columns of Σ_g weights_g K_g, with `rivals` rows for each example.

        Those rows belong to the combinations of outputs in `loss.basis`.
        """

    @abc.abstractmethod
    def typical_columns(self, weights: np.ndarray, landmarks: np.ndarray) -> jax.Array:
        """The same for one typical output, shape (n, landmarks)."""

    @abc.abstractmethod
    def use_float64(self) -> bool:
        """Leave float32 for good. Return whether that changes anything."""
