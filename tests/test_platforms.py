"""What differs on other devices and systems, as far as a CPU on Linux can show it."""

import importlib.machinery
import os
import runpy
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import jax
import numpy as np
import pytest
import scipy.sparse
import threadpoolctl

import ntrf_jax as ntrf
from ntrf_jax import devices, memory
from ntrf_jax.compat.threads import serial_blas
from ntrf_jax.linalg.tiling import largest_tile

own_gpus = runpy.run_path(str(Path(__file__).parents[1] / "scripts/slurm.py"))["own_gpus"]


@pytest.mark.parametrize("platform", ["gpu", "tpu"])
def test_an_accelerator_and_its_host_have_their_own_memory(platform, pretend, monkeypatch):
    monkeypatch.setattr(memory, "_container_room", lambda: [2e8])
    pretend(platform, {"bytes_limit": 9e8, "bytes_in_use": 1e8})
    with pytest.raises(MemoryError, match=r"0\.80 GB is available"):
        ntrf.analytic_ntk(np.ones((20_000, 2)), depth=2)
    with pytest.raises(MemoryError, match=r"0\.20 GB is available"):
        ntrf.normalize_rows(scipy.sparse.eye(3000))


@pytest.mark.parametrize("stats", [None, {"bytes_in_use": 0}])
def test_a_device_that_names_no_limit_gets_the_hosts(stats, pretend, monkeypatch):
    monkeypatch.setattr(memory, "_container_room", lambda: [2e8])
    pretend("gpu", stats)
    assert memory.available_bytes() == 2e8


@pytest.mark.parametrize("platform", ["tpu", "METAL"])
def test_float64_goes_to_the_host_or_says_how_to_allow_that(platform, monkeypatch):
    monkeypatch.setattr(devices, "default_device", lambda: SimpleNamespace(platform=platform))
    assert devices.float64_device().platform == "cpu"
    real = jax.local_devices
    monkeypatch.setattr(jax, "local_devices", lambda backend: real(backend="absent"))
    with pytest.raises(RuntimeError, match=f"JAX_PLATFORMS={platform},cpu"):
        ntrf.ntk_bound(np.eye(2), [1, -1], depth=2)


def test_tiles_follow_the_default_device(monkeypatch):
    host = jax.devices("cpu")[0]
    monkeypatch.setattr(jax, "local_devices", lambda backend: [SimpleNamespace(platform="gpu")])
    large = largest_tile()
    with jax.default_device(host):
        assert largest_tile() < large


def test_overlapping_threads_leave_blas_as_it_was():
    def threads():
        return {
            p["num_threads"] for p in threadpoolctl.threadpool_info() if p["user_api"] == "blas"
        }

    with threadpoolctl.threadpool_limits(2, "blas"):
        usual, first, second = threads(), serial_blas(), serial_blas()
        assert 2 in usual  # beside that of a solver's BLAS, which has only one thread
        first.__enter__()
        second.__enter__()
        first.__exit__(None, None, None)
        assert threads() == {1}
        second.__exit__(None, None, None)
        assert threads() == usual


def test_without_neural_tangents_the_error_gives_its_line(monkeypatch):
    monkeypatch.setattr(importlib.machinery.PathFinder, "find_spec", lambda *_: None)
    with pytest.raises(ImportError, match="pip install --no-deps neural-tangents"):
        ntrf.load_neural_tangents.__wrapped__()


@pytest.mark.parametrize(
    ("layout", "node", "task", "visible", "more", "expected"),
    [
        ("1(x2)", 1, 0, "0,1,2,3", {}, [0, 1, 2, 3]),
        ("4(x2)", 0, 3, "0,1,2,3", {}, [3]),
        ("4(x2)", 0, 3, "3", {"SLURM_GPUS_PER_TASK": "1"}, [0]),
        ("2", 0, 1, "2,3", {"SLURM_GPUS_PER_TASK": "2"}, [0, 1]),
        ("4(x2),2", 2, 1, "0,1,2,3", {}, [1, 3]),
        ("2", 0, 1, "", {}, None),
    ],
)
def test_slurm_tasks_share_out_the_gpus(layout, node, task, visible, more, expected):
    names = "SLURM_STEP_TASKS_PER_NODE", "SLURM_NODEID", "SLURM_LOCALID", "CUDA_VISIBLE_DEVICES"
    environment = dict(zip(names, map(str, (layout, node, task, visible)), strict=True))
    assert own_gpus(environment | more) == expected


@pytest.mark.slow
def test_the_device_check_carries_on_past_a_failure(tmp_path):
    (tmp_path / "torch.py").write_text("import os; os.abort()")
    script = Path(__file__).parents[1] / "scripts/check_device.py"
    env = os.environ | {"PYTHONPATH": str(tmp_path)}
    line = [sys.executable, script, "--quick", "pytorch", "sgd-256", "complexity-dense"]
    result = subprocess.run(line, env=env, capture_output=True, text=True, check=False)
    assert (result.returncode, result.stdout.count("× |")) == (1, 2)
    assert "Failed: pytorch, in" in result.stdout


def test_an_old_pytorch_is_named(monkeypatch):
    class Module:
        pass

    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(__version__="2.11.0"))
    monkeypatch.setitem(sys.modules, "torch.nn", SimpleNamespace(Module=Module))
    with pytest.raises(ImportError, match=r"2\.11\.0 is too old"):
        ntrf.as_model(Module())
