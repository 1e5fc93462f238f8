"""Refuse a model that is random, or whose rows affect each other: it has no kernel of two rows."""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from ntrf_jax.devices import on_cpu
from ntrf_jax.memory import WORTH_CHECKING, available_bytes
from ntrf_jax.pytrees import Rows, is_traced, row_count, take_rows

PROBE_ROWS = 3
MAX_VALIDATED_INPUTS = 64
"""How many digests of inputs that passed the check a model keeps."""
_REMEDY = (
    "Put it in evaluation mode: module.eval() in PyTorch and NNX, eqx.nn.inference_mode(module) "
    "in Equinox, and use_running_average=True and deterministic=True in Flax."
)
RANDOM = (
    "The model draws random numbers, as dropout does, so its rows are not independent of their "
    f"place in a batch. {_REMEDY} Draw any fixed random features outside it."
)
DEPENDENT = (
    "The model's rows are not independent: one row's output depends on the others in its batch, "
    f"or on chance, as with batch normalization or dropout in training mode. {_REMEDY} Compute "
    "any statistic of the batch, such as a maximum or a length, per row or outside the model."
)


def stand_in(like: Any, seed: int) -> np.ndarray:
    """Return plausible values for an array that is traced, or would hide things by being zero."""
    random = np.random.default_rng(seed)
    if not jax.numpy.issubdtype(like.dtype, np.floating):
        return random.integers(2, size=like.shape).astype(like.dtype)
    if len(like.shape) < 2:  # it may be a variance
        return np.asarray(random.uniform(0.5, 1, like.shape)).astype(like.dtype)
    return (random.normal(size=like.shape) * (min(like.shape[-2:]) / like.size) ** 0.5).astype(
        like.dtype
    )


def probe_rows(x: Rows) -> Rows:
    """Return three rows that differ, like those of x even if it has one row or equal ones."""
    chosen = np.linspace(0, row_count(x) - 1, PROBE_ROWS).astype(int)

    def take_probes(leaf: Any) -> np.ndarray:
        if is_traced(leaf):
            like = jax.ShapeDtypeStruct((PROBE_ROWS, *leaf.shape[1:]), leaf.dtype)
            return np.abs(stand_in(like, 0))
        with jax.ensure_compile_time_eval():  # `leaf` may be a constant of an enclosing jit
            rows = np.array(np.asarray(leaf)[chosen] if on_cpu() else leaf[chosen])
        if (rows == rows[0]).all():
            is_real = jax.numpy.issubdtype(rows.dtype, np.floating)
            rows[1] = np.roll(rows[1], 1) + np.abs(stand_in(rows[1], 0)) * is_real
        return rows

    return jax.tree.map(take_probes, x)


def select_diverse_rows(x: Rows, count: int) -> np.ndarray:
    """Return about `count` indices: evenly spaced ones, and the rows at each input's extremes."""
    extremes = []
    for leaf in jax.tree.leaves(x):
        rows = np.asarray(leaf).reshape(len(leaf), -1)
        for statistic in (rows.max(axis=1), rows.min(axis=1), np.count_nonzero(rows, axis=1)):
            extremes += [statistic.argmin(), statistic.argmax()]
    return np.union1d(np.linspace(0, row_count(x) - 1, count).astype(int), extremes)


def split_into_batches(x: Rows, row_bytes: float) -> Iterator[Rows]:
    """Yield `x` whole if a forward pass of `row_bytes` per row fits, else in equal batches."""
    total = size = row_count(x)
    if total * row_bytes > WORTH_CHECKING and total * row_bytes > (budget := available_bytes() / 2):
        size = min(total, 2 ** int(np.log2(max(2, budget / row_bytes))))
    for start in range(0, total, size):
        start = min(start, total - size)
        yield x if size == total else take_rows(x, slice(start, start + size))


def check_batch_shape(shape: tuple[int, ...], batch_size: int, output_count: int) -> None:
    """Require outputs with `batch_size` rows on the first axis, and `output_count` in each."""
    if shape[:1] != (batch_size,) or np.prod(shape) != batch_size * output_count:
        raise ValueError(
            f"The model must return its rows on the first axis, each independent of the others. "
            f"It gave shape {shape} for {batch_size} rows, and {output_count} numbers for one."
        )


def is_independent(together: np.ndarray, alone: np.ndarray, eps: float) -> bool:
    """Return whether the outputs of rows in one batch equal those of each row alone."""
    together, alone = (np.asarray(a, float).reshape(len(alone), -1) for a in (together, alone))
    is_finite = np.isfinite(alone)
    if (np.isfinite(together) != is_finite).any():
        return False
    scale = np.abs(alone[is_finite]).max(initial=0)
    return bool((np.abs(together[is_finite] - alone[is_finite]) <= eps**0.5 * scale).all())


def check_independent(together: np.ndarray, alone: np.ndarray, eps: float, batch_size: int) -> None:
    """Raise ValueError unless `is_independent`."""
    if not is_independent(together, alone, eps):
        raise ValueError(f"{DEPENDENT} This was seen in a batch of {batch_size:,} rows.")


def is_distribution(outputs: np.ndarray) -> bool:
    """Return whether each row of `outputs` holds several probabilities that add up to 1."""
    rows = np.asarray(outputs, float).reshape(len(outputs), -1)
    return bool(rows.shape[1] > 1 and (rows >= 0).all() and np.allclose(rows.sum(axis=1), 1))
