"""The layers, other than pooling, that ONNX has operators for. See `export_ops` for the rest."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from minidnn import layers
from minidnn.buffers import Array
from minidnn.graph.layer import Layer
from minidnn.interop.onnx import orders
from minidnn.interop.onnx.writer import Value, Writer, exports, integers
from minidnn.ir.tables import Sliding
from minidnn.layers.reshaping import axis_order, sample_axis, sliced_cells
from minidnn.layers.windows import slidings


def window_attributes(axes: Sequence[Sliding]) -> dict[str, Any]:
    attributes = {
        "kernel_shape": [axis.kernel for axis in axes],
        "strides": [axis.stride for axis in axes],
        "pads": [axis.before for axis in axes] + [axis.after for axis in axes],
    }
    if any(axis.dilation > 1 for axis in axes):  # Most pools have it only in late opsets.
        attributes["dilations"] = [axis.dilation for axis in axes]
    return attributes


def zero_padded(writer: Writer, name: str, pairs: dict[int, tuple[int, int]], rank: int) -> str:
    """`pairs` holds (before, after) by ONNX axis, and `rank` counts the batch."""
    pads = [pairs.get(axis, (0, 0)) for axis in range(rank)]
    return writer.node("Pad", name, integers(pads).T.ravel())


@exports("Dropout")
def _dropout(writer: Writer, layer: layers.Dropout, x: Value) -> Value:
    """The identity to a runtime, but it keeps the rate for whoever trains the model again."""
    return writer.map("Dropout", x, layer.rate)


# Layers with a kernel.


@exports("Dense")
def _dense(writer: Writer, layer: Layer, x: Value) -> Value:
    kernel, *bias = layer.get_weights()
    biases = [writer.weight("bias", values) for values in bias]
    if len(x.shape) == 1:
        # OpenCV 4.6 takes a Gemm only with transB.
        weight = writer.weight("weight", (kernel if x.features is None else kernel[x.features]).T)
        return writer.map("Gemm", x._replace(features=None), weight, *biases, transB=1)
    y = writer.map("MatMul", writer.channels_last(x), writer.weight("weight", kernel))
    return writer.map("Add", y, *biases) if biases else y


@exports("Conv")
def _conv(writer: Writer, layer: layers.Conv2D, x: Value) -> Value:
    kernel, *bias = layer.get_weights()
    if layer.connection_table is not None:
        kernel = kernel * layer.connection_table
    attributes = window_attributes(slidings(layer, x.shape))
    weights = _conv_weights(writer, kernel, bias)
    return writer.map("Conv", writer.channels_first(x), *weights, group=layer.groups, **attributes)


@exports("ConvTranspose")
def _conv_transpose(writer: Writer, layer: layers.ConvTranspose2D, x: Value) -> Value:
    kernel, *bias = layer.get_weights()
    axes = slidings(layer, x.shape)
    unreached = [
        (axis.before + axis.length + axis.after - axis.extent) % axis.stride for axis in axes
    ]
    return writer.map(
        "ConvTranspose",
        writer.channels_first(x),
        *_conv_weights(writer, kernel, bias),
        group=layer.groups,
        output_padding=unreached,
        **window_attributes(axes),
    )


def _conv_weights(writer: Writer, kernel: Array, bias: list[Array]) -> list[str]:
    weight = writer.weight("weight", np.moveaxis(kernel, (-1, -2), (0, 1)))
    return [weight, *(writer.weight("bias", values) for values in bias)]


# Scaling and normalising.


def _per_channel(x: Value, values: Any) -> Array:
    """Shaped to broadcast along the channels of `x`."""
    array = np.asarray(values, np.float32)
    return array.reshape(-1, *(1,) * (len(x.shape) - x.axis())) if array.ndim else array


@exports("Rescale")
def _rescale(writer: Writer, layer: layers.Rescale, x: Value) -> Value:
    if len(x.shape) == 3 and (np.ndim(layer.scale) or np.ndim(layer.offset)):
        x = writer.channels_first(x)  # OpenCV 4.6 scales an image only along that axis.
    y = writer.map("Mul", x, _per_channel(x, layer.scale))
    return writer.map("Add", y, _per_channel(x, layer.offset)) if np.any(layer.offset) else y


@exports("ChannelScale")
def _channel_scale(writer: Writer, layer: Layer, x: Value) -> Value:
    scale, shift = (_per_channel(x, values) for values in layer.get_weights())
    y = writer.map("Mul", x, writer.weight("weight", scale))
    return writer.map("Add", y, writer.weight("bias", shift))


@exports("BatchNorm")
def _batch_norm(writer: Writer, layer: layers.BatchNorm, x: Value) -> Value:
    roles = ("weight", "bias", "running_mean", "running_var")
    return writer.map(
        "BatchNormalization",
        writer.channels_first(x),
        *map(writer.weight, roles, layer.get_weights()),
        epsilon=layer.eps,
        momentum=1 - layer.momentum,
    )


@exports("LayerNorm")
def _layer_norm(writer: Writer, layer: layers.LayerNorm, x: Value) -> Value:
    weights = map(writer.weight, ("weight", "bias"), layer.get_weights())
    return writer.map("LayerNormalization", writer.channels_last(x), *weights, epsilon=layer.eps)


@exports("InstanceNorm")
def _instance_norm(writer: Writer, layer: layers.InstanceNorm, x: Value) -> Value:
    weights = map(writer.weight, ("weight", "bias"), layer.get_weights())
    x = writer.channels_first(x)
    return writer.map("InstanceNormalization", x, *weights, epsilon=layer.eps)


@exports("GroupNorm")
def _group_norm(writer: Writer, layer: layers.GroupNorm, x: Value) -> Value:
    """As PyTorch writes it. GroupNormalization has its present meaning only from opset 21."""
    x, ones = writer.channels_first(x), np.ones(layer.groups)
    groups = writer.reshape(x.name, (layer.groups, math.prod(x.shape) // layer.groups))
    normed = writer.node("InstanceNormalization", groups, ones, 0 * ones, epsilon=layer.eps)
    y = x._replace(name=writer.reshape(normed, orders.permuted(x.shape, x.order)))
    return _channel_scale(writer, layer, y)


@exports("LocalResponseNorm")
def _local_response_norm(writer: Writer, layer: layers.LocalResponseNorm, x: Value) -> Value:
    size, alpha, beta = layer.size, layer.alpha, layer.beta
    # ONNX centres an even window differently, and ONNX Runtime takes only this much of LRN.
    if size % 2 and len(x.shape) == 3 and alpha > 0 and beta > 0:
        x = writer.channels_first(x)
        return writer.map("LRN", x, size=size, alpha=alpha, beta=beta, bias=layer.k)
    axis, squares = x.axis(), writer.node("Mul", x.name, x.name)
    padded = zero_padded(writer, squares, {axis: (size // 2, (size - 1) // 2)}, len(x.shape) + 1)
    neighbours = integers(np.arange(x.shape[-1])[:, None] + np.arange(size))
    windows = writer.node("Gather", padded, neighbours, axis=axis)
    total = writer.reduce("ReduceSum", windows, [axis + 1], keepdims=0)
    base = writer.node("Add", writer.node("Mul", total, alpha / size), layer.k)
    return writer.map("Div", x, writer.node("Pow", base, beta))


@exports("L2Normalize")
def _l2_normalize(writer: Writer, layer: Layer, x: Value) -> Value:
    norm = writer.reduce("ReduceL2", x.name, [x.axis()])
    return writer.map("Div", x, writer.node("Clip", norm, 1e-12))


# Moving values.


@exports("Flatten", "Reshape")
def _reshape(writer: Writer, layer: Layer, x: Value) -> Value:
    if not orders.same_in_memory(x.shape, x.order, orders.last(len(x.shape))):
        x = writer.channels_last(x)
    shape = writer.output_shape
    name = writer.node("Flatten", x.name) if len(shape) == 1 else writer.reshape(x.name, shape)
    return Value(name, shape, orders.last(len(shape)))


def flatten_in_place(writer: Writer, x: Value) -> Value:
    """For a Flatten that only Dense layers read: they permute their rows instead."""
    features = np.arange(math.prod(x.shape)).reshape(x.shape).transpose(x.order).ravel()
    return Value(writer.node("Flatten", x.name), features.shape, (0,), features)


@exports("Permute")
def _permute(writer: Writer, layer: layers.Permute, x: Value) -> Value:
    return x.permuted(axis_order(layer, x.shape))


@exports("ZeroPad")
def _zero_pad(writer: Writer, layer: layers.ZeroPad2D, x: Value) -> Value:
    pairs = {x.axis(axis): pair for axis, pair in enumerate(layer.padding)}
    return Value(zero_padded(writer, x.name, pairs, 4), writer.output_shape, x.order)


@exports("Slice")
def _slice(writer: Writer, layer: layers.Slice, x: Value) -> Value:
    cells, axis = sliced_cells(layer, x.shape), x.axis(sample_axis(layer, x.shape))
    return writer.map("Slice", x, *integers([[cells.start], [cells.stop], [axis]]))


@exports("Add", "Multiply")
def _elementwise(writer: Writer, layer: Layer, *inputs: Value) -> Value:
    y, *others = writer.alike(inputs)
    for x in others:
        y = writer.map("Add" if isinstance(layer, layers.Add) else "Mul", y, x.name)
    return y


@exports("Concat")
def _concat(writer: Writer, layer: layers.Concat, *inputs: Value) -> Value:
    x, *others = writer.alike(inputs)
    axis = x.axis(sample_axis(layer, x.shape))
    return writer.map("Concat", x, *(other.name for other in others), axis=axis)
