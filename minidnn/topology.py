"""A network's structure: its layers, the order of their uses, and every shape."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

from minidnn import arguments
from minidnn.buffers import Shape
from minidnn.errors import ArgumentError, ShapeError
from minidnn.layers.activation import _Activation
from minidnn.layers.base import Layer, Tensor, Weight
from minidnn.layers.conv import _Linear
from minidnn.layers.unpooling import _MaxUnpool

DATA_FORMATS = ("channels_last", "channels_first")


def channels_last(shape: Shape, data_format: str) -> Shape:
    return (*shape[1:], shape[0]) if data_format == "channels_first" else shape


class Blueprint(NamedTuple):
    """A structure with no weights. Values are numbered: the inputs first, then each use."""

    layers: list[Layer]
    input_shapes: list[Shape]  # Channels last.
    uses: list[tuple[int, list[int]]]  # (index of the layer, the values that it reads)
    outputs: list[int]

    def apply(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        values = list(inputs)
        for layer, reads in self.uses:
            values.append(self.layers[layer]([values[index] for index in reads]))
        return [values[index] for index in self.outputs]


class Topology:
    """Checks a graph and makes its own tensors. It changes no layer that it was given.

    Layers that are already built are copied; `sources` maps each copy to its original.
    """

    def __init__(
        self, inputs: Sequence[Tensor], outputs: Sequence[Tensor], data_format: str
    ) -> None:
        self.data_format = data_format
        self.inputs = [self._own_input(tensor) for tensor in inputs]
        own = {tensor._origin: tensor for tensor in self.inputs}
        if len(own) < len(inputs):
            raise ShapeError("Graph: the same input is listed twice")
        self._starts = set(own)

        order = self._sorted(outputs, lambda tensor: tensor._inputs)
        self._check_inputs_are_used(order, outputs)
        originals = list(dict.fromkeys(tensor._layer for tensor in order if tensor._layer))
        twins = unbuilt_copies(originals, only_built=True)
        self.sources = {twin: layer for layer, twin in twins.items() if twin is not layer}
        self.layers = list(twins.values())
        self.names = self._unique_names()

        # An unpooling layer must run after every use of its pool that does not depend on it.
        self.nodes: list[Tensor] = []
        made: dict[Tensor, Tensor] = {}

        def own_tensor(tensor: Tensor) -> Tensor:
            return own[tensor._origin] if tensor._origin in self._starts else made[tensor]

        pools = {tensor: self._pools_for(tensor, order) for tensor in order}
        for tensor in self._sorted(outputs, lambda tensor: (*tensor._inputs, *pools[tensor])):
            assert tensor._layer is not None
            reads = [own_tensor(read) for read in self._given_inputs(tensor)]
            if pools[tensor]:
                reads += _pool_tensors(reads[0], [made[pool] for pool in pools[tensor]])
            made[tensor] = self._own_node(tensor, twins[tensor._layer], reads)
        self.outputs = [own_tensor(tensor) for tensor in outputs]
        self.weights = self._collect_weights()

    def outer_shape(self, tensor: Tensor) -> Shape:
        """The shape of an input or output as the user sees it."""
        shape = tensor.shape
        return (shape[-1], *shape[:-1]) if self.data_format == "channels_first" else shape

    def blueprint(self, copy: bool) -> Blueprint:
        values = {tensor: index for index, tensor in enumerate((*self.inputs, *self.nodes))}
        numbers: dict[Layer | None, int] = {layer: at for at, layer in enumerate(self.layers)}
        uses = [
            (numbers[node._layer], [values[read] for read in self._given_inputs(node)])
            for node in self.nodes
        ]
        return Blueprint(
            list(unbuilt_copies(self.layers).values()) if copy else self.layers,
            [tensor.shape for tensor in self.inputs],
            uses,
            [values[tensor] for tensor in self.outputs],
        )

    def default_initializer(self, layer: Layer) -> str:
        """Chosen by the activation that the layer's output reaches first."""
        reached = {node for node in self.nodes if node._layer is layer}
        for node in self.nodes:
            if reached.intersection(node._inputs) and not isinstance(node._layer, _Linear):
                if isinstance(node._layer, _Activation):
                    return node._layer._initializer
                reached.add(node)
        return _Activation._initializer

    def _own_input(self, given: Tensor) -> Tensor:
        shape = given.shape
        if given._layer is None and given._data_format is None:
            shape = channels_last(shape, self.data_format)
        arguments.check_size("Input", "a sample", shape)
        return self._own(given, Tensor(None, (), shape))

    def _own_node(self, given: Tensor, layer: Layer, reads: list[Tensor]) -> Tensor:
        try:
            shape = layer._infer([read.shape for read in reads])
        except ShapeError as error:
            if layer.name is not None:
                raise
            named = str(error).replace(layer._label, f"{layer._label} {self.names[layer]!r}", 1)
            raise type(error)(named) from None
        self.nodes.append(self._own(given, Tensor(layer, reads, shape)))
        return self.nodes[-1]

    def _own(self, given: Tensor, tensor: Tensor) -> Tensor:
        tensor._origin, tensor._data_format = given._origin, self.data_format
        return tensor

    @staticmethod
    def _given_inputs(tensor: Tensor) -> Sequence[Tensor]:
        built_unpool = isinstance(tensor._layer, _MaxUnpool) and tensor._data_format is not None
        return tensor._inputs[:1] if built_unpool else tensor._inputs

    def _sorted(
        self, outputs: Sequence[Tensor], needs: Callable[[Tensor], Sequence[Tensor]]
    ) -> list[Tensor]:
        """The uses of layers behind `outputs`, oldest first as far as `needs` allows."""
        found = self._depth_first(outputs, needs)
        return self._depth_first(sorted(found, key=lambda tensor: tensor._serial), needs)

    def _depth_first(
        self, roots: Sequence[Tensor], needs: Callable[[Tensor], Sequence[Tensor]]
    ) -> list[Tensor]:
        done: dict[Tensor, None] = {}
        path: dict[Tensor, None] = {}
        pending = [(root, False) for root in reversed(roots)]
        while pending:
            tensor, expanded = pending.pop()
            if expanded:
                done[path.popitem()[0]] = None
            elif tensor in path:
                cycle = [*list(path)[list(path).index(tensor) :], tensor]
                names = " -> ".join(node._layer._label for node in reversed(cycle) if node._layer)
                raise ShapeError(f"Graph: the layers form a cycle: {names}")
            elif tensor not in done and tensor._origin not in self._starts:
                if tensor._layer is None:
                    reader = next((node._layer for node in reversed(path)), None)
                    raise ShapeError(
                        f"Graph is disconnected: {reader._label if reader else 'an output'} needs "
                        f"an Input of shape {tensor.shape} that is not among the graph's inputs"
                    )
                path[tensor] = None
                pending += [(tensor, True), *((read, False) for read in reversed(needs(tensor)))]
        return list(done)

    def _check_inputs_are_used(self, order: list[Tensor], outputs: Sequence[Tensor]) -> None:
        used = {read._origin for tensor in order for read in tensor._inputs}
        used.update(tensor._origin for tensor in outputs)
        for index, tensor in enumerate(self.inputs):
            if tensor._origin not in used:
                raise ShapeError(
                    f"Graph is disconnected: input {index}, of shape {self.outer_shape(tensor)}, "
                    "reaches no output"
                )

    def _pools_for(self, tensor: Tensor, order: list[Tensor]) -> list[Tensor]:
        """The uses of its pool that an unpooling layer may mean, the nearest last."""
        layer = tensor._layer
        if not isinstance(layer, _MaxUnpool):
            return []
        if len(self._given_inputs(tensor)) != 1:
            raise ShapeError(f"{layer._label}: expected 1 input, got {len(tensor._inputs)}")
        before = self._sorted(tensor._inputs[:1], lambda node: node._inputs)
        uses = [node for node in before if node._layer is layer.pool]
        uses = uses or [node for node in order if node._layer is layer.pool][:1]
        if not uses:
            raise ShapeError(
                f"{layer._label}: its pool, {layer.pool._label}, is not in the network"
            )
        return uses

    def _unique_names(self) -> dict[Layer, str]:
        chosen = [layer for layer in self.layers if layer.name and not layer._named_by_network]
        fresh = Counter(layer.name for layer in chosen if layer not in self.sources)
        for name, count in fresh.items():
            if count > 1:
                raise ArgumentError(f"{count} layers are named {name!r}: names must be unique")

        # Names given here come first, then those that copies bring, then generated ones.
        names: dict[Layer, str] = {}
        taken: set[str] = set()
        ranked = sorted(chosen, key=lambda layer: layer in self.sources)
        for layer in (*ranked, *(layer for layer in self.layers if layer.name), *self.layers):
            if layer not in names:
                stem = name = layer.name or _snake_case(type(layer).__name__)
                number = 1
                while name in taken:
                    number += 1
                    name = f"{stem}_{number}"
                names[layer] = name
                taken.add(name)
        return names

    def _collect_weights(self) -> dict[Layer, list[Weight]]:
        weights: dict[Layer, list[Weight]] = {}
        for node in self.nodes:
            assert node._layer is not None
            needed = node._layer._weights(*(read.shape for read in node._inputs))
            for weight in needed:
                arguments.check_size(node._layer._label, f"the {weight.name}", weight.shape)
            shapes = [weight.shape for weight in weights.setdefault(node._layer, needed)]
            if shapes != [weight.shape for weight in needed]:
                raise ShapeError(
                    f"{node._layer._label} is shared, but one use needs weights of shapes "
                    f"{shapes} and another {[weight.shape for weight in needed]}"
                )
        return {layer: weights[layer] for layer in self.layers}


def unbuilt_copies(layers: Sequence[Layer], only_built: bool = False) -> dict[Layer, Layer]:
    """Copies whose unpooling layers point at the copied pools."""

    def must_copy(layer: Layer) -> bool:
        pool_is_built = isinstance(layer, _MaxUnpool) and layer.pool._home is not None
        return not only_built or layer._home is not None or pool_is_built

    twins = {layer: layer._unbuilt_copy() if must_copy(layer) else layer for layer in layers}
    for twin in twins.values():
        if isinstance(twin, _MaxUnpool):
            vars(twin)["pool"] = twins.get(twin.pool, twin.pool)
    return twins


def _pool_tensors(x: Tensor, pools: list[Tensor]) -> list[Tensor]:
    pool = next((pool for pool in reversed(pools) if pool.shape == x.shape), pools[-1])
    return [pool._inputs[0], pool]


def _snake_case(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z](?!U))|(?<=[A-Z0-9])(?=[A-Z][a-z])", "_", name).lower()
