"""The angles between unit rows, accurate also where they are nearly parallel or opposite.

There the cosine's rounding error is magnified by 1/θ, so such pairs get theirs from x ∓ x′.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from ntrf_jax.compat.xla import matmul
from ntrf_jax.devices import on_cpu

# On a CPU, one pass of the correction takes a pair from each of this share of the rows.
_SHARE = 16
# Up to this many differences, taking them all is quicker to compile, and no slower to run.
_FEW = 2**18


def quarter_tangents(a: jax.Array, b: jax.Array, close: float) -> jax.Array:
    """Return tan(θ/4) of every pair of rows, with care where 1 - |cos θ| < `close`."""
    gaps = _signed_gaps(a, b, close)
    small, large = jnp.sqrt(jnp.abs(gaps)), jnp.sqrt(1 - jnp.abs(gaps))
    return jnp.where(gaps > 0, small, large) / (1 + jnp.where(gaps > 0, large, small))


def _signed(gap: jax.Array, side: jax.Array) -> jax.Array:
    """A gap of zero would lose its sign, and give its square root no gradient."""
    gap = jnp.maximum(gap, jnp.finfo(gap.dtype).eps ** 4)
    return jnp.where(side < 0, -gap, gap)


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def _signed_gaps(a: jax.Array, b: jax.Array, close: float) -> jax.Array:
    """Return (1 - |cos θ|)/2 with the sign of the cosine."""
    cosine = matmul(a, b.T)
    gaps = _signed((1 - jnp.abs(cosine)) / 2, cosine)
    if gaps.size * a.shape[1] <= _FEW:
        return _corrected(gaps, a, b, close)
    counts = jnp.sum(jnp.abs(gaps) < close / 2, axis=1, dtype=jnp.int32)
    # Looking a pair up costs about as much as 16 differences and a pass over its row.
    crowded = counts.sum() > gaps.size * a.shape[1] / (16 * a.shape[1] + len(b))
    gaps = _correct_rows(gaps, a, b, close, jnp.where(crowded, len(a), 0))
    return _correct_pairs(gaps, a, b, close, jnp.where(crowded, 0, counts))


@_signed_gaps.defjvp
def _signed_gaps_jvp(
    close: float, rows: tuple[jax.Array, jax.Array], tangents: tuple[jax.Array, jax.Array]
) -> tuple[jax.Array, jax.Array]:
    gaps = _signed_gaps(*rows, close)
    change = jax.jvp(lambda a, b: matmul(a, b.T), rows, tangents)[1]
    # Rows equal to rounding sit on the kernel's kink, and have no direction between them.
    apart = jnp.abs(gaps) > (2 * jnp.finfo(gaps.dtype).eps) ** 2
    return gaps, jnp.where(apart, change / -2, 0)


def _from_differences(a: jax.Array, b: jax.Array, rough: jax.Array) -> jax.Array:
    return _signed(jnp.sum((a - jnp.sign(rough)[..., None] * b) ** 2, axis=-1) / 4, rough)


def _corrected(gaps: jax.Array, a: jax.Array, b: jax.Array, close: float) -> jax.Array:
    return jnp.where(jnp.abs(gaps) < close / 2, _from_differences(a[:, None], b[None], gaps), gaps)


def _correct_rows(
    gaps: jax.Array, a: jax.Array, b: jax.Array, close: float, count: jax.Array
) -> jax.Array:
    """Correct the first `count` rows whole."""
    size = min(len(a), 16)

    def correct(step: jax.Array, gaps: jax.Array) -> jax.Array:
        rough, rows = (lax.dynamic_slice_in_dim(array, step * size, size) for array in (gaps, a))
        exact = _corrected(rough, rows, b, close)
        return lax.dynamic_update_slice_in_dim(gaps, exact, step * size, 0)

    return lax.fori_loop(0, -(-count // size), correct, gaps)


def _correct_pairs(
    gaps: jax.Array, a: jax.Array, b: jax.Array, close: float, counts: jax.Array
) -> jax.Array:
    """Correct the `counts` close pairs of each row, from left to right."""
    columns = jnp.arange(len(b), dtype=jnp.int32)[None]

    def correct(state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        gaps, left, done = state
        rows = jnp.arange(len(a))
        if on_cpu():
            rows = lax.top_k(left.astype(jnp.float32), -(-len(a) // _SHARE))[1]
        pending = (jnp.abs(gaps[rows]) < close / 2) & (columns > done[rows, None])
        # A row with none left gets the index past the end, which the update drops.
        partners = jnp.min(jnp.where(pending, columns, len(b)), axis=1)
        exact = _from_differences(a[rows], b[partners], gaps[rows, partners])
        gaps = gaps.at[rows, partners].set(exact, mode="drop")
        return gaps, left.at[rows].add(-1), done.at[rows].set(partners)

    start = gaps, counts, jnp.full_like(counts, -1)
    return lax.while_loop(lambda state: state[1].max() > 0, correct, start)[0]
