"""Measure every lemma against width and distance, beside the size that the paper states."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ntrf_jax.data.tasks import Task
from ntrf_jax.models.network import Params, init_params
from ntrf_jax.precision import float64, float64_copy
from ntrf_jax.progress import Progress, silent
from ntrf_jax.theory import lemmas

PERTURBATIONS = ("random", "gradient", "sgd")
QUANTITIES = {
    "linearization": "4.1 linearization error",
    "convexity": "4.2 convexity defect",
    "regret": "4.3 regret",
    "output": "4.4 largest output",
    "largest_hidden": "B.1 largest hidden norm",
    "least_hidden": "B.1 least hidden norm",
    "chain": "B.2 norm of the chain",
    "backward": "B.2 backward norm",
    "backward_change": "B.2 its change",
    "gradient": "B.3 gradient of f",
    "loss_gradient": "B.3 gradient of the loss",
    "activations": "D.1 units switched",
}
_DELTA, _ROUNDING = 0.05, 1e-14


def _directions(
    params: Params, x: jax.Array, y: jax.Array, seed: int, step: float
) -> tuple[list[Params], float]:
    """Return directions whose largest layer has unit norm, and the distance that SGD went."""
    width, key = params[-1].shape[1], jax.random.fold_in(jax.random.key(seed), 2**31 - 1)
    noise = [np.asarray(w, float) for w in init_params(key, x.shape[1], width, len(params))]
    updates, margins, _ = jax.device_get(lemmas.sgd_trail(params, x, y, step / width))
    if not (sound := np.abs(margins) <= np.finfo(np.float32).max).all():
        raise ArithmeticError(f"SGD diverged at step {sound.argmin()} with η·m = {step:g}.")
    # One example's gradient moves that example's activations as far as its norm allows.
    one, whole = ([u[:n].T @ v[:n] for u, v in zip(*updates, strict=True)] for n in (1, len(x)))
    distance = float(max(map(np.linalg.norm, whole)))
    directions = [[w / (np.linalg.norm(w) or 1) for w in delta] for delta in (noise, one)]
    directions.append([w / (distance or 1) for w in whole])
    return [jax.device_put(tuple(direction)) for direction in directions], distance


@jax.jit
def _moved(params: Params, direction: Params, omega: float) -> tuple[Params, Params]:
    """Return W′, and a float32 copy for the norms that need no more."""
    moved = tuple(w + omega * d for w, d in zip(params, direction, strict=True))
    return moved, tuple(w.astype(jnp.float32) for w in moved)


_spectral_distance = jax.jit(lemmas.spectral_distance)
_chain_norms = jax.jit(lemmas.chain_norms)


@jax.jit
def _worst_cases(
    params: Params, moved: Params, trail: lemmas.Trail, x: jax.Array, y: jax.Array
) -> dict[str, jax.Array]:
    regret, defect = lemmas.trail_regret(trail, moved, x, y)
    hidden = lemmas.hidden_norms(moved, x)
    return {
        "linearization": lemmas.linearization_error(params, moved, x).max(),
        "convexity": lemmas.convexity_defect(params, moved, x, y).max(),
        "regret": regret,
        "defect": defect,
        "output": lemmas.largest_output(params, x),
        "largest_hidden": hidden.max(),
        "least_hidden": hidden.min(),
        "backward": lemmas.backward_norms(moved, x).max(),
        "backward_change": lemmas.backward_change(params, moved, x).max(),
        "gradient": lemmas.gradient_norms(moved, x).max(),
        "loss_gradient": lemmas.gradient_norms(moved, x, y).max(),
        "activations": lemmas.activation_changes(params, moved, x).max(),
    }


def _stated(
    found: dict[str, float], omega: float, spectral: float, n: int, m: int, depth: int
) -> dict[str, float]:
    """Return what the lemmas state, with every constant 1. `spectral` is per unit of ω."""
    drift, radius = omega ** (1 / 3) * depth**2 * math.log(m) ** 0.5, omega * m**0.5
    return {
        "linearization": drift * radius * spectral,
        "convexity": found["linearization"],
        "regret": 1.5 * depth * radius * n**0.5 + n * found["defect"],  # at Theorem 3.3's step
        "output": math.log(n / _DELTA) ** 0.5,
        "largest_hidden": 1.5,
        "least_hidden": 0.5,
        "chain": depth**0.5,
        "backward": 1.0,
        "backward_change": drift,
        "gradient": m**0.5,
        "loss_gradient": m**0.5,
        "activations": depth * omega ** (2 / 3) * m,
    }


@float64()
def measure_lemmas(
    task: Task,
    *,
    width: int,
    depth: int,
    distances: Sequence[float],
    seeds: Sequence[int],
    step: float,
    progress: Progress = silent,
) -> dict[str, Any]:
    """Measure at one width, in float64, with W′ at each distance ω from the start.

    `measured` and `stated` map each quantity to shape (perturbations, distances, seeds). `proved`
    has the same for two more distances, inside the range where the lemmas are proved.
    """
    n, proved, travelled = len(task.x), depth**-6 * math.log(width) ** -3, []
    omegas = [*map(float, distances), proved / 4, proved]
    values = {
        name: np.empty((2, len(PERTURBATIONS), len(omegas), len(seeds))) for name in QUANTITIES
    }
    for s, seed in enumerate(seeds):
        order = np.random.default_rng(seed).permutation(n)
        x, y, first = jax.device_put((task.x[order], task.y[order], np.float32(task.x[order[:1]])))
        drawn = init_params(jax.random.key(seed), x.shape[1], width, depth)
        params = tuple(map(float64_copy, drawn))
        directions, distance = _directions(params, x, y, seed, step)
        spectral = [float(_spectral_distance(drawn, _moved(params, d, 1.0)[1])) for d in directions]
        travelled.append(distance)
        for w, omega in enumerate(omegas):
            progress("lemmas", s + w / len(omegas), len(seeds))
            trail = lemmas.sgd_trail(params, x, y, omega / (width * n) ** 0.5)
            for p, direction in enumerate(directions):
                moved, narrow = _moved(params, direction, omega)
                found = jax.device_get(_worst_cases(params, moved, trail, x, y))
                found["chain"] = np.asarray(_chain_norms(narrow, first)).max()
                for name in ("linearization", "convexity"):  # differences of outputs
                    found[name] = found[name] * (abs(found[name]) > _ROUNDING * found["output"])
                for name, size in _stated(found, omega, spectral[p], n, width, depth).items():
                    values[name][:, p, w, s] = found[name], size

    def at(chosen: slice) -> dict[str, Any]:
        kinds = enumerate(("measured", "stated"))
        record = {kind: {q: v[k, :, chosen] for q, v in values.items()} for k, kind in kinds}
        return record | {"distances": omegas[chosen]}

    return at(slice(len(distances))) | {
        "width": width,
        "perturbations": PERTURBATIONS,
        "sgd_distance": travelled,
        "proved_distance": proved,
        "proved": at(slice(len(distances), None)),
    }
