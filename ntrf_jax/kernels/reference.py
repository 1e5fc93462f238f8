"""The empirical NTK and the linearization as neural-tangents computes them."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from ntrf_jax.checks import check_choice
from ntrf_jax.compat.neural_tangents import count_operations, load_neural_tangents
from ntrf_jax.compat.programs import Program
from ntrf_jax.linalg.kernel import Kernel
from ntrf_jax.linalg.tiling import mirrored_lower, split_evenly, tile_within_memory
from ntrf_jax.models.base import Model
from ntrf_jax.models.jax_model import JaxModel
from ntrf_jax.models.network import ParamsLike, network_inputs
from ntrf_jax.pytrees import Rows, row_count

ApplyFn = Callable[[Any, jax.Array], jax.Array]

_LARGEST_TILE = 2048


def linearize(apply_fn: ApplyFn, params: Any) -> ApplyFn:
    """Return (new_params, x) ↦ f(params, x) + ⟨∇f(params, x), new_params - params⟩."""
    linear = load_neural_tangents().linearize(apply_fn, params)

    def at_full_precision(new_params: Any, x: jax.Array) -> jax.Array:
        with jax.default_matmul_precision("highest"):
            return linear(new_params, x)

    return at_full_precision


@jax.jit
def paper_reference(params: ParamsLike, x1: jax.Array, x2: jax.Array | None) -> jax.Array:
    """Return the paper's network's kernel by structured derivatives."""
    weights, x1 = network_inputs(params, x1)

    def scaled_forward(transposed: list[jax.Array], x: jax.Array) -> jax.Array:
        """f/√m on weights stored (in, out): multiplying by w.T is hundreds of times slower."""
        for w in transposed[:-1]:
            x = jax.nn.relu(x @ w)
        return x @ transposed[-1]

    kernel_fn = load_neural_tangents().empirical_ntk_fn(
        scaled_forward, vmap_axes=0, implementation=3
    )
    with jax.default_matmul_precision("highest"):
        return kernel_fn(x1, None if x2 is None else x2.astype(x1.dtype), [w.T for w in weights])


class _Job(NamedTuple):
    """A model's program on one row, and which of its inputs are the row and the weights."""

    program: Program
    row_places: range
    trainable: tuple[int, ...]
    paired: bool
    implementation: int


@functools.partial(jax.jit, static_argnums=0)
def _tile(job: _Job, a: Rows, b: Rows | None, values: Any, mixture: Any) -> jax.Array:
    first, slots = job.row_places.start, [job.program.inputs[place] for place in job.row_places]

    def outputs(weights: list[jax.Array], row: list[jax.Array]) -> jax.Array:
        inputs = [*values[:first], *job.program.cast(slots, row), *values[first:]]
        for place, weight in zip(job.trainable, weights, strict=True):
            inputs[place] = weight
        flat = job.program(*inputs)[0].reshape(1, -1)
        return (
            flat if mixture is None else flat @ (len(mixture) ** 0.5 * mixture.T).astype(flat.dtype)
        )

    def of_batch(weights: list[jax.Array], rows: list[jax.Array]) -> jax.Array:
        if len(rows[0]) == 1:  # as the library calls it, but to learn the shape of the result
            return outputs(weights, rows)
        return jax.vmap(lambda row: outputs(weights, [leaf[None] for leaf in row])[0])(rows)

    kernel_fn = load_neural_tangents().empirical_ntk_fn(
        of_batch,
        trace_axes=() if job.paired else (-1,),
        vmap_axes=([0] * len(slots), 0, {}),
        implementation=job.implementation,
    )
    with jax.default_matmul_precision("highest"), jax.numpy_rank_promotion("allow"):
        tile = kernel_fn(a, b, [values[place] for place in job.trainable])
    if job.paired:
        tile = tile.swapaxes(1, 2).reshape(len(tile) * tile.shape[2], -1)
    return mirrored_lower(tile) if b is None else tile


class ReferenceKernel(Kernel):
    """The mean kernel of the outputs or of a `mixture` of them; if `paired`, of every pair."""

    def __init__(
        self,
        model: Model,
        x: Rows,
        mixture: np.ndarray | None,
        *,
        paired: bool,
        implementation: int | None,
    ) -> None:
        if not isinstance(model, JaxModel):
            raise ValueError('neural-tangents takes only JAX models. Use method="factors".')
        check_choice(implementation or 0, "implementation", range(4))
        program, places, values = model.widened_program(x)
        trainable = tuple(place for place, _ in model.function.group_of)
        self.job, self.rest = (
            _Job(program, places, trainable, paired, implementation or 0),
            (values, mixture),
        )
        self.shapes = jax.tree.map(
            lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype), (tuple(values), mixture)
        )
        if not implementation:
            self.job = _cheapest(self.job, self.shapes, min(row_count(x), 64))

    def __call__(self, a: Rows, b: Rows | None) -> jax.Array:
        return _tile(
            self.job, jax.tree.leaves(a), None if b is None else jax.tree.leaves(b), *self.rest
        )

    def among(self, a: Rows) -> jax.Array:
        return self(a, None)

    def strip_size(self, n: int) -> int:
        return split_evenly(n, _fitting(self.job, self.shapes, min(n, _LARGEST_TILE)))[1]


def _rows_like(job: _Job, *count: int) -> list[jax.ShapeDtypeStruct]:
    types = (job.program.types[job.program.inputs[place]] for place in job.row_places)
    return [jax.ShapeDtypeStruct((*count, *t.shape[1:]), t.dtype) for t in types]


@functools.lru_cache(maxsize=32)
def _cheapest(job: _Job, shapes: Any, n: int) -> _Job:
    """Choose Jacobians or structured derivatives from programs that are compiled but not run."""

    def operations(job: _Job) -> float:
        try:
            return count_operations(
                functools.partial(_tile, job), *[_rows_like(job, n)] * 2, *shapes
            )
        except NotImplementedError:  # structured derivatives know no loops or branches
            return np.inf

    return min((job._replace(implementation=choice) for choice in (1, 3)), key=operations)


@functools.lru_cache(maxsize=32)
def _fitting(job: _Job, shapes: Any, at_most: int) -> int:
    """Every tile runs the model on its rows again, so tiles are as large as memory allows."""
    return tile_within_memory(
        functools.partial(_tile, job), _rows_like(job), *shapes, at_most=at_most
    )
