"""CPU and memory limits, read from directory trees laid out as the kernel documents them."""

import math
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from td3.utils.resources import get_cpu_count, read_cgroup_cpu_limit, read_cgroup_memory_limit

# Each case: /proc/self/cgroup, the files under /sys/fs/cgroup, the CPU limit, the memory limit.
CGROUP_CASES = {
    "no_cgroups": ("", {}, math.inf, math.inf),
    "v2_unlimited": ("0::/", {"cpu.max": "max 100000", "memory.max": "max"}, math.inf, math.inf),
    "v2_container": ("0::/", {"cpu.max": "150000 100000", "memory.max": "4096"}, 1.5, 4096),
    "v2_limit_on_ancestor": (
        "0::/job/step",
        {
            "job/cpu.max": "200000 100000",
            "job/memory.max": "1024",
            "job/step/cpu.max": "max 100000",
            "job/step/memory.max": "2048",
            "other_job/memory.max": "1",
        },
        2,
        1024,
    ),
    "v1_container_with_host_path": (
        "4:memory:/docker/a1\n3:cpuset:/\n2:cpu,cpuacct:/docker/a1",
        {
            "cpu/cpu.cfs_quota_us": "50000",
            "cpu/cpu.cfs_period_us": "100000",
            "memory/memory.limit_in_bytes": "8192",
        },
        0.5,
        8192,
    ),
    "v1_memory_only": (
        "4:memory:/job\n1:cpu:/\n0::/",
        {
            "cpu/cpu.cfs_quota_us": "-1",
            "cpu/cpu.cfs_period_us": "100000",
            "memory/memory.limit_in_bytes": "9223372036854771712",
            "memory/job/memory.limit_in_bytes": "512",
        },
        math.inf,
        512,
    ),
}


@pytest.mark.parametrize("case_name", CGROUP_CASES)
def test_smallest_cgroup_limit_applies(case_name, tmp_path):
    membership, cgroup_files, expected_cpus, expected_bytes = CGROUP_CASES[case_name]
    files = {f"sys/fs/cgroup/{name}": f"{text}\n" for name, text in cgroup_files.items()}
    for name, text in (files | {"proc/self/cgroup": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert read_cgroup_cpu_limit(tmp_path) == expected_cpus
    assert read_cgroup_memory_limit(tmp_path) == expected_bytes


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs CPU affinity")
def test_cpu_count_respects_affinity():
    with ThreadPoolExecutor(1) as thread:  # Affinity is per thread, so this one is unaffected.
        thread.submit(os.sched_setaffinity, 0, {min(os.sched_getaffinity(0))}).result()
        assert thread.submit(get_cpu_count).result() == 1
