import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from oracles import assert_trees_close, coin_flips, linearized, network, sgd_loop, sphere

import ntrf_jax as ntrf

KEY = jax.random.key(0)
X, Y = sphere(0, 75, 5), coin_flips(0, 75)
TRAINERS = {"network": ntrf.sgd, "ntrf": ntrf.ntrf_sgd}


def start(depth=4):
    return ntrf.init_params(KEY, 5, 16, depth, dtype=float)


def reference(model, params, x, y, step_size):
    return sgd_loop(network if model == "network" else linearized(params), params, x, y, step_size)


@pytest.mark.parametrize("model", TRAINERS)
@pytest.mark.parametrize(("n", "depth"), [(1, 3), (75, 2), (301, 4)])
def test_equals_a_per_example_autodiff_loop(x64, model, n, depth):
    params, x, y = start(depth), sphere(1, n, 5), coin_flips(1, n)
    iterates, margins = reference(model, params, x, y, 0.03)
    for seed in range(4):
        run = TRAINERS[model](jax.random.key(seed), params, x, y, step_size=0.03)
        assert_trees_close(run.drawn, iterates[run.drawn_index], 1e-9)
    assert_trees_close((run.last, run.margins), (iterates[-1], margins), 1e-9)
    distances = [np.linalg.norm(a - b) for a, b in zip(iterates[-1], params, strict=True)]
    np.testing.assert_allclose(run.distances, distances, atol=1e-9)
    assert run.diverged_at == -1


@pytest.mark.parametrize(("n", "depth"), [(3, 2), (270, 4)])
@pytest.mark.slow
def test_the_form_for_accelerators_equals_the_loop(x64, pretend, n, depth):
    pretend("gpu")
    params, x, y = start(depth), sphere(1, n, 5), coin_flips(1, n)
    iterates, margins = reference("network", params, x, y, 0.03)
    run = ntrf.sgd(KEY, params, x, y, step_size=0.03)
    expected = iterates[run.drawn_index], iterates[-1], margins
    assert_trees_close((run.drawn, run.last, run.margins), expected, 1e-9)


@pytest.mark.parametrize(("width", "depth"), [(401, 3), (384, 2), (390, 4)])
@pytest.mark.slow
def test_a_wide_network_equals_the_loop(x64, width, depth):
    params = ntrf.init_params(KEY, 5, width, depth, dtype=float)
    iterates, margins = reference("network", params, X[:40], Y[:40], 1e-3)
    run = ntrf.sgd(KEY, params, X[:40], Y[:40], step_size=1e-3)
    expected = iterates[run.drawn_index], iterates[-1], margins
    assert_trees_close((run.drawn, run.last, run.margins), expected, 1e-9)


def test_the_draw_is_uniform_over_all_but_the_last_iterate():
    params = ntrf.init_params(KEY, 5, 16, 2)
    runs = jax.vmap(lambda k: ntrf.sgd(k, params, X[:4], Y[:4], step_size=0.1))(
        jax.random.split(KEY, 2000)
    )
    np.testing.assert_allclose(np.bincount(runs.drawn_index), [500] * 4, atol=70)
    np.testing.assert_array_equal(runs.drawn[0][np.argmin(runs.drawn_index)], params[0])


@pytest.mark.parametrize("model", TRAINERS)
def test_vmap_over_keys_weights_steps_and_labels(x64, model):
    def run(key, step_size, y):
        params = ntrf.init_params(key, 5, 16, 3, dtype=float)
        return TRAINERS[model](key, params, X, y, step_size=step_size)

    args = jax.random.split(KEY, 2), np.array([0.01, 0.05]), np.array([Y, -Y])
    singles = jax.tree.map(lambda *parts: np.stack(parts), *map(run, *args))
    assert_trees_close(jax.jit(jax.vmap(run))(*args), singles, 1e-9)


@pytest.mark.parametrize("model", TRAINERS)
def test_held_out_error_averages_over_the_iterates(x64, model):
    params, test_x, test_y = start(), sphere(2, 4, 5), coin_flips(2, 4)
    run = TRAINERS[model](KEY, params, X, Y, step_size=0.05, held_out=(test_x, test_y))
    predict = jax.jit(jax.vmap(network if model == "network" else linearized(params), (None, 0)))
    iterates = reference(model, params, X, Y, 0.05)[0][:-1]
    # With four held-out rows, every iterate is tested on all of them.
    errors = [np.mean(test_y * predict(weights, test_x) <= 0) for weights in iterates]
    assert run.held_out_error == pytest.approx(np.mean(errors))


@pytest.mark.parametrize("model", TRAINERS)
def test_general_path_reduces_to_algorithm_1(x64, model):
    run = ntrf.train(KEY, start(), X, Y, optimizer=optax.sgd(0.03), model=model)
    assert_trees_close(run, TRAINERS[model](KEY, start(), X, Y, step_size=0.03), 1e-9)


