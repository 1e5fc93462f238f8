"""Theorem 3.3: the least loss that the NTRF class of each radius reaches on the data."""

import warnings
from collections.abc import Iterator, Sequence
from numbers import Integral
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from ntrf_jax.bounds.theorem.certificate import Certificate, allowed_gap, certify
from ntrf_jax.bounds.theorem.features import Features
from ntrf_jax.bounds.theorem.newton import NewtonPath
from ntrf_jax.bounds.theorem.recomputed import RecomputedFeatures, Weights
from ntrf_jax.bounds.theorem.stored import StoredFeatures
from ntrf_jax.checks import (
    check_choice,
    check_count,
    name_some,
    nonnegative_values,
    unit_rows,
    unused_options,
)
from ntrf_jax.kernels.choice import ModelChoice
from ntrf_jax.losses import Loss, loss_for
from ntrf_jax.memory import available_bytes
from ntrf_jax.models.base import Derivative, Model
from ntrf_jax.models.given import given_model
from ntrf_jax.models.network import ParamsLike, check_network, layer_factors
from ntrf_jax.models.paper import PaperNetwork
from ntrf_jax.models.rows import as_array
from ntrf_jax.precision import float64, float64_copy
from ntrf_jax.progress import Progress, silent
from ntrf_jax.pytrees import row_count
from ntrf_jax.solve.routes import GroupSizes, choose_group_route


class NtrfBound(NamedTuple):
    """Theorem 3.3's terms. Each array has one row per radius, in the order given.

    Attributes:
        lower: a proven lower bound on inf (4/n) Σ ℓ over the class.
        upper: that loss for a function in the class.
        certified: whether upper - lower ≤ max(1e-4 · lower, 1e-6). The bracket holds either way.
        radii: the radii R.
        radius_term: L·R/√n, the theorem's second term without its constant. None for a model.
        step_size: the theorem's η = R/(m√n) at κ = 1. None for a model.
        weights: the change that gives `upper` at each radius, for `ntrf_forward`; or None.
        route: "dense" if the groups' kernels were stored, else "matrix_free".
        groups: the names of the balls, which the next three have a column for.
        distances: how far each group moves, in the unit of R.
        slopes: about how much the loss would fall per unit of more radius for that group alone.
        binding: whether the ball holds the group back: it ends within 10% of the surface, with a
            slope that counts at the certified accuracy, or its slope has not even halved.
    """

    lower: np.ndarray
    upper: np.ndarray
    certified: np.ndarray
    radii: np.ndarray
    radius_term: np.ndarray | None
    step_size: np.ndarray | None
    weights: list[Any] | None
    route: str
    groups: tuple[str, ...]
    distances: np.ndarray
    slopes: np.ndarray
    binding: np.ndarray


def ntrf_bound(
    params: Model | ParamsLike,
    x: Any,
    y: ArrayLike,
    radii: ArrayLike,
    *,
    layers: Sequence[int | str] | None = None,
    return_weights: bool | None = None,
    solver: Literal["newton", "sgd"] = "newton",
    max_steps: int = 200,
    epochs: int = 12,
    batch_size: int = 128,
    seed: int = 0,
    route: Literal["auto", "dense", "matrix_free"] = "auto",
    progress: Progress = silent,
) -> NtrfBound:
    """Bracket inf (4/n) Σ ℓ over the NTRF class, in float64, for each radius.

    The class is f_W(x) + ⟨∇f_W(x), Δ⟩ with ‖Δ_g‖ ≤ R in each of a model's groups, or ≤ R/√m in each
    layer of the paper's network. ℓ is the logistic loss for one output, and softmax cross-entropy
    for more. The theorem's other terms have unspecified constants, so this guarantees nothing.

    Args:
        params: a model from `as_model`, or the weights of the paper's network.
        x: the model's rows, or unit rows for the paper's network.
        y: labels ±1 for one output, or 0 … k - 1 for k outputs; shape (n,).
        radii: one or more R ≥ 0, in any order.
        layers: the groups that may move, by name or index, such as [-1]. By default, all.
        return_weights: also return each minimizing Δ. By default a model's are returned.
        solver: "newton" closes the gap, and warns if it cannot. "sgd" is the paper's projected
            SGD for its own network, whose bracket is true but wide.
        max_steps: Newton steps allowed per radius.
        epochs: passes per radius, for "sgd".
        batch_size: for "sgd".
        seed: the order of the examples, for "sgd".
        route: whether to store the groups' kernels. "auto" takes the faster route that fits.
        progress: called as progress(stage, done, total).
    """
    check_choice(solver, "solver", ("newton", "sgd"))
    check_choice(route, "route", ("auto", "dense", "matrix_free"))
    check_count(max_steps, "max_steps", 0)
    check_count(epochs, "epochs")
    check_count(batch_size, "batch_size")
    ignored = {"epochs": (epochs, 12), "batch_size": (batch_size, 128), "seed": (seed, 0)}
    if solver == "sgd":
        ignored = {"max_steps": (max_steps, 200), "route": (route, "auto")}
    for sentence in unused_options(f"solver={solver!r}", **ignored):
        warnings.warn(sentence, stacklevel=2)
    model, radii = given_model(params), nonnegative_values(radii, "radii")
    is_paper = isinstance(model, PaperNetwork)
    if solver == "sgd" and not is_paper:
        raise ValueError('solver="sgd" is for the paper\'s network. Leave it out for a model.')
    with_weights = not is_paper if return_weights is None else return_weights
    free, (path, position) = _free_groups(layers, model), np.unique(radii, return_inverse=True)
    with float64():
        model, rows = _checked(model, x)
        derivative, n = model.derivative(rows, least=np.float64), row_count(rows)
        derivative.check_logits()
        loss = loss_for(derivative.output_count)
        labels = loss.labels(as_array(y), n)
        taken = choose_group_route(
            _sizes(model, derivative, loss),
            n,
            route if solver == "newton" else "matrix_free",
            with_weights * len(path),
        )
        progress("outputs", 0, 1)
        features = plain = RecomputedFeatures(model, rows, labels, loss, available_bytes() / 3)
        if taken == "dense":
            features = StoredFeatures(plain, progress)
        else:
            plain.start()
        first_slopes = _first_slopes(features, model)
        if solver == "newton":
            results = map(NewtonPath(features, free, max_steps).solve, path)
        else:
            results = _sgd_path(plain, free, path, epochs, batch_size, seed)
        found, deltas = [], []
        progress("radii", 0, len(path))
        for result in results:
            lower, upper, change, slopes = result
            found.append((lower, upper, result.is_closed(n), change.norms, slopes))
            if with_weights:
                arrays = [np.asarray(w) / model.scale for w in features.weights(change)]
                deltas.append(model.as_tree(arrays, change=True))
            progress("radii", len(found), len(path))
    lower, upper, certified, distances, slopes = (
        np.array(a)[position] for a in zip(*found, strict=True)
    )
    if solver == "newton" and not certified.all():
        warnings.warn(
            f"ntrf_bound could not close the gap at R = {radii[~certified].tolist()}. "
            "The lower and upper values there still bracket the infimum.",
            RuntimeWarning,
            stacklevel=2,
        )
    allowed = np.array([allowed_gap(value, n) for value in upper])[:, None]
    presses = (distances >= 0.9 * radii[:, None]) & (slopes * radii[:, None] > allowed)
    return NtrfBound(
        lower=4 * lower / n,
        upper=4 * upper / n,
        certified=certified,
        radii=radii,
        radius_term=len(model.groups) * radii / n**0.5 if is_paper else None,
        step_size=radii / (model.scale**2 * n**0.5) if is_paper else None,
        weights=[deltas[i] for i in position] if with_weights else None,
        route=taken,
        groups=model.groups,
        distances=distances,
        slopes=4 * slopes / n,
        # At a radius too small to change the certified digits, nothing needs to move.
        binding=free & (presses | (slopes > first_slopes / 2)),
    )


