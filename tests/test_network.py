import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracles import assert_trees_close, jacobians, linearized, network, sphere

import ntrf_jax as ntrf

KEY = jax.random.key(0)


def test_initial_variances_are_the_papers():
    params = ntrf.init_params(KEY, 50, 400, 3)
    np.testing.assert_allclose([400 * np.var(w) for w in params], [2, 2, 1], rtol=0.15)


def test_a_key_gives_one_network_under_either_flag():
    with jax.enable_x64(True):
        wide = ntrf.init_params(KEY, 4, 8, 3, dtype=jnp.float64)
    assert_trees_close(wide, ntrf.init_params(KEY, 4, 8, 3), 0)


@pytest.mark.parametrize("depth", [2, 4])
def test_model_and_factors_match_autodiff(x64, depth):
    params, delta = (ntrf.init_params(jax.random.key(s), 4, 8, depth, dtype=float) for s in (0, 1))
    x, moved = sphere(0, 7, 4), tuple(map(jnp.add, params, delta))
    np.testing.assert_allclose(ntrf.forward(params, x), [network(params, r) for r in x], atol=1e-13)
    expected = jax.vmap(linearized(params), (None, 0))(moved, x)
    np.testing.assert_allclose(ntrf.ntrf_forward(params, delta, x), expected, atol=1e-12)
    factors = ntrf.layer_factors(params, x)
    for h, b, jacobian in zip(factors.inputs, factors.backward, jacobians(params, x), strict=True):
        outer = 8**0.5 * np.einsum("ni,nj->nij", b, h)
        np.testing.assert_allclose(outer.reshape(7, -1), jacobian, atol=1e-13)
    gradient = jax.grad(lambda d: ntrf.ntrf_forward(params, d, x).sum())(delta)
    assert_trees_close(gradient, jax.grad(lambda p: ntrf.forward(p, x).sum())(params), 1e-12)


def test_vmap_over_keys_equals_a_loop():
    x, keys = sphere(0, 7, 4), jax.random.split(KEY, 3)

    def outputs(key):
        return ntrf.forward(ntrf.init_params(key, 4, 8, 3), x)

    np.testing.assert_allclose(jax.vmap(outputs)(keys), [outputs(k) for k in keys], atol=1e-6)


def test_projection_treats_each_layer_alone():
    delta = jnp.full((4, 3), 10.0), jnp.zeros((4, 4)), jnp.full((1, 4), 0.1)
    inside = ntrf.project(delta, 6.0)
    np.testing.assert_allclose([np.linalg.norm(w) for w in inside], [3, 0, 0.2], rtol=1e-6)
    for radius in (0.0, 6.0):
        gradient = jax.grad(lambda d, r: sum(map(jnp.sum, ntrf.project(d, r))))(delta, radius)
        assert all(np.isfinite(g).all() for g in gradient)


def test_nan_never_counts_as_correct():
    assert ntrf.error_rate(np.array([1, np.nan, 0, np.inf])) == 0.75


def test_mismatched_shapes_are_named():
    params = ntrf.init_params(KEY, 4, 8, 3)
    with pytest.raises(ValueError, match="x has 5 features"):
        ntrf.forward(params, np.ones((2, 5)))
    with pytest.raises(ValueError, match="delta must have the shapes"):
        ntrf.ntrf_forward(params, params[:2], np.ones((2, 4)))
    with pytest.raises(ValueError, match="depth"):
        ntrf.init_params(KEY, 4, 8, 1)
    with pytest.raises(MemoryError, match="GB"):
        ntrf.init_params(KEY, 4, 10**7, 3)


def test_constant_weights_under_jit_are_not_miscompiled():
    x, params = sphere(0, 60, 256), ntrf.init_params(KEY, 256, 256, 3)
    unmoved = jax.jit(lambda p, x: ntrf.ntrf_forward(p, tuple(map(jnp.zeros_like, p)), x))
    np.testing.assert_allclose(unmoved(params, x), ntrf.forward(params, x), atol=1e-5)

    def constant(x):
        return ntrf.forward((jnp.ones((256, 256)), params[-1]), x)

    np.testing.assert_allclose(jax.jit(constant)(x), constant(x), atol=1e-3)
    run = ntrf.ntrf_sgd(KEY, params, x, np.ones(60), step_size=0.0)
    np.testing.assert_allclose(run.margins, ntrf.forward(params, x), atol=1e-5)
