"""Layers that only move values."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from minidnn import arguments
from minidnn.arguments import MAX_ELEMENTS, MAX_RANK
from minidnn.buffers import Buffer, Shape
from minidnn.errors import ShapeError
from minidnn.graph.layer import Layer, Option, label
from minidnn.ir.tape import Tape


class View(Layer):
    """The same values in the same order, under another shape."""

    def _emit(self, tape: Tape, inputs: Sequence[Buffer], weights: Sequence[Buffer]) -> Buffer:
        return inputs[0]


class Flatten(View):
    """Makes each sample one vector, in channels-last order."""

    def _output_shape(self, *shapes: Shape) -> Shape:
        return (math.prod(shapes[0]),)


class Reshape(View):
    """Gives each sample another `shape`, which leaves the batch out. One size may be -1."""

    def __init__(self, shape: Sequence[int], **options: Option) -> None:
        super().__init__(**options)
        self.shape = arguments.integers(self._label, "shape", shape, least=-1)
        if 0 in self.shape or self.shape.count(-1) > 1:
            raise ShapeError(f"{self._label}: shape {shape} may hold one -1, and no 0")

    def _output_shape(self, *shapes: Shape) -> Shape:
        size = math.prod(shapes[0])
        rest = size // abs(math.prod(self.shape))
        shape = tuple(rest if length == -1 else length for length in self.shape)
        if math.prod(shape) != size:
            raise ShapeError(f"{self._label}: cannot reshape {shapes[0]} to {self.shape}")
        return shape


class Permute(Layer):
    """Axes count the batch as 0, as in Keras: `Permute((2, 1, 3))` transposes an image.

    The same order counted from 0, `(1, 0, 2)`, cannot mean anything else, so it is accepted too.
    """

    def __init__(self, axes: Sequence[int], **options: Option) -> None:
        super().__init__(**options)
        self.axes = arguments.integers(self._label, "axes", axes, least=0)
        first = min(*self.axes, 1)
        if sorted(self.axes) != list(range(first, first + len(self.axes))):
            raise ShapeError(f"{self._label}: axes {axes} must name each axis once")

    def _output_shape(self, *shapes: Shape) -> Shape:
        return tuple(shapes[0][axis] for axis in axis_order(self, shapes[0]))

    def _emit(self, tape: Tape, inputs: Sequence[Buffer], weights: Sequence[Buffer]) -> Buffer:
        return tape.permute(inputs[0], axis_order(self, inputs[0].shape[1:]))


class ZeroPad2D(Layer):
    """Puts zeros around (height, width, channels).

    `padding` is an int, one per axis, or ((top, bottom), (left, right)).
    """

    def __init__(self, padding: Any, **options: Option) -> None:
        super().__init__(**options)
        pairs = arguments.padding(self._label, padding, 2)
        if isinstance(pairs, str):
            raise ShapeError(f"{self._label}: padding must be sizes, got {padding!r}")
        self.padding = pairs

    def _output_shape(self, *shapes: Shape) -> Shape:
        self._check_rank(shapes[0], 2)
        height, width, channels = shapes[0]
        return height + sum(self.padding[0]), width + sum(self.padding[1]), channels

    def _emit(self, tape: Tape, inputs: Sequence[Buffer], weights: Sequence[Buffer]) -> Buffer:
        corner = (self.padding[0][0], self.padding[1][0], 0)
        return tape.pad(inputs[0], corner, self._output_shape(inputs[0].shape[1:]))


class AlongAxis(Layer):
    """`axis` counts the batch as 0, and may be negative."""

    def __init__(self, axis: int = -1, **options: Option) -> None:
        super().__init__(**options)
        self.axis = arguments.integer(self._label, "axis", axis, -MAX_RANK, MAX_RANK)

    def _replaced(self, shape: Shape, value: int) -> Shape:
        axis = sample_axis(self, shape)
        return (*shape[:axis], value, *shape[axis + 1 :])


class Slice(AlongAxis):
    """x[start:stop] along one axis. Bounds may be negative, and `stop` may be None."""

    def __init__(self, start: int, stop: int | None, axis: int = -1, **options: Option) -> None:
        super().__init__(axis, **options)
        self.start = arguments.integer(self._label, "start", start, -MAX_ELEMENTS)
        if stop is not None:
            stop = arguments.integer(self._label, "stop", stop, -MAX_ELEMENTS)
        self.stop = stop

    def _output_shape(self, *shapes: Shape) -> Shape:
        return self._replaced(shapes[0], len(sliced_cells(self, shapes[0])))

    def _emit(self, tape: Tape, inputs: Sequence[Buffer], weights: Sequence[Buffer]) -> Buffer:
        shape = inputs[0].shape[1:]
        corner = self._replaced((0,) * len(shape), sliced_cells(self, shape).start)
        return tape.crop(inputs[0], corner, self._output_shape(shape))


def axis_order(layer: Permute, shape: Shape) -> Shape:
    """The permutation, counted from 0 within a sample of this shape."""
    with_batch = len(layer.axes) == len(shape) + 1 and layer.axes[0] == 0
    axes = layer.axes[1:] if with_batch else layer.axes
    if len(axes) != len(shape):
        raise ShapeError(f"{label(layer)}: axes {layer.axes} do not fit the input {shape}")
    return tuple(axis - min(axes) for axis in axes)


def sample_axis(layer: AlongAxis, shape: Shape) -> int:
    """The layer's axis, counted from 0 within a sample of this shape."""
    if not 1 <= abs(layer.axis) <= len(shape):
        raise ShapeError(
            f"{label(layer)}: axis {layer.axis} is not an axis of the input {shape} "
            "(axis 0 is the batch)"
        )
    return layer.axis - 1 if layer.axis > 0 else layer.axis + len(shape)


def sliced_cells(layer: Slice, shape: Shape) -> range:
    length = shape[sample_axis(layer, shape)]
    cells = range(length)[layer.start : layer.stop]
    if not cells or max(abs(layer.start), abs(layer.stop or 0)) > length:
        raise ShapeError(
            f"{label(layer)}: start {layer.start} and stop {layer.stop} are not a "
            f"non-empty range within axis {layer.axis} of the input {shape}"
        )
    return cells


def offsets_of_centre(layer: Slice | ZeroPad2D, shape: Shape) -> list[float]:
    """How far the output's centre lies from that of an input of this shape, along its axes."""
    if isinstance(layer, ZeroPad2D):
        return [(after - before) / 2 for before, after in layer.padding]
    sliced, cells = sample_axis(layer, shape), sliced_cells(layer, shape)
    offset = (cells.start + cells.stop - shape[sliced]) / 2
    return [offset if axis == sliced else 0.0 for axis in range(len(shape))]
