"""Compare factored gradients with a framework's own autodiff, group by group.

A direction is a coefficient a_i for each probe row and a cotangent c. Both sides compute
‖∇_g Σ_i a_i c · f(x_i)‖² for each group g, which does not depend on the layout of a block.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ntrf_jax.checks import name_some
from ntrf_jax.models.recipes import Plan, Recording, build_block

_DIRECTION_COUNT = 2
# Relative to a group's squared norm. In float32 a unit may round to the other side of zero.
_TOLERANCES = {16: 1e-1, 32: 1e-3, 64: 1e-7}


class Direction(NamedTuple):
    """`coefficients` has shape (rows,), and `cotangent` shape (outputs,)."""

    coefficients: Any
    cotangent: Any


def draw_directions(example_count: int, output_count: int, dtype: Any) -> list[Direction]:
    """Return random directions, the same in every call."""
    random = np.random.default_rng(0)
    return [
        Direction(
            *(random.normal(size=size).astype(dtype) for size in (example_count, output_count))
        )
        for _ in range(_DIRECTION_COUNT)
    ]


def compute_factored_norms(
    plan: Plan, recording: Recording, coefficients: jax.Array
) -> dict[int, jax.Array]:
    """Return each weight's squared norm by its blocks, for a `recording` of one cotangent.

    A bias that shares the factors of a matrix counts towards that matrix.
    """
    gradients = [
        (plan.get_weight(recipe), build_block(plan, recipe, recording, False).adjoint(coefficients))
        for recipe in plan.recipes
    ]
    for (weight, _), values in zip(plan.general, recording.gradients, strict=True):
        gradients.append((weight, jnp.tensordot(coefficients, values, 1, precision="highest")))
    norms = {}
    for weight, gradient in gradients:
        norms[weight] = norms.get(weight, 0) + jnp.sum(gradient**2)
    return norms


def find_mismatched_weights(
    plan: Plan,
    actual: Mapping[int, Any],
    expected: Mapping[int, Any],
    group_of: Mapping[int, int],
    dtype: Any,
) -> frozenset[int]:
    """Return the weights of the groups whose squared norms differ by more than rounding.

    Args:
        plan: the plan that gave `actual`.
        actual: the result of `compute_factored_norms`.
        expected: each weight's squared norm by autodiff. A missing weight has no gradient.
        group_of: the group of each trainable weight.
        dtype: the precision of both.
    """
    owners = dict(group_of)
    owners |= {r.bias: group_of[plan.get_weight(r)] for r in plan.recipes if r.bias is not None}
    totals = np.zeros((2, max(group_of.values()) + 1))
    for total, norms in zip(totals, (actual, expected), strict=True):
        np.add.at(total, [owners[weight] for weight in norms], [float(n) for n in norms.values()])
    is_finite, limits = np.isfinite(totals), jnp.finfo(dtype)
    factored, reference = np.where(is_finite, totals, 0)
    # A gradient that is zero in exact arithmetic, as for an attention key's bias, is all rounding.
    allowed = _TOLERANCES[limits.bits] * (reference + float(limits.eps) * reference.sum())
    differs = is_finite.all(axis=0) & (np.abs(factored - reference) > allowed)
    return frozenset(weight for weight, group in owners.items() if differs[group])


def describe_mismatch(
    weights: Collection[int], group_of: Mapping[int, int], groups: Sequence[str]
) -> str:
    """Return the error message for `weights` whose gradients no path reproduces."""
    names = name_some([groups[group] for group in sorted({group_of[weight] for weight in weights})])
    return (
        f"The per-example gradients of {names} do not add up to the gradient of a batch by "
        "autodiff, so the rows are not independent in the backward pass. Look for a custom "
        "derivative that clips or normalizes over the batch, or leave that group out of trainable=."
    )
