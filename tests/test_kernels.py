import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracles import jacobians, recursion, sphere

import ntrf_jax as ntrf
from ntrf_jax.kernels import host_layers
from ntrf_jax.linalg.operator import whole_matrix
from ntrf_jax.linalg.tiling import assemble


@pytest.mark.parametrize("depth", [2, 5, 20, 100])
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-10), (np.float32, 1e-5)])
def test_analytic_kernels_match_the_recursion(x64, depth, dtype, tolerance):
    angles = np.linspace(0.1, np.pi - 0.1, 300)
    x1, x2 = np.c_[np.cos(angles), np.sin(angles)].astype(dtype), np.array([[3, 0]], dtype)
    ntk, nngp = recursion(x1, x2, depth)
    actual = ntrf.analytic_ntk(x1, x2, depth=depth)
    assert actual.dtype == dtype
    np.testing.assert_allclose(actual, ntk, atol=3 * tolerance * (depth + 1) / 2, rtol=0)
    np.testing.assert_allclose(
        ntrf.analytic_nngp(x1, x2, depth=depth), nngp, atol=3 * tolerance, rtol=0
    )


@pytest.mark.parametrize("n", [1, 37, 1031])
def test_symmetry_and_diagonal_are_exact(n):
    x = sphere(n, n, 20)
    kernel = np.asarray(ntrf.analytic_ntk(x, depth=5))
    np.testing.assert_array_equal(kernel, kernel.T)
    np.testing.assert_array_equal(np.diag(kernel), 3)
    np.testing.assert_allclose(kernel[-9:], recursion(x[-9:], x, 5)[0], atol=3e-5)


@pytest.mark.parametrize("largest", [1, 2, 5, 8])
def test_tiles_cover_any_shape(largest):
    random = np.random.default_rng(largest)
    a, b = (jnp.asarray(random.integers(-9, 9, (2 * random.integers(5, 15), 2))) for _ in range(2))
    np.testing.assert_array_equal(assemble(lambda p, q: p @ q.T, a, b, largest=largest), a @ b.T)
    np.testing.assert_array_equal(assemble(lambda p, q: p @ q.T, a, largest=largest), a @ a.T)


@pytest.mark.parametrize("n", [6, 11, 16, 23])
def test_overlapping_tiles_keep_symmetry_and_the_diagonal_whatever_the_rounding(n):
    rows = jnp.arange(n)
    kernel = assemble(lambda p, q: p[:, None] - 3 * q[None], rows, diagonal=lambda p: p, largest=5)
    np.testing.assert_array_equal(kernel, kernel.T)
    np.testing.assert_array_equal(np.diag(kernel), rows)


def test_zero_tiny_and_nan_rows():
    x = np.array([[0, 0], [1e-25, 0], [1e15, 0], [np.nan, 1]], np.float32)
    kernel = np.asarray(ntrf.analytic_ntk(x, depth=5))
    np.testing.assert_array_equal(kernel[0, :3], 0)
    np.testing.assert_allclose(kernel[1, 2], 3e-10, rtol=1e-5)
    assert np.isnan(kernel[3, 1:]).all()


def test_input_gradients_are_right_and_finite(x64):
    x = sphere(0, 520, 3) * 2
    weights, direction = sphere(1, 520, 520), sphere(2, 520, 3)

    def total(x):
        return jnp.sum(weights * ntrf.analytic_ntk(x, depth=3))

    difference = (total(x + 1e-6 * direction) - total(x - 1e-6 * direction)) / 2e-6
    np.testing.assert_allclose(np.sum(jax.grad(total)(x) * direction), difference, rtol=1e-6)
    x[1], x[2], x[3] = x[0], -x[0], 0
    assert np.isfinite(jax.grad(total)(x)).all()


def test_first_use_of_a_depth_may_be_under_jit_and_vmap():
    x = sphere(0, 12, 4).reshape(2, 6, 4)
    actual = jax.jit(jax.vmap(lambda rows: ntrf.analytic_ntk(rows, depth=9)))(x)
    np.testing.assert_allclose(actual, [recursion(rows, rows, 9)[0] for rows in x], atol=5e-5)


@pytest.mark.parametrize("kernel", [ntrf.analytic_ntk, ntrf.analytic_nngp])
@pytest.mark.parametrize("depth", [2, 5])
def test_table_equals_neural_tangents(x64, kernel, depth):
    x1, x2 = sphere(0, 9, 6), 2 * sphere(1, 4, 6)
    direct = kernel(x1, x2, depth=depth, method="neural_tangents")
    np.testing.assert_allclose(kernel(x1, x2, depth=depth), direct, atol=1e-10)


@pytest.mark.parametrize(("n1", "n2"), [(9, 4), (523, None)])
def test_empirical_routes_equal_autodiff(x64, n1, n2):
    params = ntrf.init_params(jax.random.key(0), 5, 16, 3, dtype=float)
    x1, x2 = sphere(0, n1, 5), n2 and sphere(1, n2, 5)
    pairs = zip(jacobians(params, x1), jacobians(params, x1 if x2 is None else x2), strict=True)
    layers = np.array([a @ b.T / 16 for a, b in pairs])
    np.testing.assert_allclose(ntrf.layer_ntks(params, x1, x2), layers, atol=1e-12)
    for method in ("factors", "neural_tangents"):
        actual = ntrf.empirical_ntk(params, x1, x2, method=method)
        np.testing.assert_allclose(actual, layers.sum(axis=0), atol=1e-12)


