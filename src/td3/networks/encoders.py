"""From a dict observation to the features that the actor and the critics share."""

import math

import numpy as np

from td3.backend.base import create_variable, ops
from td3.config.schema import NetworkConfig
from td3.inference.graph import GraphValue
from td3.networks.layers import MLP, Conv, Dense, Module
from td3.networks.operations import apply_operation, concatenate_features
from td3.types import VECTOR, EnvSpec, FeatureExtractorSpec, Tensor

IMAGE_FEATURE_DIM = 32
MIN_CONV_SIDE = 8  # convolutions are added until the shorter side of the image is below this
MIN_STRIDE_4_SIDE = 48

Observation = dict[str, Tensor]


class ObservationNormalization(Module):
    """Converts each array of an observation to float32, and standardizes it if `is_enabled`."""

    def __init__(self, spec: EnvSpec, is_enabled: bool) -> None:
        super().__init__()
        self.fields = spec.get_input_fields()
        if is_enabled:
            self.variables = {
                "mean": create_variable(np.zeros(spec.observation_dim)),
                "inverse_std": create_variable(np.ones(spec.observation_dim)),
            }

    def __call__(self, observation: Observation) -> Observation:
        normalized = {}
        for key, field in self.fields.items():
            x = ops.cast(observation[key], "float32")
            weights = [
                ops.reshape(variable[field.index_slice], field.shape)
                for variable in self.variables.values()
            ]
            normalized[key] = apply_operation("standardize", x, weights=weights) if weights else x
        return normalized

    def normalize_flat(self, x: GraphValue) -> Observation:
        """The same for an inference graph, whose input is the flat observation."""
        if self.variables:
            x = apply_operation("standardize", x, weights=list(self.variables.values()))
        if list(self.fields) == [VECTOR]:
            return {VECTOR: x}
        return {
            key: apply_operation("slice_reshape", x, attributes=[field.start, *field.shape])
            for key, field in self.fields.items()
        }


class ImageEncoder(Module):
    def __init__(self, image_shape: tuple[int, ...], rng: np.random.Generator) -> None:
        super().__init__()
        planes, height, width, channels = image_shape
        shape: tuple[int, ...] = (height, width, planes * channels)
        self.convs: list[Conv] = []
        while (side := min(shape[:2])) >= MIN_CONV_SIDE:
            conv = Conv(shape, 32 if self.convs else 16, 4 if side >= MIN_STRIDE_4_SIDE else 2, rng)
            self.convs.append(self.add_module(f"conv_{len(self.convs)}", conv))
            shape = conv.output_shape
        self.output = self.add_module("output", Dense(math.prod(shape), IMAGE_FEATURE_DIM, rng))

    def __call__(self, image: Tensor) -> Tensor:
        x = apply_operation("channels_last", image)
        for conv in self.convs:
            x = apply_operation("relu", conv(x))
        # The normalization makes the features independent of the scale of the pixels.
        return apply_operation("avg_l1_norm", self.output(apply_operation("flatten", x)))


class ObservationEncoder(Module):
    """Concatenates the vector features with an encoding of each image.

    Only the critic loss trains it, which stabilizes learning from pixels (Yarats et al. 2021).
    """

    def __init__(self, spec: EnvSpec, rng: np.random.Generator) -> None:
        super().__init__()
        self.image_encoders = {
            key: self.add_module(key, ImageEncoder(field.shape, rng))
            for key, field in spec.get_input_fields().items()
            if field.image_shape
        }
        self.feature_dim = spec.vector_dim + IMAGE_FEATURE_DIM * len(self.image_encoders)

    def __call__(self, observation: Observation) -> Tensor:
        vector = [observation[VECTOR]] if VECTOR in observation else []
        images = [encoder(observation[key]) for key, encoder in self.image_encoders.items()]
        return concatenate_features(*vector, *images)


class CustomEncoder(Module):
    """A user's feature extractor, in place of the ObservationEncoder."""

    def __init__(self, extractor: FeatureExtractorSpec) -> None:
        from td3.inference.feature_extractor import build_extractor

        super().__init__()
        self.config_json, self.model = extractor.config_json, build_extractor(*extractor)
        self.variables = {
            f"extractor/{index}": weight
            for index, weight in enumerate(self.model.trainable_weights)
        }
        self.feature_dim: int = self.model.output_shape[1]

    def __call__(self, observation: Observation) -> Tensor:
        flat = concatenate_features(
            *(
                x if key == VECTOR else apply_operation("flatten", x)
                for key, x in observation.items()
            )
        )
        if isinstance(flat, GraphValue):
            weights, attributes = self.model.weights, [self.config_json]
            return flat.builder.add_node("feature_extractor", [flat], weights, attributes)
        return ops.cast(self.model(flat), "float32")


class SaleEncoder(Module):
    """TD7's embeddings z_s = f(s) and z_sa = g(z_s, a) (Fujimoto et al. 2023, section 4)."""

    def __init__(
        self, config: NetworkConfig, feature_dim: int, action_dim: int, rng: np.random.Generator
    ) -> None:
        super().__init__()
        width = config.embedding_size
        self.state_encoder, self.state_action_encoder = (
            self.add_module(
                name,
                MLP([input_dim, *[width] * 3], config.critic_activation, rng, config.precision),
            )
            for name, input_dim in (("state", feature_dim), ("state_action", width + action_dim))
        )

    def embed_state(self, features: Tensor) -> Tensor:
        return apply_operation("avg_l1_norm", self.state_encoder(features))

    def embed_state_action(self, state_embedding: Tensor, action: Tensor) -> Tensor:
        return self.state_action_encoder(concatenate_features(state_embedding, action))
