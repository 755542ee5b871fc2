"""Setting up Winograd convolution: 6x6 tiles give 4x4 outputs of a 3x3 kernel, or 2x2 of a 5x5."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from minidnn import ops
from minidnn.backends.avx import geometry
from minidnn.backends.avx.calls import Emitter, divide_up, round_up, scratch, temporary
from minidnn.backends.avx.geometry import Frame, Reaches
from minidnn.buffers import Buffer, Shape

SPAN, PLANES = 6, 36
# As in winograd.h.
PLANE_GAP, CHANNEL_BLOCK = 16, 16
# Tiles transformed at once. The gradient sums over them, so it wants more.
BLOCK, GRAD_BLOCK = 18, 64


def _cycles(tiles: int, inputs: int, columns: int, lanes: int) -> float:
    in_vectors, out_vectors = divide_up(inputs, lanes), divide_up(columns, lanes)
    return tiles * (PLANES * out_vectors * (inputs / 2 + 1.5) + 100 * in_vectors + 70 * out_vectors)


def pays(kernel: Shape, outputs: Shape, inputs: int, columns: int, lanes: int) -> bool:
    """By a model of their cycles. It ignores the batch, so that results do not vary with it."""
    if kernel not in ((1, 3, 3), (1, 5, 5)) or inputs < 8:
        return False
    size = SPAN + 1 - kernel[1]
    tiles = outputs[0] * divide_up(outputs[1], size) * divide_up(outputs[2], size)
    direct = math.prod(outputs) * math.prod(kernel) * inputs * divide_up(columns, lanes) / 2
    return tiles >= 4 and 1.15 * _cycles(tiles, inputs, columns, lanes) < direct


class _Tiling(NamedTuple):
    fields: dict[str, Any]
    cycles: float
    panels: int


def _tile(emitter: Emitter, x: Buffer, outputs: Shape, reaches: Reaches) -> _Tiling:
    lanes, inputs, columns, kernel = emitter.lanes, x.shape[-1], outputs[-1], reaches[1].taps.size
    size = SPAN + 1 - kernel
    tiles = [reaches[0]]
    tiles += [
        reach.at(slice(None, None, size))._replace(shifts=np.arange(SPAN)) for reach in reaches[1:]
    ]
    valid = [
        np.minimum(length - reach.positions, size)
        for length, reach in zip(outputs, tiles, strict=False)
    ]
    frame = Frame.around(x.shape[1:], [tiles], slack=lanes if inputs % lanes else 0)
    origins, outs = frame.origins(tiles), geometry.positions(tiles, outputs)
    extents = geometry.product(valid, [0, 256, 1])
    fields = {
        "x": frame.fill(emitter, x),
        "rows": geometry.rows(emitter, origins, frame.size, outs, math.prod(outputs), extents),
        "kernel": kernel,
        "inputs": inputs,
        "columns": columns,
        "in_width": frame.shape[2],
        "out_width": outputs[2],
    }
    cycles, panels = _cycles(origins.size, inputs, columns, lanes), divide_up(columns, 2 * lanes)
    return _Tiling(fields, cycles, panels)


def _scratch(lanes: int, inputs: int, tiles: int, gradient_tiles: int, product_rows: int) -> Buffer:
    planes = tiles * round_up(inputs, lanes) + gradient_tiles * 2 * lanes + 2 * PLANE_GAP
    return scratch(PLANES * planes + product_rows * (PLANES * 2 * lanes + PLANE_GAP))


def convolve(
    emitter: Emitter, x: Buffer, outputs: Shape, reaches: Reaches, fields: dict[str, Any]
) -> None:
    tiling = _tile(emitter, x, outputs, reaches)
    transformed = temporary(tiling.panels * PLANES * (x.shape[-1] * 2 * emitter.lanes + PLANE_GAP))
    sizes = {name: tiling.fields[name] for name in ("kernel", "inputs", "columns")}
    pack = {**sizes, "packed": fields["packed"], "transformed": transformed}
    cycles = 3 * emitter.vectors(transformed)
    emitter.call(
        "winograd_pack", "WinogradPack", "transformed", pack, cycles=cycles, parts=tiling.panels
    )

    space = _scratch(emitter.lanes, x.shape[-1], BLOCK, 0, BLOCK)
    fields = {
        **fields,
        **tiling.fields,
        "transformed": transformed,
        "scratch": space,
        "block": BLOCK,
    }
    parts = max(tiling.fields["rows"]["per_sample"] // 6, tiling.panels)
    emitter.call("winograd", "Winograd", "y", fields, cycles=tiling.cycles, parts=parts)


def weight_gradient(
    emitter: Emitter, op: ops.ConvGradWeights, reaches: Reaches, dweights: Buffer, whole: bool
) -> None:
    tiling = _tile(emitter, op.x, op.dy.shape[1:], reaches)
    space = _scratch(emitter.lanes, op.x.shape[-1], GRAD_BLOCK, GRAD_BLOCK, CHANNEL_BLOCK)
    fields = {
        **tiling.fields,
        "dy": op.dy,
        "dweights": dweights,
        "scratch": space,
        "block": GRAD_BLOCK,
    }
    # Every part transforms all of x, so parts are few.
    how = {"cycles": tiling.cycles, "parts": divide_up(tiling.panels, 2), "whole": whole}
    emitter.call("winograd_grad", "WinogradGrad", "dweights", fields, **how)
