"""Following one output position back to the input.

A boolean mask over each tensor's elements is carried backwards: through a layer's connection
tables where it has them, and otherwise through the ops that it emits.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from minidnn import ops
from minidnn.buffers import Array, Buffer, Space, Storage
from minidnn.errors import ArgumentError, ShapeError, StateError
from minidnn.graph.layer import Layer, Tensor, label
from minidnn.graph.node import Node
from minidnn.graph.topology import Topology
from minidnn.ir.tables import Connections, Position, checked_position
from minidnn.ir.tape import Tape
from minidnn.layers.conv import ConvND, ConvTransposeND
from minidnn.layers.custom import CustomLayer
from minidnn.layers.unpooling import MaxUnpoolND


def receptive_field(topology: Topology, layer: Layer, position: Any) -> Any:
    """The input's spatial positions, row-major; with several inputs, one such list for each.

    This is what the structure connects at inference, whatever the weights and data are. For a
    shared layer it is of the first use.
    """
    start = next((node for node in topology.nodes if node.layer is layer), None)
    if start is None or not isinstance(layer, Layer):
        found = label(layer) if isinstance(layer, Layer) else repr(layer)
        raise ArgumentError(
            f"receptive_field: {found} is not a layer of this network: "
            "pass one of its `layers`, or a name"
        )
    try:
        masks: dict[Tensor, Array] = {start: _start_mask(start, position)}
    except ShapeError as error:
        raise ShapeError(f"receptive_field of {label(layer)}: {error}") from None

    for node in reversed(topology.nodes):
        mask = masks.pop(node, None)
        if mask is not None and mask.any():
            for read, reached in zip(node.operands, _through_layer(node, mask), strict=True):
                masks[read] = masks.get(read, False) | reached
    fields = [_positions(masks[tensor]) if tensor in masks else [] for tensor in topology.inputs]
    return fields[0] if len(fields) == 1 else fields


def _start_mask(node: Node, position: Any) -> Array:
    """Every channel at one position. On a flat output, () is every unit and an index is one."""
    mask = np.zeros(node.shape, bool)
    tables = node.tables
    if len(node.shape) == 1 and isinstance(position, tuple | list) and not position:
        mask[...] = True
    elif tables is not None:
        plane = tables.output_shape
        mask.reshape(*plane, -1)[checked_position(position, plane)] = True
    else:
        mask[checked_position(position, node.shape[:-1] or node.shape)] = True
    return mask


def _positions(mask: Array) -> list[Position]:
    return [tuple(position) for position in np.argwhere(mask.any(axis=-1)).tolist()]


def _through_layer(node: Node, mask: Array) -> list[Array]:
    """For each input of a layer, the elements that the masked outputs read."""
    layer, shapes = node.layer, node.shapes
    if isinstance(layer, CustomLayer):
        raise StateError(
            f"receptive_field: the path leads through {label(layer)}, "
            "a custom layer, whose connections are unknown"
        )
    tables = node.tables
    if tables is None:
        return _through_ops(node, mask)
    if isinstance(layer, ConvND | ConvTransposeND):
        mask = _through_filters(layer, mask, shapes[0][-1])
    reached = _through_tables(tables, mask).reshape(shapes[0])
    if isinstance(layer, MaxUnpoolND):
        # Where a value lands also depends on all that the pool compared.
        return [reached, np.zeros(shapes[1], bool), reached]
    return [reached]


def _through_filters(layer: ConvND | ConvTransposeND, mask: Array, channels: int) -> Array:
    if isinstance(layer, ConvND) and layer.connection_table is not None:
        return np.asarray(mask @ layer.connection_table.T)
    groups = mask.reshape(*mask.shape[:-1], layer.groups, -1).any(axis=-1)
    return np.repeat(groups, channels // layer.groups, axis=-1)


def _through_tables(tables: Connections, mask: Array) -> Array:
    mask = mask.reshape(*tables.output_shape, -1)
    for at, axis in enumerate(tables.axes):
        outputs = np.moveaxis(mask, at, 0)
        inputs = np.zeros((axis.length, *outputs.shape[1:]), bool)
        for output in np.flatnonzero(outputs.reshape(axis.outputs, -1).any(axis=1)).tolist():
            inputs[axis.out2in.at(output)] |= outputs[output]
        mask = np.moveaxis(inputs, 0, at)
    return mask


def _through_ops(node: Node, mask: Array) -> list[Array]:
    tape = Tape(1, np.float32)
    inputs = [tape.new(shape) for shape in node.shapes]
    weights = [Buffer.new(Space.STATE, item.shape, tape.dtype) for item in node.weights]
    flat_masks: dict[Storage, Array] = {}

    def mask_of(buffer: Buffer) -> Any:
        return buffer.view(flat_masks.setdefault(buffer.storage, np.zeros(buffer.size, bool)))

    output = node.emit(tape, inputs, weights)
    mask_of(output)[...] = mask.reshape(output.shape)
    for op in reversed(tape.ops):
        for read, reached in _through_op(op, mask_of(op.writes[0])):
            mask_of(read)[...] |= reached
    return [mask_of(x)[0] for x in inputs]


def _through_op(op: ops.Op, mask: Array) -> Iterator[tuple[Buffer, Array]]:
    """A layer without tables copies, mixes channels or steps, or works elementwise."""
    if isinstance(op, ops.Copy):
        sources = op.source.view(np.arange(op.x.size), op.block)
        reached = np.zeros(op.x.size, bool)
        reached[sources[op.target.view(mask.ravel(), op.block)]] = True
        yield op.x, reached.reshape(op.x.shape)
        return
    if isinstance(op, ops.MatMul):
        yield op.a, np.asarray(mask.any(axis=-1, keepdims=True))
        yield op.b, np.asarray(mask.any(axis=-2, keepdims=True))
        return
    if isinstance(op, ops.Recurrent):
        against = slice(None, None, 1 if op.reverse else -1)
        yield op.x, np.logical_or.accumulate(mask[0, against].any(axis=1))[against, None]
        return
    if isinstance(op, ops.Conv | ops.Softmax):
        mask = np.asarray(mask.any(axis=-1, keepdims=True))
    for read in op.reads:
        if read.batched:
            repeated = tuple(axis for axis, length in enumerate(read.shape) if length == 1)
            yield read, np.asarray(mask.any(axis=repeated, keepdims=True))
