"""The `kernel` argument of the bounds, the audit and the estimators, decoded once."""

import abc
from typing import Any, Literal, cast

import jax
import jax.numpy as jnp
import numpy as np

from ntrf_jax.checks import (
    check_choice,
    check_depth,
    check_matrix_shape,
    check_unused,
    dense_array,
    finite_rows,
    real_array,
    reject_rows,
    unit_rows,
)
from ntrf_jax.data.duplicates import DUPLICATE_DISTANCE, Groups, first_copies, first_equals
from ntrf_jax.data.preparation import as_features
from ntrf_jax.data.preprocessing import normalize_rows
from ntrf_jax.kernels.analytic import paper_tables
from ntrf_jax.kernels.architecture import fused_kernel, kernel_path
from ntrf_jax.kernels.function import (
    DirectKernel,
    KernelFn,
    Kind,
    Probed,
    as_table,
    tells_copies_apart,
)
from ntrf_jax.kernels.matrix import Precomputed, own_dtype
from ntrf_jax.kernels.packing import attach_pattern, has_bound_pattern, pack_inputs, unbind_pattern
from ntrf_jax.kernels.sphere import SphereKernel
from ntrf_jax.kernels.tangent import TangentKernel, cotangents_of
from ntrf_jax.linalg.kernel import Kernel
from ntrf_jax.models.aligned import build_derivative
from ntrf_jax.models.base import Model
from ntrf_jax.models.frameworks import is_module
from ntrf_jax.models.rows import as_rows, has_several_inputs, matching_rows
from ntrf_jax.precision import float64
from ntrf_jax.pytrees import Rows, is_several, take_rows

KernelArgument = Model | KernelFn | Literal["precomputed"] | None
"""None for the paper's kernel, a model, a neural-tangents `kernel_fn`, or "precomputed"."""

DEFAULT_DEPTH = 5


class KernelChoice(abc.ABC):
    """What a kind of kernel needs of the user's data. Use its last two methods in `float64()`."""

    preprocessings = ("none", "robust", "range", "unit")
    """Those that it allows. The first is what "auto" means."""

    def features(self, x: Any) -> Any:
        """Return x as preprocessing takes it."""
        return as_features(x)

    def new_features(self, x: Any) -> Any:
        """Return the `features` of rows to predict or to test on."""
        return self.features(x)

    def subset(self, x: Any, chosen: np.ndarray) -> Any:
        """Return some rows of `features`."""
        return self.take(x, chosen)

    def take(self, rows: Rows, chosen: np.ndarray) -> Rows:
        """Return some of the rows that have been checked."""
        return take_rows(rows, chosen)

    @abc.abstractmethod
    def rows(self, x: Any) -> Rows:
        """Check x, and return it as host arrays."""

    @abc.abstractmethod
    def duplicates(self, rows: Rows) -> Groups:
        """Return the rows that are one to this kernel."""

    @abc.abstractmethod
    def on(self, rows: Rows, *others: Rows) -> tuple[Kernel, list[Rows]]:
        """Return the kernel for these sets of rows, and each as it takes them."""


def choose_kernel(
    kernel: KernelArgument, depth: int | None, get: Kind, default_depth: int | None = None
) -> KernelChoice:
    """Decode the arguments, and refuse those that this kernel would ignore."""
    check_choice(get, "get", ("ntk", "nngp"))
    if kernel is None:
        check_depth(depth)
        return PaperChoice(cast(int, depth), get)
    if depth is not None:
        check_unused("your own kernel", depth=(depth, default_depth))
    if is_module(kernel):
        raise TypeError("Pass a module as kernel=ntrf_jax.as_model(module).")
    if isinstance(kernel, Model):
        check_unused("a model, which has only its NTK", get=(get, "ntk"))
        return ModelChoice(kernel)
    if callable(kernel):
        return (BoundPatternChoice if has_bound_pattern(kernel) else FunctionChoice)(kernel, get)
    check_choice(kernel, "kernel, if it is not a model or a function,", ("precomputed",))
    check_unused("a precomputed kernel", get=(get, "ntk"))
    return MatrixChoice()


