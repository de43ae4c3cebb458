"""JAX environments with derivable answers."""

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from gymnasium.experimental.functional import FuncEnv


class CounterEnv(FuncEnv):
    """Observes (episode id, step, 0.1), pays the step, and terminates at step 3 if the id is < 0.5.

    Its reward is NaN at `failure_step`.
    """

    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (3,))
    action_space = gymnasium.spaces.Box(np.float32([0, 7, 295]), np.float32([5, 7, 302]))
    max_episode_steps, failure_step = 5, -1

    def __init__(self, **options):
        super().__init__(options)

    def initial(self, rng, params=None):
        return jnp.array([jax.random.uniform(rng), 0, 0.1])

    def transition(self, state, action, rng, params=None):
        return state.at[1].add(1)

    def observation(self, state, rng, params=None):
        return state

    def reward(self, state, action, next_state, rng, params=None):
        return jnp.where(next_state[1] == self.failure_step, jnp.nan, next_state[1])

    def terminal(self, state, rng, params=None):
        return (state[0] < 0.5) & (state[1] == 3)

    def transition_info(self, state, action, next_state, params=None):
        return {"pinned": action[1], "level": action[2], "is_success": next_state[1] >= 3}


@struct.dataclass
class State:
    obs: dict
    reward: jax.Array
    done: jax.Array
    metrics: dict = struct.field(default_factory=dict)
    info: dict = struct.field(default_factory=dict)


class TargetEnv:
    """The best action is the observed "state". With `diverges`, step 3 is NaN and done."""

    action_size = 1
    episode_length = 10

    def __init__(self, diverges=False):
        self.diverges = diverges

    def reset(self, rng):
        return self.create_state(jax.random.uniform(rng, (1,), minval=-0.7, maxval=0.7), 0.0, 0.0)

    def step(self, state, action):
        target, step_count = state.obs["state"], state.obs["privileged_state"][1] + 1
        has_diverged = self.diverges & (step_count == 3)
        target = jnp.where(has_diverged, jnp.nan, target)
        next_state = self.create_state(target, step_count, -jnp.square(action - target)[0])
        return next_state.replace(done=has_diverged.astype(float), info=state.info)

    def create_state(self, target, step_count, reward):
        observation = {"state": target, "privileged_state": jnp.append(target, step_count)}
        return State(observation, jnp.float32(reward), jnp.float32(0))
