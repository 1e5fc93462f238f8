"""What a solver brings back to the host, which on an accelerator it must wait for."""

import contextlib

import jax
import numpy as np
import pytest
from oracles import coin_flips, sphere

import ntrf_jax as ntrf
from ntrf_jax.bounds.theorem.system import NewtonSystem


@contextlib.contextmanager
def fetches():
    """Yield the size of each fetched array. JAX's own guard lets a CPU's pass unseen."""
    sizes = []

    def counting(fetch):
        def counted(value, *args, **options):
            sizes.extend(a.size for a in jax.tree.leaves(value) if isinstance(a, jax.Array))
            return fetch(value, *args, **options)

        return counted

    with pytest.MonkeyPatch.context() as patch:
        for module, name in ((np, "asarray"), (np, "array"), (jax, "device_get")):
            patch.setattr(module, name, counting(getattr(module, name)))
        yield sizes


@pytest.mark.parametrize("route", ["dense", "matrix_free"])
@pytest.mark.slow
def test_a_newton_step_fetches_a_few_vectors_and_no_weights(pretend, monkeypatch, route):
    pretend("gpu")
    n, solve, starts = 40, NewtonSystem.solve, []
    params = ntrf.init_params(jax.random.key(0), 30, 50, 3)

    def marked(*args):
        starts.append(len(sizes))
        return solve(*args)

    monkeypatch.setattr(NewtonSystem, "solve", marked)
    with fetches() as sizes:
        bound = ntrf.ntrf_bound(params, sphere(0, n, 30), coin_flips(0, n), [1, 4], route=route)
    assert bound.certified.all()
    assert 0 < max(sizes[starts[0] :]) <= 2 * n
    assert 0 < np.diff(starts).mean() < 60


@pytest.mark.parametrize("route", ["dense", "cached", "matrix_free"])
@pytest.mark.slow
def test_conjugate_gradients_stay_on_the_device(pretend, route):
    pretend("gpu")
    n, counts = 300, []
    for tolerance in (1e-2, 1e-8):
        x, y = sphere(0, n, 6), coin_flips(0, n)
        with fetches() as sizes:
            ntrf.ntk_bound(x, y, depth=3, route=route, tolerance=tolerance, infimum=False)
        counts.append(len(sizes))
    assert 0 < max(sizes) <= 2 * n
    assert max(counts) < 40
