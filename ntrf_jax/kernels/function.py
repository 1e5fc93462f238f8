"""A user's `kernel_fn(x1, x2, get)`: called on tiles, or tabulated in the angle."""

import contextlib
import functools
from collections.abc import Callable, Hashable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ntrf_jax.compat.programs import Program, trace, value_key
from ntrf_jax.data.preprocessing import normalize_rows
from ntrf_jax.kernels.sphere import SphereKernel
from ntrf_jax.kernels.table import tabulate
from ntrf_jax.linalg.kernel import Kernel
from ntrf_jax.linalg.tiling import assemble, largest_tile, tile_within_memory
from ntrf_jax.pytrees import is_traced, pytree, static

KernelFn = Callable[..., Any]
Kind = Literal["ntk", "nngp"]

_CHECKED_ROWS = 48


class Probed(NamedTuple):
    """A function with what it computes now. If a value that it encloses changes, so does `key`."""

    kernel_fn: KernelFn
    get: Kind
    row: jax.ShapeDtypeStruct
    key: Hashable
    takes_none: bool  # for x2, by which neural-tangents knows rows with themselves
    result: np.dtype
    encloses_tracers: bool
    sentinels: tuple[str, ...]  # the numbers that it tests for, in hexadecimal so that NaN is equal

    @staticmethod
    def of(kernel_fn: KernelFn, get: Kind, rows: np.ndarray | jax.Array) -> "Probed":
        """Trace it. Integers stay so, unless it cannot take them or could overflow with them."""
        real = rows.dtype.type if isinstance(rows, jax.Array) else np.float64
        floats = functools.partial(Probed._on, kernel_fn, get, rows.shape[1:], real)
        if rows.dtype.kind == "f":
            return floats()[0]
        try:
            probed, program = Probed._on(kernel_fn, get, rows.shape[1:], np.int64)
        except Exception:
            return floats()[0]
        if _multiplies_integers(program):
            with contextlib.suppress(Exception):
                return floats()[0]
        return probed

    @staticmethod
    def _on(
        kernel_fn: KernelFn, get: Kind, shape: tuple[int, ...], dtype: type
    ) -> tuple["Probed", Program]:
        a, b = (jax.ShapeDtypeStruct((n, *shape), dtype) for n in (2, 3))
        traces = []
        with contextlib.suppress(Exception):  # a function written for two arrays
            traces.append(trace(lambda a: one_per_pair(kernel_fn(a, None, get), a, a), a))
        takes_none = bool(traces)
        if not (takes_none and _is_stax(kernel_fn)):  # whose layers are the same in both calls
            traces.append(trace(lambda a, b: one_per_pair(kernel_fn(a, b, get), a, b), a, b))
        programs = [traced.program() for traced in traces]
        key = tuple((program, value_key(constants)) for program, constants in programs)
        row, result = jax.ShapeDtypeStruct(shape, dtype), traces[-1].result.dtype
        encloses = is_traced([constants for _, constants in programs])
        program = programs[-1][0]
        sentinels = _find_sentinels(program)
        return Probed(kernel_fn, get, row, key, takes_none, result, encloses, sentinels), program


def _is_stax(kernel_fn: KernelFn) -> bool:
    return str(getattr(kernel_fn, "__module__", "")).startswith("neural_tangents._src.stax")


def _find_sentinels(program: Program) -> tuple[str, ...]:
    """Return the literals in tests of equality, such as stax's `mask_constant`."""
    literals = (
        np.asarray(body.literals[slot])
        for body, step in program.all_steps()
        if step.name in ("eq", "ne", "cond")
        for slot in step.inputs
        if slot in body.literals
    )
    scalars = (value for value in literals if value.dtype.kind == "f" and not value.ndim)
    return tuple(sorted({float(value).hex() for value in scalars}))


def _multiplies_integers(program: Program) -> bool:
    return any(
        step.name in ("mul", "dot_general", "integer_pow", "square")
        and own.types[step.outputs[0]].dtype.kind in "iu"
        for own, step in program.all_steps()
    )


