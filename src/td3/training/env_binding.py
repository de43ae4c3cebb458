"""Attaches environments to a trainer, and closes them."""

import logging

import numpy as np

from td3.envs.adapters.base import VectorEnvAdapter
from td3.envs.factory import EnvFactory
from td3.envs.metadata import get_env_metadata, is_same_env
from td3.envs.spaces import Spaces
from td3.envs.structured_actions import create_action_scaler
from td3.errors import EnvError
from td3.training.evaluator import Evaluator
from td3.training.trainer import Trainer

logger = logging.getLogger("td3")


class EnvBinding:
    def __init__(self, trainer: Trainer, factory: EnvFactory, envs: VectorEnvAdapter) -> None:
        state = trainer.state
        if envs.num_envs != state.config.n_envs:
            raise EnvError(
                f"n_envs is {state.config.n_envs}, but this vector environment has {envs.num_envs}."
            )
        if state.config.hindsight:
            envs.compute_goal_rewards(np.empty(0), np.empty(0), [])  # raises now if it cannot
        self.trainer, self.factory, self.envs = trainer, factory, envs
        self.evaluator = Evaluator(trainer, factory)
        self.fingerprint = factory.compute_fingerprint()
        trainer.collector.envs = envs
        if factory.eval_factory:
            self.evaluator.acquire_eval_envs()  # raises now if it cannot be created
        trainer.truncate_episodes()
        if state.spaces.columns:
            adopt_env_structure(state.spaces, envs.spaces)
        state.is_offline = False
        # Even under the same name, the environment's code may have changed.
        state.invalidate_best_return()
        metadata = get_env_metadata(factory)
        if not is_same_env(metadata, state.env_metadata):
            if metadata or state.env_metadata:
                trainer.schedule.reset_threshold()
            state.env_metadata = metadata
        elif metadata and state.env_metadata and "eval" in metadata:
            state.env_metadata = state.env_metadata | {"eval": metadata["eval"]}

    def detect_external_use(self) -> None:
        """Start new episodes if the user stepped or modified their instance since the last call."""
        if self.factory.compute_fingerprint() != self.fingerprint:
            self.trainer.truncate_episodes()
            self.trainer.state.invalidate_best_return()

    def update_fingerprint(self) -> None:
        self.fingerprint = self.factory.compute_fingerprint()

    def close(self) -> None:
        try:
            self.evaluator.close()
        finally:
            self.trainer.collector.envs = None
            self.factory.close_envs(self.envs)


def adopt_env_structure(table_spaces: Spaces, env_spaces: Spaces) -> None:
    """Give an agent that was trained on a table the environment's observation structure."""
    table_spaces.observation = env_spaces.observation
    if (
        table_spaces.action.half_range
        < 0.9 * create_action_scaler(env_spaces.action.space).half_range
    ).any():
        logger.warning(
            "This agent keeps the action bounds of its dataset, %s. For the environment's full "
            "range, train again with both the environment and the dataset.",
            table_spaces.action.space,
        )
