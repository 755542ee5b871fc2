"""A network's structure as Graphviz DOT."""

from __future__ import annotations

from minidnn.diagnostics.reports import parameter_count
from minidnn.model import engine_of
from minidnn.network import Network
from minidnn.plot.text import dot_string

_STYLE = (
    "graph [ranksep=0.25];",
    'node [shape=box, style="rounded,filled", fontname=Helvetica, fontsize=11, color="#7a869a"];',
    'edge [fontname=Helvetica, fontsize=9, color="#7a869a", arrowsize=0.7];',
)
_END_COLOUR, _WEIGHTS_COLOUR, _PLAIN_COLOUR = "#fdebd0", "#d6e6f7", "#f4f5f7"


def to_dot(net: Network) -> str:
    """The text of a graph with a box for each use of a layer. `dot -Tpng` draws it."""
    topology = engine_of(net).topology
    names = {tensor: f"n{at}" for at, tensor in enumerate((*topology.inputs, *topology.nodes))}
    lines = list(_STYLE)

    def box(name: str, colour: str, *text: str) -> None:
        lines.append(f'{name} [label={dot_string(*text)}, fillcolor="{colour}"];')

    def arrow(start: str, end: str, shape: tuple[int, ...]) -> None:
        lines.append(f'{start} -> {end} [label="  {"×".join(map(str, shape))}"];')

    for tensor in topology.inputs:
        box(names[tensor], _END_COLOUR, "input")
    for node in topology.nodes:
        layer = node.layer
        count = parameter_count(net, layer)
        kind = type(layer).__name__ + (f", {count:,} parameters" if count else "")
        box(names[node], _WEIGHTS_COLOUR if count else _PLAIN_COLOUR, layer.name or "", kind)
        for read in node.operands:
            arrow(names[read], names[node], read.shape)
    for at, tensor in enumerate(topology.outputs):
        box(f"output{at}", _END_COLOUR, "output")
        arrow(names[tensor], f"output{at}", tensor.shape)
    return "digraph network {\n" + "".join(f"  {line}\n" for line in lines) + "}\n"
