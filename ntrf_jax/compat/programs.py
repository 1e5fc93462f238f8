"""A traced function as a flat list of steps, which compares equal to any that computes the same.

JAX caches by a function's identity. That misses a new closure with the old meaning, and worse,
an old closure with a new value. A `Program` is a static argument that does neither.
"""

import functools
import hashlib
import inspect
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax.extend import core

ClosedJaxpr: Any = core.ClosedJaxpr  # pyright: ignore  # in JAX 0.12, another name for Jaxpr
# Calls that mean no more than their body.
_TRANSPARENT = {"jit": "jaxpr", "closed_call": "call_jaxpr", "remat2": "jaxpr"}
_CUSTOM = ("custom_jvp_call", "custom_vjp_call")
_RELU = f"relu at {inspect.getfile(inspect.unwrap(jax.nn.relu))}:"
_RULE_KEYS: weakref.WeakKeyDictionary[Any, Hashable] = weakref.WeakKeyDictionary()


class Step(NamedTuple):
    """One operation, on values that are known by their slots."""

    primitive: Any
    params: dict[str, Any]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]

    @property
    def name(self) -> str:
        return self.primitive.name

    def __call__(self, *values: Any) -> list[Any]:
        results = self.primitive.bind(*values, **self.primitive.get_bind_params(self.params))
        return results if self.primitive.multiple_results else [results]


class Program:
    """The steps that the outputs need. The inputs are the arguments' leaves, then the constants."""

    def __init__(self, jaxpr: Any, consts: Sequence[Any], *, with_rules: bool = True) -> None:
        self.types: list[Any] = []
        self.literals: dict[int, Any] = {}
        self.inputs = [self._slot(v.aval) for v in _open(jaxpr).invars]
        self.with_rules, steps, found = with_rules, [], []
        self.outputs = self._inline(jaxpr, consts, self.inputs[:], steps, found)
        live, self.steps = set(self.outputs), []
        for step in reversed(steps):
            if live.intersection(step.outputs):
                self.steps.append(step)
                live.update(step.inputs)
        self.steps.reverse()
        self.constants = found

    def _slot(self, aval: Any) -> int:
        self.types.append(aval)
        return len(self.types) - 1

    def _inline(
        self,
        jaxpr: Any,
        consts: Sequence[Any],
        args: list[int],
        steps: list[Step],
        found: list[Any],
    ) -> list[int]:
        jaxpr = _open(jaxpr)
        slots = dict(zip(jaxpr.invars, args, strict=True))
        for variable, value in zip(jaxpr.constvars, consts, strict=True):
            slots[variable] = self._slot(variable.aval)
            self.inputs.append(slots[variable])
            found.append(value)

        def read(atom: Any) -> int:
            if not isinstance(atom, core.Literal):
                return slots[atom]
            self.literals[slot := self._slot(atom.aval)] = atom.val
            return slot

        for equation in jaxpr.eqns:
            inputs, params = list(map(read, equation.invars)), equation.params
            body = params.get(_TRANSPARENT.get(equation.primitive.name, ""))
            if None in (params.get("branches_platforms") or ()):  # all compute the same
                body, inputs = (
                    params["branches"][params["branches_platforms"].index(None)],
                    inputs[1:],
                )
            if body is None:
                outputs = [self._slot(variable.aval) for variable in equation.outvars]
                steps.append(Step(equation.primitive, params, tuple(inputs), tuple(outputs)))
            else:
                outputs = self._inline(body, getattr(body, "consts", ()), inputs, steps, found)
            slots.update(zip(equation.outvars, outputs, strict=True))
        return list(map(read, jaxpr.outvars))

    def run(
        self, values: Sequence[Any], apply: Callable[..., list[Any]] = Step.__call__
    ) -> dict[int, Any]:
        """Return the value of every slot. `apply(step, *values)` may do a step in its own way."""
        known = self.literals | dict(zip(self.inputs, values, strict=True))
        for step in self.steps:
            results = apply(step, *(known[slot] for slot in step.inputs))
            known.update(zip(step.outputs, results, strict=True))
        return known

    def __call__(self, *values: Any, apply: Callable[..., list[Any]] = Step.__call__) -> list[Any]:
        known = self.run(values, apply)
        return [known[slot] for slot in self.outputs]

    def cast(self, slots: Sequence[int], values: Sequence[Any]) -> list[Any]:
        """Return values in the types of their slots, whatever their shapes."""
        pairs = zip(map(jnp.asarray, values), (self.types[s].dtype for s in slots), strict=True)
        return [array if array.dtype == dtype else array.astype(dtype) for array, dtype in pairs]

    def all_steps(self) -> Iterator[tuple["Program", Step]]:
        """Yield each step with its program, also those inside loops and branches."""
        for step in self.steps:
            yield self, step
            for body in core.jaxprs_in_params(step.params):
                yield from Program(body, [None] * len(body.constvars)).all_steps()

    @functools.cached_property
    def key(self) -> Hashable:
        """All that decides the result, but for the values of the inputs."""
        steps = [(s.primitive, s.inputs, s.outputs, self._params_key(s)) for s in self.steps]
        literals = [(slot, _key(np.asarray(value))) for slot, value in self.literals.items()]
        return tuple(map(tuple, (self.types, self.inputs, self.outputs, steps, literals)))

    def _params_key(self, step: Step) -> Hashable:
        if step.name not in _CUSTOM:
            return tuple(
                (name, _key(value, self.with_rules)) for name, value in step.params.items()
            )
        body = step.params["call_jaxpr"]
        if not self.with_rules:
            return _key(body, with_rules=False)
        # The commonest rule is not worth tracing. One that wraps it has more in its body.
        is_relu = _open(body).debug_info.func_src_info.startswith(_RELU)
        if is_relu and [inner.name for inner in Program(body, body.consts).steps] == ["max"]:
            return _RELU
        if body not in _RULE_KEYS:
            _RULE_KEYS[body] = _key(body), _rule_key(step, [self.types[i] for i in step.inputs])
        return _RULE_KEYS[body]

    @functools.cached_property
    def _hash(self) -> int:
        return hash(self.key)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Program) and self.key == other.key)


