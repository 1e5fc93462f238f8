import contextlib
import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

WORKER = Path(__file__).with_name("mesh_worker.py")
EXAMPLE = WORKER.parents[1] / "scripts/multi_host.py"


@pytest.fixture
def start():
    """Start Python on CPU devices; whatever still runs at the end is killed."""
    with contextlib.ExitStack() as stack:

        def start(*words, devices=1):
            env = {**os.environ, "JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices)}
            pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
            process = stack.enter_context(
                subprocess.Popen([sys.executable, *map(str, words)], env=env, **pipes)
            )
            stack.callback(process.kill)
            return process

        yield start


@pytest.fixture
def address():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{probe.getsockname()[1]}"


def finish(process):
    output = process.communicate(timeout=200)[0]
    assert process.returncode == 0, output
    return output


@pytest.mark.slow
def test_four_devices_equal_one(start):
    finish(start(WORKER, devices=4))


@pytest.mark.slow
def test_two_processes_equal_one(start, address):
    for process in [start(WORKER, address, rank) for rank in (0, 1)]:
        assert "equal" in finish(process)


@pytest.mark.slow
def test_a_dead_process_ends_the_other_and_keeps_earlier_results(start, address, tmp_path):
    words = EXAMPLE, "--coordinator", address, "--processes", 2
    writer, other = (start(*words, "--rank", r, "--out", tmp_path / f"{r}.json") for r in (0, 1))
    assert any(line.startswith("complexity") for line in writer.stdout)
    other.kill()
    writer.communicate(timeout=200)
    assert writer.returncode != 0
    assert [file.name for file in tmp_path.iterdir()] == ["0.json"]
    assert json.loads((tmp_path / "0.json").read_text())["complexity"] == pytest.approx(
        0.391953, rel=1e-4
    )
