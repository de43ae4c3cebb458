"""Named sets of settings. They are data: the learner never receives their names."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

MIN_LARGE_ACTION_DIM = 5
MAX_VECTOR_STEP_UPDATES = 16
MIN_WARM_UP_VECTOR_STEPS = 10

# From a preset's settings, the number of environments and the action length to more settings.
TaskRule = Callable[[dict[str, Any], int, int], dict[str, Any]]


class Preset(NamedTuple):
    summary: str
    overrides: dict[str, Any]  # of the defaults that `Config` declares
    # For MIN_LARGE_ACTION_DIM actions or more: each from a task size (vector_dim × action_dim) up.
    size_overrides: tuple[tuple[int, dict[str, Any]], ...] = ()
    dataset_overrides: dict[str, Any] = {}  # noqa: RUF012 - with a dataset, after OFFLINE_OVERRIDES
    constraint_overrides: dict[str, Any] = {}  # noqa: RUF012 - before size_overrides
    task_rule: TaskRule = lambda settings, env_count, action_dim: {}


def fit_default(settings: dict[str, Any], env_count: int, action_dim: int) -> dict[str, Any]:
    """Replace updates by larger batches for many environments, and share the noise among actions.

    A vector step has at most 16 updates. For k times fewer updates, the batch is √k times larger.
    """
    ratio = settings.get("updates_per_step", 1.0)
    reduction = max(1.0, ratio * env_count / MAX_VECTOR_STEP_UPDATES)
    return {
        "updates_per_step": ratio / reduction,
        "batch_size": settings["batch_size"] * 2 ** round(math.log2(reduction) / 2),
        "learning_starts": max(settings["learning_starts"], MIN_WARM_UP_VECTOR_STEPS * env_count),
        "buffer_size": 1000 * max(1000, env_count),
        "max_exploration_noise": settings["max_exploration_noise"] / action_dim,
    }


def fit_fasttd3(settings: dict[str, Any], env_count: int, action_dim: int) -> dict[str, Any]:
    """The authors count in vector steps."""
    return {
        "updates_per_step": 2 / env_count,
        "learning_starts": MIN_WARM_UP_VECTOR_STEPS * env_count,
        "buffer_size": 51_200 * env_count,
    }


# Applied to a preset without `cloning` that is given a dataset. It replaces the random steps, the
# actor must stay near the actions that the critics were trained on, and row order has no recency.
OFFLINE_OVERRIDES: dict[str, Any] = {"learning_starts": 0, "cloning": 0.4, "recency": 0.0}

# Keeps the critics pessimistic and bounded where the dataset has no actions.
DATASET_UPDATE: dict[str, Any] = {
    "actor_climbs": "min",
    "value_bounds": True,
    "cloning": 1.0,  # a deterministic controller's log needs more than TD3+BC's 0.4
    "tau": 0.05,
    "dataset_fraction": 0.5,
}

# Replaces the correlated exploration of `default`, and the two settings that accompany it.
SMALL_NOISE: dict[str, Any] = {
    "noise_kind": "gaussian",
    "exploration_noise": 0.15,
    "max_exploration_noise": 0.0,
    "warm_up_noise": 0.0,
    "n_steps_max_noise": 0.0,
    "pre_tanh_penalty": 0.0,
}

PRESETS = {
    "default": Preset(
        "TD3 with small networks and additions that learn sooner, in any units.",
        {
            "hidden_sizes": (64, 64),
            "action_gain": 2.0,
            "value_gain": 3.0,
            "layer_norm": True,
            "normalize_observations": True,
            "scale_rewards": True,
            "batch_size": 128,
            "actor_lr": 1e-3,
            "critic_lr": 1e-3,
            "critic_loss": "pal",
            "actor_climbs": "mean",
            "saturation_penalty": 1e-2,
            "n_steps": 3,
            "recency": 1.0,
            "random_shift": 0.05,  # DrQ-v2's 4 pixels of 84
            "tau": 1.0,
            "sync_every": 128,
            "learning_starts": 1000,
            "n_steps_max_noise": 0.3,
            "noise_kind": "pink",
            "warm_up_noise": 2.0,
            "exploration_noise": 0.1,
            "max_exploration_noise": 1.0,
            "pre_tanh_penalty": 5e-3,
            "policy_averaging": 0.05,
        },
        size_overrides=(
            (
                64,
                SMALL_NOISE  # large correlated noise slows the learning of a gait
                | {
                    "learning_starts": 5000,
                    "hidden_sizes": (128, 128),
                    "embedding_size": 64,
                    "updates_per_step": 0.5,
                    "n_steps": 3,  # repeated, so that `td3 presets` prints it as a comment
                    "n_steps_need_ends": True,  # n-step returns can favor a local optimum
                },
            ),
            (
                512,
                {
                    "learning_starts": 10_000,
                    "hidden_sizes": (96, 96),  # batch normalization doubles the critics' batch
                    "embedding_size": 48,
                    "predict_changes": True,
                    "layer_norm": False,
                    "batch_norm": True,
                    "critic_loss": "squared",  # PAL underweights the large errors of rare failures
                    "pre_tanh_penalty": 5e-3,
                    "tau": 0.02,
                    "sync_every": 0,
                },
            ),
            (
                2048,
                {
                    "hidden_sizes": (128, 128),
                    "embedding_size": 0,
                    "predict_changes": False,
                    "critic_loss": "pal",
                    "action_gain": 3.0,
                    "actor_lr": 3e-4,
                    "n_steps_max_noise": 0.3,
                    "actor_loss_noise": 0.2,
                    "pre_tanh_penalty": 0.03,
                },
            ),
        ),
        dataset_overrides=DATASET_UPDATE
        | SMALL_NOISE  # the dataset's policy needs refining, not replacing
        | {"sync_every": 0, "critic_loss": "squared", "actor_loss_noise": 0.0}
        | {"layer_norm": True, "batch_norm": False},
        # Large correlated noise violates constraints whatever the policy does. The Lagrange
        # multipliers would then grow to their maximum, and the policy would be too conservative.
        constraint_overrides=SMALL_NOISE,
        task_rule=fit_default,
    ),
    "td3": Preset("The authors' current reference settings (Fujimoto et al. 2018).", {}),
    "tutorial": Preset(
        "The same update as td3, with small settings for Pendulum.",
        {
            "batch_size": 64,
            "buffer_size": 10_000,
            "actor_lr": 1e-3,
            "critic_lr": 2e-3,
            "learning_starts": 64,
        },
    ),
    "ddpg": Preset(
        "td3 without its three mechanisms: one critic, no delay, no smoothing.",
        {"n_critics": 1, "policy_delay": 1, "target_policy_noise": 0.0},
    ),
    "td7": Preset(
        "TD7 as published (Fujimoto et al. 2023): for environments whose steps are expensive.",
        {
            "embedding_size": 256,
            "critic_activation": "elu",
            "critic_loss": "huber",
            "prioritized": True,
            "value_clamp": True,
            "actor_climbs": "mean",
            "tau": 1.0,
            "sync_every": 250,
            "policy_checkpoints": True,
        },
    ),
    "fasttd3": Preset(
        "FastTD3 (Seo et al. 2025): for many parallel environments and a GPU.",
        {
            "n_envs": 128,
            "batch_size": 32_768,
            "block_size": 2,
            "hidden_sizes": (512, 256, 128),
            "critic_width_factor": 2,
            "n_atoms": 101,
            "actor_init_std": 0.01,
            "actor_climbs": "min",
            "normalize_observations": True,
            "precision": "mixed",
            "weight_decay": 0.1,
            "tau": 0.1,
            "sync_every": 1,
            "target_actor": False,
            "target_policy_noise": 0.001,
            "exploration_noise": 0.001,
            "max_exploration_noise": 0.4,
            "noise_scale_distribution": "uniform",
        },
        task_rule=fit_fasttd3,
    ),
    "td3bc": Preset(
        "TD3+BC (Fujimoto and Gu 2021), with rewards scaled.",
        OFFLINE_OVERRIDES | {"normalize_observations": True, "scale_rewards": True},
    ),
    "rebrac": Preset(
        "ReBRAC (Tarasov et al. 2023), with the penalty weights published for hopper-medium.",
        OFFLINE_OVERRIDES
        | {
            "hidden_sizes": (256, 256, 256),
            "layer_norm": True,
            "layer_norm_position": "all",
            "batch_size": 1024,
            "actor_lr": 1e-3,
            "critic_lr": 1e-3,
            "actor_climbs": "min",
            "cloning": 0.01,
            "critic_cloning": 0.01,
            "cloning_reduction": "sum",
        },
    ),
    "offline": Preset(
        "The default for a dataset alone: TD3+BC with small networks and bounded values.",
        OFFLINE_OVERRIDES
        | DATASET_UPDATE
        | {
            "hidden_sizes": (128, 128),  # 64-64 fell below cloning on a log of mixed quality
            "action_gain": 2.0,
            "value_gain": 3.0,
            "layer_norm": True,
            "normalize_observations": True,
            "scale_rewards": True,
            "batch_size": 128,
            "actor_lr": 1e-3,
            "critic_lr": 1e-3,
            "n_steps": 3,
            "policy_averaging": 0.1,
            "validation_fraction": 0.1,
            "xla": True,  # even for a small task, because there are many updates
        },
    ),
}


def get_default_preset(has_env: bool) -> str:
    return "default" if has_env else "offline"
