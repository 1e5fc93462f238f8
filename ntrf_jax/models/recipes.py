"""Decide which block holds each weight's gradients, and build the blocks from recorded factors."""

import itertools
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ntrf_jax.models.base import Blocks
from ntrf_jax.models.blocks import Block, Gradients, RankOne
from ntrf_jax.models.lookup import Lookup, Tied
from ntrf_jax.models.outer import Outer
from ntrf_jax.models.uses import Convolution, Indexing, Product, Use
from ntrf_jax.pytrees import tree_bytes

# Gradients up to this size are joined, since a product for each would be mostly overhead.
_SMALL = 4096


class Recipe(NamedTuple):
    """The uses, by number, of some entries of one weight; and a bias that shares their factor."""

    group: int
    numbers: tuple[int, ...]
    bias: int | None


class PlanOptions(NamedTuple):
    """Weights that must take the general path, and `Plan.keeps_factors`."""

    general: frozenset[int] = frozenset()
    keeps_factors: bool = False


class Plan(NamedTuple):
    """`general` lists (weight, group) of those whose gradients are written out by autodiff.

    If `keeps_factors`, no other gradient is written out, so the type of a block does not depend on
    the number of positions.
    """

    uses: tuple[Use, ...]
    recipes: tuple[Recipe, ...]
    general: tuple[tuple[int, int], ...]
    group_count: int
    keeps_factors: bool = False

    def get_weight(self, recipe: Recipe) -> int:
        """Return the index of the weight that `recipe` factors."""
        return self.uses[recipe.numbers[0]].view.weight

    @property
    def recorded(self) -> list[int]:
        """The uses whose factors are needed."""
        return sorted(number for recipe in self.recipes for number in recipe.numbers)

    @property
    def biased(self) -> set[int]:
        """The uses that take in their bias."""
        return {recipe.numbers[0] for recipe in self.recipes if recipe.bias is not None}


def plan_blocks(
    uses: Sequence[Use],
    others: Collection[int],
    group_of: Mapping[int, int],
    options: PlanOptions,
) -> Plan:
    """`others` are the weights that are also used in some other way."""
    general, recipes = {*others, *options.general}, []
    for weight in sorted({use.view.weight for use in uses} - general):
        parts: dict[object, list[int]] = {}
        for number, use in enumerate(uses):
            if use.view.weight == weight:
                parts.setdefault((use.sides[0], frozenset(use.sides[1:])), []).append(number)
        if _can_factor([[uses[i] for i in part] for part in parts.values()]):
            recipes += [_recipe(uses, part, group_of, options) for part in parts.values()]
        else:
            general.add(weight)
    general -= {recipe.bias for recipe in recipes}
    if not general and not recipes:
        raise ValueError("The model's outputs do not depend on any of its trainable weights.")
    written = tuple((weight, group_of[weight]) for weight in sorted(general))
    return Plan(
        tuple(uses), tuple(recipes), written, max(group_of.values()) + 1, options.keeps_factors
    )


def _can_factor(parts: list[list[Use]]) -> bool:
    """Uses must read the same entries as one matrix, or have none in common."""
    if any(len({u.sides for u in part if isinstance(u, Indexing)}) > 1 for part in parts):
        return False
    return not any(a[0].view.overlaps(b[0].view) for a, b in itertools.combinations(parts, 2))


def _recipe(
    uses: Sequence[Use], numbers: list[int], group_of: Mapping[int, int], options: PlanOptions
) -> Recipe:
    use = uses[numbers[0]]
    group = group_of[use.view.weight]
    alone = len(numbers) == 1 and isinstance(use, Product) and not use.groups[0]
    bias = use.bias if alone and isinstance(use, Product) and use.positions == 1 else None
    shares_factors = bias is not None and group_of[bias] == group and bias not in options.general
    return Recipe(group, tuple(numbers), bias if shares_factors else None)


def find_incompatible_weights(first: Plan, second: Plan) -> frozenset[int]:
    """Return the weights whose blocks under the two plans cannot be multiplied with each other."""

    def describe_blocks(plan: Plan) -> set[tuple[int, Hashable]]:
        blocks: set[tuple[int, Hashable]] = {(weight, None) for weight, _ in plan.general}
        for recipe in plan.recipes:
            uses = tuple(_describe_layout(plan.uses[i]) for i in recipe.numbers)
            weights = {plan.get_weight(recipe), recipe.bias}
            blocks |= {(weight, (uses, recipe.bias)) for weight in weights if weight is not None}
        return blocks

    return frozenset(weight for weight, _ in describe_blocks(first) ^ describe_blocks(second))


def _describe_layout(use: Use) -> Hashable:
    """Return all that determines the block of `use`, apart from the number of positions."""
    if isinstance(use, Product):
        return use.sides, use.positions == 1
    return use.sides, use.window if isinstance(use, Convolution) else None