class PaperChoice(KernelChoice):
    """The paper's infinite-width kernel, on unit rows."""

    preprocessings = ("auto", *KernelChoice.preprocessings)

    def __init__(self, depth: int, get: Kind) -> None:
        self.depth = depth
        self.get: Kind = get

    def rows(self, x: Any) -> np.ndarray:
        return unit_rows(x, rescaled=True)

    def duplicates(self, rows: Rows) -> Groups:
        return Groups.of(first_copies(rows))

    def on(self, rows: Rows, *others: Rows) -> tuple[Kernel, list[Rows]]:
        tables = paper_tables(self.depth, self.get)
        return SphereKernel.of(tables, positive_series=True), [rows, *others]


class FunctionChoice(KernelChoice):
    """A `kernel_fn`, on rows of any shape and norm."""

    def __init__(self, kernel_fn: KernelFn, get: Kind) -> None:
        self.kernel_fn = kernel_fn
        self.get: Kind = get

    def features(self, x: Any) -> Any:
        return jax.device_get(as_rows(x)) if has_several_inputs(x) else as_features(x)

    def rows(self, x: Any) -> Rows:
        if has_several_inputs(x):
            rows = jax.device_get(as_rows(x))
            kernel_fn, (packed,) = pack_inputs(self.kernel_fn, rows)
            self._widen_rows(kernel_fn, packed)  # which refuses values that are not finite
            return rows
        rows = self._widen_rows(self.kernel_fn, dense_array(x))
        return normalize_rows(rows) if _on_sphere(rows, 1e-6) else rows

    def _widen_rows(self, kernel_fn: KernelFn, array: np.ndarray) -> np.ndarray:
        """Return real numbers in float64, in which each of the function's sentinels is exact."""
        flat = array.reshape(len(array), -1) if array.ndim > 2 and len(array) else array
        check_matrix_shape(flat.shape)
        if array.dtype.kind in "iu":
            return array
        flat, is_sentinel = real_array(flat, "x"), np.zeros(flat.shape, bool)
        if kernel_path(kernel_fn, array).path == "direct":
            with float64():
                function = Probed.of(kernel_fn, self.get, flat[:0].reshape(0, *array.shape[1:]))
            narrow = array.dtype.type if array.dtype.itemsize < 4 else np.float32
            for value in map(float.fromhex, function.sentinels):
                with np.errstate(over="ignore"):
                    matches = np.isnan(flat) if np.isnan(value) else flat == float(narrow(value))
                flat, is_sentinel = np.where(matches, value, flat), is_sentinel | matches
        finite_rows(np.where(is_sentinel, 0, flat) if is_sentinel.any() else flat)
        return flat.reshape(array.shape)

    def _pack_rows(self, *sets: Rows) -> tuple[KernelFn, list[np.ndarray]]:
        """Return a function of one array per set of rows, and those arrays."""
        if not is_several(sets[0]):
            return self.kernel_fn, list(sets)
        kernel_fn, packed = pack_inputs(self.kernel_fn, *sets)
        return kernel_fn, [self._widen_rows(kernel_fn, array) for array in packed]

    def duplicates(self, rows: Rows) -> Groups:
        kernel_fn, (rows,) = self._pack_rows(rows)
        # Off the sphere nothing says which differences are small: one column may dwarf the others.
        flat = rows.reshape(len(rows), -1)
        groups = Groups.of(first_copies(flat) if _on_sphere(flat, 1e-12) else first_equals(flat))
        if len(groups.kept) < len(rows) and kernel_path(kernel_fn, rows).path == "direct":
            function = Probed.of(kernel_fn, self.get, rows)
            if tells_copies_apart(
                function, rows[groups.duplicates()[0][0]].astype(function.row.dtype)
            ):
                return Groups.of(np.arange(len(rows)))
        return groups

    def on(self, rows: Rows, *others: Rows) -> tuple[Kernel, list[Rows]]:
        kernel_fn, sets = self._pack_rows(rows, *others)
        fused = fused_kernel(kernel_fn, self.get, sets[0].shape[1:], np.float64)
        if fused and not all(_on_sphere(part, 1e-12) for part in sets):
            return fused, [part.astype(float, copy=False) for part in sets]
        function = Probed.of(kernel_fn, self.get, sets[0][:0].astype(np.result_type(*sets)))
        sets = [part.astype(function.row.dtype, copy=False) for part in sets]
        on_sphere = all(_on_sphere(part, 1e-12) for part in sets)
        return (on_sphere and as_table(function, sets[0])) or fused or DirectKernel.of(
            function
        ), sets


