import jax
import jax.numpy as jnp
import numpy as np
import pytest
import zoo
from oracles import all_pairs, assert_same_kernel, complexity, mean_kernel, weight_jacobians
from test_compilation import compilations
from zoo import ZOO, normal

import ntrf_jax as ntrf
from ntrf_jax.kernels.tangent import BlockSum
from ntrf_jax.models.jax_derivative import JaxDerivative


def later(x):
    return jax.tree.map(lambda leaf: leaf[1:], x)


def mlp():
    apply_fn, params, _, _ = ZOO["mlp"]()
    return apply_fn, params, normal(23, 6)


SLOW_ENTRIES = {"gru_and_lstm", "transformer", "custom_rules_and_control_flow", "einsums"}
SLOW_ENTRIES |= {"wide_convolutions", "depthwise_video", "transposed_convolution", "stax_network"}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name in SLOW_ENTRIES)) for name in ZOO]
)
def test_the_zoo_matches_its_jacobians(name):
    apply_fn, params, x, has_factors = ZOO[name]()
    full, model = all_pairs(weight_jacobians(apply_fn, params, x)), ntrf.as_model(apply_fn, params)
    kernel = ntrf.empirical_ntk(model, x)
    assert_same_kernel(kernel, mean_kernel(full))
    np.testing.assert_array_equal(kernel, kernel.T)
    assert_same_kernel(ntrf.layer_ntks(model, x, later(x), outputs="all").sum(axis=0), full[:, 1:])

    # The solvers' products and diagonal, with the model run in float64.
    with jax.enable_x64(True):
        derivative = model.derivative(x, least=np.float64)
        blocks = derivative.tangent(x, np.eye(k := derivative.output_count) / k**0.5).blocks
        product, diagonal = jax.jit(
            lambda b: (BlockSum().product(b, jnp.eye(len(full))), BlockSum().diagonal(b))
        )(blocks)
    assert_same_kernel(product, mean_kernel(full))
    np.testing.assert_allclose(diagonal, np.diag(product), rtol=1e-12)
    written = [model.arrays[weight] for weight, _ in derivative.backward.plan.general]
    assert not has_factors or all(weight.ndim < 2 or weight.size <= 24 for weight in written)


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.slow
def test_random_networks_match_their_jacobians(seed):
    network, x = zoo.random_network(seed)
    params = zoo.variables_of(network, x, seed)
    expected = mean_kernel(all_pairs(weight_jacobians(network.apply, params, x)))
    assert_same_kernel(ntrf.model_ntk(network.apply, params, x), expected)


@pytest.mark.parametrize(
    "name", ["wide_convolutions", "transformer", "tied_embedding", "long_sequences"]
)
@pytest.mark.slow
def test_every_way_of_cutting_the_work_gives_the_same_kernel(name, monkeypatch):
    """With tiny tiles, 37 rows meet the strips, chunks, pieces and halves of thousands."""
    apply_fn, params, x, _ = ZOO[name]()
    random = np.random.default_rng(0)
    x = jax.tree.map(
        lambda leaf: random.permuted(np.tile(leaf, (8, *[1] * (leaf.ndim - 1))), axis=0)[:37], x
    )
    expected = mean_kernel(all_pairs(weight_jacobians(apply_fn, params, x)))
    for module in (
        "linalg.tiling",
        "models.blocks",
        "models.outer",
        "models.lookup",
        "kernels.tangent",
    ):
        monkeypatch.setattr(f"ntrf_jax.{module}.largest_tile", lambda: 7)
    monkeypatch.setattr("ntrf_jax.models.jax_derivative.chunk_size", lambda *_: 6)
    monkeypatch.setattr("ntrf_jax.models.blocks._NARROW", 10)
    for touch in (-1, 1e9) if name == "wide_convolutions" else (0,):
        monkeypatch.setattr("ntrf_jax.models.outer._TOUCH", touch)
        jax.clear_caches()
        assert_same_kernel(ntrf.model_ntk(apply_fn, params, x), expected)
    jax.clear_caches()


