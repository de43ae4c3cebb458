"""A graph with named outputs, and the operations that exports add to those of the networks."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from td3.envs.validation import FLOAT32_MAX
from td3.inference.graph import GraphBuilder, GraphNode, GraphValue, InferenceGraph
from td3.inference.numpy_ops import NUMPY_OPERATIONS
from td3.types import Array

# The reference implementation. Every tensor is float32, and a condition is true above 0. Operands
# broadcast along the batch axis and from a width of 1.
EXPORT_OPERATIONS: dict[str, Callable[..., Any]] = NUMPY_OPERATIONS | {
    "constant": lambda values: values,
    "add": np.add,
    "subtract": np.subtract,
    "minimum": np.minimum,
    "maximum": np.maximum,
    "multiply": np.multiply,
    "select": lambda condition, x, y: np.where(condition > 0, x, y),
    "argmax": lambda x: x.argmax(axis=1, keepdims=True).astype(np.float32),
    "all_within": lambda x, low, high: np.float32(
        ((x >= low) & (x <= high)).all(axis=1, keepdims=True)
    ),
}


class ExportGraph(NamedTuple):
    """A function of the flat observation and, if `state_dim` is not 0, of the state.

    Attributes:
        inference_graph: The operations.
        output_indices: The value index of `action`, `next_state` if there is a state, and `status`.
        state_dim: The length of the state.
    """

    inference_graph: InferenceGraph
    output_indices: dict[str, int]
    state_dim: int

    def compute_outputs(
        self, inputs: Sequence[Any], operations: Mapping[str, Callable[..., Any]]
    ) -> dict[str, Any]:
        values = self.inference_graph.evaluate_nodes(inputs, operations)
        return {name: values[index] for name, index in self.output_indices.items()}

    def get_extractor_node(self) -> GraphNode | None:
        """Return the node that runs the user's feature extractor, if there is one."""
        nodes = self.inference_graph.nodes
        return next((node for node in nodes if node.operation == "feature_extractor"), None)


def convert_to_float32(values: ArrayLike) -> Array:
    """Return a flat float32 array, with the largest finite value in place of infinity."""
    return np.asarray(
        np.clip(np.ravel(values).astype(float), -FLOAT32_MAX, FLOAT32_MAX), np.float32
    )


class ExportGraphBuilder(GraphBuilder):
    """Records the operations of `EXPORT_OPERATIONS`."""

    def apply(self, operation: str, *operands: Any) -> GraphValue:
        """Add a node without weights. An operand that is a number or an array is a constant."""
        inputs = [
            operand
            if isinstance(operand, GraphValue)
            else self.add_node("constant", [], [convert_to_float32(operand)[None]])
            for operand in operands
        ]
        return self.add_node(operation, inputs)

    def gather(self, x: GraphValue, indices: ArrayLike) -> GraphValue:
        return self.add_node("gather", [x], attributes=[np.ravel(indices).tolist()])

    def clip(self, x: GraphValue, low: ArrayLike, high: ArrayLike) -> GraphValue:
        return self.add_node("clip", [x], [convert_to_float32(low), convert_to_float32(high)])

    def check_range(
        self, x: GraphValue, low: ArrayLike = -np.inf, high: ArrayLike = np.inf
    ) -> GraphValue:
        """Return 1 for each row of `x` whose entries are all finite and in range, and else 0."""
        return self.add_node("all_within", [x], [convert_to_float32(low), convert_to_float32(high)])

    def inline_graph(self, graph: InferenceGraph, x: GraphValue) -> GraphValue:
        """Add the nodes of `graph`, which has the single input `x`, and return its output."""
        values = [x]
        for operation, input_indices, weights, attributes in graph.nodes:
            inputs = [values[index] for index in input_indices]
            values.append(self.add_node(operation, inputs, weights, attributes))
        return values[-1]
