"""Per-example gradients of a JAX program, from one backward pass with a tap at each use.

The model is traced on a single row and vmapped, so no axis needs to be recognized as the batch.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ntrf_jax.compat.programs import Program, Step
from ntrf_jax.compat.widening import wider
from ntrf_jax.models.base import Arrays, Derivative, Linear, Tangent, chunk_size
from ntrf_jax.models.jax_linear import linearized, pulled_back
from ntrf_jax.models.recipes import Plan, PlanOptions, Recording, build_blocks, plan_blocks
from ntrf_jax.models.row_program import RowProgram
from ntrf_jax.models.tracing import Scales, Site, find_uses
from ntrf_jax.models.uses import Indexing
from ntrf_jax.pytrees import Rows, is_traced, row_count, tree_bytes


class Backward:
    """One row's recording, as a program of (the forward program's inputs, a cotangent).

    Those inputs are the weights, the row's leaves at `row_places`, and constants.
    """

    def __init__(
        self,
        forward: Program,
        row_places: range,
        group_of: tuple[tuple[int, int], ...],
        dtype: np.dtype,
        x64: bool,
        options: PlanOptions,
    ) -> None:
        groups = dict(group_of)
        sites, others = find_uses(forward, groups)
        self.plan = plan_blocks([site.use for site in sites], others, groups, options)
        self.group_of, self.options = group_of, options
        self.forward, self.row_places, self.dtype, self.x64 = forward, row_places, dtype, x64
        self.trainable, self.output_count = tuple(groups), forward.types[forward.outputs[0]].size
        record = functools.partial(_record, forward, sites, self.plan)
        self.recording = RowProgram(record, forward, row_places, dtype, x64)
        self.row_bytes = functools.cache(self._row_bytes)

    @functools.cached_property
    def pullback(self) -> RowProgram:
        """One row's outputs and the gradients of all the trainable weights."""
        pull = functools.partial(pulled_back, self.forward, self.trainable)
        return RowProgram(pull, self.forward, self.row_places, self.dtype, self.x64)

    def _row_bytes(self, count: int, paired: bool) -> int:
        def stacked(leading: tuple[int, ...], tree: Any) -> Any:
            def like(t: Any) -> Any:
                return jax.ShapeDtypeStruct((*leading, *t.shape), wider(t.dtype, self.dtype))

            return jax.tree.map(like, tree)

        program = self.recording.program
        types = [program.types[slot] for slot in program.outputs]
        _, one = jax.tree.unflatten(self.recording.structure, types)
        recording = Recording(*stacked((1,), one[:2]), *stacked((1, count), one[2:]))
        return tree_bytes(jax.eval_shape(lambda r: build_blocks(self.plan, r, paired), recording))


backward_of = functools.lru_cache(maxsize=32)(Backward)


def _record(
    forward: Program, sites: list[Site], plan: Plan, inputs: list[Any], cotangent: jax.Array
) -> tuple[jax.Array, Recording]:
    biased, general = plan.biased, [weight for weight, _ in plan.general]
    tapped = {i: sites[i].biased_output if i in biased else sites[i].output for i in plan.recorded}

    def run(weights: list[jax.Array], taps: dict[int, jax.Array]) -> tuple[jax.Array, Any]:
        def with_tap(step: Step, *values: Any) -> list[Any]:
            results = zip(step.outputs, step(*values), strict=True)
            return [value + taps[slot] if slot in taps else value for slot, value in results]

        own = dict(zip(general, weights, strict=True))
        known = forward.run([own.get(i, value) for i, value in enumerate(inputs)], with_tap)
        needed = {sites[i].inputs for i in tapped}
        for site in (sites[i] for i in tapped):
            needed.update(slot for slot, _ in site.scales + site.product_scales + site.bias_scales)
        return jnp.ravel(known[forward.outputs[0]]), {slot: known[slot] for slot in needed}

    taps = {slot: jnp.zeros_like(forward.types[slot]) for slot in tapped.values()}
    outputs, pull, known = jax.vjp(run, [inputs[i] for i in general], taps, has_aux=True)
    gradients, cotangents = pull(cotangent)

    def scaled(value: jax.Array, scales: Scales) -> jax.Array:
        for slot, power in scales:
            factor = jnp.reshape(known[slot], ()).astype(value.dtype)
            value = value * factor if power > 0 else value / factor
        return value

    recording = Recording({}, {}, {}, gradients)
    for i, slot in tapped.items():
        site, b = sites[i], cotangents[slot]
        h = jnp.asarray(known[site.inputs])
        if isinstance(site.use, Indexing):
            h = h[..., 0]
            last = min(site.use.view.shape[site.use.axis] - 1, jnp.iinfo(h.dtype).max)
            h, b = jnp.clip(h, 0, last) if site.clipped else h, scaled(b, site.scales)
        else:
            h = scaled(h.astype(b.dtype), site.scales + site.product_scales * (i in biased))
        if i in biased:
            recording.constants[i] = scaled(jnp.ones((), b.dtype), site.bias_scales)
        recording.inputs[i], recording.backward[i] = h, b.reshape(forward.types[site.output].shape)
    return outputs, recording


