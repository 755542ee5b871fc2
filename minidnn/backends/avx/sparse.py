"""Setting up the sparse gradients of a convolution under a max pool; see sparse.h."""

from __future__ import annotations

import math

import numpy as np

from minidnn import ops
from minidnn.backends.avx import geometry
from minidnn.backends.avx.arrays import strided_copy
from minidnn.backends.avx.calls import Emitter, scratch, table, temporary
from minidnn.backends.avx.convolution import sums_whole_batch
from minidnn.backends.avx.fused import SparseGrad
from minidnn.backends.avx.geometry import Frame
from minidnn.backends.avx.normalization import sum_channels
from minidnn.buffers import row_major_strides

# As in sparse.h, with the structs' sizes in floats.
RUN, WINNERS_SIZE, WINS_SIZE = 16, 1 + 2 * 64, 4


def sparse_gradient(emitter: Emitter, op: SparseGrad) -> None:
    conv = op.conv
    x, weights = (
        (conv.dx, conv.weights) if isinstance(conv, ops.ConvGradData) else (conv.x, conv.dweights)
    )
    *kernel, inputs, filters = weights.shape
    row_length = kernel[2] * inputs
    reaches = geometry.forward_reaches(conv.dy.shape[1:4], tuple(kernel), conv.window)
    frame = Frame.around(x.shape[1:], [reaches], slack=-row_length % RUN)
    shifts = [reaches[0].shifts, reaches[1].shifts, np.arange(0, row_length, RUN)]
    runs, origins = geometry.product(shifts, (*frame.strides[:2], 1)), frame.origins(reaches)
    size, windows = filters * runs.size * RUN, math.prod(op.dy.shape[1:4])
    layout = {"rows": kernel[0] * kernel[1], "row_length": row_length, "filters": filters}
    fields = {
        "dy": op.dy,
        "indices": op.indices,
        "origins": table(origins),
        "runs": table(runs),
        "run_count": runs.size,
        "filters": filters,
        "windows": windows,
        "pixels": origins.size,
        "in_stride": frame.size,
    }
    cycles = windows * (size / emitter.lanes / 2 + 3 * filters)

    if isinstance(conv, ops.ConvGradData):
        packed = temporary(size)
        pack = {**layout, "source": weights, "target": packed}
        emitter.call("sparse_pack", "SparseLayout", "target", pack, cycles=2 * size, parts=filters)
        framed = x if frame.is_bare else emitter.batched(frame.size)
        fields.update(source=packed, target=framed, scratch=scratch(WINS_SIZE * origins.size))
        emitter.call("sparse_grad_data", "Sparse", "target", fields, cycles=cycles)
        if framed is not x:
            source = ops.Strided(frame.strides, frame.corner)
            target = ops.Strided(row_major_strides(frame.inner))
            strided_copy(emitter, ops.Copy(framed, x, frame.inner, source, target))
        return

    whole = sums_whole_batch(emitter, weights, origins.size)
    sums = temporary(size) if whole else emitter.copies(size)
    fields.update(
        source=frame.fill(emitter, x), target=sums, scratch=scratch(WINNERS_SIZE * filters)
    )
    how = {"cycles": cycles, "parts": filters, "whole": whole}
    emitter.call("sparse_grad_weights", "Sparse", "target", fields, **how)
    copies = sums.storage.size // size
    unpack = {**layout, "source": sums, "target": weights, "copies": copies}
    how = {"cycles": size * (2 + copies / 3), "parts": max(filters // RUN, 1)}
    emitter.call("sparse_unpack", "SparseLayout", "target", unpack, **how)
    if conv.dbias:
        sum_channels(emitter, op.dy, conv.dbias)
