"""td3 and its peers behind one interface. Each library is imported only by its own function."""

import hashlib
import os
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import gymnasium as gym
import numpy as np

# The TD3 authors' reference settings, under the names of Stable-Baselines3.
REFERENCE_SETTINGS = {
    "hidden_sizes": [256, 256],
    "batch_size": 256,
    "learning_rate": 3e-4,
    "learning_starts": 25_000,
    "gamma": 0.99,
    "exploration_noise": 0.1,
}


class Learner(NamedTuple):
    learn: Callable  # takes a step count, and returns after the last update has finished
    predict: Callable  # (observation, state) -> (action, state)
    observation: object  # a valid argument of `predict`
    info: dict


def create_td3_learner(env, seed, **settings):
    import td3

    agent = td3.TD3(env, seed=seed, eval_episodes=0, **settings)
    observation = agent.observation_space.sample()

    def learn(step_count):
        agent.learn(step_count)
        agent.predict(observation)  # waits for the pending block of updates

    names = ("hidden_sizes", "batch_size", "updates_per_step")
    info = {name: getattr(agent.config, name) for name in names}
    return Learner(learn, agent.predict, observation, info | {"source": td3.__path__[0]})


def create_sb3_learner(
    algorithm, env, seed, hidden_sizes, exploration_noise, block_size, hindsight=False, **settings
):
    """Create `algorithm`, which follows each `block_size` steps with as many updates."""
    from stable_baselines3 import HerReplayBuffer
    from stable_baselines3.common.noise import NormalActionNoise

    action_shape, observation = env.action_space.shape, env.observation_space.sample()
    if isinstance(observation, dict):
        policy = "MultiInputPolicy"
    else:
        policy = "CnnPolicy" if observation.ndim == 3 else "MlpPolicy"
    agent = algorithm(
        policy,
        env,
        seed=seed,
        train_freq=block_size,
        gradient_steps=block_size,
        action_noise=NormalActionNoise(
            np.zeros(action_shape), np.full(action_shape, exploration_noise)
        ),
        replay_buffer_class=HerReplayBuffer if hindsight else None,
        policy_kwargs={"net_arch": hidden_sizes},
        **settings,
    )

    def learn(step_count):  # SBX reads each block's losses, so no update is pending afterwards
        agent.learn(step_count, reset_num_timesteps=False)

    def predict(observation, state):
        return agent.predict(observation, deterministic=True)

    return Learner(learn, predict, observation, {})


def create_torch_learner(env, seed, thread_count=None, **settings):
    import torch
    from stable_baselines3 import TD3

    torch.set_num_threads(thread_count or torch.get_num_threads())
    learner = create_sb3_learner(TD3, env, seed, **settings)
    return learner._replace(info={name: version(name) for name in ("stable-baselines3", "torch")})


def create_sbx_learner(env, seed, **settings):
    from sbx import TD3

    learner = create_sb3_learner(TD3, env, seed, **settings)
    return learner._replace(info={name: version(name) for name in ("sbx-rl", "jax")})


def create_rltools_learner(env, seed, thread_count=1, **settings):
    """Compile RLtools on first use. Its updates start at step 100, whatever `learning_starts`."""
    os.environ["OPENBLAS_NUM_THREADS"] = str(thread_count)  # read when the module is loaded
    import rltools

    (width,) = set(settings["hidden_sizes"])  # RLtools has one width for all hidden layers
    layer_count, batch_size = len(settings["hidden_sizes"]) + 1, settings["batch_size"]
    # The intervals default to one update of both critics per step, and a policy delay of 2.
    parameters = {
        "ACTOR_HIDDEN_DIM": width,
        "CRITIC_HIDDEN_DIM": width,
        "ACTOR_NUM_LAYERS": layer_count,
        "CRITIC_NUM_LAYERS": layer_count,
        "ACTOR_BATCH_SIZE": batch_size,
        "CRITIC_BATCH_SIZE": batch_size,
        "OPTIMIZER_ALPHA": settings["learning_rate"],
        "N_WARMUP_STEPS": settings["learning_starts"],
        "GAMMA": settings["gamma"],
        "EXPLORATION_NOISE": settings["exploration_noise"],
        "REPLAY_BUFFER_CAP": 1_000_000,
        "STEP_LIMIT": 10**9,
    }
    cache_key = hashlib.sha256(repr((env.spec.id, parameters)).encode()).hexdigest()[:12]
    low, high = env.action_space.low, env.action_space.high
    env.reset(seed=seed)  # RLtools resets without a seed
    is_normalized = (low == -1).all() and (high == 1).all()
    if not is_normalized:
        env = gym.wrappers.RescaleAction(env, np.float32(-1), np.float32(1))
    module = rltools.TD3(
        lambda: env,
        enable_evaluation=False,
        force_blas=True,
        interface_name=cache_key,
        **parameters,
    )
    mapped_files = {Path(word) for word in Path("/proc/self/maps").read_text().split()}
    blas_files = [str(path) for path in mapped_files if path.name.startswith("libopenblas")]
    if not blas_files:
        raise RuntimeError("RLtools did not load OpenBLAS. Install libopenblas-dev.")
    training_state = module.State(seed)

    def learn(step_count):
        for _ in range(step_count):
            training_state.step()

    def predict(observation, state):
        action = training_state.action(observation.astype(np.float32, copy=False))
        return action if is_normalized else low + (action + 1) * (high - low) / 2, None

    info = {"rltools": version("rltools"), "blas": blas_files}
    return Learner(learn, predict, env.observation_space.sample().astype(np.float32), info)


PEER_FACTORIES = {
    "rltools": create_rltools_learner,
    "sbx": create_sbx_learner,
    "sb3": create_torch_learner,
}


def create_learner(library, env, seed, settings):
    """Create a learner for the instance `env`. A peer's `settings` override the reference's."""
    if library == "td3":
        return create_td3_learner(env, seed, **settings)
    return PEER_FACTORIES[library](env, seed, **REFERENCE_SETTINGS | settings)
