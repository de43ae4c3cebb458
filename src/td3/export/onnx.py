"""ONNX export. Only a feature extractor needs a framework and a converter."""

import importlib.util
import json
import math
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from td3.errors import ExportError, import_optional
from td3.export.controller import Controller
from td3.export.metadata import create_metadata
from td3.export.verification import SequenceRunner, create_sequence_runner
from td3.inference.numpy_ops import L1_EPSILON, LAYER_NORM_EPSILON, OBSERVATION_CLIP
from td3.output_files import OutputType
from td3.types import Array

RUNTIME_NAME = "onnxruntime"
# A serialized model starts with the protobuf fields ir_version and producer_name.
OUTPUT_TYPE = OutputType("policy in ONNX format", (rb"\A\x08(?s:.)\x12\x09keras-td3",))
OPSET_VERSION, IR_VERSION = 17, 8  # supported by runtimes since 2022


def create_int64_array(*values: int) -> Array:
    return np.array(values, np.int64)


class OnnxGraphBuilder:
    """Collects ONNX nodes and initializers. Tensors are identified by name."""

    def __init__(self, controller: Controller) -> None:
        self.onnx = import_optional("onnx", extra="export")
        self.controller = controller
        self.nodes: list[Any] = []
        self.initializers: list[Any] = []

    def add_constant(self, value: Array | float) -> str:
        array = np.asarray(value, np.float32 if isinstance(value, float) else None)
        name = f"constant_{len(self.initializers)}"
        self.initializers.append(self.onnx.numpy_helper.from_array(array, name))
        return name

    def add_node(
        self, op_type: str, *inputs: str | Array | float, output: str = "", **attributes: Any
    ) -> str:
        """Add a node whose `inputs` are tensor names or constants, and return its output's name."""
        output = output or f"{op_type}_{len(self.nodes)}"
        names = [value if isinstance(value, str) else self.add_constant(value) for value in inputs]
        self.nodes.append(self.onnx.helper.make_node(op_type, names, [output], **attributes))
        return output

    def add_slice_reshape(self, x: str, start: int, *shape: int) -> str:
        start_stop_axis = map(create_int64_array, (start, start + math.prod(shape), 1))
        sliced = self.add_node("Slice", x, *start_stop_axis)
        return self.add_node("Reshape", sliced, create_int64_array(-1, *shape))

    def add_convolution(self, x: str, kernel: Array, bias: Array, stride: int) -> str:
        # ONNX expects channels first. Runtimes cancel the transposes between consecutive layers.
        x = self.add_node("Transpose", x, perm=[0, 3, 1, 2])
        y = self.add_node("Conv", x, kernel.transpose(3, 2, 0, 1), bias, strides=[stride, stride])
        return self.add_node("Transpose", y, perm=[0, 2, 3, 1])

    def add_extractor(self, x: str, *_: Any) -> str:
        from td3.export.savedmodel import build_extractor_function, tf

        function = tf.function(build_extractor_function(self.controller.graph), autograph=False)
        input_dim = self.controller.trained.interface.input_spec.observation_dim
        input_signature = [tf.TensorSpec([None, input_dim])]
        model, _storage = import_optional("tf2onnx", extra="export").convert.from_function(
            function, input_signature, opset=OPSET_VERSION
        )
        op_types = {node.op_type for node in model.graph.node}
        if unsupported := sorted(
            op_type for op_type in op_types if not self.onnx.defs.has(op_type)
        ):
            raise ExportError(
                f"ONNX has no {', '.join(unsupported)} operator, which the extractor uses. Use "
                "format='savedmodel', or try format='litert'."
            )
        subgraph = self.onnx.compose.add_prefix_graph(model.graph, "extractor/")
        self.add_node("Identity", x, output=subgraph.input[0].name)
        # The converter turns captured tensors, such as Normalization's statistics, into inputs.
        captures = function.get_concrete_function(*input_signature).graph.captures
        constants = {f"extractor/{placeholder.name}": value for value, placeholder in captures}
        for extra_input in subgraph.input[1:]:
            self.add_node("Identity", constants[extra_input.name].numpy(), output=extra_input.name)
        self.nodes.extend(subgraph.node)
        self.initializers.extend(subgraph.initializer)
        return str(subgraph.output[0].name)

    def add_range_check(self, x: str, low: Array, high: Array) -> str:
        add = self.add_node
        is_within = add("And", add("GreaterOrEqual", x, low), add("LessOrEqual", x, high))
        return add("ReduceMin", self.add_float_cast(is_within), axes=[1])

    def add_float_cast(self, x: str) -> str:
        return self.add_node("Cast", x, to=self.onnx.TensorProto.FLOAT)

    def add_layer_norm(self, x: str) -> str:
        add = self.add_node
        centered = add("Sub", x, add("ReduceMean", x, axes=[1]))
        variance = add("ReduceMean", add("Mul", centered, centered), axes=[1])
        return add("Div", centered, add("Sqrt", add("Add", variance, LAYER_NORM_EPSILON)))

    def add_output(self, name: str, x: str, shape: tuple[int, ...]) -> Any:
        """Expose `x` as the output `name`, and return its declaration."""
        dtype = self.onnx.TensorProto.INT32 if name == "status" else self.onnx.TensorProto.FLOAT
        x = self.add_node("Reshape", x, create_int64_array(-1, *shape))
        self.add_node("Cast", x, to=dtype, output=name)
        return self.declare_batched_tensor(name, shape, dtype)

    def declare_batched_tensor(self, name: str, shape: tuple[int, ...], dtype: int) -> Any:
        return self.onnx.helper.make_tensor_value_info(name, dtype, ["batch", *shape])

    def get_operations(self) -> dict[str, Callable[..., str]]:
        """Return the ONNX implementation of each operation of an inference graph."""
        add = self.add_node
        return {
            "slice_reshape": self.add_slice_reshape,
            "channels_last": lambda x: add(
                "Reshape",
                add("Transpose", x, perm=[0, 2, 3, 1, 4]),
                create_int64_array(0, 0, 0, -1),
            ),
            "conv": self.add_convolution,
            "flatten": lambda x: add("Flatten", x, axis=1),
            "feature_extractor": self.add_extractor,
            "dense": lambda x, kernel, bias: add("Gemm", x, kernel, bias),
            "clip": lambda x, low, high: add("Min", add("Max", x, low), high),
            "standardize": lambda x, mean, inverse_std: add(
                "Clip",
                add("Mul", add("Sub", x, mean), inverse_std),
                -OBSERVATION_CLIP,
                OBSERVATION_CLIP,
            ),
            "avg_l1_norm": lambda x: add(
                "Div", x, add("Max", add("ReduceMean", add("Abs", x), axes=[1]), L1_EPSILON)
            ),
            "concatenate": lambda *inputs: add("Concat", *inputs, axis=1),
            "relu": lambda x: add("Relu", x),
            "elu": lambda x: add("Elu", x),
            "tanh": lambda x: add("Tanh", x),
            "layer_norm": self.add_layer_norm,
            "scale": lambda x, factor: add("Mul", x, float(factor)),
            "gather": lambda x, indices: add("Gather", x, create_int64_array(*indices), axis=1),
            "constant": self.add_constant,
            "add": partial(add, "Add"),
            "subtract": partial(add, "Sub"),
            "multiply": partial(add, "Mul"),
            "minimum": partial(add, "Min"),
            "maximum": partial(add, "Max"),
            "select": lambda condition, x, y: add("Where", add("Greater", condition, 0.0), x, y),
            "argmax": lambda x: self.add_float_cast(add("ArgMax", x, axis=1)),
            "all_within": self.add_range_check,
        }


