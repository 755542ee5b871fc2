"""What PyTorch's dynamo exporter writes as indexing across the batch, but is done per sample."""

from __future__ import annotations

import math

import numpy as np

from minidnn.interop.onnx.flows import Flow, taken
from minidnn.interop.onnx.import_spatial import unpooled
from minidnn.interop.onnx.matching import ANY, Match, Pattern, Rule
from minidnn.interop.onnx.nodes import Argmax, Node


def _strided_view(node: Node, match: Match) -> Flow | None:
    """`as_strided`, which follows global pooling in a channels-last module."""
    x, shapes = node.flow(1), set()
    for batch, cells in node.trial_arrays(0):
        if cells.shape[:1] != (batch,):
            return None
        if not np.array_equal(cells.ravel(), np.arange(batch * math.prod(x.shape))):
            return None
        shapes.add(cells.shape[1:])
    return x.viewed(*shapes.pop()) if len(shapes) == 1 else None


def _indexed(node: Node, match: Match) -> Flow | None:
    """x[:, :, rows, columns], as in adaptive pooling with windows of different sizes."""
    producers, cells, x = node.context.producers, node.constant(0), node.flow(1)
    gather = producers[match["GatherND"]]
    before, after = (producers[at].attribute("perm") for at in (gather.inputs[0], node.outputs[0]))
    count, grid = cells.shape[-1], cells.shape[:-1]
    if gather.attribute("batch_dims") or not (before and after) or before[count : count + 1] != [0]:
        return None
    if after[0] != len(grid):
        return None
    # Each indexed axis must have axes of the grid to itself, in order.
    spans = []
    for axis, along in zip(before, np.moveaxis(cells, -1, 0), strict=False):
        span = [at for at in range(len(grid)) if np.diff(along, axis=at).any()]
        own = along[tuple(slice(None) if at in span else 0 for at in range(len(grid)))]
        x = taken(x, axis - 1, np.ravel(own))
        spans += span
    if spans != [at for at, length in enumerate(grid) if length > 1]:
        return None
    x = x.transposed([axis - 1 for axis in before if axis])
    y = x.viewed(*grid, *x.shape[count:])
    return y.transposed([axis - (axis > len(grid)) for axis in after[1:]])


def _max_unpool(node: Node, match: Match) -> Flow | None:
    """A pool's indices, less each plane's first, plus each plane's start, scattered over zeros."""
    indices, identity, x = node.operand(3), node.operand(4), node.flow(8)
    assert isinstance(indices, Argmax) and isinstance(identity, Argmax)
    *lengths, channels = source = indices.pooled.inputs[0].shape
    plane, rank = math.prod(lengths), len(lengths)
    corner = [[0] * rank, [1] * rank, list(range(2, rank + 2))]
    if [node.constant(at).tolist() for at in range(3)] != corner or identity.pooled.shape != source:
        return None
    if node.context.producers[match["ScatterND"]].attribute("reduction", "none") != "none":
        return None
    if node.context.producers[match["j"]].attribute("kernel_shape") != [1] * rank:
        return None
    trials = zip(*map(node.trial_arrays, (5, 6, 7)), strict=True)
    for (batch, zeros), (_, starts), (_, shape) in trials:
        expected = plane * np.arange(batch * channels).reshape(batch, channels, *[1] * rank)
        is_whole = shape[0] in (batch, -1) and shape[1:].tolist() == [channels, *lengths]
        if zeros.ndim != 1 or zeros.any() or not is_whole or not np.array_equal(starts, expected):
            return None
    return unpooled(x, indices, (channels, *lengths))


_IN_PLANE = ("Sub", "i", ("Slice", "j", "a", "b", "c"))
_PLACES = ("Unsqueeze", ("Reshape", ("Add", _IN_PLANE, "m"), ANY), ANY)

RULES: list[tuple[Pattern, Rule]] = [
    (("Gather", ("Reshape", "x", -1), "n"), _strided_view),
    (("Transpose", ("GatherND", ("Transpose", "x"), "a")), _indexed),
    (("Reshape", ("ScatterND", "l", _PLACES, ("Reshape", "x", ANY)), "n"), _max_unpool),
]
