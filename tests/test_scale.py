import gc
import re
import subprocess
import sys
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from oracles import sphere
from zoo import ZOO

import ntrf_jax as ntrf
from ntrf_jax import memory
from ntrf_jax.bounds.corollary.floor import eigenvalue_floor
from ntrf_jax.kernels.choice import PaperChoice
from ntrf_jax.linalg import cholesky, iterative
from ntrf_jax.linalg.operator import FEW_VECTORS, LazyKernel, StoredKernel, product, with_dtype
from ntrf_jax.linalg.tiling import in_grid
from ntrf_jax.precision import float64
from ntrf_jax.solve.problem import pose
from ntrf_jax.solve.system import KernelSystem

X = sphere(0, 601, 10)
Y = np.sign(X[:, 0] * X[:, 1])


@pytest.mark.parametrize("route", ["cached", "matrix_free"])
@pytest.mark.slow
def test_iterative_routes_bracket_the_dense_values(route):
    exact = ntrf.ntk_bound(X, Y, depth=3)
    for tolerance in (None, 1e-8):
        bound = ntrf.ntk_bound(X, Y, depth=3, route=route, tolerance=tolerance)
        lower, upper = bound.bracket
        assert (
            lower - 1e-12 <= exact.complexity <= upper + 1e-12 <= lower * (1 + (tolerance or 1e-4))
        )
        assert (bound.route, bound.infimum) == (
            route,
            pytest.approx(exact.infimum, rel=tolerance or 1e-4),
        )
    model = ntrf.NTKRegressor(3, route=route, preprocessing="none").fit(X, Y)
    assert model.residual_ <= 1e-4
    np.testing.assert_allclose(
        model.predict(-X),
        ntrf.NTKRegressor(3, preprocessing="none").fit(X, Y).predict(-X),
        atol=2e-3,
    )


@pytest.mark.parametrize("vectors", [1, FEW_VECTORS, FEW_VECTORS + 1])
def test_a_stored_triangle_multiplies_like_its_matrix(x64, vectors):
    matrix, right = X[:12] @ X[:12].T, sphere(1, 12, vectors)
    tiles = matrix.reshape(3, 4, 3, 4).swapaxes(1, 2)[np.tril_indices(3)]
    np.testing.assert_allclose(product(StoredKernel(tiles), right), matrix @ right, atol=1e-14)


@pytest.mark.parametrize("gap", [0.3, 1e-3, 1e-5])
@pytest.mark.slow
def test_the_eigenvalue_floor_is_a_floor(gap):
    x = ntrf.normalize_rows(np.r_[X[1:], X[1:2] + gap * X[:1]])
    with float64():
        floor = eigenvalue_floor(
            KernelSystem(pose(PaperChoice(3, "ntk"), x, route="matrix_free", vectors=1)[0])
        )
        assert 0 < floor <= np.linalg.eigvalsh(ntrf.analytic_ntk(x, depth=3))[0]


@pytest.mark.slow
def test_less_memory_gives_leaner_routes_with_the_same_value_and_then_a_refusal(monkeypatch):
    x, found = sphere(0, 3000, 8), {}
    for budget in np.geomspace(4e8, 1e7, 24):
        monkeypatch.setattr("ntrf_jax.solve.routes.available_bytes", lambda b=budget: b)
        try:
            bound = ntrf.ntk_bound(x, np.sign(x[:, 0]), depth=3, infimum=False)
        except MemoryError:
            break
        found[bound.route] = bound.complexity
    else:
        pytest.fail("10 MB cannot be enough")
    assert list(found) == ["dense", "cached", "matrix_free"]
    np.testing.assert_allclose(list(found.values()), found["dense"], rtol=1e-4)


def test_strips_reach_an_accelerator_as_they_reach_a_cpu(pretend):
    rows = np.arange(22.0).reshape(11, 2)
    expected = np.r_[rows, np.zeros((9, 2))].reshape(4, 5, 2)
    for platform in ("cpu", "gpu"):
        pretend(platform)
        np.testing.assert_array_equal(in_grid(rows, (4, 5)), expected)


@pytest.mark.slow
def test_a_matrix_free_system_holds_memory_linear_in_n():
    def held(n):
        gc.collect()
        before = sum(array.nbytes for array in jax.live_arrays())
        with float64():
            problem, _ = pose(
                PaperChoice(3, "ntk"), sphere(0, n, 4), route="matrix_free", vectors=1
            )
            system = KernelSystem(problem)
        return system.n and sum(array.nbytes for array in jax.live_arrays()) - before

    assert 0 < held(2048) < 2.1 * held(1024)


