"""Creating environments from `file.py:Name` and `module:id`."""

from pathlib import Path

import pytest
from helpers import COLLECT_ONLY_CONFIG

from td3 import TD3

pytestmark = pytest.mark.usefixtures("working_directory")


def compute_training_return(agent):
    return agent.learn(1000).metrics[0]["train/return"]


def test_file_can_import_siblings_and_have_a_standard_library_name():
    Path("simulator").mkdir()
    Path("simulator/tank_physics.py").write_text("from envs import ConstantRewardEnv")
    Path("simulator/random.py").write_text("from tank_physics import ConstantRewardEnv as Tank")
    agent = TD3("simulator/random.py:Tank", env_kwargs={"length": 4}, **COLLECT_ONLY_CONFIG)
    assert compute_training_return(agent) == 4


def test_module_in_working_directory_can_register_an_id():
    source = "import gymnasium\ngymnasium.register('Own-v0', 'envs:ConstantRewardEnv')"
    Path("registration.py").write_text(source)
    agent = TD3("registration:Own-v0", env_kwargs={"length": 4}, **COLLECT_ONLY_CONFIG)
    assert compute_training_return(agent) == 4


def test_edited_file_is_imported_again():
    for length in (4, 5):
        source = f"import envs\ndef create_env(): return envs.ConstantRewardEnv({length})"
        Path("edited.py").write_text(source)
        assert compute_training_return(TD3("edited.py:create_env", **COLLECT_ONLY_CONFIG)) == length


def test_recorded_env_keeps_its_kwargs_under_another_path(monkeypatch):
    TD3("envs.py:ConstantRewardEnv", env_kwargs={"length": 4}, **COLLECT_ONLY_CONFIG).save("run")
    monkeypatch.chdir("run")
    assert compute_training_return(TD3.load(".", "../envs.py:ConstantRewardEnv")) == 4
