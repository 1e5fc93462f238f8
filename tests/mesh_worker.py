"""Checks that work on a mesh equals work on one device. test_devices.py runs it."""

import sys
from functools import partial

import jax
import numpy as np

import ntrf_jax as ntrf
from ntrf_jax.kernels.choice import PaperChoice
from ntrf_jax.precision import float64
from ntrf_jax.solve.problem import pose
from ntrf_jax.solve.system import KernelSystem


def check(mesh, everything):
    x = ntrf.normalize_rows(np.random.default_rng(0).normal(size=(301, 10)))
    y, kernel = np.sign(x[:, 0] * x[:, 1]), partial(ntrf.analytic_ntk, depth=3)
    rows = ntrf.sharded_kernel(kernel, x, mesh=mesh)
    np.testing.assert_allclose(rows.gather(), kernel(x), atol=1e-5)
    assert rows.padded.addressable_shards[0].data.shape == (-(-301 // mesh.size), 301)

    alone = ntrf.ntk_bound(x, y, depth=3)
    spread = ntrf.ntk_bound(
        x, y, depth=3, mesh=mesh, tolerance=1e-7, route="cached" if everything else "matrix_free"
    )
    np.testing.assert_allclose(spread[:2], alone[:2], rtol=1e-6)

    sweep = partial(ntrf.sgd_sweep, [0, 1, 2], 0.01, x[:40], y[:40], width=16, depth=2)
    np.testing.assert_allclose(sweep(mesh=mesh).margins, sweep().margins, atol=1e-4)

    weights = [
        np.random.default_rng(i).normal(size=s) / 3 for i, s in enumerate([(5, 40), (40, 9)])
    ]
    model = ntrf.as_model(
        lambda w, x: jax.nn.relu(x.reshape(-1, 2, 5) @ w[0]).sum(1) @ w[1], weights
    )
    own = partial(ntrf.ntk_bound, x[:61], y[:61], kernel=model, tolerance=1e-7, infimum=False)
    spread = own(mesh=mesh, route="cached" if everything else "matrix_free")
    np.testing.assert_allclose(spread.complexity, own().complexity, rtol=1e-6)
    if everything:
        rows = ntrf.sharded_kernel(partial(ntrf.empirical_ntk, model), x, mesh=mesh)
        np.testing.assert_allclose(rows.gather(), ntrf.empirical_ntk(model, x), atol=1e-4)
        stax, images = ntrf.load_neural_tangents().stax, x[:21].reshape(-1, 5, 2)
        layers = stax.Conv(1, (3,), padding="SAME"), stax.Relu(), stax.GlobalAvgPool()
        fused = partial(ntrf.analytic_ntk, kernel=(kernel_fn := stax.serial(*layers)[2]))
        rows = ntrf.sharded_kernel(fused, images, mesh=mesh)
        np.testing.assert_allclose(rows.gather(), fused(images), atol=1e-6)
        own = partial(ntrf.ntk_bound, images, y[:21], kernel=kernel_fn, infimum=False)
        np.testing.assert_allclose(own(mesh=mesh).complexity, own().complexity, rtol=1e-4)
        one, many = (ntrf.NTKClassifier(3).fit(x, y, mesh=devices) for devices in (None, mesh))
        assert one.ridge_ == many.ridge_
        np.testing.assert_allclose(many.predict_proba(-x), one.predict_proba(-x), atol=1e-2)
        with float64():
            system = KernelSystem(
                pose(PaperChoice(3, "ntk"), x, route="cached", vectors=1, mesh=mesh)[0]
            )
        for array in (system.fast.tiles, system.preconditioner.features):
            assert array.addressable_shards[0].data.size * mesh.size == array.size


if __name__ == "__main__":
    if len(sys.argv) == 1:
        check(jax.make_mesh((2, 2), ("a", "b")), everything=True)
        sys.exit()
    address, rank = sys.argv[1], int(sys.argv[2])
    jax.distributed.initialize(address, 2, rank, coordinator_bind_address=address)
    check(jax.make_mesh((2,), ("a",)), everything=False)
    print("equal", flush=True)
    jax.distributed.shutdown()