class JaxDerivative(Derivative):
    """A `Backward` with the values of all its inputs but the row."""

    def __init__(
        self, backward: Backward, values: Sequence[Any], returns_probabilities: bool = False
    ) -> None:
        self.backward, self.values, self.plan = backward, values, backward.plan
        self.returns_probabilities = returns_probabilities
        self.output_count, self.dtype = backward.output_count, backward.dtype
        self.exact_dtype = backward.recording.exact_dtype

    def replan(self, options: PlanOptions) -> "JaxDerivative":
        """Return the derivative with further weights on the general path."""
        old = self.backward
        options = options._replace(general=old.options.general | options.general)
        new = backward_of(old.forward, old.row_places, old.group_of, old.dtype, old.x64, options)
        return JaxDerivative(new, self.values, self.returns_probabilities)

    def tangent(self, x: Rows, cotangents: np.ndarray, *, paired: bool = False) -> Tangent:
        return _tangent(self.backward, paired, self.values, jax.tree.leaves(x), cotangents)

    def row_bytes(self, count: int, *, paired: bool = False) -> int:
        return self.backward.row_bytes(count, paired)

    def linear(self, x: Rows) -> Linear:
        backward = self.backward
        return linearized(backward.pullback, backward.trainable, self.values, jax.tree.leaves(x))

    def outputs(self, x: Rows) -> jax.Array:
        if not is_traced(x):  # the bounds compile the linearization for these rows anyway
            return super().outputs(x)
        return _compute_outputs(self.backward, self.values, jax.tree.leaves(x))

    @property
    def linear_bytes(self) -> int:
        return self.backward.recording.working_bytes(0)

    def at(self, weights: Arrays) -> "JaxDerivative":
        own = dict(zip(self.backward.trainable, weights, strict=True))
        return JaxDerivative(self.backward, [own.get(i, a) for i, a in enumerate(self.values)])


def record_rows(
    backward: Backward, values: list[Any], rows: list[jax.Array], cotangents: jax.Array
) -> tuple[jax.Array, Recording]:
    """Return the outputs and the recording of each row, for each of the `cotangents`."""
    record = backward.recording.given(values)

    def record_row(row: list[jax.Array]) -> tuple[jax.Array, Recording]:
        axes = Recording._make([None, None, 0, 0])  # the inputs are the same for every cotangent
        return jax.vmap(functools.partial(record, row), out_axes=(None, axes))(cotangents)

    return jax.vmap(record_row)(rows)


@functools.partial(jax.jit, static_argnums=0)
def _compute_outputs(backward: Backward, values: list[Any], rows: list[jax.Array]) -> jax.Array:
    """XLA removes the backward pass, whose results are not used."""
    return record_rows(backward, values, rows, jnp.zeros((1, backward.output_count)))[0]


@functools.partial(jax.jit, static_argnums=(0, 1))
def _tangent(
    backward: Backward,
    paired: bool,
    values: list[Any],
    rows: list[jax.Array],
    cotangents: jax.Array,
) -> Tangent:
    values = backward.recording.cast_values(values)  # once, not in each chunk

    def compute_chunk(rows: list[jax.Array]) -> Tangent:
        outputs, recording = record_rows(backward, values, rows, cotangents)
        return Tangent(outputs, build_blocks(backward.plan, recording, paired))

    n = row_count(rows)
    size = chunk_size(n, backward.recording.working_bytes(len(cotangents)), tree_bytes(values))
    if size == n:
        return compute_chunk(rows)
    padded = [jnp.pad(leaf, [(0, -n % size)] + [(0, 0)] * (leaf.ndim - 1), "edge") for leaf in rows]
    chunks = lax.map(
        jax.checkpoint(compute_chunk), [a.reshape(-1, size, *a.shape[1:]) for a in padded]
    )
    return jax.tree.map(lambda a: a.reshape(-1, *a.shape[2:])[: n * a.shape[1] // size], chunks)
