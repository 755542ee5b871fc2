"""A network's structure: its layers, the order of their uses, and every shape."""

from __future__ import annotations

import functools
import itertools
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple, cast

from minidnn import arguments
from minidnn.buffers import Shape
from minidnn.errors import ArgumentError, ShapeError
from minidnn.graph.layer import (
    Layer,
    Part,
    Slot,
    Tensor,
    Weight,
    WeightStore,
    is_built,
    label,
    operands_of,
    pool_to_undo,
    upstream,
)
from minidnn.graph.node import Node, settle

DATA_FORMATS = ("channels_last", "channels_first")


def channels_last(shape: Shape, data_format: str) -> Shape:
    return (*shape[1:], shape[0]) if data_format == "channels_first" else shape


def default_data_format(start: Tensor) -> str:
    """That of the network that a graph is cut from, if there is one."""
    root = upstream([start])[0]
    return root.data_format or root._read_as


class Blueprint(NamedTuple):
    """A structure with no weights. Values are numbered: the inputs first, then each use."""

    layers: list[Layer]
    input_shapes: list[Shape]  # Channels last.
    uses: list[tuple[int, list[int]]]  # (index of the layer, the values that it reads)
    outputs: list[int]
    parts: Sequence[Part] = ()

    def starts(self, data_format: str) -> list[Tensor]:
        """New inputs to `apply` it to."""
        return [Tensor(None, (), shape, data_format) for shape in self.input_shapes]

    def apply(
        self, inputs: Sequence[Tensor], nesting: Literal["copied", "shared"] | None = None
    ) -> list[Tensor]:
        values = list(inputs)
        for layer, reads in self.uses:
            values.append(self.layers[layer]([values[index] for index in reads]))
            values[-1].nesting = nesting
        for name, *ends in self.parts:
            last = max(ends[1])
            if last >= len(inputs):  # Or it has no layers.
                origins = (tuple(values[index].origin for index in end) for end in ends)
                values[last].parts += (Part(name, *origins),)
        return [values[index] for index in self.outputs]


def traced(inputs: Sequence[Tensor], output: Tensor) -> Blueprint:
    """What leads from `inputs` to `output`, with copies of the layers and no look at any shape."""
    made = [(tensor.layer, tensor) for tensor in upstream([output]) if tensor.layer is not None]
    twins = _twins(list(dict.fromkeys(layer for layer, _ in made)), copy_all=True)
    layers = {layer: at for at, layer in enumerate(twins)}
    values = {tensor: at for at, tensor in enumerate((*inputs, *(tensor for _, tensor in made)))}
    uses = [(layers[layer], [values[read] for read in tensor.inputs]) for layer, tensor in made]
    return Blueprint(list(twins.values()), [], uses, [values[output]])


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
        # The copies that came with a nested network, and those of them that share its weights.
        self.nested = {twins[layer] for layer, tensor in uses if tensor.nesting}
        self.shared = {twins[layer] for layer, tensor in uses if tensor.nesting == "shared"}

        self._given_inputs = list(inputs)
        self.inputs = [self._own_input(tensor) for tensor in inputs]
        self.nodes: list[Node] = []
        starts = {tensor.origin: tensor for tensor in self.inputs}
        made: dict[Tensor, Node] = {}

        def own(tensor: Tensor) -> Tensor:
            return starts.get(tensor.origin) or made[tensor]

        for layer, tensor in uses:
            made[tensor] = self._own_node(tensor, twins[layer], list(map(own, tensor.inputs)))
            self.nodes.append(made[tensor])
        self.outputs = list(map(own, outputs))
        self.weights = self._collect_weights()
        self.parts = self._whole_parts()

    def claim(self, store: WeightStore, slots: Mapping[Layer, list[Slot]]) -> None:
        """Name the layers, make them this network's alone, and let go of what it was made from."""
        for node in self.nodes:
            settle(node, self.names[node.layer], store, slots[node.layer])
        for tensor in self._given_inputs:
            tensor._read_as = self.data_format
        self._given_inputs, self.sources = [], {}

    def label(self, layer: Layer) -> str:
        return f"{type(layer).__name__} {self.names[layer]!r}"

    @functools.cached_property
    def readers(self) -> dict[Tensor, list[Node]]:
        """The nodes that read each tensor, in order."""
        readers: dict[Tensor, list[Node]] = {tensor: [] for tensor in (*self.inputs, *self.nodes)}
        for node in self.nodes:
            for operand in dict.fromkeys(node.operands):
                readers[operand].append(node)
        return readers

    def outer_shape(self, tensor: Tensor) -> Shape:
        """The shape of an input or output as the user sees it."""
        shape = tensor.shape
        return (shape[-1], *shape[:-1]) if self.data_format == "channels_first" else shape

    def blueprint(self, copy: bool) -> Blueprint:
        values = {tensor: index for index, tensor in enumerate((*self.inputs, *self.nodes))}
        numbers = {layer: at for at, layer in enumerate(self.layers)}
        return Blueprint(
            list(_twins(self.layers, copy_all=True).values()) if copy else self.layers,
            [tensor.shape for tensor in self.inputs],
            [(numbers[node.layer], [values[read] for read in node.inputs]) for node in self.nodes],
            [values[tensor] for tensor in self.outputs],
            list(self.parts.values()),
        )

    def cut(self, part: Part) -> Blueprint:
        """The structure of one part, with this topology's own layers."""
        values = [*self.inputs, *self.nodes]
        inputs, outputs = ([values[at] for at in end] for end in (part.inputs, part.outputs))
        inner = Topology(inputs, outputs, self.data_format)
        parts = [other for other in inner.parts.values() if other.name != part.name]
        layers = [inner.sources[layer] for layer in inner.layers]
        return inner.blueprint(copy=False)._replace(layers=layers, parts=parts)

    def _own_input(self, given: Tensor) -> Tensor:
        if given.data_format is not None:  # A network's own tensor, so channels are last.
            shape = given.shape
        elif given.layer is None:
            shape = channels_last(given.shape, self.data_format)
        else:  # The middle of a description, whose shape depends on the layout of its inputs.
            roots = [tensor for tensor in upstream([given]) if tensor.layer is None]
            shape = Topology(roots, [given], self.data_format).outputs[0].shape
        arguments.check_size("Input", "a sample", shape)
        return Tensor(None, (), shape, self.data_format, like=given)

    def _own_node(self, given: Tensor, layer: Layer, reads: list[Tensor]) -> Node:
        try:
            return Node(layer, operands_of(layer, reads, self.nodes), given, self.data_format)
        except ShapeError as error:
            if layer.name is not None:
                raise
            raise type(error)(str(error).replace(label(layer), self.label(layer), 1)) from None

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

    def _whole_parts(self) -> dict[str, Part]:
        """The first use of each named network that lies wholly here. A taken name gets a number."""
        numbers = {tensor.origin: at for at, tensor in enumerate((*self.inputs, *self.nodes))}
        parts: dict[str, Part] = {}
        seen, taken = set(), set(self.names.values())
        for node in self.nodes:
            for stem, *ends in node.parts:
                if (stem, node.layer) in seen or not numbers.keys() >= {*ends[0], *ends[1]}:
                    continue
                names = (f"{stem}_{count}" if count > 1 else stem for count in itertools.count(1))
                name = next(name for name in names if name not in taken)
                parts[name] = Part(name, *(tuple(numbers[at] for at in end) for end in ends))
                seen.add((stem, node.layer))
                taken.add(name)
        return parts

    def _collect_weights(self) -> dict[Layer, list[Weight]]:
        weights: dict[Layer, list[Weight]] = {}
        for layer, source in self.sources.items():
            if is_built(source):
                weights[layer] = cast(Node, source.output).weights
        for node in self.nodes:
            owner, needed = self.label(node.layer), node.weights
            for weight in needed:
                arguments.check_size(owner, f"the {weight.name}", weight.shape)
            held = [weight.shape for weight in weights.setdefault(node.layer, needed)]
            if held != [weight.shape for weight in needed]:
                raise ShapeError(
                    f"{owner} has weights of shapes {held} from an earlier use, but its input "
                    f"of shape {node.inputs[0].shape} needs {[weight.shape for weight in needed]}"
                )
        return {layer: weights[layer] for layer in self.layers}


