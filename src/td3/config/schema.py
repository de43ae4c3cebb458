"""Every setting, declared once. Keywords, flags, TOML keys and the reference derive from here.

Each component takes one group, and `Config` inherits all groups to give the flat keywords. The
defaults are the `td3` preset. A saved run that predates a setting takes its default, so the
default of a new setting must preserve the earlier behavior.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Literal, Self

from td3.config.constraints import parse_constraint
from td3.config.sb3_names import format_unknown_parameter
from td3.config.validation import validate_setting
from td3.errors import SettingError


def define_setting(default: Any, help: str, **bounds: float) -> Any:
    return field(default=default, metadata={"help": help, "bounds": bounds})


@dataclass(frozen=True, kw_only=True)
class UpdateConfig:
    """The TD3 update."""

    gamma: float = define_setting(0.99, "Discount factor.", at_least=0, at_most=1)
    tau: float = define_setting(
        0.005, "Polyak coefficient of the target update. 1 copies the weights.", above=0, at_most=1
    )
    policy_delay: int = define_setting(2, "Critic updates per actor update.", at_least=1)
    sync_every: int = define_setting(
        0, "Critic updates per target update. 0 uses policy_delay.", at_least=0
    )
    target_actor: bool = define_setting(
        True, "Delay the target actor by tau. If false, each target update copies the actor."
    )
    target_policy_noise: float = define_setting(
        0.2, "Standard deviation of the target smoothing noise, in normalized units.", at_least=0
    )
    target_noise_clip: float = define_setting(
        0.5, "Limit of the target smoothing noise, in normalized units.", at_least=0
    )
    smoothing_samples: int = define_setting(
        1, "Noisy target actions that each TD target averages.", at_least=1, at_most=256
    )
    critic_loss: Literal["squared", "huber", "pal"] = define_setting(
        "squared",
        "Critic loss. Use huber with prioritized replay. pal has the same expected gradient as "
        "that pair, under uniform replay.",
    )
    priority_exponent: float = define_setting(
        0.4, "Exponent of the TD error in prioritized replay and in pal.", at_least=0, at_most=1
    )
    value_clamp: bool = define_setting(
        False, "Clip bootstrap values to the range of earlier TD targets."
    )
    value_bounds: bool = define_setting(
        False, "Clip bootstrap values to the range of returns that the sampled rewards allow."
    )
    actor_climbs: Literal["first", "mean", "min"] = define_setting(
        "first", "Whether the actor maximizes the first critic, or the mean or minimum of all."
    )
    actor_loss_noise: float = define_setting(
        0.0, "Standard deviation of the noise on the action in the actor loss.", at_least=0
    )
    saturation_penalty: float = define_setting(
        0.0, "Weight of the actor loss term that keeps tanh out of saturation.", at_least=0
    )
    pre_tanh_penalty: float = define_setting(
        0.0, "Weight of the actor loss term on its squared output before tanh.", at_least=0
    )
    action_smoothness_weight: float = define_setting(
        0.0,
        "Weight of the actor loss term on changing the action. Reported returns exclude it.",
        at_least=0,
    )
    cloning: float = define_setting(
        0.0, "Weight of the behavior cloning term in the actor loss: 1/α in TD3+BC.", at_least=0
    )
    critic_cloning: float = define_setting(
        0.0, "Weight of the behavior cloning penalty in the TD target: β₂ in ReBRAC.", at_least=0
    )
    cloning_reduction: Literal["mean", "sum"] = define_setting(
        "mean", "How cloning and critic_cloning combine the squared errors of the actions."
    )
    actor_lr: float = define_setting(3e-4, "Adam learning rate of the actor.", above=0)
    critic_lr: float = define_setting(
        3e-4, "Adam learning rate of the critics and the embedding.", above=0
    )
    weight_decay: float = define_setting(
        0.0, "AdamW's weight decay, for the actor and the critics.", at_least=0
    )


@dataclass(frozen=True, kw_only=True)
class ControlConfig:
    """The controller's inputs and limits."""

    history_length: int = define_setting(
        1,
        "Recent observations that the policy reads, with the actions between them.",
        at_least=1,
        at_most=256,
    )
    action_rate_limit: tuple[float, ...] | None = define_setting(
        None, "Largest change of the action per step, in the environment's units.", above=0
    )
    initial_action: tuple[float, ...] | None = define_setting(
        None,
        "The action that precedes each episode. Without it, the first action has no rate limit.",
    )
    constraints: tuple[str, ...] = define_setting(
        (), 'Limits on info entries or named observations, such as "temperature <= 328".'
    )
    critic_only_keys: tuple[str, ...] = define_setting(
        (), "Members of a Dict observation that only the critics read."
    )
    observation_names: tuple[str, ...] = define_setting(
        (), "A name for each observation feature. The default is the environment's metadata."
    )
    action_names: tuple[str, ...] = define_setting(
        (), "A name for each action. The default is the environment's metadata."
    )