class BoundPatternChoice(FunctionChoice):
    """`partial(kernel_fn, pattern=...)`, whose patterns belong to the rows of x."""

    def __init__(self, kernel_fn: KernelFn, get: Kind) -> None:
        super().__init__(unbind_pattern(kernel_fn), get)
        self.bound = kernel_fn

    def features(self, x: Any) -> Any:
        return jax.device_get(as_rows(attach_pattern(self.bound, dense_array(x), 0)))

    def rows(self, x: Any) -> Rows:
        return super().rows(x if has_several_inputs(x) else self.features(x))

    def new_features(self, x: Any) -> Any:
        raise ValueError(
            "kernel binds the pattern of the training rows, so new rows have none. Pass rows as "
            "(x, pattern), with kernel=lambda a, b, get: kernel_fn(a[0], b[0], get, "
            "pattern=(a[1], b[1]))."
        )


def _on_sphere(rows: np.ndarray, tolerance: float) -> bool:
    if rows.ndim != 2 or rows.shape[1] < 2 or rows.dtype.kind != "f":
        return False
    return bool((np.abs(np.einsum("ij,ij->i", rows, rows, dtype=float) - 1) <= 2 * tolerance).all())


class MatrixChoice(KernelChoice):
    """The matrix itself, in place of x."""

    preprocessings = ("none",)

    def subset(self, x: Any, chosen: np.ndarray) -> np.ndarray:
        return self.take(self.rows(x), chosen)

    def take(self, rows: Rows, chosen: np.ndarray) -> np.ndarray:
        return rows[np.ix_(chosen, chosen)]

    def rows(self, x: Any) -> np.ndarray:
        matrix = finite_rows(x, "The precomputed kernel")
        scale = np.abs(matrix).max()
        if len(matrix) != matrix.shape[1] or np.abs(matrix - matrix.T).max() > 1e-5 * scale:
            raise ValueError(
                f"A precomputed kernel must be square and symmetric; got shape {matrix.shape}."
            )
        return ((matrix + matrix.T) / 2).astype(own_dtype(matrix)).astype(float, copy=False)

    def duplicates(self, rows: Rows) -> Groups:
        typical = np.sqrt(np.median(np.einsum("ij,ij->i", rows, rows))) or 1
        rounding = 4 * float(np.finfo(own_dtype(rows)).eps)
        return Groups.of(first_copies(rows, max(DUPLICATE_DISTANCE, rounding) * typical))

    def on(self, rows: Rows, *others: Rows) -> tuple[Kernel, list[Rows]]:
        return Precomputed(jnp.asarray(rows), own_dtype(rows)), [np.arange(len(rows)), *others]


class ModelChoice(KernelChoice):
    """A model's empirical NTK, the mean over its outputs, on any pytree of rows."""

    def __init__(self, model: Model, least: type = np.float64) -> None:
        self.model, self.least = model, least

    def features(self, x: Any) -> Any:
        return as_features(x) if hasattr(x, "columns") else jax.device_get(as_rows(x))

    def rows(self, x: Any) -> Rows:
        rows = self.model.taken(jax.device_get(as_rows(x)))
        gaps = [(leaf != leaf).reshape(len(leaf), -1).any(axis=1) for leaf in jax.tree.leaves(rows)]
        reject_rows(
            np.stack(gaps).sum(axis=0) > 0, "x has NaN", "Drop those rows, or fill them in."
        )
        return rows

    def duplicates(self, rows: Rows) -> Groups:
        firsts = [first_equals(leaf.reshape(len(leaf), -1)) for leaf in jax.tree.leaves(rows)]
        return Groups.of(first_equals(np.transpose(firsts)))

    def on(self, rows: Rows, *others: Rows) -> tuple[Kernel, list[Rows]]:
        sets = list(matching_rows(rows, *others, names="Fitted and new x")) if others else [rows]
        derivative = build_derivative(
            self.model, sets[0], sets[1] if others else None, least=self.least, grouped=False
        )
        return TangentKernel(derivative, cotangents_of("mean", derivative.output_count)), sets
