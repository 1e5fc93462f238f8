"""Features through products with the model's Jacobian, in memory linear in n.

Steps run in float32 while that is enough, and certificates in float64.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from ntrf_jax.bounds.theorem.features import Change, Dual, Features, shrinkage
from ntrf_jax.checks import reject_rows
from ntrf_jax.kernels.tangent import TangentKernel
from ntrf_jax.linalg.strips import kernel_matrix
from ntrf_jax.losses import Loss
from ntrf_jax.models.base import Arrays, Model
from ntrf_jax.models.jacobian import Jacobian
from ntrf_jax.pytrees import Rows, take_rows, tree_bytes

# The kernels of this many random mixtures of outputs make a typical one.
_COTANGENTS = 2
_EPS = float(np.finfo(float).eps)


class Weights(Change):
    """A change as the model's trainable arrays, in float64."""

    def __init__(self, features: "RecomputedFeatures", arrays: Arrays) -> None:
        self.features, self.arrays = features, arrays
        self.known: np.ndarray | None = None

    @property
    def margins(self) -> np.ndarray:
        if self.known is None:
            self.known = self.features.margins(self.features.jacobian, self.arrays)
        return self.known

    @functools.cached_property
    def norms(self) -> np.ndarray:  # pyright: ignore[reportIncompatibleMethodOverride]
        return np.sqrt(self.dots(self))

    def dots(self, other: "Weights") -> np.ndarray:
        each = np.asarray(_dots(self.arrays, other.arrays))
        return np.bincount(self.features.group_of, each, self.features.group_count)

    def scaled(self, factors: np.ndarray | float) -> "Weights":
        each = np.broadcast_to(factors, self.features.group_count)[self.features.group_of]
        result = Weights(self.features, _scaled(self.arrays, each))
        if not np.any(factors):
            result.known = np.zeros_like(self.features.offset)
        elif not np.ndim(factors) and self.known is not None:
            result.known = factors * self.known
        return result

    def mixed(self, own: np.ndarray, other: "Weights", theirs: np.ndarray) -> "Weights":
        groups = self.features.group_of
        return Weights(
            self.features, _mixed(self.arrays, own[groups], other.arrays, theirs[groups])
        )


@jax.jit
def _dots(a: Arrays, b: Arrays) -> jax.Array:
    return jnp.stack([jnp.sum(p.astype(float) * q) for p, q in zip(a, b, strict=True)])


@jax.jit
def _scaled(a: Arrays, factors: jax.Array) -> Arrays:
    return [factors[i] * p.astype(float) for i, p in enumerate(a)]


@jax.jit
def _mixed(a: Arrays, own: jax.Array, b: Arrays, theirs: jax.Array) -> Arrays:
    return list(map(jnp.add, _scaled(a, own), _scaled(b, theirs)))


class RecomputedFeatures(Features):
    """Use it inside `float64()`, and `start` it first. It keeps `room` bytes of activations."""

    is_cheap = False

    def __init__(self, model: Model, x: Rows, labels: np.ndarray, loss: Loss, room: float) -> None:
        self.model, self.x, self.labels, self.loss, self.room = model, x, labels, loss, room
        self.group_of, self.group_count = np.array(model.group_of), len(model.groups)
        self.exact = self._jacobian(x, np.float64, 0)

    def start(self, outputs: np.ndarray | None = None) -> None:
        """Set the `offset`, from the model's outputs if they are already known."""
        outputs = self.exact.outputs if outputs is None else outputs
        remedy = "Check those rows and the weights."
        reject_rows(~np.isfinite(outputs).all(axis=1), "The model's output is not finite", remedy)
        self.offset = self.loss.margins(outputs, self.labels)

    def _jacobian(self, x: Rows, dtype: type, room: float) -> Jacobian:
        derivative = self.model.derivative(x, least=dtype)
        return Jacobian(derivative, x, 2 * tree_bytes(self.model.trainable), room)

    @functools.cached_property
    def jacobian(self) -> Jacobian:
        """The one for steps."""
        narrow = self._jacobian(self.x, np.float32, self.room)
        self.exact.room = self.room - narrow.whole_bytes  # certificates get what is left
        return narrow

    def margins(self, jacobian: Jacobian, arrays: Arrays) -> np.ndarray:
        """Return the margins of a change."""
        return self.loss.margins(jacobian.push(arrays).astype(float), self.labels)

    def expanded(self, jacobian: Jacobian, numbers: np.ndarray) -> Weights:
        """Return Σ a φ."""
        return Weights(self, jacobian.pull(self.loss.cotangents(numbers, self.labels)))

    def dual(self, chances: np.ndarray) -> Dual:
        return Dual(chances, self.expanded(self.jacobian, chances))

    def fresh(
        self, radii: np.ndarray, primal: Weights, chances: np.ndarray, rounding: float
    ) -> tuple[Weights, np.ndarray]:
        feasible = primal.scaled(shrinkage(primal.norms * (1 + 64 * _EPS), radii))
        outputs, pulled = self.exact.push_and_pull(
            feasible.arrays, self.loss.cotangents(chances, self.labels)
        )
        feasible.known = self.loss.margins(outputs, self.labels)
        return feasible, Weights(self, pulled).norms * (1 + 64 * _EPS)

    def weights(self, change: Weights) -> Arrays:
        return change.arrays

    def use_float64(self) -> bool:
        if changed := self.jacobian is not self.exact:
            self.jacobian, self.exact.room = self.exact, self.room
        return changed

    def _columns(
        self, weights: np.ndarray, landmarks: np.ndarray, cotangents: np.ndarray, paired: bool
    ) -> jax.Array:
        kernel = TangentKernel(self.jacobian.derivative, cotangents, paired=paired, weights=weights)
        return kernel_matrix(kernel, self.x, take_rows(self.x, landmarks))

    def columns(self, weights: np.ndarray, landmarks: np.ndarray) -> jax.Array:
        return self._columns(weights, landmarks, self.loss.basis, self.loss.rivals > 1)

    def typical_columns(self, weights: np.ndarray, landmarks: np.ndarray) -> jax.Array:
        count = min(_COTANGENTS, self.loss.rivals)
        mixtures = np.random.default_rng(0).normal(size=(count, self.loss.rivals)) @ self.loss.basis
        cotangents = np.linalg.qr(mixtures.T)[0].T
        return self._columns(weights, landmarks, cotangents / count**0.5, False)