def one_per_pair(values: Any, a: jax.Array, b: jax.Array) -> jax.Array:
    """Return a function's values, if they make a matrix."""
    if jnp.shape(values) != (len(a), len(b)):
        raise ValueError(
            f"kernel_fn must give one number per pair of rows, but gave shape {jnp.shape(values)} "
            f"for {len(a)} and {len(b)} rows. End the network with Flatten or pooling."
        )
    return values


@functools.partial(jax.jit, static_argnums=0)
def _call(function: Probed, a: jax.Array, b: jax.Array | None) -> jax.Array:
    b = a if b is None and not function.takes_none else b
    with jax.default_matmul_precision("highest"):
        values = function.kernel_fn(a, b, function.get)
    return values.astype(a.dtype if a.dtype.kind == "f" else np.float64)


@pytree
class DirectKernel(Kernel):
    """The function itself, called on pieces small enough for memory."""

    function: Probed = static()
    largest: int = static()

    costly = True
    knows_copies = True

    @staticmethod
    @functools.lru_cache(maxsize=32)
    def of(function: Probed) -> "DirectKernel":
        tile = functools.partial(_call, function)
        return DirectKernel(
            function, tile_within_memory(tile, function.row, at_most=largest_tile())
        )

    @property
    def entry_error(self) -> float:
        result = self.function.result
        return float(jnp.finfo(result if jnp.issubdtype(result, jnp.floating) else float).eps)

    def __call__(self, a: jax.Array, b: jax.Array) -> jax.Array:
        return assemble(functools.partial(_call, self.function), a, b, largest=self.largest)

    def among(self, a: jax.Array) -> jax.Array:
        return _call(self.function, a, None)

    def diagonal(self, a: jax.Array) -> jax.Array:
        return lax.map(lambda row: self.among(row[None])[0, 0], a)

    def strip_size(self, n: int) -> int:
        # Tiles on the diagonal are computed whole, which with eight strips or more adds little.
        return min(self.largest, 2 ** int(np.log2(max(1, n / 8))))


def tells_copies_apart(function: Probed, row: np.ndarray) -> bool:
    """Whether a row has more in common with itself than with its copy, as under dropout."""
    (own, shared), _ = np.asarray(_call(function, np.stack([row, row]), None))
    return bool(abs(own - shared) > 1e-5 * abs(own))


def as_table(function: Probed, rows: np.ndarray) -> SphereKernel | None:
    """Return the kernel as a polynomial in the angle, if it is one on these unit rows."""
    # A few pairs rule out most other kernels, whose many samples would be slow.
    cosine, circle = np.clip(rows[0] @ rows[-1], -1, 1), np.zeros((2, rows.shape[1]))
    circle[:, :2] = [1, 0], [cosine, np.sqrt(1 - cosine**2)]
    given, turned = (np.asarray(_call(function, a, None)) for a in (rows[[0, -1]], circle))
    rough = {"rtol": 0, "atol": 1e-5 * np.abs(given).max()}
    table = _tabulated(function) if np.allclose(given, turned, **rough) else None
    if table is None or not np.allclose(
        dict(table.tables)["float64"].at_zero, given[0, 0], **rough
    ):
        return None
    return table if _agrees(table, function, rows) else None


@functools.lru_cache(maxsize=32)
def _tabulated(function: Probed) -> SphereKernel | None:
    try:
        tables = tabulate(functools.partial(_call, function), function.row.shape[0])
    except ArithmeticError:
        return None
    return SphereKernel.of(tables, positive_series=_is_stax(function.kernel_fn))


def _agrees(table: SphereKernel, function: Probed, rows: np.ndarray) -> bool:
    """Whether the kernel really depends on the angle alone, tried on the data and at random."""
    random = np.random.default_rng(0)
    sample = rows[random.integers(len(rows), size=_CHECKED_ROWS)]
    a, b = (
        np.r_[sample, normalize_rows(random.normal(size=sample.shape))]
        .reshape(-1, 2, rows.shape[1])
        .swapaxes(0, 1)
    )
    direct = np.asarray(_call(function, a, b))
    # neural-tangents itself has only half the digits for parallel rows.
    allowed = np.where(np.abs(a @ b.T) > 1 - 1e-6, 1e-6, 1e-9) * np.abs(direct).max()
    return bool((np.abs(np.asarray(table(*jax.device_put((a, b)))) - direct) <= allowed).all())
