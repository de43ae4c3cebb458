"""Stable-Baselines3's parameter names, and what replaces each. docs/migrating.md has the table."""

from collections.abc import Iterable

from td3.utils.formatting import format_unknown_name

SB3_POLICY_NAMES = ("MlpPolicy", "CnnPolicy", "MultiInputPolicy")

# Maps SB3's names to the instruction for td3.
SB3_REPLACEMENTS = {
    ("policy",): "Omit it: the networks are chosen from the observation space",
    ("learning_rate",): "Set `actor_lr` and `critic_lr`, without schedules",
    ("policy_kwargs", "net_arch", "features_extractor_class"): (
        "Set `hidden_sizes`, `n_critics` and `extractor` directly"
    ),
    ("action_noise",): 'Set `exploration_noise` to σ, and `noise_kind="ou"` for Ornstein-Uhlenbeck',
    ("train_freq", "gradient_steps"): (
        "Set `updates_per_step` to gradient_steps / (train_freq × environments)"
    ),
    ("replay_buffer_class", "replay_buffer_kwargs"): "For HerReplayBuffer, set `hindsight=True`",
    ("optimize_memory_usage",): "Omit it: replay always stores each observation once",
    ("total_timesteps",): "Call `learn(steps)`",
    ("reset_num_timesteps",): "Omit it: `learn` always continues from the current step",
    ("tensorboard_log", "tb_log_name"): 'Call `learn(steps, out="my-run")`',
    ("verbose", "log_interval", "progress_bar", "stats_window_size"): (
        "Omit it, and read `agent.metrics` or use `td3 train`"
    ),
    ("device",): "Omit it: the backend selects the device",
}


def format_unknown_parameter(kind: str, name: str, known_names: Iterable[str]) -> str:
    """Return the error message for an unknown keyword or flag, which may be an SB3 name."""
    keyword = name.lstrip("-").replace("-", "_").lower()
    for sb3_names, instruction in SB3_REPLACEMENTS.items():
        if keyword in sb3_names:
            return f"{name!r} is a Stable-Baselines3 parameter. {instruction}."
    return format_unknown_name(kind, name, known_names)
