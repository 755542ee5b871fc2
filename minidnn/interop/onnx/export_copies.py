"""How a strided copy is written: as Slice and Pad where it is a box, and else as Gather."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from minidnn.buffers import Array, Shape, row_major_strides
from minidnn.interop.onnx import orders
from minidnn.interop.onnx.export_layers import zero_padded
from minidnn.interop.onnx.writer import Value, Writer, integers
from minidnn.ops import Strided


class _Box(NamedTuple):
    cells: list[range]  # Along each axis of the sample.
    axes: list[int]  # The sample's axes, in the order in which the block has them.

    @property
    def shape(self) -> Shape:
        return tuple(map(len, self.cells))


def _box(shape: Shape, block: Shape, where: Strided) -> _Box | None:
    """None unless each axis of the block runs along its own axis of the sample."""
    corner = np.array(np.unravel_index(where.start, shape))
    cells, axes = [range(at, at + 1) for at in corner], []
    for length, stride in zip(block, where.strides, strict=True):
        if length > 1:
            step = np.unravel_index(where.start + stride, shape) - corner
            moving = np.flatnonzero(step).tolist()
            if len(moving) != 1 or (axis := moving[0]) in axes:
                return None
            cells[axis] = range(corner[axis], corner[axis] + length * step[axis], step[axis])
            if not 0 <= cells[axis][-1] < shape[axis]:
                return None
            axes.append(axis)
    unmoved = [axis for axis in range(len(shape)) if axis not in axes]
    return _Box(cells, axes + unmoved if axes != sorted(axes) else list(range(len(shape))))


def _is_whole(shape: Shape, block: Shape, where: Strided) -> bool:
    steps = zip(block, where.strides, row_major_strides(block), strict=True)
    return math.prod(block) == math.prod(shape) and all(n == 1 or a == b for n, a, b in steps)


def selected(writer: Writer, x: Value, block: Shape, source: Strided) -> Value:
    if _is_whole(x.shape, block, source):
        return writer.viewed(x, block)
    if box := _box(x.shape, block, source):
        cuts = [
            # A stop of -1 would count from the end.
            (cells.start, cells.stop if cells.stop >= 0 else -length - 1, x.axis(axis), cells.step)
            for axis, (cells, length) in enumerate(zip(box.cells, x.shape, strict=True))
            if cells != range(length)
        ]
        name = writer.node("Slice", x.name, *integers(cuts).T) if cuts else x.name
        return writer.viewed(Value(name, box.shape, x.order).permuted(box.axes), block)
    # The runtime adds up the indices, once, so that they take no room in the file.
    grids = np.ix_(*(integers(np.arange(length)) for length in block))
    offsets = [grid * stride for grid, stride in zip(grids, source.strides, strict=True)]
    cells: Any = integers(source.start)
    for offset in offsets:
        cells = writer.node("Add", cells, offset)
    flat = writer.viewed(x, (math.prod(x.shape),))
    return Value(writer.node("Gather", flat.name, cells, axis=1), block, orders.last(len(block)))


def pasted(
    writer: Writer, x: Value, before: Value | None, shape: Shape, target: Strided, written: Array
) -> Value:
    """`before`, or else zeros, with `x` at `target`. `written` marks the cells pasted so far."""
    places = target.view(np.arange(written.size), x.shape)
    overlaps = written[places].any()
    written[places] = True
    if _is_whole(shape, x.shape, target):
        return writer.viewed(x, shape)
    box = _box(shape, x.shape, target)
    if box and not overlaps and all(cells.step == 1 for cells in box.cells):
        x = writer.viewed(x, orders.permuted(box.shape, box.axes))
        x = x.permuted(orders.inverse(box.axes))
        pairs = {
            x.axis(axis): (cells.start, shape[axis] - cells.stop)
            for axis, cells in enumerate(box.cells)
        }
        y = Value(zero_padded(writer, x.name, pairs, len(shape) + 1), shape, x.order)
        if before is None:
            return y
        return y._replace(name=writer.node("Add", y.name, writer.arrange(before, y.order).name))
    flat = writer.viewed(x, (places.size,)).name
    if before is None:
        both = zero_padded(writer, flat, {1: (written.size, 0)}, 2)
    else:
        both = writer.node("Concat", writer.viewed(before, written.shape).name, flat, axis=1)
    sources = integers(np.arange(written.size))
    sources[places.ravel()] = written.size + np.arange(places.size)
    name = writer.node("Gather", both, sources.reshape(shape), axis=1)
    return Value(name, shape, orders.last(len(shape)))
