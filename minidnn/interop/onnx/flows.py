"""ONNX values that depend on the model's input, and the ways of moving their cells.

Reshaping and transposing only change how a tensor is viewed. Layers are added when an operator
needs the cells in a certain order, so a channels-first model gets no Permute at all.
Axes here leave the batch out.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from minidnn import layers
from minidnn.buffers import Array, Shape
from minidnn.errors import ShapeError
from minidnn.graph.layer import Layer, Tensor
from minidnn.interop.onnx import orders
from minidnn.interop.onnx.orders import Order
from minidnn.layers.formulas import Arithmetic

MAX_SLICES = 1024


class UnsupportedError(Exception):
    """Valid ONNX that we cannot compute exactly. The message says what about the node."""


class Flow(NamedTuple):
    """One ONNX sample is `tensor.transpose(order).reshape(shape)`."""

    tensor: Tensor
    order: Order
    shape: Shape

    @staticmethod
    def of(tensor: Tensor, order: Order) -> Flow:
        return Flow(tensor, order, orders.permuted(tensor.shape, order))

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def is_reshaped(self) -> bool:
        return self.shape != orders.permuted(self.tensor.shape, self.order)

    @property
    def handy_order(self) -> Order:
        """An order for `arranged` that moves no cells, if possible."""
        if not self.is_reshaped:
            return self.order
        first = orders.first(self.rank)
        return first if self._lies_in(first) else orders.last(self.rank)

    def viewed(self, *shape: int) -> Flow:
        if math.prod(shape) != math.prod(self.shape):
            raise ShapeError(f"cannot reshape a sample of shape {self.shape} to {shape}")
        return self._replace(shape=shape)

    def transposed(self, axes: Sequence[int]) -> Flow:
        if list(axes) == sorted(axes):
            return self
        order = self.handy_order
        return Flow.of(self.arranged(order), orders.permuted(order, axes))

    def map(self, *chain: Layer) -> Flow:
        """Through layers that treat every cell alike."""
        tensor = self.tensor
        for layer in chain:
            tensor = layer(tensor)
        assert tensor.shape == self.tensor.shape
        return self._replace(tensor=tensor)

    def through(self, layer: Layer, order: Order) -> Flow:
        return Flow.of(layer(self.arranged(order)), order)

    def spatial(self, layer: Layer) -> Flow:
        """Through a layer whose channels are the first axis here."""
        return self.through(layer, orders.first(self.rank))

    def along(self, axis: int, layer: Layer) -> Flow:
        """Through a pointwise layer whose channels are `axis` here."""
        order = self.handy_order
        if order[axis] != self.rank - 1:
            order = orders.inverse([*(at for at in range(self.rank) if at != axis), axis])
        return self.through(layer, order)

    def arranged(self, order: Order) -> Tensor:
        """A tensor that, transposed by `order`, is this value. A scalar gets one axis."""
        shape = orders.permuted(self.shape, orders.inverse(order)) or (1,)
        if self._lies_in(order):
            return reshaped(self.tensor, shape)
        if not self.is_reshaped:
            return _permuted(self.tensor, orders.permuted(self.order, orders.inverse(order)))
        theirs = reshaped(_permuted(self.tensor, self.order), self.shape)
        return _permuted(theirs, orders.inverse(order))

    def cell_numbers(self) -> Array:
        """For each cell of the value, where it lies in the flattened tensor."""
        numbers = np.arange(math.prod(self.shape)).reshape(self.tensor.shape)
        return numbers.transpose(self.order).reshape(self.shape)

    def flat_tensor(self) -> Tensor:
        return reshaped(self.tensor, (math.prod(self.shape),))

    def _lies_in(self, order: Order) -> bool:
        # NumPy knows when views compose without a copy. The memory is never written.
        cells = np.empty(self.tensor.shape, bool)
        view = cells.transpose(self.order).reshape(self.shape).transpose(orders.inverse(order))
        return bool(view.flags.c_contiguous and np.may_share_memory(view, cells))


def reshaped(tensor: Tensor, shape: Shape) -> Tensor:
    if tensor.shape == shape:
        return tensor
    return (layers.Flatten() if len(shape) == 1 else layers.Reshape(shape))(tensor)


def _permuted(tensor: Tensor, axes: Order) -> Tensor:
    if orders.same_in_memory(tensor.shape, axes, orders.last(len(axes))):
        return reshaped(tensor, orders.permuted(tensor.shape, axes))
    return layers.Permute([axis + 1 for axis in axes])(tensor)


def merged(layer: Layer, *inputs: Flow) -> Flow:
    """Through an elementwise layer, whose inputs have one rank and broadcast."""
    if len({(x.order, x.shape, x.tensor.shape) for x in inputs}) == 1:
        return inputs[0]._replace(tensor=layer([x.tensor for x in inputs]))
    if len({x.rank for x in inputs}) > 1:
        raise UnsupportedError("broadcasting across the batch axis")
    order = max(inputs, key=lambda x: math.prod(x.shape)).handy_order
    return Flow.of(layer([x.arranged(order) for x in inputs]), order)


def with_constant(x: Flow, function: str, constant: Array, reflected: bool = False) -> Flow:
    """Through `Arithmetic`, with a fixed constant that broadcasts as ONNX's would."""
    constant = without_batch(constant, x.rank)
    if constant.size == 1:
        return x.map(Arithmetic(function, float(constant.item()), reflected))
    order = x.handy_order
    return x.through(
        Arithmetic(function, constant.transpose(orders.inverse(order)), reflected), order
    )


