"""Losses that are formulas of tensors: traced to a small graph, and compiled into the step."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from minidnn import ops
from minidnn.buffers import Buffer, Shape
from minidnn.compiler.autodiff import Gradients
from minidnn.compiler.builder import Builder
from minidnn.compiler.lowering import Scorer
from minidnn.errors import ArgumentError, ShapeError
from minidnn.graph.layer import Tensor, label, operands_of, upstream
from minidnn.graph.node import Node
from minidnn.graph.topology import Blueprint, traced
from minidnn.training.losses import LOSSES, Loss, Task, metric_scores


class Trace(NamedTuple):
    """A function's graph from the output and the target. It holds for any shape not in `shapes`."""

    shapes: list[Shape | None]  # Of the two, where the function looked at them.
    graph: Blueprint


class _Argument(Tensor):
    was_measured = False

    @property
    def shape(self) -> Shape:
        self.was_measured = True
        return super().shape


class Formula(Loss):
    """A function `(output, target)` of tensors, as `compile` keeps it.

    Files and pickles hold its traces, and no code. One serves all shapes, unless the function
    reads a `shape`: then it is traced again for each.
    """

    def __init__(self, function: Callable[..., Any] | None, traces: Sequence[Trace] = ()) -> None:
        self.function, self.traces = function, list(traces)

    def __getstate__(self) -> dict[str, Any]:
        return {"function": None, "traces": self.traces}

    def __deepcopy__(self, memo: Any) -> Formula:
        return self

    def __repr__(self) -> str:
        return f"Formula({getattr(self.function, '__name__', '')})"

    @property
    def _takes_any_shape(self) -> bool:
        return True

    def prepare(self, output: Shape) -> None:
        """Trace it before there is data, for targets like the output, so that it can be saved."""
        if self.function is not None:
            self._graph([output, output], is_guess=True)

    def _graph(self, shapes: Sequence[Shape], is_guess: bool = False) -> Blueprint | None:
        for trace in self.traces:
            if all(seen in (None, shape) for seen, shape in zip(trace.shapes, shapes, strict=True)):
                return trace.graph
        if self.function is None:
            raise ShapeError(
                f"the loss function reads a shape, and was not saved for an output of {shapes[0]} "
                f"with targets of {shapes[1]}: compile with the function again"
            )
        inputs = [_Argument(None, (), shape) for shape in shapes]
        try:
            result = _called(self.function, inputs)
        except Exception:
            if is_guess and inputs[1].was_measured:  # The data may yet have a shape that suits it.
                return None
            raise
        seen = [shape if x.was_measured else None for x, shape in zip(inputs, shapes, strict=True)]
        self.traces.append(Trace(seen, traced(inputs, result)))
        return self.traces[-1].graph

    def _scorer(self, task: Task) -> Scorer:
        output = outer_shape(task)
        shapes = [output, output if task.target is None else task.target or (1,)]
        graph = self._graph(shapes)
        assert graph is not None
        where = f"the loss function, on an output of {shapes[0]} and targets of {shapes[1]}"
        try:
            values = _values(graph, shapes)
        except ShapeError as error:
            raise ShapeError(f"{where}: {error}") from None
        for node in values:
            if isinstance(node, Node) and node.weights:
                raise ArgumentError(
                    f"the loss function uses {label(node.layer)}, which has weights: put that "
                    "layer in the network"
                )
        if np.prod(shape := values[graph.outputs[0]].shape) != 1:
            raise ShapeError(
                f"{where}, gives shape {shape}. It must give one number a sample: "
                "end it with nn.math.mean or nn.math.sum"
            )
        return _FormulaScorer(graph, task)


def outer_shape(task: Task) -> Shape:
    return (task.shape[-1], *task.shape[:-1]) if task.channels_first else task.shape


def _called(function: Callable[..., Any], inputs: Sequence[Tensor]) -> Tensor:
    try:
        inspect.signature(function).bind(*inputs)
    except TypeError as error:
        raise ArgumentError(f"a loss function must take (output, target): {error}") from None
    result = function(*inputs)
    if not isinstance(result, Tensor):
        raise ArgumentError(
            f"a loss function must return a tensor, got {type(result).__name__}: write it with "
            "operators and nn.math, or for NumPy code subclass nn.CustomLoss"
        )
    roots = {tensor for tensor in upstream([result]) if tensor.layer is None}
    if not roots <= set(inputs):
        raise ArgumentError(
            "a loss function may read only its two arguments. Make any other tensor of the "
            "network an output, with a loss of its own"
        )
    if inputs[0] not in roots:
        raise ArgumentError("the loss function does not use its first argument, the output")
    return result


def _values(graph: Blueprint, shapes: Sequence[Shape]) -> list[Tensor]:
    values = [Tensor(None, (), shape) for shape in shapes]
    for index, reads in graph.uses:
        layer = graph.layers[index]
        values.append(Node(layer, operands_of(layer, [values[read] for read in reads])))
    return values


def emit_graph(tape: Builder, graph: Blueprint, inputs: Sequence[Buffer]) -> Buffer:
    """The forward ops of a graph that has no weights."""
    values = _values(graph, [x.shape[1:] for x in inputs])
    buffers = dict(zip(values, inputs, strict=False))
    for node in values:
        if isinstance(node, Node):
            buffers[node] = node.emit(tape, [buffers[read] for read in node.operands], [])
    return buffers[values[graph.outputs[0]]]


def finish(tape: Builder, op: ops.Loss, first: int, total: Buffer, scores: Buffer) -> None:
    """Give `op` its results, from each sample's weighted loss, made by the ops from `first` on."""
    forward, total = tape.ops[first:], total.reshape(tape.batch, 1)
    tape.paste(total, op.scores, (0,))
    tape.emit(ops.Copy(scores, op.scores, (1,), ops.Strided((1,), 1), ops.Strided((1,), 1)))
    if op.scale and op.dy:
        gradients = Gradients(tape)
        gradients.add(total, tape.repeated(op.scale.reshape(1, 1), (1,)))
        gradients.propagate(forward)
        tape.copy(gradients.of(op.y) or tape.zeros(op.y), op.dy)


@dataclasses.dataclass(frozen=True, eq=False)
class _FormulaScorer:
    graph: Blueprint
    task: Task

    def emit(self, tape: Builder, op: ops.Loss) -> None:
        task, rows = self.task, op.y.shape[1]
        scores, first = metric_scores(tape, op, task, "values"), len(tape.ops)

        def as_the_user_has_it(x: Buffer) -> Buffer:
            moved = tape.permute(x, (1, 0)) if task.channels_first and rows > 1 else x
            return moved.reshape(tape.batch, *outer_shape(task))

        target = as_the_user_has_it(op.target) if task.target is None else op.target
        loss = emit_graph(tape, self.graph, [as_the_user_has_it(op.y), target])
        weight = tape.sum(op.weights, [0]) if op.weights else tape.constant(rows)
        finish(tape, op, first, tape.binary("multiply", loss, weight), scores)


LOSSES.add_built_in(Formula)