@pytest.mark.parametrize("version", [1, 2])
def test_a_parent_groups_limit_counts(tmp_path, monkeypatch, version):
    files = {"memory.max": "900", "memory.current": "500", "memory.stat": "inactive_file 100"}
    line, group = "0::/job/step", tmp_path / "job"
    if version == 1:
        files = {
            "memory.limit_in_bytes": "900",
            "memory.usage_in_bytes": "500",
            "memory.stat": "total_inactive_file 100",
        }
        line, group = "4:memory:/job/step", tmp_path / "memory/job"
    (group / "step").mkdir(parents=True)
    for name, text in files.items():
        (group / name).write_text(text)
    (tmp_path / "membership").write_text(line)
    monkeypatch.setattr(memory, "_CGROUPS", tmp_path)
    monkeypatch.setattr(memory, "_MEMBERSHIP", tmp_path / "membership")
    assert memory._container_room() == [500]


@pytest.mark.skipif(
    sys.platform != "linux" or jax.default_backend() != "cpu", reason="needs ulimit -v"
)
@pytest.mark.slow
def test_work_past_a_memory_cap_is_refused_with_its_size():
    program = """
import resource, jax, numpy as np, psutil, ntrf_jax as ntrf
x, y = ntrf.normalize_rows(np.random.default_rng(0).normal(size=(300_000, 3))), np.ones(300_000)
params = ntrf.init_params(jax.random.key(0), 3, 512, 3)
resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 2 * 10**9, -1))
for job in (lambda: ntrf.ntk_bound(x, y, depth=3), lambda: ntrf.ntrf_bound(params, x, y, 1),
            lambda: ntrf.NTKRegressor().fit(x, y), lambda: ntrf.audit(x, x[:, 0] > 0),
            lambda: ntrf.analytic_ntk(x[:30_000], depth=3),
            lambda: ntrf.sgd_sweep([0], 1, x, y, width=10_000, depth=5)):
    try:
        job()
    except MemoryError as error:
        print(error)
"""
    out = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, check=True, timeout=60
    ).stdout
    assert len(re.findall(r"needs [\d.,]+ GB of memory, but [12]\.\d\d GB is available", out)) == 6


def hot_paths():
    key, x, y = jax.random.key(0), jnp.asarray(X), jnp.asarray(Y)
    params = ntrf.init_params(key, 10, 16, 3)
    with float64():
        lazy = with_dtype(LazyKernel.of(PaperChoice(3, "ntk").on(X)[0], X), jnp.float32)
    shift, vectors = jnp.ones(lazy.order), jnp.ones((lazy.order, 1))

    def solve(lazy):
        inverse = iterative.nystrom(lazy, shift, np.arange(8), np.float32)
        return iterative.conjugate_gradients(
            lazy, shift, inverse, iterative.start_iterate(vectors), 0.1, 9
        ).solution

    return [
        (partial(ntrf.analytic_ntk, depth=3), x),
        (partial(ntrf.empirical_ntk, params), x),
        *(
            (partial(ntrf.model_ntk, *own[:2]), own[2])
            for own in (ZOO["cnn"](), ZOO["transformer"]())
        ),
        (lambda x: ntrf.sgd(key, params, x, y, step_size=0.1, held_out=(x, y)).last, x),
        (lambda x: ntrf.ntrf_sgd(key, params, x, y, step_size=0.1).last, x),
        (lambda x: ntrf.train(key, params, x, y, optimizer=optax.adam(0.1)).last, x),
        (lambda vectors: product(lazy, vectors), vectors),
        (lambda _: solve(lazy), x),
        (
            lambda tiles: cholesky._factor_row(tiles, lazy, shift, 1),
            jnp.ones((3, *lazy.grid[1:] * 2)),
        ),
    ]


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@jax.numpy_rank_promotion("allow")
@jax.default_matmul_precision("default")
@pytest.mark.slow
def test_hot_paths_lower_at_full_precision_without_the_host(platform):
    for function, argument in hot_paths():
        text = jax.export.export(jax.jit(function), platforms=[platform])(argument).mlir_module()
        products = [
            line for line in text.splitlines() if re.search("hlo.(dot_general|convolution)", line)
        ]
        assert products
        assert all("HIGHEST" in line for line in products)
        assert not re.search("callback|xf64>", text)
