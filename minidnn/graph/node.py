"""One use of a layer in a network: how every other module reads a graph."""

from __future__ import annotations

from collections.abc import Sequence

from minidnn.buffers import Buffer, Shape
from minidnn.graph.layer import Home, Layer, Slot, Tensor, Weight, WeightStore, infer, is_built
from minidnn.ir.tables import Connections
from minidnn.ir.tape import Tape


class Node(Tensor):
    """A layer applied to tensors of known shapes. It is read-only, and stands for the result."""

    _layer: Layer

    def __init__(
        self,
        layer: Layer,
        operands: Sequence[Tensor],
        like: Tensor | None = None,
        data_format: str | None = None,
    ) -> None:
        inputs = operands[: len(like.inputs)] if like else operands
        super().__init__(layer, inputs, infer(layer, operands), data_format, like)
        self._operands = tuple(operands)

    @property
    def layer(self) -> Layer:
        return self._layer

    @property
    def operands(self) -> tuple[Tensor, ...]:
        """All that it reads: its inputs, and for max unpooling its pool's input and output."""
        return self._operands

    @property
    def shapes(self) -> list[Shape]:
        """Of the operands."""
        return [operand.shape for operand in self._operands]

    @property
    def weights(self) -> list[Weight]:
        return self._layer._weights(*self.shapes)

    @property
    def tables(self) -> Connections | None:
        """Its connection tables, if the layer has windows."""
        return self._layer._tables(*self.shapes)

    def emit(self, tape: Tape, operands: Sequence[Buffer], weights: Sequence[Buffer]) -> Buffer:
        """Write its forward ops, and return the result."""
        return self._layer._emit(tape, operands, weights).reshape(tape.batch, *self.shape)


def node_on(layer: Layer, *shapes: Shape) -> Node:
    """A use of the layer outside any network, to ask what it would be on inputs of these shapes."""
    return Node(layer, [Tensor(None, (), shape) for shape in shapes])


def settle(node: Node, name: str, store: WeightStore, slots: list[Slot]) -> None:
    """Make the node's layer belong to its network, unless an earlier use has done so."""
    if not is_built(node.layer):
        node.layer.name = name
        vars(node.layer)["_home"] = Home(store, slots, node, node.shapes)
