"""Choosing and setting up the kernels of convolutions and matmuls, by rules on shapes alone."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from minidnn import ops
from minidnn.backends.avx import geometry, winograd
from minidnn.backends.avx.calls import Emitter, divide_up, group_size, round_up, table, temporary
from minidnn.backends.avx.fused import Fused
from minidnn.backends.avx.geometry import Frame, Reaches
from minidnn.backends.avx.normalization import fold_norm, sum_channels
from minidnn.backends.avx.tuning import Tuning
from minidnn.buffers import Array, Buffer, Shape, row_major_strides

# Weights past this many elements are not worth streaming through the cache for a few rows.
LARGE_WEIGHTS = 1 << 18
# A group's own copy of a weight gradient must be paid for by this many rows of work.
ROWS_PER_COPY = 96
COPIES_ELEMENTS = 1 << 23


class Filters(NamedTuple):
    """How a product sees the weights. A data gradient swaps their inputs and outputs."""

    kernel: Shape
    depth: int  # Inputs of a group.
    columns: int  # Outputs of a group.
    groups: int
    strides: Shape  # Of the depth, the column and the group.
    depthwise: bool

    @staticmethod
    def of(weights: Buffer, groups: int, transposed: bool = False) -> Filters:
        kernel, inputs, channels = weights.shape[:3], weights.shape[3], weights.shape[4]
        outputs = channels // groups
        if inputs == outputs == 1 and groups > 1:
            return Filters(kernel, 1, channels, 1, (0, 1, 0), depthwise=True)
        if transposed:
            return Filters(kernel, outputs, inputs, groups, (1, channels, outputs), False)
        return Filters(kernel, inputs, outputs, groups, (channels, 1, outputs), False)

    def panels(self, lanes: int) -> int:
        return self.groups * divide_up(self.columns, 2 * lanes)

    def cycles(self, rows: int, taps: int, lanes: int) -> float:
        vectors = self.groups * divide_up(self.columns, lanes)
        return rows * vectors * (taps * self.depth / 2 + 2)

    def slack(self, lanes: int) -> int:
        return lanes if self.depthwise and self.columns % lanes else 0

    def fields(self, frame: Frame, reaches: Reaches) -> dict[str, Any]:
        steps = frame.steps(reaches, self.depth)
        sizes = {"columns": self.columns, "groups": self.groups, "group_inputs": self.depth}
        return {**sizes, "steps": table(steps), "depth": steps.size}

    def can_slide(self, x: Buffer, y: Buffer, window: ops.Window) -> bool:
        same = x.shape == y.shape and x.shape[1] == 1 and window == ops.Window(before=(0, 1, 1))
        return self.depthwise and self.kernel == (1, 3, 3) and same

    def fit_twice(self, origins: Array, lanes: int) -> bool:
        """Whether one vector can hold two rows, whose windows start at neighbouring floats."""
        are_neighbours = bool((origins[1::2] - origins[::2] == 1).all())
        return are_neighbours and self.groups == 1 and 2 * self.columns <= lanes

    def suit_winograd(self, y: Buffer, window: ops.Window, lanes: int) -> bool:
        plain = self.groups == 1 and not self.depthwise and window[:2] == ops.Window()[:2]
        return plain and winograd.pays(self.kernel, y.shape[1:4], self.depth, self.columns, lanes)


def pools_in_registers(conv: ops.Conv, pool: ops.Pool, tuning: Tuning) -> bool:
    filters = Filters.of(conv.weights, conv.groups)
    if pool.reducer != "max" or pool.x.shape != conv.y.shape or filters.depthwise:
        return False
    direct = not filters.suit_winograd(conv.y, conv.window, tuning.lanes)
    return direct and geometry.small_windows(pool.tables) is not None


def convolve(emitter: Emitter, fused: Fused, fast: bool) -> None:
    """A convolution or its data gradient. `fast` allows the specialised kernels."""
    op, scale, bias = fused.first, None, None
    assert not isinstance(op, ops.Norm)
    filters = Filters.of(op.weights, op.groups, transposed=isinstance(op, ops.ConvGradData))
    if isinstance(op, ops.Conv):
        x, y, bias = op.x, op.y, op.bias
        phases = [geometry.forward_reaches(y.shape[1:4], filters.kernel, op.window)]
    else:
        x, y = op.dy, op.dx
        phases = geometry.backward_reaches(y.shape[1:4], filters.kernel, op.window)
    if fused.norm:
        scale, bias = fold_norm(emitter, fused.norm, bias)
    packed = [_pack(emitter, op.weights, filters, reaches, scale) for reaches in phases]
    shared = {"bias": bias, "y": fused.y, "epilogue": fused.epilogue.fields()}
    rows = math.prod(y.shape[1:4])
    whole = op.weights.size > LARGE_WEIGHTS and rows * group_size(emitter.batch) < 24

    if fast and filters.suit_winograd(y, op.window, emitter.lanes):
        winograd.convolve(emitter, x, y.shape[1:], phases[0], {**shared, "packed": packed[0]})
        return
    if fast and filters.can_slide(x, y, op.window):
        _slide(emitter, "depthwise3x3", x, {**shared, "packed": packed[0]}, parts=x.shape[2] // 4)
        return
    frame = Frame.around(x.shape[1:], phases, filters.slack(emitter.lanes))
    for reaches, weights in zip(phases, packed, strict=True):
        fields = {**shared, **filters.fields(frame, reaches), "packed": weights}
        origins, outs = frame.origins(reaches), geometry.positions(reaches, y.shape[1:])
        kernel, cells = "depthwise" if filters.depthwise else "conv", None
        if fused.pool and (windows := geometry.small_windows(fused.pool.tables)) is not None:
            size, cells, fields["indices"] = windows.shape[1], windows.ravel(), fused.pool.indices
            origins, outs = origins[cells], np.arange(cells.size) // size * y.shape[-1]
            narrow = size == 4 and filters.fit_twice(origins, emitter.lanes)
            kernel = f"conv_pool{size}{'_narrow' * narrow}"
        fields["x"] = frame.fill(emitter, x)
        out_stride = emitter.per_sample(fused.y)
        fields["rows"] = geometry.rows(emitter, origins, frame.size, outs, out_stride, cells)
        cycles = filters.cycles(origins.size, fields["depth"] // filters.depth, emitter.lanes)
        parts = max(origins.size // 24, filters.panels(emitter.lanes))
        emitter.call(kernel, "Conv", "y indices", fields, cycles=cycles, parts=parts, whole=whole)


def weight_gradient(emitter: Emitter, op: ops.ConvGradWeights, fast: bool) -> None:
    filters, lanes = Filters.of(op.dweights, op.groups), emitter.lanes
    reaches = geometry.forward_reaches(op.dy.shape[1:4], filters.kernel, op.window)
    rows = math.prod(op.dy.shape[1:4])
    whole = sums_whole_batch(emitter, op.dweights, rows)
    partial = emitter.partial(op.dweights, whole)
    if fast and filters.suit_winograd(op.dy, op.window, lanes):
        winograd.weight_gradient(emitter, op, reaches, partial, whole)
    elif fast and filters.can_slide(op.x, op.dy, op.window):
        _slide(emitter, "depthwise3x3_grad", op.x, {"dy": op.dy, "y": partial}, whole=whole)
    else:
        frame = Frame.around(op.x.shape[1:], [reaches], filters.slack(lanes))
        outs = geometry.positions(reaches, op.dy.shape[1:])
        fields = {
            **filters.fields(frame, reaches),
            "x": frame.fill(emitter, op.x),
            "dy": op.dy,
            "dweights": partial,
            "rows": geometry.rows(
                emitter, frame.origins(reaches), frame.size, outs, emitter.per_sample(op.dy)
            ),
        }
        kernel = "depthwise_grad" if filters.depthwise else "conv_grad"
        cycles = filters.cycles(rows, math.prod(filters.kernel), lanes)
        parts = max(fields["depth"] // 16, filters.panels(lanes))
        emitter.call(
            kernel, "ConvGrad", "dweights", fields, cycles=cycles, parts=parts, whole=whole
        )
    emitter.add_up(partial, op.dweights)
    if op.dbias:
        sum_channels(emitter, op.dy, op.dbias)


def sums_whole_batch(emitter: Emitter, dweights: Buffer, rows: int) -> bool:
    """Whether to share a weight gradient out by weights, rather than by groups of samples."""
    few_rows = rows * group_size(emitter.batch) < ROWS_PER_COPY
    return few_rows or dweights.size * emitter.groups > COPIES_ELEMENTS


def _slide(emitter: Emitter, kernel: str, x: Buffer, fields: dict[str, Any], **how: Any) -> None:
    height, width, channels = x.shape[2:]
    zeros = Buffer.constant(np.zeros(width * channels, np.float32))
    fields.update(x=x, zeros=zeros, height=height, width=width, channels=channels)
    emitter.call(kernel, "Depthwise", "y", fields, cycles=7 * emitter.vectors(x), **how)


def _pack(
    emitter: Emitter, weights: Buffer, filters: Filters, reaches: Reaches, scale: Buffer | None
) -> Buffer:
    taps = geometry.product([reach.taps for reach in reaches], row_major_strides(weights.shape))
    width = filters.groups * round_up(filters.columns, 2 * emitter.lanes)
    packed = temporary(taps.size * filters.depth * width)
    fields = {
        "source": weights,
        "scale": scale,
        "packed": packed,
        "taps": table(taps),
        "tap_count": taps.size,
        "depth": filters.depth,
        "columns": filters.columns,
        "groups": filters.groups,
        **dict(
            zip(("depth_stride", "column_stride", "group_stride"), filters.strides, strict=True)
        ),
    }
    cycles = packed.size * (0.4 if filters.strides[1] == 1 else 1.5)
    emitter.call(
        "pack", "Pack", "packed", fields, cycles=cycles, parts=filters.panels(emitter.lanes)
    )
    return packed
