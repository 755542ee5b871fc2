"""Setting up the strided kernel behind copies, broadcasting and reductions, and matmul."""

from __future__ import annotations

import math

from minidnn import ops
from minidnn.backends.avx.calls import Emitter, divide_up
from minidnn.backends.avx.normalization import sum_channels
from minidnn.buffers import Buffer, Shape, broadcast_strides

Operand = tuple[Buffer, Shape]  # With its strides within a sample.


def _strided(emitter: Emitter, function: str, block: Shape, **operands: Operand) -> None:
    # Axes that every operand walks straight through become one longer row.
    axes: list[list[int]] = []
    for length, *strides in zip(block, *(steps for _, steps in operands.values()), strict=True):
        if axes and axes[-1][1:] == [stride * length for stride in strides]:
            axes[-1] = [axes[-1][0] * length, *strides]
        elif length > 1:
            axes.append([length, *strides])
    lengths, *all_strides = zip(*[[1] * (1 + len(operands))] * (2 - len(axes)), *axes, strict=True)

    fields: dict[str, object] = {"function": f"STRIDED_{function.upper()}"}
    fields.update(rank=1 + len(lengths), shape=[0, *lengths])
    for (name, (buffer, _)), steps in zip(operands.items(), all_strides, strict=True):
        sample_stride = buffer.storage.size // emitter.batch if buffer.batched else 0
        fields.update({name: buffer, f"{name}_strides": [sample_stride, *steps]})
    fields["y_size"] = emitter.per_sample(operands["y"][0])
    cycles = emitter.cycles.strided * math.prod(block)
    emitter.call("strided", "Strided", "y", fields, cycles=cycles)


def _sample_shape(buffer: Buffer, batched: bool) -> Shape:
    return buffer.shape[1:] if batched else buffer.shape


def _broadcast(buffer: Buffer, batched: bool) -> Operand:
    return buffer, broadcast_strides(_sample_shape(buffer, batched))


def strided_copy(emitter: Emitter, op: ops.Copy) -> None:
    source = op.x.part(op.source.start, op.x.shape), op.source.strides
    target = op.y.part(op.target.start, op.y.shape), op.target.strides
    _strided(emitter, "copy", op.block, a=source, y=target)


def binary(emitter: Emitter, op: ops.Binary) -> None:
    a, b, y = (_broadcast(buffer, op.y.batched) for buffer in (op.a, op.b, op.y))
    _strided(emitter, op.function, _sample_shape(op.y, op.y.batched), a=a, b=b, y=y)


def reduce(emitter: Emitter, op: ops.Reduce) -> None:
    if op.x.batched and not op.y.batched and op.y.size == op.y.shape[-1] == op.x.shape[-1]:
        sum_channels(emitter, op.x, op.y)
        return
    partial = emitter.partial(op.y, whole=op.y.batched or not op.x.batched)
    x, y = _broadcast(op.x, op.x.batched), (partial, _broadcast(op.y, op.x.batched)[1])
    _strided(emitter, "add", _sample_shape(op.x, op.x.batched), a=x, y=y)
    emitter.add_up(partial, op.y)


def reduce_max(emitter: Emitter, op: ops.ReduceMax) -> None:
    _strided(emitter, "maximum", op.x.shape[1:], a=_broadcast(op.x, True), y=_broadcast(op.y, True))


def matmul(emitter: Emitter, op: ops.MatMul) -> None:
    (_, count, m, k), n = op.a.shape, op.b.shape[-1]
    fields = {"a": op.a, "b": op.b, "y": op.y, "count": count, "m": m, "k": k, "n": n}
    cycles = emitter.cycles.multiply_add * k * emitter.vectors(op.y)
    emitter.call("matmul", "MatMul", "y", fields, cycles=cycles, parts=divide_up(m, 8))