def test_outputs_are_averaged_summed_or_chosen():
    apply_fn, params, x = mlp()
    full, model = all_pairs(weight_jacobians(apply_fn, params, x)), ntrf.as_model(apply_fn, params)
    assert_same_kernel(ntrf.empirical_ntk(model, x, outputs=-2), full[..., 1, 1])
    assert_same_kernel(ntrf.empirical_ntk(model, x, outputs="sum"), full.sum(axis=(2, 3)) / 3)
    assert_same_kernel(ntrf.model_ntk(apply_fn, params, x, outputs="all", tile=10), full)
    with pytest.raises(ValueError, match="has 3 per row"):
        ntrf.empirical_ntk(model, x, outputs=3)


@pytest.mark.parametrize(("rows", "most_embedded"), [(1000, 23), (14, 100)])
def test_blocks_are_kept_while_memory_lasts(rows, most_embedded, monkeypatch):
    apply_fn, params, x = mlp()
    model, embedded, reports = ntrf.as_model(apply_fn, params), [], []
    size, tangent = model.derivative(x, grouped=False).row_bytes(1), JaxDerivative.tangent

    def counted(self, x, *args, **kwargs):
        embedded.append(len(x))
        return tangent(self, x, *args, **kwargs)

    monkeypatch.setattr(JaxDerivative, "tangent", counted)
    monkeypatch.setattr("ntrf_jax.linalg.strips.WORTH_CHECKING", 0)
    monkeypatch.setattr(
        "ntrf_jax.linalg.strips.available_bytes", lambda: 4 * 23**2 + 2 * rows * size
    )
    full = all_pairs(weight_jacobians(apply_fn, params, x))
    kernel = ntrf.empirical_ntk(
        model, x, outputs=0, progress=lambda *report: reports.append(report)
    )
    assert_same_kernel(kernel, full[..., 0, 0])
    assert max(embedded) <= rows
    assert sum(embedded) <= most_embedded
    assert [done for _, done, _ in reports] == list(range(reports[-1][2] + 1))
    # Three outputs do not fit together, so they take turns; and a program keeps a tile's blocks.
    assert_same_kernel(ntrf.empirical_ntk(model, x, x[:9]), mean_kernel(full)[:, :9])
    assert_same_kernel(jax.jit(ntrf.empirical_ntk)(model, x), mean_kernel(full))


def test_new_weights_and_new_wrappers_compile_nothing():
    apply_fn, params, x = mlp()
    model, moved = ntrf.as_model(apply_fn, params), jax.tree.map(lambda w: 2 * w, params)
    ntrf.empirical_ntk(model, x)
    with compilations() as seen:
        kernels = [
            ntrf.empirical_ntk(model.with_weights(moved), x),
            ntrf.model_ntk(lambda p, x: apply_fn(p, x), moved, x),
        ]
    assert not seen
    for kernel in kernels:
        assert_same_kernel(kernel, mean_kernel(all_pairs(weight_jacobians(apply_fn, moved, x))))
    with pytest.raises(ValueError, match="differ in structure"):
        model.with_weights(params["params"])


def test_a_changed_closure_or_derivative_rule_is_noticed():
    gains = {"number": 1.0, "array": np.ones(2, np.float32), "slope": 1.0}

    @jax.custom_vjp
    def sign(z):
        return jnp.sign(z)

    sign.defvjp(lambda z: (jnp.sign(z), None), lambda _, g: (gains["slope"] * g,))

    def apply_fn(w, x):
        return gains["number"] * sign(x @ (gains["array"] * w))

    for count, name in enumerate([None, *gains]):
        gains |= {name: 2 * gains[name]} if name else {}
        np.testing.assert_allclose(
            ntrf.model_ntk(apply_fn, jnp.ones(2), np.eye(2)), 4**count * np.eye(2)
        )


def test_a_surrogate_gradient_for_relu_is_not_taken_for_relus_own():
    leaky = jax.custom_jvp(jax.nn.relu)
    leaky.defjvps(lambda g, _, z: jnp.where(z > 0, g, g / 2))
    for activation, slope in ((jax.nn.relu, 0), (leaky, 0.5)):
        kernel = ntrf.model_ntk(lambda w, x, f=activation: f(x @ w), -jnp.ones(2), np.eye(2))
        np.testing.assert_allclose(kernel, slope**2 * np.eye(2))


