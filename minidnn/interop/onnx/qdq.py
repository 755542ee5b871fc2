"""Writes an int8 network in the QDQ form: float operators between (De)QuantizeLinear nodes."""

from __future__ import annotations

from itertools import starmap
from typing import Any

import numpy as np
import onnx

from minidnn import ops
from minidnn.buffers import Array, Buffer
from minidnn.interop.onnx import orders
from minidnn.interop.onnx.export_ops import InexpressibleError, Trace, Translation
from minidnn.interop.onnx.writer import Value, Writer
from minidnn.ir.tables import Sliding
from minidnn.ir.tape import Tape
from minidnn.quantization import steps
from minidnn.quantization.steps import HIGHEST, LOWEST, Grid
from minidnn.runtime.inference import values_of


class QdqWriter(Writer):
    """Stores the current convolution's weights and bias as integers."""

    scales: dict[str, Array] | None = None  # By role.

    def typed(self, role: str, values: Any, dtype: type) -> str:
        name = self._unique(f"{self.scope}.{role}")
        self.constants[name] = onnx.numpy_helper.from_array(np.asarray(values, dtype), name)
        return name

    def weight(self, role: str, values: Array) -> str:
        if self.scales is None:
            return super().weight(role, values)
        scales, dtype = self.scales[role], np.int32 if role == "bias" else np.int8
        stored = self.typed(role, values, dtype), self.typed(f"{role}_scale", scales, np.float32)
        zeros = self.typed(f"{role}_zero", np.zeros(len(scales)), dtype)
        return self.node("DequantizeLinear", *stored, zeros, axis=int(values.ndim == 2))

    def rounded(self, x: Value, grid: Grid) -> Value:
        terms = self.typed("scale", grid.scale, np.float32), self.typed("zero", grid.zero, np.int8)
        q = self.node("QuantizeLinear", x.name, *terms)
        return x._replace(name=self.node("DequantizeLinear", q, *terms))


def written(writer: QdqWriter, program: steps.Program, names: list[str]) -> list[str]:
    """The names of the outputs, given those of the inputs. All are in the network's layout."""
    pairs = zip(program.inputs, names, strict=True)
    inputs = [Value(name, x.shape[1:], orders.last(len(x.shape) - 1)) for x, name in pairs]
    trace = Trace([*program.front, *program.steps], list(program.inputs), program.outputs[0])
    translation = Translation(writer, trace, inputs)
    values, last = translation.values, {step.writes[0].storage: step for step in program.steps}

    def write(op: ops.Op) -> None:
        writer.scope = op.layer or "layout"
        try:
            if not isinstance(op, ops.Fill):
                translation.add(op)
        except InexpressibleError:
            raise InexpressibleError(f"{op.layer!r} in int8") from None

    def round_off(x: Buffer) -> None:
        if x.storage in values:
            values[x.storage] = writer.rounded(values[x.storage], program.grids[x.storage])

    for op in program.front:
        write(op)
    writer.scope = "input"
    for x in program.int8_inputs:
        round_off(x)
    for step in program.steps:
        (y,) = step.writes
        if isinstance(step, steps.Convolve):
            x_scale = program.grids[step.x.storage].scale
            writer.scales = {"weight": step.scales, "bias": step.scales * x_scale}
        for op in _float_ops(step, program):
            write(op)
        writer.scales = None
        if last[y.storage] is step:
            round_off(y)
    for op in program.back:
        write(op)
    return [writer.channels_last(translation.value(y)).name for y in program.outputs]


def _reached(tape: Tape, conv: ops.Conv) -> Buffer:
    """Its input, less any end from which ONNX would make further outputs."""
    *lengths, channels = conv.x.shape[1:]
    axes = starmap(Sliding, zip(lengths, conv.weights.shape[:3], *conv.window, strict=True))
    kept = [
        min(axis.length, outputs * axis.stride + axis.extent - axis.before - 1)
        for axis, outputs in zip(axes, conv.y.shape[1:4], strict=True)
    ]
    return conv.x if kept == lengths else tape.crop(conv.x, (0, 0, 0, 0), (*kept, channels))


def _float_ops(step: ops.Op, program: steps.Program) -> list[ops.Op]:
    """A convolution's constants are its integers, which `QdqWriter` gives their scales."""
    grids, tape = program.grids, Tape(1, np.float32)
    tape.layer = step.layer
    match step:
        case steps.Convolve():
            weights, bias = Buffer.constant(step.weights), Buffer.constant(step.bias)
            x, y = _reached(tape, step.conv), step.conv.y.like()
            tape.emit(step.conv.but(x=x, weights=weights, bias=bias, y=y))
            if step.pool:
                y = tape.emit(step.pool.but(x=y, y=step.pool.y.like())).y
            if (step.multipliers < 0).any():
                y = tape.binary("multiply", y, tape.constant(np.sign(step.multipliers)))
            if step.addend:
                y = tape.binary("add", y, step.addend.reshape(*y.shape))
            if step.limits != (LOWEST, HIGHEST):
                y = tape.map("clip", y, *grids[step.y.storage].real(np.array(step.limits)).tolist())
            tape.ops[-1] = tape.ops[-1].but(y=step.y.reshape(*y.shape))
            return tape.ops
        case steps.Combine():
            a, b = (
                x if x.batched else tape.constant(grids[x.storage].real(values_of(x)))
                for x in (step.a, step.b)
            )
            return [step.source.but(a=a, b=b)]
        case steps.Lookup(table=None):
            before, after = grids[step.x.storage], grids[step.y.storage]
            shift = after.scale * (before.zero - after.zero)
            return [tape.emit(ops.Map("affine", step.x, step.y, after.scale / before.scale, shift))]
        case steps.Lookup() | steps.Average():
            return [step.source or tape.emit(ops.Map("affine", step.x, step.y, 1.0, 0.0))]
    return [step]
