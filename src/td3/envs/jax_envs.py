"""Environments that are pure JAX functions: Gymnasium's functional ones, Playground's and Brax's.

Importing this module imports JAX, so `is_jax_env` is in `wrappers`.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces
from gymnasium.experimental.functional import FuncEnv

from td3.envs.validation import call_user_code
from td3.envs.wrappers import get_time_limit, is_vector_env, iterate_wrappers
from td3.errors import EnvError
from td3.types import Tensor

PRIVILEGED_KEY = "privileged_state"
BRAX_TIME_LIMIT = 1000  # the default of brax.envs.create
# They return no final observation, and reuse one initial state. JaxEnv does their work instead.
BRAX_TRAINING_WRAPPERS = (
    "AutoResetWrapper",
    "BraxAutoResetWrapper",
    "EpisodeWrapper",
    "EvalWrapper",
    "VmapWrapper",
)


class EnvState(NamedTuple):
    simulator_state: Any
    observation: Any
    key: Tensor  # of the episode
    step_count: Tensor


class StepOutput(NamedTuple):
    reward: Tensor
    terminated: Tensor
    is_done: Tensor  # terminated or truncated
    info: dict[str, Tensor]


class JaxEnv(ABC):
    """One environment with a time limit and no automatic reset. `reset` and `step` take a batch."""

    observation_space: Any
    action_space: Any
    time_limit: int | None
    metadata: Mapping[str, Any] = {}
    num_envs: int | None = None  # if the user's object is a batch
    has_physics_engine = False

    def __init__(self) -> None:
        # Compiled once, for all adapters of this environment.
        self.reset = jax.jit(jax.vmap(use_float32(self._reset_episode)))
        self.reset_selected = jax.jit(self._reset_selected)
        self.step = jax.jit(jax.vmap(use_float32(self._step_episode)))

    @abstractmethod
    def reset_simulator(self, key: Tensor) -> tuple[Any, Any]:
        """Return an initial state and its observation."""

    @abstractmethod
    def step_simulator(
        self, state: Any, action: Tensor, key: Tensor
    ) -> tuple[Any, Any, StepOutput]:
        """Return the next state, its observation, and the rest of the step."""

    @abstractmethod
    def render_state(self, state: Any) -> Any:
        """Return an RGB image of one simulator state."""

    def _reset_episode(self, key: Tensor) -> EnvState:
        reset_key, episode_key = jax.random.split(key)
        return create_env_state(*self.reset_simulator(reset_key), episode_key, 0)

    def _reset_selected(self, state: EnvState, keys: Tensor, is_selected: Tensor) -> EnvState:
        def select_rows(initial: Tensor, current: Tensor) -> Tensor:
            return jnp.where(is_selected.reshape(-1, *[1] * (current.ndim - 1)), initial, current)

        selected: EnvState = jax.tree.map(select_rows, self.reset(keys), state)
        return selected

    def _step_episode(self, state: EnvState, action: Tensor) -> tuple[EnvState, StepOutput]:
        key, step_count = jax.random.fold_in(state.key, state.step_count), state.step_count + 1
        simulator_state, observation, output = self.step_simulator(
            state.simulator_state, action, key
        )
        reward, terminated, is_done = (
            convert_to_scalar(name, value)
            for name, value in zip(("reward", "terminated", "done"), output, strict=False)
        )
        # Playground ends an episode whose physics diverged. Its last values are not finite.
        is_finite = jnp.stack([jnp.isfinite(x).all() for x in jax.tree.leaves(observation)]).all()
        has_diverged = (terminated != 0) & ~(is_finite & jnp.isfinite(reward))
        observation = jax.tree.map(
            lambda new, old: jnp.where(has_diverged, old, new).astype(old.dtype),
            observation,
            state.observation,
        )
        info = {
            str(name): convert_to_scalar(name, value)
            for name, value in output.info.items()
            if isinstance(value, jax.Array | np.number | float | int) and jnp.size(value) == 1
        }
        is_done = (is_done != 0) | (step_count == (self.time_limit or 0))
        next_state = create_env_state(simulator_state, observation, state.key, step_count)
        check_state_types(state.simulator_state, next_state.simulator_state)
        reward = jnp.where(has_diverged, 0, reward)
        return next_state, StepOutput(reward, terminated != 0, is_done, info)


class FunctionalEnv(JaxEnv):
    """A Gymnasium `FuncEnv`, alone or within the result of `make` or `make_vec`."""

    def __init__(self, env: Any) -> None:
        super().__init__()
        self.core = getattr(env, "unwrapped", env)
        self.functions = functions = getattr(self.core, "func_env", env)
        self.observation_space, self.action_space = (
            functions.observation_space,
            functions.action_space,
        )
        self.time_limit, self.metadata = get_time_limit(env), getattr(env, "metadata", {})
        if is_vector_env(env):  # its constructor has replaced the methods by batched ones
            self.num_envs, self.time_limit = env.num_envs, self.core.time_limit or None
            self.functions = object.__new__(type(functions))
            attributes = vars(functions).items()
            vars(self.functions).update(x for x in attributes if x[0] not in vars(FuncEnv))

    def reset_simulator(self, key: Tensor) -> tuple[Any, Any]:
        state_key, observation_key = jax.random.split(key)
        state = self.functions.initial(state_key)
        return state, self.functions.observation(state, observation_key)

    def step_simulator(
        self, state: Any, action: Tensor, key: Tensor
    ) -> tuple[Any, Any, StepOutput]:
        functions, keys = self.functions, jax.random.split(key, 4)
        next_state = functions.transition(state, action, keys[0])
        reward = functions.reward(state, action, next_state, keys[1])
        terminated = functions.terminal(next_state, keys[2])
        info = functions.transition_info(state, action, next_state)
        observation = functions.observation(next_state, keys[3])
        return next_state, observation, StepOutput(reward, terminated, terminated, info)

    def render_state(self, state: Any) -> Any:
        self.core.state = state
        return self.core.render()


class BraxEnv(JaxEnv):
    """An environment of MuJoCo Playground or Brax, which share one interface."""

    has_physics_engine = True

    def __init__(self, env: Any) -> None:
        super().__init__()
        config = getattr(env, "_config", {})  # Playground has no public attribute for it
        step_limit = getattr(env, "episode_length", config.get("episode_length", BRAX_TIME_LIMIT))
        self.action_repeat = getattr(env, "action_repeat", config.get("action_repeat", 1))
        self.time_limit = math.ceil(step_limit / self.action_repeat)
        self.num_envs = getattr(env, "batch_size", None)
        self.env = remove_training_wrappers(env)
        if config.get("impl", "jax") != "jax":
            raise EnvError(
                f"The environment has impl={config['impl']!r}, whose state cannot be reset for one "
                'environment of a batch. Create it with config_overrides={"impl": "jax"}.'
            )
        self.action_space = spaces.Box(-1, 1, (env.action_size,))
        keys = jax.ShapeDtypeStruct((1, 2), jnp.uint32)
        state = call_user_code("reset()", jax.eval_shape, self.reset, keys)
        self.observation_space = create_space(state.observation)
        if step_seconds := getattr(env, "dt", None):
            self.metadata = {"render_fps": 1 / (float(step_seconds) * self.action_repeat)}

    def reset_simulator(self, key: Tensor) -> tuple[Any, Any]:
        state = self.env.reset(key)
        return state, state.obs

    def step_simulator(
        self, state: Any, action: Tensor, key: Tensor
    ) -> tuple[Any, Any, StepOutput]:
        def repeat_action(state: Any, _: None) -> tuple[Any, tuple[Tensor, Tensor]]:
            state = self.env.step(state, action)
            return state, (state.reward, state.done != 0)

        state, (rewards, is_done) = jax.lax.scan(repeat_action, state, length=self.action_repeat)
        # Not info["time_out"]: Brax also sets it when its pendulum falls.
        terminated = is_done.any() & (state.info.get("truncation", 0) == 0)
        output = StepOutput(rewards.sum(axis=0), terminated, is_done.any(), state.metrics)
        return state, state.obs, output

    def render_state(self, state: Any) -> Any:
        if hasattr(state, "pipeline_state"):
            return self.env.render([state.pipeline_state])[0]
        return self.env.render(state)


def create_jax_env(env: Any) -> JaxEnv:
    """Convert an object for which `is_jax_env` is true."""
    return BraxEnv(env) if hasattr(env, "action_size") else FunctionalEnv(env)


def remove_training_wrappers(env: Any) -> Any:
    while type(env).__name__ in BRAX_TRAINING_WRAPPERS:
        env = env.env
    for layer in iterate_wrappers(env):
        if (name := type(layer).__name__).endswith(BRAX_TRAINING_WRAPPERS):
            raise EnvError(
                f"Remove the {name} around the environment: td3 batches, resets and truncates it."
            )
    return env


def use_float32(function: Callable[..., Any]) -> Callable[..., Any]:
    """TF32 products, the default on a GPU, would change the dynamics."""

    def call_in_float32(*arguments: Any) -> Any:
        with jax.default_matmul_precision("float32"):
            return function(*arguments)

    return call_in_float32


def create_env_state(*fields: Any) -> EnvState:
    """A value from a Python number has a weak type, which would make `step` compile again."""

    def convert_leaf(value: Any) -> Tensor:
        value_type = jax.typeof(value)
        return jnp.asarray(value, value_type.dtype) if value_type.weak_type else value

    return EnvState(*jax.tree.map(convert_leaf, fields))


def check_state_types(state: Any, next_state: Any) -> None:
    """Raise TypeError if a step changes a type, which a compiled loop cannot carry."""
    before, after = (
        {
            jax.tree_util.keystr(path): f"{leaf.dtype}{list(leaf.shape)}"
            for path, leaf in jax.tree.leaves_with_path(tree)
        }
        for tree in (state, next_state)
    )
    for path in before | after:
        if before.get(path) != after.get(path):
            raise TypeError(
                f"state{path} is {before.get(path, 'missing')} after a reset, but "
                f"{after.get(path, 'missing')} after a step. Give both the same dtype and shape."
            )


def create_space(observations: Any) -> Any:
    """Return the space of one row of `observations`."""
    if isinstance(observations, Mapping):
        return spaces.Dict({key: create_space(member) for key, member in observations.items()})
    if observations.dtype == np.uint8:
        return spaces.Box(0, 255, observations.shape[1:], np.uint8)
    return spaces.Box(-np.inf, np.inf, observations.shape[1:])


def convert_to_scalar(name: str, value: Any) -> Tensor:
    if jnp.size(value) != 1:
        raise ValueError(f"{name} must be one number, but has shape {jnp.shape(value)}")
    return jnp.asarray(value, jnp.float32).reshape(())
