"""Runs an environment with random actions for a few seconds, and reports what to fix."""

import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np
from gymnasium.spaces import Box

from td3.config import Config
from td3.envs.adapters.base import VectorEnvAdapter
from td3.envs.factory import EnvFactory
from td3.envs.history_check import suggest_history_length
from td3.envs.observations import iterate_subspaces
from td3.errors import EnvError
from td3.types import Array
from td3.utils.resources import get_cpu_count

ROLLOUT_SECONDS = 3.0
MAX_STORED_NUMBERS = 5 * 10**7  # limits the rollout when observations are large
SEEDING_STEP_COUNT = 10
SUBPROCESS_MIN_STEP_SECONDS = 1e-3  # below this, the updates limit the speed, not the environment
TD7_MIN_STEP_SECONDS = 20e-3  # about the cost of a TD7 update
IO_BOUND_ENV_COUNT = 16


class Finding(NamedTuple):
    level: Literal["ok", "warning", "error"]
    text: str


@dataclass
class EnvCheckResult:
    findings: list[Finding] = field(default_factory=list)
    flags: str | None = None  # suggested for `td3 train`

    @property
    def passed(self) -> bool:
        return all(finding.level != "error" for finding in self.findings)


@dataclass
class RandomRollout:
    """The steps of the first environment under random actions."""

    observations: list[Array] = field(default_factory=list)
    episode_steps: list[int] = field(default_factory=list)  # the index within the episode
    actions: list[Array] = field(default_factory=list)
    next_observations: list[Array] = field(default_factory=list)
    rewards: list[float] = field(default_factory=list)
    episodes: list[tuple[int, bool]] = field(default_factory=list)  # length, and terminated
    seconds: float = 0.0
    cpu_seconds: float = 0.0


