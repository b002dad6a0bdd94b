"""The memory and cores that this process may use, within its container's limits."""

import math
import os
from collections.abc import Iterator
from pathlib import Path

import psutil


def available_memory(root: Path = Path("/")) -> int:
    """Bytes that can be allocated without swapping or being killed."""
    available = psutil.virtual_memory().available
    for group in _cgroups(root, "memory"):
        limit = _numbers(group / "memory.max") or _numbers(group / "memory.limit_in_bytes")
        used = _numbers(group / "memory.current") or _numbers(group / "memory.usage_in_bytes")
        if limit and used:
            available = min(available, limit[0] - used[0] + _page_cache(group))
    return max(available, 0)


def usable_cores(root: Path = Path("/")) -> int:
    """Physical cores in the affinity mask, capped by the CPU quota."""
    cores = psutil.cpu_count(logical=False) or 1
    if hasattr(os, "sched_getaffinity"):
        # Two hardware threads of one core share its vector units, so they count once.
        topology = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
        cores = len({_text(root / topology.format(cpu)) or cpu for cpu in os.sched_getaffinity(0)})
    for group in _cgroups(root, "cpu"):
        match _numbers(group / "cpu.max") or _numbers(group / "cpu.cfs_quota_us", group / "cpu.cfs_period_us"):
            case [quota, period] if quota > 0:
                cores = min(cores, max(1, math.floor(quota / period)))
    return cores


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """This process's cgroup and its ancestors, v1 or v2: any of them may set the limit."""
    for line in _text(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            yield from (root / "sys/fs/cgroup" / controllers / folder for folder in (group, *group.parents))


def _page_cache(group: Path) -> int:
    """Cached file pages count as used, but are given up on demand."""
    stat = dict(line.split() for line in _text(group / "memory.stat").splitlines())
    return sum(int(stat.get(f"total_{name}", stat.get(name, 0))) for name in ("active_file", "inactive_file"))


def _numbers(*files: Path) -> list[int]:
    """The files' integers, or none where a file is absent or says "max"."""
    words = [word for file in files for word in _text(file).split()]
    return [] if "max" in words else [int(word) for word in words]


def _text(file: Path) -> str:
    try:
        return file.read_text()
    except OSError:
        return ""
