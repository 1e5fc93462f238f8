import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree
from oracles import coin_flips, complexity, least_norm, recursion, sphere
from sklearn.datasets import load_iris

import ntrf_jax as ntrf
from ntrf_jax.kernels.choice import FunctionChoice
from ntrf_jax.kernels.function import DirectKernel
from ntrf_jax.kernels.sphere import SphereKernel
from ntrf_jax.precision import float64

nt = ntrf.load_neural_tangents()
stax = nt.stax
X, Y = sphere(0, 50, 16), coin_flips(0, 50)
KEY = jax.random.key(0)


@pytest.fixture(autouse=True)
def _as_other_libraries_expect():
    with jax.numpy_rank_promotion("allow"):
        yield


def dense(activation):
    return stax.serial(stax.Dense(512, 4.0, 0.3), activation, stax.Dense(1, 1.0, 0.1))


def direct(kernel_fn, x1, x2=None, get="ntk"):
    with jax.enable_x64(True):
        return np.asarray(jax.jit(kernel_fn, static_argnums=2)(x1, x2, get))


@pytest.mark.parametrize("activation", ["Relu", "Erf", "Gelu"])
def test_fully_connected_kernels_are_tabulated(activation):
    kernel_fn = dense(getattr(stax, activation)())[2]
    with float64():
        assert isinstance(FunctionChoice(kernel_fn, "ntk").on(X)[0], SphereKernel)
    bound = ntrf.ntk_bound(X, Y, kernel=kernel_fn, infimum=False)
    assert bound.complexity == pytest.approx(complexity(direct(kernel_fn, X), Y), rel=1e-6)


def test_a_kernel_that_only_looks_like_one_is_not_tabulated():
    plain = dense(stax.Erf())[2]

    def stretched(x1, x2, get):
        scale = jnp.arange(16) // 2 + 1
        return plain(x1 * scale, x2 * scale, get)

    with float64():
        assert isinstance(FunctionChoice(stretched, "ntk").on(X)[0], DirectKernel)


@pytest.mark.slow
def test_convolutional_kernels_are_tiled(tmp_path, monkeypatch):
    layers = stax.Conv(1, (2, 2), padding="SAME", b_std=0.1), stax.Relu(), stax.GlobalAvgPool()
    # A partial hides the layers, so the function itself is called.
    kernel_fn = functools.partial(stax.serial(*layers, stax.Dense(1))[2])
    images = 3 * X.reshape(50, 4, 4, 1)
    kernel = direct(kernel_fn, images)
    monkeypatch.setattr("ntrf_jax.linalg.tiling.available_bytes", lambda: 8e6)
    assert ntrf.ntk_bound(images, Y, kernel=kernel_fn).complexity == pytest.approx(
        complexity(kernel, Y), rel=1e-5
    )
    with float64():
        assert FunctionChoice(kernel_fn, "ntk").on(images)[0].largest < 50

    model = ntrf.NTKRegressor(kernel=kernel_fn, preprocessing="none").fit(images, Y)
    expected = ntrf.NTKRegressor(kernel="precomputed").fit(kernel, Y).predict(kernel)
    model.save(tmp_path / "conv")
    np.testing.assert_allclose(
        ntrf.NTKRegressor.load(tmp_path / "conv", kernel=kernel_fn).predict(images),
        expected,
        atol=1e-5,
    )
    with pytest.raises(ValueError, match="pass kernel"):
        ntrf.NTKRegressor.load(tmp_path / "conv")
    with pytest.raises(ValueError, match="not the one"):
        ntrf.NTKRegressor.load(
            tmp_path / "conv", kernel=lambda a, b, get: jnp.ones((len(a), len(b)))
        )
    audits = (
        ntrf.audit(images, Y, kernel=kernel_fn, preprocessing="none"),
        ntrf.audit(kernel, Y, kernel="precomputed"),
    )
    np.testing.assert_allclose(audits[0].suspicion, audits[1].suspicion, atol=1e-5)


def test_precomputed_kernels_may_be_singular_but_not_indefinite():
    kernel = recursion(X, X, 4)[0]
    assert ntrf.ntk_bound(kernel, Y, kernel="precomputed").infimum == pytest.approx(
        least_norm(kernel, Y), rel=1e-6
    )
    separable = np.sign(X[:, 0])
    linear = ntrf.ntk_bound(X @ X.T, separable, kernel="precomputed")
    assert (linear.complexity, linear.infimum) == (
        np.inf,
        pytest.approx(least_norm(X @ X.T, separable), rel=1e-6),
    )
    with pytest.raises(ValueError, match="not positive semidefinite"):
        ntrf.ntk_bound(kernel - 2 * np.eye(50), Y, kernel="precomputed")
    with pytest.raises(ValueError, match="symmetric"):
        ntrf.ntk_bound(np.triu(kernel), Y, kernel="precomputed")


MLP = nn.Sequential([nn.Dense(9), nn.relu, nn.LayerNorm(), nn.Dense(3)])
CNN = nn.Sequential([nn.Conv(3, (2, 2)), nn.gelu, lambda x: x.mean(axis=(1, 2)), nn.Dense(2)])


