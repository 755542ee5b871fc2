"""An ONNX node as its importer sees it: inputs with their values, and attributes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import numpy as np

from minidnn.buffers import Array, Shape
from minidnn.graph.layer import Layer, Tensor
from minidnn.interop.onnx.flows import Flow, UnsupportedError


class BatchDependent(NamedTuple):
    """A result of shape arithmetic that varies with the batch size, at two trial sizes."""

    trials: tuple[Array, ...]


class Argmax(NamedTuple):
    """The indices that a MaxPool gives."""

    pooled: Tensor


class Displaced(NamedTuple):
    """A value whose batch is not its first axis. See `batch_axis`."""

    flow: Flow
    batch_axis: int


Operand = Flow | Displaced | Array | BatchDependent | Argmax
Importer = Callable[["Node"], Operand | list[Operand]]
IMPORTERS: dict[str, Importer] = {}
_Importer = TypeVar("_Importer", bound=Importer)


def imports(*operators: str) -> Callable[[_Importer], _Importer]:
    def register(importer: _Importer) -> _Importer:
        IMPORTERS.update(dict.fromkeys(operators, importer))
        return importer

    return register


class Context:
    """What the nodes of one model have in common."""

    def __init__(self, opset: int, batches: tuple[int, int]) -> None:
        self.opset = opset
        # Two trial batch sizes, or twice the size that the model fixes.
        self.batches = batches
        self.values: dict[str, Operand] = {}
        self.producers: dict[str, Node] = {}
        self.readers: dict[str, list[str]] = {}  # Operators, with "" for the graph's outputs.
        self.weights: dict[Layer, Sequence[Array]] = {}
        self.names: dict[Layer, str] = {}
        self.shared: dict[tuple[Any, ...], Layer] = {}
        # The values that have passed through a layer with weights.
        self.learned: set[str] = set()


@dataclass(eq=False)
class Node:
    context: Context
    operator: str
    inputs: list[str]
    outputs: list[str]
    attributes: dict[str, Any] = field(default_factory=dict)
    # An attribute that no importer asks for might change the result, so it is refused.
    unread: set[str] = field(default_factory=set)
    # Of the inputs, until the importer moves it to that of the results.
    batch_axis: int = 0

    def attribute(self, name: str, default: Any = None) -> Any:
        self.unread.discard(name)
        return self.attributes.get(name, default)

    def ignore(self, *names: str) -> None:
        self.unread.difference_update(names)

    def require(self, **allowed: Any) -> None:
        """Refuse any other value of these attributes, for which the allowed one is the default."""
        found = {name: self.attribute(name, value) for name, value in allowed.items()}
        others = [f"{name}={value!r}" for name, value in found.items() if value != allowed[name]]
        if others:
            raise UnsupportedError(", ".join(others))

    def operand(self, index: int) -> Operand | None:
        given = index < len(self.inputs) and self.inputs[index]
        value = self.context.values[given] if given else None
        return value.flow if isinstance(value, Displaced) else value

    def flow(self, index: int = 0) -> Flow:
        value = self.operand(index)
        if not isinstance(value, Flow):
            found = "a pool's indices" if isinstance(value, Argmax) else "a constant"
            raise UnsupportedError(f"{found} as input {index}")
        return value

    def flows(self) -> list[Flow]:
        return [self.flow(index) for index in range(len(self.inputs))]

    def constant(self, index: int) -> Array:
        value = self.operand(index)
        if value is None:
            raise ValueError(f"input {index} is missing")
        if not isinstance(value, np.ndarray):
            raise UnsupportedError(f"input {index} not a constant")
        return value

    def constants(self, start: int) -> list[Array]:
        return [self.constant(at) for at in range(start, len(self.inputs)) if self.inputs[at]]

    def setting(self, name: str, index: int, default: Any = None) -> Any:
        """What is a constant input in later opsets, and an attribute in earlier ones."""
        if self.operand(index) is None:
            return self.attribute(name, default)
        return self.constant(index).tolist()

    def trial_arrays(self, index: int) -> list[tuple[int, Array]]:
        """Each trial batch size, with what an input then holds."""
        value = self.operand(index)
        arrays = value.trials if isinstance(value, BatchDependent) else [self.constant(index)] * 2
        return list(zip(self.context.batches, arrays, strict=True))

    def trials(self, index: int) -> list[tuple[int, list[int]]]:
        return [(batch, sizes.tolist()) for batch, sizes in self.trial_arrays(index)]

    def axis(self, axis: int, rank: int) -> int:
        """An ONNX axis as an axis of a sample, which has `rank` of them."""
        if not -rank - 1 <= axis <= rank:
            raise ValueError(f"axis {axis} is not one of {rank + 1} axes")
        axis %= rank + 1
        if axis == self.batch_axis:
            raise UnsupportedError("work along the batch axis")
        return axis - 1 if axis > self.batch_axis else axis

    def whole_shape(self, x: Flow, batch: int) -> Shape:
        return (*x.shape[: self.batch_axis], batch, *x.shape[self.batch_axis :])

    def without(self, x: Flow, axes: Sequence[int]) -> Flow:
        """The result, if it lacks these axes of length 1."""
        self.batch_axis -= sum(axis < self.batch_axis for axis in set(axes))
        return x.viewed(*(length for axis, length in enumerate(x.shape) if axis not in axes))

    def weighted(self, layer: Layer, weights: Sequence[Array]) -> Layer:
        """Give a layer its weights, or return the equal layer that has the same constants.

        Exporters also merge constants that merely have equal values, as those of fresh batch
        norms do, so weights that are all uniform are not taken to be shared.
        """
        context = self.context
        sources = {name: context.values.get(name) for name in self.inputs}
        constants = {name: item for name, item in sources.items() if isinstance(item, np.ndarray)}
        if any(array.min() != array.max() for array in weights):
            key = (repr(layer), repr(self.attributes), *map(id, constants.values()))
            known = context.shared.setdefault(key, layer)
            if known is layer or all(map(np.array_equal, context.weights[known], weights)):
                layer = known
        context.weights[layer] = weights
        context.learned.update(self.outputs)
        for name in constants:
            if name.endswith(".weight"):
                context.names.setdefault(layer, name.removesuffix(".weight"))
        return layer
