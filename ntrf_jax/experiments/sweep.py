"""Algorithm 1 for every pair of a seed and a step size."""

import functools
import itertools
import operator
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import joblib
import numpy as np
from jax.sharding import Mesh
from numpy.typing import ArrayLike

from ntrf_jax.checks import (
    check_choice,
    check_count,
    check_unused,
    finite_rows,
    nonnegative_values,
    sign_labels,
)
from ntrf_jax.data.copies import count_repeated_rows
from ntrf_jax.data.sketch import sketch_rows
from ntrf_jax.devices import on_cpu
from ntrf_jax.linalg import sharding
from ntrf_jax.linalg.tiling import split_evenly
from ntrf_jax.losses import error_rate
from ntrf_jax.memory import available_bytes, memory_shares, require_memory
from ntrf_jax.models.linearized import displacement, ntrf_forward
from ntrf_jax.models.network import forward, init_params, weight_count
from ntrf_jax.precision import as_floats
from ntrf_jax.progress import Progress, silent
from ntrf_jax.training.algorithm1 import one_pass

# Beyond this many weights, runs side by side only compete for the cache.
_LARGEST_THREADED = 5_000_000
# Copies of the weights that a run holds at once. On an accelerator its steps take two more.
_WEIGHT_COPIES = 8


class Sweep(NamedTuple):
    """Results with leading axes (seeds, step sizes). `TrainingRun` explains the fields.

    `last_held_out_error` is the last iterate's error on all held-out rows. `drawn` and `last` are
    None unless the weights were kept. `repeated_rows` counts the copies and near-copies in x.
    """

    margins: np.ndarray
    distances: np.ndarray
    diverged_at: np.ndarray
    epochs: np.ndarray
    online_error: np.ndarray
    held_out_error: np.ndarray | None
    last_held_out_error: np.ndarray | None
    drawn: tuple[np.ndarray, ...] | None
    last: tuple[np.ndarray, ...] | None
    labels: np.ndarray
    nearer: np.ndarray
    repeated_rows: np.ndarray | None = None


class _Plan(NamedTuple):
    width: int
    depth: int
    linearized: bool
    shuffle: bool
    keep_weights: bool
    mesh: Mesh | None


def sgd_sweep(
    seeds: Sequence[int],
    step_sizes: ArrayLike,
    x: ArrayLike,
    y: ArrayLike,
    *,
    width: int,
    depth: int,
    model: Literal["network", "ntrf"] = "network",
    shuffle: bool = True,
    held_out: tuple[ArrayLike, ArrayLike] | None = None,
    keep_weights: bool = False,
    vectorize: bool | None = None,
    mesh: Mesh | None = None,
    progress: Progress = silent,
) -> Sweep:
    """Run `sgd` or `ntrf_sgd` from `init_params(jax.random.key(seed), ...)` at each step size.

    Args:
        seeds: each fixes the initial weights, the order of the rows and the drawn iterate.
        step_sizes: values of η.
        x: rows, shape (n, d).
        y: ±1 labels, shape (n,).
        width: m.
        depth: L.
        model: "network", or "ntrf" for its linearization.
        shuffle: give each seed its own order of the rows.
        held_out: rows and labels on which to measure errors.
        keep_weights: return each run's drawn and last weights.
        vectorize: vmap over as many runs as fit in memory. By default accelerators do, and a CPU
            gives each core a run of its own, which is faster there.
        mesh: devices over which to spread the vmapped runs.
        progress: called as progress(stage, done, total).
    """
    check_choice(model, "model", ("network", "ntrf"))
    check_count(len(seeds), "the number of seeds")
    for seed in seeds:
        check_count(seed, "a seed", 0)
    steps = nonnegative_values(step_sizes, "step_sizes")
    data = _examples(x, y), None if held_out is None else _examples(*held_out)
    plan = _Plan(
        width, depth, model == "ntrf", shuffle, keep_weights, mesh and sharding.flat_mesh(mesh)
    )
    runs = list(itertools.product(seeds, steps))
    if mesh is not None:
        check_unused("a mesh", vectorize=(vectorize is not False, True))
    if vectorize is None:
        vectorize = mesh is not None or not on_cpu()
    at_once = _runs_at_once(plan, data[0][0], len(runs), vectorize)
    results: list[Sweep] = []
    progress("training", 0, len(runs))
    for result in (_vectorized if vectorize else _threaded)(plan, runs, data, at_once):
        results.append(result)
        progress("training", len(results), len(runs))
    shape = len(seeds), len(steps)
    sweep = jax.tree.map(lambda *parts: np.reshape(parts, shape + parts[0].shape), *results)
    repeat_count = count_repeated_rows(sketch_rows(finite_rows(x)), np.asarray(y, float))
    return sweep._replace(repeated_rows=np.full(shape, repeat_count))


