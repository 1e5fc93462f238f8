"""Take a user's pytree of weights apart into named arrays, and put it together again."""

import dataclasses
import sys
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ntrf_jax.models.names import Weight

_BOXED = jax.tree_util.GetAttrKey("value")  # how Flax wraps an array
_STATE_COLLECTIONS = {"batch_stats", "cache", "intermediates", "perturbations"}


def is_a(value: Any, module: str, name: str) -> bool:
    """`isinstance` that imports nothing: the framework of any value at hand is loaded."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def is_jax_module(value: Any) -> bool:
    """Whether this is an NNX or an Equinox module."""
    return is_a(value, "flax.nnx", "Module") or is_a(value, "equinox", "Module")


def _is_state(node: Any) -> bool:
    is_variable = is_a(node, "flax.nnx", "Variable") and not is_a(node, "flax.nnx", "Param")
    return (
        is_variable or is_a(node, "equinox.nn", "State") or is_a(node, "equinox.nn", "StateIndex")
    )


def _split(params: Any) -> tuple[Any, Any]:
    """An NNX module is a graph, in which a tied weight must be found only once."""
    return (
        sys.modules["flax.nnx"].split(params)
        if is_a(params, "flax.nnx", "Module")
        else (None, params)
    )


@dataclasses.dataclass(frozen=True, eq=False)
class Layout:
    """How a list of arrays makes up the user's weights again."""

    graph: Any
    structure: Any
    others: dict[int, Any]  # the leaves that are not arrays, by position
    shapes: list[tuple[int, ...]]
    names: list[str]

    @staticmethod
    def of(params: Any, is_linen: bool) -> tuple["Layout", list[Any], list[Weight]]:
        graph, tree = _split(params)
        items, structure = jax.tree.flatten_with_path(tree)
        states = jax.tree.map(
            lambda node: [_is_state(node)] * len(jax.tree.leaves(node)), tree, is_leaf=_is_state
        )
        is_variables = isinstance(tree, Mapping) and "params" in tree
        # Equinox keeps settings, such as a rate of dropout, as plain numbers among the weights.
        nodes = jax.tree.leaves(tree, is_leaf=is_jax_module)
        kinds = (jax.Array, np.ndarray) + (float, np.floating) * (
            not any(map(is_jax_module, nodes))
        )
        others, arrays, names, weights = {}, [], [], []
        for i, ((path, leaf), frozen) in enumerate(
            zip(items, jax.tree.leaves(states), strict=True)
        ):
            if not isinstance(leaf, kinds):
                others[i] = leaf
                continue
            parts = jax.tree_util.keystr(path, simple=True, separator="/").split("/")
            parts = parts[:-1] if path and path[-1] == _BOXED else parts
            if is_variables and parts[0] == "params":
                parts = parts[1:]
            elif is_variables and (is_linen or parts[0] in _STATE_COLLECTIONS):
                frozen = True
            arrays.append(leaf if isinstance(leaf, jax.Array) else np.array(leaf))
            names.append("/".join(parts) or "weights")
            if jnp.issubdtype(arrays[-1].dtype, jnp.inexact) and not (
                frozen or "batch_stats" in parts
            ):
                weights.append(Weight(len(arrays) - 1, names[-1], np.shape(leaf)))
        return Layout(graph, structure, others, [a.shape for a in arrays], names), arrays, weights

    def unflatten(self, arrays: list[Any], *, bare: bool = False) -> Any:
        """A `bare` tree has None for all but arrays, and is an NNX module's state alone."""
        rest, others = iter(arrays), dict.fromkeys(self.others) if bare else self.others
        leaves = [
            others[i] if i in others else next(rest) for i in range(self.structure.num_leaves)
        ]
        tree = jax.tree.unflatten(self.structure, leaves)
        return sys.modules["flax.nnx"].merge(self.graph, tree) if self.graph and not bare else tree

    def values(self, tree: Any) -> list[Any]:
        """Return what a tree like the weights has in the place of each array."""
        try:
            leaves = self.structure.flatten_up_to(_split(tree)[1])
        except (ValueError, TypeError) as error:
            raise ValueError(f"Need a pytree like the model's weights. {error}") from None
        return [leaf for i, leaf in enumerate(leaves) if i not in self.others]

    def flatten(self, params: Any) -> list[Any]:
        other, arrays, _ = Layout.of(params, is_linen=False)
        mine, theirs = ((a.graph, a.structure, a.others, a.shapes) for a in (self, other))
        if mine != theirs:
            raise ValueError("These weights differ in structure, shape or mode. Use as_model.")
        return arrays
