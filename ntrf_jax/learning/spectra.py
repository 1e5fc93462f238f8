"""A kernel's leading eigenpairs, and how the labels lie among them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
import scipy.linalg
from numpy.typing import ArrayLike

from ntrf_jax.checks import check_count, check_tolerance, reject_rows
from ntrf_jax.kernels.choice import KernelArgument, ModelChoice, choose_kernel
from ntrf_jax.kernels.function import Kind
from ntrf_jax.kernels.merging import with_outputs_merged
from ntrf_jax.kernels.tangent import TangentKernel
from ntrf_jax.learning.targets import TargetKind, Targets
from ntrf_jax.linalg.eigenpairs import MOST_BLOCKS, block_width, leading_eigenpairs
from ntrf_jax.linalg.kernel import Kernel
from ntrf_jax.linalg.operator import LazyKernel, Operator, StoredKernel, diagonal, product, store
from ntrf_jax.linalg.strips import kernel_matrix, lower_tiles
from ntrf_jax.linalg.tiling import pad_rows
from ntrf_jax.memory import available_bytes, require_host_memory, require_memory
from ntrf_jax.precision import float64
from ntrf_jax.progress import Progress, silent
from ntrf_jax.pytrees import Rows, row_count
from ntrf_jax.solve.problem import Problem
from ntrf_jax.solve.system import for_tiles

_USUAL_COUNT, _LARGEST_SMALL, _TYPICAL_PRODUCTS = 20, 512, 8
_SOLVER_ROUNDING = 1e-14
_NOT_FINITE = "The kernel is not finite", "Check the kernel_fn, or the model's weights."


class Spectrum(NamedTuple):
    """The largest eigenvalues of the n × n kernel, which is not divided by n.

    Attributes:
        values: in falling order, shape (k,). One below `resolution` is NaN if the kernel was
            computed in float32, and 0 in float64.
        vectors: unit columns, shape (n, k), whose entry of greatest size is positive.
        trace: the sum of all n eigenvalues.
        shares: the share of the labels' squared norm along each vector; None without labels.
        route: "dense" if the matrix was decomposed whole, "cached" if its triangle was stored for
            products, and otherwise "matrix_free".
        resolution: the size below which the kernel's rounding hides an eigenvalue.
    """

    values: np.ndarray
    vectors: np.ndarray
    trace: float
    shares: np.ndarray | None
    route: str
    resolution: float


def spectrum(
    x: Any,
    y: ArrayLike | None = None,
    *,
    k: int | None = None,
    depth: int | None = None,
    kernel: KernelArgument = None,
    get: Kind = "ntk",
    targets: TargetKind = "auto",
    tolerance: float = 1e-4,
    progress: Progress = silent,
) -> Spectrum:
    """Return the top k eigenpairs, each with ‖Θv - λv‖ ≤ tolerance · λ or float64's rounding.

    Args:
        x: the kernel's rows, as for `ntk_bound`.
        y: labels or measurements, for `shares`. Two classes count as ±1, and more as the corners
            of a simplex.
        k: how many eigenpairs: by default 20, or n if that is less.
        depth: L, for the paper's kernel.
        kernel: instead, a model, a `kernel_fn`, or "precomputed" if x is the matrix.
        get: "ntk" or "nngp".
        targets: "classes" or "real". "auto" goes by the values, and refuses doubtful ones.
        tolerance: the relative residual allowed, which also bounds each eigenvalue's error.
        progress: called as progress(stage, done, total).

    >>> spectrum([[1.0, 0.0], [1.0, 0.0]], depth=3).values.round(6).tolist()[0]
    4.0
    """
    check_tolerance(tolerance)
    choice = choose_kernel(kernel, depth, get)
    rows = choice.rows(x)
    n = row_count(rows)
    k = min(_USUAL_COUNT, n) if k is None else k
    check_count(k, "k")
    if k > n:
        raise ValueError(f"k must be at most the number of rows, {n}; got {k}.")
    if y is None and targets != "auto":
        raise ValueError("targets says how to read y, which is missing.")
    columns = None if y is None else complete_targets(y, n, targets)
    choices = [choice]
    if isinstance(choice, ModelChoice):  # its own precision is twice as fast, where it is enough
        choices.insert(0, ModelChoice(choice.model, least=np.float32))
    with float64():
        while True:
            function, (inputs,) = choices.pop(0).on(rows)
            values, vectors, trace, route = _decomposed(function, inputs, k, tolerance, progress)
            is_resolved = 4 * function.entry_error * values[0] <= tolerance * values[-1]
            if is_resolved or not function.is_rounded or not choices:
                break
    vectors = vectors * np.sign(vectors[np.abs(vectors).argmax(axis=0), np.arange(k)])
    shares = None if columns is None else np.sum((vectors.T @ columns) ** 2, axis=1)
    resolution = float(max(4 * function.entry_error, _SOLVER_ROUNDING) * np.abs(values).max())
    values = np.where(np.abs(values) < resolution, np.nan if function.is_rounded else 0, values)
    return Spectrum(values, vectors, trace, shares, route, resolution)


def complete_targets(y: Any, n: int, kind: TargetKind, *, centred: bool = False) -> np.ndarray:
    """Return columns of total norm 1 for targets that every row has."""
    given = Targets.of(y, n, kind)
    reject_rows(~np.isin(np.arange(n), given.places), "y is missing", "Remove those rows.")
    columns = given.around_zero()
    if not (np.ptp(columns, axis=0) if centred else columns).any():
        raise ValueError(f"The targets are all {'the same' if centred else 'zero'}.")
    columns = columns / np.abs(columns).max()
    columns -= centred * columns.mean(axis=0)
    return columns / np.linalg.norm(columns)


def _decomposed(
    kernel: Kernel, rows: Rows, k: int, tolerance: float, progress: Progress
) -> tuple[np.ndarray, np.ndarray, float, str]:
    n = row_count(rows)
    if n <= max(_LARGEST_SMALL, 2 * MOST_BLOCKS * block_width(k)):
        job = f"{k:,} eigenpairs of {n:,} rows"
        require_host_memory(8 * n * (4 * n + k), job, "Ask for fewer.")
        matrix = np.array(kernel_matrix(kernel, rows, reserved=8 * n * n, progress=progress), float)
        reject_rows(~np.isfinite(own := np.diagonal(matrix)), *_NOT_FINITE)
        values, vectors = scipy.linalg.eigh(matrix, driver="evd")
        return values[::-1][:k], vectors[:, ::-1][:, :k], float(own.sum()), "dense"
    operator = _operator(kernel, rows, block_width(k), progress)
    reject_rows(~np.isfinite(own := np.asarray(diagonal(operator), float)[:n]), *_NOT_FINITE)
    values, vectors = leading_eigenpairs(
        _times(operator, n), n, k, tolerance, kernel.entry_error, progress
    )
    route = "cached" if isinstance(operator, StoredKernel) else "matrix_free"
    return values, vectors, float(own.sum()), route


def _times(operator: Operator, n: int) -> Callable[[np.ndarray], np.ndarray]:
    return lambda vectors: np.asarray(product(operator, pad_rows(vectors, operator.order)))[:n]


def _operator(kernel: Kernel, rows: Rows, width: int, progress: Progress) -> Operator:
    """Store the triangle if it fits, unless the products are cheaper without it."""
    n, row_bytes, available = row_count(rows), kernel.row_bytes(rows), available_bytes()
    vectors = 8 * 4 * MOST_BLOCKS * width * n
    stored = vectors + (4.4 / (1 + kernel.is_rounded)) * n * (n + 1024)
    lazy = vectors + 2 * n * row_bytes
    require_memory(min(stored, lazy), f"The spectrum of {n:,} rows", "Use fewer rows.", available)
    if stored <= available < stored + lazy:  # the rows are embedded a few at a time
        return StoredKernel(*lower_tiles(kernel, rows, stored, progress))
    operator = LazyKernel.of(
        *for_tiles(Problem(kernel, rows, "cached"), progress), progress=progress
    )
    if isinstance(kernel, TangentKernel):
        operator = with_outputs_merged(operator, len(kernel.cotangents))
        row = jax.tree.map(lambda array: array[0, :1], operator.rows)
        numbers = sum(leaf.size for leaf in jax.tree.leaves(row))
        free = 4 * kernel.embedded.feature_count(row) * width * _TYPICAL_PRODUCTS
        if free < n * (numbers + 2 * width * _TYPICAL_PRODUCTS):
            return operator
    if stored > available:
        return operator
    return store(operator, np.float32 if kernel.is_rounded else np.float64, progress)
