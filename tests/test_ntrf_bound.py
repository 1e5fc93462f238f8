import jax
import numpy as np
import pytest
from oracles import coin_flips, least_loss, sphere

import ntrf_jax as ntrf

PARAMS = ntrf.init_params(jax.random.key(0), 3, 8, 3)
X = sphere(0, 60, 3)
RADII = [0, 0.5, 3, 30, 1000]


def problem(kind, seed=0):
    params, x = list(ntrf.init_params(jax.random.key(seed), 3, 8, 3)), sphere(seed, 60, 3)
    y = np.sign(x[:, 0]) if kind == "clean" else coin_flips(seed, 60)
    if kind == "duplicates":
        x[:20] = x[40:]
    if kind == "dead":  # no gradient reaches the hidden layers
        params[2] = 0 * params[2]
    return params, x, y


def assert_closed(bound):
    assert bound.certified.all()
    gap = bound.upper - bound.lower
    assert ((gap >= 0) & (gap <= np.maximum(1e-4 * bound.lower, 1e-6))).all()


@pytest.mark.filterwarnings("ignore:Solution may be inaccurate")
@pytest.mark.parametrize("route", ["dense", "matrix_free"])
@pytest.mark.parametrize("kind", ["clean", "random", "duplicates", "dead"])
def test_bracket_holds_the_convex_solvers_value(kind, route):
    bound = ntrf.ntrf_bound(*problem(kind), RADII, route=route)
    assert_closed(bound)
    expected = np.array([least_loss(*problem(kind), radius) for radius in RADII])
    assert (bound.lower <= expected + 1e-6).all()
    assert (bound.upper >= expected - 1e-6).all()


@pytest.mark.parametrize("seed", range(1, 13))
def test_gap_closes_from_a_cold_start_at_a_large_radius(seed):
    kind = ["clean", "random", "duplicates"][seed % 3]
    assert_closed(ntrf.ntrf_bound(*problem(kind, seed), 1000))


@pytest.mark.parametrize("solver", ["newton", "sgd"])
def test_weights_are_feasible_and_attain_the_upper_value(solver):
    params, x, y = problem("random")
    radii = [30, 0, 2, 30]
    bound = ntrf.ntrf_bound(params, x, y, radii, return_weights=True, solver=solver)
    for radius, delta, upper in zip(radii, bound.weights, bound.upper, strict=True):
        assert max(map(np.linalg.norm, delta)) <= radius / 8**0.5 * (1 + 1e-12)
        with jax.enable_x64(True):
            margins = y * np.asarray(ntrf.ntrf_forward(params, delta, x))
        np.testing.assert_allclose(4 * np.logaddexp(0, -margins).mean(), upper, rtol=1e-9)


def test_projected_sgd_brackets_and_nears_the_infimum():
    args = *problem("clean"), 2
    bound, exact = ntrf.ntrf_bound(*args, solver="sgd", epochs=200), least_loss(*args)
    assert bound.lower[0] - 1e-7 <= exact <= bound.upper[0] + 1e-7 <= 1.01 * exact


@pytest.mark.parametrize("solver", ["newton", "sgd"])
def test_only_the_chosen_layers_move(solver):
    args = *problem("clean"), 5
    options = {"epochs": 200} if solver == "sgd" else {}
    bound = ntrf.ntrf_bound(*args, layers=[-1], return_weights=True, solver=solver, **options)
    np.testing.assert_allclose(
        bound.upper, least_loss(*args, layers=[-1]), rtol=1e-4 if solver == "newton" else 1e-2
    )
    assert [w.any() for w in bound.weights[0]] == [False, False, True]


def test_an_open_gap_is_reported_and_still_a_bracket():
    args = *problem("random"), 30
    with pytest.warns(RuntimeWarning, match="could not close the gap"):
        bound = ntrf.ntrf_bound(*args, max_steps=1)
    assert not bound.certified[0]
    assert bound.lower[0] <= least_loss(*args) <= bound.upper[0]


def test_a_dead_network_stays_at_chance():
    bound = ntrf.ntrf_bound([0 * w for w in PARAMS], X, coin_flips(0, 60), RADII)
    np.testing.assert_allclose([bound.lower, bound.upper], 4 * np.log(2), rtol=1e-12)


def test_the_float64_flag_changes_nothing():
    with jax.enable_x64(True):
        wide = ntrf.ntrf_bound(*problem("clean"), RADII)
    narrow = ntrf.ntrf_bound(*problem("clean"), RADII)
    np.testing.assert_allclose(wide.upper, narrow.upper, rtol=1e-12, atol=1e-12)


def test_mnist_sample_is_near_the_reference_draw(digits):
    params = ntrf.init_params(jax.random.key(0), 784, 1024, 5)
    bound = ntrf.ntrf_bound(params, digits.x, digits.y, [1, 2, 4, 8, 16])
    assert_closed(bound)
    np.testing.assert_allclose(bound.upper, [1.99, 1.47, 0.860, 0.357, 0.0748], rtol=0.15)
    np.testing.assert_allclose(bound.step_size, bound.radii / (1024 * 1000**0.5))


def test_bad_input_is_refused(monkeypatch):
    y = coin_flips(0, 60)
    with pytest.raises(ValueError, match="radii"):
        ntrf.ntrf_bound(PARAMS, X, y, [1, -1])
    with pytest.raises(ValueError, match="normalize_rows"):
        ntrf.ntrf_bound(PARAMS, 2 * X, y, 1)
    with pytest.raises(ValueError, match=r"params\[1\] has NaN"):
        ntrf.ntrf_bound([PARAMS[0], np.nan * PARAMS[1], PARAMS[2]], X, y, 1)
    with pytest.raises(ValueError, match="layers"):
        ntrf.ntrf_bound(PARAMS, X, y, 1, layers=[3])
    monkeypatch.setenv("NTRF_MEMORY_GB", "0.0001")
    with pytest.raises(MemoryError, match="n = 60 and 96 weights needs"):
        ntrf.ntrf_bound(PARAMS, X, y, 1)
