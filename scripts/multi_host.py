"""Compute a complexity and an SGD sweep on all devices of all hosts.

Start it once per process, with `srun python scripts/multi_host.py` under Slurm or on every worker
of a TPU slice. Elsewhere, pass --coordinator, --processes and --rank.
"""

import argparse
import json
import os
from pathlib import Path

import jax
from slurm import own_gpus

import ntrf_jax as ntrf
from ntrf_jax.files import replacing

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--coordinator", help="HOST:PORT of rank 0, which listens on that address only")
parser.add_argument("--processes", type=int)
parser.add_argument("--rank", type=int)
parser.add_argument("--data", default="mnist-5k")
parser.add_argument("--data-dir")
parser.add_argument("--out", type=Path, default=Path("multi_host.json"))
args = parser.parse_args()

jax.distributed.initialize(
    args.coordinator,
    args.processes,
    args.rank,
    local_device_ids=own_gpus(os.environ),
    coordinator_bind_address=args.coordinator,
    heartbeat_timeout_seconds=20,
    shutdown_timeout_seconds=20,
)
mesh = jax.make_mesh((jax.device_count(),), ("devices",))
task = ntrf.binary_task(ntrf.load_dataset(args.data, data_dir=args.data_dir))
results: dict[str, object] = {"data": task.describe(), "devices": jax.device_count()}


def save(name: str, value: object) -> None:
    """Only one process writes, and a file is replaced whole, so a crash loses no earlier result."""
    results[name] = value
    if jax.process_index() == 0:
        with replacing(args.out) as file:
            file.write(json.dumps(results, indent=1).encode())
        print(name, value, flush=True)


save("complexity", ntrf.ntk_bound(task.x, task.y, depth=5, infimum=False, mesh=mesh).complexity)
sweep = ntrf.sgd_sweep(range(3), [1 / 256, 3 / 256], task.x, task.y, width=256, depth=5, mesh=mesh)
save("online_error", sweep.online_error.tolist())
