"""RNN, GRU and LSTM, in both directions."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import numpy as np

from minidnn import layers
from minidnn.buffers import Array
from minidnn.errors import ShapeError
from minidnn.graph.node import node_on
from minidnn.interop.onnx import orders
from minidnn.interop.onnx.flows import Flow, UnsupportedError, joined, taken
from minidnn.interop.onnx.nodes import Displaced, Node, Operand, imports
from minidnn.interop.onnx.writer import Value, Writer, exports


class _Cell(NamedTuple):
    gates: tuple[int, ...]  # For each of ONNX's gates, its place among ours.
    activations: list[str]
    attributes: dict[str, int]  # The values that give PyTorch's formulas.


_CELLS = {
    "RNN": _Cell((0,), ["Tanh"], {}),
    "GRU": _Cell((1, 0, 2), ["Sigmoid", "Tanh"], {"linear_before_reset": 1}),
    "LSTM": _Cell((0, 3, 1, 2), ["Sigmoid", "Tanh", "Tanh"], {}),
}
# The inputs after the weights, bias and lengths. Our layers have only zeros for them.
_ZERO_INPUTS = {5: "an initial state", 6: "an initial cell state", 7: "peepholes"}


def _regrouped(values: Array, gates: tuple[int, ...]) -> Array:
    """With the gates, which divide the first axis, in another order."""
    return np.concatenate(np.take(np.split(values, len(gates)), gates, axis=0))


@imports(*_CELLS)
def _import(node: Node) -> list[Operand]:
    x, batch_first = node.flow(), node.attribute("layout", 0)
    if node.batch_axis != 1 - batch_first:
        raise UnsupportedError("time along the batch axis: export the model with batch_first=True")
    direction = node.attribute("direction", "forward")
    directions = {"forward": 1, "reverse": 1, "bidirectional": 2}[direction]
    (steps, _), units = x.shape, node.constant(2).shape[-1]
    _check(node, steps, units)
    gives_all = node.outputs[0] in node.context.readers
    settings = _nonlinearity(node, directions)
    layer = getattr(layers, node.operator)(units, gives_all, directions == 2, **settings)
    weights = _weights(node, directions)
    if [weight.shape for weight in node_on(layer, x.shape).weights] != [
        array.shape for array in weights
    ]:
        raise ShapeError(f"its weights do not fit {units} units and a sample of shape {x.shape}")

    backwards = range(steps)[::-1] if direction == "reverse" else range(steps)
    y = node.weighted(layer, weights)(taken(x, 0, backwards).arranged((0, 1)))
    if gives_all:
        states = taken(Flow.of(y, (0, 1)), 0, backwards).viewed(steps, directions, units)
        ends = [backwards[-1], 0][:directions]
        last = joined([taken(taken(states, 0, [t]), 1, [at]) for at, t in enumerate(ends)], 1)
    else:
        states = last = Flow.of(y, (0,))  # Nothing reads the first output.
    last = last.viewed(directions, units)
    return [states, last] if batch_first else [Displaced(states, 2), Displaced(last, 1)]


def _check(node: Node, steps: int, units: int) -> None:
    node.require(hidden_size=units, input_forget=0)
    node.ignore("output_sequence")  # Before opset 7.
    for name, needed in _CELLS[node.operator].attributes.items():
        if node.attribute(name, 0) != needed:
            raise UnsupportedError(f"{name}={node.attribute(name, 0)}")

    def holds_only(index: int, value: int) -> bool:
        return node.operand(index) is None or (
            not isinstance(node.operand(index), Flow)
            and all((array == value).all() for _, array in node.trial_arrays(index))
        )

    if not holds_only(4, steps):
        raise UnsupportedError("sequences of different lengths")
    for index, name in _ZERO_INPUTS.items():
        if not holds_only(index, 0):
            raise UnsupportedError(f"{name} other than zeros")


def _nonlinearity(node: Node, directions: int) -> dict[str, str]:
    usual = _CELLS[node.operator].activations
    given = [name.decode().title() for name in node.attribute("activations", [])]
    if not given or given[: len(usual) * directions] == usual * directions:
        return {}
    if node.operator == "RNN" and given[:directions] == ["Relu"] * directions:
        return {"nonlinearity": "relu"}
    raise UnsupportedError(f"activations={given}")


def _weights(node: Node, directions: int) -> list[Array]:
    kernels, recurrent = node.constant(1), node.constant(2)
    zeros = np.zeros((directions, 2 * kernels.shape[1]), np.float32)
    biases = zeros if node.operand(3) is None else node.constant(3)
    gates = orders.inverse(_CELLS[node.operator].gates)
    return [
        _regrouped(values, gates).T
        for kernel, hidden, bias in zip(kernels, recurrent, biases, strict=True)
        for values in (kernel, hidden, *np.split(bias, 2))
    ]


def _export(operator: str, writer: Writer, layer: Any, x: Value) -> Value:
    """With time first, since ONNX Runtime does not take layout=1."""
    cell, directions = _CELLS[operator], 2 if layer.bidirectional else 1
    arrays = [_regrouped(values.T, cell.gates) for values in layer.get_weights()]
    kernels, recurrent, *biases = (np.stack(arrays[at::4]) for at in range(4))
    attributes: dict[str, Any] = {"hidden_size": layer.units, **cell.attributes}
    if layer.bidirectional:
        attributes["direction"] = "bidirectional"
    if getattr(layer, "nonlinearity", "") == "relu":
        attributes["activations"] = ["Relu"] * directions
    name = writer.node(
        operator,
        writer.node("Transpose", x.name, perm=[x.axis(0), 0, x.axis(1)]),
        *map(writer.weight, ("weight", "hidden", "bias"), (kernels, recurrent, np.hstack(biases))),
        **attributes,
    )
    if not layer.return_sequences:
        writer.nodes[-1].output.insert(0, "")  # The last states are its second output.
    name = writer.node(
        "Transpose", name, perm=[2, 0, 1, 3] if layer.return_sequences else [1, 0, 2]
    )
    shape = writer.output_shape
    return Value(writer.reshape(name, shape), shape, orders.last(len(shape)))


for _operator in _CELLS:
    exports(_operator)(functools.partial(_export, _operator))
