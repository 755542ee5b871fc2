"""Writes a layer that has no ONNX operator of its own, from the ops that it emits at inference."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from itertools import starmap
from typing import Any, NamedTuple

import numpy as np

from minidnn import ops
from minidnn.backends import State
from minidnn.backends.registry import get_backend
from minidnn.buffers import Array, Buffer, Shape, Storage
from minidnn.compiler.builder import Builder
from minidnn.graph.node import Node
from minidnn.interop.onnx import export_copies, export_pooling
from minidnn.interop.onnx.export_layers import window_attributes
from minidnn.interop.onnx.writer import Value, Writer, integers
from minidnn.ir.tables import Connections, Sliding


class InexpressibleError(Exception):
    """The layer emits an op that is not written."""


class Trace(NamedTuple):
    """A layer's inference ops, with its weights as constants."""

    ops: Sequence[ops.Op]
    inputs: list[Buffer]
    result: Buffer

    @staticmethod
    def of(node: Node) -> Trace:
        tape = Builder(2, np.float32)
        inputs = [tape.new(shape) for shape in node.shapes]
        result = node.emit(tape, inputs, list(map(tape.constant, node.layer.get_weights())))
        return Trace(tape.ops, inputs, result)

    @property
    def is_uniform(self) -> bool:
        """Whether it treats every value alike, so that their order means nothing to it."""
        is_in_shape = [x.shape for x in self.inputs] == [self.result.shape]
        return is_in_shape and all(isinstance(op, ops.Map) for op in self.ops)


def _affine(node: Callable[..., str], x: str, a: float, b: float) -> str:
    scaled = x if a == 1 else node("Mul", x, a)
    return node("Add", scaled, b) if b else scaled


def _gelu(node: Callable[..., str], x: str, a: float, b: float) -> str:
    """As PyTorch writes it, which runtimes fuse. The Gelu operator needs opset 20."""
    gate = node("Add", node("Erf", node("Div", x, math.sqrt(2))), 1.0)
    return node("Mul", node("Mul", x, gate), 0.5)


# Map functions that are one operator without settings.
_PLAIN = {
    "abs": "Abs",
    "asinh": "Asinh",
    "erf": "Erf",
    "exp": "Exp",
    "hard_swish": "HardSwish",
    "log": "Log",
    "relu": "Relu",
    "sigmoid": "Sigmoid",
    "softplus": "Softplus",
    "softsign": "Softsign",
    "sqrt": "Sqrt",
    "tanh": "Tanh",
}
# The others, as functions of `Writer.node`, the input's name and the op's two settings.
_MAPS: dict[str, Callable[[Callable[..., str], str, float, float], str]] = {
    "affine": _affine,
    "clip": lambda node, x, a, b: node("Clip", x, a, b),
    "elu": lambda node, x, a, b: (
        node("Elu", x, alpha=a) if b == 1 else node("Selu", x, alpha=a, gamma=b)
    ),
    "gelu": _gelu,
    "hard_sigmoid": lambda node, x, a, b: node("HardSigmoid", x, alpha=1 / 6),
    "leaky_relu": lambda node, x, a, b: node("LeakyRelu", x, alpha=a),
    "power": lambda node, x, a, b: node("Pow", x, a),
    "silu": lambda node, x, a, b: node("Mul", x, node("Sigmoid", x)),
}
_BINARIES = {
    "add": "Add",
    "subtract": "Sub",
    "multiply": "Mul",
    "divide": "Div",
    "power": "Pow",
    "maximum": "Max",
    "minimum": "Min",
}


def from_ops(writer: Writer, trace: Trace, *inputs: Value) -> Value:
    return Translation(writer, trace, inputs).run()