@pytest.mark.parametrize(("model", "shape"), [(MLP, (16,)), (CNN, (4, 4, 1))], ids=["mlp", "cnn"])
@pytest.mark.slow
def test_flax_models_match_their_jacobians(model, shape):
    x = jnp.asarray(X[:11].reshape(-1, *shape))
    params = jax.jit(model.init)(KEY, x)
    flat, unflatten = ravel_pytree(params)
    jacobian = jax.jit(jax.jacobian(lambda p: model.apply(unflatten(p), x)))(flat)
    full = np.einsum("iap,jbp->ijab", jacobian, jacobian)
    close = {"atol": 1e-5 * full.max(), "rtol": 0}
    np.testing.assert_allclose(
        ntrf.model_ntk(model.apply, params, x, tile=4), np.diagonal(full, 0, 2, 3).mean(2), **close
    )
    rectangle = ntrf.model_ntk(
        model.apply, params, x, x[:5], outputs="all", implementation=3, tile=4
    )
    np.testing.assert_allclose(rectangle, full[:, :5], **close)
    moved = jax.jit(ntrf.linearize(model.apply, params))(unflatten(flat + 0.1), x)
    np.testing.assert_allclose(
        moved, model.apply(params, x) + 0.1 * jacobian.sum(axis=2), atol=1e-4
    )


@pytest.mark.slow
def test_the_documented_parts_of_neural_tangents_work(capsys):
    from neural_tangents import predict

    init_fn, apply_fn, kernel_fn = dense(stax.Erf())
    x, y = jnp.asarray(X[:8]), jnp.asarray(Y[:8, None])
    kernel, params = direct(kernel_fn, X[:8]), init_fn(KEY, x.shape)[1]
    np.testing.assert_allclose(nt.batch(kernel_fn, batch_size=4)(x, None, "ntk"), kernel, atol=1e-5)
    np.testing.assert_allclose(
        jax.jit(
            lambda: predict.gradient_descent_mse_ensemble(kernel_fn, x, y)(x_test=x, get="ntk")
        )(),
        y,
        atol=1e-3,
    )
    np.testing.assert_allclose(
        predict.gradient_descent_mse(jnp.asarray(kernel), y)(1e4, 0 * y), y, atol=1e-3
    )
    assert predict.max_learning_rate(kernel, y.size) == pytest.approx(
        16 / np.linalg.eigvalsh(kernel)[-1], rel=1e-5
    )
    empirical = [
        jax.jit(nt.empirical_ntk_fn(apply_fn, vmap_axes=0, implementation=i))(x, None, params)
        for i in range(4)
    ]
    np.testing.assert_allclose(empirical[1:], empirical[:-1], atol=1e-5)
    sampled = nt.monte_carlo_kernel_fn(init_fn, apply_fn, KEY, 16, vmap_axes=0)(x, None, "ntk")
    np.testing.assert_allclose(sampled, kernel, atol=0.05)
    moved = jax.tree.map(lambda w: w + 0.01, params)
    np.testing.assert_allclose(
        jax.jit(nt.taylor_expand(apply_fn, params, 2))(moved, x), apply_fn(moved, x), atol=1e-3
    )


def test_an_own_kernel_gets_the_rows_as_given():
    kernel_fn, x = dense(stax.Erf())[2], X * np.arange(1, 51)[:, None] / 9
    kernel = direct(kernel_fn, x)
    expected = ntrf.NTKRegressor(kernel="precomputed").fit(kernel, x[:, 0]).predict(kernel)
    found = ntrf.NTKRegressor(kernel=kernel_fn).fit(x, x[:, 0]).predict(x)
    np.testing.assert_allclose(found, expected, atol=1e-6)


def test_a_huge_constant_column_makes_no_duplicates():
    def laplace(a, b, get):
        return jnp.exp(-jnp.abs(a[:, None] - b[None]).sum(axis=2))

    x = np.c_[X, np.full(50, 1.7e9)]
    bound = ntrf.ntk_bound(x, Y, kernel=laplace, infimum=False)
    assert not len(bound.conflicts)
    assert bound.complexity == pytest.approx(complexity(direct(laplace, X, X), Y))
    with pytest.raises(ArithmeticError, match="Centre and scale"):
        ntrf.ntk_bound(x, Y, kernel=dense(stax.Relu())[2])


@pytest.mark.filterwarnings("ignore:No function fits")
@pytest.mark.parametrize("seed", [0, 2])
@pytest.mark.slow
def test_a_float32_kernel_gives_the_float64_kernels_answers(seed):
    x, species = load_iris(return_X_y=True)
    params = ntrf.init_params(jax.random.key(seed), 4, 8, 3)
    narrow = np.asarray(ntrf.empirical_ntk(params, x))
    with jax.enable_x64(True):
        wide = np.asarray(ntrf.empirical_ntk(params, x))
    labels = np.where([species == 0, species == 2], 1, -1)
    expected = ntrf.ntk_bound(wide, labels, kernel="precomputed", infimum=True)[:2]
    for kernel in (narrow, np.float64(narrow) * 1.000001):
        found = ntrf.ntk_bound(kernel, labels, kernel="precomputed", infimum=True)[:2]
        np.testing.assert_allclose(found, expected, rtol=1e-4)
    audits = [ntrf.audit(kernel, species, kernel="precomputed") for kernel in (narrow, wide)]
    assert audits[0].complexity == audits[1].complexity
    assert audits[0].leave_one_out_error == pytest.approx(audits[1].leave_one_out_error, abs=0.015)
    assert audits[0].suspects.tolist() == audits[1].suspects.tolist()
    model = ntrf.NTKClassifier(kernel="precomputed", route="cached").fit(narrow, species)
    assert model.score(narrow, species) > 0.9
