"""A model or a function as `kernel=` of the bound, the audit and the estimators."""

import pickle
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import zoo
from oracles import (
    all_pairs,
    coin_flips,
    complexity,
    least_norm,
    mean_kernel,
    sphere,
    weight_jacobians,
)
from sklearn.model_selection import cross_val_score

import ntrf_jax as ntrf
from ntrf_jax.models.jax_derivative import JaxDerivative

stax = ntrf.load_neural_tangents().stax
X, Y = sphere(0, 40, 6), coin_flips(0, 40)
TOKENS = np.random.default_rng(0).integers(50, size=(40, 4), dtype=np.int32)
SENTENCES = TOKENS, np.arange(4) <= np.arange(40)[:, None] % 3 + 1


@pytest.fixture(autouse=True)
def _as_other_libraries_expect():
    with jax.numpy_rank_promotion("allow"):
        yield


@pytest.fixture(scope="module")
def transformer():
    """A float32 model, and its float64 kernel."""
    apply_fn, params, _, _ = zoo.ZOO["transformer"]()
    with jax.enable_x64(True):
        found = weight_jacobians(apply_fn, jax.tree.map(np.float64, params), SENTENCES)
    return ntrf.as_model(apply_fn, params), mean_kernel(all_pairs(found))


@pytest.mark.parametrize("route", ["dense", "cached", "matrix_free"])
def test_a_model_gives_its_float64_kernels_bound(transformer, route, monkeypatch):
    (model, kernel), tangent, calls = transformer, JaxDerivative.tangent, []
    monkeypatch.setattr(
        JaxDerivative, "tangent", lambda *a, **k: calls.append(1) or tangent(*a, **k)
    )
    bound = ntrf.ntk_bound(SENTENCES, Y, kernel=model, route=route, tolerance=1e-7)
    np.testing.assert_allclose(bound[:2], (complexity(kernel, Y), least_norm(kernel, Y)), rtol=1e-6)
    assert (bound.route, len(calls)) == (route, 1)


@pytest.mark.parametrize("route", ["dense", "matrix_free"])
@pytest.mark.slow
def test_a_model_in_the_audit_and_the_estimators(transformer, route, tmp_path):
    model, kernel = transformer
    labels = np.where(np.arange(40) == 3, None, TOKENS[:, 0] > 25)
    found, expected = (
        ntrf.audit(SENTENCES, labels, kernel=model, route=route),
        ntrf.audit(kernel, labels, kernel="precomputed"),
    )
    np.testing.assert_allclose(found.suspicion, expected.suspicion, atol=2e-3)

    train, test = (
        jax.tree.map(lambda a, part=part: a[part], SENTENCES) for part in (slice(30), slice(30, 40))
    )
    given = ntrf.NTKRegressor(kernel="precomputed").fit(kernel[:30, :30], TOKENS[:30, 0])
    expected = given.predict(kernel[30:, :30], return_std=True, diagonal=np.diag(kernel)[30:])
    ntrf.NTKRegressor(kernel=model, route=route).fit(train, TOKENS[:30, 0]).save(tmp_path / "fit")
    loaded = pickle.loads(pickle.dumps(ntrf.NTKRegressor.load(tmp_path / "fit", kernel=model)))
    np.testing.assert_allclose(loaded.predict(test, return_std=True), expected, rtol=2e-3)
    other = model.with_weights(jax.tree.map(lambda w: 2 * w, zoo.ZOO["transformer"]()[1]))
    with pytest.raises(ValueError, match="not the one"):
        ntrf.NTKRegressor.load(tmp_path / "fit", kernel=other)


def test_a_models_duplicates_and_gaps_are_named():
    model = ntrf.as_model(*zoo.ZOO["mlp"]()[:2])
    bound = ntrf.ntk_bound(X[[0, 1, 2, 1]], [1, 1, -1, -1], kernel=model)
    assert (bound.complexity, bound.conflicts.tolist()) == (np.inf, [[1, 3]])
    with pytest.raises(ValueError, match="NaN in row 2"):
        ntrf.ntk_bound(np.where(np.arange(40)[:, None] == 2, np.nan, X), Y, kernel=model)


def test_options_that_a_kernel_would_ignore_are_refused():
    model = ntrf.as_model(*zoo.ZOO["mlp"]()[:2])
    with pytest.raises(ValueError, match="depth=3 has no effect"):
        ntrf.ntk_bound(X @ X.T, Y, kernel="precomputed", depth=3)
    with pytest.raises(ValueError, match="get='nngp' has no effect"):
        ntrf.NTKClassifier(kernel=model, get="nngp").fit(X, Y)
    with pytest.warns(UserWarning, match="epochs=3 has no effect"):
        ntrf.ntrf_bound(ntrf.init_params(jax.random.key(0), 6, 4, 2), X, Y, 0, epochs=3)