def _open(jaxpr: Any) -> Any:
    return jaxpr.jaxpr if isinstance(jaxpr, ClosedJaxpr) else jaxpr


def _key(value: Any, with_rules: bool = True) -> Hashable:
    if isinstance(value, core.Jaxpr | ClosedJaxpr):
        consts = getattr(value, "consts", None) or [None] * len(_open(value).constvars)
        program = Program(value, consts, with_rules=with_rules)
        return program, _key(program.constants)
    if isinstance(value, tuple | list):
        return tuple(_key(item, with_rules) for item in value)
    if isinstance(value, jax.core.Tracer):
        return object()
    if isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
        value = jax.random.key_data(value)
    if hasattr(value, "__array__") and not isinstance(value, type):
        array = np.asarray(value)
        content = array.tobytes()
        return array.shape, array.dtype, hashlib.sha256(content).digest() if array.ndim else content
    return object() if value.__hash__ is None else value


def value_key(values: Sequence[Any]) -> Hashable:
    """Return a key that is equal for equal arrays."""
    return _key(values)


def _rule_key(step: Step, types: list[Any]) -> Hashable:
    """A custom derivative is a Python function, which is known by what it traces to."""

    def backward(*values: Any) -> Any:
        results, pull = jax.vjp(step, *values)
        return pull(
            [r if jnp.issubdtype(r.dtype, jnp.inexact) else _no_tangent(r) for r in results]
        )

    try:
        # JAX keeps the first trace of a rule, so this one needs full precision too.
        return _key(trace(backward, *types).jaxpr, with_rules=False)
    except Exception:  # the rule may never be needed; if it is, it will raise again
        return object()


def _no_tangent(value: Any) -> np.ndarray:
    return np.zeros(value.shape, jax.dtypes.float0)


def with_host_calls_in_turn(step: Step, *values: Any) -> list[Any]:
    """Do a step so that it can be vmapped, even if it calls the host and does not say how."""
    if step.params.get("vmap_method", "") is None:
        return step._replace(params=step.params | {"vmap_method": "sequential"})(*values)
    if step.name in _CUSTOM:
        body = Program(step.params["call_jaxpr"], step.params["call_jaxpr"].consts)
        if any(inner.params.get("vmap_method", "") is None for inner in body.steps):
            return body(*values, *body.constants, apply=with_host_calls_in_turn)
    return step(*values)


class Traced(NamedTuple):
    """A function's jaxpr, and its result as a pytree of shapes."""

    jaxpr: Any
    result: Any

    def program(self) -> tuple[Program, list[Any]]:
        """Return the program, and the constants that it takes after the arguments."""
        program = Program(self.jaxpr, self.jaxpr.consts)
        constants, program.constants = program.constants, []  # a cached program holds no weights
        return program, constants


def trace(function: Callable[..., Any], *args: Any) -> Traced:
    """Trace a function afresh, with its products at full precision."""
    with jax.default_matmul_precision("highest"):
        return Traced(*jax.make_jaxpr(lambda *args: function(*args), return_shape=True)(*args))
