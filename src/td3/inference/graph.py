"""A network as a list of operations and weights.

A framework call costs several times the arithmetic of one action. So acting and evaluation run this
graph in NumPy, checkpoints store it, and every export translates it.
"""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, NamedTuple, Self

import numpy as np
import threadpoolctl

from td3.inference.numpy_ops import ELEMENTARY_OPERATIONS, NUMPY_OPERATIONS, Step
from td3.types import Array, StateDict

MIN_THREADED_ROWS = 8  # BLAS does not split the products of a smaller batch across threads


@cache
def get_blas_controller() -> Any:
    return threadpoolctl.ThreadpoolController().select(user_api="blas")


class GraphNode(NamedTuple):
    operation: str
    input_indices: tuple[int, ...]  # into the graph's inputs followed by each node's output
    weights: tuple[Any, ...] = ()
    attributes: tuple[Any, ...] = ()  # JSON values


class OperationChain(NamedTuple):
    first_node: GraphNode
    function: Callable[..., Array] | None  # of the first node, unless it is among the steps
    steps: list[Step]
    last_offset: int  # the position of the last node in the graph


@dataclass(frozen=True)
class InferenceGraph:
    """An immutable copy of a network. Its last node reads the one before it, and is the output."""

    nodes: tuple[GraphNode, ...]

    def __call__(self, *inputs: Array) -> Array:
        if len(inputs[0]) < MIN_THREADED_ROWS:
            return self._run_chains(inputs)
        # Idle BLAS threads spin, and would take cores from the learner and the environments.
        with get_blas_controller().limit(limits=1):
            return self._run_chains(inputs)

    def _run_chains(self, inputs: Sequence[Array]) -> Array:
        values = {index: x.astype(np.float32, copy=False) for index, x in enumerate(inputs)}
        for first_node, function, steps, offset in self._chains:
            if function:
                node_inputs = [values[index] for index in first_node.input_indices]
                x = function(*node_inputs, *first_node.weights, *first_node.attributes)
            else:
                x = values[first_node.input_indices[0]]
            for step_function, operand in steps:
                x = step_function(x, operand)
            values[len(inputs) + offset] = x
        return x

    @cached_property
    def _chains(self) -> list[OperationChain]:
        """The nodes, grouped for latency: each elementary operation joins the one that feeds it."""
        use_counts = Counter(index for node in self.nodes for index in node.input_indices)
        input_count = max(self.nodes[-1].input_indices) + 2 - len(self.nodes)
        chains: list[OperationChain] = []
        for offset, node in enumerate(self.nodes):
            get_steps, previous_index = (
                ELEMENTARY_OPERATIONS.get(node.operation),
                input_count + offset - 1,
            )
            if not get_steps:
                chains.append(OperationChain(node, NUMPY_OPERATIONS[node.operation], [], offset))
                continue
            steps = get_steps(*node.weights, *node.attributes)
            if (
                chains
                and node.input_indices[0] == previous_index
                and use_counts[previous_index] == 1
            ):
                chains[-1] = chains[-1]._replace(steps=chains[-1].steps + steps, last_offset=offset)
            else:
                chains.append(OperationChain(node, None, steps, offset))
        return chains

    def evaluate_nodes(
        self, inputs: Sequence[Any], operations: Mapping[str, Callable[..., Any]] = NUMPY_OPERATIONS
    ) -> list[Any]:
        """Return the inputs and each node's output. An export passes its own `operations`."""
        values = list(inputs)
        for operation, input_indices, weights, attributes in self.nodes:
            node_inputs = [values[index] for index in input_indices]
            values.append(operations[operation](*node_inputs, *weights, *attributes))
        return values

    def get_weights(self) -> list[Any]:
        """Return the weights of all nodes, in the order in which `map_weights` visits them."""
        return [weight for node in self.nodes for weight in node.weights]

    def map_weights(self, function: Callable[[Any], Array]) -> "InferenceGraph":
        return InferenceGraph(
            tuple(
                node._replace(weights=tuple(map(function, node.weights))) if node.weights else node
                for node in self.nodes
            )
        )

    def interpolate_weights(self, other: "InferenceGraph", fraction: float) -> "InferenceGraph":
        """Return this graph with each weight moved by `fraction` toward that of `other`."""
        other_weights = iter(other.get_weights())
        return self.map_weights(
            lambda weight: np.asarray(
                weight + fraction * (next(other_weights) - weight), weight.dtype
            )
        )

    def get_state(self) -> StateDict:
        return {
            "nodes": [
                {
                    "operation": node.operation,
                    "input_indices": node.input_indices,
                    "weights": node.weights,
                    "attributes": node.attributes,
                }
                for node in self.nodes
            ]
        }

    @classmethod
    def from_state(cls, state: StateDict) -> Self:
        return cls(
            tuple(
                GraphNode(
                    node["operation"],
                    tuple(node["input_indices"]),
                    tuple(node["weights"]),
                    tuple(node["attributes"]),
                )
                for node in state["nodes"]
            )
        )


def get_graph_state(graph: InferenceGraph | None) -> StateDict | None:
    return graph.get_state() if graph else None


def restore_graph(state: StateDict | None) -> InferenceGraph | None:
    return InferenceGraph.from_state(state) if state else None


class GraphValue(NamedTuple):
    """A symbolic tensor. Calling a network on it records the network's operations."""

    builder: "GraphBuilder"
    value_index: int


class GraphBuilder:
    def __init__(self, input_count: int) -> None:
        self.inputs = [GraphValue(self, index) for index in range(input_count)]
        self.nodes: list[GraphNode] = []

    def add_node(
        self,
        operation: str,
        inputs: Sequence[GraphValue],
        weights: Sequence[Any] = (),
        attributes: Sequence[Any] = (),
    ) -> GraphValue:
        input_indices = tuple(value.value_index for value in inputs)
        self.nodes.append(GraphNode(operation, input_indices, tuple(weights), tuple(attributes)))
        return GraphValue(self, len(self.inputs) + len(self.nodes) - 1)


def trace_graph(function: Callable[..., Any], input_count: int) -> InferenceGraph:
    """Return the graph of the operations that `function` applies to `input_count` inputs."""
    builder = GraphBuilder(input_count)
    function(*builder.inputs)
    return InferenceGraph(tuple(builder.nodes))
