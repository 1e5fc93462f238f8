import os
import sys
from types import SimpleNamespace

import jax
import pytest

import ntrf_jax as ntrf
from ntrf_jax import devices

# The package must also work for users who forbid implicit promotion.
jax.config.update("jax_numpy_rank_promotion", "raise")
# Most of the time goes to compiling small programs. XLA's own passes still all run.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")
# Several workers may share a GPU, on which the oracles would also lose digits by default.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
if jax.default_backend() != "cpu":
    jax.config.update("jax_default_matmul_precision", "highest")


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    os.environ["NTRF_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture
def pretend(monkeypatch):
    """Have the package take its forms for another platform. They still run on this one."""

    def on(platform, stats=None):
        device = SimpleNamespace(platform=platform, memory_stats=lambda: stats)
        real = devices.default_device
        for module in list(sys.modules.values()):
            if vars(module or os).get("default_device") is real:
                monkeypatch.setattr(module, "default_device", lambda: device)
        monkeypatch.setattr("ntrf_jax.precision.float64_device", real)
        jax.clear_caches()

    yield on
    jax.clear_caches()


@pytest.fixture(scope="session")
def digits():
    return ntrf.binary_task(ntrf.load_dataset("mnist-5k"))


@pytest.fixture
def command(capsys):
    """Run `ntrf` in this process; return its status, standard output and standard error."""
    from ntrf_jax.cli.main import main

    def run(*words):
        try:
            status = main([str(word) for word in words])
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return run
