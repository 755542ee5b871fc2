"""How each layer other than pooling is written."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from minidnn import layers
from minidnn.buffers import Array
from minidnn.graph.layer import Layer
from minidnn.interop.onnx import orders
from minidnn.interop.onnx.writer import EXPORTERS, Value, Writer, exports, integers
from minidnn.ir.tables import Sliding
from minidnn.layers.windows import slidings

# Layers that treat every value alike, so that the order of features means nothing to them.
# Each is a function of `apply(operator, *constants, **attributes)` and the layer.
UNIFORM: dict[str, Callable[[Callable[..., Value], Any], Value]] = {
    "Asinh": lambda apply, layer: apply("Asinh"),
    # The identity to a runtime, but it keeps the rate for whoever trains the model again.
    "Dropout": lambda apply, layer: apply("Dropout", layer.rate),
    "ELU": lambda apply, layer: apply("Elu", alpha=layer.alpha),
    "GELU": lambda apply, layer: apply("Gelu"),
    "HardSigmoid": lambda apply, layer: apply("HardSigmoid", alpha=1 / 6),
    "HardSwish": lambda apply, layer: apply("HardSwish"),
    "LeakyReLU": lambda apply, layer: apply("LeakyRelu", alpha=layer.negative_slope),
    "Power": lambda apply, layer: apply("Pow", layer.exponent),
    "ReLU": lambda apply, layer: apply("Relu"),
    "ReLU6": lambda apply, layer: apply("Clip", 0.0, 6.0),
    "SELU": lambda apply, layer: apply("Selu"),
    "Sigmoid": lambda apply, layer: apply("Sigmoid"),
    "SiLU": lambda apply, layer: apply("Mul", apply("Sigmoid").name),
    "Softplus": lambda apply, layer: apply("Softplus"),
    "Softsign": lambda apply, layer: apply("Softsign"),
    "Tanh": lambda apply, layer: apply("Tanh"),
}


def window_attributes(axes: Sequence[Sliding]) -> dict[str, Any]:
    return {
        "kernel_shape": [axis.kernel for axis in axes],
        "strides": [axis.stride for axis in axes],
        "dilations": [axis.dilation for axis in axes],
        "pads": [axis.before for axis in axes] + [axis.after for axis in axes],
    }


def zero_padded(writer: Writer, name: str, pairs: dict[int, tuple[int, int]], rank: int) -> str:
    """`pairs` holds (before, after) by ONNX axis, and `rank` counts the batch."""
    pads = [pairs.get(axis, (0, 0)) for axis in range(rank)]
    return writer.node("Pad", name, integers(pads).T.ravel())


# Activations.


def _uniform(kind: str, writer: Writer, layer: Layer, x: Value) -> Value:
    def apply(operator: str, *inputs: Any, **attributes: Any) -> Value:
        return writer.map(operator, x, *inputs, **attributes)

    return UNIFORM[kind](apply, layer)


EXPORTERS.update({kind: functools.partial(_uniform, kind) for kind in UNIFORM})


@exports("ScaledTanh")
def _scaled_tanh(writer: Writer, layer: Layer, x: Value) -> Value:
    return writer.map("Mul", writer.map("Tanh", writer.map("Mul", x, 2 / 3)), 1.7159)


@exports("Softmax")
def _softmax(writer: Writer, layer: Layer, x: Value) -> Value:
    return writer.map("Softmax", x, axis=x.axis())


@exports("RandomFlip", "RandomShift")
def _augmentation(writer: Writer, layer: Layer, x: Value) -> Value:
    return x


# Layers with a kernel.


@exports("Dense")
def _dense(writer: Writer, layer: Layer, x: Value) -> Value:
    kernel, *bias = layer.get_weights()
    weight = writer.weight("weight", kernel if x.features is None else kernel[x.features])
    biases = [writer.weight("bias", values) for values in bias]
    if len(x.shape) == 1:
        return writer.map("Gemm", x._replace(features=None), weight, *biases)
    y = writer.map("MatMul", writer.channels_last(x), weight)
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
    total = writer.node("ReduceSum", windows, integers([axis + 1]), keepdims=0)
    base = writer.node("Add", writer.node("Mul", total, alpha / size), layer.k)
    return writer.map("Div", x, writer.node("Pow", base, beta))


@exports("L2Normalize")
def _l2_normalize(writer: Writer, layer: Layer, x: Value) -> Value:
    norm = writer.node("ReduceL2", x.name, integers([x.axis()]))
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
    moved_to = orders.inverse(layer._order(x.shape))
    return Value(x.name, writer.output_shape, orders.permuted(moved_to, x.order))


@exports("ZeroPad")
def _zero_pad(writer: Writer, layer: layers.ZeroPad2D, x: Value) -> Value:
    pairs = {x.axis(axis): pair for axis, pair in enumerate(layer.padding)}
    return Value(zero_padded(writer, x.name, pairs, 4), writer.output_shape, x.order)


@exports("Slice")
def _slice(writer: Writer, layer: layers.Slice, x: Value) -> Value:
    cells, axis = layer._range(x.shape), x.axis(layer._sample_axis(x.shape))
    return writer.map("Slice", x, *integers([[cells.start], [cells.stop], [axis]]))


def _alike(writer: Writer, inputs: Sequence[Value]) -> list[Value]:
    """In the order of the largest, or of the latest where sizes tie."""
    largest = max(reversed(inputs), key=lambda x: (len(x.shape), math.prod(x.shape)))
    return [writer.arrange(x, largest.order) for x in inputs]


@exports("Add", "Multiply")
def _elementwise(writer: Writer, layer: Layer, *inputs: Value) -> Value:
    y, *others = _alike(writer, inputs)
    for x in others:
        y = writer.map("Add" if isinstance(layer, layers.Add) else "Mul", y, x.name)
    return y


@exports("Concat")
def _concat(writer: Writer, layer: layers.Concat, *inputs: Value) -> Value:
    x, *others = _alike(writer, inputs)
    axis = x.axis(layer._sample_axis(x.shape))
    return writer.map("Concat", x, *(other.name for other in others), axis=axis)
