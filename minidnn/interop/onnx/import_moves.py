"""Importing the operators that only move values, or ask for their shape."""

from __future__ import annotations

import json
import math

import numpy as np
import onnx

from minidnn import arguments
from minidnn.buffers import Shape
from minidnn.errors import ShapeError
from minidnn.graph.layer import Tensor
from minidnn.interop.onnx import records
from minidnn.interop.onnx.flows import (
    Flow,
    UnsupportedError,
    joined,
    taken,
    with_constant,
    zero_padded,
)
from minidnn.interop.onnx.folding import by_trial
from minidnn.interop.onnx.nodes import Node, Operand, imports
from minidnn.interop.onnx.reading import FLOAT_TYPES

MAX_COPIES = 1 << 16


@imports("Shape")
def _shape(node: Node) -> Operand:
    part = slice(node.attribute("start"), node.attribute("end"))
    shapes = [node.whole_shape(node.flow(), batch) for batch in node.context.batches]
    return by_trial([np.array(shape[part], np.int64) for shape in shapes])


@imports("Cast")
def _cast(node: Node) -> Flow:
    node.ignore("saturate", "round_mode")
    if (target := node.attribute("to")) not in FLOAT_TYPES:
        raise UnsupportedError(f"to={onnx.TensorProto.DataType.Name(target)}")
    return node.flow()


@imports("CastLike")
def _cast_like(node: Node) -> Operand:
    node.ignore("saturate", "round_mode")
    if not isinstance(node.operand(1), Flow) and node.constant(1).dtype != np.float32:
        raise UnsupportedError(f"the type {node.constant(1).dtype}")
    return node.flow() if isinstance(node.operand(0), Flow) else node.constant(0).astype(np.float32)


@imports("Flatten")
def _flatten(node: Node) -> Flow:
    x, axis = node.flow(), node.attribute("axis", 1)
    axis += x.rank + 1 if axis < 0 else 0
    # Axis 0 folds the batch into the features, which changes nothing for a batch fixed at 1.
    if math.prod(x.shape[: max(axis - 1, 0)]) > 1 or (axis == 0 and node.context.batches[0] > 1):
        raise UnsupportedError("a change to the batch axis")
    return x.viewed(math.prod(x.shape))


@imports("Reshape")
def reshape(node: Node) -> Flow:
    x, keeps_zeros = node.flow(), node.attribute("allowzero")
    options = []
    for batch, given in node.trials(1):
        whole = node.whole_shape(x, batch)
        sizes = [n if n or keeps_zeros else whole[at] for at, n in enumerate(given)]
        options.append(_readings(node, x, batch, sizes))
        if not options[-1]:
            raise UnsupportedError(f"a change to the batch axis, from {x.shape} to {given}")
    if not (shared := options[0] & options[1]):
        raise UnsupportedError("sizes that depend on the batch size")
    node.batch_axis, shape = min(shared, key=lambda at: (abs(at[0] - node.batch_axis), at))
    if min(shape, default=1) < 1:
        raise ShapeError(f"cannot reshape a sample of shape {x.shape} to {given}")
    return x.viewed(*shape)


