import functools
import pickle
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ntrf_jax as ntrf
from ntrf_jax.kernels.fused import kernel as fused

stax = ntrf.load_neural_tangents().stax
pytestmark = pytest.mark.filterwarnings("ignore:`FanIn` layers assume")


def random_network(seed):
    """A kernel_fn of covered layers, and the shape of its rows."""
    random = np.random.default_rng(seed)

    def pick(*options):
        return options[random.integers(len(options))]

    rank, parameterization = pick(0, 1, 2, 2), pick("ntk", "ntk", "standard")
    grid = tuple(random.integers(8, 11, rank).tolist())

    def affine(stride=1, padding="SAME"):
        options = {"W_std": random.uniform(0.8, 1.8), "b_std": pick(None, 0.0, 0.3)}
        options |= {"parameterization": parameterization, "s": pick((1, 1), (2, 1))}
        if not rank or (stride == 1 and random.random() < 0.2):
            return stax.Dense(3, **options)
        sizes, strides = (
            tuple(random.integers(1, 5 - (padding == "VALID"), rank).tolist()),
            [1] * rank,
        )
        strides[-1] = stride
        return stax.Conv(3, sizes, tuple(strides), padding, **options)

    def activation():
        leaky = functools.partial(stax.LeakyRelu, 0.2)
        return pick(
            stax.Relu, stax.Relu, stax.Relu, stax.Relu, leaky, stax.Abs, stax.Erf, stax.Gelu
        )()

    def block():
        return stax.serial(activation(), affine())

    def residual():
        branches = stax.parallel(block(), pick(stax.Identity, affine)())
        return stax.serial(stax.FanOut(2), branches, stax.FanInSum())

    def pool():
        window, strides = (tuple(random.integers(1, top, rank).tolist()) for top in (4, 3))
        return stax.AvgPool(window, strides, pick("SAME", "VALID", "CIRCULAR"), pick(False, True))

    def shrinking():
        return stax.serial(activation(), affine(pick(1, 2), pick("SAME", "VALID", "CIRCULAR")))

    middle = [pick(block, residual, stax.LayerNorm, lambda: stax.serial(*[block()] * 3))()]
    if rank:
        middle.insert(random.integers(2), pick(pool, shrinking, block)())
    readout = pick(stax.Flatten, stax.GlobalAvgPool)()
    head = [stax.Dense(2, parameterization=parameterization), *pick([], [], [stax.Relu()])]
    layers = [affine(), *middle, activation(), readout, *head]
    return stax.serial(*layers)[2], (*grid, pick(1, 1, 3, 6))


def hard_rows(shape, seed=0):
    """Copies, near copies, multiples, opposites, and rows that are blank or constant in part."""
    x = np.random.default_rng(seed).normal(size=(9, *shape)).astype(np.float32)
    x[1], x[2], x[3], x[4] = x[0], x[0] + 3e-4 * x[2], 2 * x[0], -x[0]
    x[5], x[6, :4], x[7, :5], x[8] = 0, 0, 0.7, 0.3
    return x


def reference(kernel_fn, x1, x2=None, get="ntk"):
    with jax.enable_x64(True), jax.numpy_rank_promotion("allow"):
        rows = jax.tree.map(lambda x: np.asarray(x, float), (x1, x2))
        return jax.device_get(jax.jit(kernel_fn, static_argnums=2)(*rows, get))


def assert_close(found, expected, share):
    lengths = np.sqrt(np.diagonal(expected))
    scale = np.maximum(np.outer(lengths, lengths), 1e-6 * lengths.max() * lengths.mean())
    assert (np.abs(found - expected) / scale).max() <= share


def check_random_network(seed):
    kernel_fn, shape = random_network(seed)
    x = hard_rows(shape, seed)
    assert ntrf.kernel_path(kernel_fn, x).path == "fused"
    expected = reference(kernel_fn, x, get=("ntk", "nngp"))
    found = ntrf.analytic_ntk(x, kernel=kernel_fn)
    assert found.dtype == np.float32
    np.testing.assert_array_equal(found, found.T)
    assert_close(found, expected.ntk, 1e-5)
    with jax.enable_x64(True):
        wide = x.astype(float)
        assert_close(ntrf.analytic_nngp(wide, wide.copy(), kernel=kernel_fn), expected.nngp, 1e-9)
        # neural-tangents has only half the digits of an angle near 0 or π.
        assert_close(ntrf.analytic_ntk(wide, kernel=kernel_fn), expected.ntk, 5e-8)


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.slow
def test_random_networks_equal_neural_tangents(seed):
    check_random_network(seed)


def small_cnn(readout, activation=stax.Relu, **options):
    conv = stax.Conv(2, (3, 3), padding="SAME", W_std=1.4, **options)
    return stax.serial(*3 * [conv, activation()], *readout, stax.Dense(1))[2]


