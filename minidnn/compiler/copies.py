"""The gradient of a Copy, whose reads may repeat and whose results may be overwritten."""

from __future__ import annotations

import math

import numpy as np

from minidnn import ops
from minidnn.buffers import Buffer, Shape
from minidnn.compiler.builder import Builder
from minidnn.errors import ShapeError
from minidnn.ir.tables import Axis, Connections


def copy_gradient(tape: Builder, op: ops.Copy, dy: Buffer) -> Buffer:
    """The gradient of `op.x`. The copies into one buffer must be taken from last to first."""
    x_size, y_size = (item.size // tape.batch if item.batched else item.size for item in (op.x, dy))
    if op.y.storage not in tape.overwritten:
        tape.overwritten[op.y.storage] = np.zeros(y_size, bool)
    written = op.target.view(tape.overwritten[op.y.storage], op.block)
    lost = written.copy()
    written[...] = True
    if not lost.any() and _is_plain(op.block, op.source) and _is_plain(op.block, op.target):
        dx = tape.zeros(op.x) if math.prod(op.block) < x_size else op.x.like()
        return tape.emit(ops.Copy(dy, dx, op.block, op.target, op.source)).y
    if lost.all():
        return tape.zeros(op.x)

    # Any other copy is a sum pooling whose windows hold one cell or none.
    sources = op.source.view(np.arange(x_size), op.block)[~lost]
    targets = op.target.view(np.arange(y_size), op.block)[~lost]
    targets, order = np.unique(targets, return_index=True)
    if targets.size < sources.size:
        raise ShapeError(f"{op.layer}: cannot differentiate a Copy that writes an element twice")
    sources = sources[order]
    # Cells that always move together become channels, which shortens the table and vectorises.
    runs = np.flatnonzero((np.diff(sources, prepend=-2) != 1) | (np.diff(targets, prepend=-2) != 1))
    edges = np.concatenate([[x_size, y_size, order.size], runs, sources[runs], targets[runs]])
    channels = int(np.gcd.reduce(edges))
    counts = np.bincount(targets[::channels] // channels, minlength=y_size // channels)
    axis = Axis.of_counts(x_size // channels, counts, sources[::channels] // channels).summing()
    samples = op.x.size // x_size
    dy, dx = (item.reshape(samples, 1, 1, -1, channels) for item in (dy, op.x.like()))
    return tape.emit(ops.PoolGrad(dy, Buffer.constant(Connections((axis,)).pack()), dx, "sum")).dx


def _is_plain(block: Shape, where: ops.Strided) -> bool:
    """Whether each stride clears all the smaller ones, so that no element is visited twice."""
    reach = 0
    for stride, length in sorted(zip(map(abs, where.strides), block, strict=True)):
        if length > 1 and stride <= reach:
            return False
        reach += stride * (length - 1)
    return True
