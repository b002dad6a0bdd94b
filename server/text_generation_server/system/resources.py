"""The memory, CPU cores and disk space that this process may use, within the limits of its cgroup (v1 or v2)."""

import math
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

import psutil


def available_memory(root: Path = Path("/")) -> int:
    """Returns the number of bytes that can be allocated without swapping or being killed."""
    available = psutil.virtual_memory().available
    for cgroup in _cgroup_folders(root, "memory"):
        limits = _read_integers(cgroup / "memory.max") or _read_integers(cgroup / "memory.limit_in_bytes")
        usages = _read_integers(cgroup / "memory.current") or _read_integers(cgroup / "memory.usage_in_bytes")
        match limits, usages:
            case [limit], [usage]:
                # The page cache counts as usage, but the kernel gives it up on demand.
                available = min(available, limit - usage + _page_cache_bytes(cgroup))
    return max(available, 0)


def usable_cores(root: Path = Path("/")) -> int:
    """Returns the number of physical cores in the affinity mask, capped by the cgroup's CPU quota."""
    num_cores = _count_physical_cores(root)
    for cgroup in _cgroup_folders(root, "cpu"):
        v2_limit = _read_integers(cgroup / "cpu.max")
        v1_limit = _read_integers(cgroup / "cpu.cfs_quota_us") + _read_integers(cgroup / "cpu.cfs_period_us")
        match v2_limit or v1_limit:
            # In cgroup v1, a quota of -1 means no limit.
            case [quota, period] if quota > 0:
                num_cores = min(num_cores, max(1, quota // period))
    return num_cores


def free_disk_bytes(folder: Path) -> float:
    """Returns the free space on the disk that holds `folder`, or that would hold it once it is created."""
    usage = shutil.disk_usage(next((path for path in (folder, *folder.parents) if path.exists()), folder))
    # Some network and object-store mounts report no size at all.
    return usage.free if usage.total else math.inf


def _count_physical_cores(root: Path) -> int:
    if not hasattr(os, "sched_getaffinity"):
        return psutil.cpu_count(logical=False) or 1
    # Two hardware threads of one core share its vector units, so they count once. They have the same sibling list.
    cores: set[str | int] = set()
    for cpu in os.sched_getaffinity(0):
        siblings = _read_text(root / f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        cores.add(siblings or cpu)
    return len(cores)


def _cgroup_folders(root: Path, controller: str) -> Iterator[Path]:
    """Yields the folders of this process's cgroup and its ancestors, since any of them may set the limit."""
    for line in _read_text(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        # The line for cgroup v2 names no controllers.
        if not controllers or controller in controllers.split(","):
            own_cgroup = Path(path.lstrip("/"))
            for cgroup in (own_cgroup, *own_cgroup.parents):
                yield root / "sys/fs/cgroup" / controllers / cgroup


def _page_cache_bytes(cgroup: Path) -> int:
    stat = dict(line.split() for line in _read_text(cgroup / "memory.stat").splitlines())
    # In cgroup v1, only the counters that begin with "total_" include the cgroup's descendants.
    return sum(int(stat.get(f"total_{name}", stat.get(name, 0))) for name in ("active_file", "inactive_file"))


def _read_integers(file: Path) -> list[int]:
    """Returns the integers in a cgroup file. The list is empty if the file is absent, or says "max" for no limit."""
    words = _read_text(file).split()
    return [] if "max" in words else [int(word) for word in words]


def _read_text(file: Path) -> str:
    try:
        return file.read_text()
    except OSError:
        return ""
