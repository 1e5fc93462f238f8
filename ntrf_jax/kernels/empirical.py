"""The finite-width NTK of the paper's network or of any model, without whole Jacobians."""

from typing import Any, Literal, NamedTuple

import jax
import numpy as np

from ntrf_jax.checks import check_choice, check_count
from ntrf_jax.kernels.inputs import check_kernel_fits, kernel_inputs
from ntrf_jax.kernels.reference import ReferenceKernel, paper_reference
from ntrf_jax.kernels.tangent import (
    Outputs,
    TangentKernel,
    as_hashable_outputs,
    check_outputs,
    cotangents_of,
)
from ntrf_jax.linalg.kernel import Kernel
from ntrf_jax.linalg.strips import kernel_matrix, rows_in_memory
from ntrf_jax.linalg.tiling import assemble, split_evenly
from ntrf_jax.models.aligned import build_derivative
from ntrf_jax.models.base import Derivative, Model
from ntrf_jax.models.frameworks import as_model
from ntrf_jax.models.given import given_model
from ntrf_jax.models.network import ParamsLike
from ntrf_jax.models.rows import as_rows, matching_rows, row_signature
from ntrf_jax.progress import Progress, part_of, silent
from ntrf_jax.pytrees import Rows, is_traced, row_count

# Outputs are taken in turns, if fewer rows than this would fit in memory with all of them.
_LEAST_ROWS = 384


class _Request(NamedTuple):
    """How to compute a matrix. An `implementation` is neural-tangents', where 0 leaves it open."""

    outputs: Outputs
    progress: Progress
    stacked: bool = False
    tile: int | None = None
    implementation: int | None = None


def empirical_ntk(
    params: Model | ParamsLike,
    x1: Any,
    x2: Any = None,
    *,
    outputs: Outputs = "mean",
    method: Literal["factors", "neural_tangents"] = "factors",
    progress: Progress = silent,
) -> jax.Array:
    """Return ⟨∇f(x1_i), ∇f(x2_j)⟩, shape (n1, n2).

    For the paper's network it is divided by m, and so tends to `analytic_ntk`.

    Args:
        params: a model from `as_model`, or the weights of the paper's network.
        x1: rows. A model takes any pytree of them, such as (tokens, mask).
        x2: more rows, for a model also of another length. Leave it out for the exactly
            symmetric kernel of x1.
        outputs: of k outputs per row, counted flat: "mean" averages their own kernels; an integer
            takes one, and a list of integers averages those; "sum" takes Σ_o f_o / √k, at the price
            of one; "all" gives every pair, shape (n1, n2, k, k). "mean" and "all" take up to
            10,000 outputs.
        method: "factors", or "neural_tangents" for that library's result on a JAX model.
        progress: called as progress(stage, done, total).
    """
    check_choice(method, "method", ("factors", "neural_tangents"))
    if method == "factors":
        return _any_ntk(params, x1, x2, _Request(outputs, progress))
    if isinstance(params, Model):
        return _any_ntk(params, x1, x2, _Request(outputs, progress, implementation=0))
    check_outputs(outputs := as_hashable_outputs(outputs), 1)
    progress("kernel", 0, 1)
    values = paper_reference(params, *kernel_inputs(x1, x2))
    progress("kernel", 1, 1)
    return values[..., None, None] if outputs == "all" else values


def layer_ntks(
    params: Model | ParamsLike,
    x1: Any,
    x2: Any = None,
    *,
    outputs: Outputs = "mean",
    progress: Progress = silent,
) -> jax.Array:
    """Return the kernel of each of `model.groups`, or of each layer, shape (groups, n1, n2).

    They come from one pass, and add up to `empirical_ntk`, whose arguments these are.
    """
    return _any_ntk(params, x1, x2, _Request(outputs, progress, stacked=True))


def model_ntk(
    apply_fn: Any,
    params: Any,
    x1: Any,
    x2: Any = None,
    *,
    outputs: Outputs = "mean",
    implementation: int | None = None,
    tile: int | None = None,
    progress: Progress = silent,
) -> jax.Array:
    """Return `empirical_ntk(as_model(apply_fn, params), x1, x2)`.

    Args:
        implementation: 1, 2 or 3 to have neural-tangents compute it in that way; 0 lets it choose.
        tile: rows per tile. By default as many as suit the device and fit in memory.
    """
    if tile is not None:
        check_count(tile, "tile")
    request = _Request(outputs, progress, tile=tile, implementation=implementation)
    return _any_ntk(as_model(apply_fn, params), x1, x2, request)


