"""Appendix A: data that random ReLU features separate, and Corollary A.2's construction."""

from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from ntrf_jax.bounds.corollary.spectral import nearest_hull_point
from ntrf_jax.checks import check_choice, check_count, sign_labels, unit_rows
from ntrf_jax.data.preprocessing import normalize_rows
from ntrf_jax.models.network import ParamsLike, layer_factors, output_scale
from ntrf_jax.precision import float64

Target = Literal["linear", "nonlinear"]
_LEAST_ACCEPTANCE = 1e-3


def target_function(x: ArrayLike, target: Target = "linear") -> np.ndarray:
    """Return f(x) = E_u[c(u) σ(uᵀx)] in closed form, for unit rows and standard Gaussian u.

    "linear" has c(u) = sign(u₁). "nonlinear" has c(u) = sign(u₁u₂); that f is even in x, so no
    linear classifier beats chance on it.
    """
    check_choice(target, "target", ("linear", "nonlinear"))
    rows = unit_rows(x)
    if target == "linear":
        return rows[:, 0] / np.sqrt(2 * np.pi)
    check_count(rows.shape[1], "the dimension of the nonlinear target", 2)
    a, b, rest = rows[:, 0], rows[:, 1], np.linalg.norm(rows[:, 2:], axis=1)
    # Stein's lemma leaves three orthant probabilities, each an arcsine of a partial correlation.
    angles = a * np.arctan2(b, rest) + b * np.arctan2(a, rest) - np.arctan2(a * b, rest)
    return (2 / np.pi) ** 1.5 * angles / 2


def sample_separable(
    seed: int, n: int, dim: int, margin: float, target: Target = "linear"
) -> tuple[np.ndarray, np.ndarray]:
    """Draw unit rows and ±1 labels with y·f(x) ≥ margin (Assumption A.1), by rejection."""
    check_count(n, "n")
    check_count(dim, "dim")
    if not margin > 0:
        raise ValueError(f"margin must be positive; got {margin}.")
    random, batch = np.random.default_rng(seed), 10_000
    rows, labels = [], []
    while sum(map(len, rows)) < n:
        x = normalize_rows(random.normal(size=(batch, dim)))
        f = target_function(x, target)
        keep = np.abs(f) >= margin
        if not rows and keep.mean() < _LEAST_ACCEPTANCE:
            raise ValueError(
                f"Almost no points in dimension {dim} have margin {margin}; "
                f"the largest of {batch:,} was {np.abs(f).max():.3g}."
            )
        rows.append(x[keep])
        labels.append(np.sign(f[keep]))
    return np.concatenate(rows)[:n], np.concatenate(labels)[:n]


class Construction(NamedTuple):
    """Corollary A.2's function: only the last layer moves.

    Attributes:
        delta: W = (0, …, 0, Rα/√m), for `ntrf_forward`.
        radius: R = (B + B′)/margin.
        margin: min_i y_i⟨α, h_{L-1}(x_i)⟩ for the best unit vector α.
        promised_margin: Lemma C.1's 2⁻ᴸγ, which needs a wide enough network.
        largest_loss: max_i ℓ(y_i f(x_i)), at most `promised_loss`.
        promised_loss: n^(-1/2).
    """

    delta: tuple[np.ndarray, ...]
    radius: float
    margin: float
    promised_margin: float
    largest_loss: float
    promised_loss: float


def separating_construction(
    params: ParamsLike, x: ArrayLike, y: ArrayLike, margin: float
) -> Construction:
    """Build Corollary A.2's NTRF function for data of margin γ, and measure its losses."""
    rows = unit_rows(x)
    labels, n = sign_labels(y, len(rows)), len(rows)
    with float64():
        factors = layer_factors(params, rows)
    offset, signed = (
        labels * np.asarray(factors.output),
        labels[:, None] * np.asarray(factors.inputs[-1]),
    )
    nearest = nearest_hull_point(signed)
    if not nearest.any():
        raise ValueError(
            "The last hidden layer does not separate these labels: use a wider network."
        )
    alpha = nearest / np.linalg.norm(nearest)
    reached = float((signed @ alpha).min())
    radius = max(0.0, float(np.abs(offset).max() - np.log(np.expm1(n**-0.5))) / reached)
    frozen = [np.zeros(np.shape(w)) for w in params[:-1]]
    return Construction(
        delta=(*frozen, radius * alpha[None] / output_scale(params)),
        radius=radius,
        margin=reached,
        promised_margin=2.0 ** -len(params) * margin,
        largest_loss=float(np.logaddexp(0, -offset - radius * signed @ alpha).max()),
        promised_loss=n**-0.5,
    )
