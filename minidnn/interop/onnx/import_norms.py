"""Importing normalisation."""

from __future__ import annotations

import math

import numpy as np

from minidnn import layers
from minidnn.interop.onnx.flows import Flow, UnsupportedError, merged
from minidnn.interop.onnx.import_moves import reshape
from minidnn.interop.onnx.import_spatial import with_weights
from minidnn.interop.onnx.matching import ANY, Match, Pattern, Rule
from minidnn.interop.onnx.nodes import Node, imports


@imports("BatchNormalization")
def _batch_norm(node: Node) -> Flow:
    node.require(training_mode=0, spatial=1)
    if any(node.outputs[1:]):
        raise UnsupportedError("the outputs of training mode")
    momentum = round(1 - node.attribute("momentum", 0.9), 7)
    layer = layers.BatchNorm(momentum, node.attribute("epsilon", 1e-5))
    return with_weights(node, node.flow(), layer, node.constants(1))


@imports("LRN")
def _lrn(node: Node) -> Flow:
    x, size = node.flow(), node.attribute("size")
    alpha, beta = node.attribute("alpha", 1e-4), node.attribute("beta", 0.75)
    bias = node.attribute("bias", 1.0)
    if size % 2:
        return x.spatial(layers.LocalResponseNorm(size, alpha, beta, bias))
    # An even window has its odd channel after the centre in ONNX, and before it in our layer.
    mean = layers.AvgPool1D(size, 1, [(size // 2 - 1, size // 2)], count_include_pad=True)
    squares = x.map(layers.Power(2)).viewed(x.shape[0], math.prod(x.shape[1:]))
    means = squares.through(mean, (0, 1)).viewed(*x.shape)
    return merged(layers.Multiply(), x, means.map(layers.Rescale(alpha, bias), layers.Power(-beta)))


@imports("InstanceNormalization")
def _instance_norm(node: Node) -> Flow:
    layer = layers.InstanceNorm(node.attribute("epsilon", 1e-5))
    return with_weights(node, node.flow(), layer, node.constants(1))


@imports("GroupNormalization")
def _group_norm(node: Node) -> Flow:
    x, groups = node.flow(), node.attributes["num_groups"]
    node.ignore("num_groups", "stash_type")
    # Before opset 21 there is one scale and shift for each group.
    weights = [
        values.repeat(x.shape[0] // groups) if len(values) == groups else values
        for values in node.constants(1)
    ]
    return with_weights(node, x, layers.GroupNorm(groups, node.attribute("epsilon", 1e-5)), weights)


@imports("LayerNormalization")
def _layer_norm(node: Node) -> Flow:
    node.ignore("stash_type")
    x, (scale, *shift) = node.flow(), node.constants(1)
    axis = node.axis(node.attribute("axis", -1), x.rank)
    if axis < node.batch_axis:
        raise UnsupportedError("work along the batch axis")
    outer, inner = x.shape[:axis], x.shape[axis:]
    weights = [
        np.broadcast_to(values, inner).ravel() for values in (scale, *(shift or [np.zeros(1)]))
    ]
    layer = node.weighted(layers.LayerNorm(node.attribute("epsilon", 1e-5)), weights)
    return x.viewed(*outer, math.prod(inner)).along(axis, layer).viewed(*x.shape)


def _grouped(node: Node, match: Match) -> Flow | None:
    """PyTorch's group norm: an instance norm whose channels are the groups."""
    context, x = node.context, node.flow(-1)
    norm = context.producers[match["InstanceNormalization"]]
    (restoring,) = (
        reader
        for name in (context.producers[match["Mul"]].inputs if "Mul" in match else node.outputs)
        if (reader := context.producers.get(name)) and reader.inputs[:1] == norm.outputs
    )
    groups = context.values.get(norm.inputs[0])
    if not isinstance(groups, Flow) or not x.rank or x.shape[0] % groups.shape[0]:
        return None
    if reshape(restoring).shape != x.shape or restoring.batch_axis:
        return None
    scale, shift = (values.repeat(x.shape[0] // groups.shape[0]) for values in norm.constants(1))
    if "Mul" in match:
        factor, offset, by_channel = (
            node.constant(0),
            node.constant(1),
            (x.shape[0], *[1] * (x.rank - 1)),
        )
        if not {factor.shape, offset.shape} <= {by_channel, (1, *by_channel)}:
            return None
        scale, shift = scale * factor.ravel(), shift * factor.ravel() + offset.ravel()
    layer = layers.GroupNorm(groups.shape[0], norm.attribute("epsilon", 1e-5))
    return with_weights(node, x, layer, [scale, shift])


_GROUPED = ("Reshape", ("InstanceNormalization", ("Reshape", "x", ANY), "c", "d"), ANY)
RULES: list[tuple[Pattern, Rule]] = [
    (("Add", ("Mul", _GROUPED, "a"), "b"), _grouped),
    (_GROUPED, _grouped),
]
