"""A JAX function of any pytree of weights, as a `Model`."""

import collections
import dataclasses
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from ntrf_jax.compat.programs import Program, Traced, trace, value_key
from ntrf_jax.compat.widening import widened
from ntrf_jax.models import independence, jax_validation
from ntrf_jax.models.base import Arrays, Model
from ntrf_jax.models.independence import PROBE_ROWS
from ntrf_jax.models.jax_derivative import Backward, JaxDerivative, backward_of
from ntrf_jax.models.recipes import PlanOptions
from ntrf_jax.models.rows import one_output, row_signature
from ntrf_jax.models.rowwise import is_rowwise
from ntrf_jax.models.verification import describe_mismatch
from ntrf_jax.models.weights import Layout
from ntrf_jax.precision import float64, unlisted
from ntrf_jax.pytrees import Rows, is_traced, pytree, row_count, static

_DRAWS = ("random_bits", "random_gamma", "threefry2x32", "rng_bit_generator", "rng_uniform")
# How Flax and Equinox say that a layer in training mode lacks what it needs.
_TRAINING_MODE = re.compile(
    r"needs PRNG|requires a key|no `rngs`|is immutable|unbound axis name", re.I
)


class _Verdict(NamedTuple):
    """The weights that need the general path. It is not conclusive if outputs were not finite."""

    general: frozenset[int]
    returns_probabilities: bool
    is_conclusive: bool


# Keyed by programs, so that new weights or a new wrapper of a function repeat no check.
_VERDICTS: dict[Any, _Verdict] = {}
_MAX_VERDICTS = 64


@dataclasses.dataclass(frozen=True)
class _Forward:
    """The model on one row and on the probe rows, and the batches that were checked against it."""

    program: Program
    constants: list[Any]
    x64: bool
    single: Traced
    probe: Traced
    probe_program: Program
    is_rowwise: dict[int, bool] = dataclasses.field(default_factory=dict)
    validated_inputs: collections.deque[Any] = dataclasses.field(
        default_factory=lambda: collections.deque(maxlen=independence.MAX_VALIDATED_INPUTS)
    )


@dataclasses.dataclass(frozen=True)
class Function:
    """All of a model but its arrays."""

    apply_fn: Callable[[Any, Rows], Any]
    layout: Layout
    groups: tuple[str, ...]
    group_of: tuple[tuple[int, int], ...]
    x64: bool  # host drivers turn it on, which the function may not have been written for
    traces: dict[Any, _Forward] = dataclasses.field(default_factory=dict, compare=False)

    def __reduce__(self) -> Any:
        return Function, (self.apply_fn, self.layout, self.groups, self.group_of, self.x64)

    def apply(self, arrays: list[Any], x: Rows) -> Any:
        return self.apply_fn(self.layout.unflatten(arrays), x)


