"""The paper's method for Theorem 3.3's term: projected minibatch SGD, one radius at a time."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax

from ntrf_jax.losses import logistic_loss
from ntrf_jax.models.linearized import linearized_output, project
from ntrf_jax.models.network import LayerFactors, Params, output_scale

# η·m at the start of the cosine schedule.
_STEP = 8.0


def projected_sgd(
    factors: LayerFactors,
    y: np.ndarray,
    radius: float,
    *,
    free: np.ndarray,
    epochs: int,
    batch_size: int,
    seed: int,
) -> Params:
    """Return a W within the radius, from factors of n or more rows; only `free` layers move."""
    pairs = zip(factors.backward, factors.inputs, strict=True)
    delta = tuple(jnp.zeros((b.shape[1], h.shape[1]), h.dtype) for b, h in pairs)
    random, size = np.random.default_rng(seed), min(batch_size, len(y))
    order = np.concatenate([random.permutation(len(y)) for _ in range(epochs)])
    batches = np.resize(order, (-(-len(order) // size), size))
    return _descend(delta, factors, y.astype(np.float32), batches, np.float32(radius), tuple(free))


@functools.partial(jax.jit, static_argnames="free")
def _descend(
    delta: Params,
    factors: LayerFactors,
    y: jax.Array,
    batches: jax.Array,
    radius: jax.Array,
    free: tuple[bool, ...],
) -> Params:
    schedule = optax.cosine_decay_schedule(_STEP / output_scale(delta) ** 2, len(batches))
    frozen = tuple(not moves for moves in free)
    optimizer = optax.chain(optax.sgd(schedule), optax.freeze(frozen))

    def loss(delta: Params, rows: jax.Array) -> jax.Array:
        batch = jax.tree.map(lambda array: array[rows], factors)
        return logistic_loss(y[rows] * linearized_output(batch, delta)).mean()

    def step(
        carry: tuple[Params, optax.OptState], rows: jax.Array
    ) -> tuple[tuple[Params, optax.OptState], None]:
        delta, state = carry
        updates, state = optimizer.update(jax.grad(loss)(delta, rows), state)
        return (project(optax.apply_updates(delta, updates), radius), state), None

    return jax.lax.scan(step, (delta, optimizer.init(delta)), batches)[0][0]
