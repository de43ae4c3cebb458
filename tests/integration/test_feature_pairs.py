"""Pairwise coverage of features. Each case trains, resumes exactly, and exports."""

from functools import partial
from itertools import combinations, product

import envs
import pytest
from export_runners import assert_export_matches_predict, sample_observations
from helpers import SMALL_CONFIG, assert_resume_is_exact

from td3 import TD3
from td3.backend.base import BACKEND_NAME
from td3.config.presets import PRESETS
from td3.config.resolution import resolve_config
from td3.export.exporting import FORMATS
from td3.types import EnvSpec

pytestmark = [
    pytest.mark.backend,
    pytest.mark.slow,
    pytest.mark.usefixtures("use_fast_compilation"),
]

LARGE_TASK = EnvSpec(1000, 1000)  # for which a preset enables all its components
ENVS = {
    "vector": envs.RawUnitsEnv,
    "nested": envs.NestedSpacesEnv,
    "image": partial(envs.ImageTargetEnv, with_sign=True),
    "goal": partial(envs.PointGoalEnv, length=5, ends_on_goal=False),
}
FEATURES = {
    # "tutorial" has the components of "td3", and "offline" has those of "td3bc".
    "preset": [name for name in PRESETS if name not in ("tutorial", "td3bc")],
    "observation": list(ENVS),
    "n_steps": [1, 3],
    "n_envs": [1, 2],
    "export_format": list(FORMATS),
    "backend": ["tensorflow", "jax"],
}


def generate_pairwise_cases():
    """Yield cases until every pair of values is covered, greedily by the number of new pairs."""
    pairs = {case: set(combinations(enumerate(case), 2)) for case in product(*FEATURES.values())}
    uncovered = set().union(*pairs.values())
    while uncovered:
        best_case = max(pairs, key=lambda case: len(pairs[case] & uncovered))
        uncovered -= pairs[best_case]
        yield best_case


@pytest.mark.parametrize(
    list(FEATURES)[:-1],
    [case[:-1] for case in generate_pairwise_cases() if case[-1] == BACKEND_NAME],
)
def test_features_work_together(preset, observation, n_steps, n_envs, export_format, tmp_path):
    env, preset_config = ENVS[observation], resolve_config(preset, spec=LARGE_TASK)
    settings = SMALL_CONFIG | {
        "hidden_sizes": (8,),
        "embedding_size": min(preset_config.embedding_size, 4),
        "predict_changes": preset_config.predict_changes,
        "policy_averaging": 10 * preset_config.policy_averaging,  # so that a short run averages
        "block_size": 5,  # odd, so that updates are not unrolled, which takes longer to compile
        "learning_starts": 20,
        "n_steps": n_steps,
        "n_envs": n_envs,
        "hindsight": observation == "goal",
        "policy_checkpoints": preset_config.policy_checkpoints and n_envs == 1,
        "eval_every": 40,
        "eval_episodes": 1,
    }
    agent = TD3(env, preset, **settings).learn(60)
    update_count = agent.updates

    resumed = assert_resume_is_exact(agent, env, 40, tmp_path / "run")

    assert 0 < update_count < resumed.updates
    path = tmp_path / f"policy{FORMATS[export_format]}"
    assert_export_matches_predict(resumed, path, sample_observations(env()))
