"""The losses and the error, as functions of margins such as z = y·f(x)."""

import abc
import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from ntrf_jax.checks import reject_rows, sign_labels


def logistic_loss(margins: ArrayLike) -> jax.Array:
    """Return log(1 + exp(-z)) for each margin."""
    return _loss(jnp.asarray(margins))  # jit would take a list apart


def error_rate(margins: ArrayLike) -> jax.Array:
    """Return the share of mistakes along the last axis. A NaN or infinite margin is a mistake."""
    return _error(jnp.asarray(margins))


@jax.jit
def _loss(margins: jax.Array) -> jax.Array:
    return jax.nn.softplus(-margins)


@jax.jit
def _error(margins: jax.Array) -> jax.Array:
    right = (margins > 0) & jnp.isfinite(margins)
    return jnp.mean(jnp.where(right, 0, jnp.float32(1)), axis=-1)


class Loss(abc.ABC):
    """ℓ = log(1 + Σ_b exp(-z_b)), where the margin z_b is the label's lead over its rival b.

    Methods take NumPy or JAX arrays whose last two axes run over examples and outputs or rivals.
    """

    outputs: int

    @property
    def rivals(self) -> int:
        """The number of margins per example."""
        return max(1, self.outputs - 1)

    @abc.abstractmethod
    def labels(self, y: Any, n: int) -> np.ndarray:
        """Check n labels, and return them as floats."""

    @abc.abstractmethod
    def is_label(self, y: Any) -> Any:
        """Return a mask of the valid labels."""

    @abc.abstractmethod
    def margins(self, outputs: Any, y: Any) -> Any:
        """Return the margins, which are linear in the outputs."""

    @abc.abstractmethod
    def cotangents(self, weights: Any, y: Any) -> Any:
        """The transpose of `margins`. Of the rivals' chances it is minus the loss's gradient."""

    @property
    def basis(self) -> np.ndarray:
        """Combinations of outputs that span the margins: the last `rivals`, less the first."""
        own = np.eye(self.rivals, self.outputs, self.outputs - self.rivals)
        return own - (self.outputs > 1) * np.eye(1, self.outputs)

    def places(self, examples: np.ndarray) -> np.ndarray:
        """Return where these examples' margins lie when all the margins are in one row."""
        return (self.rivals * examples[:, None] + np.arange(self.rivals)).ravel()

    def from_basis(self, values: Any, y: Any) -> Any:
        """Return the margins, given the values of the combinations in `basis`."""
        first = 0 * values[..., : self.outputs - self.rivals]
        return self.margins(values.__array_namespace__().concat([first, values], axis=-1), y)

    def to_basis(self, weights: Any, y: Any) -> Any:
        """The transpose of `from_basis`."""
        return self.cotangents(weights, y)[..., -self.rivals :]

    @staticmethod
    def value(margins: Any) -> Any:
        """Return each example's loss."""
        xp = margins.__array_namespace__()
        least = margins.min(axis=-1, keepdims=True)
        return xp.logaddexp(0, xp.log(xp.exp(least - margins).sum(axis=-1)) - least[..., 0])

    @staticmethod
    def chances(margins: Any) -> Any:
        """Return the probability that the model gives each rival."""
        return margins.__array_namespace__().exp(-margins - Loss.value(margins)[..., None])


@dataclasses.dataclass(frozen=True)
class Logistic(Loss):
    """One output, and labels ±1."""

    outputs: int = 1

    def labels(self, y: Any, n: int) -> np.ndarray:
        return sign_labels(y, n)

    def is_label(self, y: Any) -> Any:
        return abs(y) == 1

    def margins(self, outputs: Any, y: Any) -> Any:
        return outputs * y.reshape(*[1] * (outputs.ndim - 2), -1, 1)

    def cotangents(self, weights: Any, y: Any) -> Any:
        return self.margins(weights, y)


@dataclasses.dataclass(frozen=True)
class Softmax(Loss):
    """An output for each class, and labels 0 … outputs - 1."""

    outputs: int

    def labels(self, y: Any, n: int) -> np.ndarray:
        labels = np.asarray(y)
        if labels.shape != (n,):
            hint = " For one-hot labels, pass y.argmax(axis=1)." * (labels.shape[1:] > (1,))
            raise ValueError(
                f"x has {n} rows, so y must have shape ({n},); got {labels.shape}.{hint}"
            )
        reject_rows(
            ~np.isin(labels, np.arange(self.outputs)),
            f"The model has {self.outputs} outputs, but y is not one of 0 … {self.outputs - 1}",
            "Number the classes in the order of the outputs.",
        )
        return labels.astype(np.float64)

    def is_label(self, y: Any) -> Any:
        return (y >= 0) & (y < self.outputs) & (y % 1 == 0)

    def _places(self, like: Any, y: Any) -> tuple[Any, Any, Any]:
        """Return the namespace, and the classes and the labels with as many axes as `like`."""
        xp, leading = like.__array_namespace__(), [1] * (like.ndim - 2)
        classes = xp.arange(self.outputs, dtype=y.dtype).reshape(*leading, 1, -1)
        return xp, classes, y.reshape(*leading, -1, 1)

    def margins(self, outputs: Any, y: Any) -> Any:
        xp, classes, y = self._places(outputs, y)
        own = xp.where(classes == y, outputs, 0).sum(axis=-1, keepdims=True)
        own += (0 * y).astype(own.dtype)  # a label that is NaN must show
        return own - xp.where(classes[..., :-1] < y, outputs[..., :-1], outputs[..., 1:])

    def cotangents(self, weights: Any, y: Any) -> Any:
        xp, classes, y = self._places(weights, y)
        total = weights.sum(axis=-1, keepdims=True)
        before, after = (xp.concat(pair, axis=-1) for pair in ((weights, total), (total, weights)))
        return xp.where(classes == y, total, -xp.where(classes < y, before, after))


def loss_for(outputs: int) -> Loss:
    """Return the logistic loss for one output, and softmax for more."""
    return Logistic() if outputs == 1 else Softmax(outputs)
