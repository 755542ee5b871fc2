"""How pooling and unpooling are written.

ONNX's own operator is used where it follows our rules and ONNX Runtime takes it. Every other
pool gathers its windows through the layer's connection tables, and reduces them.
"""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np

from minidnn import layers
from minidnn.buffers import Array, Shape
from minidnn.graph.layer import Layer
from minidnn.interop.onnx import orders
from minidnn.interop.onnx.export_layers import window_attributes, zero_padded
from minidnn.interop.onnx.writer import Value, Writer, exports, integers
from minidnn.ir.tables import Axis, Connections, Sliding
from minidnn.layers.windows import Windowed, slidings

# LpPool sums plain powers, which above this leave float32's range on ordinary inputs.
LARGEST_PLAIN_P = 4
TAPS = integers([3])  # The axis of a window's cells, once gathered.


@exports("MaxPool", "AdaptiveMaxPool", "FractionalMaxPool")
def _max_pool(writer: Writer, layer: Layer, x: Value) -> Value:
    if attributes := _operator_attributes(layer, x.shape):
        return writer.map("MaxPool", writer.channels_first(x), **attributes)
    cells, _ = _cells(_tables(layer, x.shape))
    windows = writer.node("Gather", _flat(writer, x), cells, axis=2)
    return _unflat(writer, writer.node("ReduceMax", windows, TAPS, keepdims=0))


@exports("AvgPool", "AdaptiveAvgPool")
def _avg_pool(writer: Writer, layer: Layer, x: Value) -> Value:
    if attributes := _operator_attributes(layer, x.shape):
        attributes["count_include_pad"] = int(getattr(layer, "count_include_pad", False))
        return writer.map("AveragePool", writer.channels_first(x), **attributes)
    total = writer.node("ReduceSum", _zero_filled_windows(writer, layer, x), TAPS, keepdims=0)
    per_axis = [axis.divisors.astype(float) for axis in _tables(layer, x.shape).axes]
    divisors = functools.reduce(np.multiply.outer, per_axis).ravel()
    return _unflat(writer, writer.node("Div", total, divisors))


@exports("LPPool")
def _lp_pool(writer: Writer, layer: layers.LPPool2D, x: Value) -> Value:
    p = layer.p
    plain = p.is_integer() and p <= LARGEST_PLAIN_P and not (layer.signed and p % 2)
    if plain and (attributes := _operator_attributes(layer, x.shape)):
        return writer.map("LpPool", writer.channels_first(x), p=int(p), **attributes)
    windows = _zero_filled_windows(writer, layer, x)
    if layer.signed and p == 1:
        return _unflat(writer, writer.node("ReduceSum", windows, TAPS, keepdims=0))
    sizes = writer.node("Abs", windows)
    unit = writer.node("Clip", writer.node("ReduceMax", sizes, TAPS), np.finfo(np.float32).tiny)
    powers = writer.node("Pow", writer.node("Div", windows if layer.signed else sizes, unit), p)
    norm = writer.node("Pow", writer.node("ReduceSum", powers, TAPS), 1 / p)
    return _unflat(writer, writer.node("Mul", norm, unit))


def _global_pool(pool: str, reduction: str, writer: Writer, layer: Layer, x: Value) -> Value:
    if x.axis() == 1:
        name = writer.node("Flatten", writer.node(pool, x.name))
    else:
        spatial = sorted(x.axis(axis) for axis in range(len(x.shape) - 1))
        name = writer.node(reduction, x.name, integers(spatial), keepdims=0)
    return Value(name, writer.output_shape, (0,))


exports("GlobalMaxPool")(functools.partial(_global_pool, "GlobalMaxPool", "ReduceMax"))
exports("GlobalAvgPool")(functools.partial(_global_pool, "GlobalAveragePool", "ReduceMean"))


