"""Values whose batch is not their first axis: ONNX's recurrent operators put time there.

Such a value is an ordinary flow, and a note of where the batch stands. Only the operators that
exporters put around a recurrent one may read it.
"""

from __future__ import annotations

import numpy as np

from minidnn.interop.onnx.flows import Flow, UnsupportedError
from minidnn.interop.onnx.nodes import Displaced, Node, Operand

# Their importers name axes only through `Node.axis`, and update `Node.batch_axis`.
_ANYWHERE = {
    *("Cast", "Concat", "Gather", "Reshape", "Shape", "Slice", "Split", "Squeeze", "Transpose"),
    *("Unsqueeze", "ReduceL2", "ReduceMax", "ReduceMean", "ReduceSum", "GRU", "LSTM", "RNN"),
    *("Dropout", "Elu", "LeakyRelu", "Relu", "Sigmoid", "Tanh"),
}
# Their constants line up with the last axes, and must stop short of the batch.
_BROADCASTING = {"Add", "Div", "LayerNormalization", "Mul", "Sub"}


def locate(node: Node) -> None:
    """Tell the node where its inputs have their batch."""
    values = [node.context.values[name] for name in node.inputs if name]
    displaced = [value for value in values if isinstance(value, Displaced)]
    if not displaced:
        return
    (x, node.batch_axis), constants = (
        displaced[0],
        [at for at in values if isinstance(at, np.ndarray)],
    )
    after = x.rank - node.batch_axis
    agree = not any(isinstance(value, Flow) for value in values) and all(
        (other.rank, axis) == (x.rank, node.batch_axis) for other, axis in displaced
    )
    takes_it = (
        node.operator in _ANYWHERE
        or (node.operator in _BROADCASTING and all(array.ndim <= after for array in constants))
        or (node.operator == "MatMul" and after > 0 and isinstance(values[1], np.ndarray))
    )
    if not (agree and takes_it):
        raise UnsupportedError(f"the batch on axis {node.batch_axis}")


def placed(node: Node, result: Operand) -> Operand:
    if isinstance(result, Flow) and node.batch_axis:
        return Displaced(result, node.batch_axis)
    return result
