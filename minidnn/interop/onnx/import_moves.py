"""Importing the operators that only move values, or ask for their shape."""

from __future__ import annotations

import json
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx

from minidnn import arguments, layers
from minidnn.buffers import Array
from minidnn.errors import ShapeError
from minidnn.graph.layer import Tensor
from minidnn.interop.onnx import records
from minidnn.interop.onnx.flows import Flow, UnsupportedError, joined, taken, zero_padded
from minidnn.interop.onnx.folding import by_trial
from minidnn.interop.onnx.nodes import Node, Operand, imports

MAX_COPIES = 1 << 16


@imports("Shape")
def _shape(node: Node) -> Operand:
    part = slice(node.attribute("start"), node.attribute("end"))
    shapes = [np.array([batch, *node.flow().shape], np.int64) for batch in node.context.batches]
    return by_trial([shape[part] for shape in shapes])


@imports("Cast")
def _cast(node: Node) -> Flow:
    node.ignore("saturate", "round_mode")
    if (target := node.attribute("to")) != onnx.TensorProto.FLOAT:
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
def _reshape(node: Node) -> Flow:
    x, keeps_zeros = node.flow(), node.attribute("allowzero")
    size, shapes = math.prod(x.shape), set()
    only_products = set(node.context.readers.get(node.outputs[0], [])) <= {"Gemm", "MatMul"}
    is_free = len(set(node.context.batches)) > 1
    for batch, sizes in node.trials(1):
        whole = (batch, *x.shape)
        lead, *rest = (n if n or keeps_zeros else whole[at] for at, n in enumerate(sizes))
        # Even where the batch is free, the exporter may have baked in that of its example.
        is_whole_sample = math.prod(rest) == size or (is_free and rest == [-1] and only_products)
        if lead != batch and not (is_whole_sample and (lead == -1 or is_free)):
            raise UnsupportedError(f"a change to the batch axis, from {x.shape} to {sizes}")
        shapes.add(tuple(size // -math.prod(rest) if n == -1 else n for n in rest))
    if len(shapes) > 1:
        raise UnsupportedError("sizes that depend on the batch size")
    shape = shapes.pop()
    if min(shape, default=1) < 1:
        raise ShapeError(f"cannot reshape a sample of shape {x.shape} to {sizes}")
    return x.viewed(*shape)


@imports("Squeeze")
def _squeeze(node: Node) -> Flow:
    x, given = node.flow(), node.setting("axes", 1)
    if not given and node.context.batches[0] == 1:
        given = [0]
    ones = [axis for axis, length in enumerate(x.shape) if length == 1]
    axes = [node.axis(axis, x.rank) for axis in given] if given else ones
    return x.viewed(*(length for axis, length in enumerate(x.shape) if axis not in axes))


@imports("Unsqueeze")
def _unsqueeze(node: Node) -> Flow:
    x, given = node.flow(), np.ravel(node.setting("axes", 1)).tolist()
    shape = list(x.shape)
    for axis in sorted(node.axis(axis, x.rank + len(given)) for axis in given):
        shape.insert(axis, 1)
    return x.viewed(*shape)


@imports("Transpose")
def _transpose(node: Node) -> Flow:
    x = node.flow()
    axes = node.attribute("perm", range(x.rank, -1, -1))
    if sorted(axes) != list(range(x.rank + 1)):
        raise ShapeError(f"perm={axes} is not an order of {x.rank + 1} axes")
    return x.transposed([node.axis(axis, x.rank) for axis in axes[1:]])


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
        if (axis, start, step) == (0, 0, 1) and stop >= 2**31 - 1:
            continue  # The whole batch.
        axis = node.axis(axis, x.rank)
        length = x.shape[axis]
        x = taken(x, axis, range(length)[max(start, -length) : stop : step])
    return x


@imports("Gather")
def _gather(node: Node) -> Flow:
    x, cells = node.flow(), node.constant(1)
    axis = node.axis(node.attribute("axis", 0), x.rank)
    return taken(x, axis, cells.ravel()).viewed(*x.shape[:axis], *cells.shape, *x.shape[axis + 1 :])


@imports("Pad")
def _pad(node: Node) -> Flow:
    x, pads, mode = node.flow(), node.setting("pads", 1), node.attribute("mode", "constant")
    fill, axes = node.setting("value", 2, 0), node.setting("axes", 3, range(x.rank + 1))
    if mode not in ("constant", "edge", "reflect", "wrap"):
        raise UnsupportedError(f"mode={mode!r}")
    if mode == "constant" and np.any(fill):
        raise UnsupportedError(f"constant_value={fill}")
    pairs = [(0, 0)] * x.rank
    for axis, before, after in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        if before or after:
            pairs[node.axis(axis, x.rank)] = (before, after)
    arguments.check_size("Pad", "the output", tuple(np.add(x.shape, np.sum(pairs, 1)).tolist()))
    if mode == "constant":
        return zero_padded(x, pairs)
    x = zero_padded(x, [(min(before, 0), min(after, 0)) for before, after in pairs])
    for axis, pair in enumerate(pairs):
        x = taken(x, axis, np.pad(np.arange(x.shape[axis]), np.maximum(pair, 0), mode))
    return x


# Where in the input each output cell `at` lies, given the scale and the two lengths.
_COORDINATES: dict[str, Callable[..., Any]] = {
    "asymmetric": lambda at, scale, old, new: at / scale,
    "half_pixel": lambda at, scale, old, new: (at + 0.5) / scale - 0.5,
    "pytorch_half_pixel": lambda at, scale, old, new: ((at + 0.5) / scale - 0.5) * (new > 1),
    "align_corners": lambda at, scale, old, new: at * (old - 1) / max(new - 1, 1),
}
_ROUNDINGS: dict[str, Callable[[Array], Any]] = {
    "floor": np.floor,
    "ceil": np.ceil,
    "round_prefer_floor": lambda at: np.ceil(at - 0.5),
    "round_prefer_ceil": lambda at: np.floor(at + 0.5),
}


@imports("Resize", "Upsample")
def _resize(node: Node) -> Flow:
    node.require(mode="nearest", antialias=0, keep_aspect_ratio_policy="stretch")
    node.ignore("cubic_coeff_a", "exclude_outside", "extrapolation_value")
    x, is_early = node.flow(), node.context.opset < 11
    coordinates = node.attribute(
        "coordinate_transformation_mode", "asymmetric" if is_early else "half_pixel"
    )
    rounding = node.attribute("nearest_mode", "floor" if is_early else "round_prefer_floor")
    if coordinates not in _COORDINATES:
        raise UnsupportedError(f"coordinate_transformation_mode={coordinates!r}")
    sources = {}
    for axis, (scale, new) in _resized_axes(node, x).items():
        old = x.shape[axis]
        if is_early and scale < 1:
            raise UnsupportedError("shrinking before opset 11")
        arguments.check_size(node.operator, "an axis", (new,))
        places = _COORDINATES[coordinates](np.arange(new, dtype=np.float32), scale, old, new)
        sources[axis] = np.clip(_ROUNDINGS[rounding](places), 0, old - 1).astype(np.int64)
    return _resampled(x, sources)


def _resized_axes(node: Node, x: Flow) -> dict[int, tuple[np.float32, int]]:
    """The scale and the new length of each axis that changes."""
    axes = node.attribute("axes", range(x.rank + 1))
    scales = node.setting("scales", 1 if node.context.opset < 11 else 2)
    resized = {}
    for batch, given in [(1, scales)] if scales else node.trials(3):
        for axis, number in zip(axes, given, strict=True):
            old = (batch, *x.shape)[axis]
            scale = np.float32(number if scales else number / old)
            if scale != 1:
                resized[node.axis(axis, x.rank)] = scale, int(old * scale if scales else number)
    return resized


def _resampled(x: Flow, sources: dict[int, Array]) -> Flow:
    factors = [len(sources[at]) // old if at in sources else 1 for at, old in enumerate(x.shape)]
    repeats = all(
        np.array_equal(cells, np.arange(x.shape[axis]).repeat(factors[axis]))
        for axis, cells in sources.items()
    )
    if sources and repeats and factors[0] == 1 and x.rank <= 4:
        kinds = {2: layers.AvgUnpool1D, 3: layers.Upsample2D, 4: layers.AvgUnpool3D}
        return x.spatial(kinds[x.rank](factors[1:]))
    for axis, cells in sources.items():
        x = taken(x, axis, cells)
    return x


@imports(records.RECORDED)
def _recorded(node: Node) -> Flow:
    record = records.Record(**json.loads(node.attribute("record")))
    x, *pooled = node.flows()
    kind = getattr(layers, arguments.choice("a record", "layer", record.layer, layers.__all__))
    layer = kind(*(flow.tensor.layer for flow in pooled), **record.config)
    node.context.names[layer] = str(record.name)
    shape = pooled[0].tensor.inputs[0].shape if pooled else None
    y = Tensor(layer, [x.arranged(tuple(record.input_order))], shape)
    return Flow.of(y, tuple(record.output_order))
