"""Which GPUs a Slurm task should use. JAX alone takes the one with the task's local number."""

import re
from collections.abc import Mapping


def own_gpus(environment: Mapping[str, str]) -> list[int] | None:
    """Return this task's share of the GPUs that it sees, or None to leave the choice to JAX."""
    layout = environment.get("SLURM_STEP_TASKS_PER_NODE")
    visible = environment.get("CUDA_VISIBLE_DEVICES")
    if not layout or not visible or "JAX_LOCAL_DEVICE_IDS" in environment:
        return None
    gpus = list(range(len(visible.split(","))))
    # "2(x3),1" means two tasks on each of three nodes, and one on the next.
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", layout)
    by_node = [int(tasks) for tasks, nodes in runs for _ in range(int(nodes or 1))]
    tasks = by_node[int(environment["SLURM_NODEID"])]
    if "SLURM_GPUS_PER_TASK" in environment or len(gpus) < tasks:  # it sees only its own
        return gpus
    return gpus[int(environment["SLURM_LOCALID"]) :: tasks]
