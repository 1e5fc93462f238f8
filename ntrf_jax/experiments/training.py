"""Train with Algorithm 1 and set its errors beside the guarantee and Theorem 3.3."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from ntrf_jax.bounds.corollary.bound import ntk_bound
from ntrf_jax.bounds.online import online_guarantee
from ntrf_jax.data.tasks import Task
from ntrf_jax.experiments.figure1 import radius_curve
from ntrf_jax.experiments.sweep import sgd_sweep
from ntrf_jax.progress import Progress, silent

ERRORS = {
    "online_error": "online",
    "held_out_error": "held out, all iterates",
    "last_held_out_error": "held out, last iterate",
    "guarantee": "guarantee",
    "paper_guarantee": "paper's: online + √(2 log(runs/δ)/n)",
}
_CURVE_POINTS = 200


def rule_step(
    task: Task,
    rule: Literal["theorem", "corollary"],
    *,
    depth: int,
    radius: float,
    progress: Progress = silent,
) -> float:
    """Return the η·m that Theorem 3.3 or Corollary 3.10 prescribes at κ = 1."""
    if rule == "theorem":
        return radius / len(task.x) ** 0.5
    bound = ntk_bound(task.x, task.y, depth=depth, progress=progress)
    infimum = np.asarray(bound.infimum).item()
    if not np.isfinite(infimum):
        raise ValueError(
            "Corollary 3.10 gives no step size, because no function fits these labels. "
            f"Duplicates with opposite labels: {np.asarray(bound.conflicts)[:5].tolist()}."
        )
    return infimum


def training_study(
    task: Task,
    held_out: Task,
    *,
    steps: Sequence[float],
    steps_fitted: bool,
    width: int,
    depth: int,
    seeds: Sequence[int],
    model: Literal["network", "ntrf"],
    delta: float,
    independent_rows: bool = False,
    progress: Progress = silent,
) -> dict[str, Any]:
    """Return errors and guarantees, each of shape (steps, seeds), for steps given as η·m."""
    sweep = sgd_sweep(
        seeds,
        np.array(steps) / width,
        task.x,
        task.y,
        width=width,
        depth=depth,
        model=model,
        held_out=(held_out.x, held_out.y),
        progress=progress,
    )
    fitted = steps_fitted or task.scaling is not None
    guarantee = online_guarantee(
        sweep, delta=delta, fitted_on_training=fitted, independent_rows=independent_rows
    )
    seen = np.unique(np.geomspace(1, len(task.x), _CURVE_POINTS).round().astype(int))
    mistakes = np.cumsum(~(sweep.margins > 0), axis=-1)
    by_seed = {
        "online_error": guarantee.online_error,
        "held_out_error": sweep.held_out_error,
        "last_held_out_error": sweep.last_held_out_error,
        "guarantee": guarantee.bound,
        "paper_guarantee": guarantee.paper_bound,
        "diverged_at": sweep.diverged_at,
        "distances": sweep.distances,
        "running_online_error": mistakes[..., seen - 1] / seen,
    }
    return {
        "steps": steps,
        "examples_seen": seen,
        "held_out_n": len(held_out.x),
        "statement": str(guarantee),
        "withheld": guarantee.withheld,
        **{key: None if v is None else np.swapaxes(v, 0, 1) for key, v in by_seed.items()},
    }


def theorem_terms(
    task: Task,
    *,
    width: int,
    depth: int,
    seeds: Sequence[int],
    radius: float,
    delta: float,
    progress: Progress = silent,
) -> dict[str, Any]:
    """Return Theorem 3.3's three terms for the initial weights of `training_study`."""
    curve = radius_curve(
        task, depth=depth, width=width, radii=[radius], seeds=seeds, progress=progress
    )
    return {
        "radius": radius,
        **{key: curve[key][:, 0] for key in ("lower", "upper", "certified")},
        "radius_term": curve["radius_term"][0],
        "confidence_term": np.sqrt(np.log(1 / delta) / len(task.x)),
    }
