"""The logic around the policy, written once as a graph that every format translates.

The graph computes what `predict` does, with the state layout of `PolicyInterface`, and replaces the
action if it rejects the input. The state's first entry is 0 at the start of an episode and 1 after
an accepted observation. It is -1 if actions were output but no observation was accepted yet.
"""

from typing import Any, NamedTuple, Self

import numpy as np
from gymnasium.spaces import Box

from td3.envs.actions import ActionScaler
from td3.envs.structured_actions import StructuredActionScaler
from td3.export.graph import ExportGraph, ExportGraphBuilder
from td3.export.guard import STATUS_CODES, Guard
from td3.export.policy import TrainedPolicy
from td3.inference.graph import GraphValue, InferenceGraph
from td3.inference.interface import UNLIMITED_CHANGE, PolicyInterface
from td3.types import Array


class Controller(NamedTuple):
    """What a format writes.

    Attributes:
        graph: Has a state only if the policy does.
        step_graph: Always has a state, so that it can hold the last valid action.
        trained: The policy and its spaces.
        guard: The limits on the input.
    """

    graph: ExportGraph
    step_graph: ExportGraph
    trained: TrainedPolicy
    guard: Guard

    @classmethod
    def from_policy(cls, trained: TrainedPolicy, fallback_action: Any) -> Self:
        guard, interface = Guard.from_policy(trained, fallback_action), trained.interface
        graph = step_graph = build_graph(trained, guard, interface)
        if not interface.is_stateful:
            # A rate limit that never binds adds the previous action to the state.
            max_change = np.full(interface.spec.action_dim, UNLIMITED_CHANGE)
            step_graph = build_graph(trained, guard, PolicyInterface(interface.spec, 1, max_change))
        return cls(graph, step_graph, trained, guard)

    @property
    def observation_shape(self) -> tuple[int, ...]:
        """The shape of a `Box`. Any other space is flattened."""
        layout = self.trained.spaces.observation
        return layout.space.shape if isinstance(layout.space, Box) else (layout.flat_dim,)

    @property
    def action_shape(self) -> tuple[int, ...]:
        """The shape of a `Box`. Any other space is flattened."""
        scaler = self.trained.spaces.action
        return scaler.space.shape if isinstance(scaler.space, Box) else scaler.low.shape

    @property
    def input_shapes(self) -> dict[str, tuple[int, ...]]:
        """The inputs of `graph`, without the batch axis."""
        state_shape = {"state": (self.graph.state_dim,)} if self.graph.state_dim else {}
        return {"observation": self.observation_shape, **state_shape}

    @property
    def output_shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of each output that `graph` can have, without the batch axis."""
        return {"action": self.action_shape, "next_state": (self.graph.state_dim,), "status": ()}

    @property
    def output_names(self) -> list[str]:
        """Without state there is one output, because callers may unpack the outputs."""
        return [*self.graph.output_indices] if self.graph.state_dim else ["action"]

    def describe_signature(self) -> str:
        inputs, outputs = ("`, `".join(names) for names in (self.input_shapes, self.output_names))
        return f"maps float32 `{inputs}` to `{outputs}`, for any batch size"


class History(NamedTuple):
    """The parts of the state. Before the first action, `actions` repeats the initial one."""

    flag: GraphValue
    has_action: GraphValue
    actions: GraphValue
    state: GraphValue


def build_graph(trained: TrainedPolicy, guard: Guard, layout: PolicyInterface) -> ExportGraph:
    """Return the guarded policy, with the state that `layout` defines."""
    builder, interface = ExportGraphBuilder(1 + layout.is_stateful), trained.interface
    observation, is_valid, is_in_range = add_observation_checks(builder, trained, guard)
    inputs, previous_action, scaler = observation, None, trained.spaces.action
    if layout.is_stateful:
        is_state_finite = builder.check_range(builder.inputs[1])
        is_valid = builder.apply("minimum", is_valid, is_state_finite)
        state = builder.apply("select", is_state_finite, builder.inputs[1], 0)
        history = add_history(
            builder, state, np.tile(interface.initial_action, layout.action_count)
        )
        frame = add_frame(builder, observation, history, layout)
        inputs = builder.gather(frame, layout.input_indices) if interface.is_stateful else inputs
        previous_action = builder.gather(history.actions, range(layout.spec.action_dim))

    action = builder.inline_graph(trained.graph, inputs)
    # A feature extractor can turn a finite input into NaN.
    is_valid = builder.apply("minimum", is_valid, builder.check_range(action))
    # Without state there is no action to hold, so a finite observation gets the policy's action.
    is_accepted = builder.apply("minimum", is_valid, is_in_range) if previous_action else is_valid
    substitute: Any = previous_action or interface.initial_action
    if guard.fallback_action is not None:
        substitute = np.clip(scaler.normalize_action(guard.fallback_action)[0], -1, 1)
    action = builder.apply("select", is_accepted, action, substitute)
    if previous_action and interface.max_change is not None:
        action = add_rate_limit(builder, action, previous_action, history.has_action, interface)

    outputs = {"action": add_denormalization(builder, action, scaler)}
    if guard.fallback_action is not None:  # output it exactly, without the rounding of scaling
        is_fallback = builder.check_range(action, substitute, substitute)
        values = np.clip(guard.fallback_action, *compute_float32_bounds(scaler))
        outputs["action"] = builder.apply("select", is_fallback, values, outputs["action"])
    if layout.is_stateful:
        entries = builder.apply("concatenate", frame, action, is_accepted)
        advanced_state = builder.gather(entries, layout.next_state_indices)
        held_state = add_held_state(builder, action, history, layout)
        outputs["next_state"] = builder.apply("select", is_accepted, advanced_state, held_state)
    status = builder.apply("select", is_in_range, STATUS_CODES["OK"], STATUS_CODES["OUT_OF_RANGE"])
    outputs["status"] = builder.apply("select", is_valid, status, STATUS_CODES["INVALID_INPUT"])
    output_indices = {name: value.value_index for name, value in outputs.items()}
    return ExportGraph(InferenceGraph(tuple(builder.nodes)), output_indices, layout.state_dim)


def add_observation_checks(
    builder: ExportGraphBuilder, trained: TrainedPolicy, guard: Guard
) -> tuple[GraphValue, GraphValue, GraphValue]:
    """Return the complete observation without its offset, `is_finite` and `is_in_range`."""
    interface, spec = trained.interface, trained.spaces.spec
    is_finite = is_in_range = builder.check_range(builder.inputs[0])
    observation = builder.apply("select", is_finite, builder.inputs[0], 0)
    if spec.vector_dim:
        vector = builder.gather(observation, range(spec.vector_dim))
        is_in_range = builder.check_range(vector, *guard.accepted_range)
    observation = builder.clip(observation, -guard.input_limit, guard.input_limit)
    if interface.critic_only_indices:  # zeros take their positions, as in `predict`
        indices = np.full(interface.spec.observation_dim, -1)
        indices[trained.actor_indices] = np.arange(spec.observation_dim)
        observation = builder.gather(observation, np.maximum(indices, 0))
        observation = builder.apply("select", indices >= 0, observation, 0)
    if interface.offset is not None:
        observation = builder.apply("subtract", observation, interface.offset)
    return observation, is_finite, is_in_range


def add_history(builder: ExportGraphBuilder, state: GraphValue, initial_actions: Array) -> History:
    flag = builder.gather(state, [0])
    has_action = builder.apply("multiply", flag, flag)
    actions = builder.gather(state, 1 + np.arange(len(initial_actions)))
    actions = builder.apply("select", has_action, actions, initial_actions)
    return History(flag, has_action, actions, state)


def add_frame(
    builder: ExportGraphBuilder, observation: GraphValue, history: History, layout: PolicyInterface
) -> GraphValue:
    """Return [observation, state]. The first accepted observation fills the history."""
    parts = [observation, history.flag, history.actions]
    if layout.history_length > 1:
        indices = np.tile(np.arange(layout.spec.observation_dim), layout.history_length - 1)
        past = builder.gather(history.state, range(layout.state_dim)[-len(indices) :])
        parts.append(
            builder.apply("select", history.flag, past, builder.gather(observation, indices))
        )
    return builder.apply("concatenate", *parts)


def add_rate_limit(
    builder: ExportGraphBuilder,
    action: GraphValue,
    previous_action: GraphValue,
    has_action: GraphValue,
    interface: PolicyInterface,
) -> GraphValue:
    low = builder.apply("subtract", previous_action, interface.max_change)
    high = builder.apply("add", previous_action, interface.max_change)
    limited = builder.apply("minimum", builder.apply("maximum", action, low), high)
    if interface.has_initial_action:
        return limited
    return builder.apply("select", has_action, limited, action)


def add_held_state(
    builder: ExportGraphBuilder, action: GraphValue, history: History, layout: PolicyInterface
) -> GraphValue:
    """Return the state after a rejected input: only the newest action changes."""
    action_dim, action_count = layout.spec.action_dim, layout.action_count
    parts = [builder.apply("select", history.flag, 1, -1), action]
    if older_actions := range(action_dim, action_count * action_dim):
        parts.append(builder.gather(history.actions, older_actions))
    if past_observations := range(1 + action_count * action_dim, layout.state_dim):
        parts.append(builder.gather(history.state, past_observations))
    return builder.apply("concatenate", *parts)


def add_denormalization(
    builder: ExportGraphBuilder, action: GraphValue, scaler: ActionScaler
) -> GraphValue:
    """Convert a normalized action to flat values in the environment's units."""
    if isinstance(scaler, StructuredActionScaler):
        continuous = builder.gather(action, range(scaler.continuous_dim))
        parts = [add_denormalization(builder, continuous, scaler.continuous)]
        for _, options, action_slice in scaler.discrete_entries:
            scores = builder.gather(action, range(scaler.action_dim)[action_slice])
            parts.append(
                builder.apply("select", scores, options[1], options[0])
                if len(options) == 2
                else builder.apply("add", builder.apply("argmax", scores), options.start)
            )
        order = [*scaler.continuous_indices, *(e.value_index for e in scaler.discrete_entries)]
        return builder.gather(builder.apply("concatenate", *parts), np.argsort(order))
    weights = [scaler.scale_matrix.astype(np.float32), scaler.center.astype(np.float32)]
    values = builder.add_node("dense", [action], weights)
    return builder.clip(values, *compute_float32_bounds(scaler))


def compute_float32_bounds(scaler: ActionScaler) -> tuple[Array, Array]:
    """Round float64 bounds inward, so that an action at a bound is still inside the space."""
    low, high = scaler.low.astype(np.float32), scaler.high.astype(np.float32)
    low = np.where(low < scaler.low, np.nextafter(low, high), low)
    return low, np.where(high > scaler.high, np.nextafter(high, low), high)
