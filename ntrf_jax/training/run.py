"""What every training function takes and returns."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jax.typing import ArrayLike

from ntrf_jax.checks import sign_labels
from ntrf_jax.data.sketch import sketch_rows
from ntrf_jax.losses import error_rate, loss_for
from ntrf_jax.models.base import Arrays, Model
from ntrf_jax.models.linearized import layer_norms, subtracted
from ntrf_jax.models.network import Params, ParamsLike, network_inputs
from ntrf_jax.models.rows import as_array, as_rows
from ntrf_jax.precision import as_floats, unlisted
from ntrf_jax.pytrees import Rows, row_count, take_rows

Examples = tuple[Any, ArrayLike]

# Held-out rows on which each iterate is tested.
PROBES = 4
_MAX_INITIAL_ROWS = 512


class TrainingRun(NamedTuple):
    """The outcome of training. Under vmap every field gains a leading axis.

    Iterates are full weights in the model's own form, for a linearization too: evaluate one with
    `ntrf_forward(params, displacement(params, run.last), x)`.

    Attributes:
        drawn: the weights just before the example at `drawn_index` was learned from.
        last: the weights after the final update.
        margins: y·f(x) of each example just before it was learned from, or with several outputs
            its class's lead over the best other; NaN once diverged.
        distances: ‖last_l - params_l‖_F for each layer, or each of a model's groups.
        drawn_index: the uniformly drawn position in `margins`.
        diverged_at: the first position with a margin that is not finite; len(margins) if only
            the last weights are not; -1 if the run did not diverge.
        epochs: the number of passes over the data.
        held_out_error: an unbiased estimate of the error on `held_out`, averaged over all the
            iterates that can be drawn; 1 if the run diverged, None without `held_out`.
        labels: the label of each margin. `online_guarantee` checks their order.
        nearer: how often a row was nearer to the next one than to a distant one, and how often
            farther. In random order the two are about equal.
        sketch: 32 random projections of each row, in the order of the first epoch.
            `online_guarantee` looks for repeated rows in them.
        initial_outputs: the starting model's outputs for up to 512 evenly spaced ones of those
            rows. `online_guarantee` checks that they do not know the labels.
    """

    drawn: Any
    last: Any
    margins: jax.Array
    distances: jax.Array
    drawn_index: jax.Array
    diverged_at: jax.Array
    epochs: jax.Array
    held_out_error: jax.Array | None
    labels: jax.Array
    nearer: jax.Array
    sketch: jax.Array
    initial_outputs: jax.Array

    @property
    def online_error(self) -> jax.Array:
        """The share of mistakes among `margins`, or 1 if the run diverged."""
        return jnp.where(self.diverged_at >= 0, 1, error_rate(self.margins))


def in_form_of(model: Model, run: TrainingRun) -> TrainingRun:
    """Turn the iterates into the user's pytrees, which jit may not be able to return."""
    return run._replace(drawn=model.as_tree(list(run.drawn)), last=model.as_tree(list(run.last)))


def checked_examples(x: ArrayLike, y: ArrayLike) -> Examples:
    """Return x and y ready for jit. The labels' values are checked unless they are traced."""
    x = unlisted(x)
    if not isinstance(y, Tracer) and jnp.ndim(x) == 2 and jnp.shape(x)[0]:
        sign_labels(y, jnp.shape(x)[0])
    return x, unlisted(y)


def training_inputs(
    params: ParamsLike, x: ArrayLike, y: ArrayLike
) -> tuple[Params, jax.Array, jax.Array]:
    """Check shapes and bring everything to one dtype. A label other than ±1 becomes NaN."""
    weights, rows = network_inputs(params, x)
    return weights, rows, _marked_labels(y, len(rows), 1, rows.dtype)