def _any_ntk(model: Model | ParamsLike, x1: Any, x2: Any, request: _Request) -> jax.Array:
    request = request._replace(outputs=as_hashable_outputs(request.outputs))
    if isinstance(model, Model):
        rows = model.taken(as_rows(x1, "x1"))
        if x2 is None or x2 is x1:
            return _matrix(model, rows, None, request)
        return _matrix(model, *matching_rows(rows, model.taken(as_rows(x2, "x2"))), request)
    network = given_model(model)
    rows = kernel_inputs(x1, x2, matrices=len(model) if request.stacked else 1)
    matrix = _in_one_program if request.progress is silent else _matrix
    return matrix(network, *rows, request)


def _outputs_per_turn(derivative: Derivative, outputs: Outputs, n: int, size: float) -> int:
    """Return how many outputs of a mean to take at a time, so that their blocks fit in memory."""
    k = count = derivative.output_count
    wanted = min(n, _LEAST_ROWS)
    if outputs == "mean" and k > 1:
        each = derivative.row_bytes(1) + 8 * k // wanted
        fitting = max(1, rows_in_memory(each, k * wanted, size) // wanted)
        count = k if fitting >= k else split_evenly(k, 2 ** int(np.log2(fitting)))[1]
    return count


def _matrix(model: Model, x1: Rows, x2: Rows | None, request: _Request) -> jax.Array:
    outputs, progress, stacked, tile, implementation = request
    derivative, paired = build_derivative(model, x1, x2, grouped=stacked), outputs == "all"
    k, n1, n2 = derivative.output_count, row_count(x1), row_count(x1 if x2 is None else x2)
    check_outputs(outputs, k)
    per_pair = derivative.dtype.itemsize * len(model.groups) ** stacked * (2 * k * k) ** paired
    check_kernel_fits(per_pair, n1, n2, (x1, x2, model))
    size, total = per_pair * n1 * n2, None
    count = (
        _outputs_per_turn(derivative, outputs, max(n1, n2), size) if implementation is None else k
    )
    for turn in range(turns := -(-k // count)):
        if implementation is None:
            cotangents = cotangents_of(outputs, k, turn * count, count)
            kernel = TangentKernel(derivative, cotangents, paired=paired, stacked=stacked)
        else:
            if x2 is not None and row_signature(x1) != row_signature(x2):
                raise ValueError('neural-tangents needs x1 and x2 of one shape. Use "factors".')
            mixture = None if outputs in ("mean", "all") else cotangents_of(outputs, k)
            kernel = ReferenceKernel(
                model, x1, mixture, paired=paired, implementation=implementation
            )
        if is_traced(x1, x2, model) and not paired and implementation is None:
            values = _traced_matrix(kernel, x1, x2, tile)
        else:
            report = part_of(progress, turn, turns) if turns > 1 else progress
            values = kernel_matrix(kernel, x1, x2, size=tile, reserved=size, progress=report)
        total = values if total is None else total + values
    assert total is not None
    return total.reshape(*total.shape[:-2], n1, k, n2, k).swapaxes(-2, -3) if paired else total


_in_one_program = jax.jit(_matrix, static_argnums=3)


def _traced_matrix(kernel: Kernel, x1: Rows, x2: Rows | None, tile: int | None) -> jax.Array:
    """A program cannot keep what memory allows, so it keeps all the blocks or a tile's."""
    n = row_count(x1) + (0 if x2 is None else row_count(x2))
    room = rows_in_memory(kernel.row_bytes(x1), n)
    if room == n and tile is None:
        a, pair = kernel.embed(x1), kernel.embedded
        return pair.among(a) if x2 is None else pair(a, kernel.embed(x2))
    largest = tile or max(1, room // 2)
    return assemble(lambda a, b: kernel(kernel.embed(a), kernel.embed(b)), x1, x2, largest=largest)
