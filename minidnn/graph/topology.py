"""A network's structure: its layers, the order of their uses, and every shape."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from minidnn import arguments
from minidnn.buffers import Shape
from minidnn.errors import ArgumentError, ShapeError
from minidnn.layers.activation import _Activation
from minidnn.layers.base import Home, Layer, Tensor, Weight, WeightStore, upstream
from minidnn.layers.conv import _Linear

DATA_FORMATS = ("channels_last", "channels_first")


def channels_last(shape: Shape, data_format: str) -> Shape:
    return (*shape[1:], shape[0]) if data_format == "channels_first" else shape


def default_data_format(start: Tensor) -> str:
    """That of the network that a graph is cut from, if there is one."""
    root = upstream([start])[0]
    return root._data_format or root._read_as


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
    """Checks a graph and makes its own tensors. Until `claim`, it changes no layer it was given.

    Layers that are already built are copied; `sources` maps each copy to its original.
    """

    def __init__(
        self, inputs: Sequence[Tensor], outputs: Sequence[Tensor], data_format: str
    ) -> None:
        self.data_format = data_format
        uses = _uses_between(inputs, outputs)
        originals = list(dict.fromkeys(layer for layer, _ in uses))
        twins = _twins(originals, copy_all=False)
        self.sources = {twin: layer for layer, twin in twins.items() if twin is not layer}
        self.layers = list(twins.values())
        self.names = self._unique_names()

        self.inputs = [self._own_input(tensor) for tensor in inputs]
        self.nodes: list[Tensor] = []
        starts = {tensor._origin: tensor for tensor in self.inputs}
        made: dict[Tensor, Tensor] = {}

        def own(tensor: Tensor) -> Tensor:
            return starts.get(tensor._origin) or made[tensor]

        for layer, tensor in uses:
            made[tensor] = self._own_node(tensor, twins[layer], list(map(own, tensor._given)))
            self.nodes.append(made[tensor])
        self.outputs = list(map(own, outputs))
        self.weights = self._collect_weights()

    def claim(self, store: WeightStore) -> None:
        """Name the layers, and make them this network's alone."""
        for node in self.nodes:
            layer = node._layer
            if layer is not None and layer._home is None:
                layer.name = self.names[layer]
                layer._home = Home(store, node)

    def outer_shape(self, tensor: Tensor) -> Shape:
        """The shape of an input or output as the user sees it."""
        shape = tensor.shape
        return (shape[-1], *shape[:-1]) if self.data_format == "channels_first" else shape

    def blueprint(self, copy: bool) -> Blueprint:
        values = {tensor: index for index, tensor in enumerate((*self.inputs, *self.nodes))}
        numbers: dict[Layer | None, int] = {layer: at for at, layer in enumerate(self.layers)}
        return Blueprint(
            list(_twins(self.layers, copy_all=True).values()) if copy else self.layers,
            [tensor.shape for tensor in self.inputs],
            [(numbers[node._layer], [values[read] for read in node._given]) for node in self.nodes],
            [values[tensor] for tensor in self.outputs],
        )

    def default_initializer(self, layer: Layer) -> str:
        """Chosen by the activation that the layer's output reaches first."""
        reached = {node for node in self.nodes if node._layer is layer}
        for node in self.nodes:
            if reached.intersection(node._given) and not isinstance(node._layer, _Linear):
                if isinstance(node._layer, _Activation):
                    return node._layer._initializer
                reached.add(node)
        return _Activation._initializer

    def _own_input(self, given: Tensor) -> Tensor:
        if given._data_format is not None:  # A network's own tensor, so channels are last.
            shape = given.shape
        elif given._layer is None:
            shape = channels_last(given.shape, self.data_format)
        else:  # The middle of a description, whose shape depends on the layout of its inputs.
            roots = [tensor for tensor in upstream([given]) if tensor._layer is None]
            shape = Topology(roots, [given], self.data_format).outputs[0].shape
        arguments.check_size("Input", "a sample", shape)
        return self._standing_for(given, Tensor(None, (), shape))

    def _own_node(self, given: Tensor, layer: Layer, reads: list[Tensor]) -> Tensor:
        try:
            operands = layer._operands(reads, earlier=self.nodes)
            node = Tensor(layer, reads, layer._infer([operand.shape for operand in operands]))
        except ShapeError as error:
            if layer.name is not None:
                raise
            named = str(error).replace(layer._label, self._label(layer), 1)
            raise type(error)(named) from None
        node._inputs = tuple(operands)
        return self._standing_for(given, node)

    def _standing_for(self, given: Tensor, tensor: Tensor) -> Tensor:
        tensor._origin, tensor._data_format = given._origin, self.data_format
        tensor.name = given.name
        return tensor

    def _label(self, layer: Layer) -> str:
        return f"{type(layer).__name__} {self.names[layer]!r}"

    def _unique_names(self) -> dict[Layer, str]:
        """Names given here come first, then those that copies bring, then generated ones."""
        given = [layer for layer in self.layers if layer not in self.sources]
        for name, count in Counter(layer.name for layer in given if layer.name).items():
            if count > 1:
                raise ArgumentError(f"{count} layers are named {name!r}: names must be unique")
        owners: dict[str, Layer] = {}
        for layer in (*given, *self.sources):
            if layer.name:
                owners.setdefault(layer.name, layer)

        tried: Counter[str] = Counter()
        for layer in self.layers:
            name = layer.name or _snake_case(type(layer).__name__)
            stem = re.sub(r"_\d+$", "", name)
            while owners.setdefault(name, layer) is not layer:
                tried[stem] += 1
                name = f"{stem}_{tried[stem] + 1}"
        return {layer: name for name, layer in owners.items()}

    def _collect_weights(self) -> dict[Layer, list[Weight]]:
        weights: dict[Layer, list[Weight]] = {}
        for layer, source in self.sources.items():
            if source._home is not None:
                weights[layer] = _weights_for(source.output)
        for node in self.nodes:
            assert node._layer is not None
            label, needed = self._label(node._layer), _weights_for(node)
            for weight in needed:
                arguments.check_size(label, f"the {weight.name}", weight.shape)
            held = [weight.shape for weight in weights.setdefault(node._layer, needed)]
            if held != [weight.shape for weight in needed]:
                raise ShapeError(
                    f"{label} has weights of shapes {held} from an earlier use, but its input "
                    f"of shape {node._given[0].shape} needs {[weight.shape for weight in needed]}"
                )
        return {layer: weights[layer] for layer in self.layers}


