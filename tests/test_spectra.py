import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracles import sphere
from scipy.linalg import svdvals
from zoo import normal

import ntrf_jax as ntrf
from ntrf_jax.learning import spectra


def assert_eigenpairs(found, matrix, tolerance=1e-4):
    expected, k = np.linalg.eigvalsh(matrix)[::-1], len(found.values)
    floor = 1e-12 * expected[0]
    np.testing.assert_allclose(found.values, expected[:k], rtol=tolerance, atol=floor)
    residuals = np.linalg.norm(matrix @ found.vectors - found.vectors * found.values, axis=0)
    assert (residuals <= 1.1 * tolerance * expected[:k] + floor).all()
    np.testing.assert_allclose(found.vectors.T @ found.vectors, np.eye(k), atol=1e-8)
    assert found.trace == pytest.approx(np.trace(matrix), rel=1e-6)


@pytest.mark.parametrize("route", ["dense", "cached", "matrix_free"])
def test_the_repeated_eigenvalues_of_a_circle_are_all_found(route, monkeypatch):
    n = 300 if route == "dense" else 700
    if route == "matrix_free":
        monkeypatch.setattr(spectra, "available_bytes", lambda: 5e6)
    angles = 2 * np.pi * np.arange(n) / n
    x = np.c_[np.cos(angles), np.sin(angles)]
    found = ntrf.spectrum(x, np.cos(angles) + 2 * np.sin(2 * angles), k=9, depth=3)
    with jax.enable_x64(True):
        assert_eigenpairs(found, np.asarray(ntrf.analytic_ntk(x, depth=3)))
    assert found.route == route
    # The eigenvectors are the Fourier modes, in pairs.
    pairs = found.shares[1:].reshape(-1, 2).sum(axis=1)
    np.testing.assert_allclose(pairs, [0.2, 0.8, 0, 0], atol=1e-4)


@pytest.mark.parametrize(
    ("d", "width", "memory", "route"),
    [(1, 2, 1e9, "matrix_free"), (30, 20, 1e9, "cached"), (1000, 3, 1.1e7, "cached")],
)
def test_a_models_spectrum_is_that_of_its_explicit_features(d, width, memory, route, monkeypatch):
    def network(p, x):
        return jnp.tanh(jax.nn.relu(x @ p[0] / d**0.5) @ p[1]) @ p[2]

    monkeypatch.setattr(spectra, "available_bytes", lambda: memory)
    x, params = normal(900, d), [normal(d, width), normal(width, width) / 4, normal(width, 3)]
    found = ntrf.spectrum(x, k=4, kernel=ntrf.as_model(network, params), tolerance=1e-3)
    with jax.enable_x64(True):
        wide = jax.tree.map(lambda array: array.astype(float), (params, x))
        jacobians = jax.jit(jax.vmap(jax.jacrev(network), (None, 0)))(*wide)
    features = np.hstack([np.reshape(j, (len(x), -1)) for j in jacobians])
    assert_eigenpairs(found, features @ features.T / 3, 1e-3)
    assert found.route == route


def test_small_eigenvalues_of_a_float32_model_are_right_too():
    x = normal(600, 6) * np.float32(0.03) ** np.arange(6, dtype=np.float32)[None]
    found = ntrf.spectrum(x, k=4, kernel=ntrf.as_model(lambda w, x: x @ w, normal(6)))
    np.testing.assert_allclose(found.values, svdvals(x.astype(float))[:4] ** 2, rtol=1e-4)


@pytest.mark.parametrize("rank", [0, 3, 20, 30, 600])
def test_any_rank_and_a_flat_spectrum_converge(rank):
    features = np.random.default_rng(rank).normal(size=(600, rank))
    matrix = features @ features.T
    assert_eigenpairs(
        ntrf.spectrum(matrix, k=10, kernel="precomputed", tolerance=1e-7), matrix, 1e-7
    )


@pytest.mark.parametrize("centred", [False, True])
def test_alignment_is_the_cosine_of_the_matrices(centred):
    n = 1100
    kernels = np.stack([(1 + (x := sphere(seed, n, 4)) @ x.T) ** 2 for seed in range(2)])
    classes = sphere(0, n, 4)[:, :3].argmax(axis=1)
    centring = np.eye(n) - centred / n

    def cosine(a, b):
        a, b = centring @ a @ centring, centring @ b @ centring
        return np.vdot(a, b) / np.linalg.norm(a) / np.linalg.norm(b)

    signs, simplex, real = np.where(classes, 1, -1), np.eye(3)[classes] - 1 / 3, 5 + x[:, :2]
    for b, matrix in [
        (kernels[1], kernels[1]),
        (classes > 0, np.outer(signs, signs)),
        (np.array(["a", "b", "c"])[classes], simplex @ simplex.T),
        (real, real @ real.T),
    ]:
        expected = [cosine(kernel, matrix) for kernel in kernels]
        found = ntrf.alignment(1e-200 * kernels, b, centred=centred)
        np.testing.assert_allclose(found, expected, atol=1e-12)
    assert np.isnan(ntrf.alignment(np.full((3, 3), 0.1 * centred), [0, 1, 1], centred=centred))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ntrf.alignment(np.tri(3), [0, 1, 1]), "symmetric"),
        (lambda: ntrf.alignment(np.eye(3), [0, 1]), "3 rows"),
        (lambda: ntrf.alignment(np.eye(3), [0, None, 1]), "missing.*1"),
        (lambda: ntrf.alignment(np.diag([1, np.nan]), np.eye(2)), "not finite.*1"),
        (lambda: ntrf.spectrum(np.eye(3), k=4, depth=2), "at most"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
