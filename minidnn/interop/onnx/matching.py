"""Finds groups of nodes that are imported as a whole.

A pattern is matched backwards from its last node. The nodes before that one have been imported
already, or found unsupported, but nothing then reads them and they stay out of the network.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from minidnn.interop.onnx.flows import Flow
from minidnn.interop.onnx.import_elementwise import is_close
from minidnn.interop.onnx.nodes import Argmax, BatchDependent, Context, Node

# A pattern is (operator, *operands), a number, or a variable: a letter of VARIABLES, or any other
# for a constant. A match maps each variable to the name of a value, and each operator to the name
# of its node's output.
VARIABLES: dict[str, Any] = dict.fromkeys("xy", Flow) | dict.fromkeys("ij", Argmax)
VARIABLES |= dict.fromkeys("lmn", np.ndarray | BatchDependent)
Pattern = Any
ANY = None  # Matches whatever stands there.
Match = dict[str, str]
# Is given the last node, with the variables' values as its inputs in alphabetical order.
Rule = Callable[[Node, Match], Flow | None]


def fused(node: Node, rules: Iterable[tuple[Pattern, Rule]]) -> tuple[Flow, list[str]] | None:
    """The node's result if it ends a pattern, and the values that the pattern reads."""
    for pattern, rule in rules:
        for match in _matches(node.context, pattern, node.outputs[0], {}):
            reads = [match[variable] for variable in sorted(match) if len(variable) == 1]
            result = rule(Node(node.context, node.operator, reads, node.outputs), match)
            if result is not None:
                return result, reads
    return None


def _matches(context: Context, pattern: Pattern, name: str, match: Match) -> Iterator[Match]:
    value = context.values.get(name)
    if pattern is ANY:
        yield match
    elif isinstance(pattern, str):
        kind = VARIABLES.get(pattern, np.ndarray)
        if isinstance(value, kind) and match.get(pattern, name) == name:
            yield {**match, pattern: name}
    elif not isinstance(pattern, tuple):
        if (
            isinstance(value, np.ndarray)
            and value.shape in ((), (1,))
            and is_close(value.item(), pattern)
        ):
            yield match
    elif (node := context.producers.get(name)) and node.operator == pattern[0]:
        inputs = [read for read in node.inputs if read]
        commutes = node.operator in ("Add", "Mul")
        # Before opset 7, arithmetic has attributes that change how it broadcasts.
        if len(inputs) == len(pattern) - 1 and "broadcast" not in node.attributes:
            for names in (inputs, inputs[::-1]) if commutes else (inputs,):
                yield from _all_match(context, pattern[1:], names, {**match, node.operator: name})


def _all_match(
    context: Context, patterns: Sequence[Pattern], names: Sequence[str], match: Match
) -> Iterator[Match]:
    if not patterns:
        yield match
        return
    for extended in _matches(context, patterns[0], names[0], match):
        yield from _all_match(context, patterns[1:], names[1:], extended)
