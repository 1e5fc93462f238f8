"""One derivative for inputs of two shapes, such as tokens that are padded to different lengths."""

from typing import Any

import numpy as np
from jax.typing import DTypeLike

from ntrf_jax.linalg.kernel import EmbeddingChanged
from ntrf_jax.models.base import Arrays, Derivative, Linear, Model, Tangent
from ntrf_jax.models.recipes import PlanOptions, find_incompatible_weights
from ntrf_jax.models.rows import describe_row_shapes, row_signature
from ntrf_jax.pytrees import Rows


def build_derivative(
    model: Model, x1: Rows, x2: Rows | None, *, least: DTypeLike = np.float32, grouped: bool
) -> Derivative:
    """Check the model on `x1` and `x2`, and return a derivative whose blocks suit both."""
    first = model.derivative(x1, least=least, grouped=grouped)
    if x2 is None:
        return first
    if row_signature(x1) == row_signature(x2):
        model.derivative(x2, least=least, grouped=grouped)  # checks that these rows are independent
        return first
    shapes = [describe_row_shapes(x) for x in (x1, x2)]
    mismatch = f"The model needs rows of one shape; got {shapes[0]} and {shapes[1]}"
    try:
        second = model.derivative(x2, least=least, grouped=grouped)
    except Exception as error:  # each framework has its own type for a wrong shape
        raise ValueError(f"{mismatch}, on which it raises: {error}") from error
    if first.output_count != second.output_count:
        counts = f"{first.output_count:,} and {second.output_count:,}"
        raise ValueError(f"{mismatch}, for which it has {counts} outputs. Pool them with call=.")
    return AlignedDerivative(_align_plans({row_signature(x1): first, row_signature(x2): second}))


def _align_plans(derivatives: dict[Any, Any]) -> dict[Any, Any]:
    """Send the weights whose blocks differ in layout to the general path."""
    general = frozenset[int]()
    while True:
        options = PlanOptions(general, keeps_factors=True)
        derivatives = {key: derivative.replan(options) for key, derivative in derivatives.items()}
        incompatible = find_incompatible_weights(*(d.plan for d in derivatives.values()))
        if not incompatible:
            return derivatives
        general |= incompatible


class AlignedDerivative(Derivative):
    """Dispatches on the shape of the rows. `derivatives` is keyed by `row_signature`."""

    def __init__(self, derivatives: dict[Any, Derivative]) -> None:
        self.derivatives, first = derivatives, next(iter(derivatives.values()))
        self.output_count = first.output_count
        self.dtype, self.exact_dtype = first.dtype, first.exact_dtype

    def tangent(self, x: Rows, cotangents: np.ndarray, *, paired: bool = False) -> Tangent:
        try:
            return self.derivatives[row_signature(x)].tangent(x, cotangents, paired=paired)
        except EmbeddingChanged:
            self.derivatives = _align_plans(self.derivatives)
            raise

    def row_bytes(self, count: int, *, paired: bool = False) -> int:
        return max(d.row_bytes(count, paired=paired) for d in self.derivatives.values())

    def linear(self, x: Rows) -> Linear:
        return self.derivatives[row_signature(x)].linear(x)

    @property
    def linear_bytes(self) -> int:
        return max(derivative.linear_bytes for derivative in self.derivatives.values())

    def at(self, weights: Arrays) -> "AlignedDerivative":
        return AlignedDerivative({key: d.at(weights) for key, d in self.derivatives.items()})
