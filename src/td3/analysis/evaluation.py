"""Runs the held-out episodes with an agent, a random policy or the user's baseline controller."""

import inspect
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from td3.agent import TD3
from td3.collection.constraints import ConstraintMonitor
from td3.collection.exploration import Policy
from td3.collection.rollouts import EvaluationResult, Rollout, run_episodes
from td3.config.validation import validate_integer
from td3.envs.adapters.base import VectorEnvAdapter
from td3.envs.adapters.workers import LocalVectorEnv
from td3.envs.factory import EnvFactory
from td3.envs.loading import parse_file_reference
from td3.envs.validation import call_user_code
from td3.errors import EnvError, SettingError
from td3.seeding import TEST_SEED_START
from td3.types import Array

logger = logging.getLogger("td3")


def get_test_seeds(episodes: int, seed: int = TEST_SEED_START) -> range:
    first_seed = validate_integer("seed", seed)
    return range(first_seed, first_seed + validate_integer("episodes", episodes, at_least=1))


def evaluate(
    agent: TD3,
    env: Any,
    episodes: int = 10,
    *,
    seed: int = TEST_SEED_START,
    env_kwargs: dict[str, Any] | None = None,
) -> EvaluationResult:
    """Run whole episodes with the agent's policy, without exploration noise.

    Args:
        agent: The agent.
        env: An environment in any form that `TD3` accepts.
        episodes: The number of episodes.
        seed: The reset seed of the first episode. Later episodes use `seed` + 1, `seed` + 2, ...
        env_kwargs: Keyword arguments for creating the environment.

    Returns:
        `mean_return`, `std_return`, `returns`, `lengths`, `info`, `capped`,
        `info_min`, `info_max`, `mean_action_change`, `violation_episode_count` and
        `worst_constraint_values`.

    Raises:
        EnvError: The environment does not match the agent, raised, or returned an invalid value.
    """
    seeds = get_test_seeds(episodes, seed)
    with agent.open_eval_envs(EnvFactory.from_env(env, env_kwargs)) as envs:
        result = evaluate_agent(agent, envs, seeds)
    if result.capped:
        logger.warning(result.format_step_limit_warning())
    return result


def evaluate_agent(
    agent: TD3,
    envs: VectorEnvAdapter,
    seeds: range,
    on_rollout: Callable[[Rollout], None] | None = None,
) -> EvaluationResult:
    trainer, max_steps = agent.trainer, agent.config.eval_max_steps
    return run_episodes(
        trainer.schedule.get_eval_policy,
        envs,
        seeds,
        max_steps,
        on_rollout=on_rollout,
        interface=trainer.interface,
        constraints=trainer.constraints,
    )


def evaluate_random_policy(
    envs: VectorEnvAdapter,
    seeds: range,
    max_steps: int,
    constraints: ConstraintMonitor | None = None,
) -> EvaluationResult:
    with envs.spaces.use_full_action_range():
        rng, shape = np.random.default_rng(seeds[0]), (envs.num_envs, envs.spaces.action.action_dim)
        return run_episodes(
            lambda: lambda _: rng.uniform(-1, 1, shape),
            envs,
            seeds,
            max_steps,
            constraints=constraints,
        )


def evaluate_baseline(
    baseline: Any,
    envs: VectorEnvAdapter,
    seeds: range,
    max_steps: int,
    constraints: ConstraintMonitor | None = None,
    on_rollout: Callable[[Rollout], None] | None = None,
) -> EvaluationResult:
    """`baseline` maps the environment's whole observation to its action, with no rate limit."""
    env = get_single_env(envs, "A baseline")

    def create_policy() -> Policy:
        controller = reset_baseline(baseline)

        def select_action(_: Array) -> Array:
            action = call_user_code("The baseline", controller, env.raw_observation)
            try:
                return np.clip(envs.spaces.action.normalize_action(action), -1, 1)
            except EnvError as error:
                raise EnvError(f"The baseline's {error}.") from None

        return select_action

    with envs.spaces.use_full_action_range():
        return run_episodes(
            create_policy, envs, seeds, max_steps, on_rollout=on_rollout, constraints=constraints
        )


def parse_baseline(text: str) -> tuple[Path, str]:
    """Return the absolute path and the attribute name in `--baseline FILE.py:NAME`."""
    location = parse_file_reference(text)
    if not location:
        raise SettingError(f"--baseline must have the form FILE.py:NAME; got {text!r}.")
    return location[0].absolute(), location[1]


def reset_baseline(baseline: Any) -> Callable[[Any], Any]:
    """Instantiate a class or reset an object, so that no integrator state outlives its episode."""
    is_class = inspect.isclass(baseline)
    controller: Any = call_user_code("Creating the baseline", baseline) if is_class else baseline
    if hasattr(controller, "reset"):
        call_user_code("The baseline's reset()", controller.reset)
    if callable(controller):
        return controller  # type: ignore[no-any-return]
    if hasattr(controller, "predict"):
        return lambda observation: controller.predict(observation, deterministic=True)[0]
    raise EnvError(f"A baseline must be callable, or have a predict method; got {baseline!r}.")


def get_single_env(envs: VectorEnvAdapter, purpose: str) -> Any:
    """Return an adapter with `raw_observation` and a renderable `env`."""
    if envs.jax_env and envs.num_envs == 1:
        return envs
    if isinstance(envs, LocalVectorEnv):
        return envs.envs[0]
    raise EnvError(
        f"{purpose} needs a single environment, and this is a vector one. Name one with --env."
    )
