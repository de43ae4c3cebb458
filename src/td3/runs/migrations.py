"""Converts a run of format 1 to format 2, in memory.

Reading changes no file. The next checkpoint replaces the old one atomically, and each file states
its own format, so a kill at any moment leaves a readable run. This module describes past formats,
and must not import the code that defines the current one.
"""

import json
import math
from collections import defaultdict
from typing import Any

import numpy as np

from td3.types import Array, StateDict

RENAMED_OPERATIONS = {"part": "slice_reshape", "extract": "feature_extractor"}


def migrate_metadata(metadata: StateDict) -> StateDict:
    return metadata | {
        "dataset_summary": metadata["log"],
        "dataset": None,
        "spaces": metadata["spaces"] | {"names": [[], []]},
    }


def migrate_header(state: StateDict) -> StateDict:
    trainer, goal = state["trainer"], state["goal"]
    env_step_count = trainer["replay"]["added"] - trainer["logged"]
    progress = {
        "step_count": trainer["offline_steps"] + env_step_count,
        "offline_step_count": trainer["offline_steps"],
        "dataset_size": trainer["logged"],
        "is_offline": state["offline"],
        "next_evaluation_step": state["history"]["next_evaluation"],
        "eval_seed_offset": state["history"]["spoilt_seeds"],
        "stop_criteria": {key: replace_infinity(value) for key, value in goal.items()},
    }
    return {"id": state["id"], "chunks": state["chunks"], "progress": progress}


def migrate_checkpoint(state: StateDict, settings: StateDict) -> StateDict:
    trainer, history = state["trainer"], state["history"]
    paths = get_variable_paths(trainer, settings) if trainer["learner"] else {}
    priorities, hindsight, extractor = (
        trainer[key] for key in ("priorities", "hindsight", "extractor")
    )
    checkpointer = trainer["checkpoints"]
    return migrate_header(state) | {
        "history": migrate_history(history),
        "best_policy": history["best"] and migrate_best_policy(history["best"], paths),
        "sample_observations": state["observations"],
        "collector": {
            "episode_indices": np.array(trainer["episodes"]),
            "has_observed": True,
            "observation_offset": None,
        },
        "replay": migrate_replay(trainer["replay"], settings["buffer_size"]),
        "sampler": {
            "processed_count": trainer["admitted"],
            "has_terminal_transition": trainer["has_seen_end"],
            "constraint_penalty": None,
            "trace_cutter": None,
            "index_sampler": priorities
            and {
                "priorities": priorities["weights"],
                "max_priority": priorities["highest"],
                "update_count": priorities["updates"],
            },
            "hindsight": hindsight
            and {
                "relabeled_rows": hindsight["table"],
                "relabeled_transition_ids": hindsight["made_for"],
            },
        },
        "normalizer": {
            "observation": migrate_statistics(trainer["observations"]),
            "reward": migrate_statistics(trainer["rewards"]),
            "reward_limiter": {"largest": np.full((2, 3), np.inf)},  # format 1 clipped no reward
            "observation_range": compute_range(state["observations"]),
            "processed_count": trainer["admitted"],
        },
        "learner": {
            "update_count": trainer["updates"],
            "networks": migrate_networks(trainer, paths),
            "behavior_snapshot": migrate_snapshot(trainer["acting"]),
            "extractor": extractor
            and {"config_json": migrate_extractor_config(extractor[0]), "weights": extractor[1]},
        },
        "schedule": checkpointer
        and {
            "policy": migrate_graph(checkpointer["policy"]),
            "best_min_return": replace_infinity(checkpointer["score"]),
            "uses_multiple_episodes": checkpointer["late"],
            "returns": checkpointer["returns"],
            "prefers_actor": False,
        },
    }


def replace_infinity(value: float) -> float | None:
    """Format 1 wrote Infinity, which is not JSON."""
    return value if math.isfinite(value) else None


def compute_range(rows: Array) -> Array:
    return np.array([rows.min(axis=0, initial=np.inf), rows.max(axis=0, initial=-np.inf)], float)


def migrate_history(history: StateDict) -> StateDict:
    pending_totals: dict[str, list[float]] = defaultdict(lambda: [0.0, 0])
    for episode in history["unreported"]:
        for key, value in episode.items():
            pending_totals[key][0] += value
            pending_totals[key][1] += 1
    return {
        "records": [
            {key: value for key, value in row.items() if math.isfinite(value)}
            for row in history["rows"]
        ],
        "seconds": history["seconds"],
        "evaluation_seconds": history["evaluation_seconds"],
        "episode_count": history["episodes"],
        "pending_totals": dict(pending_totals),
        "warm_up": {"is_complete": True},  # format 1 did not record it
    }


def migrate_best_policy(best: StateDict, paths: dict[str, list[str]]) -> StateDict:
    """The rest of the score is unknown, and is measured when training resumes."""
    unknown = {
        "mean_length": 0.0,
        "mean_value": 0.0,
        "terminated_count": 0,
        "capped_count": 0,
        "violation_count": 0,
    }
    return {
        "step": best["step"],
        "score": {"mean_return": best["mean_return"], **unknown},
        "needs_reevaluation": True,
        "policy": migrate_graph(best["policy"]),
        "networks": migrate_networks(best["trainer"], paths),
        "episode": best["episode"],
    }