class Translation:
    """Values keep their order of axes for as long as the ops allow. Unbatched ones are computed."""

    def __init__(self, writer: Writer, trace: Trace, inputs: Sequence[Value]) -> None:
        self.writer, self.trace, self.first_input = writer, trace, inputs[0]
        self.values = {x.storage: value for x, value in zip(trace.inputs, inputs, strict=True)}
        self.pasted: dict[Storage, Array] = {}  # The cells that copies have written so far.

    def run(self) -> Value:
        for op in self.trace.ops:
            if any(y.batched for y in op.writes) and not isinstance(op, ops.Fill):
                self.add(op)
        return self.value(self.trace.result)

    def add(self, op: ops.Op) -> None:
        self.writer.output_shape = op.writes[0].shape[1:]
        self.values[op.writes[0].storage] = self._write(op)

    def _write(self, op: ops.Op) -> Value:
        writer = self.writer
        match op:
            case ops.Map(function=function) if function in _PLAIN or function in _MAPS:
                x = self.values.get(op.x.storage) or self.value(op.x)
                if function in _PLAIN:
                    return x._replace(name=writer.node(_PLAIN[function], x.name))
                name = _MAPS[function](writer.node, x.name, float(op.a), float(op.b))
                return x._replace(name=name)
            case ops.Binary() if op.function in _BINARIES:
                return self._elementwise(_BINARIES[op.function], op.a, op.b)
            case ops.Reduce() | ops.ReduceMax():
                x = self.value(op.x)
                axes = [x.axis(at) for at, n in enumerate(op.y.shape[1:]) if n < x.shape[at]]
                operator = "ReduceSum" if isinstance(op, ops.Reduce) else "ReduceMax"
                name = writer.reduce(operator, x.name, axes) if axes else x.name
                return Value(name, writer.output_shape, x.order)
            case ops.Softmax():
                x = self.value(op.x)
                return writer.map("Softmax", x, axis=x.axis())
            case ops.Copy() if op.x.batched:
                return self._copy(op)
            case ops.Conv() if not op.weights.batched:
                return self._conv(op)
            case ops.Pool() if op.tables.storage.data is not None:
                return self._pool(op)
            case ops.MatMul():
                return self._product(op)
            case ops.Resample():
                return self._resample(op)
            case ops.Norm():
                return self._norm(op)
        raise InexpressibleError

    def value(self, x: Buffer, shape: Shape | None = None) -> Value:
        shape = shape or x.shape[1:] or (1,)
        if x.storage in self.values:
            return self.writer.viewed(self.values[x.storage], shape)
        if not isinstance(self._maker(x), ops.Fill):
            raise InexpressibleError  # A pool's indices.
        return self.writer.zeros(self.first_input, shape)

    def _maker(self, x: Buffer) -> ops.Op:
        return next(op for op in self.trace.ops if any(y.storage is x.storage for y in op.writes))

    def _array(self, x: Buffer) -> Array:
        """What an unbatched buffer holds."""
        if x.storage.data is not None:
            return np.asarray(x.view(x.storage.data))
        tape = Builder(2, np.float32)
        tape.ops = [op for op in self.trace.ops if not any(y.batched for y in op.writes)]
        tape.output("y", x)
        program = tape.finish()
        if any(read.batched for op in program.ops for read in op.reads):
            raise InexpressibleError  # It depends on the whole batch.
        results = get_backend("numpy").compile(program, State({})).run({})
        return np.reshape(results["y"], x.shape)

    def _elementwise(self, operator: str, *operands: Buffer) -> Value:
        values = iter(alike := self.writer.alike([self.value(x) for x in operands if x.batched]))
        order = alike[0].order

        def operand(x: Buffer) -> Any:
            if x.batched:
                return next(values).name
            array = self._array(x)
            return array.reshape(()) if array.size == 1 else array[0].transpose(order)

        name = self.writer.node(operator, *map(operand, operands))
        return Value(name, self.writer.output_shape or (1,), order)

    def _copy(self, op: ops.Copy) -> Value:
        block = export_copies.selected(self.writer, self.value(op.x), op.block, op.source)
        shape = op.y.shape[1:]
        is_begun = op.y.storage in self.values
        pasted = self.pasted.setdefault(op.y.storage, np.full(math.prod(shape), is_begun))
        before = self.value(op.y) if is_begun else None
        return export_copies.pasted(self.writer, block, before, shape, op.target, pasted)

    def _conv(self, op: ops.Conv) -> Value:
        writer, kernel = self.writer, self._array(op.weights)
        bias = [writer.weight("bias", self._array(op.bias))] if op.bias else []
        sizes = zip(op.x.shape[1:4], kernel.shape[:3], *op.window, strict=True)
        axes = []
        for axis, outputs in zip(starmap(Sliding, sizes), op.y.shape[1:4], strict=True):
            reach = (outputs - 1) * axis.stride + axis.extent
            axes.append(axis._replace(after=max(reach - axis.before - axis.length, 0)))
        if tuple(axis.outputs for axis in axes) != op.y.shape[1:4]:
            raise InexpressibleError
        if op.groups == 1 and all(axis == Sliding(axis.length, 1) for axis in axes):
            rows = (*(length for length in op.x.shape[1:4] if length > 1), op.x.shape[4])
            x = writer.channels_last(self.value(op.x, rows))
            name = writer.node("MatMul", x.name, writer.weight("weight", kernel[0, 0, 0]))
            name = writer.node("Add", name, *bias) if bias else name
            return Value(name, (*rows[:-1], op.y.shape[4]), x.order)
        while len(axes) > 1 and axes[0] == Sliding(1, 1):
            axes, kernel = axes[1:], kernel[0]
        x = writer.channels_first(self.value(op.x, op.x.shape[-len(axes) - 1 :]))
        weight = writer.weight("weight", np.moveaxis(kernel, (-1, -2), (0, 1)))
        writer.output_shape = op.y.shape[-len(axes) - 1 :]
        return writer.map("Conv", x, weight, *bias, group=op.groups, **window_attributes(axes))

    def _pool(self, op: ops.Pool) -> Value:
        axes = Connections.unpack(self._array(op.tables)).axes
        while len(axes) > 1 and axes[0].length == axes[0].outputs == axes[0].divisors[0] == 1:
            axes = axes[1:]
        x = self.value(op.x, op.x.shape[-len(axes) - 1 :])
        self.writer.output_shape = op.y.shape[-len(axes) - 1 :]
        return export_pooling.through_tables(
            self.writer, x, Connections(axes), op.reducer, op.p, op.signed
        )

    def _product(self, op: ops.MatMul) -> Value:
        a, b = (self.writer.channels_last(self.value(x)) for x in (op.a, op.b))
        return self.writer.map("MatMul", a, b.name)

    def _resample(self, op: ops.Resample) -> Value:
        """A Gather for each tap. A list that lacks the tap gives it no weight."""
        writer, x = self.writer, self.value(op.x)
        starts, cells, shares = map(self._array, (op.starts, op.cells, op.weights))
        terms = []
        for tap in range(np.diff(starts).max()):
            at = np.minimum(starts[:-1] + tap, starts[1:] - 1)
            term = writer.node("Gather", x.name, integers(cells[at]), axis=x.axis(1))
            weights = np.where(np.diff(starts) > tap, shares[at], 0)
            along = weights.reshape(1, -1, 1).transpose(x.order)
            terms.append(term if (weights == 1).all() else writer.node("Mul", term, along))
        return Value(
            functools.reduce(functools.partial(writer.node, "Add"), terms), op.y.shape[1:], x.order
        )

    def _norm(self, op: ops.Norm) -> Value:
        x = self.writer.channels_first(self.value(op.x))
        arrays = map(self._array, (op.scale, op.shift, op.mean, op.variance))
        return self.writer.map("BatchNormalization", x, *arrays, epsilon=op.eps)