def _readings(node: Node, x: Flow, batch: int, sizes: list[int]) -> set[tuple[int, Shape]]:
    """Each axis of `sizes` that can be the batch, with the shape that a sample then has."""
    size, (lead, *rest) = math.prod(x.shape), sizes
    if not node.batch_axis:
        only_products = set(node.context.readers.get(node.outputs[0], [])) <= {"Gemm", "MatMul"}
        is_free = len(set(node.context.batches)) > 1
        # Even where the batch is free, the exporter may have baked in that of its example.
        is_whole_sample = math.prod(rest) == size or (is_free and rest == [-1] and only_products)
        if lead == batch or (is_whole_sample and (lead == -1 or is_free)):
            return {(0, tuple(size // -math.prod(rest) if n == -1 else n for n in rest))}
    sizes = [batch * size // -math.prod(sizes) if n == -1 else n for n in sizes]
    outer = math.prod(x.shape[: node.batch_axis])
    # A batch that is fixed at 1 moves without moving any cell.
    return {
        (at, (*sizes[:at], *sizes[at + 1 :]))
        for at, length in enumerate(sizes)
        if length == batch and (batch == 1 or math.prod(sizes[:at]) == outer)
    }


@imports("Squeeze")
def _squeeze(node: Node) -> Flow:
    x, given = node.flow(), node.setting("axes", 1)
    if not given and node.context.batches[0] == 1:
        given = [node.batch_axis]
    ones = [axis for axis, length in enumerate(x.shape) if length == 1]
    return node.without(x, [node.axis(axis, x.rank) for axis in given] if given else ones)


@imports("Unsqueeze")
def _unsqueeze(node: Node) -> Flow:
    x, given = node.flow(), np.ravel(node.setting("axes", 1)).tolist()
    shape, rank = list(x.shape), x.rank + len(given)
    node.batch_axis = int(np.delete(np.arange(rank + 1), given)[node.batch_axis])
    for axis in sorted(node.axis(axis, rank) for axis in given):
        shape.insert(axis, 1)
    return x.viewed(*shape)


@imports("Transpose")
def _transpose(node: Node) -> Flow:
    x = node.flow()
    axes = node.attribute("perm", range(x.rank, -1, -1))
    if sorted(axes) != list(range(x.rank + 1)):
        raise ShapeError(f"perm={axes} is not an order of {x.rank + 1} axes")
    y = x.transposed([node.axis(axis, x.rank) for axis in axes if axis != node.batch_axis])
    node.batch_axis = axes.index(node.batch_axis)
    return y


@imports("DepthToSpace")
def _depth_to_space(node: Node) -> Flow:
    x, size = node.flow(), node.attribute("blocksize")
    depth, height, width = x.shape[0] // size**2, *x.shape[1:]
    if node.attribute("mode") == "CRD":
        y = x.viewed(depth, size, size, height, width).transposed((0, 3, 1, 4, 2))
    else:
        node.require(mode="DCR")
        y = x.viewed(size, size, depth, height, width).transposed((2, 3, 0, 4, 1))
    return y.viewed(depth, height * size, width * size)


@imports("Expand")
def _expand(node: Node) -> Flow:
    x = node.flow()
    for batch, sizes in node.trials(1):
        whole = np.broadcast_shapes((batch, *x.shape), tuple(sizes))
        if len(whole) != x.rank + 1 or whole[0] != batch:
            raise UnsupportedError("a change to the batch axis")
    return _tiled(x, [new // old for new, old in zip(whole[1:], x.shape, strict=True)])


@imports("Tile")
def _tile(node: Node) -> Flow:
    of_batch, *repeats = node.constant(1).tolist()
    if of_batch != 1:
        raise UnsupportedError("a change to the batch axis")
    return _tiled(node.flow(), repeats)


def _tiled(x: Flow, repeats: list[int]) -> Flow:
    for axis, count in zip(range(x.rank), repeats, strict=True):
        x = joined([x] * arguments.integer("a copy", "count", count, most=MAX_COPIES), axis)
    return x


@imports("Concat")
def _concat(node: Node) -> Flow:
    inputs = node.flows()
    return joined(inputs, node.axis(node.attribute("axis"), inputs[0].rank))


@imports("Split")
def _split(node: Node) -> list[Operand]:
    x = node.flow()
    axis, count = node.axis(node.attribute("axis", 0), x.rank), len(node.outputs)
    node.require(num_outputs=count)
    length = x.shape[axis]
    sizes = node.setting("split", 1) or [math.ceil(length / count)] * count
    stops = np.cumsum(sizes)
    return [
        taken(x, axis, range(length)[stop - size : stop])
        for size, stop in zip(sizes, stops, strict=True)
    ]


@imports("Slice")
def _slice(node: Node) -> Flow:
    x, starts, stops = node.flow(), node.setting("starts", 1), node.setting("ends", 2)
    axes, steps = node.setting("axes", 3, range(len(starts))), node.setting("steps", 4)
    for axis, start, stop, step in zip(axes, starts, stops, steps or [1] * len(axes), strict=True):
        if (axis, start, step) == (node.batch_axis, 0, 1) and stop >= 2**31 - 1:
            continue  # The whole batch.
        axis = node.axis(axis, x.rank)
        length = x.shape[axis]
        x = taken(x, axis, range(length)[max(start, -length) : stop : step])
    return x


@imports("Gather")
def _gather(node: Node) -> Flow:
    x, cells = node.flow(), node.constant(1)
    axis = node.axis(node.attribute("axis", 0), x.rank)
    node.batch_axis += cells.ndim - 1 if axis < node.batch_axis else 0
    return taken(x, axis, cells.ravel()).viewed(*x.shape[:axis], *cells.shape, *x.shape[axis + 1 :])


@imports("Pad")
def _pad(node: Node) -> Flow:
    x, pads, mode = node.flow(), node.setting("pads", 1), node.attribute("mode", "constant")
    fill, axes = node.setting("value", 2, 0), node.setting("axes", 3, range(x.rank + 1))
    if mode not in ("constant", "edge", "reflect", "wrap"):
        raise UnsupportedError(f"mode={mode!r}")
    pairs = [(0, 0)] * x.rank
    for axis, before, after in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        if before or after:
            pairs[node.axis(axis, x.rank)] = (before, after)
    arguments.check_size("Pad", "the output", tuple(np.add(x.shape, np.sum(pairs, 1)).tolist()))
    if mode == "constant":
        return _filled(x, pairs, np.asarray(fill).item())
    x = zero_padded(x, [(min(before, 0), min(after, 0)) for before, after in pairs])
    for axis, pair in enumerate(pairs):
        x = taken(x, axis, np.pad(np.arange(x.shape[axis]), np.maximum(pair, 0), mode))
    return x


def _filled(x: Flow, pairs: list[tuple[int, int]], fill: float) -> Flow:
    """Each axis gets zeros, and the fill is added to them."""
    if not fill:
        return zero_padded(x, pairs)
    for axis, pair in enumerate(pairs):
        x = zero_padded(x, [pair if at == axis else (0, 0) for at in range(x.rank)])
        cells = np.arange(x.shape[axis]).reshape(-1, *[1] * (x.rank - axis - 1))
        is_new = (cells < pair[0]) | (cells >= x.shape[axis] - pair[1])
        x = with_constant(x, "add", np.where(is_new, fill, 0)) if is_new.any() else x
    return x


@imports(records.RECORDED)
def _recorded(node: Node) -> Flow:
    record = records.Record(**json.loads(node.attribute("record")))
    x, *pooled = node.flows()
    if (kind := records.built_in(record.layer)) is None:
        raise UnsupportedError(f"the layer {record.layer!r}")
    layer = kind(*(flow.tensor.layer for flow in pooled), **record.config)
    node.context.names[layer] = str(record.name)
    shape = pooled[0].tensor.inputs[0].shape if pooled else None
    y = Tensor(layer, [x.arranged(tuple(record.input_order))], shape)
    return Flow.of(y, tuple(record.output_order))
