"""Replay is saved incrementally, in an order that survives a power loss."""

import os

from envs import StepCounterEnv
from helpers import COLLECT_ONLY_CONFIG, assert_trees_equal, get_replay_columns

from td3 import TD3
from td3.runs import writer


def test_full_chunks_are_written_once_and_disk_use_is_bounded(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "CHUNK_BYTES", 28 * 30)  # 30 transitions
    agent = TD3(StepCounterEnv, **COLLECT_ONLY_CONFIG | {"buffer_size": 100})
    modification_times = {}
    for step_count in (7, 50, 60, 1, 250, 29):
        agent.learn(step_count).save(tmp_path)
        assert_trees_equal(get_replay_columns(TD3.load(tmp_path)), get_replay_columns(agent))
        chunks = {file: file.stat().st_mtime_ns for file in (tmp_path / "replay").iterdir()}
        assert agent.steps < 100 or 4 <= len(chunks) <= 5
        for file, time in chunks.items():
            assert modification_times.setdefault(file, time) == time


def test_new_files_and_directories_are_synced_before_old_chunk_is_removed(tmp_path, monkeypatch):
    agent = TD3(StepCounterEnv, **COLLECT_ONLY_CONFIG).learn(3)
    agent.save(tmp_path)
    [old_chunk], sync_file, synced_inodes = (tmp_path / "replay").iterdir(), os.fsync, []

    def record_sync(descriptor):
        sync_file(descriptor)
        if old_chunk.exists():
            synced_inodes.append(os.fstat(descriptor).st_ino)

    monkeypatch.setattr(os, "fsync", record_sync)
    agent.learn(3).save(tmp_path)
    [new_chunk] = (tmp_path / "replay").iterdir()
    expected = [new_chunk, new_chunk.parent, tmp_path / "checkpoint.npz", tmp_path]
    assert synced_inodes == [path.stat().st_ino for path in expected]


def test_episode_that_a_restart_interrupts_is_stored_as_truncated(tmp_path):
    TD3(StepCounterEnv, **COLLECT_ONLY_CONFIG).learn(2).save(tmp_path)
    columns = get_replay_columns(TD3.load(tmp_path, StepCounterEnv).learn(2))
    assert columns["observation"][:, 1].tolist() == [0, 1, 0, 1]
    assert columns["successor"].tolist() == [1, -1, 3, -1] and columns["discount"].all()