def migrate_replay(replay: StateDict, capacity: int) -> StateDict:
    """Convert forward links by buffer index to backward distances in insertion order."""
    successors, insert_count = replay["successor"], replay["added"]
    oldest_id = insert_count - len(successors)
    indices = np.flatnonzero(successors >= 0)
    ranks, successor_ranks = (
        (x - oldest_id) % capacity for x in (indices, successors[indices].astype(np.int64))
    )
    distance = np.zeros(len(successors), np.int32)
    distance[successor_ranks] = successor_ranks - ranks
    return {"insert_count": insert_count, "predecessor_distance": distance}


def migrate_statistics(moments: StateDict) -> StateDict:
    unchanged = {key: moments[key] for key in ("count", "mean", "variance")}
    return unchanged | {"nonzero_count": moments["nonzero"]}


def migrate_extractor_config(config_json: str) -> str:
    """Format 1 never called finalize_state(), and its networks were trained on that output."""
    config = json.loads(config_json)
    config["fields"], config["observation_dim"] = config.pop("parts"), config.pop("size")
    return json.dumps(config | {"finalize_state": False})


def migrate_graph(program: StateDict | None) -> StateDict | None:
    def migrate_node(node: StateDict) -> StateDict:
        attributes = node["options"]
        if node["operation"] == "extract":
            attributes = [migrate_extractor_config(attributes[0])]
        return {
            "operation": RENAMED_OPERATIONS.get(node["operation"], node["operation"]),
            "input_indices": node["sources"],
            "weights": node["weights"],
            "attributes": attributes,
        }

    return program and {"nodes": [migrate_node(node) for node in program["nodes"]]}


def migrate_snapshot(program: StateDict | None) -> StateDict | None:
    actor = migrate_graph(program)
    return actor and {"actor": actor, "critics": None, "reward_scale": 1.0, "losses": {}}


def migrate_networks(trainer: StateDict, paths: dict[str, list[str]]) -> StateDict | None:
    if not trainer["learner"]:
        return None
    variables = {
        path: np.asarray(value)
        for group, values in trainer["learner"].items()
        for path, value in zip(paths[group], values, strict=True)
    }
    return {
        "variables": variables,
        "latest_snapshot": migrate_snapshot(trainer["policy"]),
        "averaged_policy": migrate_graph(trainer["average"]),
    }


def get_variable_paths(trainer: StateDict, settings: StateDict) -> dict[str, list[str]]:
    """Return the path of each array in format 1's positional lists of learner variables."""

    def list_layers(prefix: str, layers: list[str]) -> list[str]:
        return [f"{prefix}/{layer}/{name}" for layer in layers for name in ("kernel", "bias")]

    def list_sale(prefix: str) -> list[str]:
        layers = ["hidden_0", "hidden_1", "output"] if settings["embedding_size"] else []
        return list_layers(f"{prefix}/state", layers) + list_layers(
            f"{prefix}/state_action", layers
        )

    def list_adam(prefix: str, parameters: list[str]) -> list[str]:
        moments = [f"{moment}/{path}" for path in parameters for moment in ("momentum", "velocity")]
        return [
            f"{prefix}/{name}" for name in ("step_count", "learning_rate", *moments, "last_loss")
        ]

    hidden_layers = [f"hidden_{depth}" for depth in range(len(settings["hidden_sizes"]))]
    head = ["projection"] * bool(settings["embedding_size"]) + hidden_layers + ["output"]
    actor, sale = list_layers("actor", head), list_sale("sale")
    critics = [p for i in range(settings["n_critics"]) for p in list_layers(f"critic_{i}", head)]
    online = trainer["learner"]["online"]
    encoder_weights = online[len(actor) + len(critics) : len(online) - len(sale)]
    critics += get_encoder_paths(encoder_weights, trainer)
    embedding = list_sale("encoder")
    if sale and settings["predict_changes"]:
        embedding += ["delta_head/kernel", "delta_head/bias"]
    embedding += list_adam("optimizer", embedding) if sale else []
    normalization = ["normalization/mean", "normalization/inverse_std"]
    clipper = ["value_clipper/running_range", "value_clipper/clip_range"]
    return {
        "online": [f"online/{path}" for path in actor + critics + sale],
        "target": [f"target/{path}" for path in actor + critics + sale],
        "actor_descent": list_adam("actor_optimizer", actor),
        "critic_descent": list_adam("critic_optimizer", critics),
        "embedding": [f"embedding/{path}" for path in embedding],
        "clamp": clipper * settings["value_clamp"],
        "scales": normalization * settings["normalize_observations"]
        + ["reward_scale", "bc_weight"],
        "updates": ["update_count"],
    }


def get_encoder_paths(weights: list[Array], trainer: StateDict) -> list[str]:
    """Keras interleaved the layers of several images, so find each in the policy by its value."""
    if trainer["extractor"]:
        return [f"encoder/extractor/{index}" for index in range(len(weights))]
    paths: dict[bytes, str] = {}
    image_index, conv_count, previous_operation = -1, 0, ""
    for node in trainer["policy"]["nodes"]:
        operation, layer = node["operation"], None
        if operation == "channels_last":
            image_index, conv_count = image_index + 1, 0
        elif operation == "conv":
            layer, conv_count = f"conv_{conv_count}", conv_count + 1
        elif previous_operation == "flatten":
            layer = "output"
        named_weights: Any = zip(("kernel", "bias"), node["weights"], strict=True) if layer else ()
        for name, weight in named_weights:
            paths[weight.tobytes()] = f"encoder/image_{image_index}/{layer}/{name}"
        previous_operation = operation
    return [paths[weight.tobytes()] for weight in weights]
