"""Importing convolution, matrix products, pooling and reductions."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from minidnn import layers
from minidnn.buffers import Array, Shape
from minidnn.errors import ShapeError
from minidnn.graph.layer import Layer, Tensor
from minidnn.graph.node import node_on
from minidnn.interop.onnx import orders
from minidnn.interop.onnx.flows import Flow, UnsupportedError, taken, without_batch, zero_padded
from minidnn.interop.onnx.nodes import Argmax, Node, Operand, imports
from minidnn.ir.tables import Sliding
from minidnn.layers.formulas import MatMul
from minidnn.layers.windows import slidings


def _ranked(kind: str, rank: int, *args: Any, **kwargs: Any) -> Layer:
    if not 1 <= rank <= 3:
        raise UnsupportedError(f"{rank} spatial axes")
    layer: Layer = getattr(layers, f"{kind}{rank}D")(*args, **kwargs)
    return layer


def _slidings(node: Node, lengths: Shape, kernel: Sequence[int]) -> list[Sliding]:
    rank, mode = len(lengths), node.attribute("auto_pad", "NOTSET")
    if list(node.attribute("kernel_shape", kernel)) != list(kernel):
        raise ShapeError(f"kernel_shape differs from the weights' {tuple(kernel)}")
    pads = node.attribute("pads") or [0] * 2 * rank
    strides, dilations = (node.attribute(name) or [1] * rank for name in ("strides", "dilations"))
    columns = (lengths, kernel, strides, dilations, pads[:rank], pads[rank:])
    if any(len(column) != rank for column in columns):
        raise ShapeError(f"the window does not have the input's {rank} spatial axes")
    if mode not in ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER") or (
        mode != "NOTSET" and any(pads)
    ):
        raise UnsupportedError(f"auto_pad={mode!r} with pads={pads}")
    return list(map(Sliding, *columns))


def window(node: Node, x: Flow, kernel: Sequence[int]) -> dict[str, Any]:
    """The arguments of a layer that slides as the node does."""
    axes = _slidings(node, x.shape[1:], kernel)
    padding: Any = [(axis.before, axis.after) for axis in axes]
    if node.attribute("auto_pad") == "SAME_UPPER":
        padding = "same"
    elif node.attribute("auto_pad") == "SAME_LOWER":
        padding = [(same.after, same.before) for same in map(Sliding.padded_to_same, axes)]
    return {
        "kernel_size": kernel,
        "stride": [axis.stride for axis in axes],
        "dilation": [axis.dilation for axis in axes],
        "padding": padding,
    }


# Layers with a kernel.


def _convolved(node: Node, x: Flow, layer: Layer, kernel: Array, bias: list[Array]) -> Flow:
    return with_weights(node, x, layer, [np.moveaxis(kernel, (0, 1), (-1, -2)), *bias])


def with_weights(node: Node, x: Flow, layer: Layer, weights: list[Array]) -> Flow:
    needed = [weight.shape for weight in node_on(layer, (*x.shape[1:], x.shape[0])).weights]
    if needed != [array.shape for array in weights]:
        found = ", ".join(str(array.shape) for array in node.constants(1))
        raise ShapeError(f"weights of shape {found} do not fit a sample of shape {x.shape}")
    return x.spatial(node.weighted(layer, weights))


@imports("Conv")
def _conv(node: Node) -> Flow:
    x, (kernel, *bias) = node.flow(), node.constants(1)
    settings = {"groups": node.attribute("group", 1), "use_bias": bool(bias)}
    layer = _ranked(
        "Conv", x.rank - 1, len(kernel), **window(node, x, kernel.shape[2:]), **settings
    )
    return _convolved(node, x, layer, kernel, bias)


@imports("ConvTranspose")
def _conv_transpose(node: Node) -> Flow:
    x, (kernel, *bias) = node.flow(), node.constants(1)
    axes, groups = _cropped_axes(node, x, kernel.shape[2:]), node.attribute("group", 1)
    fits_layer = all(axis.before >= 0 and axis.after > -axis.stride for axis in axes)
    if len(axes) > 2 or not fits_layer:
        return _as_plain_conv(node, x, axes, kernel, bias)
    layer = _ranked(
        "ConvTranspose",
        len(axes),
        kernel.shape[1] * groups,
        kernel.shape[2:],
        stride=[axis.stride for axis in axes],
        padding=[(axis.before, max(axis.after, 0)) for axis in axes],
        output_padding=[max(-axis.after, 0) for axis in axes],
        use_bias=bool(bias),
        dilation=[axis.dilation for axis in axes],
        groups=groups,
    )
    return _convolved(node, x, layer, kernel, bias)


def _cropped_axes(node: Node, x: Flow, kernel: Shape) -> list[Sliding]:
    """`before` and `after` are what is cut from the full result; negative where it is extended."""
    axes, mode = _slidings(node, x.shape[1:], kernel), node.attribute("auto_pad", "NOTSET")
    extras = node.attribute("output_padding") or [0] * len(axes)
    lengths = node.attribute("output_shape", [])[-len(axes) :]
    if not lengths and mode.startswith("SAME"):
        lengths = [axis.length * axis.stride for axis in axes]
    for at, (axis, extra) in enumerate(zip(axes, extras, strict=True)):
        before, after = axis.before, axis.after
        if lengths:
            total = (axis.length - 1) * axis.stride + axis.extent + extra - lengths[at]
            before = max(total // 2 if mode == "SAME_UPPER" else total - total // 2, 0)
            after = total - before
        axes[at] = axis._replace(before=before, after=after - extra)
    return axes


def _as_plain_conv(
    node: Node, x: Flow, axes: list[Sliding], kernel: Array, bias: list[Array]
) -> Flow:
    """Put zeros between the cells, and convolve with the mirrored kernel."""
    for at, axis in enumerate(axes, 1):
        outer, inner = x.shape[:at], x.shape[at + 1 :]
        cells = x.viewed(math.prod(outer) * axis.length, 1, math.prod(inner))
        spaced = zero_padded(cells, [(0, 0), (0, axis.stride - 1), (0, 0)])
        x = spaced.viewed(*outer, axis.length * axis.stride, *inner)
    pads = [
        (axis.extent - 1 - axis.before, axis.extent - axis.stride - axis.after) for axis in axes
    ]
    groups, size = node.attribute("group", 1), kernel.shape[2:]
    swapped = kernel.reshape(groups, -1, *kernel.shape[1:]).swapaxes(1, 2)
    mirrored = np.flip(swapped.reshape(-1, *swapped.shape[2:]), tuple(range(2, kernel.ndim)))
    settings = {"dilation": [axis.dilation for axis in axes], "use_bias": bool(bias)}
    layer = _ranked("Conv", len(axes), len(mirrored), size, groups=groups, **settings)
    return _convolved(node, zero_padded(x, [(0, 0), *pads]), layer, mirrored, bias)


@imports("Gemm")
def _gemm(node: Node) -> Flow:
    node.require(transA=0)
    x, (kernel, *bias) = node.flow(), node.constants(1)
    kernel = (kernel.T if node.attribute("transB") else kernel) * node.attribute("alpha", 1.0)
    beta = node.attribute("beta", 1.0)
    return dense(node, x, kernel, *(values * beta for values in bias))


@imports("MatMul")
def _matmul(node: Node) -> Flow:
    """Both operands' last two axes must be a sample's, unless one is a matrix of weights."""
    left, right = node.operand(0), node.operand(1)
    is_reflected = not isinstance(left, Flow)
    x = node.flow(int(is_reflected))
    order = orders.last(x.rank)
    if isinstance(left, Flow) and isinstance(right, Flow):
        if not left.rank == right.rank >= 2:
            raise UnsupportedError("work along the batch axis")
        return Flow.of(MatMul()([left.arranged(order), right.arranged(order)]), order)
    constant = node.constant(1 - is_reflected)
    if not is_reflected and constant.ndim <= 2:
        y = dense(node, x, constant.reshape(len(constant), -1))
        return y if constant.ndim == 2 else node.without(y, [x.rank - 1])
    if x.rank < 2 or node.batch_axis:
        raise UnsupportedError("work along the batch axis")
    y = x.through(MatMul(without_batch(constant, x.rank), is_reflected), order)
    return y if constant.ndim > 1 else node.without(y, [x.rank - 2])


def dense(node: Node, x: Flow, kernel: Array, bias: Array | None = None) -> Flow:
    if kernel.ndim != 2 or not x.rank:
        raise UnsupportedError("anything but samples times a matrix")
    if len(kernel) != x.shape[-1]:
        raise ShapeError(f"weights for {len(kernel)} features do not fit a sample of {x.shape}")
    if bias is not None and math.prod(bias.shape[:-1]) > 1:
        raise UnsupportedError("a bias for each sample")
    units = kernel.shape[1]
    biases = [] if bias is None else [np.broadcast_to(bias.ravel(), units)]
    layer = layers.Dense(units, use_bias=bool(biases))
    if x.rank > 1:
        return x.along(x.rank - 1, node.weighted(layer, [kernel, *biases]))
    # Permuting the rows once saves permuting the features of every sample.
    rows = kernel[np.argsort(x.cell_numbers())]
    return Flow.of(node.weighted(layer, [rows, *biases])(x.flat_tensor()), (0,))


# Pooling.


def pooled(node: Node, x: Flow, kind: str, **settings: Any) -> Flow:
    geometry = window(node, x, node.attributes["kernel_shape"])
    ceil_mode = bool(node.attribute("ceil_mode"))
    return x.spatial(_ranked(kind, x.rank - 1, **geometry, ceil_mode=ceil_mode, **settings))


@imports("MaxPool")
def _max_pool(node: Node) -> list[Operand]:
    y = pooled(node, node.flow(), "MaxPool")
    return [y] if node.attribute("storage_order") else [y, Argmax(y.tensor)]


@imports("AveragePool")
def _average_pool(node: Node) -> Flow:
    count_padding = bool(node.attribute("count_include_pad"))
    return pooled(node, node.flow(), "AvgPool", count_include_pad=count_padding)


@imports("LpPool")
def _lp_pool(node: Node) -> Flow:
    return pooled(node, node.flow(), "LPPool", p=node.attribute("p", 2))


@imports("GlobalLpPool")
def _global_lp_pool(node: Node) -> Flow:
    x = node.flow()
    return x.spatial(_ranked("LPPool", x.rank - 1, node.attribute("p", 2), x.shape[1:]))


@imports("GlobalAveragePool", "GlobalMaxPool")
def _global_pool(node: Node) -> Flow:
    x = node.flow()
    return reduced(x, range(1, x.rank), "Max" if "Max" in node.operator else "Avg")


@imports("MaxUnpool")
def _max_unpool(node: Node) -> Flow:
    x, indices = node.flow(), node.operand(1)
    axes = _slidings(node, x.shape[1:], node.attributes["kernel_shape"])
    lengths = [(at.length - 1) * at.stride + at.kernel - at.before - at.after for at in axes]
    shape = (x.shape[0], *lengths)
    if node.operand(2) is not None and any(
        tuple(sizes[1:]) != shape for _, sizes in node.trials(2)
    ):
        raise UnsupportedError("an output_shape of its own, on which runtimes disagree")
    if isinstance(indices, Argmax):
        return unpooled(x, indices, shape)
    # Constant indices describe one sample. Cells that none of them names take an added zero.
    size, sources = math.prod(x.shape), np.full(math.prod(shape), -1)
    sources[node.constant(1).reshape(size)] = np.arange(size)
    return taken(zero_padded(x.viewed(size), [(0, 1)]), 0, sources).viewed(*shape)


def unpooled(x: Flow, indices: Argmax, shape: Shape) -> Flow:
    pool: Any = indices.pooled.layer
    source, order = indices.pooled.inputs[0].shape, orders.first(x.rank)
    # Where windows choose the same cell, ONNX keeps one value and our layer adds them.
    if any(axis.extent > axis.stride for axis in slidings(pool, source)):
        raise UnsupportedError("unpooling of windows that overlap")
    if orders.permuted(source, order) != shape:
        raise UnsupportedError("unpooling to a size other than the pool's input")
    # The layer could work the shape out only if `x` came from its pool.
    y = Tensor(_ranked("MaxUnpool", x.rank - 1, pool), [x.arranged(order)], source)
    return Flow.of(y, order)


def reduced(x: Flow, axes: Sequence[int], kind: str) -> Flow:
    """The "Avg" or "Max" over some axes, which keep a length of 1."""
    kept = [axis for axis in range(x.rank) if axis not in axes]
    shape = tuple(1 if axis in axes else length for axis, length in enumerate(x.shape))
    if len(kept) == 1 and 1 <= len(axes) <= 3:
        tensor = x.arranged(orders.inverse([*axes, *kept]))
    else:
        count = math.prod(shape)
        columns = x.transposed([*axes, *kept]).viewed(math.prod(x.shape) // count, count)
        tensor = columns.arranged((0, 1))
    return Flow(_ranked(f"Global{kind}Pool", len(tensor.shape) - 1)(tensor), (0,), shape)


def summed(x: Flow, axes: Sequence[int]) -> Flow:
    return reduced(x, axes, "Avg").map(layers.Rescale(math.prod(x.shape[axis] for axis in axes)))


@imports("ReduceMean", "ReduceMax", "ReduceSum", "ReduceL2")
def _reduce(node: Node) -> Flow:
    x, given = node.flow(), node.setting("axes", 1)
    may_do_nothing = node.attribute("noop_with_empty_axes")
    axes = sorted(
        {node.axis(axis, x.rank) for axis in given or ([] if may_do_nothing else [node.batch_axis])}
    )
    if node.operator in ("ReduceMean", "ReduceMax"):
        y = reduced(x, axes, "Max" if node.operator == "ReduceMax" else "Avg")
    elif node.operator == "ReduceSum":
        y = summed(x, axes)
    else:
        y = summed(x.map(layers.Power(2)), axes).map(layers.Power(0.5))
    return y if node.attribute("keepdims", 1) else node.without(y, axes)
