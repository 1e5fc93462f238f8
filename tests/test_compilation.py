import contextlib
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from oracles import coin_flips, sphere

import ntrf_jax as ntrf

KEY = jax.random.key(0)
PARAMS = ntrf.init_params(KEY, 4, 64, 3)
X, Y = sphere(0, 50, 4), coin_flips(0, 50)
ADAM, PLAIN = optax.adam(1e-3), optax.scale(-1e-3)


@contextlib.contextmanager
def compilations():
    seen = []

    def listen(event, *_, fun_name="", **__):
        seen.extend([fun_name] * event.endswith("backend_compile_duration"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield seen
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


@pytest.mark.parametrize(
    "run",
    [
        lambda value: ntrf.ntrf_bound(PARAMS, X, Y, np.linspace(value, 9, int(9 * value))),
        lambda value: ntrf.ntk_bound(X, ntrf.flip_labels(0, Y, value / 9), depth=3),
        lambda value: ntrf.sgd(KEY, PARAMS, X, Y, step_size=value / 64),
        lambda value: ntrf.sgd_sweep(
            [0], np.linspace(0, 0.01, int(2 * value)), X, Y, width=8, depth=2
        ),
        lambda value: ntrf.train(KEY, PARAMS, value * X, Y, optimizer=ADAM),
        lambda value: ntrf.train(KEY, PARAMS, value * X, Y, optimizer=PLAIN),
    ],
    ids=["radii", "noise", "step", "sweep", "train", "plain optimizer"],
)
def test_other_values_need_no_new_compilation(run):
    run(1.0)
    with compilations() as seen:
        run(2.0)
        jax.jit(lambda: 0)()  # shows that compilations are being counted
    assert len(seen) == 1


@pytest.mark.parametrize(
    "function",
    [
        partial(ntrf.analytic_ntk, depth=3),
        partial(ntrf.empirical_ntk, PARAMS),
        partial(ntrf.model_ntk, ntrf.forward, PARAMS),
        lambda x: ntrf.sgd(KEY, PARAMS, x, x[:, 0], step_size=0.1),
    ],
)
def test_programs_do_not_grow_with_n(function):
    rows = (jax.ShapeDtypeStruct((n, 4), np.float32) for n in (80_000, 320_000))
    small, large = (jax.jit(function).lower(x).as_text().count("stablehlo.") for x in rows)
    assert large <= 1.01 * small


@pytest.mark.parametrize(
    "run",
    [
        lambda x, y: ntrf.forward(PARAMS, x),
        lambda x, y: ntrf.layer_factors(PARAMS, x).output,
        lambda x, y: ntrf.ntrf_forward(PARAMS, PARAMS, x),
        lambda x, y: ntrf.sgd(KEY, PARAMS, x, y, step_size=0.01, held_out=(x, y)).margins,
    ],
)
def test_lists_run_the_program_of_arrays(run):
    expected = run(*map(jnp.asarray, (X.tolist(), Y.tolist())))
    with compilations() as seen:
        np.testing.assert_array_equal(run(X.tolist(), Y.tolist()), expected)
    assert not seen


def test_lookahead_is_refused():
    with pytest.raises(ValueError, match="lookahead keeps two sets"):
        ntrf.train(KEY, PARAMS, X, Y, optimizer=optax.lookahead(ADAM, 2, 0.5))


def test_an_estimator_compiles_a_convolutional_kernel_once():
    stax = ntrf.load_neural_tangents().stax
    kernel_fn = stax.serial(stax.Conv(1, (3,)), stax.Relu(), stax.GlobalAvgPool(), stax.Dense(1))[2]
    with compilations() as seen:
        ntrf.NTKRegressor(kernel=kernel_fn).fit(X[:7, :, None], Y[:7])
    assert seen.count("jit(_listed)") == 1
