"""Tell from two traces of a JAX model, at different batch sizes, that no step combines rows.

An axis whose size differs between the traces runs over the batch. A model that passes needs no
forward pass on each new batch: how it treats a row cannot depend on the values of the others.
"""

import itertools
from typing import Any

import numpy as np

from ntrf_jax.compat.programs import Program, Step, value_key
from ntrf_jax.compat.widening import can_widen

_AXIS_PARAMETERS = ("axis", "dimension", "dimensions")


def is_rowwise(first: Program, second: Program, batch_sizes: tuple[int, int]) -> bool:
    """Return whether both programs have the same steps, and each step keeps the rows apart.

    False means that this could not be shown, not that rows interact.
    """
    if not can_widen(first):  # it calls code that JAX cannot see
        return False
    for pair in itertools.zip_longest(first.all_steps(), second.all_steps()):
        if None in pair:
            return False
        (one, step), (other, twin) = pair
        if not _have_same_operation(one, step, other, twin):
            return False
        axes = [
            _find_batch_axes(one.types[slot].shape, other.types[slot].shape, batch_sizes)
            for slot in step.inputs + step.outputs
        ]
        if not _keeps_rows_apart(step, axes[: len(step.inputs)], axes[len(step.inputs) :]):
            return False
    return True


def _have_same_operation(one: Program, step: Step, other: Program, twin: Step) -> bool:
    """Whether two steps differ in nothing but shapes."""

    def describe_step(program: Program, step: Step) -> Any:
        scalars = {k: v for k, v in step.params.items() if isinstance(v, int | float | str)}
        literals = [np.asarray(program.literals[i]) for i in step.inputs if i in program.literals]
        return step.primitive, step.inputs, step.outputs, scalars, value_key(literals)

    return describe_step(one, step) == describe_step(other, twin)


def _find_batch_axes(
    shape: tuple[int, ...], other: tuple[int, ...], batch_sizes: tuple[int, int]
) -> list[int] | None:
    """Return the axes that grow with the batch, or None unless they grow in proportion."""
    if len(shape) != len(other):
        return None
    axes = [axis for axis in range(len(shape)) if shape[axis] != other[axis]]
    is_proportional = all(shape[a] * batch_sizes[1] == other[a] * batch_sizes[0] for a in axes)
    return axes if is_proportional else None


def _keeps_rows_apart(step: Step, input_axes: list[Any], output_axes: list[Any]) -> bool:
    if any(axes is None or len(axes) > 1 for axes in input_axes + output_axes):
        return False
    if not any(input_axes):  # a position in the batch, as from `arange`, could index other rows
        return not any(output_axes) or step.name == "broadcast_in_dim"
    named_axes = [np.ravel(step.params.get(name, ())).tolist() for name in _AXIS_PARAMETERS]
    acts_along_batch = any(axis in named for named in named_axes for axis in input_axes[0])
    return all(output_axes) and not acts_along_batch