@pytree
class JaxModel(Model):
    """A pytree, so it may be an argument of jit and grad."""

    arrays: list[Any]
    function: Function = static()

    __repr__ = Model.__repr__

    @property
    def groups(self) -> tuple[str, ...]:
        return self.function.groups

    def with_weights(self, weights: Any) -> "JaxModel":
        return JaxModel(self.function.layout.flatten(weights), self.function)

    @property
    def trainable(self) -> Arrays:
        return [self.arrays[place] for place, _ in self.function.group_of]

    @property
    def group_of(self) -> tuple[int, ...]:
        return tuple(group for _, group in self.function.group_of)

    def as_tree(self, arrays: Arrays, *, change: bool = False) -> Any:
        def frozen(array: Any) -> Any:
            is_real = jnp.issubdtype(array.dtype, jnp.floating)
            return (np.zeros(array.shape, array.dtype) if is_real else None) if change else array

        own = dict(zip(dict(self.function.group_of), arrays, strict=True))
        values = [own[i] if i in own else frozen(array) for i, array in enumerate(self.arrays)]
        return self.function.layout.unflatten(values, bare=change)

    def from_tree(self, tree: Any) -> tuple[Arrays, dict[str, Any]]:
        layout, places = self.function.layout, dict(self.function.group_of)
        values = layout.values(tree)
        frozen = {layout.names[i]: value for i, value in enumerate(values) if i not in places}
        return [values[place] for place in places], frozen

    def taken(self, x: Rows) -> Rows:
        with jax.enable_x64(self.function.x64 and jax.config.jax_enable_x64):
            return jax.tree.map(unlisted, x)  # so that wide integers do not wrap round

    def widened_program(self, x: Rows) -> tuple[Program, range, list[Any]]:
        """Return the model on one row, that row's places among the inputs, and the others."""
        derivative, forward = self.derivative(x, grouped=False), self._trace_forward(x)
        program, constants = forward.program, forward.constants
        if derivative.backward.recording.is_widened:
            program, constants = widened(forward.single, derivative.dtype).program()
        places = derivative.backward.row_places
        slots = program.inputs[: places.start] + program.inputs[places.stop :]
        return program, places, program.cast(slots, [*self.arrays, *constants])

    def derivative(
        self, x: Rows, *, least: DTypeLike = np.float32, grouped: bool = True
    ) -> JaxDerivative:
        forward = self._trace_forward(x)
        self._check_rows(forward, x)
        is_wide = any(array.dtype == np.float64 for array in (*self.arrays, *jax.tree.leaves(x)))
        dtype = np.dtype(jax.dtypes.canonicalize_dtype(np.float64 if is_wide else least))
        key = forward.program, forward.probe_program, self.function.group_of, forward.x64
        if (verdict := _VERDICTS.get(key)) is None:
            verdict = self._verify_gradients(forward, x, dtype, grouped)
            if verdict.is_conclusive:
                _VERDICTS[key] = verdict
                if len(_VERDICTS) > _MAX_VERDICTS:
                    del _VERDICTS[next(iter(_VERDICTS))]
        backward = self._build_backward(forward, dtype, grouped, verdict.general)
        values = [*self.arrays, *forward.constants]
        return JaxDerivative(backward, values, verdict.returns_probabilities)

    def _build_backward(
        self, forward: _Forward, dtype: np.dtype, grouped: bool, general: frozenset[int]
    ) -> Backward:
        group_of = tuple((index, group * grouped) for index, group in self.function.group_of)
        row_indices = range(len(self.arrays), len(forward.program.inputs) - len(forward.constants))
        options = PlanOptions(general)
        return backward_of(forward.program, row_indices, group_of, dtype, forward.x64, options)

    def _trace_forward(self, x: Rows) -> _Forward:
        x64 = self.function.x64 and jax.config.jax_enable_x64
        types = tuple(array.dtype for array in self.arrays)
        key = row_signature(x), types, x64, jax.sharding.get_abstract_mesh()
        if key not in self.function.traces:
            single = self._trace(x, 1, x64)
            program, constants = single.program()
            if any(step.name in _DRAWS for _, step in program.all_steps()):
                raise ValueError(independence.RANDOM)
            probe = self._trace(x, PROBE_ROWS, x64)
            independence.check_batch_shape(probe.result.shape, PROBE_ROWS, single.result.size)
            self.function.traces[key] = _Forward(
                program, constants, x64, single, probe, probe.program()[0]
            )
        return self.function.traces[key]

    def _check_rows(self, forward: _Forward, x: Rows) -> None:
        """Raise ValueError if the rows of `x` affect each other when they form one batch."""
        size = row_count(x) if row_count(x) not in (1, PROBE_ROWS) else 2
        if size not in forward.is_rowwise:
            program, constants = self._trace(x, size, forward.x64).program()
            forward.is_rowwise[size] = is_rowwise(
                forward.probe_program, program, (PROBE_ROWS, size)
            ) and _are_same_values(forward.probe.program()[1], constants)
        if forward.is_rowwise[size]:
            return
        inputs = jax_validation.make_concrete_inputs(x)
        digest = value_key([*jax.tree.leaves(inputs), *self.arrays])  # both decide the activations
        if digest in forward.validated_inputs:
            return
        single = forward.program
        row_bytes = 16 * sum(single.types[i].size for step in single.steps for i in step.outputs)
        probes = independence.probe_rows(x)
        for batch in (probes, *independence.split_into_batches(inputs, row_bytes)):
            traced = self._trace(x, row_count(batch), forward.x64)
            jax_validation.check_batch_outputs(forward.single, traced, self.arrays, batch)
        forward.validated_inputs.append(digest)

    def _verify_gradients(
        self, forward: _Forward, x: Rows, dtype: np.dtype, grouped: bool
    ) -> _Verdict:
        """Find the weights whose factored gradients differ from autodiff's on a sample of `x`."""
        probes, group_of = independence.probe_rows(x), dict(self.function.group_of)
        general = frozenset[int]()

        def compare_gradients(dtype: np.dtype) -> jax_validation.Comparison:
            backward = self._build_backward(forward, dtype, grouped, general)
            return jax_validation.compare_with_autodiff(
                backward, forward.constants, forward.probe, self.arrays, probes, group_of
            )

        while True:
            comparison = compare_gradients(dtype)
            if not comparison.has_equal_outputs:
                jax_validation.check_batch_outputs(
                    forward.single, forward.probe, self.arrays, probes
                )
            if comparison.mismatched and dtype != np.float64:  # the cause may be rounding
                with float64():
                    comparison = compare_gradients(np.dtype(np.float64))
            if not comparison.mismatched:
                break
            if comparison.mismatched <= general:
                raise ValueError(describe_mismatch(comparison.mismatched, group_of, self.groups))
            general |= comparison.mismatched
        outputs = comparison.outputs
        is_probability = jax_validation.ends_in_sigmoid(forward.program)
        is_probability |= independence.is_distribution(outputs)
        return _Verdict(general, is_probability, bool(np.isfinite(outputs).all()))

    def _trace(self, x: Rows, count: int, x64: bool) -> Traced:
        def like(array: Any, shape: tuple[int, ...]) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct(shape, jax.dtypes.canonicalize_dtype(array.dtype, True))

        with jax.enable_x64(x64):
            arrays = [like(array, array.shape) for array in self.arrays]
            rows = jax.tree.map(lambda leaf: like(leaf, (count, *leaf.shape[1:])), x)
            try:
                traced = trace(lambda *args: one_output(self.function.apply(*args)), arrays, rows)
            except Exception as error:
                if _TRAINING_MODE.search(str(error)):
                    raise ValueError(independence.DEPENDENT) from error
                error.add_note(f"ntrf_jax called the model on a batch of {count}: {rows}.")
                raise
        if not jnp.issubdtype(traced.result.dtype, jnp.floating) or not traced.result.size:
            raise ValueError(f"The model must return real numbers; got {traced.result}.")
        return traced


def _are_same_values(first: list[Any], second: list[Any]) -> bool:
    return len(first) == len(second) and all(
        a is b or (not is_traced(a, b) and value_key([a]) == value_key([b]))
        for a, b in zip(first, second, strict=True)
    )
