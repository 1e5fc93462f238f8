import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from oracles import least_model_loss, weight_jacobians
from zoo import ZOO, normal

import ntrf_jax as ntrf

RADII = [0, 1e-7, 0.01, 0.3, 3, 30, 1000]


def network(p, x):
    """No unit of `dead` is ever on, and `unused` is not read."""
    hidden = jnp.tanh(x @ p["first"]) + jax.nn.relu(-(jnp.abs(x) @ jnp.abs(p["dead"])))
    return hidden @ p["last"]


def hard_case(k, seed):
    """Copies with one label and with two, a class of one row, and one of none."""
    shapes = {"dead": (3, 5), "first": (3, 5), "last": (5, k), "unused": (2,)}
    params = {name: normal(*shape, seed=seed) for name, shape in shapes.items()}
    x, y = normal(24, 3, seed=seed), np.random.default_rng(seed).integers(2, size=24)
    x[1], y[1], x[3], y[3] = x[0], y[0], x[2], 1 - y[2]
    if k > 2:
        y[-1] = k - 1
    return params, x, y if k > 1 else 2 * y - 1


def by_convex_solver(apply_fn, params, x, y, radius):
    """`params` is a dict of the groups."""
    with jax.enable_x64(True):
        params, x = jax.tree.map(lambda array: np.asarray(array, float), (params, x))
        outputs, found = np.asarray(apply_fn(params, x)), weight_jacobians(apply_fn, params, x)
    groups = [np.concatenate(jax.tree.leaves(group), axis=-1) for group in found.values()]
    return least_model_loss(outputs, groups, y, radius)


@pytest.mark.parametrize("route", ["dense", "matrix_free"])
@pytest.mark.parametrize("k", [1, 2, 4])
@pytest.mark.slow
def test_the_term_is_a_convex_solvers_and_its_weights_attain_it(k, route):
    for seed in range(2):
        params, x, y = hard_case(k, seed)
        model = ntrf.as_model(network, params)
        found = ntrf.ntrf_bound(model, x, y, RADII, route=route)
        assert found.certified.all()
        assert (found.route, found.groups) == (route, tuple(params))
        assert found.radius_term is found.step_size is None
        for i, radius in enumerate(RADII):
            expected, prices = by_convex_solver(network, params, x, y, radius)
            assert found.lower[i] - 2e-6 <= expected <= found.upper[i] + 2e-6
            norms = [np.linalg.norm(w) for w in found.weights[i].values()]
            np.testing.assert_allclose(norms, found.distances[i], atol=1e-6 * radius)
            assert max(norms) <= radius * (1 + 1e-12)
            with jax.enable_x64(True):
                logits = ntrf.ntrf_forward(model, found.weights[i], x.astype(float))
                if k == 1:
                    losses = ntrf.logistic_loss(y * logits)
                else:
                    losses = optax.softmax_cross_entropy_with_integer_labels(logits, y)
                assert 4 * float(losses.mean()) == pytest.approx(found.upper[i], rel=1e-7)
            if radius < 1:
                assert found.binding[i].tolist() == [False, True, True, False]
            if radius > 1e-3:
                assert not found.binding[i, [0, 3]].any()
                assert found.binding[i, prices * radius > 1e-3 * expected + 1e-5].all()
                np.testing.assert_allclose(found.slopes[i], prices, rtol=0.1, atol=1e-3)


@pytest.mark.slow
def test_a_cnn_with_some_layers_fixed():
    apply_fn, variables, x, _ = ZOO["cnn"]()
    y, params = np.array([0, 1, 1, 0, 1]), variables["params"]
    model = ntrf.as_model(apply_fn, variables)
    with jax.numpy_rank_promotion("allow"):
        found = ntrf.ntrf_bound(model, x, y, 0.5, layers=["Conv_0", -1])
        moving = {name: params[name] for name in ("Conv_0", "Dense_0")}
        expected = by_convex_solver(
            lambda p, x: apply_fn({"params": params | p}, x), moving, x, y, 0.5
        )[0]
    assert found.upper[0] == pytest.approx(expected, rel=1e-4)
    assert found.binding.tolist() == [[True, False, True]]
    assert jax.tree.structure(found.weights[0]) == jax.tree.structure(variables)


def test_bad_labels_and_weights_are_named():
    params, x, y = hard_case(4, 0)
    model = ntrf.as_model(network, params)
    with pytest.raises(ValueError, match="4 outputs"):
        ntrf.ntrf_bound(model, x, 2 * y - 1, 1)
    with pytest.raises(ValueError, match="argmax"):
        ntrf.ntrf_bound(model, x, np.eye(4)[y], 1)
    with pytest.raises(ValueError, match="output is not finite"):
        ntrf.ntrf_bound(model.with_weights(params | {"last": np.nan * params["last"]}), x, y, 1)
    rooted = ntrf.as_model(lambda w, x: jnp.sqrt(jnp.abs(x @ w)), normal(3, 4))
    with pytest.raises(ValueError, match="gradient is not finite"):
        ntrf.ntrf_bound(rooted, x * (np.arange(24) != 5)[:, None], y, 1)
