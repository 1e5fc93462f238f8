"""The network, its linearization and their training."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax

import ntrf_jax as ntrf
from benchmarks import peers
from benchmarks.harness import Case, Inputs, Row
from benchmarks.limits import Need, pass_operations, sgd_need
from benchmarks.survey.common import KEY_SEED, Shape, compare, shapes

_STEPS = 300


@jax.jit
def _factors_by_autodiff(flipped: Any, x: jax.Array) -> Any:
    def outputs(nudges: Any) -> tuple[jax.Array, Any]:
        inputs, z = [], x
        for w, nudge in zip(flipped, nudges, strict=True):
            inputs.append(jax.nn.relu(z) if inputs else z)
            z = jnp.matmul(inputs[-1], w, precision="highest") + nudge
        return z.sum(), (len(flipped[-1]) ** 0.5 * z[:, 0], inputs)

    zeros = [jnp.zeros((len(x), w.shape[1]), x.dtype) for w in flipped]
    backward, rest = jax.grad(outputs, has_aux=True)(zeros)
    return *rest, backward


def _pass_rows(shape: Shape) -> Iterator[Row]:
    (params, x, _), model = shape.arrays(), peers.transposed_network
    delta = [w[::-1] / 10 for w in params]
    flipped, turned = [w.T for w in params], [w.T for w in delta]
    jvp = jax.jit(lambda p, d, x: sum(jax.jvp(lambda w: model(w, x), (p,), (d,))))
    forward, backward = pass_operations(params, shape.n)
    function: Any
    for function, args, peer, theirs, operations in (
        (ntrf.forward, (params,), "plain JAX", partial(jax.jit(model), flipped), forward),
        (
            ntrf.layer_factors,
            (params,),
            "`jax.grad`",
            partial(_factors_by_autodiff, flipped),
            forward + backward,
        ),
        (
            ntrf.ntrf_forward,
            (params, delta),
            "`jax.jvp`",
            partial(jvp, flipped, turned),
            2 * forward + backward,
        ),
    ):
        work, need = f"`{function.__name__}`, {shape}", Need(operations, dtype=shape.dtype)
        yield compare(work, partial(function, *args, x), peer, partial(theirs, x), need=need)


def passes(inputs: Inputs) -> Iterator[Row]:
    for shape in shapes(inputs):
        yield from _pass_rows(shape)


def _helper_rows(shape: Shape) -> Iterator[Row]:
    (params, x, _), key = shape.arrays(), jax.random.key(KEY_SEED)
    moved = [w[::-1] for w in params]
    margins = jax.random.normal(key, (shape.n, 101))
    flipped, new = [w.T for w in params], [w.T for w in moved]

    @jax.jit
    def draw(key: jax.Array) -> Any:
        layers = zip(jax.random.split(key, shape.depth), params, strict=True)
        scale = {True: 2 / shape.width, False: 1 / shape.width}
        return [jax.random.normal(k, w.shape) * scale[len(w) > 1] ** 0.5 for k, w in layers]

    @jax.jit
    def onto_balls(delta: Any, radius: float) -> Any:
        return [optax.projections.projection_l2_ball(w, radius / shape.width**0.5) for w in delta]

    def linear(linearize: Any) -> Any:
        run = jax.jit(lambda p, q, x: linearize(peers.transposed_network, p)(q, x))
        return partial(run, flipped, new, x)

    subtract = jax.jit(lambda a, b: list(map(jnp.subtract, b, a)))
    loss = jax.jit(lambda z: optax.sigmoid_binary_cross_entropy(z, 1))
    mistakes = jax.jit(lambda z: jnp.mean(z <= 0, axis=-1))
    function: Any
    for function, args, peer, theirs in (
        (ntrf.init_params, (key, *shape[1:4]), "plain JAX", partial(draw, key)),
        (ntrf.project, (moved, 1.0), "optax", partial(onto_balls, moved, 1.0)),
        (ntrf.displacement, (params, moved), "plain JAX", partial(subtract, params, moved)),
        (ntrf.logistic_loss, (margins,), "optax", partial(loss, margins)),
        (ntrf.error_rate, (margins,), "plain JAX", partial(mistakes, margins)),
    ):
        what = f"{margins.size:,} margins" if args[0] is margins else shape
        work = f"`{function.__name__}`, {what}"
        yield compare(work, partial(function, *args), peer, theirs)
    theirs = linear(ntrf.load_neural_tangents().linearize)
    yield compare(f"`linearize`, {shape}", linear(ntrf.linearize), "neural-tangents", theirs)


def helpers(inputs: Inputs) -> Iterator[Row]:
    for shape in shapes(inputs)[::2]:
        yield from _helper_rows(shape)


def _training_rows(shape: Shape) -> Iterator[Row]:
    shape = shape._replace(n=min(shape.n, _STEPS))
    (params, x, y), key = shape.arrays(), jax.random.key(KEY_SEED)
    step, layouts = 0.01 / (shape.width * shape.depth), peers.layouts(params)

    @partial(jax.jit, static_argnums=(0, 1))
    def scan(linearized: bool, model: peers.Model, start: Any, x: Any, y: Any) -> Any:
        if linearized:
            model = ntrf.load_neural_tangents().linearize(model, start)
        return peers.scan_sgd(model, start, x, y, step)

    for name, trainer, linearized in (
        ("sgd", partial(ntrf.sgd, step_size=step), False),
        ("ntrf_sgd", partial(ntrf.ntrf_sgd, step_size=step), True),
        ("train", partial(ntrf.train, optimizer=optax.sgd(step)), False),
    ):
        runs = [partial(scan, linearized, *layout, x, y) for layout in layouts]
        yield compare(
            f"`{name}`, {shape}",
            lambda trainer=trainer: trainer(key, params, x, y).margins,
            "scan over optax",
            *(lambda run=run: run()[1] for run in runs),
            need=sgd_need(params, shape.n, linearized),
            repeats=2,
        )


def training(inputs: Inputs) -> Iterator[Row]:
    for shape in shapes(inputs):
        yield from _training_rows(shape)


CASES: dict[str, Case] = {"passes": passes, "helpers": helpers, "training": training}