@pytest.mark.parametrize("route", ["dense", "matrix_free"])
def test_dropout_adds_to_each_rows_own_value_alone(route):
    kernel_fn = stax.serial(stax.Dense(1), stax.Relu(), stax.Dropout(0.5), stax.Dense(1))[2]
    for x in (X, X[np.r_[0, :39]]):
        with jax.enable_x64(True):
            expected = complexity(
                np.asarray(jax.jit(kernel_fn, static_argnums=2)(x, None, "ntk")), Y
            )
        found = ntrf.ntk_bound(x, Y, kernel=kernel_fn, route=route, tolerance=1e-7, infimum=False)
        assert found.complexity == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize("x", [X, 2 * X], ids=["tabulated", "direct"])
def test_a_changed_closure_is_noticed(x):
    scales = {"number": 1.0, "array": np.ones(1)}

    def kernel_fn(a, b, get):
        return scales["number"] * scales["array"] * jnp.exp(3 * a @ b.T)

    values = []
    for name in (None, *scales):
        scales |= {name: 4 * scales[name]} if name else {}
        values.append(ntrf.ntk_bound(x, Y, kernel=kernel_fn, infimum=False).complexity)
    np.testing.assert_allclose(
        values, complexity(np.exp(3 * x @ x.T), Y) / np.array([1, 2, 4]), rtol=1e-6
    )


def test_only_a_kernel_with_a_positive_series_gets_an_upper_bracket():
    def matern(a, b, get):
        return jnp.exp(-jnp.arccos(jnp.clip(a @ b.T, -1, 1)))

    network = stax.serial(stax.Dense(1, 2.0, 0.5), stax.Relu(), stax.Dense(1))[2]
    options = {"route": "cached", "infimum": False}
    unknown, known = (ntrf.ntk_bound(X, Y, kernel=k, **options) for k in (matern, network))
    assert unknown.bracket[1] == np.inf
    assert known.bracket[0] <= known.complexity <= known.bracket[1] < np.inf


def test_integers_arrive_as_integers_unless_they_could_overflow():
    table = sphere(1, 50, 30)

    def of_tokens(a, b, get):
        return jnp.einsum("itd,jtd->ij", jnp.asarray(table)[a], jnp.asarray(table)[b])

    kernel = np.einsum("itd,jtd->ij", table[TOKENS], table[TOKENS])
    expected = ntrf.NTKRegressor(kernel="precomputed").fit(kernel, X[:, 0]).predict(kernel)
    found = ntrf.NTKRegressor(kernel=of_tokens).fit(TOKENS, X[:, 0]).predict(TOKENS)
    np.testing.assert_allclose(found, expected, atol=1e-6)
    pixels = np.random.default_rng(0).integers(256, size=(40, 300), dtype=np.uint8)
    cubic = ntrf.ntk_bound(pixels, Y, kernel=lambda a, b, get: (a @ b.T) ** 3, infimum=False)
    assert cubic.complexity == pytest.approx(
        complexity((1.0 * pixels @ pixels.T) ** 3, Y), rel=1e-6
    )


@pytest.mark.parametrize("n", [4, 200])
def test_a_function_is_called_on_one_triangle_once(n):
    pairs = []

    def counting(a, b, get):
        jax.debug.callback(lambda: pairs.append(len(a) * len(b)))
        return jnp.exp(-jnp.abs(a[:, None] - b[None]).sum(axis=2))

    x = 2 * sphere(0, n, 6)
    for job in (ntrf.ntk_bound, ntrf.audit):
        pairs.clear()
        job(x, np.where(np.arange(n) % 2, 1, -1), kernel=counting)
        jax.effects_barrier()
        assert n * (n + 1) / 2 <= sum(pairs) <= 1.2 * n * (n + 1) / 2


@pytest.mark.slow
def test_an_estimator_with_a_stax_kernel_goes_to_other_processes(tmp_path):
    kernel_fn = stax.serial(stax.Dense(1, 2.0, 0.5), stax.Erf(), stax.Dense(1))[2]
    fitted = ntrf.NTKRegressor(kernel=kernel_fn).fit(X, X[:, 0])
    (tmp_path / "fit").write_bytes(pickle.dumps((fitted, X)))
    program = (
        "import pickle, sys; m, x = pickle.load(open(sys.argv[1], 'rb')); print(m.predict(x)[0])"
    )
    out = subprocess.run(
        [sys.executable, "-c", program, tmp_path / "fit"], capture_output=True, check=True
    )
    assert float(out.stdout) == pytest.approx(fitted.predict(X)[0])
    alone, shared = (cross_val_score(fitted, X, X[:, 0], cv=2, n_jobs=jobs) for jobs in (1, 2))
    np.testing.assert_allclose(shared, alone)
