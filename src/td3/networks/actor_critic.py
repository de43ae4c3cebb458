"""The actor π(s), the critics Q(s, a), and the encoders that they share."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from td3.backend.base import keras, ops
from td3.config.schema import NetworkConfig
from td3.networks.encoders import CustomEncoder, Observation, ObservationEncoder, SaleEncoder
from td3.networks.layers import MLP, BatchNormDense, BatchStatistics, Dense, Module
from td3.networks.operations import apply_operation, concatenate_features, scale_features
from td3.types import EnvSpec, FeatureExtractorSpec, Tensor


class State(NamedTuple):
    """An encoded observation."""

    features: Tensor
    actor_features: Tensor  # without the critic-only features
    embeddings: list[Tensor]  # [z_s] of the actor's features, or empty without an embedding


class Head(Module):
    """An MLP over an input and, in TD7, `embedding_count` embeddings."""

    def __init__(
        self,
        config: NetworkConfig,
        layer_sizes: Sequence[int],
        embedding_count: int,
        rng: np.random.Generator,
        activation: str = "relu",
        layer_norm_position: str | None = None,
        hidden_type: type[Dense] = Dense,
    ) -> None:
        super().__init__()
        if width := config.embedding_size:
            self.projection = self.add_module("projection", Dense(layer_sizes[0], width, rng))
            layer_sizes = [width * (1 + embedding_count), *layer_sizes[1:]]
        self.mlp = MLP(
            layer_sizes, activation, rng, config.precision, layer_norm_position, hidden_type
        )
        self.variables |= self.mlp.variables

    def __call__(
        self, x: Tensor, embeddings: Sequence[Tensor], statistics: BatchStatistics | None = None
    ) -> Tensor:
        if embeddings:  # give the input the scale of the embeddings before concatenating them
            x = concatenate_features(
                apply_operation("avg_l1_norm", self.projection(x)), *embeddings
            )
        return self.mlp(x, statistics)


class Actor(Head):
    """Maps features to the action before its tanh."""

    def __init__(
        self, config: NetworkConfig, feature_dim: int, action_dim: int, rng: np.random.Generator
    ) -> None:
        super().__init__(config, [feature_dim, *config.hidden_sizes, action_dim], 1, rng)
        if config.actor_init_std:
            kernel, bias = self.mlp.output_layer.weights
            kernel.assign(rng.normal(0, config.actor_init_std, kernel.shape).astype(np.float32))
            bias.assign(ops.zeros(bias.shape))


class Critic(Head):
    """Maps concatenated features and action to one Q-value, or to the logits of `n_atoms`."""

    def __init__(self, config: NetworkConfig, input_dim: int, rng: np.random.Generator) -> None:
        widths = [config.critic_width_factor * width for width in config.hidden_sizes]
        super().__init__(
            config,
            [input_dim, *widths, config.n_atoms or 1],
            2,
            rng,
            config.critic_activation,
            config.layer_norm_position if config.layer_norm else None,
            BatchNormDense if config.batch_norm else Dense,
        )


class ActorCritic(Module):
    """One copy of all networks. The learner has two: the online networks and their targets."""

    def __init__(
        self,
        config: NetworkConfig,
        spec: EnvSpec,
        rng: np.random.Generator,
        extractor: FeatureExtractorSpec | None,
    ) -> None:
        super().__init__()
        self.config = config
        encoder = CustomEncoder(extractor) if extractor else ObservationEncoder(spec, rng)
        self.encoder = self.add_module("encoder", encoder)
        feature_dim, action_dim = encoder.feature_dim, spec.action_dim
        self.actor_indices = np.setdiff1d(np.arange(feature_dim), spec.critic_only_indices).tolist()
        self.actor_feature_dim = actor_dim = len(self.actor_indices)
        self.sale = (
            self.add_module("sale", SaleEncoder(config, actor_dim, action_dim, rng))
            if config.embedding_size
            else None
        )
        self.actor = self.add_module("actor", Actor(config, actor_dim, action_dim, rng))
        self.critics = [
            self.add_module(f"critic_{index}", Critic(config, feature_dim + action_dim, rng))
            for index in range(config.n_critics)
        ]

    def encode_observation(self, observation: Observation) -> State:
        features = self.encoder(observation)
        actor_features = self.select_actor_features(features)
        embeddings = [self.sale.embed_state(actor_features)] if self.sale else []
        return State(features, actor_features, embeddings)

    def select_actor_features(self, features: Tensor) -> Tensor:
        if self.actor_feature_dim == self.encoder.feature_dim:
            return features
        return apply_operation("gather", features, attributes=[self.actor_indices])

    def compute_pre_tanh(self, state: State) -> Tensor:
        return self.actor(state.actor_features, state.embeddings)

    def compute_action(self, state: State) -> Tensor:
        return apply_operation("tanh", self.compute_pre_tanh(state))

    def scale_action(self, action: Tensor) -> Tensor:
        """Scale the action so that the features do not dominate it when there are many."""
        return scale_features(action, self.config.action_gain)

    def compute_q_values(
        self, state: State, action: Tensor, critic_count: int | None = None
    ) -> Tensor:
        """Return Q(s, a) as [batch, critic], from all critics or the first `critic_count`."""
        outputs = self._call_critics(state, action, self.critics[:critic_count])
        if self.config.n_atoms:
            limit = [self.config.value_limit]
            outputs = [apply_operation("expectation", x, attributes=limit) for x in outputs]
        return concatenate_features(*outputs)

    def run_critics(
        self, state: State, action: Tensor, other_batch: tuple[Observation, Tensor]
    ) -> tuple[Tensor, BatchStatistics]:
        """Run the critics for the TD loss.

        Args:
            state: The encoded observations.
            action: [batch, action].
            other_batch: The observations and actions at the other end of the transitions. Batch
                normalization takes its statistics over both ends, because stored actions and the
                policy's differ in distribution (Bhatt et al. 2024).

        Returns:
            Q-values as [batch, critic] or logits as [batch, critic, atom], and the statistics
            for `update_batch_norms`.
        """
        statistics: BatchStatistics = []
        if self.config.batch_norm:
            joint_state, joint_action = keras.tree.map_structure(
                lambda *halves: ops.concatenate(halves),
                (state, action),
                (self.encode_observation(other_batch[0]), other_batch[1]),
            )
            outputs = self._call_critics(joint_state, joint_action, self.critics, statistics)
            outputs = [x[: action.shape[0]] for x in outputs]
        else:
            outputs = self._call_critics(state, action, self.critics)
        combine = ops.stack if self.config.n_atoms else ops.concatenate
        return combine(outputs, axis=1), statistics

    def update_batch_norms(self, statistics: BatchStatistics) -> None:
        """After a critic step, keep its statistics for the actor loss and for inference."""
        layers = (layer for critic in self.critics for layer in critic.mlp.hidden_layers)
        for layer_statistics, layer in zip(statistics, layers, strict=self.config.batch_norm):
            layer.store_statistics(layer_statistics)
            layer.normalize_kernel()

    def _call_critics(
        self,
        state: State,
        action: Tensor,
        critics: Sequence[Critic],
        statistics: BatchStatistics | None = None,
    ) -> list[Tensor]:
        action, embeddings = self.scale_action(action), state.embeddings
        x = concatenate_features(state.features, action)
        if self.sale:
            embeddings = [self.sale.embed_state_action(embeddings[0], action), *embeddings]
        gain = self.config.value_gain
        return [scale_features(critic(x, embeddings, statistics), gain) for critic in critics]
