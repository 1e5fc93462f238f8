"""The checks that a JAX model makes of itself, and inputs beyond one array of one shape."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from oracles import all_pairs, assert_same_kernel, complexity, mean_kernel, weight_jacobians
from test_compilation import compilations
from zoo import ZOO, N, normal, tokens

import ntrf_jax as ntrf
from ntrf_jax.models.uses import Product

KEY, X, W = jax.random.key(0), normal(N, 3), normal(3, 2)


def test_a_group_with_wrong_factors_takes_the_general_path(monkeypatch):
    factors = Product.factors

    def corrupt_factors(self, inputs, backward):
        return factors(self, inputs * (2 if inputs.shape[-1] == 13 else 1), backward)

    def apply_fn(p, x):
        return jnp.tanh(x @ p["first"]) @ p["second"]

    monkeypatch.setattr(Product, "factors", corrupt_factors)
    params, x = {"first": normal(13, 3) / 4, "second": W}, normal(N, 13)
    expected = mean_kernel(all_pairs(weight_jacobians(apply_fn, params, x)))
    assert_same_kernel(ntrf.model_ntk(apply_fn, params, x), expected)


def test_rows_that_interact_only_in_the_backward_pass_are_refused_by_group():
    identity = jax.custom_vjp(lambda h: h)
    identity.defvjp(lambda h: (h, None), lambda _, g: (g / jnp.linalg.norm(g),))
    with pytest.raises(ValueError, match="per-example gradients of a do not add up"):
        ntrf.model_ntk(lambda p, x: identity(x @ p["a"]) @ p["b"], {"a": W, "b": W.T}, X)


INTERACTIONS = {
    "large values": lambda w, x: x / jnp.maximum(abs(x).max(), 3) @ w,
    "running maximum": lambda w, x: x / jax.lax.cummax(jnp.maximum(abs(x), 3)) @ w,
    "large batch": lambda w, x: (x - x.mean(axis=0)[None] if len(x) > 30 else x) @ w,
    "batch size": lambda w, x: x @ w / max(30, len(x)),
}


@pytest.mark.parametrize("name", INTERACTIONS)
def test_rows_are_checked_on_the_users_own_values_and_batch_size(name):
    model, x = ntrf.as_model(INTERACTIONS[name], W), np.clip(normal(40, 3), -2, 2)
    scale = {"large batch": 1, "batch size": 30}.get(name, 3)
    assert_same_kernel(ntrf.empirical_ntk(model, x[:N]), x[:N] @ x[:N].T / scale**2)
    x[17, 1] = 9
    for compute_kernel in (ntrf.empirical_ntk, jax.jit(ntrf.empirical_ntk)):
        with pytest.raises(ValueError, match=r"not independent.*batch of 40 rows"):
            compute_kernel(model, x)


def test_rows_are_checked_again_for_new_weights():
    model = ntrf.as_model(lambda w, x: x @ w / jnp.maximum(abs(x @ w).max(), 100), W)
    assert_same_kernel(ntrf.empirical_ntk(model, X), X @ X.T / 1e4)
    with pytest.raises(ValueError, match="not independent"):
        ntrf.empirical_ntk(model.with_weights(1000 * W), X)


def test_a_rowwise_model_compiles_no_check_for_a_new_batch_size():
    apply_fn, params, x, _ = ZOO["mlp"]()
    model = ntrf.as_model(apply_fn, params)
    model.derivative(x)
    with compilations() as compiled:
        model.derivative(normal(31, 6))
    assert not compiled


def test_every_product_is_pinned_to_full_precision_for_cuda():
    multiply = jax.custom_vjp(jnp.matmul)
    multiply.defvjp(lambda x, w: (x @ w, (x, w)), lambda r, g: (g @ r[1].T, r[0].T @ g))

    def apply_fn(p, x):
        with jax.default_matmul_precision("bfloat16"):
            hidden = jnp.tanh(x @ p[0])
        return multiply(hidden, p[1])

    traced = jax.jit(functools.partial(ntrf.model_ntk, apply_fn)).trace([W, W.T], X)
    lines = traced.lower(lowering_platforms=("cuda",)).as_text().splitlines()
    products = [line for line in lines if "dot_general" in line]
    assert len(products) > 3
    assert all("HIGHEST" in line for line in products)


def test_probabilities_are_refused_as_logits():
    softmax = ntrf.as_model(lambda w, x: jax.nn.softmax(x @ w), W)
    sigmoid = ntrf.as_model(lambda w, x: jax.nn.sigmoid(x @ w)[:, 0], W)
    for model in (softmax, sigmoid):
        for run in (
            functools.partial(ntrf.ntrf_bound, model, radii=1),
            functools.partial(ntrf.sgd, KEY, model, step_size=0.1),
            functools.partial(ntrf.train, KEY, model, optimizer=optax.sgd(0.1)),
        ):
            with pytest.raises(ValueError, match="Return the logits"):
                run(X, np.ones(N))


def test_no_change_gives_the_models_outputs():
    model = ntrf.as_model(lambda p, x: x @ p["w"], {"w": W})
    np.testing.assert_allclose(ntrf.ntrf_forward(model, None, X), X @ W, rtol=1e-5)


def test_a_vocabulary_of_outputs_needs_a_selection():
    model = ntrf.as_model(lambda p, x: jnp.tanh(x @ p[0]) @ p[1], [W, normal(2, 30_000)])
    with pytest.raises(ValueError, match=r"30,000 outputs.*outputs=\[i, j\]"):
        ntrf.empirical_ntk(model, X)
    selected = [W, normal(2, 30_000)[:, [7, -1]]]
    full = all_pairs(weight_jacobians(lambda p, x: jnp.tanh(x @ p[0]) @ p[1], selected, X))
    assert_same_kernel(ntrf.empirical_ntk(model, X, outputs=[7, -1]), mean_kernel(full))


def encode_tokens(p, ids):
    hidden = jnp.tanh((p["table"][ids] + p["positions"][None, : ids.shape[1]]) @ p["mix"])
    return (hidden.mean(axis=1) @ p["table"].T)[:, :2]


def test_sequences_of_different_lengths_have_a_kernel_and_predictions():
    params = {"table": normal(20, 4), "positions": normal(7, 4), "mix": normal(4, 4) / 2}
    model, x1, x2 = ntrf.as_model(encode_tokens, params), tokens(5, 20), tokens(7, 20, seed=1)
    jacobians = [weight_jacobians(encode_tokens, params, x) for x in (x1, x2)]
    full = mean_kernel(all_pairs(jax.tree.map(lambda a, b: np.r_[a, b], *jacobians)))
    assert_same_kernel(ntrf.empirical_ntk(model, x1, x2), full[:N, N:])
    y = np.array([1.0, -1, 2, -2, 0])
    actual = ntrf.NTKRegressor(kernel=model, ridge=0).fit(x1, y).predict(x2)
    np.testing.assert_allclose(actual, full[N:, :N] @ np.linalg.solve(full[:N, :N], y), atol=1e-4)
    with pytest.raises(ValueError, match="rows of one shape"):
        ntrf.empirical_ntk(model, x1, tokens(9, 20))


@pytest.mark.parametrize("constant", [-999.9, np.nan, np.inf])
@jax.numpy_rank_promotion("allow")
def test_a_mask_constant_survives_widening(constant):
    stax = ntrf.load_neural_tangents().stax
    kernel_fn = stax.serial(stax.Dense(1), stax.Relu(), stax.GlobalAvgPool(), stax.Dense(1))[2]
    x = np.array([[[1, 0], [constant] * 2], [[0, 1], [1, 1]]], np.float32)
    bound = ntrf.ntk_bound(x, [1, -1], kernel=functools.partial(kernel_fn, mask_constant=constant))
    assert bound.complexity == pytest.approx(1.887, abs=5e-4)


@jax.numpy_rank_promotion("allow")
@pytest.mark.slow
def test_stax_takes_two_inputs_and_a_pattern_per_row(x64):
    stax, y = ntrf.load_neural_tangents().stax, np.array([1, -1, 1, 1, -1])
    head = stax.Erf(), stax.Dense(1)
    parallel = stax.serial(stax.parallel(stax.Dense(1), stax.Dense(1)), stax.FanInSum(), *head)[2]
    graph = stax.serial(stax.Aggregate(1), stax.Dense(1), stax.Erf(), stax.GlobalAvgPool())[2]
    pair, nodes = (X.astype(float), normal(N, 4).astype(float)), normal(N, 4, 2).astype(float)
    pattern = 1.0 * (normal(N, 4, 4) > 0)
    bound = functools.partial(graph, pattern=(pattern, pattern))

    def call_graph(a, b, get):
        return graph(a[0], b[0], get, pattern=(a[1], b[1]))

    for kernel_fn, x, expected in (
        (parallel, pair, parallel(pair, None, "ntk")),
        (bound, nodes, bound(nodes, None, "ntk")),
        (call_graph, (nodes, pattern), bound(nodes, None, "ntk")),
    ):
        assert_same_kernel(ntrf.analytic_ntk(x, kernel=kernel_fn), np.asarray(expected), 1e-9)
        actual = ntrf.ntk_bound(x, y, kernel=kernel_fn).complexity
        assert actual == pytest.approx(complexity(expected, y))
    fitted = ntrf.NTKRegressor(kernel=call_graph, ridge=0).fit((nodes, pattern), y)
    np.testing.assert_allclose(fitted.predict((nodes, pattern)), y, atol=1e-5)


def test_eigenvalues_below_the_rounding_are_not_values():
    points = np.linspace(0, 1, 300)
    kernel = np.exp(-((points[:, None] - points) ** 2) / 0.5)
    expected = np.linalg.eigvalsh(kernel)[::-1][:20]
    modes = ntrf.spectrum(kernel.astype(np.float32), kernel="precomputed")
    is_resolved = expected > modes.resolution
    assert 4 < is_resolved.sum() < 11
    np.testing.assert_allclose(modes.values, np.where(is_resolved, expected, np.nan), rtol=1e-2)
