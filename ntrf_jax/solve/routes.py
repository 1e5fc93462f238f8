"""Choose how much of a kernel to keep, from n and the memory available.

- dense: the float64 triangle, and its Cholesky factor;
- cached: a float32 triangle. Float64 tiles are recomputed to measure residuals;
- matrix_free: nothing, so memory is linear in n.
"""

from typing import Literal, NamedTuple

import numpy as np
from jax.sharding import Mesh

from ntrf_jax.checks import check_choice
from ntrf_jax.devices import on_cpu
from ntrf_jax.linalg.operator import FEW_VECTORS, triangle_entries
from ntrf_jax.linalg.sharding import least_of_processes
from ntrf_jax.linalg.tiling import grid_for
from ntrf_jax.memory import available_bytes, memory_shares, require_host_memory, require_memory
from ntrf_jax.solve.ladder import Rung

Route = Literal["auto", "dense", "cached", "matrix_free"]

# Past this n, iterating beats the n³/3 operations of a factorization.
LARGEST_FACTORED = 20_000
# Typical numbers of kernel products and Newton steps along Theorem 3.3's path of radii.
_PRODUCTS_PER_PATH, _STEPS_PER_PATH = 150, 25
# What such a product costs per stored entry, in float32 operations of a matrix product.
_OPERATIONS_PER_READ = 100
# And per activation of a model, whose convolutions use each weight many times.
_OPERATIONS_PER_ACTIVATION = 500


class Plan(NamedTuple):
    """A route, and whether the whole matrix is computed first and stands in for the rows."""

    route: Route
    precompute: bool = False


def _first_fitting(
    sizes: dict[Plan, float], job: str, remedy: str, mesh: Mesh | None = None
) -> Plan:
    """Return the first plan whose bytes are free. `job` may name the {route} in its refusal."""
    available = least_of_processes(available_bytes(), mesh)
    fitting = (plan for plan, size in sizes.items() if size <= available)
    plan = next(fitting, min(sizes, key=sizes.__getitem__))
    require_memory(sizes[plan], job.format(route=plan.route), remedy, available)
    return plan


def nystrom_rank(n: int) -> int:
    """Return how many columns precondition the iterative routes."""
    return min(n, 2048, max(128, n // 16))


def _system_bytes(plan: Plan, n: int, features: int, vectors: int, shares: int) -> float:
    """Return a plan's peak memory, when its large arrays are divided into `shares`."""
    grid = grid_for(n)
    order, entries = grid[0] * grid[1], triangle_entries(grid)
    # A matrix also gets a float32 copy on the cached route.
    per_row = (n if plan.route == "dense" else 1.5 * n) if plan.precompute else 3 * features
    common = 8 * order * (per_row + 16 * vectors) + 8 * 16 * grid[1] ** 2
    stored = entries * (1 + 6 * min(vectors, FEW_VECTORS) / grid[1])  # with a product's scratch
    if plan.route == "dense":
        return common + 8 * stored + Rung(np.float64).peak_bytes(grid)
    building = Rung(np.float64, nystrom_rank(n)).peak_bytes(grid)  # of which a third is kept
    return common + max(building, building / 3 + 4 * stored * (plan.route == "cached")) / shares


def choose_route(
    route: Route,
    n: int,
    features: int,
    vectors: int,
    *,
    mesh: Mesh | None = None,
    largest_dense: float = LARGEST_FACTORED,
    costly: bool = False,
) -> Plan:
    """Return the fastest plan that fits, on the route asked for if any. Raises MemoryError.

    `features` counts the numbers in an embedded row. A `costly` kernel is computed only once, if
    that fits, but a mesh would rather share the work.
    """
    check_choice(route, "route", ("auto", "dense", "cached", "matrix_free"))
    if route == "dense" and mesh is not None:
        raise ValueError("The dense route runs on one device. Leave out the mesh or the route.")
    routes: list[Route] = [route]
    if route == "auto":
        routes = ["cached", "matrix_free"]
        if n <= largest_dense and mesh is None:
            routes.insert(0, "dense")
    ways = (mesh is None, mesh is not None) if costly else (False,)
    plans = [Plan(r, way) for r in routes for way in ways if not (way and r == "matrix_free")]
    sizes = {plan: _system_bytes(plan, n, features, vectors, memory_shares(mesh)) for plan in plans}
    remedy = "Use fewer rows." if route == "auto" else 'Try route="auto".'
    plan = _first_fitting(sizes, f"The {{route}} route for n = {n:,}", remedy, mesh)
    if not on_cpu():
        require_host_memory(8 * 8 * n * vectors, f"Solving for n = {n:,}", "Use fewer rows.")
    return plan


class GroupSizes(NamedTuple):
    """What Theorem 3.3's routes cost for a model, counted in numbers.

    Attributes:
        weights: the trainable ones.
        groups: how many balls they lie in.
        rivals: the margins of an example.
        blocks: an example's gradients, as a kernel holds them.
        activations: what a product with the Jacobian keeps for an example.
    """

    weights: int
    groups: int
    rivals: int
    blocks: int
    activations: int


def choose_group_route(sizes: GroupSizes, n: int, route: Route, changes: int) -> Route:
    """Choose between stored kernels and products with the Jacobian. Raises MemoryError.

    `changes` counts the sets of float64 weights that the caller keeps.
    """
    weights, groups, rivals, blocks, activations = sizes
    entries = triangle_entries(grid_for(n * rivals))
    common = 8 * ((8 + changes) * weights + n * (256 * rivals + 1024))
    needed = {Plan("dense"): common + 8.8 * entries * (groups + 1), Plan("matrix_free"): common}
    product = n * (4 * weights + _OPERATIONS_PER_ACTIVATION * activations)
    reading = _OPERATIONS_PER_READ * (_PRODUCTS_PER_PATH + 2 * _STEPS_PER_PATH * groups)
    stored = entries * (4 * blocks / rivals + reading) + product * (2 * rivals + changes * groups)
    if route == "auto" and stored >= _PRODUCTS_PER_PATH * product:
        route = "matrix_free"
    needed = {plan: size for plan, size in needed.items() if route in ("auto", plan.route)}
    job = f"Theorem 3.3's term for n = {n:,} and {weights:,} weights"
    return _first_fitting(needed, job, "Use fewer rows, radii or trainable weights.").route
