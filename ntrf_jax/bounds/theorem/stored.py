"""Features through each group's stored kernel. A w_g is kept as coefficients over the examples."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from ntrf_jax.bounds.theorem.features import Change, Dual, Features, Multipliers, shrinkage
from ntrf_jax.bounds.theorem.recomputed import RecomputedFeatures, Weights
from ntrf_jax.devices import on_cpu
from ntrf_jax.kernels import host_layers
from ntrf_jax.kernels.tangent import TangentKernel
from ntrf_jax.linalg.operator import StoredKernel, diagonal, product
from ntrf_jax.linalg.strips import lower_tiles
from ntrf_jax.linalg.tiling import pad_rows
from ntrf_jax.memory import available_bytes
from ntrf_jax.models.base import Arrays
from ntrf_jax.models.paper import PaperNetwork
from ntrf_jax.progress import Progress


@dataclasses.dataclass(frozen=True)
class Expansion(Change):
    """w_g = Σ coefficients[g] φ_g, with each group's share of the margins."""

    coefficients: np.ndarray  # both have shape (groups, n, rivals)
    shares: np.ndarray

    @property
    def margins(self) -> np.ndarray:
        return self.shares.sum(axis=0)

    @property
    def norms(self) -> np.ndarray:
        return np.sqrt(np.maximum(self.dots(self), 0))

    def dots(self, other: "Expansion") -> np.ndarray:
        return np.einsum("gib,gib->g", self.shares, other.coefficients)

    def scaled(self, factors: np.ndarray | float) -> "Expansion":
        each = np.reshape(factors, (-1, 1, 1))
        return Expansion(each * self.coefficients, each * self.shares)

    def mixed(self, own: np.ndarray, other: "Expansion", theirs: np.ndarray) -> "Expansion":
        a, b = self.scaled(own), other.scaled(theirs)
        return Expansion(a.coefficients + b.coefficients, a.shares + b.shares)


def _group_kernels(plain: RecomputedFeatures, progress: Progress) -> list[StoredKernel]:
    """Start `plain`, and return its kernels."""
    model, loss, n = plain.model, plain.loss, len(plain.labels)
    reserved = 4 * (plain.group_count + 1) * (n * loss.rivals) ** 2
    if isinstance(model, PaperNetwork) and on_cpu():
        weights = list(map(np.asarray, model.params))
        if 1.1 * reserved + host_layers.working_bytes(weights, n) < available_bytes():
            with np.errstate(all="ignore"):  # `start` names the rows
                outputs, kernels = host_layers.layer_kernels(weights, plain.x, progress)
            plain.start(outputs[:, None])
            return kernels
    plain.start()
    kernel = TangentKernel(plain.exact.derivative, loss.basis, paired=loss.rivals > 1, stacked=True)
    return list(map(StoredKernel, lower_tiles(kernel, plain.x, reserved, progress)))


