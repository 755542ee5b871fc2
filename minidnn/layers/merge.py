"""Layers that join several inputs."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from minidnn import ops
from minidnn.buffers import Buffer, Shape
from minidnn.errors import ShapeError
from minidnn.graph.layer import Layer
from minidnn.ir.tape import Tape
from minidnn.layers.reshaping import AlongAxis, sample_axis


class _Elementwise(Layer):
    _arity = None
    _pointwise = True
    _function: ClassVar[ops.Combiner]

    def _output_shape(self, *shapes: Shape) -> Shape:
        try:
            return np.broadcast_shapes(*shapes)
        except ValueError:
            raise ShapeError(f"{self._label}: input shapes {shapes} do not broadcast") from None

    def _emit(self, tape: Tape, inputs: Sequence[Buffer], weights: Sequence[Buffer]) -> Buffer:
        return functools.reduce(functools.partial(tape.binary, self._function), inputs)


class Add(_Elementwise):
    """The sum of a list of tensors, broadcast within each sample: `Add()([a, b])`."""

    _function = "add"


class Multiply(_Elementwise):
    """The elementwise product of a list of tensors, broadcast within each sample."""

    _function = "multiply"


class Concat(AlongAxis):
    """Joins a list of tensors along `axis`, where 0 is the batch and -1 the channels."""

    _arity = None

    def _output_shape(self, *shapes: Shape) -> Shape:
        if len({self._replaced(shape, 0) for shape in shapes}) > 1:
            raise ShapeError(
                f"{self._label}: input shapes {shapes} may differ only along axis {self.axis}"
            )
        axis = sample_axis(self, shapes[0])
        return self._replaced(shapes[0], sum(shape[axis] for shape in shapes))

    def _emit(self, tape: Tape, inputs: Sequence[Buffer], weights: Sequence[Buffer]) -> Buffer:
        shape = self._output_shape(*(x.shape[1:] for x in inputs))
        y, start = tape.new(shape), 0
        for x in inputs:
            tape.paste(x, y, self._replaced((0,) * len(shape), start))
            start += x.shape[1 + sample_axis(self, shape)]
        return y