def write_model(controller: Controller, path: Path, name: str) -> str:
    builder = OnnxGraphBuilder(controller)
    onnx, input_shapes = builder.onnx, controller.input_shapes
    flat_inputs = [builder.add_node("Flatten", key, axis=1) for key in input_shapes]
    tensors = controller.graph.compute_outputs(flat_inputs, builder.get_operations())
    inputs = [
        builder.declare_batched_tensor(key, shape, onnx.TensorProto.FLOAT)
        for key, shape in input_shapes.items()
    ]
    outputs = [
        builder.add_output(key, tensors[key], controller.output_shapes[key])
        for key in controller.output_names
    ]
    model = onnx.helper.make_model(
        onnx.helper.make_graph(builder.nodes, "policy", inputs, outputs, builder.initializers),
        producer_name="keras-td3",
        opset_imports=[onnx.helper.make_opsetid("", OPSET_VERSION)],
        ir_version=IR_VERSION,
    )
    metadata = {key: json.dumps(value) for key, value in create_metadata(controller).items()}
    onnx.helper.set_model_props(model, metadata)
    onnx.checker.check_model(model)
    path.write_bytes(model.SerializeToString())
    return f"It {controller.describe_signature()}."


def load_model(controller: Controller, path: Path, name: str) -> SequenceRunner | None:
    if not importlib.util.find_spec("onnxruntime"):
        return None
    import onnxruntime

    session = onnxruntime.InferenceSession(path.read_bytes(), providers=["CPUExecutionProvider"])
    output_names = controller.output_names
    return create_sequence_runner(
        lambda **inputs: dict(zip(output_names, session.run(output_names, inputs), strict=True)),
        controller,
    )
