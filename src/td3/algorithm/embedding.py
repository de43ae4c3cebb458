"""Training of TD7's state-action embedding (SALE)."""

import numpy as np

from td3.algorithm.optimization import Adam
from td3.algorithm.targets import polyak_update
from td3.backend.base import Backend, ops
from td3.config.schema import NetworkConfig
from td3.networks.actor_critic import ActorCritic
from td3.networks.encoders import SaleEncoder
from td3.networks.layers import Dense, Module
from td3.types import Tensor


class SaleLearner(Module):
    """Trains its own encoder. The online and target networks read delayed, fixed copies of it."""

    def __init__(
        self,
        config: NetworkConfig,
        online: ActorCritic,
        action_dim: int,
        learning_rate: float,
        rng: np.random.Generator,
        backend: Backend,
    ) -> None:
        super().__init__()
        self.online, feature_dim = online, online.actor_feature_dim
        self.encoder = self.add_module("encoder", SaleEncoder(config, feature_dim, action_dim, rng))
        self.delta_head = (
            self.add_module("delta_head", Dense(config.embedding_size, feature_dim, rng))
            if config.predict_changes
            else None
        )
        optimizer = Adam(backend, dict(self.variables), learning_rate)
        self.optimizer = self.add_module("optimizer", optimizer)
        self.update_fixed_encoder(tau=1)

    def update_encoder(self, features: Tensor, action: Tensor, next_features: Tensor) -> None:
        """Train z_sa to predict the next z_s (Fujimoto et al. 2023, equation 2)."""
        next_embedding = self.encoder.embed_state(next_features)
        action = self.online.scale_action(action)

        def compute_loss() -> tuple[Tensor, None]:
            embedding = self.encoder.embed_state_action(self.encoder.embed_state(features), action)
            loss = ops.mean(ops.square(embedding - next_embedding))
            if self.delta_head:  # a target that the encoder cannot collapse (Ota et al. 2020)
                delta = next_features - features
                loss += ops.mean(ops.square(self.delta_head(embedding) - delta))
            return loss, None

        self.optimizer.apply_gradient_step(compute_loss)

    def update_fixed_encoder(self, tau: float) -> None:
        assert self.online.sale
        polyak_update(self.online.sale, self.encoder, tau)
