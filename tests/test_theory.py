import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracles import coin_flips, jacobians, linearized, network, sgd_loop, sphere

import ntrf_jax as ntrf
from ntrf_jax.linalg.lanczos import spectral_norm
from ntrf_jax.theory import lemmas
from ntrf_jax.theory.random_features import (
    embed_random_features,
    random_feature_forward,
    random_features,
)
from ntrf_jax.theory.separable import sample_separable, separating_construction, target_function

X, Y = sphere(0, 6, 5), coin_flips(0, 6)


@pytest.fixture
def pair(x64):
    params, noise = (ntrf.init_params(jax.random.key(s), 5, 12, 3, dtype=float) for s in (0, 1))
    return params, tuple(w + 0.5 * d for w, d in zip(params, noise, strict=True))


def loss(params, row, label):
    return jnp.logaddexp(0, -label * network(params, row))


@jax.jit
def defect(params, moved, row, label):
    delta = ntrf.displacement(params, moved)
    return sum(jax.jvp(lambda p: loss(p, row, label), (params,), (delta,))) - loss(
        moved, row, label
    )


def test_lemmas_4_1_to_4_4(pair):
    params, moved = pair
    errors = [abs(network(moved, row) - linearized(params)(moved, row)) for row in X]
    np.testing.assert_allclose(lemmas.linearization_error(*pair, X), errors, atol=1e-12)
    defects = [defect(*pair, row, label) for row, label in zip(X, Y, strict=True)]
    np.testing.assert_allclose(lemmas.convexity_defect(*pair, X, Y), defects, atol=1e-12)
    iterates, margins = sgd_loop(network, params, X, Y, 0.1)
    regret = np.logaddexp(0, -margins).sum() - sum(map(loss, [moved] * 6, X, Y))
    largest = max(0, *map(defect, iterates, [moved] * 6, X, Y))
    np.testing.assert_allclose(
        lemmas.cumulative_regret(*pair, X, Y, step_size=0.1), [regret, largest], atol=1e-12
    )
    assert lemmas.largest_output(params, X) == pytest.approx(
        max(abs(network(params, r)) for r in X)
    )
    distance = sum(np.linalg.norm(w, 2) for w in ntrf.displacement(*pair)[:-1])
    assert lemmas.spectral_distance(*pair) == pytest.approx(distance)


def test_appendix_lemmas_against_explicit_matrices(pair):
    def parts(params):
        w1, w2, w3 = map(np.asarray, params)
        on1 = w1 @ X[0] > 0
        first = on1[:, None] * w1
        on2 = w2 @ first @ X[0] > 0
        second = on2[:, None] * w2
        chains = [second @ first, second]
        return (
            [first @ X[0], chains[0] @ X[0]],
            chains,
            [w3[0] @ c for c in chains],
            np.array([on1, on2]),
        )

    (hidden, chains, backward, on), (_, _, backward_moved, on_moved) = map(parts, pair)
    for actual, expected in (
        (lemmas.hidden_norms(pair[0], X), hidden),
        (jax.jit(lemmas.chain_norms)(pair[0], X), chains),
        (lemmas.backward_norms(pair[0], X), backward),
        (lemmas.backward_change(*pair, X), map(np.subtract, backward, backward_moved)),
        (lemmas.gradient_norms(pair[0], X), [j[0] for j in jacobians(pair[0], X)]),
        (lemmas.gradient_norms(pair[0], X, Y), map(np.ravel, jax.grad(loss)(pair[0], X[0], Y[0]))),
    ):
        np.testing.assert_allclose(actual[0], [np.linalg.norm(a, 2) for a in expected], rtol=1e-9)
    np.testing.assert_array_equal(
        lemmas.activation_changes(*pair, X)[0], (on != on_moved).sum(axis=1)
    )


@pytest.mark.parametrize("rank", [0, 1, 400])
def test_spectral_norm_of_a_large_matrix(rank):
    random = np.random.default_rng(0)
    matrix = jnp.asarray(random.normal(size=(400, rank)) @ random.normal(size=(rank, 400)))
    assert spectral_norm(matrix.dot, 400, np.float32) == pytest.approx(
        np.linalg.norm(matrix, 2), rel=1e-3
    )


@pytest.mark.parametrize("target", ["linear", "nonlinear"])
def test_targets_match_monte_carlo_and_samples_keep_the_margin(target):
    u = np.random.default_rng(0).normal(size=(500_000, 5))
    weights = np.sign(u[:, 0] if target == "linear" else u[:, 0] * u[:, 1])
    np.testing.assert_allclose(
        target_function(X, target), weights @ np.maximum(u @ X.T, 0) / len(u), atol=3e-3
    )
    x, y = sample_separable(0, 200, 5, 0.05, target)
    assert (y * target_function(x, target)).min() >= 0.05
    with pytest.raises(ValueError, match="Almost no points"):
        sample_separable(0, 200, 5, 0.5, target)


def test_corollary_a2_keeps_its_promises(x64):
    x, y = sample_separable(0, 100, 5, 0.05, "nonlinear")
    params = ntrf.init_params(jax.random.key(0), 5, 256, 3)
    built = separating_construction(params, x, y, 0.05)
    losses = ntrf.logistic_loss(y * ntrf.ntrf_forward(params, built.delta, x))
    assert losses.max() == pytest.approx(built.largest_loss)
    assert built.largest_loss <= 0.1
    assert built.margin >= 0.05 / 8
    assert np.linalg.norm(built.delta[-1]) == pytest.approx(built.radius / 16)


@pytest.mark.parametrize("kind", ["cube", "sphere"])
def test_lemma_a3_embeds_random_features(kind):
    first = random_features(jax.random.key(0), 5, 50, kind)
    assert np.linalg.norm(first, axis=1).max() <= 1 + 1e-6
    start, top = jax.random.normal(jax.random.key(1), (2, 1, 50)) / 50
    params, delta, radius = embed_random_features(first, start, top)
    expected = np.maximum(X @ np.asarray(first).T, 0) @ np.asarray(top[0])
    np.testing.assert_allclose(random_feature_forward(first, top, X), expected, atol=1e-6)
    np.testing.assert_allclose(ntrf.ntrf_forward(params, delta, X), expected, atol=1e-6)
    assert np.linalg.norm(delta[1]) <= radius / 50**0.5
    assert not delta[0].any()
