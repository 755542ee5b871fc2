"""Setting up Winograd convolution: 6x6 tiles give 4x4 outputs of a 3x3 kernel, or 2x2 of a 5x5."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from minidnn import ops
from minidnn.backends.avx import geometry
from minidnn.backends.avx.calls import Emitter, divide_up, round_up, scratch, temporary
from minidnn.backends.avx.geometry import Frame, Reaches
from minidnn.backends.avx.tuning import Tuning
from minidnn.buffers import Buffer, Shape

SPAN, PLANES = 6, 36
# As in winograd.h.
PLANE_GAP, CHANNEL_BLOCK = 16, 16


def _cycles(tiles: int, inputs: int, columns: int, tuning: Tuning) -> float:
    ins, outs, cost = (
        divide_up(inputs, tuning.lanes),
        divide_up(columns, tuning.lanes),
        tuning.cycles,
    )
    products = PLANES * outs * (inputs * cost.multiply_add + cost.winograd_plane)
    return tiles * (products + cost.winograd_in * ins + cost.winograd_out * outs)


def pays(kernel: Shape, outputs: Shape, inputs: int, columns: int, tuning: Tuning) -> bool:
    """By a model of their cycles. It ignores the batch, so that results do not vary with it."""
    if kernel not in ((1, 3, 3), (1, 5, 5)) or inputs < tuning.winograd_inputs:
        return False
    size = SPAN + 1 - kernel[1]
    tiles = outputs[0] * divide_up(outputs[1], size) * divide_up(outputs[2], size)
    products = math.prod(outputs) * math.prod(kernel) * inputs * divide_up(columns, tuning.lanes)
    ours = tuning.winograd_margin * _cycles(tiles, inputs, columns, tuning)
    return tiles >= tuning.winograd_tiles and ours < products * tuning.cycles.multiply_add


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
    cycles = _cycles(origins.size, inputs, columns, emitter.tuning)
    return _Tiling(fields, cycles, divide_up(columns, 2 * lanes))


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
    cycles = emitter.cycles.winograd_pack * emitter.vectors(transformed)
    emitter.call(
        "winograd_pack", "WinogradPack", "transformed", pack, cycles=cycles, parts=tiling.panels
    )

    block = emitter.tuning.winograd_block
    space = _scratch(emitter.lanes, x.shape[-1], block, 0, block)
    fields.update(tiling.fields, transformed=transformed, scratch=space, block=block)
    parts = max(tiling.fields["rows"]["per_sample"] // emitter.tuning.tiles_per_part, tiling.panels)
    emitter.call("winograd", "Winograd", "y", fields, cycles=tiling.cycles, parts=parts)


def weight_gradient(
    emitter: Emitter, op: ops.ConvGradWeights, reaches: Reaches, dweights: Buffer, whole: bool
) -> None:
    tiling = _tile(emitter, op.x, op.dy.shape[1:], reaches)
    block = emitter.tuning.winograd_grad_block
    space = _scratch(emitter.lanes, op.x.shape[-1], block, block, CHANNEL_BLOCK)
    fields = {**tiling.fields, "dy": op.dy, "dweights": dweights, "scratch": space, "block": block}
    # Every part transforms all of x, so parts are few.
    how = {"cycles": tiling.cycles, "parts": divide_up(tiling.panels, 2), "whole": whole}
    emitter.call("winograd_grad", "WinogradGrad", "dweights", fields, **how)