def model_examples(model: Model, x: Any, y: Any) -> tuple[Rows, jax.Array]:
    """Check a model on its examples. Return the rows, and the labels in the working dtype."""
    rows, y = model.taken(as_rows(x)), as_array(y)
    rows = jax.tree.map(jnp.asarray if model.is_traceable else np.asarray, rows)
    derivative, n = model.derivative(rows, grouped=False), row_count(rows)
    derivative.check_logits()
    if not isinstance(y, Tracer):
        y = loss_for(derivative.output_count).labels(y, n)
    return rows, _marked_labels(y, n, derivative.output_count, derivative.dtype)


def _marked_labels(y: ArrayLike, n: int, outputs: int, dtype: np.dtype) -> jax.Array:
    labels = jnp.asarray(y).astype(dtype)
    if labels.shape != (n,):
        raise ValueError(f"x has {n} rows, so y must have shape ({n},); got {labels.shape}.")
    return jnp.where(loss_for(outputs).is_label(labels), labels, jnp.nan)


def probed_rows(order: jax.Array, first: jax.Array | int, steps: int) -> jax.Array:
    """Return the held-out rows for so many steps from `first` on, going round `order`."""
    return order[(PROBES * first + jnp.arange(PROBES * steps, dtype=jnp.int32)) % len(order)]


def draw_index(key: jax.Array, count: int) -> jax.Array:
    """Return a uniform index below `count`, the same under either float64 flag."""
    return jax.random.randint(key, (), 0, count, jnp.int32)


def count_nearer(x: Rows) -> jax.Array:
    """Return `TrainingRun.nearer`. No row is used twice, so in random order each is a fair coin."""
    third, lead = row_count(x) // 3, 0
    for leaf in jax.tree.leaves(x):
        (rows,) = as_floats(leaf.reshape(len(leaf), -1))
        first, following = rows[: 2 * third : 2], rows[1 : 2 * third : 2]
        distant = rows[-third:][:third]
        lead += jnp.sum((following - distant) * (2 * first - following - distant), axis=1)
    return jnp.stack([lead > 0, lead < 0]).sum(axis=1, dtype=jnp.int32)


def select_initial_rows(n: int) -> np.ndarray:
    """Return the indices of the rows in `TrainingRun.initial_outputs`."""
    return np.linspace(0, n - 1, min(n, _MAX_INITIAL_ROWS)).astype(np.int32)


def finish_run(
    model: Model,
    drawn: Arrays | Params,
    last: Arrays | Params,
    margins: jax.Array,
    drawn_index: jax.Array,
    labels: jax.Array,
    x: Rows,
    *,
    epochs: int = 1,
    held_out_margins: jax.Array | None = None,
) -> TrainingRun:
    """Assemble the record, and mark everything from the first sign of divergence on.

    `x` holds the rows in the order of the first epoch.
    """
    initial_rows = take_rows(x, select_initial_rows(row_count(x)))
    squares = layer_norms(subtracted(list(last), model.trainable)) ** 2
    distances = jnp.sqrt(jax.ops.segment_sum(squares, np.array(model.group_of), len(model.groups)))
    # Float32's limit holds in float64 too, where an explosion can end in a dead network instead.
    sound = jnp.abs(jnp.append(margins, distances.sum())) <= jnp.finfo(jnp.float32).max
    first = jnp.argmin(sound).astype(jnp.int32)
    diverged = ~sound.all()
    margins = jnp.where(
        diverged & (jnp.arange(len(margins), dtype=jnp.int32) >= first), jnp.nan, margins
    )
    held_out_error = None
    if held_out_margins is not None:
        held_out_error = jnp.where(diverged, 1, error_rate(held_out_margins.ravel()))
    return TrainingRun(
        drawn=drawn,
        last=last,
        margins=margins,
        distances=distances,
        drawn_index=drawn_index,
        diverged_at=jnp.where(diverged, first, -1),
        epochs=jnp.int32(epochs),
        held_out_error=held_out_error,
        labels=labels,
        nearer=count_nearer(x),
        sketch=jnp.asarray(sketch_rows(x)),
        initial_outputs=model.derivative(x, grouped=False).outputs(initial_rows),
    )
