"""Setting up the sliding kernels, for the usual depthwise convolutions."""

from __future__ import annotations

from typing import Any

import numpy as np

from minidnn import ops
from minidnn.backends.avx.calls import Emitter, divide_up
from minidnn.backends.avx.fused import Fused
from minidnn.backends.avx.normalization import sum_channels
from minidnn.backends.avx.tuning import Tuning
from minidnn.buffers import Buffer

Convolution = ops.Conv | ops.ConvGradData | ops.ConvGradWeights


def _sides(op: Convolution) -> tuple[Buffer, Buffer, Buffer]:
    """What is shaped like the forward pass's input, weights and output."""
    if isinstance(op, ops.Conv):
        return op.x, op.weights, op.y
    if isinstance(op, ops.ConvGradData):
        return op.dx, op.weights, op.dy
    return op.x, op.dweights, op.dy


def slides(op: ops.Op, tuning: Tuning) -> bool:
    """Whether it is 3x3 or 5x5 with stride 1 or 2, and has one filter for each channel."""
    if not isinstance(op, Convolution):
        return False
    (x, weights, y), (stride, dilation, before) = _sides(op), op.window
    kernel = weights.shape[1]
    return (
        kernel in (3, 5)
        and weights.shape == (1, kernel, kernel, 1, op.groups)
        and op.groups >= tuning.sliding_channels
        and (x.shape[1], y.shape[1], before[0]) == (1, 1, 0)
        and stride[1:] in ((1, 1), (2, 2))
        and dilation[1:] == (1, 1)
        and all(0 <= padding < kernel for padding in before)
    )


def convolve(emitter: Emitter, fused: Fused) -> None:
    """A convolution or its data gradient."""
    op = fused.first
    assert not isinstance(op, ops.Norm)
    x, weights, y = _sides(op)
    fields = {"weights": weights, "y": fused.y, "epilogue": fused.epilogue.fields()}
    if isinstance(op, ops.Conv):
        _slide(emitter, "sliding", op, {**fields, "x": x, "bias": op.bias})
    elif op.window.stride[1] == 2:
        _slide(emitter, "sliding_grad_data", op, {**fields, "dy": y})
    else:
        kernel, channels = weights.shape[1], op.groups
        before = (0, *(kernel - 1 - padding for padding in op.window.before[1:]))
        mirrored = ops.Conv(y, weights, None, x, op.window._replace(before=before), channels)
        fields.update(x=y, mirrored=True)
        _slide(emitter, "sliding", mirrored, fields)


def weight_gradient(emitter: Emitter, op: ops.ConvGradWeights) -> None:
    partial = emitter.partial(op.dweights)
    _slide(emitter, "sliding_grad_weights", op, {"x": op.x, "dy": op.dy, "y": partial})
    emitter.add_up(partial, op.dweights)
    if op.dbias:
        sum_channels(emitter, op.dy, op.dbias)


def _slide(emitter: Emitter, name: str, op: Convolution, fields: dict[str, Any]) -> None:
    (x, weights, y), tuning = _sides(op), emitter.tuning
    kernel, channels, (height, width) = weights.shape[1], op.groups, y.shape[2:4]
    for axis, field in ((2, "rows"), (3, "columns")):
        lengths = [buffer.shape[axis] for buffer in (x, y)]
        steps = [length * channels for length in (x.shape[3], width, kernel)]
        fields[field] = [*lengths, op.window.before[axis - 1]]
        fields[field] += steps if field == "rows" else [channels] * 3
    # Every line has a cost of its own, so a narrow image is better taken by its columns.
    downwards = width < min(height, tuning.sliding_width)
    # A block of rows is written, and at least as many are read.
    block = x.shape[2] + height + kernel
    if not downwards:
        block = max(divide_up(tuning.sliding_block, x.shape[3] * channels), tuning.sliding_rows)
    line = max(emitter.per_sample(side) // (1 if downwards else side.shape[2]) for side in (x, y))
    fields.update(zeros=Buffer.constant(np.zeros(line, np.float32)), channels=channels)
    fields.update(kernel=kernel, stride=op.window.stride[1], downwards=downwards, block=block)
    cycles = emitter.vectors(y) * (kernel**2 * tuning.cycles.multiply_add + tuning.cycles.sliding)
    parts = height // tuning.lines_per_part if name == "sliding" else 1
    emitter.call(name, "Depthwise", "y", fields, cycles=cycles, parts=parts)