@dataclass(frozen=True, kw_only=True)
class NetworkConfig:
    """Networks."""

    hidden_sizes: tuple[int, ...] = define_setting(
        (256, 256), "Hidden layer widths of the actor and the critics.", at_least=1, at_most=8192
    )
    n_critics: int = define_setting(
        2, "Number of critics. The TD target takes their minimum.", at_least=1, at_most=32
    )
    critic_width_factor: int = define_setting(
        1, "Factor on hidden_sizes for the critics.", at_least=1, at_most=8
    )
    n_atoms: int = define_setting(
        0,
        "Atoms of a categorical critic, whose cross-entropy replaces critic_loss. 0 is scalar.",
        at_least=0,
        at_most=1001,
    )
    value_limit: float = define_setting(
        250.0, "The atoms span ± this discounted return, after any reward scaling.", above=0
    )
    actor_init_std: float = define_setting(
        0.0,
        "Standard deviation of the actor's initial output weights. 0 treats them as any layer.",
        at_least=0,
    )
    embedding_size: int = define_setting(
        0, "Width of TD7's state-action embedding (SALE). 0 disables it.", at_least=0, at_most=8192
    )
    predict_changes: bool = define_setting(
        False, "Also train the embedding to predict the change of the observation."
    )
    action_gain: float = define_setting(
        1.0, "Factor on the action input of the critics and the embedding.", above=0
    )
    value_gain: float = define_setting(
        1.0, "Factor on the critics' output, so that small weights give large values.", above=0
    )
    critic_activation: Literal["relu", "elu"] = define_setting(
        "relu", "Activation of the critics and the embedding. The actor always uses relu."
    )
    layer_norm: bool = define_setting(False, "Apply LayerNorm in the critics.")
    layer_norm_position: Literal["first", "all"] = define_setting(
        "first", "Where layer_norm applies: before the first activation, or after all of them."
    )
    batch_norm: bool = define_setting(
        False, "Apply batch normalization in the critics, over both ends of the transitions."
    )
    normalize_observations: bool = define_setting(
        False, "Standardize observations inside the agent, with running statistics."
    )
    scale_rewards: bool = define_setting(
        False, "Divide rewards inside the agent by their running root mean square."
    )
    precision: Literal["float32", "tf32", "mixed"] = define_setting(
        "float32",
        "tf32 multiplies in TensorFloat-32 on a GPU, and mixed computes inner layers in bfloat16. "
        "Weights and values stay float32.",
    )

    @property
    def max_width(self) -> int:
        return max(self.critic_width_factor * max(self.hidden_sizes), self.embedding_size)


