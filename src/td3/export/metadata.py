"""The names and ranges that every export carries."""

from typing import Any

import numpy as np

from td3.export.controller import Controller
from td3.export.guard import STATUS_CODES
from td3.types import Array


def convert_range_to_json(limits: Array) -> list[list[float] | None]:
    """Return [low, high] for each feature, or None if it has no range."""
    return [pair.tolist() if np.isfinite(pair).all() else None for pair in limits.T]


def create_metadata(controller: Controller) -> dict[str, Any]:
    """Return JSON values that describe the inputs and outputs of `controller.graph`."""
    spaces, guard = controller.trained.spaces, controller.guard
    observation_names, action_names = spaces.get_names()
    images = [
        f"{field.name}, {list(field.shape)} pixels of 0 to 255 in row-major order"
        for field in spaces.spec.image_fields
    ]

    (initial_action,) = spaces.action.compute_values(
        controller.trained.interface.initial_action[None]
    )
    return {
        "observation": observation_names + images,
        "training_range": convert_range_to_json(guard.training_range),
        "accepted_range": convert_range_to_json(guard.accepted_range),
        "action": action_names,
        "action_range": convert_range_to_json(np.array([spaces.action.low, spaces.action.high])),
        "initial_action": [float(f"{value:.7g}") for value in initial_action],
        "fallback_action": None
        if guard.fallback_action is None
        else guard.fallback_action.tolist(),
        "state_size": controller.graph.state_dim,
        "status": STATUS_CODES,
    }
