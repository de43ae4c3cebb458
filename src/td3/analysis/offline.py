"""Evaluates a policy on a dataset, without an environment."""

import weakref
from typing import Any

import numpy as np

from td3.agent import TD3
from td3.datasets import OfflineDataset, read_log
from td3.envs.spaces import Spaces
from td3.errors import DatasetError
from td3.estimation.counterfactual import CounterfactualEstimator, OfflineEvaluation
from td3.replay.buffer import ReplayBuffer
from td3.replay.segments import split_segments
from td3.seeding import RandomStream, create_rng
from td3.training.builder import subtract_offsets
from td3.utils.files import PathLike

MIN_SEGMENT_COUNT = 20
MIN_DATASET_SIZE = 100

# The last estimator of each dataset, so that comparing policies fits the models once.
_estimators: weakref.WeakKeyDictionary[OfflineDataset, tuple[Any, CounterfactualEstimator]] = (
    weakref.WeakKeyDictionary()
)


def evaluate_offline(agent: TD3, dataset: OfflineDataset | PathLike) -> OfflineEvaluation:
    """Estimate the policy's return, and compare it with that of the controller that was logged.

    The logged episodes are replayed with the policy's actions, in an ensemble of models that is
    fitted to the dataset. The result depends only on the policy and the dataset.

    Args:
        agent: Its `predict` is evaluated, with returns discounted by its `gamma`.
        dataset: A path, or the result of `read_log`. Passing the latter again reuses the models.

    Returns:
        `estimated_return`, `behavior_return`, the `interval` of their difference, and a `verdict`.
        The interval is None if the policy's actions lie outside what the dataset supports.

    Raises:
        DatasetError: The dataset is unreadable, too small, has images, or has other columns.
        EnvError: The dataset's spaces differ from the agent's.
    """
    dataset = dataset if isinstance(dataset, OfflineDataset) else read_log(dataset)
    check_dataset(dataset, agent.state.spaces)
    interface, scaler = agent.trainer.interface, agent.state.spaces.action
    arrays = interface.max_change, interface.offset, scaler.center, scaler.half_range
    key = agent.config.gamma, interface.history_length, agent.config.initial_action
    full_key = [*key, *(np.asarray(array).tolist() for array in arrays)]
    if dataset not in _estimators or _estimators[dataset][0] != full_key:
        _estimators[dataset] = full_key, create_estimator(agent, dataset)
    return _estimators[dataset][1].evaluate_policy(agent.trainer.schedule.get_eval_policy())


def check_dataset(dataset: OfflineDataset, spaces: Spaces) -> None:
    if spaces.spec.has_images:
        raise DatasetError("Offline evaluation does not support observations with images.")
    if dataset.size < MIN_DATASET_SIZE:
        raise DatasetError(
            f"Offline evaluation needs at least {MIN_DATASET_SIZE} transitions; got {dataset.size}."
        )
    if not spaces.columns:
        dataset.check_spaces(spaces)
        return
    # The agent's action bounds came from a table, and another table may exceed them.
    for expected, actual in zip(spaces.columns, dataset.spaces.get_names(), strict=True):
        if len(expected) != len(actual) or (expected != actual and set(expected) & set(actual)):
            raise DatasetError(
                f"The agent was trained on the columns {expected}, but the dataset has {actual}. "
                "Select the same columns, in the same order."
            )


def create_estimator(agent: TD3, dataset: OfflineDataset) -> CounterfactualEstimator:
    spaces, interface, gamma = agent.state.spaces, agent.trainer.interface, agent.config.gamma
    buffer = ReplayBuffer(dataset.size, spaces.spec, gamma)
    for chunk in dataset.iterate_normalized_chunks(spaces):
        buffer.add_batch(subtract_offsets(chunk, interface))
    segments = split_segments(buffer.predecessor_distance, gamma, MIN_SEGMENT_COUNT)
    rng = create_rng(0, RandomStream.DATASET_MODELS)
    return CounterfactualEstimator(buffer, interface, segments, np.arange(dataset.size), rng)
