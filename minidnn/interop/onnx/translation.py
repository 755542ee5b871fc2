"""Walks an ONNX graph, importing each node and noting all that cannot be imported."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import onnx

import minidnn.interop.onnx.recurrent
import minidnn.interop.onnx.resizing  # noqa: F401 (both register their importers)
from minidnn.errors import ModelFileError
from minidnn.graph.layer import Input
from minidnn.interop.onnx import (
    batch_axis,
    folding,
    import_norms,
    matching,
    orders,
    patterns,
    patterns_indexing,
)
from minidnn.interop.onnx.flows import Flow, UnsupportedError
from minidnn.interop.onnx.nodes import IMPORTERS, Context, Displaced, Node, Operand
from minidnn.interop.onnx.reading import DEFAULT_DOMAINS, Source, reads

# What importers, NumPy and the onnx package raise for a node that makes no sense.
MALFORMED = (
    ArithmeticError,
    AttributeError,
    LookupError,
    MemoryError,
    RuntimeError,
    TypeError,
    ValueError,
    onnx.checker.ValidationError,
    onnx.defs.SchemaError,
    onnx.shape_inference.InferenceError,
)
_RULES = import_norms.RULES + patterns.RULES + patterns_indexing.RULES
_CONSTANT_TYPES = {"value": None, "value_float": "f4", "value_floats": "f4"}
_CONSTANT_TYPES |= {"value_int": "i8", "value_ints": "i8"}


class Problem(NamedTuple):
    text: str
    node: str
    is_unsupported: bool  # Otherwise the node is malformed, or does not fit its input.


class Translation:
    def __init__(self, source: Source, context: Context) -> None:
        self.source = source
        self.context = context
        # For each value, what went wrong on the way to it, in order.
        self.problems: dict[str, dict[Problem, None]] = {}

    def run(self, graph: onnx.GraphProto, nodes: Sequence[onnx.NodeProto]) -> list[Flow]:
        outputs = [output.name for output in graph.output]
        with np.errstate(all="ignore"):
            self._walk(graph, nodes, outputs)
        problems = self._problems_of(outputs)
        for name in outputs:
            if isinstance(value := self.context.values.get(name), Displaced):
                operator = self.context.producers[name].operator
                text = f"{operator} with the batch on axis {value.batch_axis} of an output"
                problems[Problem(text, name, is_unsupported=True)] = None
        self._report(problems)
        return list(map(self._output, outputs))

    def _output(self, name: str) -> Flow:
        if isinstance(flow := self.context.values.get(name), Flow):
            return flow
        raise self.source.error(
            f"the output {name!r} is not an array of floats computed from the input"
        )

    def _walk(
        self, graph: onnx.GraphProto, nodes: Sequence[onnx.NodeProto], outputs: list[str]
    ) -> None:
        context, nodes = self.context, self.source.needed(nodes, outputs)
        context.values.update({item.name: self.source.array(item) for item in graph.initializer})
        for name in outputs:
            context.readers.setdefault(name, []).append("")
        for proto in nodes:
            for name in reads(proto):
                context.readers.setdefault(name, []).append(proto.op_type)
        for proto in nodes:
            self._import(proto)

    def _import(self, proto: onnx.NodeProto) -> None:
        context, operator = self.context, proto.op_type
        if proto.domain not in DEFAULT_DOMAINS:
            operator = f"{proto.domain}.{operator}"
        node = Node(context, operator, list(proto.input), list(proto.output))
        label = proto.name or node.outputs[0]
        for name in filter(None, node.inputs):
            if name not in context.values and name not in self.problems:
                raise self.source.error(f"node {label!r} reads {name!r}, which no node makes")
        context.producers.update(dict.fromkeys(node.outputs, node))

        results: list[Operand] = []
        problems = self._problems_of(node.inputs)
        try:
            node.attributes = {at.name: self.source.attribute(at) for at in proto.attribute}
            node.unread = set(node.attributes)
            if fused := matching.fused(node, _RULES):
                results, problems = [fused[0]], self._problems_of(fused[1])
            else:
                results = self._results(node, proto, problems)
        except ModelFileError:
            raise
        except UnsupportedError as error:
            text = f"{operator} with {error}" if error.args else operator
            problems[Problem(text, label, is_unsupported=True)] = None
        except MALFORMED as error:
            # After another problem, the node was tried on a stand-in, which proves nothing.
            if not problems:
                cause = f"it lacks {error}" if isinstance(error, KeyError) else error
                problems[Problem(f"{operator}: {cause}", label, is_unsupported=False)] = None

        context.values.update(
            zip(node.outputs, results or self._stand_ins(node, proto), strict=False)
        )
        for index, name in enumerate(node.outputs):
            self.problems[name] = problems
            if results and index >= len(results):
                extra = Problem(f"{operator} with output {index} in use", label, True)
                self.problems[name] = {**problems, extra: None}
        if not context.learned.isdisjoint(node.inputs):
            context.learned.update(filter(None, node.outputs))

    def _results(
        self, node: Node, proto: onnx.NodeProto, problems: dict[Problem, None]
    ) -> list[Operand]:
        values, operator = self.context.values, node.operator
        if operator == "Constant" and node.unread <= _CONSTANT_TYPES.keys():
            ((name, value),) = node.attributes.items()
            return [np.asarray(value, _CONSTANT_TYPES[name])]
        if operator == "Identity":
            return [values[node.inputs[0]]]
        if operator == "If":
            return self._branch(node, problems)
        if folding.can_fold(node):
            return folding.fold(node, proto)
        if operator not in IMPORTERS:
            raise UnsupportedError
        batch_axis.locate(node)
        result = IMPORTERS[operator](node)
        if node.unread:
            raise UnsupportedError(f"the attribute {', '.join(sorted(node.unread))}")
        results = result if isinstance(result, list) else [result]
        for flow in results:
            if isinstance(flow, Flow):
                _ = flow.tensor.shape  # Inferred now, so that an error names this node.
        return [batch_axis.placed(node, result) for result in results]

    def _branch(self, node: Node, problems: dict[Problem, None]) -> list[Operand]:
        """PyTorch writes an If around an axis that it squeezes, and shapes decide it."""
        branch = node.attributes["then_branch" if node.constant(0).item() else "else_branch"]
        outputs = [output.name for output in branch.output]
        self._walk(branch, branch.node, outputs)
        problems.update(self._problems_of(outputs))
        return [self.context.values[name] for name in outputs]

    def _stand_ins(self, node: Node, proto: onnx.NodeProto) -> list[Operand]:
        """Values for a refused node's outputs, so that the nodes after it can be checked too."""
        inputs = (self.context.values.get(name) for name in node.inputs)
        guess = next((value for value in inputs if isinstance(value, Flow)), None)
        if guess is None:
            return []
        stand_ins: list[Operand] = [guess] * len(node.outputs)
        with contextlib.suppress(*MALFORMED):
            for index, shape in enumerate(folding.output_shapes(node, proto)):
                if shape and shape[0] == self.context.batches[0]:
                    stand_ins[index] = Flow.of(Input(shape[1:]), orders.last(len(shape) - 1))
        return stand_ins

    def _problems_of(self, names: Iterable[str]) -> dict[Problem, None]:
        return {problem: None for name in names if name for problem in self.problems.get(name, ())}

    def _report(self, problems: Iterable[Problem]) -> None:
        places: dict[tuple[bool, str], list[str]] = {}
        for problem in problems:
            places.setdefault((problem.is_unsupported, problem.text), []).append(problem.node)
        parts = []
        for wanted, heading in ((True, "unsupported operators"), (False, "nodes that cannot run")):
            items = [
                f"{text} (node {nodes[0]!r}{f' and {len(nodes) - 1} more' if nodes[1:] else ''})"
                for (is_unsupported, text), nodes in places.items()
                if is_unsupported == wanted
            ]
            parts += [f"{heading}: {'; '.join(items)}"] if items else []
        if parts:
            raise self.source.error(". And ".join(parts))
