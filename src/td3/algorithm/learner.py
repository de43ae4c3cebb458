"""The TD3 update (Fujimoto et al. 2018, algorithm 1), and the variables that it changes."""

from functools import partial

import numpy as np

from td3.algorithm.categorical import CategoricalTargets
from td3.algorithm.embedding import SaleLearner
from td3.algorithm.losses import ActorOutput, get_actor_loss_terms, get_critic_loss
from td3.algorithm.optimization import Adam, UpdateCounter
from td3.algorithm.targets import (
    add_target_noise,
    apply_rate_limit,
    compute_cloning_penalty,
    create_target_values,
    polyak_update,
)
from td3.backend.base import Backend, create_variable, ops
from td3.config import Config
from td3.networks.actor_critic import ActorCritic, State
from td3.networks.encoders import ObservationNormalization
from td3.networks.layers import BatchStatistics, Module
from td3.types import Batch, EnvSpec, FeatureExtractorSpec, Normalization, Tensor


class TD3Learner(Module):
    """The algorithm comes first. `__init__`, below it, builds the components that it uses."""

    def update_step(self, batch: Batch, noise: Tensor) -> Tensor:
        """Apply one TD3 update.

        Args:
            batch: Transitions from the replay buffer.
            noise: Standard normal samples for target smoothing, [sample, batch, action].

        Returns:
            The largest absolute TD error of each transition, [batch].
        """
        config, online, target = self.config, self.online, self.target
        observation = self.normalize(batch.observation)
        next_observation = self.normalize(batch.next_observation)
        next_state = target.encode_observation(next_observation)

        # Target policy smoothing: add noise to the next action, so that narrow peaks of Q vanish.
        next_action = target.compute_action(next_state)
        std, noise_clip = config.target_policy_noise, config.target_noise_clip
        actions = [add_target_noise(next_action, z, std, noise_clip) for z in ops.unstack(noise)]
        actions = [apply_rate_limit(action, batch.extras, "next_") for action in actions]

        # Clipped double Q-learning: bootstrap from the smaller target critic.
        outputs = [target.run_critics(next_state, a, (observation, batch.action)) for a in actions]
        next_qs = [self.target_values.select_minimum(q_values) for q_values, _ in outputs]
        next_qs = [self.penalize_value(q, a, batch) for q, a in zip(next_qs, actions, strict=True)]
        reward, next_q = batch.reward / self.reward_scale, sum(next_qs) / len(next_qs)
        target_q = self.target_values.compute_td_target(reward, batch.discount, next_q)

        # Regress every critic on the same target.
        def compute_loss() -> tuple[Tensor, tuple[State, Tensor, BatchStatistics]]:
            state = online.encode_observation(observation)
            q, statistics = online.run_critics(state, batch.action, (next_observation, actions[0]))
            loss, td_errors = self.critic_loss(q, target_q)
            return loss, (state, td_errors, statistics)

        state, td_errors, statistics = self.critic_optimizer.apply_gradient_step(compute_loss)
        online.update_batch_norms(statistics)
        self.update_embedding(batch, state, next_state)

        # Delayed policy updates: the actor and the targets change less often than the critics.
        update_actor = partial(self.update_actor, batch, state, noise[0])
        self.counter.run_periodically(config.policy_delay, update_actor)
        self.counter.run_periodically(self.target_period, self.update_target_networks)
        return ops.max(ops.abs(td_errors), axis=1)

    def update_actor(self, batch: Batch, state: State, noise: Tensor) -> None:
        """Maximize Q(s, π(s)), with any regularization terms."""

        def compute_loss() -> tuple[Tensor, None]:
            pre_tanh = self.online.compute_pre_tanh(state)
            action = apply_rate_limit(ops.tanh(pre_tanh), batch.extras)
            q_values = self.compute_actor_values(state, action, noise)
            output = ActorOutput(pre_tanh, action, q_values, batch)
            return sum(term(output) for term in self.actor_loss_terms), None

        self.actor_optimizer.apply_gradient_step(compute_loss)

    def update_target_networks(self) -> None:
        polyak_update(self.target, self.online, self.config.tau)
        if not self.config.target_actor:
            polyak_update(self.target.actor, self.online.actor, tau=1)
        if self.embedding:  # afterward, so that the targets keep the older encoder
            self.embedding.update_fixed_encoder(self.config.tau)
        self.target_values.update_clip_range()

    def update_embedding(self, batch: Batch, state: State, next_state: State) -> None:
        if self.embedding:
            next_features = next_state.features
            if batch.one_step_observation:
                next_features = self.target.encoder(self.normalize(batch.one_step_observation))
            next_features = self.online.select_actor_features(next_features)
            self.embedding.update_encoder(state.actor_features, batch.action, next_features)

    def compute_actor_values(self, state: State, action: Tensor, noise: Tensor) -> Tensor:
        """Return the Q-values whose mean the actor maximizes, [batch, critic]."""
        if self.config.actor_loss_noise:  # as in the target, so that the actor avoids narrow peaks
            action += self.config.actor_loss_noise * noise
        selection = self.config.actor_climbs
        q_values = self.online.compute_q_values(state, action, 1 if selection == "first" else None)
        return ops.min(q_values, axis=1, keepdims=True) if selection == "min" else q_values

    def penalize_value(self, next_q: Tensor, next_action: Tensor, batch: Batch) -> Tensor:
        """With `critic_cloning`, lower the value of a next action that differs from the logged."""
        if not (weight := self.config.critic_cloning):
            return next_q
        reduction = self.config.cloning_reduction
        return next_q - weight * compute_cloning_penalty(next_action, batch.extras, reduction)

    def compute_next_action(self, batch: Batch) -> Tensor:
        """Return the online actor's action one step after each transition's."""
        observation = self.normalize(batch.one_step_observation or batch.next_observation)
        return self.online.compute_action(self.online.encode_observation(observation))

    def set_normalization(self, normalization: Normalization) -> None:
        if self.config.normalize_observations:
            self.normalize.variables["mean"].assign(normalization.observation_mean)
            self.normalize.variables["inverse_std"].assign(normalization.observation_inverse_std)
        if self.config.scale_rewards:
            self.reward_scale.assign(normalization.reward_scale)
        self.bc_weight.assign(normalization.bc_weight)

    def __init__(
        self,
        config: Config,
        spec: EnvSpec,
        rng: np.random.Generator,
        backend: Backend,
        extractor: FeatureExtractorSpec | None = None,
    ) -> None:
        self.config = config
        self.counter = UpdateCounter(backend, config.policy_delay, config.block_size)
        self.reward_scale, self.bc_weight = create_variable(1.0), create_variable(config.cloning)
        self.variables = {
            "update_count": self.counter.count,
            "reward_scale": self.reward_scale,
            "bc_weight": self.bc_weight,
        }
        self.online = self.add_module("online", ActorCritic(config, spec, rng, extractor))
        self.target = self.add_module("target", ActorCritic(config, spec, rng, extractor))
        self.normalize = self.add_module(
            "normalization", ObservationNormalization(spec, config.normalize_observations)
        )

        def create_optimizer(name: str, prefixes: tuple[str, ...], learning_rate: float) -> Adam:
            parameters = {
                path: variable
                for path, variable in self.online.variables.items()
                if path.startswith(prefixes) and variable.trainable
            }
            optimizer = Adam(backend, parameters, learning_rate, config.weight_decay)
            return self.add_module(name, optimizer)

        self.actor_optimizer = create_optimizer("actor_optimizer", ("actor",), config.actor_lr)
        self.critic_optimizer = create_optimizer(
            "critic_optimizer", ("critic", "encoder"), config.critic_lr
        )

        # Variants of TD3 replace these components before the update is traced.
        self.critic_loss = get_critic_loss(config)
        self.actor_loss_terms = get_actor_loss_terms(
            config, self.bc_weight, self.compute_next_action
        )
        self.target_period = config.sync_every or config.policy_delay
        self.target_values = self.add_module("value_clipper", create_target_values(config))
        if config.n_atoms:
            self.target_values = CategoricalTargets(config.value_limit, config.n_atoms)
            self.critic_loss = self.target_values.compute_loss
        self.embedding = None
        if config.embedding_size:
            sale = SaleLearner(config, self.online, spec.action_dim, config.critic_lr, rng, backend)
            self.embedding = self.add_module("embedding", sale)
        polyak_update(self.target, self.online, tau=1)
