"""The calls of `kernels/int8_conv.h`: which kernel, its weights' layout, and what may overlap."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from minidnn.buffers import Array, Buffer, Space
from minidnn.interop.c.calls import Call
from minidnn.interop.c.convolution import Axis
from minidnn.quantization.steps import Convolve

TILE_PIXELS, QUAD = 4, 4


def convolve(step: Convolve, x_zero: int, addend_zero: int, y_zero: int) -> Call:
    """The step's buffers are the int8 ones."""
    conv, axes, writes = step.conv, _axes(step), {"y": step.y}
    channels, filters = conv.x.shape[-1], conv.y.shape[-1]
    rows = step.weights.reshape(-1, filters).T
    shape: dict[str, Any] = {"y": (y_zero, *step.limits)}
    geometry: dict[str, Any] = dict(zip(("depth", "height", "width"), axes, strict=True))
    geometry |= {"channels": channels, "x_zero": x_zero}

    def reads(weights: Array, bias: Array) -> dict[str, Any]:
        terms = np.stack([bias, step.multipliers], axis=1).astype(np.int32)
        return {"x": step.x, "weights": Buffer.constant(weights), "terms": Buffer.constant(terms)}

    if 1 < conv.groups == channels == filters:
        leads = {step.x: _lead(step, axes, 1, reads_first=False)}
        arrays = reads(step.weights, step.bias)
        return Call("depthwise_int8", shape | geometry, arrays, writes, leads=leads)

    bias = step.bias - x_zero * rows.sum(axis=1, dtype=np.int64)
    padded = np.pad(rows, ((0, 0), (0, -rows.shape[1] % QUAD)))
    quads = padded.shape[1] // QUAD
    is_whole = all(axis.taps == axis.length and axis.before == 0 for axis in axes)
    is_plain = conv.groups == 1 == max(conv.window.dilation) and not step.addend
    if is_whole and is_plain and conv.y.size == filters:
        blocks = np.pad(padded, ((0, -filters % QUAD), (0, 0))).reshape(-1, QUAD, quads, QUAD)
        shape |= {"inputs": rows.shape[1], "filters": filters}
        return Call("dense_int8", shape, reads(blocks.swapaxes(1, 2), bias), writes)

    shape |= {"groups": conv.groups, "filters": filters // conv.groups, "quads": quads}
    shape |= {"pool_height": step.sides[0], "pool_width": step.sides[1]}
    shape |= {"addend_zero": addend_zero, "addend_multiplier": step.addend_multiplier}
    patch = QUAD * quads // 2 if channels // conv.groups % QUAD else 0
    writes["columns"] = Buffer.new(Space.TEMPORARY, (TILE_PIXELS * QUAD * quads + patch,), np.int16)
    windows = TILE_PIXELS // math.prod(step.sides)
    return Call(
        "conv_int8",
        shape | geometry,
        reads(padded, bias) | {"addend": step.addend},
        writes,
        in_place=[step.addend] if step.addend else [],
        leads={step.x: _lead(step, axes, windows, reads_first=conv.groups == 1)},
    )


def _axes(step: Convolve) -> list[Axis]:
    """Without the outputs that a pool drops."""
    conv = step.conv
    outputs = np.multiply((step.pool or conv).y.shape[1:4], (1, *step.sides)).tolist()
    sizes = conv.x.shape[1:4], outputs, step.weights.shape[:3], *conv.window
    return [Axis(*axis) for axis in zip(*sizes, strict=True)]


def _lead(step: Convolve, axes: list[Axis], tile: int, reads_first: bool) -> int:
    """How far before x the result must start, if it is to overwrite nothing that is still needed.

    `tile` of its pixels are made together, and if `reads_first` from a copy of their inputs.
    """
    sides = zip(axes, (1, *step.sides), strict=True)
    cells = np.ix_(*(np.clip(axis.origins[::side], 0, axis.length - 1) for axis, side in sides))
    first_read = np.ravel_multi_index(cells, [axis.length for axis in axes]).ravel()
    needed = np.minimum.accumulate(first_read[::-1])[::-1][::tile] * step.conv.x.shape[-1]
    written = np.minimum(np.arange(1, len(needed) + 1) * tile, len(first_read)) * len(step.bias)
    ahead = written[:-1] - needed[1:] if reads_first else written - needed
    return int(ahead.max(initial=0))
