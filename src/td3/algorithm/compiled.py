"""Runs a block of updates in one compiled call, and returns the resulting networks."""

import itertools
import math

import numpy as np

from td3.algorithm.learner import TD3Learner
from td3.backend.base import Compiler, Variable, create_backend, ops
from td3.config import Config
from td3.inference.graph import GraphValue, trace_graph
from td3.inference.snapshot import NetworkSnapshot
from td3.networks.actor_critic import State
from td3.types import Array, Batch, EnvSpec, FeatureExtractorSpec, Normalization, Tensor


class CompiledLearner:
    """A TD3Learner behind a NumPy interface."""

    def __init__(
        self,
        config: Config,
        spec: EnvSpec,
        rng: np.random.Generator,
        extractor: FeatureExtractorSpec | None = None,
        compiler: Compiler | None = None,
    ) -> None:
        self.backend = create_backend(config.xla, config.precision == "tf32", compiler)
        self.learner = learner = TD3Learner(config, spec, rng, self.backend, extractor)
        self.prepare_updates = self.backend.compile_function(
            self.trace_block, list(learner.variables.values())
        )
        self._loss_variables = {
            f"{name}_loss": learner.variables[f"{name}_optimizer/last_loss"]
            for name in ("critic", "actor")
        }
        # These are returned as one vector, because each transfer from the framework is slow.
        self._snapshot_variables = [
            *learner.online.variables.values(),
            *learner.normalize.variables.values(),
            *self._loss_variables.values(),
            learner.reward_scale,
        ]
        sizes = [math.prod(variable.shape) for variable in self._snapshot_variables]
        slices = itertools.starmap(slice, itertools.pairwise([0, *itertools.accumulate(sizes)]))
        self._slices = dict(zip(map(id, self._snapshot_variables), slices, strict=True))

        def encode(observation: GraphValue) -> State:
            return learner.online.encode_observation(learner.normalize.normalize_flat(observation))

        self.actor_graph = trace_graph(lambda x: learner.online.compute_action(encode(x)), 1)
        self._critics_graph = trace_graph(
            lambda x, action: learner.online.compute_q_values(encode(x), action), 2
        )
        self._frozen_weights = {  # of a feature extractor
            id(weight): weight.numpy()
            for node in self.actor_graph.nodes
            for weight in node.weights
            if id(weight) not in self._slices
        }

    def run_updates(
        self, batches: Batch, noise: Array, normalization: Normalization
    ) -> tuple[Array, Array]:
        """Apply one update for each leading index of `batches` and `noise`.

        Returns:
            The absolute TD errors as [update, batch], and the vector for `create_snapshot`.
        """
        td_errors, flat_values = self.prepare_updates(batches, noise, normalization)()
        return np.asarray(td_errors), np.asarray(flat_values)

    def trace_block(
        self, batches: Batch, noise: Tensor, normalization: Normalization
    ) -> tuple[Tensor, Tensor]:
        """`run_updates` on tensors, for use within a compiled function."""
        self.learner.set_normalization(normalization)
        td_errors = self.learner.counter.run_updates(self.learner.update_step, (batches, noise))
        return td_errors, self.trace_snapshot()

    def trace_snapshot(self) -> Tensor:
        """Return the vector for `create_snapshot`."""
        return ops.concatenate(
            [ops.reshape(ops.cast(value, "float32"), (-1,)) for value in self._snapshot_variables]
        )

    def create_snapshot(self, flat_values: Array | None = None) -> NetworkSnapshot:
        """Return the networks from the result of `run_updates`, or else from the variables."""
        if flat_values is None:
            flat_values = np.concatenate(
                [variable.numpy().ravel() for variable in self._snapshot_variables], dtype="float32"
            )

        def get_value(variable: Variable) -> Array:
            if index_slice := self._slices.get(id(variable)):
                return flat_values[index_slice].reshape(variable.shape)
            return np.asarray(self._frozen_weights[id(variable)])

        losses = {name: float(get_value(loss)) for name, loss in self._loss_variables.items()}
        return NetworkSnapshot(
            self.actor_graph.map_weights(get_value),
            self._critics_graph.map_weights(get_value),
            float(get_value(self.learner.reward_scale)),
            losses if any(losses.values()) else {},
        )

    def get_variables(self) -> dict[str, Array]:
        return {path: np.array(value.numpy()) for path, value in self.learner.variables.items()}

    def set_variables(self, values: dict[str, Array]) -> None:
        if mismatched_paths := values.keys() ^ self.learner.variables.keys():
            raise KeyError(min(mismatched_paths))
        for path, variable in self.learner.variables.items():
            variable.assign(values[path].astype(variable.dtype))
