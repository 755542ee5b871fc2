"""Layers that act at random, and only in training."""

from __future__ import annotations

from collections.abc import Sequence

from minidnn import arguments, ops
from minidnn.buffers import Buffer, Shape
from minidnn.errors import ShapeError
from minidnn.graph.layer import Layer, Option
from minidnn.ir.tape import Tape


class Dropout(Layer):
    """Zeroes each value with probability `rate`, and scales the rest by 1 / (1 - rate)."""

    _pointwise = True

    def __init__(self, rate: float, **options: Option) -> None:
        super().__init__(**options)
        self.rate = arguments.number(self._label, "rate", rate, least=0, below=1)

    def _emit(self, tape: Tape, inputs: Sequence[Buffer], weights: Sequence[Buffer]) -> Buffer:
        (x,) = inputs
        if not tape.training or self.rate == 0:
            return x
        return tape.emit(ops.Dropout(x, tape.random, tape.like(x), tape.stream(), self.rate)).y


class Augmentation(Layer):
    _pointwise = True  # At inference, which is what tables describe.
    _flip = False
    pixels = 0

    def _output_shape(self, *shapes: Shape) -> Shape:
        if len(shapes[0]) not in (2, 3):
            raise ShapeError(
                f"{self._label}: expected (height, width, channels) or (length, channels), "
                f"got shape {shapes[0]}"
            )
        return shapes[0]

    def _emit(self, tape: Tape, inputs: Sequence[Buffer], weights: Sequence[Buffer]) -> Buffer:
        (x,) = inputs
        if not tape.training:
            return x
        reach = (self.pixels if len(x.shape) == 4 else 0, self.pixels)
        x = x.reshape(tape.batch, -1, *x.shape[-2:])
        jitter = ops.Jitter(x, tape.random, tape.like(x), tape.stream(), self._flip, reach)
        return tape.emit(jitter).y


class RandomFlip(Augmentation):
    """Mirrors half of the samples left to right."""

    _flip = True


class RandomShift(Augmentation):
    """Moves each sample by up to `pixels` along each spatial axis, filling with zeros."""

    def __init__(self, pixels: int, **options: Option) -> None:
        super().__init__(**options)
        self.pixels = arguments.integer(self._label, "pixels", pixels, least=0)