@dataclass(frozen=True, kw_only=True)
class ReplayConfig:
    """Replay."""

    buffer_size: int = define_setting(
        1_000_000,
        "Replay capacity, in addition to any dataset. Unless set, it is reduced to fit in memory.",
        at_least=1,
    )
    batch_size: int = define_setting(256, "Transitions per update.", at_least=1, at_most=65_536)
    n_steps: int = define_setting(
        1, "Rewards summed before the TD target bootstraps.", at_least=1, at_most=1000
    )
    n_steps_need_ends: bool = define_setting(
        False, "Use 1-step returns until an episode has terminated. Setting n_steps disables this."
    )
    n_steps_max_noise: float = define_setting(
        0.0,
        "End an n-step return before an action with more exploration noise. 0 never does.",
        at_least=0,
    )
    recency: float = define_setting(
        0.0,
        "Sample a transition in proportion to its rank, from the oldest, to this power.",
        at_least=0,
        at_most=10,
    )
    random_shift: float = define_setting(
        0.0,
        "Largest random shift of a sampled image, as a fraction of its height and width.",
        at_least=0,
        at_most=0.5,
    )
    prioritized: bool = define_setting(False, "Sample transitions by their last TD error (LAP).")
    hindsight: bool = define_setting(
        False, "Hindsight experience replay (HER), for goal environments."
    )


@dataclass(frozen=True, kw_only=True)
class OfflineConfig:
    """Training with a dataset."""

    validation_fraction: float = define_setting(
        0.0,
        "With a dataset alone: the fraction of its episodes that is held out to select the best "
        "policy. 0 keeps only the latest.",
        at_least=0,
        at_most=0.5,
    )
    dataset_fraction: float = define_setting(
        0.0,
        "With a dataset and an environment: the fraction of each batch that comes from the "
        "dataset. 0 samples all transitions alike.",
        at_least=0,
        at_most=1,
    )
    offline_updates: int = define_setting(
        10_000,
        "With a dataset and an environment: updates before the first environment step.",
        at_least=0,
    )
    cloning_half_life: int = define_setting(
        5000, "Environment steps in which cloning halves. 0 keeps it constant.", at_least=0
    )


@dataclass(frozen=True, kw_only=True)
class CollectionConfig:
    """Exploration and environments."""

    learning_starts: int = define_setting(
        25_000, "Steps of random actions before the first update.", at_least=0
    )
    exploration_noise: float = define_setting(
        0.1, "Standard deviation of the exploration noise, in normalized units.", at_least=0
    )
    max_exploration_noise: float = define_setting(
        0.0,
        "Each episode draws its noise scale from exploration_noise up to this. Setting "
        "exploration_noise alone disables it.",
        at_least=0,
    )
    noise_scale_distribution: Literal["log_uniform", "uniform"] = define_setting(
        "log_uniform", "How an episode draws its noise scale, with max_exploration_noise."
    )
    warm_up_noise: float = define_setting(
        0.0,
        "Standard deviation of the random actions, which follow noise_kind. 0 is uniform.",
        at_least=0,
    )
    noise_kind: Literal["gaussian", "ou", "pink"] = define_setting(
        "gaussian", "Exploration noise: independent, Ornstein-Uhlenbeck, or pink (1/f)."
    )
    noise_half_life: int = define_setting(
        0, "Steps in which the exploration noise halves. 0 keeps it constant.", at_least=0
    )
    n_envs: int = define_setting(1, "Number of parallel environments.", at_least=1, at_most=4096)
    subprocesses: bool = define_setting(False, "Run each environment in its own process.")

    @property
    def has_noise_range(self) -> bool:
        """Whether each episode draws its noise scale."""
        return self.max_exploration_noise > self.exploration_noise


@dataclass(frozen=True, kw_only=True)
class ScheduleConfig:
    """Update schedule and compilation."""

    updates_per_step: float = define_setting(
        1.0, "Updates per transition, for any number of environments.", above=0, at_most=1000
    )
    block_size: int = define_setting(
        32,
        "Updates per compiled call. The behavior policy lags by one to two blocks. Unless set, it "
        "depends on the sizes of the networks and the observation.",
        at_least=1,
        at_most=1024,
    )
    xla: bool = define_setting(
        False,
        "On TensorFlow, compile with XLA. Unless set, it is chosen from the task and the networks.",
    )
    compiled_loop: bool = define_setting(
        True, "With a JAX environment, compile its steps, replay and the updates into one program."
    )
    vmap_seeds: Literal["auto", "always", "never"] = define_setting(
        "auto", "Train the runs of a group or study in one JAX program. auto does so on a GPU."
    )
    policy_checkpoints: bool = define_setting(
        False, "TD7's checkpoints: update between episodes, and keep the most reliable policy."
    )