def check_env(env: Any, env_kwargs: dict[str, Any] | None = None) -> EnvCheckResult:
    """Detect errors that stop training or bias its results, and suggest settings.

    Args:
        env: An environment in any form that `TD3` accepts.
        env_kwargs: Keyword arguments for creating it.

    Returns:
        `findings` as (level, text) pairs, `passed`, and suggested `flags` for `td3 train`.
    """
    result, factory = EnvCheckResult(), EnvFactory(env, env_kwargs)
    findings = result.findings
    try:
        with factory.open_envs() as envs:
            observation_dim, action_dim = envs.spaces.spec[:2]
            sizes = f"observations of size {observation_dim}, actions of size {action_dim}"
            findings.append(Finding("ok", f"Spaces: {sizes}."))
            step_count = min(Config.eval_max_steps, MAX_STORED_NUMBERS // observation_dim)
            rollout = run_random_rollout(envs, step_count, ROLLOUT_SECONDS)
            findings += [*check_values(envs, rollout), check_termination(envs, rollout)]
            history_findings, history_flags = check_history(envs, rollout)
            findings += [*history_findings, check_seeding(envs)]
            is_single = envs.num_envs == 1 and not envs.jax_env
            can_replicate = is_single and supports_multiple_instances(factory)
    except EnvError as error:
        findings.append(Finding("error", str(error)))
        return result
    findings.append(
        Finding("ok", f"Cost: {1e3 * rollout.seconds / len(rollout.rewards):.3g} ms a step.")
    )
    result.flags = " ".join([suggest_flags(rollout, envs, can_replicate), *history_flags])
    if envs.jax_env and (history_flags or envs.spaces.describe_non_vector_parts()):
        result.flags += " --compiled-loop false"
    return result


def run_random_rollout(envs: VectorEnvAdapter, step_count: int, timeout: float) -> RandomRollout:
    rollout, rng, length = RandomRollout(), np.random.default_rng(0), 0
    if envs.jax_env:  # its first calls compile
        envs.reset_envs(np.zeros_like)
        envs.step(np.zeros((envs.num_envs, envs.spaces.spec.action_dim)))
    start_time, start_cpu_time = time.perf_counter(), time.process_time()
    envs.request_reset()
    while len(rollout.rewards) < step_count and rollout.seconds < timeout:
        actions = rng.uniform(-1, 1, (envs.num_envs, envs.spaces.spec.action_dim))
        try:
            observation = envs.reset_envs(
                lambda indices: len(rollout.episodes) * envs.num_envs + indices
            )[0, : envs.spaces.spec.vector_dim].copy()
            step = envs.step(actions)
        except EnvError as error:
            raise EnvError(
                f"Step {len(rollout.rewards) + 1} of random actions: {error}\n"
                "Every action within the bounds must lead to a valid step."
            ) from None
        if step.valid_indices is None or 0 in step.valid_indices:
            rollout.observations.append(observation)
            rollout.episode_steps.append(length)
            rollout.actions.append(actions[0].copy())
            rollout.next_observations.append(step.next_observation[0].copy())
            rollout.rewards.append(float(step.reward[0]))
            length += 1
        if step.done_indices is not None and 0 in step.done_indices:
            rollout.episodes.append((length, bool(step.terminated[0])))
            length = 0
        rollout.seconds = time.perf_counter() - start_time
    if not rollout.rewards:
        raise EnvError("The simulation was unstable in every step. Reduce its time step.")
    rollout.cpu_seconds = time.process_time() - start_cpu_time
    return rollout


def check_values(envs: VectorEnvAdapter, rollout: RandomRollout) -> Iterator[Finding]:
    layout, observations = envs.spaces.observation, np.array(rollout.next_observations, np.float32)
    minimum, maximum = observations.min(axis=0), observations.max(axis=0)
    low, high = get_declared_bounds(envs)
    outside = np.flatnonzero(((minimum < low) | (maximum > high))[: envs.spaces.spec.vector_dim])
    if len(outside):
        index = outside[0]
        yield Finding(
            "warning",
            f"Values outside the observation space, in {len(outside)} of {len(low)} entries: "
            f"{layout.get_names()[index]} ranged from {minimum[index]:.6g} to "
            f"{maximum[index]:.6g}, and its bounds are {low[index]:.6g} and {high[index]:.6g}. "
            "Training ignores these bounds; widen them if the values are correct.",
        )
    else:
        yield Finding(
            "ok", f"Values: finite and within their spaces for {len(observations):,} steps."
        )
    if len(set(rollout.rewards)) == 1 and len(set(rollout.episodes)) <= 1:
        yield Finding(
            "warning",
            f"Every reward was {rollout.rewards[0]:g}, so random actions give no learning signal. "
            "Reward progress, or explore further with --noise-kind pink --max-exploration-noise 1.",
        )


def get_declared_bounds(envs: VectorEnvAdapter) -> Array:
    layout = envs.spaces.observation
    subspaces = dict(iterate_subspaces(layout.space))
    bounds = [
        [space.low.ravel(), space.high.ravel()]
        if isinstance(space := subspaces[leaf.path], Box)
        else [[0] * leaf.flat_dim, [1] * leaf.flat_dim]
        for leaf in layout.leaves
    ]
    with np.errstate(over="ignore"):  # the largest float64 is often used for infinity
        return np.hstack(bounds).astype(np.float32)


def check_termination(envs: VectorEnvAdapter, rollout: RandomRollout) -> Finding:
    episodes = rollout.episodes
    if not episodes and envs.time_limit:
        return Finding("ok", f"Episodes: a time limit of {envs.time_limit:,} steps is declared.")
    if not episodes:
        return Finding(
            "warning",
            f"No episode ended in {len(rollout.rewards):,} steps. If none ever does, training has "
            f"one initial state, and evaluation stops at {Config.eval_max_steps:,} steps. Return "
            "truncated=True at a time limit, or use gymnasium.wrappers.TimeLimit.",
        )
    lengths = Counter(length for length, _ in episodes)
    longest = max(lengths)
    terminations = [terminated for length, terminated in episodes if length == longest]
    if longest > 1 and all(terminations) and len(terminations) >= max(2, len(episodes) / 4):
        return Finding(
            "warning",
            f"{len(terminations)} of {len(episodes)} episodes terminated at exactly step "
            f"{longest:,}, which looks like a time limit. Report it as truncated=True, "
            "terminated=False; otherwise the critics stop bootstrapping at arbitrary states.",
        )
    length_range = f"{min(lengths):,} to {longest:,}" if len(lengths) > 1 else f"{longest:,}"
    return Finding("ok", f"Episodes: {len(episodes):,} ended, after {length_range} steps.")


def check_history(
    envs: VectorEnvAdapter, rollout: RandomRollout
) -> tuple[list[Finding], list[str]]:
    """Return a warning and the flag for history, or empty lists if one observation suffices."""
    spaces = envs.spaces
    if spaces.spec.has_images:  # they may contain what the vector features lack
        return [], []
    suggestion = suggest_history_length(
        np.array(rollout.observations, float),
        spaces.action.compute_values(np.array(rollout.actions)),
        np.array(rollout.next_observations, float),
        np.array(rollout.episode_steps),
    )
    if not suggestion:
        return [], []
    length, feature_index, error_ratio = suggestion
    flag = f"--history-length {length}"
    text = (
        f"Hidden state or dead time: earlier steps predict the next "
        f"{spaces.get_names()[0][feature_index]} with {error_ratio:,.1f} times less error than "
        f"the current step alone. Train with {flag}, or add the missing state to the observation."
    )
    return [Finding("warning", text)], [flag]


def check_seeding(envs: VectorEnvAdapter) -> Finding:
    first, second = (
        run_random_rollout(envs, SEEDING_STEP_COUNT, ROLLOUT_SECONDS / 4) for _ in range(2)
    )
    count = min(len(first.rewards), len(second.rewards))
    if first.rewards[:count] == second.rewards[:count] and np.array_equal(
        first.next_observations[:count], second.next_observations[:count]
    ):
        return Finding("ok", "Seeding: the same seed and actions give the same steps.")
    return Finding(
        "warning",
        "The same seed and actions gave different steps, so runs are not reproducible and "
        "controllers are compared on different episodes. Call super().reset(seed=seed), draw from "
        "self.np_random, and set all state in reset().",
    )


def supports_multiple_instances(factory: EnvFactory) -> bool:
    try:
        with factory.open_envs():
            return True
    except EnvError:
        return False


def suggest_flags(rollout: RandomRollout, envs: VectorEnvAdapter, can_replicate: bool) -> str:
    step_seconds, env_count = rollout.seconds / len(rollout.rewards), envs.num_envs
    # The compiled loop rejects td7's settings.
    use_td7 = step_seconds >= TD7_MIN_STEP_SECONDS and not envs.jax_env
    use_subprocesses = False
    if step_seconds >= SUBPROCESS_MIN_STEP_SECONDS and can_replicate:
        is_io_bound = rollout.cpu_seconds < 0.25 * rollout.seconds
        env_count = IO_BOUND_ENV_COUNT if is_io_bound else get_cpu_count()
        use_subprocesses = env_count > 1
    flags = [f"--preset {'td7' if use_td7 else 'default'} --n-envs {env_count}"]
    if use_subprocesses:
        flags.append("--subprocesses true")
    if use_td7:
        # As published, TD7 assumes normalized units, and waits 25,000 steps before it learns.
        flags.append("--normalize-observations true --scale-rewards true --learning-starts 1000")
        flags += ["--policy-checkpoints false"] * (env_count > 1)
    return " ".join(flags)
