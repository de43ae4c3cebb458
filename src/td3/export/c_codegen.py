"""Translates an inference graph into C99 constants and loops with constant bounds."""

import itertools
from typing import NamedTuple

import numpy as np

from td3.export.graph import EXPORT_OPERATIONS, ExportGraph
from td3.inference.graph import GraphNode
from td3.inference.numpy_ops import L1_EPSILON, LAYER_NORM_EPSILON, OBSERVATION_CLIP
from td3.types import Array

FLOAT_BYTES = 4
VALUES_PER_LINE = 6

# Placeholders in the templates:
#   x, n, i    the input array, its element count and its shape
#   y, m, o    the output array, its element count and its shape
#   a, b, k    the two weight arrays, and the shape of the first
#   e          element i of each input and then each weight array, or its only element
#   attribute  the start of a slice, the stride of a convolution, or a factor
# The inner loop of `dense` iterates over y, so compilers vectorize it without reordering any sum.
ELEMENTWISE_TEMPLATES = {
    "standardize": "{{ const float z = ({x}[i] - {a}[i]) * {b}[i]; "
    "{y}[i] = z < -{limit}f ? -{limit}f : z > {limit}f ? {limit}f : z; }}",
    "clip": "{y}[i] = {e[0]} < {e[1]} ? {e[1]} : {e[0]} > {e[2]} ? {e[2]} : {e[0]};",
    "add": "{y}[i] = {e[0]} + {e[1]};",
    "subtract": "{y}[i] = {e[0]} - {e[1]};",
    "multiply": "{y}[i] = {e[0]} * {e[1]};",
    "minimum": "{y}[i] = {e[0]} < {e[1]} ? {e[0]} : {e[1]};",
    "maximum": "{y}[i] = {e[0]} > {e[1]} ? {e[0]} : {e[1]};",
    "select": "{y}[i] = {e[0]} > 0.0f ? {e[1]} : {e[2]};",
    "scale": "{y}[i] = {x}[i] * {attribute:.8e}f;",
    "relu": "{y}[i] = {x}[i] < 0.0f ? 0.0f : {x}[i];",
    "elu": "{y}[i] = {x}[i] < 0.0f ? expf({x}[i]) - 1.0f : {x}[i];",
    "tanh": "{y}[i] = tanhf({x}[i]);",
}
OPERATION_TEMPLATES = {
    **{
        name: "for (int i = 0; i < {m}; ++i) " + template
        for name, template in ELEMENTWISE_TEMPLATES.items()
    },
    "dense": "for (int j = 0; j < {m}; ++j) {y}[j] = {b}[j];\n"
    "for (int i = 0; i < {n}; ++i)\n"
    "    for (int j = 0; j < {m}; ++j) {y}[j] += {x}[i] * {a}[(long)i * {m} + j];",
    "slice_reshape": "for (int j = 0; j < {m}; ++j) {y}[j] = {x}[{attribute} + j];",
    "flatten": "for (int j = 0; j < {m}; ++j) {y}[j] = {x}[j];",
    "channels_last": "for (int p = 0; p < {i[0]}; ++p)\n"
    "    for (int s = 0; s < {i[1]} * {i[2]}; ++s)\n"
    "        for (int c = 0; c < {i[3]}; ++c)\n"
    "            {y}[s * {o[2]} + p * {i[3]} + c] = {x}[(p * {i[1]} * {i[2]} + s) * {i[3]} + c];",
    "conv": "for (int s = 0; s < {o[0]} * {o[1]}; ++s) {{\n"
    "    const float *window = {x} + (s / {o[1]} * {i[1]} + s % {o[1]}) * {attribute} * {i[2]};\n"
    "    for (int j = 0; j < {o[2]}; ++j) {y}[s * {o[2]} + j] = {b}[j];\n"
    "    for (int r = 0; r < {k[0]}; ++r)\n"
    "        for (int c = 0; c < {k[1]} * {k[2]}; ++c)\n"
    "            for (int j = 0; j < {o[2]}; ++j)\n"
    "                {y}[s * {o[2]} + j] += window[r * {i[1]} * {i[2]} + c]\n"
    "                    * {a}[(r * {k[1]} * {k[2]} + c) * {o[2]} + j];\n}}",
    "avg_l1_norm": "{{\n    float norm = 0.0f;\n"
    "    for (int i = 0; i < {n}; ++i) norm += fabsf({x}[i]) / {n};\n"
    "    if (norm < {epsilon}f) norm = {epsilon}f;\n"
    "    for (int i = 0; i < {n}; ++i) {y}[i] = {x}[i] / norm;\n}}",
    "layer_norm": "{{\n    float mean = 0.0f, variance = {variance_epsilon}f;\n"
    "    for (int i = 0; i < {n}; ++i) mean += {x}[i] / {n};\n"
    "    for (int i = 0; i < {n}; ++i) variance += ({x}[i] - mean) * ({x}[i] - mean) / {n};\n"
    "    for (int i = 0; i < {n}; ++i) {y}[i] = ({x}[i] - mean) / sqrtf(variance);\n}}",
    "argmax": "{{\n    int best = 0;\n"
    "    for (int i = 1; i < {n}; ++i) if ({x}[i] > {x}[best]) best = i;\n"
    "    {y}[0] = (float)best;\n}}",
    "all_within": "{y}[0] = 1.0f;\n"
    "for (int i = 0; i < {n}; ++i)\n"
    "    if (!{prefix}_is_finite(&{x}[i]) || {x}[i] < {e[1]} || {x}[i] > {e[2]}) {y}[0] = 0.0f;",
}
IN_PLACE_OPERATIONS = {*ELEMENTWISE_TEMPLATES, "avg_l1_norm", "layer_norm", "flatten"}