def _free_groups(layers: Sequence[int | str] | None, model: Model) -> np.ndarray:
    names = model.groups
    free = np.full(len(names), layers is None)
    for layer in np.array([] if layers is None else layers, object).ravel().tolist():
        if layer not in names and not (
            isinstance(layer, Integral) and -len(free) <= int(layer) < len(free)
        ):
            raise ValueError(
                f"layers must list indices or names of the {len(names)} groups "
                f"({name_some(names)}); got {layer!r}."
            )
        free[names.index(layer) if layer in names else layer] = True
    return free


def _checked(model: Model, x: Any) -> tuple[Model, Any]:
    """Return the model and its rows, both ready for float64."""
    if not isinstance(model, PaperNetwork):
        return model, ModelChoice(model).rows(x)
    rows, weights = unit_rows(x), list(map(np.asarray, model.params))
    check_network(weights, rows.shape)
    for layer, w in enumerate(weights):
        if not np.isfinite(w).all():
            raise ValueError(f"params[{layer}] has NaN or infinite values.")
    return PaperNetwork(tuple(map(float64_copy, weights))), rows


def _first_slopes(features: Features, model: Model) -> np.ndarray:
    """Return the norm of each group's gradient before any change. It must be finite."""
    slopes = features.dual(Loss.chances(features.offset)).change.norms
    if broken := [model.groups[g] for g in np.flatnonzero(~np.isfinite(slopes))]:
        raise ValueError(
            f"The model's gradient is not finite in {name_some(broken)}. Look for a root, a norm "
            "or a logarithm of zero, as in a row of zeros."
        )
    return slopes


def _sizes(model: Model, derivative: Derivative, loss: Loss) -> GroupSizes:
    blocks = derivative.row_bytes(loss.rivals, paired=loss.rivals > 1)
    weights = sum(int(np.prod(w.shape)) for w in model.trainable)
    return GroupSizes(
        weights, len(model.groups), loss.rivals, blocks // 8, derivative.linear_bytes // 8
    )


def _sgd_path(
    features: RecomputedFeatures,
    free: np.ndarray,
    path: np.ndarray,
    epochs: int,
    batch_size: int,
    seed: int,
) -> Iterator[Certificate]:
    from ntrf_jax.bounds.theorem.projected_sgd import projected_sgd  # optax is slow to import

    model, labels = features.model, features.labels
    narrow = [np.asarray(a, np.float32) for a in (features.x, *model.trainable)]
    factors = layer_factors(narrow[1:], narrow[0])
    features.use_float64()
    for radius in path:
        delta = projected_sgd(
            factors, labels, radius, free=free, epochs=epochs, batch_size=batch_size, seed=seed
        )
        change = Weights(features, list(delta)).scaled(model.scale)
        chances = Loss.chances(features.offset + change.margins)
        yield certify(features, radius * free, change, chances, 0)
