"""Finite width against infinite width: the kernels, and the training runs."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from ntrf_jax.data.tasks import Task
from ntrf_jax.kernels.analytic import analytic_ntk
from ntrf_jax.kernels.empirical import empirical_ntk
from ntrf_jax.learning.alignments import alignment
from ntrf_jax.learning.spectra import spectrum
from ntrf_jax.memory import require_host_memory
from ntrf_jax.models.network import Params, forward, init_params, output_scale
from ntrf_jax.precision import float64
from ntrf_jax.progress import Progress, silent
from ntrf_jax.training.algorithm1 import sgd
from ntrf_jax.training.deferred import linearized_steps

_CHECKPOINTS = 5
_SHOWN_ROWS = 40


def analytic_reference(task: Task, depth: int) -> np.ndarray:
    """Return Θ⁽ᴸ⁾ in float64, if the comparison fits in memory."""
    n = len(task.x)
    require_host_memory(80 * n**2, f"Comparing kernels of {n:,} rows", "Use a smaller subsample.")
    with float64():
        return np.asarray(analytic_ntk(task.x, depth=depth))


def kernel_summary(kernel: np.ndarray, y: np.ndarray) -> dict[str, Any]:
    """Return the spectrum, the alignment with y, and the entries of some rows sorted by label."""
    by_label = np.argsort(-y, kind="stable")
    shown = by_label[np.linspace(0, len(y) - 1, min(_SHOWN_ROWS, len(y))).astype(int)]
    return {
        "spectrum": spectrum(kernel, k=len(y), kernel="precomputed").values,
        "alignment": alignment(kernel, y) if np.ptp(y) else np.nan,
        "entries": kernel[np.ix_(shown, shown)],
    }


def _relative_error(kernel: np.ndarray, reference: np.ndarray) -> float:
    return float(np.sqrt(np.sum((kernel - reference) ** 2) / np.sum(reference**2)))


def _departure(
    key: jax.Array, params: Params, task: Task, order: np.ndarray, initial: np.ndarray, eta: float
) -> dict[str, Any]:
    """Train, and measure how far the network leaves its linearization and its first kernel."""
    x, y, weights, diverged_at = task.x[order], task.y[order], params, -1
    outputs, kernel = np.asarray(forward(params, task.x))[order], initial[np.ix_(order, order)]
    rate = eta * output_scale(params) ** 2
    linear = np.asarray(linearized_steps(outputs, kernel, y.astype(outputs.dtype), rate)[1], float)
    gaps, sizes, drifts = np.full((3, len(parts := _parts(len(y)))), np.inf)
    for i, part in enumerate(parts):
        run = sgd(key, weights, x[part], y[part], step_size=eta)
        if (stop := int(run.diverged_at)) >= 0:
            diverged_at = part[0] + stop
            break
        weights, margins = run.last, np.asarray(run.margins, float)
        gaps[i], sizes[i] = (np.sqrt(np.mean(a**2)) for a in (margins - linear[part], linear[part]))
        drifts[i] = _relative_error(np.asarray(empirical_ntk(weights, task.x), float), initial)
    return {
        "output_gap": gaps,
        "output_size": sizes,
        "kernel_drift": drifts,
        "diverged_at": diverged_at,
    }


def _parts(n: int) -> list[np.ndarray]:
    return np.array_split(np.arange(n), min(_CHECKPOINTS, n))


def compare_width(
    task: Task,
    reference: np.ndarray,
    *,
    width: int,
    depth: int,
    seeds: Sequence[int],
    step: float,
    lazy_step: float,
    progress: Progress = silent,
) -> dict[str, Any]:
    """Compare one width with `reference` and with its linearization, at η·m = step.

    `kernel_error` has a value per seed. `kernel_drift`, `output_gap` and the linearization's
    `output_size` (root mean squares since the checkpoint before) have shape (checkpoints, seeds).
    `lazy` has them at the other step. The spectrum is the first seed's.
    """
    n, d = task.x.shape
    errors, runs, summary = [], [], {}
    for done, seed in enumerate(seeds):
        progress("seeds", done, len(seeds))
        key, order = jax.random.key(seed), np.random.default_rng(seed).permutation(n)
        params = init_params(key, d, width, depth)
        initial = np.asarray(empirical_ntk(params, task.x))
        summary = summary or kernel_summary(initial, task.y)
        errors.append(_relative_error(initial, reference))
        runs.append(
            [_departure(key, params, task, order, initial, s / width) for s in (step, lazy_step)]
        )
    usual, lazy = jax.tree.map(lambda *each: np.stack(each, axis=-1), *runs)
    seen = {"examples_seen": [part[-1] + 1 for part in _parts(n)]}
    return {"width": width, "kernel_error": errors, "lazy": lazy | seen, **usual, **seen, **summary}


def relative_gaps(regime: Mapping[str, Any]) -> np.ndarray:
    """Return the output gaps over the outputs' size; NaN for a record that lacks that."""
    gaps, sizes = (np.array(regime.get(k, np.nan), float) for k in ("output_gap", "output_size"))
    return np.divide(gaps, sizes, out=gaps, where=np.isfinite(gaps) & (sizes != 0))