def _examples(x: ArrayLike, y: ArrayLike) -> tuple[jax.Array, jax.Array]:
    labels = sign_labels(y, len(finite_rows(x)))
    (rows,) = as_floats(np.asarray(x))
    return rows, jnp.asarray(labels, rows.dtype)


def _runs_at_once(plan: _Plan, x: jax.Array, runs: int, vectorize: bool) -> int:
    weights = weight_count(x.shape[1], plan.width, plan.depth)
    each = x.dtype.itemsize * ((_WEIGHT_COPIES + 2 * (not on_cpu())) * weights + x.size)
    kept = x.dtype.itemsize * 2 * runs * (2 * len(x) + 2 * weights * plan.keep_weights)
    available = sharding.least_of_processes(available_bytes(), plan.mesh)
    require_memory(
        each + kept, f"A sweep at width {plan.width:,}", "Use a narrower network.", available
    )
    wanted = runs if vectorize else joblib.cpu_count() if weights <= _LARGEST_THREADED else 1
    return max(1, min(wanted, memory_shares(plan.mesh) * int((available - kept) // each)))


def _one_run(plan: _Plan, seed: jax.Array, step_size: jax.Array, data: Any) -> Sweep:
    (x, y), held_out = data
    key = jax.random.key(seed)
    params = init_params(key, x.shape[1], plan.width, plan.depth, dtype=x.dtype)
    # Far from the small indices that `init_params` splits off the same key.
    order_key, run_key = jax.random.split(jax.random.fold_in(key, 2**31 - 1))
    if plan.shuffle:
        order = jax.random.permutation(order_key, len(x))
        x, y = x[order], y[order]
    run = one_pass(run_key, params, x, y, step_size, held_out, linearized=plan.linearized)
    last_error = None
    if held_out is not None:
        if plan.linearized:
            outputs = ntrf_forward(params, displacement(params, run.last), held_out[0])
        else:
            outputs = forward(run.last, held_out[0])
        last_error = jnp.where(run.diverged_at >= 0, 1, error_rate(held_out[1] * outputs))
    weights = (run.drawn, run.last) if plan.keep_weights else (None, None)
    fields: Any = run.margins, run.distances, run.diverged_at, run.epochs, run.online_error
    return Sweep(*fields, run.held_out_error, last_error, *weights, run.labels, run.nearer)  # pyright: ignore


_compiled_run = jax.jit(_one_run, static_argnums=0)


def _threaded(plan: _Plan, runs: list[Any], data: Any, workers: int) -> Iterator[Sweep]:
    inputs = [(np.uint32(seed), step.astype(data[0][0].dtype)) for seed, step in runs]
    program = _compiled_run.lower(plan, *inputs[0], data).compile()
    wide = jax.config.jax_enable_x64

    def execute(pair: tuple[Any, Any]) -> Sweep:
        with jax.enable_x64(wide):  # the flag's context does not reach other threads
            return jax.device_get(program(*pair, data))

    with ThreadPoolExecutor(workers) as pool:
        yield from pool.map(execute, inputs)


@functools.partial(jax.jit, static_argnums=0)
def run_group(plan: _Plan, seeds: jax.Array, step_sizes: jax.Array, data: Any) -> Sweep:
    """Return the runs of paired seeds and step sizes, vmapped."""
    group = jax.vmap(functools.partial(_one_run, plan), (0, 0, None))
    if plan.mesh is not None:
        group = sharding.per_device(
            group, plan.mesh, sharding.SPLIT, sharding.SPLIT, sharding.WHOLE
        )
    return group(seeds, step_sizes, data)


def _vectorized(plan: _Plan, runs: list[Any], data: Any, largest: int) -> Iterator[Sweep]:
    size = split_evenly(len(runs), largest, plan.mesh.size if plan.mesh else 1)[1]
    if plan.mesh is not None:
        data = sharding.place(data, plan.mesh, sharding.WHOLE)
    for first in range(0, len(runs), size):
        # The last group repeats runs to keep its shape, so there is one compilation.
        seeds, steps = np.resize(runs[first : first + size], (size, 2)).T
        inputs = seeds.astype(np.uint32), steps.astype(data[0][0].dtype)
        if plan.mesh is not None:
            inputs = sharding.place(inputs, plan.mesh, sharding.SPLIT)
        results = jax.tree.map(sharding.to_host, run_group(plan, *inputs, data))
        for i in range(min(size, len(runs) - first)):
            yield jax.tree.map(operator.itemgetter(i), results)
