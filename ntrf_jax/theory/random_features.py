"""Lemma A.3: two-layer random-feature classes lie inside the last-layer NTRF class."""

from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from ntrf_jax.checks import check_choice, check_count
from ntrf_jax.compat.xla import matmul
from ntrf_jax.models.network import Params, network_inputs
from ntrf_jax.precision import as_floats


def random_features(
    key: jax.Array, input_dim: int, width: int, kind: Literal["cube", "sphere"]
) -> jax.Array:
    """Draw a first layer, shape (m, d).

    Rows are uniform on the cube [-d^(-1/2), d^(-1/2)]^d (Yehudai and Shamir) or on the unit
    sphere (E et al.).
    """
    check_choice(kind, "kind", ("cube", "sphere"))
    check_count(input_dim, "input_dim")
    check_count(width, "width")
    if kind == "cube":
        return jax.random.uniform(key, (width, input_dim), jnp.float32, -1, 1) / input_dim**0.5
    rows = jax.random.normal(key, (width, input_dim), jnp.float32)
    return rows / jnp.linalg.norm(rows, axis=1, keepdims=True)


def random_feature_forward(first: ArrayLike, top: ArrayLike, x: ArrayLike) -> jax.Array:
    """Return W₂ σ(W₁x), shape (n,), in those papers' scaling: there is no factor √m."""
    (w1, w2), rows = network_inputs((first, top), x)
    return matmul(jax.nn.relu(matmul(rows, w1.T)), w2[0])


class Embedding(NamedTuple):
    """`ntrf_forward(params, delta, x)` is the random-feature function; ‖delta‖ ≤ radius/√m."""

    params: Params
    delta: Params
    radius: jax.Array


def embed_random_features(first: ArrayLike, initial_top: ArrayLike, top: ArrayLike) -> Embedding:
    """Write W₂ σ(W₁x) as an NTRF function around (W₁, W₂⁽⁰⁾), within the radius C + K.

    C = √m ‖W₂‖_F and K = √m ‖W₂⁽⁰⁾‖_F. W₁ is divided by √m to reach Algorithm 1's scaling.
    """
    w1, start, w2 = as_floats(first, initial_top, top)
    scale = len(w1) ** 0.5
    radius = scale * (jnp.linalg.norm(w2) + jnp.linalg.norm(start))
    return Embedding((w1 / scale, start), (jnp.zeros_like(w1), w2 - start), radius)
