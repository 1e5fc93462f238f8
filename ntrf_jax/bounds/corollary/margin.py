"""The infimum of ỹᵀΘ⁻¹ỹ over ỹ_i y_i ≥ 1: a hard-margin support vector machine without bias."""

import numpy as np

from ntrf_jax.solve.system import KernelSystem, Solution, Status

_ROUNDS = 100
_ROUGHEST, _ROUGH = 0.2, 1e-3


def hard_margin(
    system: KernelSystem, labels: np.ndarray, start: Solution, tolerance: float
) -> np.ndarray:
    """Return the infimum for each column of labels, from the solution of Θ a = y.

    An active-set method. All sets share the system's one preconditioner. Any α ≥ 0 brackets the
    infimum between (Σα)²/(αᵀQα) and αᵀQα / min(Qα)², and a column is NaN unless its bracket
    closed to `tolerance`.
    """
    values = np.full(labels.shape[1], np.nan)
    active, solution, accuracy = np.ones(labels.shape, bool), start, _ROUGH
    for round_ in range(_ROUNDS):
        alpha, margins = labels * solution.coefficients, labels * solution.fitted
        energy = np.sum(alpha * margins, axis=0)
        lower, least = np.sum(alpha, axis=0) ** 2 / energy, margins.min(axis=0)
        closed = (alpha >= 0).all(axis=0) & (least > 0)
        closed &= energy <= (1 + tolerance) * lower * least**2
        values[closed] = lower[closed]
        system.progress("infimum", int(np.isfinite(values).sum()), len(values))
        if np.isfinite(values).all():
            break
        wanted = np.where(active, alpha > 0, margins < 1 - tolerance / 8)
        changes = (wanted != active).sum(axis=0).max()
        if not changes and solution.status is Status.STALLED and round_:
            break  # the solver can do no better
        if changes <= 1e-3 * system.n:  # rough solves are enough while the sets still move
            accuracy = max(accuracy * 1e-2, tolerance / (8 * system.n**0.5))
        asked = max(accuracy, _ROUGHEST / 2**round_) if accuracy == _ROUGH else accuracy
        active = wanted
        solution = system.solve(labels, asked, mask=active, start=solution.coefficients)
    return values
