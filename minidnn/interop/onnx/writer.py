"""Collects the nodes and constants of an ONNX graph that is being written."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import onnx

from minidnn.buffers import Array, Shape
from minidnn.interop.onnx import orders
from minidnn.interop.onnx.orders import Order

OLDEST_OPSET = 13
# What needs a later opset: an operator, or one of its attributes. ONNX Runtime 1.16 reads up to 19.
_LATER_OPSETS = {
    "HardSwish": 14,
    "ScatterElements.reduction": 16,
    "LayerNormalization": 17,
    "LpPool.ceil_mode": 18,
    "LpPool.dilations": 18,
    "AveragePool.dilations": 19,
}
_AXES_AS_INPUT = 18  # From this opset, every reduction takes its axes as ReduceSum does.

# Keyed by a layer's class name without "1D", "2D" or "3D". Each is called with the writer, the
# layer and its input Values, and returns a Value, or None to have the layer written from its ops.
EXPORTERS: dict[str, Callable[..., Value | None]] = {}
_Exporter = TypeVar("_Exporter", bound=Callable[..., "Value | None"])


def exports(*kinds: str) -> Callable[[_Exporter], _Exporter]:
    def register(exporter: _Exporter) -> _Exporter:
        EXPORTERS.update(dict.fromkeys(kinds, exporter))
        return exporter

    return register


class Value(NamedTuple):
    """One of our tensors, as an ONNX value."""

    name: str
    shape: Shape  # Ours.
    order: Order
    # Set after flattening without transposing: which of our features each of theirs is.
    features: Array | None = None

    def axis(self, ours: int = -1) -> int:
        """Where one of our axes stands in the ONNX value, counting the batch."""
        return 1 + self.order.index(ours % len(self.shape))

    def permuted(self, axes: Sequence[int]) -> Value:
        """With our axes in another order, which takes no node."""
        order = orders.permuted(orders.inverse(axes), self.order)
        return Value(self.name, orders.permuted(self.shape, axes), order)


def integers(values: Any) -> Array:
    return np.asarray(values, np.int64)


class Writer:
    def __init__(self, reserved: Sequence[str]) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: dict[str, onnx.TensorProto] = {}
        # Of the layer that is being written.
        self.scope = ""
        self.output_shape: Shape = ()
        self._names = set(reserved)
        self._weights: dict[str, list[tuple[Array, str]]] = {}
        self._arranged: dict[tuple[str, Order, Order], Value] = {}

    def node(self, operator: str, *inputs: Any, **attributes: Any) -> str:
        """Inputs are names, or else constants: int64 arrays, or numbers that become float32."""
        names = [item if isinstance(item, str) else self._constant(item) for item in inputs]
        output = self._unique(f"{self.scope}/{operator}")
        self.nodes.append(onnx.helper.make_node(operator, names, [output], output, **attributes))
        return output

    def map(self, operator: str, x: Value, *inputs: Any, **attributes: Any) -> Value:
        """A node that keeps the layout of `x`."""
        name = self.node(operator, x.name, *inputs, **attributes)
        return x._replace(name=name, shape=self.output_shape)

    def reduce(self, operator: str, name: str, axes: Sequence[int], **attributes: Any) -> str:
        if operator == "ReduceSum":
            return self.node(operator, name, integers(axes), **attributes)
        return self.node(operator, name, axes=axes, **attributes)

    def finish(self) -> int:
        """Return the lowest opset that has the nodes, and put them in its form."""
        used = {node.op_type for node in self.nodes}
        used |= {f"{node.op_type}.{at.name}" for node in self.nodes for at in node.attribute}
        opset = max((_LATER_OPSETS.get(name, OLDEST_OPSET) for name in used), default=OLDEST_OPSET)
        for node in self.nodes if opset >= _AXES_AS_INPUT else ():
            for axes in [at for at in node.attribute if at.name == "axes"]:
                node.input.append(self._constant(integers(axes.ints), f"{node.name}/axes"))
                node.attribute.remove(axes)
        return opset

    def weight(self, role: str, values: Array) -> str:
        """Stored once, however often its layer is used."""
        stem = f"{self.scope}.{role}"
        stored = self._weights.setdefault(stem, [])
        name = next((name for other, name in stored if np.array_equal(other, values)), None)
        if name is None:
            name = self._constant(values, stem)
            stored.append((values, name))
        return name

    def reshape(self, name: str, shape: Shape) -> str:
        return self.node("Reshape", name, integers([0, *shape]))

    def viewed(self, x: Value, shape: Shape) -> Value:
        """The same cells under another shape. Channels stay first if they stay channels."""
        if shape == x.shape:
            return x
        order = orders.first(len(shape))
        if x.order != orders.first(len(x.shape)) or shape[-1] != x.shape[-1]:
            order = orders.last(len(shape))
            if not orders.same_in_memory(x.shape, x.order, orders.last(len(x.shape))):
                x = self.channels_last(x)
        return Value(self.reshape(x.name, orders.permuted(shape, order)), shape, order)

    def zeros(self, like: Value, shape: Shape) -> Value:
        """For as many samples as `like` has."""
        batch = self.node("Slice", self.node("Shape", like.name), integers([0]), integers([1]))
        sizes = self.node("Concat", batch, integers(shape), axis=0)
        return Value(self.node("ConstantOfShape", sizes), shape, orders.last(len(shape)))

    def alike(self, inputs: Sequence[Value]) -> list[Value]:
        """In the order of the largest, or of the latest where sizes tie."""
        largest = max(reversed(inputs), key=lambda x: (len(x.shape), math.prod(x.shape)))
        return [self.arrange(x, largest.order) for x in inputs]

    def channels_first(self, x: Value) -> Value:
        return self.arrange(x, orders.first(len(x.shape)))

    def channels_last(self, x: Value) -> Value:
        return self.arrange(x, orders.last(len(x.shape)))

    def arrange(self, x: Value, order: Order) -> Value:
        """`x` in another order. A longer order adds leading axes, as broadcasting does."""
        key = (x.name, x.order, order)
        if x.order != order and key not in self._arranged:
            added = len(order) - len(x.order)
            shape = (1,) * added + x.shape
            current = (*range(added), *(axis + added for axis in x.order))
            if orders.same_in_memory(shape, current, order):
                name = self.reshape(x.name, orders.permuted(shape, order))
            else:
                name = self.reshape(x.name, orders.permuted(shape, current)) if added else x.name
                axes = [0, *(1 + current.index(axis) for axis in order)]
                name = self.node("Transpose", name, perm=axes)
            self._arranged[key] = Value(name, shape, order)
        return self._arranged.get(key, x)

    def _constant(self, values: Any, stem: str = "") -> str:
        array = np.asarray(values)
        if array.dtype != np.int64:
            array = array.astype(np.float32)
        name = self._unique(stem or f"{self.scope}/constant")
        self.constants[name] = onnx.numpy_helper.from_array(array, name)
        return name

    def _unique(self, stem: str) -> str:
        name, number = stem, 1
        while name in self._names:
            number += 1
            name = f"{stem}_{number}"
        self._names.add(name)
        return name