READOUTS = {
    "flattened": lambda: [stax.Flatten()],
    "pooled": lambda: [stax.GlobalAvgPool()],
    "twice": lambda: [stax.AvgPool((2, 2), (2, 2)), stax.Dense(2), stax.Relu(), stax.Flatten()],
}


def test_float64_has_all_its_digits_where_patches_are_parallel():
    """In constant images without a bias every patch is, so each ReLU halves a linear kernel."""
    conv = stax.Conv(1, (2, 3), padding="VALID", W_std=2**0.5)
    kernel_fn = stax.serial(*3 * [conv, stax.Relu()], stax.GlobalAvgPool(), stax.Dense(1))[2]
    shades = np.random.default_rng(0).uniform(0.1, 9, 6)
    with jax.enable_x64(True):
        found = ntrf.analytic_ntk(
            shades[:, None, None, None] * np.ones((5, 8, 1)), kernel=kernel_fn
        )
    np.testing.assert_allclose(found, 4 * np.outer(shades, shades), rtol=1e-13)


@pytest.mark.parametrize("offset", [0, 30])
def test_dense_networks_keep_their_digits_at_any_norm_and_angle(offset):
    layer = stax.serial(stax.Dense(50, 1.5, 0.05), stax.Relu())
    kernel_fn = stax.serial(stax.Flatten(), layer, stax.repeat(layer, 11), stax.Dense(1))[2]
    random = np.random.default_rng(0)
    x = np.float32((offset + random.normal(size=(600, 9, 5))) * random.lognormal(0, 3, (600, 1, 1)))
    assert_close(ntrf.analytic_ntk(x, kernel=kernel_fn), reference(kernel_fn, x), 1e-5)


@pytest.mark.parametrize(
    ("readout", "activation", "bias"),
    [("pooled", stax.Relu, 0.2), ("flattened", stax.Erf, None), ("twice", stax.Relu, None)],
)
@pytest.mark.slow
def test_gradients_under_jit_are_those_of_neural_tangents(readout, activation, bias):
    kernel_fn = small_cnn(READOUTS[readout](), activation, b_std=bias)
    random = np.random.default_rng(0)
    a, b = (np.float32(random.normal(size=(n, 4, 6, 2))) for n in (2, 3))
    a[0, :2], weights = 0, np.float32(random.normal(size=(2, 3)))

    def loss(kernel, a, b):
        return jnp.sum(weights * kernel(a, b)) + kernel(a, None).sum()

    ours = functools.partial(loss, functools.partial(ntrf.analytic_ntk, kernel=kernel_fn))
    found = jax.jit(jax.grad(ours, (0, 1)))(a, b)
    with jax.enable_x64(True), jax.numpy_rank_promotion("allow"):
        theirs = functools.partial(loss, lambda a, b: kernel_fn(a, b, "ntk"))
        expected = jax.device_get(
            jax.jit(jax.grad(theirs, (0, 1)))(a.astype(float), b.astype(float))
        )
    for p, q in zip(found, expected, strict=True):
        np.testing.assert_allclose(p, q, atol=1e-4 * np.abs(q).max())
    assert np.isfinite(jax.grad(ours)(hard_rows((4, 6, 2))[[0, 5]], hard_rows((4, 6, 2))[:3])).all()


@pytest.mark.slow
def test_strips_vmap_and_an_accelerators_batches_give_one_matrix(monkeypatch, pretend):
    x, steps, found = hard_rows((4, 4, 1)), [], []
    for readout in READOUTS.values():
        kernel = functools.partial(ntrf.analytic_ntk, kernel=small_cnn(readout(), b_std=0.1))
        whole = np.asarray(kernel(x))
        with monkeypatch.context() as patch:
            patch.setitem(fused._TILE_ENTRIES, "cpu", 1)
            assert_close(kernel(x, progress=lambda *step: steps.append(step)), whole, 1e-6)
        found.append((kernel, whole))
    pretend("gpu")
    for kernel, whole in found:
        assert_close(jax.vmap(kernel)(x[:8].reshape(2, 4, 4, 4, 1))[1], whole[4:8, 4:8], 1e-6)
    assert steps[-1] == ("kernel", 15, 15)


@pytest.mark.parametrize(("backend", "platform"), [("gpu", "cuda"), ("tpu", "tpu")])
def test_it_lowers_for_accelerators_in_batches(backend, platform, pretend):
    networks = [
        small_cnn(readout(), b_std=len(backend + platform)) for readout in READOUTS.values()
    ]
    networks.append(
        stax.serial(stax.Flatten(), stax.Dense(len(platform), len(platform)), stax.Relu())[2]
    )
    pretend(backend)
    for kernel_fn in networks:
        kernel = jax.jit(functools.partial(ntrf.analytic_ntk, kernel=kernel_fn))
        text = jax.export.export(kernel, platforms=[platform])(
            np.ones((5, 4, 4, 1), "f")
        ).mlir_module()
        assert all("HIGHEST" in line for line in text.splitlines() if "hlo.dot_general" in line)
        assert not re.search("callback|xf64>" if platform == "tpu" else "callback", text)


