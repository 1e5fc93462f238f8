"""Check a JAX model against its own outputs and gradients on a batch."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.core
import jax.numpy as jnp
import numpy as np

from ntrf_jax.compat.cpu_steps import apply_step
from ntrf_jax.compat.programs import Program, Traced
from ntrf_jax.compat.widening import can_widen, widened
from ntrf_jax.compat.xla import QUICK_COMPILATION
from ntrf_jax.models import independence, verification
from ntrf_jax.models.jax_derivative import Backward, record_rows
from ntrf_jax.models.jax_linear import pulled_back
from ntrf_jax.models.row_program import RowProgram
from ntrf_jax.precision import float64
from ntrf_jax.pytrees import Rows, is_traced, row_count

_SHAPE_STEPS = ("reshape", "squeeze", "broadcast_in_dim", "slice", "convert_element_type")


def make_concrete(values: list[Any], *, replace_zeros: bool = False) -> list[Any]:
    """Return `values` with a stand-in for each tracer and, on request, each all-zero array.

    A last layer of zeros would make the outputs and gradients of any model look right.
    """

    def needs_stand_in(array: Any) -> bool:
        is_real = replace_zeros and jnp.issubdtype(array.dtype, jnp.floating)
        return is_traced(array) or (is_real and not np.any(np.asarray(array)))

    return [independence.stand_in(a, a.size) if needs_stand_in(a) else a for a in values]


def make_concrete_inputs(x: Rows) -> Rows:
    """Return `x` on the host. A traced array gets stand-ins whose rows differ widely in scale."""

    def convert_leaf(leaf: Any) -> np.ndarray:
        if not is_traced(leaf):
            return np.asarray(leaf)
        rows = np.abs(independence.stand_in(leaf, 0))
        if not jnp.issubdtype(leaf.dtype, jnp.floating):
            rows[0] = 0
            return rows
        return (rows.T * np.geomspace(1e-2, 1e3, len(rows))).T.astype(leaf.dtype)

    return jax.tree.map(convert_leaf, x)


def check_batch_outputs(single: Traced, batch: Traced, arrays: list[Any], x: Rows) -> None:
    """Raise ValueError unless the outputs of the batch `x` equal those of each row alone."""
    (one, one_constants), (many, many_constants) = single.program(), batch.program()
    independence.check_batch_shape(batch.result.shape, row_count(x), single.result.size)
    eps = float(jnp.finfo(batch.result.dtype).eps)
    values = make_concrete(arrays, replace_zeros=True), jax.tree.leaves(x)
    constants = make_concrete(one_constants), make_concrete(many_constants)
    with float64(), jax.core.eval_context():  # a caller may be tracing
        if can_widen(one):
            one, many = (widened(t, np.dtype(float)).program()[0] for t in (single, batch))
            eps = 1e-12  # the two traces may round their constants differently
        together, alone = _compute_both_outputs(one, many, *values, constants)
    independence.check_independent(together, alone, eps, row_count(x))


@functools.partial(jax.jit, static_argnums=(0, 1), compiler_options=QUICK_COMPILATION)
def _compute_both_outputs(
    one: Program, many: Program, weights: list[Any], rows: list[Any], constants: tuple[Any, Any]
) -> tuple[jax.Array, jax.Array]:
    def run_program(program: Program, *values: Any) -> jax.Array:
        return program(*program.cast(program.inputs, values), apply=apply_step)[0]

    def run_row(row: list[jax.Array]) -> jax.Array:
        return run_program(one, *weights, *(leaf[None] for leaf in row), *constants[0])

    return run_program(many, *weights, *rows, *constants[1]), jax.vmap(run_row)(rows)


class Comparison(NamedTuple):
    """The outcome of `compare_with_autodiff`.

    Attributes:
        mismatched: the weights of the groups whose gradients differ.
        has_equal_outputs: whether the batch's outputs equal those of its rows alone.
        outputs: the latter, shape (rows, outputs).
    """

    mismatched: frozenset[int]
    has_equal_outputs: bool
    outputs: np.ndarray


def compare_with_autodiff(
    backward: Backward,
    constants: list[Any],
    batch: Traced,
    arrays: list[Any],
    probes: Rows,
    group_of: Mapping[int, int],
) -> Comparison:
    """Compare the factored gradients of `probes` with `jax.vjp` of the model on that batch.

    Args:
        backward: the factored derivative of one row.
        constants: those of its forward program.
        batch: the model traced on `probes`.
        arrays: the model's weights, trainable or not.
        probes: `independence.PROBE_ROWS` rows.
        group_of: the group of each trainable weight.
    """
    program, batch_constants = batch.program()
    weights, rows = make_concrete(arrays, replace_zeros=True), jax.tree.leaves(probes)
    values = [*weights, *make_concrete(constants)]
    batch_inputs = [*weights, *rows, *make_concrete(batch_constants)]
    sizes, mismatched = (row_count(rows), backward.output_count), frozenset[int]()
    with jax.core.eval_context():  # a caller may be tracing
        results = [
            _compute_both_norms(backward, program, values, rows, batch_inputs, direction)
            for direction in verification.draw_directions(*sizes, backward.dtype)
        ]
        results = jax.device_get(results)
    dtype = backward.recording.exact_dtype
    for actual, expected, _, _ in results:
        mismatched |= verification.find_mismatched_weights(
            backward.plan, actual, expected, group_of, dtype
        )
    _, _, alone, together = results[0]
    is_equal = independence.is_independent(together, alone, float(jnp.finfo(dtype).eps))
    return Comparison(mismatched, is_equal, alone)


@functools.partial(jax.jit, static_argnums=(0, 1), compiler_options=QUICK_COMPILATION)
def _compute_both_norms(
    backward: Backward,
    batch: Program,
    values: list[Any],
    rows: list[jax.Array],
    batch_inputs: list[Any],
    direction: verification.Direction,
) -> tuple[dict[int, jax.Array], dict[int, jax.Array], jax.Array, jax.Array]:
    """Return the factored and the reference norms, and the outputs alone and in a batch."""
    alone, recording = record_rows(backward, values, rows, direction.cotangent[None])
    actual = verification.compute_factored_norms(backward.plan, recording, direction.coefficients)
    vjp = functools.partial(pulled_back, batch, backward.trainable)
    reference = RowProgram(vjp, batch, backward.row_places, backward.dtype, backward.x64)
    gradients, together = reference.run(batch_inputs, jnp.outer(*direction).ravel())
    expected = [jnp.sum(gradient**2) for gradient in gradients]
    return actual, dict(zip(backward.trainable, expected, strict=True)), alone, together


def ends_in_sigmoid(program: Program) -> bool:
    """Return whether the program's output is that of `logistic`, at most reshaped."""
    slot = program.outputs[0]
    for step in reversed(program.steps):
        if slot in step.outputs:
            if step.name not in _SHAPE_STEPS:
                return step.name == "logistic"
            slot = step.inputs[0]
    return False
