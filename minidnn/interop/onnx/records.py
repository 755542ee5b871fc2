"""What an export notes in the model's metadata, beside the graph.

A record says that a run of nodes is one layer without weights. Import then restores the layer
itself, a fractional pool say, where the nodes only spell out its windows for one input size. A
record whose nodes were edited since no longer counts.
"""

from __future__ import annotations

import json
import zlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import onnx

from minidnn.graph.layer import LAYERS
from minidnn.interop.onnx.orders import Order

CLASS_NAMES = "class_names"
CREDIT = "credit"  # For pretrained weights. A network's metadata has the same key.
DATA_FORMAT = "data_format"
PREPROCESSING = "preprocessing"
LAYER_RECORDS = "minidnn_layers"
# The operator that stands for a recorded run of nodes during import. It is never written.
RECORDED = "minidnn.RecordedLayer"
MAX_CONSTANT_SIZE = 4096  # A layer with a larger constant gets no record, which would repeat it.


class Record(NamedTuple):
    layer: str
    name: str
    config: dict[str, Any]
    inputs: list[str]  # The layer's input, then for unpooling the output of its pool.
    input_order: Order
    output_order: Order
    start: int
    stop: int
    checksum: int


def built_in(name: str) -> type | None:
    """The layer of ours that has this class name, whatever users have registered."""
    cls = LAYERS.get(f"nn.{name}") or LAYERS.get(name)
    return cls if cls and cls.__module__.startswith("minidnn.") else None


def checksum(nodes: Sequence[onnx.NodeProto], constants: Mapping[str, onnx.TensorProto]) -> int:
    read = [constants[name] for node in nodes for name in node.input if name in constants]
    parts: list[onnx.NodeProto | onnx.TensorProto] = [*nodes, *read]
    return zlib.crc32(b"".join(part.SerializeToString() for part in parts))


def with_recorded_layers(graph: onnx.GraphProto, notes: Mapping[str, str]) -> list[onnx.NodeProto]:
    """The graph's nodes, with the last of each intact run replaced by a RECORDED one."""
    nodes = list(graph.node)
    constants = {tensor.name: tensor for tensor in graph.initializer}
    for fields in json.loads(notes.get(LAYER_RECORDS, "[]")):
        record = Record(**fields)
        run = graph.node[record.start : record.stop]
        if run and checksum(run, constants) == record.checksum:
            nodes[record.stop - 1] = onnx.helper.make_node(
                RECORDED, record.inputs, run[-1].output, record.name, record=json.dumps(fields)
            )
    return nodes