def wrapped(kernel_fn):
    @functools.wraps(kernel_fn)
    def doubled(x1, x2, get):
        return 2 * kernel_fn(x1, x2, get)

    return doubled


@pytest.mark.parametrize(
    ("kernel_fn", "layer"),
    [
        (small_cnn([stax.Flatten()], stax.Sin), "Sin"),
        (small_cnn([stax.Dropout(0.5), stax.Flatten()]), "Dropout"),
        (small_cnn([stax.Dense(2), stax.LayerNorm((1, 3)), stax.Flatten()]), "LayerNorm"),
        (wrapped(small_cnn([stax.Flatten()])), "a function that stax did not make"),
        (
            wrapped(small_cnn([stax.Dropout(0.5), stax.Flatten()])),
            "a function that stax did not make",
        ),
    ],
)
def test_other_networks_run_their_own_function_and_say_why(kernel_fn, layer):
    x = np.float32(np.random.default_rng(0).normal(size=(3, 3, 3, 2)))
    assert ntrf.kernel_path(kernel_fn, x)[:2] == ("direct", layer)
    kernel, expected = (
        functools.partial(ntrf.analytic_ntk, kernel=kernel_fn),
        reference(kernel_fn, x),
    )
    with jax.numpy_rank_promotion("allow"):
        for found in (kernel(x), jax.jit(kernel)(x)):
            assert_close(found, expected, 1e-3)


def test_a_function_around_a_convolution_can_be_pickled():
    x, kernel_fn = hard_rows((3, 3, 1))[[0, 4, 7]], wrapped(small_cnn([stax.Flatten()]))
    copy = pickle.loads(pickle.dumps(ntrf.NTKRegressor(kernel=kernel_fn))).kernel
    assert ntrf.kernel_path(copy, x).path == "direct"
    np.testing.assert_array_equal(reference(copy, x), reference(kernel_fn, x))


def test_a_traced_hyperparameter_has_a_gradient():
    x = np.float32(np.random.default_rng(0).normal(size=(3, 4)))

    def total(scale):
        return ntrf.analytic_nngp(x, kernel=stax.Dense(1, scale)[2]).sum()

    assert float(jax.grad(total)(3.0)) == pytest.approx(6 * (x @ x.T).sum() / 4, rel=1e-5)


def test_bad_input_is_named():
    kernel_fn, x = small_cnn([stax.AvgPool((2, 2)), stax.Flatten()]), np.ones((2, 4, 4, 1))
    for rows, options, error, message in [
        (x[..., 0], {}, ValueError, r"x\[\.\.\., None\]"),
        (x, {"depth": 3}, ValueError, "depth=3 has no effect"),
        (x, {"x2": x[:, 1:]}, ValueError, "rows of one shape"),
        (x[:, :1], {}, ValueError, "larger than its input"),
        (np.ones((2, 600, 600, 1)), {}, MemoryError, "smaller images"),
        (x, {"kernel": stax.Dense(1)}, TypeError, "last of the three"),
    ]:
        with pytest.raises(error, match=message):
            ntrf.analytic_ntk(rows, **{"kernel": kernel_fn} | options)


@pytest.mark.parametrize("route", ["dense", "matrix_free"])
@pytest.mark.slow
def test_an_estimator_uses_the_fused_path_and_loads_by_itself(route, tmp_path):
    kernel_fn = jax.jit(small_cnn([stax.GlobalAvgPool()], b_std=np.float32(0.5)), static_argnums=2)
    random = np.random.default_rng(0)
    x, y = random.normal(size=(14, 3, 3, 1)), random.normal(size=10)
    model = ntrf.NTKRegressor(kernel=kernel_fn, ridge=0.1, route=route).fit(x[:10], y)
    matrix = reference(kernel_fn, x)[:, :10]
    shifted = matrix[:10] + 0.1 * np.diagonal(matrix).mean() * np.eye(10)
    expected = y.mean() + matrix[10:] @ np.linalg.solve(shifted, y - y.mean())
    model.save(tmp_path / "model")
    for copy in (ntrf.NTKRegressor.load(tmp_path / "model"), pickle.loads(pickle.dumps(model))):
        assert ntrf.kernel_path(copy.kernel, x).path == "fused"
        np.testing.assert_allclose(copy.predict(x[10:]), expected, atol=1e-3)


def test_too_many_traced_rows_are_refused():
    stax = ntrf.load_neural_tangents().stax
    kernel_fn = stax.serial(stax.Conv(1, (2,)), stax.Relu(), stax.Flatten(), stax.Dense(1))[2]
    rows = jax.ShapeDtypeStruct((50_000, 3, 1), np.float32)
    with pytest.raises(ValueError, match="at most 46,340 rows"):
        jax.eval_shape(lambda x: ntrf.analytic_ntk(x, kernel=kernel_fn), rows)