def _uses_between(
    inputs: Sequence[Tensor], outputs: Sequence[Tensor]
) -> list[tuple[Layer, Tensor]]:
    """Each use of a layer, with its result, in an order that can run."""
    starts = {tensor.origin for tensor in inputs}
    if len(starts) < len(inputs):
        raise ShapeError("Graph: the same input is listed twice")
    reached = upstream(outputs, until=lambda tensor: tensor.origin in starts)
    inner = [tensor for tensor in reached if tensor.origin not in starts]
    for tensor in inner:
        if tensor.layer is None:
            reader = next((use.layer for use in inner if tensor in use.inputs), None)
            raise ShapeError(
                f"Graph is disconnected: {label(reader) if reader else 'an output'} needs "
                f"{_describe(tensor)}, which is not among the graph's inputs"
            )
    origins = {tensor.origin for tensor in reached}
    for index, tensor in enumerate(inputs):
        if tensor.origin not in origins:
            raise ShapeError(
                f"Graph is disconnected: input {index}, {_describe(tensor)}, reaches no output"
            )
    return [(tensor.layer, tensor) for tensor in inner if tensor.layer is not None]


def _describe(tensor: Tensor) -> str:
    if tensor.layer is not None:
        return f"the output of {label(tensor.layer)}"
    return f"{f'Input {tensor.name!r}' if tensor.name else 'an Input'} of shape {tensor.shape}"


def _twins(layers: Sequence[Layer], copy_all: bool) -> dict[Layer, Layer]:
    """Each layer, or an unbuilt copy if it or its pool is built. Unpooling follows its pool."""

    def must_copy(layer: Layer) -> bool:
        return copy_all or any(item and is_built(item) for item in (layer, pool_to_undo(layer)))

    twins = {layer: _unbuilt_copy(layer) if must_copy(layer) else layer for layer in layers}
    for twin in twins.values():
        pool = pool_to_undo(twin)
        if pool is not None:
            vars(twin)["pool"] = twins.get(pool, pool)
    return twins


def _unbuilt_copy(layer: Layer) -> Layer:
    twin = object.__new__(type(layer))
    vars(twin).update(vars(layer), _home=None, _known={})
    return twin


def _snake_case(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z](?!U))|(?<=[A-Z0-9])(?=[A-Z][a-z])", "_", name).lower()
