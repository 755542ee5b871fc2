"""Noise, and flips and shifts: layers that act at random, and only in training."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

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


class GaussianNoise(Layer):
    """Adds normal noise with mean 0 and standard deviation `std` to each value, in training."""

    _pointwise = True

    def __init__(self, std: float, **options: Option) -> None:
        super().__init__(**options)
        self.std = arguments.number(self._label, "std", std, least=0)

    def _emit(self, tape: Tape, inputs: Sequence[Buffer], weights: Sequence[Buffer]) -> Buffer:
        (x,) = inputs
        if not tape.training:
            return x
        noise = tape.draw(x.shape[1:], normal=True)
        return tape.binary("add", x, tape.map("affine", noise, self.std))


class Augmentation(Layer):
    """Changes an image or a signal in training. A subclass overrides `_augment`."""

    _pointwise = True  # At inference, which is what tables describe.

    def _output_shape(self, *shapes: Shape) -> Shape:
        if len(shapes[0]) not in (2, 3):
            raise ShapeError(
                f"{self._label}: expected (height, width, channels) or (length, channels), "
                f"got shape {shapes[0]}"
            )
        return shapes[0]

    def _emit(self, tape: Tape, inputs: Sequence[Buffer], weights: Sequence[Buffer]) -> Buffer:
        return self._augment(tape, inputs[0]) if tape.training else inputs[0]

    def _augment(self, tape: Tape, x: Buffer) -> Buffer:
        raise NotImplementedError


class Moving(Augmentation):
    """It moves pixels, and emits one `Motion` that says how, for per-pixel targets to follow."""

    def _motion(self, tape: Tape, **how: Any) -> ops.Motion:
        return tape.emit(ops.Motion(tape.random, tape.new((2, 3)), tape.stream(), **how))


class RandomFlip(Moving):
    """Mirrors half of the samples in training: left to right, or if `vertical` top to bottom.

    For both, use two layers.
    """

    vertical = False  # For older pickles.

    def __init__(
        self, *, vertical: bool = False, name: Option = None, backend: Option = None, **unknown: Any
    ) -> None:
        super().__init__(name=name, backend=backend, **unknown)
        self.vertical = arguments.flag(self._label, "vertical", vertical)

    def get_config(self) -> dict[str, Any]:
        return {"vertical": True} if self.vertical else {}

    def _output_shape(self, *shapes: Shape) -> Shape:
        if self.vertical:
            self._check_rank(shapes[0], 2)
        return super()._output_shape(*shapes)

    def _augment(self, tape: Tape, x: Buffer) -> Buffer:
        stream = self._motion(tape, mirror=(self.vertical, not self.vertical)).stream
        # To be mirrored vertically, each row stands as one wide pixel.
        x = x.reshape(tape.batch, 1, x.shape[1], -1) if self.vertical else as_image(x)
        return tape.emit(ops.Jitter(x, tape.random, x.like(), stream, flip=True)).y


class RandomShift(Moving):
    """Moves each sample by up to `pixels` along each spatial axis in training, filling with 0."""

    def __init__(self, pixels: int, **options: Option) -> None:
        super().__init__(**options)
        self.pixels = arguments.integer(self._label, "pixels", pixels, least=0)

    def _augment(self, tape: Tape, x: Buffer) -> Buffer:
        reach = (self.pixels if len(x.shape) == 4 else 0, self.pixels)
        x, stream = as_image(x), self._motion(tape, reach=reach).stream
        return tape.emit(ops.Jitter(x, tape.random, x.like(), stream, reach=reach)).y


def as_image(x: Buffer) -> Buffer:
    """A view as (batch, height, width, channels), in which a signal is one row."""
    return x.reshape(x.shape[0], -1, *x.shape[-2:])
