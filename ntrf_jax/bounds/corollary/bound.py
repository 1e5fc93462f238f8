"""Corollary 3.10: how hard a labelling is for the infinite-width kernel."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from jax.sharding import Mesh
from numpy.typing import ArrayLike

from ntrf_jax.bounds.corollary.forms import Forms, QuadraticForms
from ntrf_jax.bounds.corollary.vectors import LabelVectors
from ntrf_jax.checks import check_count, check_tolerance, check_unused
from ntrf_jax.kernels.choice import KernelArgument, choose_kernel
from ntrf_jax.kernels.function import Kind
from ntrf_jax.precision import float64
from ntrf_jax.progress import Progress, silent
from ntrf_jax.pytrees import row_count
from ntrf_jax.solve.problem import pose
from ntrf_jax.solve.routes import Route
from ntrf_jax.solve.system import KernelSystem

PerVector = float | np.ndarray


class NtkBound(NamedTuple):
    """Corollary 3.10's measures: floats for one label vector, arrays or lists for several.

    Attributes:
        complexity: √(yᵀΘ⁻¹y / n); infinite if no function fits the labels.
        infimum: the least such value over ỹ with ỹ_i y_i ≥ 1. None if asked for no label vector,
            and NaN for those of several that were left out.
        conflicts: pairs of duplicate rows with different labels, shape (pairs, 2).
        smallest_eigenvalue: of Θ, if asked for; 0 where rows are duplicates.
        step_size: the corollary's η = infimum / m at κ = 1, if a width was given.
        route: how the system was solved.
        residual: ‖y - Θa‖ / ‖y‖ for the solution a behind the complexity.
        bracket: on the iterative routes, proven lower and upper values of the complexity. The
            upper one is finite for the paper's kernel or a dense stax one, if no rows are opposite.
    """

    complexity: PerVector
    infimum: PerVector | None
    conflicts: np.ndarray | list[np.ndarray]
    smallest_eigenvalue: float | None
    step_size: PerVector | None
    route: str
    residual: PerVector
    bracket: tuple[PerVector, PerVector] | None


def ntk_bound(
    x: Any,
    y: ArrayLike,
    *,
    targets: Literal["signs", "classes", "real"] = "signs",
    depth: int | None = None,
    kernel: KernelArgument = None,
    get: Kind = "ntk",
    infimum: bool | Sequence[int] | None = None,
    smallest_eigenvalue: bool = False,
    width: int | None = None,
    route: Route = "auto",
    tolerance: float | None = None,
    mesh: Mesh | None = None,
    progress: Progress = silent,
) -> NtkBound:
    """Return the complexity √(yᵀΘ⁻¹y / n) and its infimum.

    The corollary bounds the expected error by Õ(L · infimum) with unspecified constants, so these
    measure the data and guarantee nothing.

    Args:
        x: unit rows, shape (n, d). Rows within 1e-7 rad of each other are duplicates.
        y: ±1 labels, shape (n,), or (k, n) for k vectors that share one factorization.
        targets: "classes" takes any labels, shape (n,), and gives the root mean square over each
            class against the rest. "real" takes measurements, which have no infimum.
        depth: the number L of weight matrices, for the paper's kernel.
        kernel: instead, a model from `as_model` or a neural-tangents `kernel_fn`, for which x is
            whatever that takes; or "precomputed", for which x is the (n, n) matrix.
        get: "ntk" or "nngp".
        infimum: whether, or for which label vectors, to compute it. By default, for one vector
            or two classes, but not for more.
        smallest_eigenvalue: also compute the smallest eigenvalue of Θ.
        width: the m for which to give the step size.
        route: "dense", "cached" or "matrix_free"; "auto" takes the fastest that fits in memory.
        tolerance: the relative error allowed: by default 1e-6 if dense, and otherwise 1e-4.
        mesh: devices over which to spread the kernel.
        progress: called as progress(stage, done, total).

    >>> round(ntk_bound([[1.0, 0.0]], [1], depth=7).complexity, 6)
    0.5
    """
    if width is not None:
        check_count(width, "width")
    check_tolerance(tolerance)
    choice = choose_kernel(kernel, depth, get)
    rows = choice.rows(x)
    given = LabelVectors.of(y, n := row_count(rows), targets)
    labels, single = given.vectors, given.is_single
    if targets == "real":
        check_unused("real targets", infimum=(infimum or None, None), width=(width, None))
    if infimum is None:
        infimum = targets != "real" and (width is not None or (single and len(labels) == 1))
    asked = np.resize(_asked(infimum, 1 if single else len(labels)), len(labels))
    with float64():
        problem, groups = pose(choice, rows, route=route, vectors=len(labels), mesh=mesh)
        system, kept, route = KernelSystem(problem, progress=progress), groups.kept, problem.route
        solver = QuadraticForms(system, tolerance)
        conflicts = [groups.conflicting_pairs(vector) for vector in labels]
        consistent = np.array([not len(pairs) for pairs in conflicts])
        table = np.where(consistent, np.zeros((len(Forms._fields), 1)), np.inf)
        if (solved := consistent & labels.any(axis=1)).any():
            table[:, solved] = solver.of(labels[solved][:, kept].T, asked[solved])
        eigenvalue = None
        if smallest_eigenvalue:
            eigenvalue = solver.smallest_eigenvalue() if len(kept) == n else 0.0
    forms = Forms(*table)
    forms.infimum[~asked], forms.residual[~consistent] = np.nan, 0
    squares, residuals = np.array(forms[:4]) / n, forms.residual
    if given.classes is not None:
        squares, residuals = squares.mean(axis=1, keepdims=True), residuals.max(keepdims=True)
        conflicts = [groups.conflicting_pairs(given.classes)]
    values = np.r_[given.scales * np.sqrt(squares), [residuals]]
    complexity, lower, upper, least, residual = values[:, 0].tolist() if single else values
    return NtkBound(
        complexity=complexity,
        infimum=least if asked.any() else None,
        conflicts=conflicts[0] if single else conflicts,
        smallest_eigenvalue=eigenvalue,
        step_size=least / width if width and asked.any() else None,
        route=route,
        residual=residual,
        bracket=None if route == "dense" else (lower, upper),
    )


def _asked(infimum: bool | Sequence[int], count: int) -> np.ndarray:
    asked = np.zeros(count, bool)
    try:
        asked[infimum if isinstance(infimum, bool | np.bool_) else list(infimum)] = True
    except (IndexError, TypeError):
        raise ValueError(
            f"infimum must be True, False or indices of the {count} label vectors; got {infimum}."
        ) from None
    return asked
