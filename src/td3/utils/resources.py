"""The CPUs and memory that this process may use, within its affinity and control groups."""

import math
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import psutil

FILESYSTEM_ROOT = Path("/")


def get_cpu_ids() -> list[int]:
    """Return the IDs of the logical CPUs that this process may be scheduled on."""
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def get_cpu_count() -> int:
    """Return the number of CPUs in the affinity mask, capped by the cgroup quota (rounded up)."""
    return math.ceil(min(len(get_cpu_ids()), read_cgroup_cpu_limit()))


def get_memory_limit() -> int:
    """Return the physical memory in bytes, capped by the cgroup limit."""
    return int(min(psutil.virtual_memory().total, read_cgroup_memory_limit()))


def read_cgroup_cpu_limit(root: Path = FILESYSTEM_ROOT) -> float:
    """Read the CPU quota that a container or scheduler has set with cgroup v1 or v2.

    Args:
        root: The directory that contains `proc` and `sys`.

    Returns:
        The smallest quota of this process's cgroup and its ancestors in CPUs, or infinity.
    """
    limits = [math.inf]
    for directory in _iterate_cgroup_directories("cpu", root):
        match _read_fields(directory, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"):
            case [quota, period] if quota.isdigit():  # "max" (v2) and "-1" (v1) mean unlimited.
                limits.append(int(quota) / int(period))
    return min(limits)


def read_cgroup_memory_limit(root: Path = FILESYSTEM_ROOT) -> float:
    """Read the memory limit that a container or scheduler has set with cgroup v1 or v2.

    Args:
        root: The directory that contains `proc` and `sys`.

    Returns:
        The smallest limit of this process's cgroup and its ancestors in bytes, or infinity.
    """
    limits = (
        int(field)
        for directory in _iterate_cgroup_directories("memory", root)
        for field in _read_fields(directory, "memory.max", "memory.limit_in_bytes")
        if field.isdigit()
    )
    return min(limits, default=math.inf)


def _iterate_cgroup_directories(controller: str, root: Path) -> Iterator[Path]:
    """Yield the directories of this process's cgroup and its ancestors.

    Some may not exist: a container can mount its own cgroup as the root of the hierarchy while
    /proc/self/cgroup reports the host's path.
    """
    for line in _read_text(root / "proc/self/cgroup").splitlines():
        _, controllers, cgroup_name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):  # Empty in cgroup v2.
            mount_point = root / "sys/fs/cgroup" / (controller if controllers else "")
            cgroup_path = PurePosixPath(cgroup_name.lstrip("/"))
            yield from (mount_point / path for path in (cgroup_path, *cgroup_path.parents))


def _read_fields(directory: Path, *file_names: str) -> list[str]:
    return [field for name in file_names for field in _read_text(directory / name).split()]


def _read_text(path: Path) -> str:
    """Return the content of `path`, or an empty string if it is missing or unreadable."""
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""
