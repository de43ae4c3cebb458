"""Stable-Baselines3's parameter names get an instruction that works."""

import re

import pytest
from envs import PointGoalEnv
from helpers import COLLECT_ONLY_CONFIG, ROOT

from td3 import TD3
from td3.backend.base import keras
from td3.config.sb3_names import SB3_POLICY_NAMES, SB3_REPLACEMENTS
from td3.errors import EnvError, SettingError

INSTRUCTIONS = {name: text for names, text in SB3_REPLACEMENTS.items() for name in names}
EXTRACTOR = keras.Sequential([keras.Input((3,)), keras.layers.Dense(2)])
# The keywords of TD3 and of learn that result from following each instruction.
FIXES = {
    "learning_rate": ({"actor_lr": 1e-3, "critic_lr": 1e-3}, {}),
    "policy_kwargs": ({"hidden_sizes": (4, 3), "n_critics": 1, "extractor": EXTRACTOR}, {}),
    "action_noise": ({"exploration_noise": 0.2, "noise_kind": "ou"}, {}),
    "train_freq": ({"updates_per_step": 0.5}, {}),
    "replay_buffer_class": ({"hindsight": True}, {}),
    "total_timesteps": ({}, {"steps": 5}),
    "tensorboard_log": ({}, {"steps": 5, "out": "my-run"}),
}


@pytest.mark.parametrize("name", INSTRUCTIONS)
def test_sb3_keyword_and_flag_raise_instruction(name, run_cli):
    with pytest.raises(SettingError, match=re.escape(INSTRUCTIONS[name])):
        TD3("Pendulum-v1", **{name: 1})
    with pytest.raises(SettingError, match=re.escape(INSTRUCTIONS[name])):
        TD3("Pendulum-v1", **COLLECT_ONLY_CONFIG).learn(**{name: 1})
    exit_code, _, stderr = run_cli("train", "Pendulum-v1", "--" + name.replace("_", "-"), 1)
    assert exit_code and INSTRUCTIONS[name] in " ".join(stderr.split())


@pytest.mark.parametrize("policy", SB3_POLICY_NAMES)
def test_sb3_policy_argument_raises_instruction(policy):
    with pytest.raises(EnvError, match=re.escape("Omit it and call TD3(env)")):
        TD3(policy, PointGoalEnv())


@pytest.mark.usefixtures("working_directory")
@pytest.mark.parametrize("name", [names[0] for names in SB3_REPLACEMENTS])
def test_following_instruction_trains(name):
    instruction = INSTRUCTIONS[name]
    settings, arguments = ({}, {}) if instruction.startswith("Omit it") else FIXES[name]
    code_spans = re.findall("`(.*?)`", instruction) if name in FIXES else []
    keywords = re.findall(r"\w+", re.sub(r"learn\(|=[^ ]+", "", " ".join(code_spans)))
    assert set(keywords) == {*settings, *arguments}
    env = PointGoalEnv if "hindsight" in settings else "Pendulum-v1"
    agent = TD3(env, **COLLECT_ONLY_CONFIG, **settings).learn(**{"steps": 5} | arguments)
    assert agent.steps == 5
    for setting in settings.keys() - {"extractor"}:
        assert getattr(agent.config, setting) == settings[setting]


def test_migration_guide_lists_same_instructions():
    page = (ROOT / "docs/migrating.md").read_text(encoding="utf-8")
    table = page.partition("| Parameter | In td3 |\n| --- | --- |\n")[2].partition("\n\n")[0]
    assert table.splitlines() == [
        f"| {', '.join(f'`{name}`' for name in names)} | {instruction} |"
        for names, instruction in SB3_REPLACEMENTS.items()
    ]
