"""Appendix A's studies on data that satisfy Assumption A.1."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from ntrf_jax.bounds.theorem.bound import ntrf_bound
from ntrf_jax.experiments.sweep import sgd_sweep
from ntrf_jax.models.network import init_params
from ntrf_jax.theory.separable import Target, sample_separable


def error_rates(
    sizes: Sequence[int],
    margins: Sequence[float],
    *,
    target: Target,
    dim: int,
    width: int,
    depth: int,
    seeds: Sequence[int],
    step: float = 3.0,
) -> dict[str, Any]:
    """Return Algorithm 1's error after n examples, shape (margins, sizes, seeds), at η·m = step.

    The online error of a run's first n steps estimates the expected error of a run of length n
    without bias, so one run serves every n.
    """
    errors = np.empty((len(margins), len(sizes), len(seeds)))
    for g, s in np.ndindex(len(margins), len(seeds)):
        x, y = sample_separable(seeds[s], max(sizes), dim, margins[g], target)
        sweep = sgd_sweep([seeds[s]], step / width, x, y, width=width, depth=depth, shuffle=False)
        errors[g, :, s] = [np.mean(~(sweep.margins[0, 0, :n] > 0)) for n in sizes]
    return {"target": target, "sizes": sizes, "margins": margins, "errors": errors}


def layer_comparison(
    x: np.ndarray, y: np.ndarray, radii: Sequence[float], *, width: int, depth: int, seed: int
) -> dict[str, Any]:
    """Return Theorem 3.3's first term when only the last layer moves, and when all do."""
    params = init_params(jax.random.key(seed), x.shape[1], width, depth)
    return {
        "radii": radii,
        "last_layer": ntrf_bound(params, x, y, radii, layers=[-1]).upper,
        "all_layers": ntrf_bound(params, x, y, radii).upper,
    }