def test_minibatch_adam_over_epochs_equals_a_plain_loop(x64):
    optimizer, weights = optax.adamw(1e-2), start()
    options = {"optimizer": optimizer, "batch_size": 32, "epochs": 2}
    runs = jax.vmap(lambda key: ntrf.train(key, weights, X, Y, **options))(
        jax.random.split(KEY, 40)
    )

    @jax.jit
    def step(weights, state, x, y):
        def loss(p):
            return jnp.logaddexp(0, -y * jax.vmap(network, (None, 0))(p, x)).mean()

        updates, state = optimizer.update(jax.grad(loss)(weights), state, weights)
        return optax.apply_updates(weights, updates), state

    state, seen_by = optimizer.init(weights), []
    for first in [0, 32, 64] * 2:
        seen_by += [weights] * len(X[first : first + 32])
        weights, state = step(weights, state, X[first : first + 32], Y[first : first + 32])
    assert_trees_close([w[0] for w in runs.last], weights, 1e-9)
    assert_trees_close(runs.drawn[1], np.array([seen_by[i][1] for i in runs.drawn_index]), 1e-9)
    assert runs.margins.shape == (40, 150)
    assert ntrf.online_guarantee(runs).bound is None


@pytest.mark.slow
def test_a_traced_step_size_gives_each_run_and_does_not_leak(x64):
    def margins(step):
        return ntrf.train(KEY, weights, X, Y, optimizer=optax.sgd(step)).margins

    weights, steps = start(), np.array([0.01, 0.03])
    with jax.checking_leaks():
        found = jax.vmap(margins)(steps)
    expected = [ntrf.sgd(KEY, weights, X, Y, step_size=step).margins for step in steps]
    np.testing.assert_allclose(found, expected, atol=1e-9)


def test_optimizers_that_need_the_loss_work():
    params = ntrf.init_params(KEY, 5, 16, 2)
    options = {"batch_size": 75, "epochs": 20, "shuffle": True}
    run = ntrf.train(KEY, params, X, np.sign(X[:, 0]), optimizer=optax.lbfgs(), **options)
    assert ntrf.error_rate(run.margins[-75:]) == 0


@pytest.mark.parametrize("vectorize", [False, True])
@pytest.mark.slow
def test_sweep_equals_single_runs_and_survives_divergence(x64, vectorize):
    options = {"width": 16, "depth": 4, "shuffle": False, "held_out": (X, Y), "keep_weights": True}
    sweep = ntrf.sgd_sweep([0, 5, 6], [0.03, 1e12], X, Y, vectorize=vectorize, **options)
    iterates, margins = reference("network", start(), X, Y, 0.03)
    assert_trees_close(
        ([w[0, 0] for w in sweep.last], sweep.margins[0, 0]), (iterates[-1], margins), 1e-9
    )
    assert sweep.last_held_out_error[0, 0] == pytest.approx(
        np.mean(Y * ntrf.forward(iterates[-1], X) <= 0)
    )
    assert (sweep.diverged_at[:, 0] == -1).all()
    assert (sweep.diverged_at[:, 1] > 0).all()
    assert np.isnan(sweep.margins[0, 1, sweep.diverged_at[0, 1] :]).all()
    for error in (sweep.online_error, sweep.held_out_error, ntrf.online_guarantee(sweep).bound):
        np.testing.assert_array_equal(error[:, 1], 1)


def test_memory_grows_only_with_the_record():
    params = ntrf.init_params(KEY, 5, 64, 3)

    def scratch(n):
        run = jax.jit(lambda x, y: ntrf.sgd(KEY, params, x, y, step_size=0.1))
        return run.lower(np.ones((n, 5)), np.ones(n)).compile().memory_analysis().temp_size_in_bytes

    assert scratch(64_000) - scratch(640) < 32 * 64_000


def test_bad_labels_and_steps_are_refused():
    params = ntrf.init_params(KEY, 5, 16, 2)
    with pytest.raises(ValueError, match="binary_labels"):
        ntrf.sgd(KEY, params, X, Y > 0, step_size=0.1)
    with pytest.raises(ValueError, match="step_size"):
        ntrf.sgd(KEY, params, X, Y, step_size=-0.1)
    traced = jax.jit(lambda y: ntrf.sgd(KEY, params, X, y, step_size=0.1))(np.r_[Y[:9], 0, Y[10:]])
    assert (traced.diverged_at, traced.online_error) == (9, 1)


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.slow
def test_float32_agrees_with_float64_at_widths_where_xla_fuses(seed):
    n, d, width = np.random.default_rng(seed).integers([20, 100, 128], [300, 400, 400]).tolist()
    params, x, y = ntrf.init_params(KEY, d, width, 3), sphere(seed, n, d), coin_flips(seed, n)

    @jax.jit
    def results(x, y):
        runs = [trainer(KEY, params, x, y, step_size=0.1 / width) for trainer in TRAINERS.values()]
        return [run.margins for run in runs], ntrf.empirical_ntk(params, x).mean(axis=0)

    narrow = results(x, y)
    with jax.enable_x64(True):
        assert_trees_close(narrow, results(x, y), 2e-3)


def test_a_mesh_does_not_overrule_vectorize():
    mesh = jax.make_mesh((1,), ("devices",))
    with pytest.raises(ValueError, match="vectorize=False has no effect with a mesh"):
        ntrf.sgd_sweep([0], 0.1, X, Y, width=4, depth=2, vectorize=False, mesh=mesh)
