"""Setting up the kernels of recurrent cells."""

from __future__ import annotations

from typing import Any

from minidnn import ops
from minidnn.backends.avx.calls import Emitter, divide_up, round_up, scratch, temporary
from minidnn.buffers import Buffer

ABREAST = 4  # The most samples that the kernels take through the steps side by side.


def recurrent(emitter: Emitter, op: ops.Recurrent | ops.RecurrentGrad) -> None:
    (units, width), steps, lanes = op.weights.shape, op.y.shape[1], emitter.lanes
    fields: dict[str, Any] = {"cell": f"CELL_{op.cell.upper()}", "reverse": op.reverse}
    fields.update(steps=steps, units=units, width=width, kept=ops.SAVED.get(op.cell, 0) * units)
    pitch = round_up(width, 4 * lanes) + lanes  # A last gate's last vector may overhang.
    fields.update(pitch=pitch, scratch=scratch(3 * ABREAST * pitch), y=op.y, saved=op.saved)
    if isinstance(op, ops.Recurrent):
        kernel, writes = "recurrent", "y saved"
        fields.update(x=op.x, bias=op.bias, packed=_pack(emitter, op.weights, transposed=False))
    else:
        kernel, writes = "recurrent_grad", "dx dhidden"
        fields.update(dy=op.dy, dx=op.dx, dhidden=op.dhidden)
        fields["packed"] = _pack(emitter, op.weights, transposed=True)
    per_vector = units * emitter.cycles.multiply_add + emitter.cycles.curved_map
    cycles = steps * divide_up(width, lanes) * per_vector
    whole = op.weights.size > emitter.tuning.recurrent_weights and emitter.batch >= 2 * ABREAST
    parts = emitter.batch // ABREAST if whole else 1
    emitter.call(kernel, "Recurrent", writes, fields, cycles=cycles, parts=parts, whole=whole)


def _pack(emitter: Emitter, weights: Buffer, transposed: bool) -> Buffer:
    depth, columns = weights.shape[::-1] if transposed else weights.shape
    panels = divide_up(columns, 4 * emitter.lanes)
    packed = temporary(panels * depth * 4 * emitter.lanes)
    fields: dict[str, Any] = {"weights": weights, "packed": packed, "transposed": transposed}
    fields.update(depth=depth, columns=columns)
    cycles = packed.size * (emitter.cycles.transposing_pack if transposed else emitter.cycles.pack)
    emitter.call("recurrent_pack", "RecurrentPack", "packed", fields, cycles=cycles, parts=panels)
    return packed