def without_batch(constant: Array, rank: int) -> Array:
    """With the `rank` axes of a sample."""
    shape = (1,) * (rank + 1 - constant.ndim) + constant.shape
    if len(shape) > rank + 1 or shape[0] > 1:
        raise UnsupportedError(f"a constant of shape {constant.shape}, which has a batch axis")
    return constant.reshape(shape[1:])


def joined(inputs: Sequence[Flow], axis: int) -> Flow:
    if len(inputs) == 1:
        return inputs[0]
    order = inputs[0].handy_order
    layer = layers.Concat(_layer_axis(order, axis))
    return Flow.of(layer([x.arranged(order) for x in inputs]), order)


def taken(x: Flow, axis: int, cells: Sequence[int] | Array) -> Flow:
    """The given cells along an axis: a Slice for each run of neighbours, and a Concat."""
    cells = np.arange(x.shape[axis])[np.asarray(cells, np.int64)]
    if not cells.size:
        raise UnsupportedError("an empty result")
    if np.array_equal(cells, np.arange(x.shape[axis])):
        return x
    breaks = np.flatnonzero(np.diff(cells) != 1) + 1
    if len(breaks) >= MAX_SLICES:
        raise UnsupportedError(f"more than {MAX_SLICES} separate pieces along one axis")
    order = x.handy_order
    tensor, along = x.arranged(order), _layer_axis(order, axis)
    runs = [layers.Slice(run[0], run[-1] + 1, along)(tensor) for run in np.split(cells, breaks)]
    return joined([Flow.of(run, order) for run in runs], axis)


def zero_padded(x: Flow, pairs: Sequence[tuple[int, int]]) -> Flow:
    """`pairs` holds (before, after) for every axis. A negative amount crops."""
    for axis, (before, after) in enumerate(pairs):
        x = taken(x, axis, range(max(-before, 0), x.shape[axis] - max(-after, 0)))
    pairs = [(max(before, 0), max(after, 0)) for before, after in pairs]
    if not np.any(pairs):
        return x
    order = x.handy_order
    tensor, ours = x.arranged(order), [pairs[axis] for axis in orders.inverse(order)]
    if x.rank == 3 and not any(ours[-1]):
        return Flow.of(layers.ZeroPad2D(ours[:2])(tensor), order)
    for axis, pair in enumerate(ours):
        if any(pair):
            outer, length, inner = tensor.shape[:axis], tensor.shape[axis], tensor.shape[axis + 1 :]
            image = reshaped(tensor, (math.prod(outer), length, math.prod(inner)))
            padded = layers.ZeroPad2D([(0, 0), pair])(image)
            tensor = reshaped(padded, (*outer, length + sum(pair), *inner))
    return Flow.of(tensor, order)


def _layer_axis(order: Order, axis: int) -> int:
    return -1 if order[axis] == len(order) - 1 else order[axis] + 1
