"""Computes the nodes that read no samples: shape arithmetic, and work on weights.

Whatever depends on the batch size is computed for two trial sizes, so that an importer can tell
the batch axis from a constant.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
import onnx

from minidnn.arguments import MAX_ELEMENTS
from minidnn.buffers import Array, Shape
from minidnn.interop.onnx.flows import Flow, UnsupportedError
from minidnn.interop.onnx.nodes import BatchDependent, Node, Operand
from minidnn.interop.onnx.reading import widened

# Pure functions whose cost is about the size of their result.
FOLDED = {
    *("Abs", "Add", "Ceil", "Clip", "Div", "Exp", "Floor", "Log", "Max", "Min", "Mod", "Mul"),
    *("Neg", "Pow", "Reciprocal", "Round", "Sigmoid", "Softplus", "Sqrt", "Sub", "Tanh"),
    *("And", "Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Not", "Or", "Where"),
    *("Cast", "CastLike", "Concat", "ConstantOfShape", "Expand", "Flatten", "Gather", "Range"),
    *("Reshape", "Shape", "Size", "Slice", "Split", "Squeeze", "Tile", "Transpose", "Unsqueeze"),
    *("ReduceL2", "ReduceMax", "ReduceMean", "ReduceMin", "ReduceProd", "ReduceSum"),
}
MAX_SETTING_SIZE = 64  # A larger constant is data, which decides no shape.


def by_trial(arrays: Sequence[Array]) -> Array | BatchDependent:
    is_constant = all(np.array_equal(arrays[0], array) for array in arrays[1:])
    return arrays[0] if is_constant else BatchDependent(tuple(arrays))


def can_fold(node: Node) -> bool:
    return node.operator in FOLDED and _constants(node, 0).keys() == set(node.inputs) - {""}


def fold(node: Node, proto: onnx.NodeProto) -> list[Operand]:
    from onnx.reference import ReferenceEvaluator  # Slow to import, and most models need none.

    node.ignore(*node.attributes)
    varies = any(isinstance(node.context.values.get(name), BatchDependent) for name in node.inputs)
    # Given a bare node, the evaluator would ignore the opset.
    outputs = [onnx.helper.make_empty_tensor_value_info(name) for name in node.outputs]
    graph = onnx.helper.make_graph([proto], "fold", [], outputs)
    evaluator = ReferenceEvaluator(graph, opsets={"": node.context.opset})
    results = []
    for trial in range(2 if varies else 1):
        shapes = output_shapes(node, proto, trial)
        if any(math.prod(shape or ()) > MAX_ELEMENTS for shape in shapes):
            raise UnsupportedError(f"a constant of more than {MAX_ELEMENTS:,} elements")
        results.append(
            [widened(np.asarray(y)) for y in evaluator.run(None, _constants(node, trial))]
        )
    return list(map(by_trial, zip(*results, strict=True)))


def output_shapes(node: Node, proto: onnx.NodeProto, trial: int = 0) -> list[Shape | None]:
    """By ONNX's own shape inference, with the batch axis; None where it cannot tell."""
    context, constants = node.context, _constants(node, trial)
    types = {
        name: onnx.helper.make_tensor_type_proto(
            onnx.helper.np_dtype_to_tensor_dtype(array.dtype), array.shape
        )
        for name, array in constants.items()
    }
    for name in node.inputs:
        if isinstance(flow := context.values.get(name), Flow):
            shape = (context.batches[trial], *flow.shape)
            types[name] = onnx.helper.make_tensor_type_proto(onnx.TensorProto.FLOAT, shape)
    settings = {
        name: onnx.numpy_helper.from_array(array, name)
        for name, array in constants.items()
        if array.size <= MAX_SETTING_SIZE
    }
    schema = onnx.defs.get_schema(proto.op_type, context.opset)
    inferred = onnx.shape_inference.infer_node_outputs(schema, proto, types, settings)
    return [_known_shape(inferred.get(name)) for name in node.outputs]


def _known_shape(kind: onnx.TypeProto | None) -> Shape | None:
    if kind is None or not kind.tensor_type.HasField("shape"):
        return None
    sizes = kind.tensor_type.shape.dim
    return tuple(size.dim_value for size in sizes) if all(n.dim_value for n in sizes) else None


def _constants(node: Node, trial: int) -> dict[str, Array]:
    values = {name: node.context.values[name] for name in node.inputs if name}
    return {
        name: value.trials[trial] if isinstance(value, BatchDependent) else value
        for name, value in values.items()
        if isinstance(value, np.ndarray | BatchDependent)
    }
