"""How much memory a job may use, and the refusal of jobs that need more."""

import os
from pathlib import Path

import psutil
from jax.sharding import Mesh

from ntrf_jax.devices import default_device, on_cpu

# Below this many bytes, asking the system for its free memory would slow a pure function.
WORTH_CHECKING = 1e8
_CGROUPS = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")


def host_bytes() -> float:
    """Return the least of free RAM, container and address-space limits and `NTRF_MEMORY_GB`."""
    return _capped([psutil.virtual_memory().available, *_container_room(), *_address_room()])


def available_bytes() -> float:
    """Return the room for JAX's arrays: on the default device, or the host's if that is unknown."""
    stats = None if on_cpu() else default_device().memory_stats()
    if not stats or "bytes_limit" not in stats:
        return host_bytes()
    return _capped([stats["bytes_limit"] - stats["bytes_in_use"]])


def _capped(limits: list[float]) -> float:
    if cap := os.environ.get("NTRF_MEMORY_GB"):
        try:
            limits.append(float(cap) * 1e9)
        except ValueError:
            raise ValueError(f"NTRF_MEMORY_GB must be a number; got {cap!r}.") from None
    return max(0, min(limits))


def memory_shares(mesh: Mesh | None) -> int:
    """Return among how many separate memories a mesh divides an array."""
    if mesh is None:
        return 1
    devices = mesh.devices.ravel()
    return len({d.process_index for d in devices}) if devices[0].platform == "cpu" else len(devices)


def require_memory(needed: float, job: str, remedy: str, available: float | None = None) -> None:
    """Raise MemoryError, before anything is allocated, if `needed` bytes are not free."""
    available = available_bytes() if available is None else available
    if needed > available:
        raise MemoryError(
            f"{job} needs {needed / 1e9:,.2f} GB of memory, "
            f"but {available / 1e9:,.2f} GB is available. {remedy}"
        )


def require_host_memory(needed: float, job: str, remedy: str) -> None:
    """The same for NumPy's arrays, which a large accelerator does not make room for."""
    require_memory(needed, job, remedy, host_bytes())


def _container_room() -> list[int]:
    """Room left in each enclosing control group; Slurm sets its limit on an ancestor."""
    if not _MEMBERSHIP.exists():
        return []
    rooms = []
    for line in _MEMBERSHIP.read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers:
            root, limit, used, cache = _CGROUPS, "memory.max", "memory.current", "inactive_file"
        elif "memory" in controllers.split(","):
            root, cache = _CGROUPS / "memory", "total_inactive_file"
            limit, used = "memory.limit_in_bytes", "memory.usage_in_bytes"
        else:
            continue
        member = Path(path.lstrip("/"))
        for group in (root / part for part in (member, *member.parents)):
            if (group / limit).exists() and (size := (group / limit).read_text().strip()) != "max":
                stats = dict(map(str.split, (group / "memory.stat").read_text().splitlines()))
                rooms.append(int(size) - int((group / used).read_text()) + int(stats[cache]))
    return rooms


def _address_room() -> list[int]:
    """Room under `ulimit -v`."""
    if not psutil.LINUX:
        return []
    process = psutil.Process()
    limit, _ = process.rlimit(psutil.RLIMIT_AS)
    return [] if limit == psutil.RLIM_INFINITY else [limit - process.memory_info().vms]
