"""Importing activations and arithmetic. What has no layer of its own is composed, exactly."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from minidnn import layers
from minidnn.graph.layer import Layer
from minidnn.interop.onnx.flows import Flow, UnsupportedError, joined, merged, reshaped
from minidnn.interop.onnx.import_spatial import reduced
from minidnn.interop.onnx.nodes import Node, imports

SELU_ALPHA, SELU_GAMMA = 1.6732632, 1.050701
# Exporters write float32's largest number for "no limit".
UNBOUNDED = 3e38

ONE_LAYER: dict[str, Callable[[Node], Layer]] = {
    "Abs": lambda node: layers.LeakyReLU(-1),
    "Elu": lambda node: layers.ELU(node.attribute("alpha", 1.0)),
    "LeakyRelu": lambda node: layers.LeakyReLU(node.attribute("alpha", 0.01)),
    "Neg": lambda node: layers.Rescale(-1),
    "Reciprocal": lambda node: layers.Power(-1),
    "Relu": lambda node: layers.ReLU(),
    "Sqrt": lambda node: layers.Power(0.5),
}
SAME_NAME = ("Asinh", "HardSwish", "Sigmoid", "Softplus", "Softsign", "Tanh")
ONE_LAYER |= dict.fromkeys(SAME_NAME, lambda node: getattr(layers, node.operator)())


def is_close(value: float, other: float) -> bool:
    """Equal but for rounding to float32."""
    return math.isclose(value, other, rel_tol=2e-7)


def _plus(*terms: Flow) -> Flow:
    return merged(layers.Add(), *terms) if len(terms) > 1 else terms[0]


def _times(*factors: Flow) -> Flow:
    return merged(layers.Multiply(), *factors)


def _scaled(x: Flow, scale: float, offset: float = 0.0) -> Flow:
    return x if (scale, offset) == (1, 0) else x.map(layers.Rescale(scale, offset))


# Activations.


@imports(*ONE_LAYER)
def _one_layer(node: Node) -> Flow:
    return node.flow().map(ONE_LAYER[node.operator](node))


@imports("PRelu")
def _prelu(node: Node) -> Flow:
    x, slope = node.flow(), node.constant(1)
    if slope.size == 1:
        return x.map(layers.LeakyReLU(slope.item()))
    negative_part = _scaled(x, -1).map(layers.ReLU())
    return _plus(x.map(layers.ReLU()), affine(node, negative_part, -slope, 0))


@imports("Selu")
def _selu(node: Node) -> Flow:
    alpha, gamma = node.attribute("alpha", SELU_ALPHA), node.attribute("gamma", SELU_GAMMA)
    if is_close(alpha, SELU_ALPHA) and is_close(gamma, SELU_GAMMA):
        return node.flow().map(layers.SELU())
    return _scaled(node.flow().map(layers.ELU(alpha)), gamma)


@imports("HardSigmoid")
def _hard_sigmoid(node: Node) -> Flow:
    x, alpha, beta = node.flow(), node.attribute("alpha", 0.2), node.attribute("beta", 0.5)
    slope = 1 if is_close(alpha, 1 / 6) else 6 * alpha
    return _scaled(x, slope, 6 * beta - 3).map(layers.HardSigmoid())


@imports("Swish")
def _swish(node: Node) -> Flow:
    x, alpha = node.flow(), node.attribute("alpha", 1.0)
    if alpha == 1:
        return x.map(layers.SiLU())
    return _times(x, _scaled(x, alpha).map(layers.Sigmoid()))


@imports("Mish")
def _mish(node: Node) -> Flow:
    return _times(node.flow(), node.flow().map(layers.Softplus(), layers.Tanh()))


@imports("Gelu")
def _gelu(node: Node) -> Flow:
    x = node.flow()
    if node.attribute("approximate") != "tanh":
        node.require(approximate="none")
        return x.map(layers.GELU())
    cubic = _times(x, x.map(layers.Power(2), layers.Rescale(0.044715, 1)))
    # (1 + tanh(z)) / 2 is sigmoid(2z).
    return _times(x, _scaled(cubic, 2 * math.sqrt(2 / math.pi)).map(layers.Sigmoid()))


@imports("Clip")
def _clip(node: Node) -> Flow:
    x, high = node.flow(), np.asarray(node.setting("max", 2, math.inf)).item()
    low = min(np.asarray(node.setting("min", 1, -math.inf)).item(), high)
    # Measuring both ways from the point nearest zero keeps small values precise.
    pivot = min(max(low, 0), high)
    parts = []
    for sign, reach in ((1, high - pivot), (-1, pivot - low)):
        if reach > 0:
            ramp, unit = (layers.ReLU(), 1) if reach > UNBOUNDED else (layers.ReLU6(), reach / 6)
            rising = _scaled(x, sign / unit, -sign * pivot / unit).map(ramp)
            parts.append(_scaled(rising, sign * unit))
    return _scaled(_plus(*parts), 1, pivot) if parts else _scaled(x, 0, pivot)


@imports("Softmax", "LogSoftmax")
def _softmax(node: Node) -> Flow:
    x = given = node.flow()
    takes_later_axes = node.context.opset < 13
    axis = node.axis(node.attribute("axis", 1 if takes_later_axes else -1), x.rank)
    if takes_later_axes:
        x = x.viewed(*x.shape[:axis], math.prod(x.shape[axis:]))
    y = x.along(axis, layers.Softmax())
    if node.operator == "LogSoftmax":
        # x - max(x) + log(p) for the largest probability p, where log(p) = asinh((p - 1/p) / 2).
        p = reduced(y, [axis], "Max")
        sinh = _plus(_scaled(p, 0.5), _scaled(p.map(layers.Power(-1)), -0.5))
        y = _plus(x, _scaled(reduced(x, [axis], "Max"), -1), sinh.map(layers.Asinh()))
    return y.viewed(*given.shape)


@imports("Dropout")
def _dropout(node: Node) -> Flow:
    if node.setting("training_mode", 2):
        raise UnsupportedError("training_mode=True")
    node.ignore("seed")
    rate = float(str(np.float32(node.setting("ratio", 1, 0.5))))
    return node.flow().map(layers.Dropout(rate))


# Arithmetic.


def affine(node: Node, x: Flow, scale: Any, shift: Any) -> Flow:
    """x * scale + shift for constants.

    One number per channel is trainable, unless it comes before every layer with weights, where
    it is taken for preprocessing. Divisors, masks and all other constants are fixed.
    """
    shape = np.broadcast_shapes(np.shape(scale), np.shape(shift))
    padded = (1,) * (x.rank + 1 - len(shape)) + shape
    if np.broadcast_shapes((1, *x.shape), padded) != (1, *x.shape):
        raise UnsupportedError(
            f"a constant of shape {shape} that samples of {x.shape} broadcast to"
        )
    scale, shift = (np.broadcast_to(item, padded)[0].astype(float) for item in (scale, shift))
    varying = [axis for axis, length in enumerate(padded[1:]) if length > 1]
    if not varying:
        return _scaled(x, scale.item(), shift.item())

    if len(varying) == 1:
        (axis,), weights = varying, (scale.ravel(), shift.ravel())
        follows_weights = not node.context.learned.isdisjoint(node.inputs)
        per_channel = x.handy_order[axis] == x.rank - 1 and node.operator not in ("Div", "Where")
        if (follows_weights and per_channel) or any(at.endswith(".weight") for at in node.inputs):
            return x.along(axis, node.weighted(layers.ChannelScale(), weights))
        if x.rank > 1:
            return x.along(axis, layers.Rescale(*weights))
    # Each cell becomes a channel, where it lies.
    cells = np.argsort(x.cell_numbers().ravel())
    y = layers.Rescale(*(np.broadcast_to(item, x.shape).ravel()[cells] for item in (scale, shift)))
    return x._replace(tensor=reshaped(y(x.flat_tensor()), x.tensor.shape))


@imports("Add", "Sub", "Mul", "Div")
def _binary(node: Node) -> Flow:
    def inverted(index: int) -> Flow:
        layer = layers.Rescale(-1) if node.operator == "Sub" else layers.Power(-1)
        return node.flow(index).map(layer)

    adds, inverts = node.operator in ("Add", "Sub"), node.operator in ("Sub", "Div")
    if not isinstance(node.operand(1), Flow):
        x, constant = node.flow(0), node.constant(1).astype(float)
        if inverts:
            constant = -constant if adds else 1 / constant
    else:
        x = inverted(1) if inverts else node.flow(1)
        if isinstance(node.operand(0), Flow):
            return (_plus if adds else _times)(node.flow(0), x)
        constant = node.constant(0)
    return affine(node, x, 1, constant) if adds else affine(node, x, constant, 0)


@imports("Sum", "Mean")
def _sum(node: Node) -> Flow:
    return _scaled(_plus(*node.flows()), 1 / len(node.inputs) if node.operator == "Mean" else 1)


@imports("Pow")
def _pow(node: Node) -> Flow:
    x, exponent = node.flow(), node.constant(1)
    if exponent.size != 1 or exponent.ndim > x.rank + 1:
        raise UnsupportedError("more than one exponent")
    return x.map(layers.Power(exponent.item()))


@imports("Max", "Min")
def _extreme(node: Node) -> Flow:
    sign, inputs = 1 if node.operator == "Max" else -1, node.flows()
    if len({x.shape for x in inputs}) > 1:
        raise UnsupportedError("inputs of different shapes")
    rows = joined([_scaled(x, sign).viewed(1, math.prod(x.shape)) for x in inputs], 0)
    return _scaled(reduced(rows, [0], "Max"), sign).viewed(*inputs[0].shape)


@imports("Where")
def _where(node: Node) -> Flow:
    """Only a constant mask that fills in a constant."""
    keeps_where_true = isinstance(node.operand(1), Flow)
    x, fill = node.flow(1 if keeps_where_true else 2), node.constant(2 if keeps_where_true else 1)
    keep = node.constant(0) == keeps_where_true
    return affine(node, x, keep, np.where(keep, 0, fill))
