"""Turns an int8 network's steps into kernel calls."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from minidnn import ops
from minidnn.buffers import Buffer, Space, Storage
from minidnn.interop.c import arena, floats, kernel_files
from minidnn.interop.c.calls import Call, Entry, Library
from minidnn.interop.c.fusion import fuse
from minidnn.interop.c.integer_convolution import convolve
from minidnn.quantization import steps

WORD = 4


def library(program: steps.Program) -> Library:
    defines: dict[str, Any] = {}
    for stem, ends in (("INPUT", program.int8_inputs), ("OUTPUT", program.int8_outputs)):
        for index, x in enumerate(ends):
            name, grid = f"{stem}{index if len(ends) > 1 else ''}", program.grids[x.storage]
            defines |= {f"{name}_INT8_SIZE": x.size, f"{name}_SCALE": grid.scale}
            defines[f"{name}_ZERO_POINT"] = grid.zero
    summary = (
        "Computes what `predict_int8` gives for one sample, in integers alone. A byte q stands "
        "for SCALE * (q - ZERO_POINT)."
    )
    integer_calls = _integer_entry(program)
    if program.front:
        defines["INT8_ARENA_BYTES"] = max(arena.plan(integer_calls, WORD).size, WORD)
        summary += (
            " The input is what the float front end gives, which only `run` includes. Without "
            "that, INT8_ARENA_BYTES are enough."
        )
    if program.back:
        summary += " The output is the scores that the final softmax would read."
    entries = [
        Entry("run_int8", "int8_t", integer_calls, summary),
        Entry(
            "run", "float", _float_entry(program), "Computes what `predict` gives for one sample."
        ),
    ]
    return Library(entries, len(program.inputs), len(program.outputs), WORD, defines)


def _integer_entry(program: steps.Program) -> list[Call]:
    writer = _Steps(program)
    for index, x in enumerate(program.int8_inputs):
        writer.homes[x.storage] = _end(Space.INPUT, f"x{index}", x).storage
    outputs = [(y, _end(Space.OUTPUT, f"y{at}", y)) for at, y in enumerate(program.int8_outputs)]
    for y, place in outputs:
        writer.homes.setdefault(y.storage, place.storage)
    calls = writer.calls()
    for y, place in outputs:
        if writer.bytes_of(y).storage is not place.storage:  # They are some other value's too.
            flat = ops.Strided((1,))
            calls.append(_copy(ops.Copy(writer.bytes_of(y), place, (y.size,), flat, flat)))
    return calls


def _float_entry(program: steps.Program) -> list[Call]:
    writer, pending = _Steps(program), {op.y.storage: op for op in program.back}
    # The steps read the front end's results too, so those must stay as they are.
    ends = [ops.Softmax(x, x.like()) for x in program.int8_inputs]
    calls = _float_calls(fuse(ops.Program([*program.front, *ends], 1)).ops[: -len(ends)])
    for x in (x for x in program.int8_inputs if x.storage.name or program.front):
        calls.append(Call("quantize", writer.shape(x), {"x": x}, {"y": writer.bytes_of(x)}))
    calls += writer.calls()
    for q, y in zip(program.int8_outputs, program.outputs, strict=True):
        softmax = pending.get(y.storage)
        real = y.like() if softmax else y
        calls.append(Call("dequantize", writer.shape(q), {"x": writer.bytes_of(q)}, {"y": real}))
        calls += _float_calls([softmax.but(x=real.reshape(*softmax.x.shape))] if softmax else [])
    return calls


def _float_calls(program: Sequence[ops.Op]) -> list[Call]:
    return [floats.call_of(op) for op in program]


def _end(space: Space, name: str, like: Buffer) -> Buffer:
    return Buffer.new(space, like.shape, np.int8, batched=True, name=name)


def _copy(op: ops.Copy) -> Call:
    call = floats.call_of(op)
    call.kernel = "copy_int8"
    return call


class _Steps:
    def __init__(self, program: steps.Program) -> None:
        self.program, self.grids = program, program.grids
        self.homes: dict[Storage, Storage] = {}  # Where each value's bytes are.

    def bytes_of(self, x: Buffer) -> Buffer:
        if not x.batched:
            return x
        return Buffer(self.homes.setdefault(x.storage, x.like(np.int8).storage), x.shape)

    def shape(self, x: Buffer) -> dict[str, Any]:
        return {"size": x.size, **self.grids[x.storage]._asdict()}

    def calls(self) -> list[Call]:
        calls = []
        for step in self.program.steps:
            if isinstance(step, steps.Lookup) and step.table is None:
                self.homes[step.y.storage] = self.bytes_of(step.x).storage
            else:
                calls.append(self._call(step))
                calls[-1].layer = step.layer
        return calls

    def _call(self, step: ops.Op) -> Call:
        placed: Any = step.with_buffers(self.bytes_of)
        writes = {"y": placed.y}
        match step:
            case steps.Convolve():
                zeros = (
                    self.grids[x.storage].zero for x in (step.x, step.addend or step.x, step.y)
                )
                return convolve(placed, *zeros)
            case steps.Lookup():
                reads = {"x": placed.x, "table": Buffer.constant(placed.table)}
                return Call("lookup", self.shape(step.y), reads, writes, [placed.x])
            case steps.Combine():
                shape = floats.operand_walks(step.source)
                shape["zeros"] = tuple(self.grids[x.storage].zero for x in (step.a, step.b, step.y))
                shape |= {"factors": step.factors, "shift": step.shift}
                in_place = [x for x in (placed.a, placed.b) if x.size == step.y.size]
                return Call(
                    "combine", shape, {"left": placed.a, "right": placed.b}, writes, in_place
                )
            case steps.Average() | ops.Pool():
                return self._pool(step)
            case ops.Fill():
                return Call("fill_int8", self.shape(step.y), {}, writes)
        return _copy(placed)

    def _pool(self, step: steps.Average | ops.Pool) -> Call:
        pool, multipliers, shift = step, np.zeros(1, np.int32), 1
        if isinstance(step, steps.Average):
            pool, multipliers, shift = step.source, step.multipliers.ravel(), step.shift
        call, varies = floats.call_of(pool), bool(np.ptp(multipliers))
        shape = {
            "pool": tuple(call.shape[field] for field in kernel_files.shape_of("pool")[1]),
            "x_zero": self.grids[step.x.storage].zero,
            "y_zero": self.grids[step.y.storage].zero,
            "multiplier_step": varies,
            "shift": shift,
        }
        reads = {"x": self.bytes_of(step.x), "tables": call.reads["tables"]}
        reads["multipliers"] = Buffer.constant(multipliers if varies else multipliers[:1])
        return Call("pool_int8", shape, reads, {"y": self.bytes_of(step.y)})
