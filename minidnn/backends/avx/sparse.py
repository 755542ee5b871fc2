"""Setting up the sparse gradients of a convolution under a max pool; see sparse.h and quads.h."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from minidnn import ops
from minidnn.backends.avx import geometry
from minidnn.backends.avx.arrays import strided_copy
from minidnn.backends.avx.calls import Emitter, divide_up, round_up, scratch, table, temporary
from minidnn.backends.avx.convolution import sums_whole_batch
from minidnn.backends.avx.fused import SparseGrad
from minidnn.backends.avx.geometry import Frame
from minidnn.backends.avx.normalization import sum_channels
from minidnn.buffers import Array, Buffer, row_major_strides

# As in sparse.h, with the structs' sizes in floats.
RUN, WINNERS_SIZE, WINS_SIZE = 16, 1 + 2 * 64, 4


def sparse_gradient(emitter: Emitter, op: SparseGrad) -> None:
    if isinstance(op.conv, ops.ConvGradData):
        _data_gradient(emitter, op, op.conv)
        return
    quads = geometry.small_windows(op.tables, sizes=[4])
    suits_quads = op.conv.x.shape[-1] <= emitter.tuning.quad_inputs
    if suits_quads and quads is not None and _are_alike(quads, op.conv.dy):
        _quad_weight_gradient(emitter, op, op.conv, quads)
    else:
        _weight_gradient(emitter, op, op.conv)
    if op.conv.dbias:
        sum_channels(emitter, op.dy, op.conv.dbias)


class _Runs:
    """A filter and the window that it covers, both cut into runs."""

    def __init__(self, emitter: Emitter, op: SparseGrad, x: Buffer, weights: Buffer) -> None:
        kernel, self.filters = weights.shape[:3], weights.shape[-1]
        row_length, windows = kernel[2] * x.shape[-1], math.prod(op.dy.shape[1:4])
        reaches = geometry.forward_reaches(op.conv.dy.shape[1:4], kernel, op.conv.window)
        self.frame = Frame.around(x.shape[1:], [reaches], slack=-row_length % RUN)
        shifts = [reaches[0].shifts, reaches[1].shifts, np.arange(0, row_length, RUN)]
        runs = geometry.product(shifts, (*self.frame.strides[:2], 1))
        origins = self.frame.origins(reaches)
        self.pixels, self.size = origins.size, self.filters * runs.size * RUN
        products = self.size / emitter.lanes * emitter.cycles.multiply_add
        self.cycles = windows * (products + emitter.cycles.sparse_winner * self.filters)
        self.layout = {
            "rows": math.prod(kernel[:2]),
            "row_length": row_length,
            "filters": self.filters,
        }
        self.fields: dict[str, Any] = {
            "dy": op.dy,
            "indices": op.indices,
            "origins": table(origins),
            "runs": table(runs),
            "run_count": runs.size,
            "filters": self.filters,
            "windows": windows,
            "pixels": self.pixels,
            "in_stride": self.frame.size,
        }


def _data_gradient(emitter: Emitter, op: SparseGrad, conv: ops.ConvGradData) -> None:
    runs = _Runs(emitter, op, conv.dx, conv.weights)
    frame, packed = runs.frame, temporary(runs.size)
    pack = {**runs.layout, "source": conv.weights, "target": packed}
    cycles, parts = emitter.cycles.transposing_pack * runs.size, divide_up(runs.filters, RUN)
    emitter.call("sparse_pack", "SparseLayout", "target", pack, cycles=cycles, parts=parts)
    framed = conv.dx if frame.is_bare else emitter.batched(frame.size)
    runs.fields.update(source=packed, target=framed, scratch=scratch(WINS_SIZE * runs.pixels))
    emitter.call("sparse_grad_data", "Sparse", "target", runs.fields, cycles=runs.cycles)
    if not frame.is_bare:
        source = ops.Strided(frame.strides, frame.corner)
        target = ops.Strided(row_major_strides(frame.inner))
        strided_copy(emitter, ops.Copy(framed, conv.dx, frame.inner, source, target))


def _weight_gradient(emitter: Emitter, op: SparseGrad, conv: ops.ConvGradWeights) -> None:
    runs = _Runs(emitter, op, conv.x, conv.dweights)
    whole = sums_whole_batch(emitter, conv.dweights, runs.pixels)
    sums = temporary(runs.size) if whole else emitter.copies(runs.size)
    lists = scratch(WINNERS_SIZE * runs.filters)
    runs.fields.update(source=runs.frame.fill(emitter, conv.x), target=sums, scratch=lists)
    how = {"cycles": runs.cycles, "parts": runs.filters, "whole": whole}
    emitter.call("sparse_grad_weights", "Sparse", "target", runs.fields, **how)

    copies = sums.storage.size // runs.size
    unpack = {**runs.layout, "source": sums, "target": conv.dweights, "copies": copies}
    cost = emitter.cycles.sparse_unpack + copies * emitter.cycles.sparse_copy
    how = {"cycles": cost * runs.size, "parts": max(runs.filters // RUN, 1)}
    emitter.call("sparse_unpack", "SparseLayout", "target", unpack, **how)


def _are_alike(quads: Array, unpooled: Buffer) -> bool:
    """Whether the windows are ascending shifts of one another."""
    places = np.array(np.unravel_index(quads, unpooled.shape[1:4]))
    shapes = places - places[:, :, :1]
    return bool((shapes == shapes[:, :1]).all() and (np.diff(quads[:, 0]) > 0).all())


def _quad_weight_gradient(
    emitter: Emitter, op: SparseGrad, conv: ops.ConvGradWeights, quads: Array
) -> None:
    reaches = geometry.forward_reaches(conv.dy.shape[1:4], conv.dweights.shape[:3], conv.window)
    frame = Frame.around(conv.x.shape[1:], [reaches])
    origins, steps = frame.origins(reaches)[quads], frame.steps(reaches, conv.x.shape[-1])
    block = emitter.tuning.quad_block
    blocks = np.split(origins[:, 0], range(block, len(quads), block))
    span = int(max(map(np.ptp, blocks)) + steps[-1] + 1)
    partial = emitter.partial(conv.dweights)
    fields = {
        "x": frame.fill(emitter, conv.x),
        "dy": op.dy,
        "dweights": partial,
        "indices": op.indices,
        "steps": table(steps),
        "corners": table(quads[:, 0]),
        "origins": table(origins[:, 0]),
        "scratch": scratch(4 * (block * emitter.lanes + round_up(span, emitter.lanes))),
        "cells": (quads[0] - quads[0, 0]).tolist(),
        "shifts": (origins[0] - origins[0, 0]).tolist(),
        "depth": steps.size,
        "filters": op.dy.shape[-1],
        "windows": len(quads),
        "block": block,
        "in_stride": frame.size,
    }
    cycles = emitter.cycles.quad * len(quads) * conv.dweights.size / emitter.lanes
    emitter.call("quad_grad_weights", "Quad", "dweights", fields, cycles=cycles)
    emitter.add_up(partial, conv.dweights)