class FunctionBody(NamedTuple):
    """C statements that read the arrays `observation` and `state->values`."""

    statements: list[str]
    output_arrays: dict[str, str]  # the local array that holds each output of the graph
    stack_bytes: int


def format_constant(name: str, values: Array) -> str:
    literals = [f"{value:.8e}f," for value in values.ravel().tolist()]
    lines = (
        "    " + " ".join(literals[start : start + VALUES_PER_LINE])
        for start in range(0, len(literals), VALUES_PER_LINE)
    )
    return "\n".join([f"static const float {name}[{values.size}] = {{", *lines, "};"])


def format_copy(target: str, target_start: int, source: str, source_start: int, size: int) -> str:
    target_index, source_index = (f"{n} + i" if n else "i" for n in (target_start, source_start))
    return f"for (int i = 0; i < {size}; ++i) {target}[{target_index}] = {source}[{source_index}];"


def format_gather(target: str, source: str, indices: list[int]) -> list[str]:
    """Copy each run of consecutive indices with one loop, which needs no index table."""
    starts = np.flatnonzero(np.diff(indices, prepend=-2) != 1).tolist()
    return [
        format_copy(target, start, source, indices[start], stop - start)
        for start, stop in itertools.pairwise([*starts, len(indices)])
    ]


class CodeGenerator:
    """Translates graphs into function bodies that share their constants.

    Args:
        prefix: A C identifier that starts the name of each constant.
        observation_dim: The length of the flat observation.
    """

    def __init__(self, prefix: str, observation_dim: int) -> None:
        self.prefix, self.observation_dim = prefix, observation_dim
        self.constant_names: dict[bytes, str] = {}
        self.definitions: list[str] = []

    @property
    def flash_bytes(self) -> int:
        return sum(map(len, self.constant_names))

    def define_constant(self, values: Array) -> str:
        """Return the name of an array that holds `values`."""
        key = values.tobytes()
        if key not in self.constant_names:
            self.constant_names[key] = f"{self.prefix}_constant_{len(self.definitions)}"
            self.definitions.append(format_constant(self.constant_names[key], values))
        return self.constant_names[key]

    def generate_body(self, graph: ExportGraph, output_names: list[str]) -> FunctionBody:
        """Translate the nodes that `output_names` depend on. None may be a feature extractor."""
        inputs = [
            np.zeros((1, dim), np.float32) for dim in (self.observation_dim, graph.state_dim) if dim
        ]
        values = graph.inference_graph.evaluate_nodes(inputs, EXPORT_OPERATIONS)
        nodes = dict(enumerate(graph.inference_graph.nodes, len(inputs)))
        output_indices = {name: graph.output_indices[name] for name in output_names}
        last_use = dict.fromkeys(output_indices.values(), len(values))
        for index, node in reversed(nodes.items()):
            if index in last_use:
                last_use = dict.fromkeys(node.input_indices, index) | last_use
        arrays = ["observation", "state->values"][: len(inputs)]
        local_sizes: dict[str, int] = {}
        statements = []
        for index, node in nodes.items():
            if index not in last_use:
                arrays.append("")
                continue
            if node.operation == "constant":
                arrays.append(self.define_constant(*node.weights))
                continue
            statements.append(f"/* {node.operation} */")
            # Reuse a local array of the same size if no later node reads it.
            reusable_arrays = [
                arrays[source]
                for source in node.input_indices
                if last_use[source] == index
                and local_sizes.get(arrays[source]) == values[index].size
            ]
            if node.operation in IN_PLACE_OPERATIONS and reusable_arrays:
                arrays.append(reusable_arrays[0])
            else:
                arrays.append(f"v{index}")
                local_sizes[arrays[index]] = values[index].size
                statements.append(f"float {arrays[index]}[{values[index].size}];")
            statements += self.translate_node(node, arrays, values)
        output_arrays = {name: arrays[index] for name, index in output_indices.items()}
        return FunctionBody(statements, output_arrays, FLOAT_BYTES * sum(local_sizes.values()))

    def translate_node(self, node: GraphNode, arrays: list[str], values: list[Array]) -> list[str]:
        """Return the statements that compute the last of `arrays`. `values` give their shapes."""
        operation, input_indices, weights, attributes = node
        target, output = arrays[-1], values[len(arrays) - 1]
        operands = [(arrays[index], values[index]) for index in input_indices]
        source, first_input = operands[0]
        if operation == "gather":
            return format_gather(target, source, attributes[0])
        if operation == "concatenate":
            offsets = itertools.accumulate((value.size for _, value in operands), initial=0)
            return [
                format_copy(target, offset, array, 0, value.size)
                for (array, value), offset in zip(operands, offsets, strict=False)
            ]
        weight_names = [self.define_constant(weight) for weight in weights]
        operands += zip(weight_names, weights, strict=True)
        statement = OPERATION_TEMPLATES[operation].format(
            x=source,
            n=first_input.size,
            i=first_input.shape[1:],
            y=target,
            m=output.size,
            o=output.shape[1:],
            e=[f"{array}[{'i' if value.size > 1 else 0}]" for array, value in operands],
            k=weights[0].shape if weights else None,
            attribute=attributes[0] if attributes else None,
            prefix=self.prefix,
            limit=OBSERVATION_CLIP,
            epsilon=L1_EPSILON,
            variance_epsilon=LAYER_NORM_EPSILON,
            **dict(zip("ab", weight_names, strict=False)),
        )
        return [statement]
