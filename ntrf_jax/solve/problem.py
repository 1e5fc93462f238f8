"""The steps that the bound, the audit and the estimators take before they solve."""

from typing import NamedTuple

from jax.sharding import Mesh

from ntrf_jax.data.duplicates import Groups
from ntrf_jax.devices import has_float64
from ntrf_jax.kernels.choice import KernelChoice
from ntrf_jax.linalg.kernel import Kernel
from ntrf_jax.linalg.sharding import flat_mesh
from ntrf_jax.pytrees import Rows, row_count, take_rows
from ntrf_jax.solve.routes import LARGEST_FACTORED, Route, choose_route


class Problem(NamedTuple):
    """A kernel on distinct rows, and where to solve with it."""

    kernel: Kernel
    rows: Rows
    route: Route
    precompute: bool = False  # whether to keep the whole matrix in place of the embedded rows
    mesh: Mesh | None = None

    @staticmethod
    def planned(
        kernel: Kernel,
        rows: Rows,
        route: Route,
        vectors: int,
        mesh: Mesh | None = None,
        largest_dense: float = LARGEST_FACTORED,
    ) -> "Problem":
        """Pick a route for `vectors` right-hand sides."""
        # A TPU's float64 work goes to the host, without the mesh.
        mesh = None if mesh is None or not has_float64(mesh.devices.flat[0]) else flat_mesh(mesh)
        sizes = row_count(rows), kernel.row_bytes(rows) // 8, vectors
        plan = choose_route(
            route, *sizes, mesh=mesh, largest_dense=largest_dense, costly=kernel.costly
        )
        return Problem(kernel, rows, *plan, mesh)


def pose(
    choice: KernelChoice,
    rows: Rows,
    *,
    route: Route,
    vectors: int,
    mesh: Mesh | None = None,
    largest_dense: float = LARGEST_FACTORED,
) -> tuple[Problem, Groups]:
    """Merge duplicates, and plan for the rest. Use it in `float64()`."""
    # A table of categories can have far fewer distinct rows, so only those count.
    groups = choice.duplicates(rows)
    kernel, (inputs,) = choice.on(rows)
    inputs = inputs if len(groups.kept) == row_count(inputs) else take_rows(inputs, groups.kept)
    return Problem.planned(kernel, inputs, route, vectors, mesh, largest_dense), groups