def _uses_between(
    inputs: Sequence[Tensor], outputs: Sequence[Tensor]
) -> list[tuple[Layer, Tensor]]:
    """Each use of a layer, with its result, in an order that can run."""
    starts = {tensor._origin for tensor in inputs}
    if len(starts) < len(inputs):
        raise ShapeError("Graph: the same input is listed twice")
    reached = upstream(outputs, until=lambda tensor: tensor._origin in starts)
    inner = [tensor for tensor in reached if tensor._origin not in starts]
    for tensor in inner:
        if tensor._layer is None:
            reader = next((use._layer for use in inner if tensor in use._given), None)
            raise ShapeError(
                f"Graph is disconnected: {reader._label if reader else 'an output'} needs "
                f"{_describe(tensor)}, which is not among the graph's inputs"
            )
    origins = {tensor._origin for tensor in reached}
    for index, tensor in enumerate(inputs):
        if tensor._origin not in origins:
            raise ShapeError(
                f"Graph is disconnected: input {index}, {_describe(tensor)}, reaches no output"
            )
    return [(tensor._layer, tensor) for tensor in inner if tensor._layer is not None]


def _describe(tensor: Tensor) -> str:
    if tensor._layer is not None:
        return f"the output of {tensor._layer._label}"
    return f"{f'Input {tensor.name!r}' if tensor.name else 'an Input'} of shape {tensor.shape}"


def _twins(layers: Sequence[Layer], copy_all: bool) -> dict[Layer, Layer]:
    """Each layer, or an unbuilt copy if it or its pool is built. Unpooling follows its pool."""

    def must_copy(layer: Layer) -> bool:
        return copy_all or any(item and item._home for item in (layer, layer._pool_to_undo))

    twins = {layer: layer._unbuilt_copy() if must_copy(layer) else layer for layer in layers}
    for twin in twins.values():
        pool = twin._pool_to_undo
        if pool is not None:
            vars(twin)["pool"] = twins.get(pool, pool)
    return twins


def _weights_for(node: Tensor) -> list[Weight]:
    assert node._layer is not None
    return node._layer._weights(*(read.shape for read in node._inputs))


def _snake_case(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z](?!U))|(?<=[A-Z0-9])(?=[A-Z][a-z])", "_", name).lower()
