"""Importing activations and arithmetic. What has no layer of its own is composed, exactly."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from minidnn import layers
from minidnn.buffers import Array
from minidnn.graph.layer import Layer
from minidnn.interop.onnx.flows import Flow, UnsupportedError, merged, with_constant, without_batch
from minidnn.interop.onnx.import_spatial import reduced, summed
from minidnn.interop.onnx.nodes import Node, imports
from minidnn.layers.formulas import Arithmetic, Function

SELU_ALPHA, SELU_GAMMA = 1.6732632, 1.050701
# Exporters write float32's largest number for "no limit".
UNBOUNDED = 3e38

ONE_LAYER: dict[str, Callable[[Node], Layer]] = {
    "Abs": lambda node: layers.LeakyReLU(-1),
    "Elu": lambda node: layers.ELU(node.attribute("alpha", 1.0)),
    "Erf": lambda node: Function("erf"),
    "Exp": lambda node: Function("exp"),
    "Log": lambda node: Function("log"),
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
    x, low = node.flow(), np.asarray(node.setting("min", 1, -math.inf)).item()
    high = np.asarray(node.setting("max", 2, math.inf)).item()
    if (low, high) == (0, 6):
        return x.map(layers.ReLU6())
    if low > -UNBOUNDED:
        x = x.map(Arithmetic("at_least", low) if low else layers.ReLU())
    return x.map(Arithmetic("at_most", high)) if high < UNBOUNDED else x


@imports("Softmax", "LogSoftmax")
def _softmax(node: Node) -> Flow:
    x = given = node.flow()
    takes_later_axes = node.context.opset < 13
    axis = node.axis(node.attribute("axis", 1 if takes_later_axes else -1), x.rank)
    if takes_later_axes:
        x = x.viewed(*x.shape[:axis], math.prod(x.shape[axis:]))
    if node.operator == "Softmax":
        y = x.along(axis, layers.Softmax())
    else:
        x = merged(Arithmetic("subtract"), x, reduced(x, [axis], "Max"))
        total = summed(x.map(Function("exp")), [axis])
        y = merged(Arithmetic("subtract"), x, total.map(Function("log")))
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
    factor, offset = (without_batch(np.asarray(item, float), x.rank) for item in (scale, shift))
    shape = np.broadcast_shapes(factor.shape, offset.shape)
    varying = [axis for axis, length in enumerate(shape) if length > 1]
    is_finite = np.isfinite(factor).all() and np.isfinite(offset).all()
    if is_finite and not varying:
        return _scaled(x, factor.item(), offset.item())
    if is_finite and len(varying) == 1 and np.broadcast_shapes(x.shape, shape) == x.shape:
        (axis,), weights = varying, [np.broadcast_to(at, shape).ravel() for at in (factor, offset)]
        follows_weights = not node.context.learned.isdisjoint(node.inputs)
        per_channel = x.handy_order[axis] == x.rank - 1 and node.operator not in ("Div", "Where")
        if (follows_weights and per_channel) or any(at.endswith(".weight") for at in node.inputs):
            return x.along(axis, node.weighted(layers.ChannelScale(), weights))
        if x.handy_order[axis] == x.rank - 1:
            return x.along(axis, layers.Rescale(*weights))
    for function, constant, neutral in (("multiply", factor, 1), ("add", offset, 0)):
        if (constant != neutral).any() or np.broadcast_shapes(x.shape, constant.shape) != x.shape:
            x = with_constant(x, function, constant)
    return x


def _arithmetic(function: str, x: Flow | Array, y: Flow | Array) -> Flow:
    if isinstance(x, Flow):
        return (
            merged(Arithmetic(function), x, y)
            if isinstance(y, Flow)
            else with_constant(x, function, y)
        )
    assert isinstance(y, Flow)
    return with_constant(y, function, x, reflected=True)


def _operands(node: Node) -> list[Flow | Array]:
    return [
        node.flow(at) if isinstance(node.operand(at), Flow) else node.constant(at)
        for at in range(len(node.inputs))
    ]


@imports("Add", "Sub", "Mul", "Div")
def _binary(node: Node) -> Flow:
    (x, y), operator = _operands(node), node.operator
    if isinstance(x, Flow) and isinstance(y, Flow) and operator in ("Add", "Mul"):
        return _plus(x, y) if operator == "Add" else _times(x, y)
    if isinstance(y, Flow) and operator in ("Sub", "Div"):
        return _arithmetic("subtract" if operator == "Sub" else "divide", x, y)
    x, constant = (x, y) if isinstance(x, Flow) else (y, x)
    assert isinstance(x, Flow) and not isinstance(constant, Flow)
    if operator in ("Add", "Sub"):
        return affine(node, x, 1, constant if operator == "Add" else -constant)
    return affine(node, x, constant if operator == "Mul" else 1 / constant.astype(float), 0)


@imports("Sum", "Mean")
def _sum(node: Node) -> Flow:
    return _scaled(_plus(*node.flows()), 1 / len(node.inputs) if node.operator == "Mean" else 1)


@imports("Pow")
def _pow(node: Node) -> Flow:
    x, y = _operands(node)
    if isinstance(x, Flow) and not isinstance(y, Flow) and without_batch(y, x.rank).size == 1:
        return x.map(layers.Power(y.item()))
    return _arithmetic("power", x, y)


@imports("Max", "Min")
def _extreme(node: Node) -> Flow:
    y, *others = sorted(_operands(node), key=lambda x: not isinstance(x, Flow))
    for other in others:
        y = _arithmetic("maximum" if node.operator == "Max" else "minimum", y, other)
    assert isinstance(y, Flow)
    return y


@imports("Where")
def _where(node: Node) -> Flow:
    """Only a constant mask that fills in a constant."""
    keeps_where_true = isinstance(node.operand(1), Flow)
    x, fill = node.flow(1 if keeps_where_true else 2), node.constant(2 if keeps_where_true else 1)
    keep = node.constant(0) == keeps_where_true
    return affine(node, x, keep, np.where(keep, 0, fill))