@pytest.mark.slow
def test_empirical_kernel_tends_to_the_analytic_one():
    x, keys = sphere(0, 6, 5), jax.random.split(jax.random.key(0), 24)
    kernels = jax.lax.map(lambda k: ntrf.empirical_ntk(ntrf.init_params(k, 5, 1024, 3), x), keys)
    np.testing.assert_allclose(kernels.mean(axis=0), ntrf.analytic_ntk(x, depth=3), atol=0.12)


def test_bad_shapes_and_sizes_are_refused():
    x = np.ones((3, 2))
    with pytest.raises(ValueError, match="depth"):
        ntrf.analytic_ntk(x, depth=1)
    with pytest.raises(ValueError, match="same features"):
        ntrf.analytic_ntk(x, x.T, depth=2)
    with pytest.raises(ValueError, match="no rows"):
        ntrf.analytic_ntk(x[:0], depth=2)
    with pytest.raises(MemoryError, match=r"needs 16,000\.00 GB"):
        ntrf.analytic_ntk(np.ones((2 * 10**6, 2)), depth=2)


def close_pairs(seed, n, d):
    """Rows and their partners: equal, scaled or opposite, then moved by 1e-8 up to 1."""
    random = np.random.default_rng(seed)
    x = random.random((n, d)) - (d < 9) / 2
    moved = x + np.r_[0, np.geomspace(1e-8, 1, n - 1)][:, None] * random.normal(size=(n, d))
    return np.float32(x), np.float32(moved * random.choice([1, -1, 3], (n, 1)))


@pytest.mark.parametrize("depth", [5, 100])
@pytest.mark.parametrize("rows", ["tiny", "scattered", "crowded"])
def test_float32_keeps_its_digits_for_close_and_opposite_rows(depth, rows):
    x1, x2 = close_pairs(depth, *((50, 2) if rows == "tiny" else (50, 300)))
    if rows == "scattered":
        x2[:3], x2[-1] = x1[7], -x1[7]  # several partners of one row
    if rows == "crowded":
        x1, x2 = x1 + 100, x2 + 100
    norms = np.outer(*(np.linalg.norm(x, axis=1) for x in (x1, x2))) * (depth + 1) / 2
    error = ntrf.analytic_ntk(x1, x2, depth=depth) - recursion(x1, x2, depth)[0]
    assert np.abs(error / norms).max() < 1e-5


@pytest.mark.parametrize("depth", [5, 100])
def test_float32_gradients_for_rows_that_nearly_coincide(depth):
    x1 = np.float32(sphere(0, 6, 20))
    x2, step = np.float32(x1 + 1e-4 * sphere(1, 6, 20)), 1e-8 * np.eye(20)
    found = jax.grad(lambda x: jnp.trace(ntrf.analytic_ntk(x, x2, depth=depth)))(x1)
    for row, other, gradient in zip(x1, x2, found, strict=True):
        up, down = (recursion(row + s, other[None], depth)[0][:, 0] for s in (step, -step))
        assert np.linalg.norm(gradient - (up - down) / 2e-8) < 0.01 * np.linalg.norm(gradient)


def test_the_float32_kernel_of_a_circle_is_positive_to_rounding():
    kernel = np.float64(ntrf.analytic_ntk(np.float32(sphere(0, 1000, 2)), depth=5))
    assert np.linalg.eigvalsh(kernel)[0] > -3e-5


def test_large_integers_do_not_wrap_round():
    x = np.array([[2**40, 1], [3, -(2**33)]])
    expected = ntrf.analytic_ntk(np.float32(x), depth=3)
    for form in (x, x.tolist()):
        np.testing.assert_array_equal(ntrf.analytic_ntk(form, depth=3), expected)
    params = ntrf.init_params(jax.random.key(0), 2, 8, 2)
    for function in (ntrf.forward, ntrf.empirical_ntk):
        np.testing.assert_array_equal(function(params, x), function(params, np.float32(x)))


def test_second_derivatives_are_right(x64):
    x, others, step = sphere(0, 1, 3)[0], sphere(1, 4, 3), 1e-6 * np.eye(3)
    gradient = jax.jit(jax.grad(lambda x: ntrf.analytic_ntk(x[None], others, depth=3).sum()))
    differences = [(gradient(x + s) - gradient(x - s)) / 2e-6 for s in step]
    np.testing.assert_allclose(jax.jacrev(gradient)(x), differences, atol=1e-6)


@pytest.mark.parametrize(("n", "depth"), [(1, 2), (37, 4)])
def test_layer_kernels_by_blas_equal_those_by_xla(x64, monkeypatch, n, depth):
    monkeypatch.setattr(host_layers, "_LARGEST_TILE", 16)
    params, x = ntrf.init_params(jax.random.key(0), 5, 12, depth, dtype=float), sphere(0, n, 5)
    outputs, kernels = host_layers.layer_kernels(jax.device_get(params), x, lambda *_: None)
    np.testing.assert_allclose(outputs, ntrf.forward(params, x), atol=1e-13)
    found = [whole_matrix(kernel)[:n, :n] for kernel in kernels]
    np.testing.assert_allclose(found, ntrf.layer_ntks(params, x), atol=1e-13)
