"""The two studies of the paper's Figure 1."""

from collections.abc import Sequence
from typing import Any, Literal

import jax
import numpy as np

from ntrf_jax.bounds.corollary.bound import ntk_bound
from ntrf_jax.bounds.theorem.bound import ntrf_bound
from ntrf_jax.data.preprocessing import flip_labels
from ntrf_jax.data.tasks import Task
from ntrf_jax.models.network import init_params, layer_shapes
from ntrf_jax.progress import Progress, silent
from ntrf_jax.solve.routes import GroupSizes, choose_group_route, choose_route


def check_figure_fits(task: Task, depth: int, widths: Sequence[int], label_vectors: int) -> None:
    """Refuse at the start what would run out of memory part of the way through."""
    n, d = task.x.shape
    shapes = np.array(layer_shapes(d, max(widths), depth))
    sizes = GroupSizes(shapes.prod(axis=1).sum(), depth, 1, shapes.sum(), shapes.sum())
    choose_group_route(sizes, n, "auto", changes=0)
    choose_route("auto", n, d, label_vectors)


def radius_curve(
    task: Task,
    *,
    depth: int,
    width: int,
    radii: Sequence[float],
    seeds: Sequence[int],
    solver: Literal["newton", "sgd"] = "newton",
    progress: Progress = silent,
) -> dict[str, Any]:
    """Figure 1(a) at one width. `lower`, `upper` and `certified` have a row per seed."""
    bounds = [
        ntrf_bound(
            init_params(jax.random.key(seed), task.x.shape[1], width, depth),
            task.x,
            task.y,
            radii,
            solver=solver,
            seed=seed if solver == "sgd" else 0,
            progress=progress,
        )
        for seed in seeds
    ]
    first = bounds[0]
    return {
        "width": width,
        "radii": first.radii,
        "distances": first.radii / width**0.5,
        "lower": np.array([bound.lower for bound in bounds]),
        "upper": np.array([bound.upper for bound in bounds]),
        "certified": np.array([bound.certified for bound in bounds]),
        "radius_term": first.radius_term,
        "route": first.route,
    }


def noise_curve(
    task: Task,
    *,
    depth: int,
    flip_ratios: Sequence[float],
    repeats: int,
    seed: int,
    progress: Progress = silent,
) -> dict[str, Any]:
    """Figure 1(b). `complexity` has a row of repeats per ratio; `infimum` is the first repeat's."""
    random = np.random.default_rng(seed)
    labels = [flip_labels(random, task.y, ratio) for ratio in flip_ratios for _ in range(repeats)]
    firsts = range(0, len(labels), repeats)
    bound = ntk_bound(task.x, labels, depth=depth, infimum=firsts, progress=progress)
    return {
        "flip_ratios": np.array(flip_ratios),
        "complexity": np.reshape(bound.complexity, (-1, repeats)),
        "infimum": np.asarray(bound.infimum)[::repeats],
        "conflicts": bound.conflicts[::repeats],
        "route": bound.route,
    }
