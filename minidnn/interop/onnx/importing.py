"""Turns an ONNX model into a network: its inputs, its layout, its weights and its notes."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any

import onnx

from minidnn import arguments
from minidnn.backends import Backend
from minidnn.buffers import Shape
from minidnn.classify import PIXEL_RANGE, SAMPLE_RATE
from minidnn.errors import ArgumentError, DataError, ShapeError
from minidnn.graph.layer import Tensor
from minidnn.graph.topology import DATA_FORMATS, Topology
from minidnn.interop.onnx import orders, records
from minidnn.interop.onnx.flows import Flow
from minidnn.interop.onnx.nodes import Context
from minidnn.interop.onnx.reading import FLOAT_TYPES, Source
from minidnn.interop.onnx.translation import Translation
from minidnn.model import IMAGE_READING, names_fit
from minidnn.network import Graph, Network

TRIAL_BATCHES = (2, 3)
IMAGE_CHANNELS = (1, 3)
_TYPES = onnx.TensorProto
# Pixels that a model casts to float before anything else.
_PIXEL_TYPES = (_TYPES.UINT8, _TYPES.INT8, _TYPES.UINT16, _TYPES.INT16, _TYPES.INT32, _TYPES.INT64)


def load(path: str, backend: str | Backend, data_format: str | None, input_shape: Any) -> Network:
    source = Source(path)
    graph = source.model.graph
    declared = _declared_inputs(source)
    layout = source.notes.get(records.DATA_FORMAT, "")
    layout = layout if layout in DATA_FORMATS else _guess_layout(source, declared[0])
    data_format = data_format or layout
    shapes = _input_shapes(source, declared, layout, data_format, input_shape)

    fixed_batch = _sizes(declared[0])[0]
    context = Context(source.opset, (fixed_batch, fixed_batch) if fixed_batch else TRIAL_BATCHES)
    inputs = [Tensor(None, (), shape or (1,), data_format) for shape in shapes]
    for item, shape, tensor in zip(declared, shapes, inputs, strict=True):
        flow = Flow.of(tensor, orders.of_format(layout, len(tensor.shape)))
        context.values[item.name] = flow if shape else flow.viewed()
    try:
        nodes = records.with_recorded_layers(graph, source.notes)
    except (TypeError, ValueError) as error:
        raise source.error(f"the metadata {records.LAYER_RECORDS!r} is damaged: {error}") from None
    flows = Translation(source, context).run(graph, nodes)

    try:
        outputs = [flow.arranged(orders.of_format(layout, flow.rank)) for flow in flows]
        _name_layers(context, Topology(inputs, outputs, data_format))
        net = Graph(inputs, outputs, backend, data_format=data_format)
        for layer in net.layers:
            if layer.get_weights():
                layer.set_weights(list(context.weights.get(layer, ())))
    except (DataError, ShapeError) as error:
        raise source.error(str(error)) from None
    _read_notes(source, net)
    return net


def _declared_inputs(source: Source) -> list[onnx.ValueInfoProto]:
    graph = source.model.graph
    constants = {tensor.name for tensor in graph.initializer}
    read = {name for node in graph.node for name in node.input} | {at.name for at in graph.output}
    inputs = [item for item in graph.input if item.name in read - constants]
    if not inputs:
        raise source.error("the model has no input")
    for item in inputs:
        kind = item.type.tensor_type.elem_type
        is_cast = all(node.op_type == "Cast" for node in graph.node if item.name in node.input)
        if kind not in FLOAT_TYPES and not (kind in _PIXEL_TYPES and is_cast):
            found = _TYPES.DataType.Name(kind).lower() if kind in _TYPES.DataType.values() else kind
            raise source.error(
                f"the input {item.name!r} must hold float32 or float16, but holds {found}"
            )
    return inputs


def _sizes(item: onnx.ValueInfoProto) -> list[int]:
    """With the batch axis, and 0 for a free size."""
    return [max(size.dim_value, 0) for size in item.type.tensor_type.shape.dim] or [0]


def _guess_layout(source: Source, item: onnx.ValueInfoProto) -> str:
    """Which axis of the input holds channels, by the first node that shows it or by its size.

    A wrong guess costs a Permute and misleads `data_format=`, but never changes the function.
    """
    graph, sample, reached = source.model.graph, _sizes(item)[1:], {item.name}
    to_first = [0, len(sample), *range(1, len(sample))]
    if len(sample) == 1:
        is_spatial = any(len(_sizes(output)) > 2 for output in graph.output)
        return "channels_first" if is_spatial else "channels_last"
    for node in source.needed(graph.node, [output.name for output in graph.output]):
        if reached.isdisjoint(node.input) or node.op_type == "Shape":
            continue
        if node.op_type in ("Flatten", "Reshape", "Squeeze", "Unsqueeze"):
            break
        if node.op_type in ("MatMul", "GRU", "LSTM", "RNN") or any(
            list(at.ints) == to_first for at in node.attribute if at.name == "perm"
        ):
            return "channels_last"
        if any(word in node.op_type for word in ("Conv", "Pool", "BatchNorm", "LRN")):
            return "channels_first"
        reached.update(node.output)
    ends_in_channels = sample and sample[-1] in IMAGE_CHANNELS and sample[0] not in IMAGE_CHANNELS
    return "channels_last" if ends_in_channels else "channels_first"


def _input_shapes(
    source: Source,
    declared: Sequence[onnx.ValueInfoProto],
    layout: str,
    data_format: str,
    given: Any,
) -> list[Shape]:
    """Channels-last. The model declares them in `layout`, and the caller in `data_format`."""

    def channels_last(shape: Sequence[int], its_format: str) -> Shape:
        return orders.permuted(shape, orders.inverse(orders.of_format(its_format, len(shape))))

    if given is None:
        for item in declared:
            sizes = _sizes(item)[1:]
            if not all(sizes) or not item.type.tensor_type.shape.dim:
                shown = ", ".join(str(size or "?") for size in sizes)
                raise source.error(
                    f"the input {item.name!r} has free sizes, ({shown}): give input_shape"
                )
        shapes = [channels_last(_sizes(item)[1:], layout) for item in declared]
        try:
            for shape in shapes:
                arguments.check_size("Input", "a sample", shape)
        except ShapeError as error:
            raise source.error(str(error)) from None
        return shapes

    is_nested = isinstance(given, list | tuple) and any(
        isinstance(at, list | tuple) for at in given
    )
    shapes = [
        arguments.integers("from_onnx", "input_shape", at)
        for at in (given if is_nested else [given])
    ]
    if len(shapes) != len(declared):
        raise ArgumentError(f"from_onnx: expected {len(declared)} input shape(s), got {given!r}")
    for item, shape in zip(declared, shapes, strict=True):
        arguments.check_size("from_onnx", "a sample", shape)
        rank = len(item.type.tensor_type.shape.dim) - 1
        if rank >= 0 and len(shape) != rank:
            raise ShapeError(
                f"{source.path}: the input {item.name!r} has {rank} axes after the batch, "
                f"got input_shape {shape}"
            )
    return [channels_last(shape, data_format) for shape in shapes]


def _name_layers(context: Context, topology: Topology) -> None:
    """Of layers that would have one name, the first gets it."""
    owners = {context.names.get(layer): layer for layer in reversed(topology.layers)}
    for name, layer in owners.items():
        layer.name = name or layer.name


def _read_notes(source: Source, net: Network) -> None:
    """Other tools write metadata too, so a note counts only if it has the form that ours have."""

    def note(key: str) -> Any:
        try:
            return json.loads(source.notes.get(key, ""))
        except (ValueError, RecursionError):
            return ""

    if records.CREDIT in source.notes:
        net.metadata[records.CREDIT] = source.notes[records.CREDIT]
    names, pixels = note(records.CLASS_NAMES), note(PIXEL_RANGE)
    if isinstance(names, list) and names_fit(net, names):
        net.class_names = names
    if type(rate := note(SAMPLE_RATE)) is int and rate > 0:
        net.metadata[SAMPLE_RATE] = rate
    if isinstance(reading := note(IMAGE_READING), dict):
        net.metadata[IMAGE_READING] = reading
    is_range = (
        isinstance(pixels, list) and [type(at) in (int, float) for at in pixels] == [True] * 2
    )
    if is_range or pixels is None:
        net.metadata[PIXEL_RANGE] = pixels
