"""The first argument of the bounds and of training: a model, or the paper's weight matrices."""

from typing import Any

from ntrf_jax.models.base import Model
from ntrf_jax.models.paper import PaperNetwork


def given_model(model: Any) -> Model:
    """Return a model as it is, and weight matrices as the paper's network."""
    if isinstance(model, Model):
        return model
    if callable(model) or not hasattr(model, "__len__") or hasattr(model, "keys"):
        raise TypeError("Pass the paper's weight matrices, or a model from ntrf_jax.as_model.")
    return PaperNetwork(model)