@dataclass(frozen=True, kw_only=True)
class EvaluationConfig:
    """Evaluation and checkpoints."""

    policy_averaging: float = define_setting(
        0.0,
        "Predict with the actor's weights averaged over about this fraction of the updates.",
        at_least=0,
        at_most=1,
    )
    eval_every: int = define_setting(
        0, "Steps between evaluations. 0 chooses the interval from their cost.", at_least=0
    )
    eval_episodes: int = define_setting(5, "Episodes per evaluation. 0 disables it.", at_least=0)
    eval_max_steps: int = define_setting(
        10_000, "Step limit of an evaluation episode, if no time limit is declared.", at_least=1
    )
    checkpoint_every: int = define_setting(
        0, "Steps between checkpoints. 0 saves every 30 seconds.", at_least=0
    )


@dataclass(frozen=True, kw_only=True)
class Config(
    EvaluationConfig,
    ScheduleConfig,
    CollectionConfig,
    OfflineConfig,
    ReplayConfig,
    NetworkConfig,
    UpdateConfig,
    ControlConfig,
):
    """All settings of a run, validated."""

    def __post_init__(self) -> None:
        for name, config_field in SETTINGS.items():
            object.__setattr__(self, name, validate_setting(config_field, getattr(self, name)))
        for constraint in self.constraints:
            parse_constraint(constraint)
        is_stateful = self.history_length > 1 or self.action_rate_limit is not None
        if self.initial_action is not None and not is_stateful:
            raise SettingError(
                f"initial_action={list(self.initial_action)} has no effect without "
                "action_rate_limit or history_length."
            )
        if self.hindsight and (is_stateful or self.constraints):
            raise SettingError(
                "hindsight cannot be combined with history_length, action_rate_limit or "
                "constraints."
            )
        if self.prioritized and (self.dataset_fraction or self.validation_fraction):
            raise SettingError(
                "prioritized needs dataset_fraction = 0 and validation_fraction = 0; got "
                f"{self.dataset_fraction} and {self.validation_fraction}."
            )
        is_log_uniform = self.noise_scale_distribution == "log_uniform"
        if self.has_noise_range and is_log_uniform and not self.exploration_noise:
            raise SettingError(
                f"max_exploration_noise={self.max_exploration_noise} needs exploration_noise "
                'above 0, or noise_scale_distribution = "uniform".'
            )
        if self.n_atoms == 1:
            raise SettingError("n_atoms must be 0, for a scalar critic, or at least 2; got 1.")
        for name in ("value_clamp", "value_bounds", "critic_cloning"):
            if self.n_atoms and getattr(self, name):
                raise SettingError(
                    f"{name} needs a scalar critic, but n_atoms is {self.n_atoms}. Disable one."
                )
        if self.policy_checkpoints and self.n_envs > 1:
            raise SettingError(
                "policy_checkpoints assesses one policy on whole episodes, so it needs n_envs = 1; "
                f"got {self.n_envs}. Set policy_checkpoints to false."
            )

    @classmethod
    def from_mapping(cls, values: Mapping[str, Any]) -> Self:
        for name in values:
            if name not in SETTINGS:
                raise SettingError(format_unknown_parameter("setting", name, SETTINGS))
        return cls(**values)


SETTINGS = {config_field.name: config_field for config_field in fields(Config)}
SETTING_GROUPS = {
    str(group.__doc__).rstrip("."): [config_field.name for config_field in fields(group)]
    for group in reversed(Config.__bases__)
}