class StoredFeatures(Features):
    """Stores the kernels of `plain`, which still serves where only the weights will do."""

    def __init__(self, plain: RecomputedFeatures, progress: Progress) -> None:
        self.plain, self.loss, self.labels = plain, plain.loss, plain.labels
        self.kernels = _group_kernels(plain, progress)
        self.offset, self.group_count = plain.offset, plain.group_count
        squares = np.stack([np.asarray(diagonal(k))[: self.offset.size] for k in self.kernels])
        self._lengths = np.sqrt(np.maximum(squares, 0)).reshape(-1, *self.offset.shape)
        self._dtype: type = np.float32
        self._last: Dual | None = None  # a certificate often asks for the last step's again
        self._sum: StoredKernel | None = None
        self._weights = np.zeros(self.group_count)

    def _margins(self, kernel: StoredKernel, numbers: np.ndarray) -> np.ndarray:
        column = pad_rows(self.loss.to_basis(numbers, self.labels).reshape(-1, 1), kernel.order)
        values = np.asarray(product(kernel, column))[: numbers.size]
        return self.loss.from_basis(values.reshape(numbers.shape), self.labels)

    def _expanded(self, coefficients: np.ndarray) -> Expansion:
        coefficients = np.broadcast_to(coefficients, self._lengths.shape)
        return Expansion(coefficients, np.stack([*map(self._margins, self.kernels, coefficients)]))

    def dual(self, chances: np.ndarray) -> Dual:
        if self._last is None or not np.array_equal(chances, self._last.chances):
            self._last = Dual(chances, self._expanded(chances))
        return self._last

    def _rounding(self, expansion: Expansion) -> np.ndarray:
        """From a kernel a norm comes as its square, in which large terms may cancel."""
        numbers = np.abs(self.loss.to_basis(expansion.coefficients, self.labels))
        mass = np.sum(numbers * self._lengths, axis=(1, 2))
        return np.sqrt(expansion.norms**2 + 16 * np.finfo(float).eps * mass**2) - expansion.norms

    def fresh(
        self, radii: np.ndarray, primal: Expansion, chances: np.ndarray, rounding: float
    ) -> tuple[Change, np.ndarray]:
        primal, dual = self._expanded(primal.coefficients), self.dual(chances).change
        assert isinstance(dual, Expansion)
        primal_error, dual_error = self._rounding(primal), self._rounding(dual)
        if radii @ dual_error + primal_error @ dual.norms > rounding:
            weights = Weights(self.plain, self.weights(primal))
            return self.plain.fresh(radii, weights, chances, rounding)
        return primal.scaled(shrinkage(primal.norms + primal_error, radii)), dual.norms + dual_error

    def weights(self, change: Expansion | Weights) -> Arrays:
        if isinstance(change, Weights):
            return change.arrays
        cotangents = self.loss.cotangents(change.coefficients, self.labels)
        self.plain.use_float64()  # so that its activations are kept
        return self.plain.exact.pull_by_group(cotangents, self.plain.model.group_of)

    def nearest_prepared(self, inverse_mu: np.ndarray, drift: float) -> np.ndarray:
        free = inverse_mu > 0
        if self._sum is not None:
            ratios = np.log(inverse_mu[free] / self._weights[free])
            if np.ptp(ratios) <= drift:
                return self._weights * np.exp(ratios.mean())
        return inverse_mu

    def _summed(self, weights: np.ndarray) -> StoredKernel:
        if self._sum is None or not np.allclose(weights, self._weights, rtol=1e-12, atol=0):
            self._sum = _weighted_sum(self.kernels, weights, self._dtype, self._sum)
            self._weights = weights
        assert self._sum is not None
        return self._sum

    def response(
        self, multipliers: Multipliers, primal: Expansion, numbers: np.ndarray
    ) -> np.ndarray:
        scale, size = multipliers.inverse_mu.max(), np.abs(numbers).max() or 1
        # Numbers near 1 stay clear of float32's limits.
        along = self._margins(self._summed(multipliers.inverse_mu / scale), numbers / size)
        back = multipliers.pull + multipliers.radial * np.tensordot(primal.shares, numbers, 2)
        return scale * size * along - np.tensordot(back, primal.shares, 1)

    def columns(self, weights: np.ndarray, landmarks: np.ndarray) -> jax.Array:
        places = self.loss.places
        return _entries(self._summed(weights), np.arange(self.offset.size), places(landmarks))

    def typical_columns(self, weights: np.ndarray, landmarks: np.ndarray) -> jax.Array:
        rivals, rows = self.loss.rivals, np.arange(len(self.offset))
        own = _entries(self._summed(weights), rivals * rows, rivals * landmarks)
        return own / np.sum(self.loss.basis[0] ** 2).item()

    def use_float64(self) -> bool:
        if changed := self._dtype is not np.float64:
            self._dtype, self._sum = np.float64, None
        return changed


@jax.jit
def _entries(kernel: StoredKernel, rows: jax.Array, columns: jax.Array) -> jax.Array:
    return kernel.entries(rows[None, :], columns[:, None]).T


@functools.partial(jax.jit, static_argnames="dtype", donate_argnames="recycled", keep_unused=True)
def _weighted_sum(
    kernels: list[StoredKernel], weights: jax.Array, dtype: DTypeLike, recycled: StoredKernel | None
) -> StoredKernel:
    """Return Σ_g weights_g K_g in `dtype`, written over an earlier sum if there is one."""
    terms = [weight * kernel.tiles for weight, kernel in zip(weights, kernels, strict=True)]
    return StoredKernel(functools.reduce(jnp.add, terms).astype(dtype))
