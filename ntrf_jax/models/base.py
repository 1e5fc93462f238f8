"""What kernels and bounds know about a model."""

import abc
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.typing import DTypeLike

from ntrf_jax.devices import on_cpu
from ntrf_jax.memory import WORTH_CHECKING, available_bytes
from ntrf_jax.models.blocks import Block
from ntrf_jax.pytrees import Rows

Blocks = tuple[tuple[Block, ...], ...]
"""The blocks of each group of weights. A group that the outputs do not depend on has none."""


class Tangent(NamedTuple):
    """The outputs, shape (n, k), and the gradients of some combinations of them."""

    outputs: jax.Array
    blocks: Blocks


Arrays = list[Any]
"""A value for each trainable weight, in its shape."""


class Linear(abc.ABC):
    """The outputs f of some rows, shape (n, k), and products with the Jacobian J of f / scale."""

    @property
    @abc.abstractmethod
    def outputs(self) -> jax.Array: ...

    @abc.abstractmethod
    def push(self, delta: Arrays) -> jax.Array:
        """Return JΔ, shape (n, k)."""

    @abc.abstractmethod
    def pull(self, cotangents: Any) -> Arrays:
        """Return Jᵀa for a of shape (n, k)."""

    def pull_by_group(self, cotangents: Any, group_of: tuple[int, ...]) -> Arrays:
        """The same with an a for each group, shape (groups, n, k)."""
        result: Arrays = [None] * len(group_of)
        for group, own in enumerate(cotangents):
            parts = zip(self.pull(own), result, group_of, strict=True)
            result = [new if owner == group else old for new, old, owner in parts]
        return result


class Derivative(abc.ABC):
    """A model made ready for rows of one shape.

    Attributes:
        output_count: k, the number of outputs per row.
        dtype: that of the blocks.
        exact_dtype: the precision in which they were computed, which is seldom less.
        returns_probabilities: whether the model ends in a softmax or a sigmoid.
    """

    output_count: int
    dtype: np.dtype
    exact_dtype: np.dtype
    returns_probabilities = False

    def check_logits(self) -> None:
        """Raise ValueError if the outputs are probabilities, which no loss here takes."""
        if self.returns_probabilities:
            raise ValueError(
                "The model ends in a softmax or a sigmoid, which the loss would apply a second "
                "time. Return the logits: remove that layer, or skip it with call= in as_model."
            )

    @abc.abstractmethod
    def tangent(self, x: Rows, cotangents: np.ndarray, *, paired: bool = False) -> Tangent:
        """Differentiate c · f(x) / scale for each row c of `cotangents`, shape (K, k).

        The K gradients lie side by side, or if `paired` in K successive rows of each block.
        """

    @abc.abstractmethod
    def row_bytes(self, count: int, *, paired: bool = False) -> int:
        """Return the size of one row's blocks for so many cotangents."""

    @abc.abstractmethod
    def linear(self, x: Rows) -> Linear:
        """Linearize these rows all at once. `Jacobian` does so for any number."""

    @property
    @abc.abstractmethod
    def linear_bytes(self) -> int:
        """About the memory that `linear` takes for each row."""

    def outputs(self, x: Rows) -> jax.Array:
        """Return f(x), shape (n, k), where that is all that is needed."""
        return self.linear(x).outputs

    def at(self, weights: Arrays) -> "Derivative":
        """Return the derivative at other trainable weights, which may be traced."""
        raise TypeError(
            "Only a PyTorch model's linearization can be trained here, with ntrf_sgd or "
            'train(..., model="ntrf"). Train the module itself in PyTorch.'
        )


class Model(abc.ABC):
    """A function with its trainable weights, in named groups. `as_model` makes one.

    It is a snapshot: training the original afterwards does not change it.
    """

    @property
    def scale(self) -> float:
        """Kernels are those of f / scale. Only the paper's network has one, its √m."""
        return 1.0

    @property
    @abc.abstractmethod
    def groups(self) -> tuple[str, ...]:
        """The groups' names, in the order of `layer_ntks`."""

    is_traceable = True
    """Whether it runs under jit."""

    @property
    @abc.abstractmethod
    def trainable(self) -> Arrays:
        """The weights that are differentiated."""

    @property
    @abc.abstractmethod
    def group_of(self) -> tuple[int, ...]:
        """The group of each of those."""

    @property
    def frozen(self) -> dict[str, Any]:
        """The other arrays, by name."""
        return self.from_tree(self.as_tree(self.trainable))[1]

    @abc.abstractmethod
    def as_tree(self, arrays: Arrays, *, change: bool = False) -> Any:
        """Return the weights in the user's form, with these values for the trainable ones.

        In a `change` the frozen weights are zero, and whatever is no real array is None.
        """

    @abc.abstractmethod
    def from_tree(self, tree: Any) -> tuple[Arrays, dict[str, Any]]:
        """Return the trainable values of such a tree, and by name the frozen ones that it has."""

    def taken(self, x: Rows) -> Rows:
        """Return rows in types that the model's framework can hold."""
        return x

    @abc.abstractmethod
    def derivative(
        self, x: Rows, *, least: DTypeLike = np.float32, grouped: bool = True
    ) -> Derivative:
        """Check the model on these rows, and prepare to differentiate it in `least` or wider.

        Unless `grouped`, all the weights count as one group, which is faster.
        """

    @abc.abstractmethod
    def with_weights(self, weights: Any) -> "Model":
        """Return the model with other weights, given as they were to `as_model`."""

    def __deepcopy__(self, memo: dict[int, Any]) -> "Model":
        return self  # it never changes, and scikit-learn's `clone` would copy every weight

    def __repr__(self) -> str:
        return f"<Model with {len(self.groups)} groups of weights>"


def chunk_size(n: int, row_bytes: float, weight_bytes: float) -> int:
    """Return how many rows to differentiate at a time, if each needs `row_bytes` for that.

    It divides n if it can. On a CPU, memory that is used again is much faster than new memory,
    but each chunk also reads and rearranges the weights.
    """
    budget = 2e8 if on_cpu() else 4e9
    if n * row_bytes > WORTH_CHECKING:
        # A power of two, so that a little less free memory needs no new program.
        room = 2 ** int(np.log2(max(1, available_bytes() / 2)))
        budget = min(max(budget, 16 * weight_bytes), room)
    most = int(np.clip(budget // max(row_bytes, 1), 1, n))
    return next((size for size in range(most, most // 3, -1) if n % size == 0), most)
