"""LiteRT export, converted from a SavedModel."""

import importlib.util
import json
import re
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from td3.backend.initialization import suppress_native_stderr
from td3.errors import ExportError
from td3.export import savedmodel
from td3.export.controller import Controller
from td3.export.graph import ExportGraph
from td3.export.metadata import create_metadata
from td3.export.verification import SequenceRunner, create_sequence_runner
from td3.inference.graph import InferenceGraph
from td3.output_files import OutputType

RUNTIME_NAME = "ai-edge-litert"
METADATA_NAME = "keras-td3"
# The format has no producer field, so match the file identifier and these FlatBuffers strings:
# the signature's input and output, the call of a function without variables, and the final clip.
OUTPUT_TYPE = OutputType(
    "LiteRT export",
    (
        rb"\A(?s:....)TFL3",
        rb"\0serving_default_observation:0\0",
        rb"\0action\0",
        rb"\0PartitionedCall:0\0",
        rb"[\0;]Minimum[\0;]",
    ),
)


def write_model(controller: Controller, path: Path, name: str) -> str:
    with tempfile.TemporaryDirectory() as directory:
        graph = unroll_recurrent_layers(controller.graph)
        savedmodel.save_module(controller._replace(graph=graph), Path(directory))
        converter = savedmodel.tf.lite.TFLiteConverter.from_saved_model(directory)
        try:
            with suppress_native_stderr():
                content = converter.convert()
        except Exception as error:  # TensorFlow does not export its ConverterError
            operations = ", ".join(sorted(set(re.findall(r"'tf\.(\w+)' op", str(error)))))
            cause = f"the operations {operations}" if operations else f"it ({str(error)[:300]})"
            raise ExportError(
                f"The policy was not exported, because LiteRT cannot convert {cause}. Use "
                "format='savedmodel', which supports every TensorFlow operation in an extractor."
            ) from error
    path.write_bytes(append_metadata(content, json.dumps(create_metadata(controller))))
    return f"Its signature {controller.describe_signature()}."


def append_metadata(content: bytes, text: str) -> bytes:
    """Return the model `content` with `text` as the metadata entry `METADATA_NAME`."""
    from tensorflow.lite.python import schema_py_generated as schema
    from tensorflow.lite.tools import flatbuffer_utils

    model = flatbuffer_utils.convert_bytearray_to_object(content)
    buffer, entry = schema.BufferT(), schema.MetadataT()
    buffer.data = np.frombuffer(text.encode(), np.uint8)
    entry.name, entry.buffer = METADATA_NAME, len(model.buffers)
    model.buffers.append(buffer)
    model.metadata.append(entry)
    return bytes(flatbuffer_utils.convert_object_to_bytearray(model))


def unroll_recurrent_layers(graph: ExportGraph) -> ExportGraph:
    """Set `unroll=True` on the extractor's GRU, LSTM and other recurrent layers.

    LiteRT cannot convert their loop with a dynamic batch size. The observation's shape is fixed,
    so unrolling is always possible and computes the same function.
    """
    extractor_node = graph.get_extractor_node()
    if not extractor_node:
        return graph

    def enable_unrolling(config: dict[str, Any]) -> dict[str, Any]:
        is_recurrent = {"unroll", "return_sequences"} <= config.keys()
        return config | {"unroll": True} if is_recurrent else config

    (config_json,) = extractor_node.attributes
    config_json = json.dumps(json.loads(config_json, object_hook=enable_unrolling))
    nodes = tuple(
        node._replace(attributes=(config_json,)) if node is extractor_node else node
        for node in graph.inference_graph.nodes
    )
    return graph._replace(inference_graph=InferenceGraph(nodes))


def load_model(controller: Controller, path: Path, name: str) -> SequenceRunner | None:
    if not importlib.util.find_spec("ai_edge_litert"):
        return None
    from ai_edge_litert.interpreter import Interpreter

    with suppress_native_stderr():
        signature = Interpreter(model_content=path.read_bytes()).get_signature_runner()
    return suppress_native_stderr()(create_sequence_runner(signature, controller))
