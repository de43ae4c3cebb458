import pytest

from td3.errors import SettingError
from td3.experiments.executors.local import compute_worker_count

GB = 10**9


@pytest.mark.parametrize(
    ("job_count", "replay_bytes", "cpu_count", "expected_count"),
    [(3, 0, 8, 3), (8, 0, 2, 2), (8, 4 * GB, 8, 3), (8, 8 * GB, 8, 1), (8, 16 * GB, 8, 1)],
)
def test_jobs_cpus_and_memory_limit_worker_count(
    job_count, replay_bytes, cpu_count, expected_count
):
    assert compute_worker_count(job_count, replay_bytes, cpu_count, 16 * GB) == expected_count


def test_replay_buffer_above_memory_limit_is_rejected():
    with pytest.raises(SettingError, match=r"17\.0 GB.*16\.0 GB.*buffer_size"):
        compute_worker_count(1, 17 * GB, 8, 16 * GB)