@exports("MaxUnpool")
def _max_unpool(
    writer: Writer, layer: layers.MaxUnpool2D, x: Value, unpooled: Value, pooled: Value
) -> Value:
    """ONNX's MaxUnpool overwrites where windows chose the same cell, and we add."""
    cells, _ = _cells(_tables(layer.pool, unpooled.shape))
    source = _flat(writer, unpooled)
    windows = writer.node("Gather", source, cells, axis=2)
    taps = writer.node("ArgMax", windows, axis=3, keepdims=0)
    window_starts = integers(np.arange(0, cells.size, cells.shape[1]))
    winners = writer.node("Gather", cells.ravel(), writer.node("Add", taps, window_starts))
    zeros = writer.node("ConstantOfShape", writer.node("Shape", source))
    y = writer.node("ScatterElements", zeros, winners, _flat(writer, x), axis=2, reduction="add")
    return _unflat(writer, y)


@exports("AvgUnpool", "Upsample")
def _spread(writer: Writer, layer: layers.AvgUnpool2D, x: Value) -> Value:
    x, channels = writer.channels_first(x), x.shape[-1]
    if layer.kernel_size == layer.stride:
        scales = np.array([1, 1, *layer.stride], np.float32)
        rounding = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
        return writer.map("Resize", x, "", scales, mode="nearest", **rounding)
    ones = np.ones((channels, 1, *layer.kernel_size))
    return writer.map("ConvTranspose", x, ones, group=channels, strides=layer.stride)


def _tables(layer: Layer, shape: Shape) -> Connections:
    tables = layer._tables(shape)
    assert tables is not None
    return tables


def _operator_attributes(layer: Layer, shape: Shape) -> dict[str, Any] | None:
    """Those of an ONNX pooling operator with the layer's windows, if there is one."""
    if not isinstance(layer, Windowed):
        regular = [axis for axis in map(_as_sliding, _tables(layer, shape).axes) if axis]
        return window_attributes(regular) if len(regular) == len(shape) - 1 else None
    axes = slidings(layer, shape)
    if any(max(axis.before, axis.after) >= axis.kernel for axis in axes):
        return None
    # Before opset 22, ONNX's ceil mode keeps a last window that starts in the padding.
    rooms = [(axis.before + axis.length + axis.after - axis.extent) / axis.stride for axis in axes]
    for ceil_mode, rounded in enumerate((math.floor, math.ceil)):
        if [rounded(room) + 1 for room in rooms] == [axis.outputs for axis in axes]:
            return {**window_attributes(axes), "ceil_mode": ceil_mode}
    return None


def _as_sliding(axis: Axis) -> Sliding | None:
    lists = axis.out2in
    stride = int(lists.cells[lists.starts[1]]) if axis.outputs > 1 else axis.length
    sliding = Sliding(axis.length, int(lists.counts[0]), max(stride, 1))
    return sliding if all(map(np.array_equal, sliding.table().out2in, lists)) else None


def _cells(tables: Connections) -> tuple[Array, Array]:
    """Flat cells as (windows, taps), and which are real: a short window repeats its last cell."""
    cells, real = np.zeros((1, 1), np.int64), np.ones((1, 1), bool)
    for axis in tables.axes:
        counts = axis.out2in.counts[:, None]
        taps = np.arange(counts.max())
        along = axis.out2in.cells[axis.out2in.starts[:-1, None] + np.minimum(taps, counts - 1)]
        shape = (len(cells) * len(along), -1)
        cells = (cells[:, None, :, None] * axis.length + along[:, None]).reshape(shape)
        real = (real[:, None, :, None] & (taps < counts)[:, None]).reshape(shape)
    return integers(cells), real


def _zero_filled_windows(writer: Writer, layer: Layer, x: Value) -> str:
    cells, real = _cells(_tables(layer, x.shape))
    ending_in_zero = zero_padded(writer, _flat(writer, x), {2: (0, 1)}, 3)
    return writer.node("Gather", ending_in_zero, np.where(real, cells, -1), axis=2)


def _flat(writer: Writer, x: Value) -> str:
    """As (batch, channels, positions)."""
    return writer.reshape(writer.channels_first(x).name, (x.shape[-1], math.prod(x.shape[:-1])))


def _unflat(writer: Writer, name: str) -> Value:
    shape = writer.output_shape
    order = orders.first(len(shape))
    return Value(writer.reshape(name, orders.permuted(shape, order)), shape, order)