def test_kernels_can_be_differentiated_and_vmapped():
    apply_fn, params, x, _ = ZOO["shared_convolution"]()

    def by_jacobians(params, x):
        leaves = jax.tree.leaves(jax.jacrev(apply_fn)(params, x))
        return sum(jnp.sum(j.sum(axis=0) ** 2) for j in leaves) / 2

    def ours(params, x):
        return ntrf.model_ntk(apply_fn, params, x).sum()

    found, expected = (jax.jit(jax.grad(f, (0, 1)))(params, x) for f in (ours, by_jacobians))
    jax.tree.map(lambda a, b: assert_same_kernel(a, np.asarray(b), 1e-4), found, expected)
    both = jax.jit(jax.vmap(ours, (None, 0)))(params, np.stack([x, -x]))
    np.testing.assert_allclose(both[1], by_jacobians(params, -x), rtol=1e-4)


@pytest.mark.parametrize("implementation", [0, 1, 2, 3])
@pytest.mark.parametrize("name", ["sliced", "transformer"])
@pytest.mark.filterwarnings("ignore:No Jacobian rule")
@pytest.mark.slow
def test_neural_tangents_gives_the_same_kernel(name, implementation):
    apply_fn, params, x, _ = ZOO[name]()
    expected = mean_kernel(all_pairs(weight_jacobians(apply_fn, params, x)))
    assert_same_kernel(ntrf.model_ntk(apply_fn, params, x, implementation=implementation), expected)


@pytest.mark.parametrize("implementation", [0, 3])
def test_neural_tangents_itself_takes_a_slice(implementation):
    options = {"trace_axes": (), "vmap_axes": 0, "implementation": implementation}
    kernel_fn = ntrf.load_neural_tangents().empirical_ntk_fn(lambda w, x: (x @ w)[:, 0], **options)
    with jax.numpy_rank_promotion("allow"):
        np.testing.assert_allclose(kernel_fn(jnp.eye(2), None, jnp.ones((2, 2))), np.eye(2))


@pytest.mark.slow
def test_the_neural_tangents_route_follows_trainable_and_outputs():
    apply_fn, params, x, _ = ZOO["gru_and_lstm"]()
    model = ntrf.as_model(apply_fn, params, trainable="GRUCell_0")
    full = all_pairs(weight_jacobians(apply_fn, params, x)["params"]["GRUCell_0"])
    assert_same_kernel(
        ntrf.empirical_ntk(model, x, outputs=1, method="neural_tangents"), full[..., 1, 1]
    )


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
def test_half_precision_accumulates_in_float32(dtype):
    def apply_fn(w, x):
        return x.astype(dtype) @ w

    kernel = ntrf.model_ntk(apply_fn, jnp.ones(784, dtype), jnp.full((1, 784), 16, dtype))
    assert (kernel.item(), kernel.dtype) == (200_704, np.float32)


def test_a_layer_on_the_host_keeps_its_own_precision():
    @jax.custom_vjp
    def sine(z):
        return jax.pure_callback(np.sin, z, z)

    sine.defvjp(lambda z: (sine(z), z), lambda z, g: (g * jnp.cos(z),))
    w, x, y = normal(4, 4), normal(3, 4), np.array([1, -1, 1])
    model = ntrf.as_model(lambda w, x: sine(x @ w) ** 2, w)
    expected = mean_kernel(all_pairs(weight_jacobians(lambda w, x: jnp.sin(x @ w) ** 2, w, x)))
    assert_same_kernel(ntrf.empirical_ntk(model, x), expected)
    found = ntrf.ntk_bound(x, y, kernel=model).complexity
    assert found == pytest.approx(complexity(expected, y), rel=1e-4)


def test_wide_integers_do_not_wrap_round():
    assert ntrf.model_ntk(lambda w, x: x @ w, jnp.ones(1), np.array([[2**33]])).item() == 2.0**66


def test_the_papers_network_is_a_model_times_its_width():
    _, params, x, _ = ZOO["paper_network"]()
    own = ntrf.layer_ntks(ntrf.as_model(ntrf.forward, params), x) / 8
    assert_same_kernel(own, np.asarray(ntrf.layer_ntks(params, x)))
    assert_same_kernel(own, np.asarray(ntrf.layer_ntks(params, x, progress=lambda *_: None)))