class Recording(NamedTuple):
    """What n rows and K cotangents gave: by use, and for the general weights in their order.

    `constants` holds, for a use that takes in its bias, the number by which that was multiplied.
    """

    inputs: dict[int, Any]
    constants: dict[int, Any]
    backward: dict[int, Any]
    gradients: list[Any]


def build_blocks(plan: Plan, recording: Recording, paired: bool) -> Blocks:
    """Return each group's blocks. If `paired`, each row and cotangent gets a row of its own."""
    groups: list[list[Block]] = [[] for _ in range(plan.group_count)]
    for recipe in plan.recipes:
        groups[recipe.group].append(build_block(plan, recipe, recording, paired))
    for (_, group), values in zip(plan.general, recording.gradients, strict=True):
        groups[group].append(Gradients(values.reshape(np.prod(values.shape[: 1 + paired]), -1)))
    return tuple(map(_with_small_joined, groups))


def _with_small_joined(blocks: list[Block]) -> tuple[Block, ...]:
    small = [b for b in blocks if isinstance(b, Gradients) and b.values.shape[1] <= _SMALL]
    joined = [Gradients(jnp.concatenate([b.values for b in small], axis=1))] if small else []
    return (*(block for block in blocks if block not in small), *joined)


def build_block(plan: Plan, recipe: Recipe, recording: Recording, paired: bool) -> Block:
    """Return the block of one recipe."""
    uses = [plan.uses[i] for i in recipe.numbers]
    factors = [
        use.factors(recording.inputs[i], recording.backward[i])
        for use, i in zip(uses, recipe.numbers, strict=True)
    ]
    h, b = factors[0]
    n, k = b.shape[:2]
    if len(uses) == 1 and isinstance(uses[0], Product) and b.shape[2:4] == (1, 1):
        h = h.reshape(n, -1)
        if recipe.bias is not None:
            h = jnp.concatenate([h, recording.constants[recipe.numbers[0]].reshape(n, 1)], axis=1)
        return RankOne(h, b.reshape(n * k if paired else n, -1))
    if paired:
        factors = [
            (jnp.repeat(h, k, axis=0), b.reshape(n * k, 1, *b.shape[2:])) for h, b in factors
        ]
    block = _summed_over_positions(uses, factors)
    if plan.keeps_factors:
        return block
    # Writing a gradient out again for each strip costs more, the more positions it sums over.
    allowance = np.clip(sum(b.shape[3] for _, b in factors) / 64, 1, 4)
    rows = len(factors[0][1])
    if rows * block.size * b.dtype.itemsize <= allowance * tree_bytes(block):
        return Gradients(block.flat())
    return block


def _summed_over_positions(
    uses: list[Use], factors: list[tuple[jax.Array, jax.Array]]
) -> Outer | Lookup | Tied:
    lookups = [pair for use, pair in zip(uses, factors, strict=True) if isinstance(use, Indexing)]
    first = next((use for use in uses if isinstance(use, Indexing)), uses[0])
    products = [
        (h[:, None], b) if use.sides == first.sides else (b, h[:, None])
        for use, (h, b) in zip(uses, factors, strict=True)
        if not isinstance(use, Indexing)
    ]
    if not isinstance(first, Indexing):
        windows = tuple(use.window for use in uses if isinstance(use, Convolution))
        return _joined(products, windows, apart=any(h.shape[1] > 1 for h, _ in products))
    lookup = Lookup(
        jnp.concatenate([tokens for tokens, _ in lookups], axis=1),
        jnp.concatenate([_side_by_side(b)[:, 0] for _, b in lookups], axis=1),
        first.view.shape[first.axis],
    )
    return Tied(lookup, _joined(products, (), apart=True)) if products else lookup


def _side_by_side(backward: jax.Array) -> jax.Array:
    """From shape (n, K, G, T, Q) to (n, G, T, K · Q)."""
    return jnp.moveaxis(backward, 1, 3).reshape(len(backward), *backward.shape[2:4], -1)


def _joined(products: list[tuple[jax.Array, jax.Array]], windows: tuple, apart: bool) -> Outer:
    """Join uses along their positions. Outputs share the inputs, unless they are kept `apart`."""
    k = max(side.shape[1] for pair in products for side in pair)

    def own_matrices(side: jax.Array) -> jax.Array:
        each = jnp.broadcast_to(side, (len(side), k, *side.shape[2:]))
        return each.reshape(len(side), -1, *side.shape[3:])

    inputs = [own_matrices(h) if apart else h[:, 0] for h, _ in products]
    backward = [own_matrices(b) if apart else _side_by_side(b) for _, b in products]
    if windows:
        inputs.append(jnp.zeros_like(inputs[0][:, :, :1]))
    return Outer(jnp.concatenate(inputs, axis=2), jnp.concatenate(backward, axis=2), windows)
