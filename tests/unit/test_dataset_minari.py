import json

import numpy as np
import pytest
from envs import PointGoalEnv
from gymnasium.envs.registration import EnvSpec

from td3 import read_log
from td3.errors import DatasetError

pytestmark = pytest.mark.filterwarnings("ignore")
DATASET_ID = "tests/goal-v0"


@pytest.fixture
def positions(tmp_path, monkeypatch):
    """Create a dataset of two episodes, and return its `[episode, step, 2]` achieved goals."""
    import minari
    from minari.data_collector import EpisodeBuffer

    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    env, rng = PointGoalEnv(), np.random.default_rng(0)
    observations = [
        {key: rng.random((5, 2), np.float32) for key in env.observation_space} for _ in range(2)
    ]
    steps = {"actions": np.zeros((4, 2), np.float32), "rewards": [0.0] * 4}
    steps |= {"terminations": [False] * 4, "truncations": [False] * 3 + [True]}
    episodes = [EpisodeBuffer(observations=episode, **steps) for episode in observations]
    minari.create_dataset_from_buffers(
        DATASET_ID, episodes, observation_space=env.observation_space, action_space=env.action_space
    )
    return np.array([episode["achieved_goal"] for episode in observations])


def test_dataset_is_read_by_id_or_directory(tmp_path, positions):
    for path in (DATASET_ID, tmp_path / DATASET_ID, tmp_path / DATASET_ID / "data"):
        log = read_log(path)
        assert log.spaces.observation.space == PointGoalEnv().observation_space
        assert np.array_equal(log.transitions.next_observation[:, :2], np.vstack(positions[:, 1:]))
        assert log.transitions.predecessor_distance.tolist() == [0, 1, 1, 1] * 2
    with pytest.raises(DatasetError, match="neither a file nor"):
        read_log("tests/other-v0")


def test_reward_function_receives_structured_observations(positions):
    log = read_log(DATASET_ID, reward_function=lambda *step: step[2]["achieved_goal"][:, 0])
    assert np.array_equal(log.transitions.reward, positions[:, 1:, 0].ravel())


@pytest.mark.parametrize("missing_key", ["observation_space", "action_space", None])
def test_entry_point_is_never_called(tmp_path, positions, missing_key):
    marker, metadata_path = tmp_path / "marker", tmp_path / DATASET_ID / "data/metadata.json"
    metadata = json.loads(metadata_path.read_text())
    metadata["env_spec"] = EnvSpec("Marker-v0", "os:mkdir", kwargs={"path": str(marker)}).to_json()
    metadata.pop(missing_key, None)
    metadata_path.write_text(json.dumps(metadata))
    for path in (DATASET_ID, tmp_path / DATASET_ID):
        if missing_key:
            with pytest.raises(DatasetError, match=f"has no {missing_key}"):
                read_log(path)
        else:
            assert read_log(path).size == 8
    assert not marker.exists()
