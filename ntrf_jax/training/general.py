"""Any optax optimizer, minibatches and epochs, for the network or its linearization."""

import functools
import weakref
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from ntrf_jax.checks import check_choice, check_count
from ntrf_jax.losses import Loss, loss_for
from ntrf_jax.models.base import Arrays, Linear, Model
from ntrf_jax.models.given import given_model
from ntrf_jax.models.linearized import linearized_outputs, subtracted
from ntrf_jax.models.network import ParamsLike
from ntrf_jax.models.paper import PaperNetwork
from ntrf_jax.pytrees import Rows, take_rows
from ntrf_jax.training.control import kept, scan
from ntrf_jax.training.run import (
    TrainingRun,
    checked_examples,
    draw_index,
    finish_run,
    in_form_of,
    model_examples,
    training_inputs,
)

# Held weakly, because an optimizer may enclose a traced step size. A static argument would leak it.
_PROGRAMS: weakref.WeakKeyDictionary[Any, Callable[..., TrainingRun]] = weakref.WeakKeyDictionary()


def train(
    key: jax.Array,
    params: Model | ParamsLike,
    x: Any,
    y: ArrayLike,
    *,
    optimizer: optax.GradientTransformation,
    model: Literal["network", "ntrf"] = "network",
    batch_size: int = 1,
    epochs: int = 1,
    shuffle: bool = False,
) -> TrainingRun:
    """Minimize each batch's mean loss: logistic for one output, softmax cross-entropy for more.

    Pass the same optimizer object again to reuse the compilation, or use `jax.vmap` for several
    step sizes. As under any jit, a schedule must be a pure function.

    Args:
        key: draws the output iterate, and the order if `shuffle` is set.
        params: the paper's initial weights, or a model from `as_model`. The optimizer sees a
            pytree like the model's weights, with zeros for those that are frozen.
        x: rows, shape (n, d) for the paper's network.
        y: labels ±1 for one output, or 0 … k - 1 for k outputs; shape (n,).
        optimizer: any optax optimizer. `optax.sgd` with the defaults here is Algorithm 1.
        model: "network", or "ntrf" for its linearization at `params`. PyTorch takes only "ntrf".
        batch_size: examples per step. The last batch of an epoch may be smaller.
        epochs: passes over the data. `margins` has epochs · n entries, in the order seen.
        shuffle: take a new random order each epoch, instead of the given one.
    """
    check_choice(model, "model", ("network", "ntrf"))
    check_count(batch_size, "batch_size")
    check_count(epochs, "epochs")
    network = given_model(params)
    if isinstance(network, PaperNetwork):
        weights, rows, labels = training_inputs(network.params, *checked_examples(x, y))
        network = PaperNetwork(weights)
    else:
        rows, labels = model_examples(network, x, y)
    start = [jnp.asarray(w, labels.dtype) for w in network.trainable]
    init, update = optimizer
    takes_more = isinstance(optimizer, optax.GradientTransformationExtraArgs)
    state = init(network.as_tree(start, change=True))
    if isinstance(state, optax.LookaheadState):
        raise ValueError(
            "optax.lookahead keeps two sets of weights, so it has no one iterate to draw. "
            "Use its fast optimizer alone."
        )
    if update not in _PROGRAMS:
        program = functools.partial(_run, weakref.proxy(update), takes_more)
        _PROGRAMS[update] = jax.jit(program, static_argnums=range(4))
    run = _PROGRAMS[update] if network.is_traceable else functools.partial(_run, update, takes_more)
    settings = model == "ntrf", batch_size, epochs, shuffle
    return in_form_of(network, run(*settings, key, network, start, state, rows, labels))


def _run(
    update: Callable[..., Any],
    takes_more: bool,
    linearized: bool,
    batch_size: int,
    epochs: int,
    shuffle: bool,
    key: jax.Array,
    model: Model,
    start: Arrays,
    first_state: optax.OptState,
    rows: Rows,
    labels: jax.Array,
) -> TrainingRun:
    n, size = len(labels), min(batch_size, len(labels))
    derivative = model.derivative(rows, grouped=False)
    loss = loss_for(derivative.output_count)
    draw_key, order_key = jax.random.split(key)
    index = draw_index(draw_key, epochs * n)
    drawn_from = index - index % n % size  # the start of its batch

    def as_tree(arrays: Arrays) -> Any:
        return model.as_tree(arrays, change=True)

    def step(carry: Any, item: tuple[jax.Array, jax.Array, jax.Array]) -> tuple[Any, jax.Array]:
        (weights, state, drawn), (batch, real, last_seen) = carry, item
        x, y = take_rows((rows, labels), batch)

        def evaluated(weights: Arrays) -> tuple[jax.Array, jax.Array, Linear]:
            linear = (derivative if linearized else derivative.at(weights)).linear(x)
            outputs = linear.outputs
            if linearized:
                outputs = linearized_outputs(linear, subtracted(weights, start), model.scale)
            margins = loss.margins(outputs, y)
            return jnp.mean(Loss.value(margins), where=real), margins, linear

        value, margins, linear = evaluated(weights)
        shares = (-model.scale * real / real.sum()).astype(y.dtype)
        grad = as_tree(linear.pull(loss.cotangents(shares[:, None] * Loss.chances(margins), y)))
        more = {"value": value, "grad": grad}
        more["value_fn"] = lambda tree: evaluated(model.from_tree(tree)[0])[0]
        updates, state = update(grad, state, as_tree(weights), **(more if takes_more else {}))
        moved = optax.apply_updates(weights, model.from_tree(updates)[0])
        drawn = kept(model, last_seen + 1 == drawn_from, moved, drawn)
        return (moved, state, drawn), margins.min(axis=1)

    def epoch(carry: Any, number: jax.Array) -> tuple[Any, tuple[jax.Array, jax.Array]]:
        places = jnp.arange(-(-n // size) * size, dtype=jnp.int32).reshape(-1, size)
        batches = jnp.minimum(places, n - 1)
        ends = batches[:, -1]
        if shuffle:
            batches = jax.random.permutation(jax.random.fold_in(order_key, number), n)[batches]
        carry, margins = scan(model, step, carry, (batches, places < n, number * n + ends))
        return carry, (margins.ravel()[:n], batches.ravel()[:n])

    initial = start, first_state, start
    with jax.default_matmul_precision("highest"):  # for the optimizer's own products
        (last, _, drawn), (margins, orders) = scan(
            model, epoch, initial, jnp.arange(epochs, dtype=jnp.int32)
        )
    seen = labels[orders.ravel()]
    first_epoch = take_rows(rows, orders[0]) if shuffle else rows
    return finish_run(model, drawn, last, margins.ravel(), index, seen, first_epoch, epochs=epochs)
