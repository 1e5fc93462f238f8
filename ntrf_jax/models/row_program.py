"""A derivative of a JAX model on one row, traced once and widened to the working precision."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ntrf_jax.compat.cpu_steps import apply_step
from ntrf_jax.compat.programs import Program, Step, trace
from ntrf_jax.compat.widening import can_widen, has_inexact_products, widened, wider
from ntrf_jax.pytrees import tree_bytes


class RowProgram:
    """function(the forward program's inputs, a cotangent), where `row_places` hold the row.

    It is widened after it is differentiated, because custom rules keep their own types.
    """

    def __init__(
        self,
        function: Callable[[list[Any], jax.Array], Any],
        forward: Program,
        row_places: range,
        dtype: np.dtype,
        x64: bool,
    ) -> None:
        output = forward.types[forward.outputs[0]]
        self.row_places, self.dtype, self.output_count = row_places, dtype, output.size
        inputs = [forward.types[slot] for slot in forward.inputs]
        with jax.enable_x64(x64):
            traced = trace(function, inputs, jax.ShapeDtypeStruct((output.size,), output.dtype))
        self.structure = jax.tree.structure(traced.result)
        self.program, self.constants = traced.program()
        self.exact_dtype, self.is_widened = dtype, False
        floats = {t.dtype for t in self.program.types if jnp.issubdtype(t.dtype, jnp.floating)}
        narrow = [candidate for candidate in floats if wider(candidate, dtype) != candidate]
        if (narrow or has_inexact_products(self.program)) and can_widen(self.program):
            self.program, self.constants = widened(traced, dtype).program()
            self.is_widened = True
        elif narrow:
            self.exact_dtype = max(narrow, key=lambda candidate: jnp.finfo(candidate).eps)

    def run(self, inputs: Sequence[Any], cotangent: jax.Array, apply: Any = Step.__call__) -> Any:
        """Call the function, with `apply` as in `Program.run`."""
        program = self.program
        values = program.cast(program.inputs, [*inputs, cotangent, *self.constants])
        results = map(jnp.asarray, program(*values, apply=apply))
        wide = [result.astype(wider(result.dtype, self.dtype)) for result in results]
        return jax.tree.unflatten(self.structure, wide)

    def cast_values(self, values: Sequence[Any]) -> list[Any]:
        """Return all the inputs but the row in the dtypes of their slots."""
        inputs, indices = self.program.inputs, self.row_places
        slots = inputs[: indices.start] + inputs[indices.stop :]
        return self.program.cast(slots[: len(values)], values)

    def given(self, values: Sequence[Any]) -> Callable[[list[jax.Array], jax.Array], Any]:
        """Fix all the inputs but the row, and return a function of its leaves and a cotangent."""
        first, fixed = self.row_places.start, self.cast_values(values)

        def run_row(row: list[jax.Array], cotangent: jax.Array) -> Any:
            leaves = [leaf[None] for leaf in row]
            return self.run([*fixed[:first], *leaves, *fixed[first:]], cotangent, apply_step)

        return run_row

    def working_bytes(self, count: int) -> int:
        """Return the size of all that one row computes for so many cotangents."""
        program, size = self.program, 0
        copies = {program.inputs[place]: 1 for place in self.row_places}
        copies[program.inputs[-1 - len(self.constants)]] = count
        for step in program.steps:
            times = max((copies.get(slot, 0) for slot in step.inputs), default=0)
            copies.update(dict.fromkeys(step.outputs, times))
            size += times * tree_bytes([program.types[slot] for slot in step.outputs])
        return size
