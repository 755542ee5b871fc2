"""Turning, zooming, recolouring and erasing at random, in training. Arguments are torchvision's."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from minidnn import arguments, ops
from minidnn.buffers import Buffer, Shape
from minidnn.errors import ArgumentError, ShapeError
from minidnn.graph.layer import Option
from minidnn.ir.tape import Tape
from minidnn.layers.random import Augmentation, Moving, as_image

Pair = tuple[float, float]
# The shares of red, green and blue in grey, by ITU-R BT.601.
LUMA = (0.299, 0.587, 0.114)
# How much longer than the other a side of an erased box may be, each as a share of its axis.
LONGEST_RATIO = 3.3


class RandomAffine(Moving):
    """Turns and zooms each image about its centre, and then shifts it, in training.

    It turns by up to `degrees` either way, or clockwise within (least, most). It shifts by whole
    pixels, up to the share `translate` of its size, or (of its width, of its height). It grows by a
    factor within `scale`. Pixels are interpolated bilinearly, and zeros fill the rest. A signal can
    be shifted and stretched. Per-pixel targets move too.
    """

    def __init__(
        self,
        degrees: float | Sequence[float] = 0,
        translate: float | Sequence[float] = 0.0,
        scale: Sequence[float] = (1.0, 1.0),
        **options: Option,
    ) -> None:
        super().__init__(**options)
        self.degrees = _range(self._label, "degrees", degrees, least=-360, most=360)
        if not isinstance(self.degrees, tuple):
            arguments.number(self._label, "degrees", degrees, least=0)
        self.translate = _one_or_two(self._label, "translate", translate, least=0, most=1)
        self.scale = _range(self._label, "scale", scale, least=1e-3, most=1e3)
        if not isinstance(self.scale, tuple):
            raise ArgumentError(
                f"{self._label}: scale must be (least, most), such as (0.8, 1.2), got {scale!r}"
            )

    def _output_shape(self, *shapes: Shape) -> Shape:
        if len(shapes[0]) == 2 and np.any(self.degrees):
            raise ShapeError(f"{self._label}: degrees must be 0 for a signal, of shape {shapes[0]}")
        return super()._output_shape(*shapes)

    def _augment(self, tape: Tape, x: Buffer) -> Buffer:
        (across, down), height = _both(self.translate), x.shape[1] if len(x.shape) == 4 else 0
        motion = self._motion(
            tape,
            reach=(round(down * height), round(across * x.shape[-2])),
            half_turns=tuple(end / 180 for end in _around(0, self.degrees)),
            zoom=self.scale,
        )
        return tape.emit(ops.Warp(as_image(x), motion.y, as_image(x).like())).y


class RandomColor(Augmentation):
    """Changes each image's brightness, contrast and saturation in training.

    An argument a draws a factor f from max(0, 1 - a) to 1 + a, or is that range as (least, most).
    The image becomes f * x + (1 - f) * base, where the base is black, the image's mean grey, or
    each pixel's grey. Nothing is clipped, so pixels may have any scale. Black is 0, or in a centred
    image its lowest value. Saturation needs red, green and blue, and leaves one channel as it is.
    """

    def __init__(
        self,
        brightness: float | Sequence[float] = 0.0,
        contrast: float | Sequence[float] = 0.0,
        saturation: float | Sequence[float] = 0.0,
        **options: Option,
    ) -> None:
        super().__init__(**options)
        self.brightness = _range(self._label, "brightness", brightness, least=0)
        self.contrast = _range(self._label, "contrast", contrast, least=0)
        self.saturation = _range(self._label, "saturation", saturation, least=0)

    def _output_shape(self, *shapes: Shape) -> Shape:
        if self.saturation and shapes[0][-1] not in (1, 3):
            raise ShapeError(
                f"{self._label}: saturation needs 1 or 3 channels, got shape {shapes[0]}"
            )
        return super()._output_shape(*shapes)

    def _augment(self, tape: Tape, x: Buffer) -> Buffer:
        """The three changes commute, so together they are one gain or matrix, and one offset."""
        brightness, contrast, saturation = (
            _between(tape, *np.maximum(_around(1, amount or 0), 0).tolist())
            for amount in (self.brightness, self.contrast, self.saturation)
        )
        gain, rows = tape.binary("multiply", brightness, contrast), x.reshape(*x.shape[:2], -1)
        if self.saturation and x.shape[-1] == 3:
            to_grey = np.transpose([LUMA] * 3)
            colour = tape.binary("multiply", saturation, tape.constant(np.eye(3) - to_grey))
            mix = tape.binary("multiply", gain, tape.binary("add", colour, tape.constant(to_grey)))
            y = tape.matmul(x.reshape(tape.batch, 1, -1, 3), mix.reshape(tape.batch, 1, 3, 3))
        else:
            y = tape.binary("multiply", rows, gain)

        offsets = []
        if self.contrast:
            # Whole rows are added up first, which vectorises however few the channels are.
            shares = np.resize(LUMA if x.shape[-1] == 3 else 1 / x.shape[-1], rows.shape[2])
            columns = tape.constant(shares / math.prod(x.shape[1:-1]))
            grey = tape.sum(tape.binary("multiply", tape.sum(rows, [0]), columns), [1])
            offsets.append(tape.binary("multiply", grey, tape.binary("subtract", brightness, gain)))
        if self.brightness:
            depth = tape.emit(ops.ReduceMax(tape.map("affine", rows, -1.0), gain.like())).y
            lift = tape.map("affine", brightness, 1.0, -1.0)
            offsets.append(tape.binary("multiply", tape.map("relu", depth), lift))
        add = functools.partial(tape.binary, "add")
        return functools.reduce(add, [*offsets, y.reshape(*rows.shape)])


class RandomErase(Augmentation):
    """Sets a box of each image, or a stretch of each signal, to zero in training.

    It covers the share `area` of the sample, or a share within (least, most), and lies wholly
    inside. Its shape is drawn too. `p` is the share of samples that get one. Targets are unchanged.
    """

    def __init__(
        self, area: float | Sequence[float] = 0.1, *, p: float = 1.0, **options: Option
    ) -> None:
        super().__init__(**options)
        self.area = _range(self._label, "area", area, least=0, most=1)
        self.p = arguments.number(self._label, "p", p, least=0, most=1)

    def _augment(self, tape: Tape, x: Buffer) -> Buffer:
        _, height, width, channels = as_image(x).shape
        area, largest = _between(tape, *_both(self.area)), _both(self.area)[1]
        # The centres of the cells, on axes that run from -1/2 to 1/2.
        rows = (np.arange(height)[:, None] + 0.5) / height - 0.5
        columns = np.repeat((np.arange(width) + 0.5) / width - 0.5, channels)
        sides = [(area, columns)]
        if len(x.shape) == 4:
            most = math.log(min(LONGEST_RATIO, 1 / largest)) / 2 if largest else 0.0
            root, stretch = tape.map("sqrt", area), tape.map("exp", _between(tape, -most, most))
            wide, high = (
                tape.binary("divide", root, stretch),
                tape.binary("multiply", root, stretch),
            )
            sides = [(wide, columns), (high, rows)]
        kept = tape.binary("not_less", tape.draw((1, 1)), tape.constant(self.p))
        for side, centres in sides:
            kept = tape.binary("maximum", kept, _outside(tape, side, tape.constant(centres)))
        return tape.binary("multiply", x.reshape(*kept.shape), kept)


def _one_or_two(owner: str, name: str, value: Any, **limits: float) -> float | Pair:
    if not isinstance(value, tuple | list | np.ndarray):
        return arguments.number(owner, name, value, **limits)
    if np.shape(np.array(value, object)) != (2,):
        raise ArgumentError(f"{owner}: {name} must be a number or a pair, got {value!r}")
    first, second = (arguments.number(owner, name, item, **limits) for item in value)
    return first, second


def _range(owner: str, name: str, value: Any, **limits: float) -> float | Pair:
    checked = _one_or_two(owner, name, value, **limits)
    if isinstance(checked, tuple) and checked[0] > checked[1]:
        raise ArgumentError(f"{owner}: {name} must be (least, most), got {value!r}")
    return checked


def _both(value: float | Pair) -> Pair:
    return value if isinstance(value, tuple) else (value, value)


def _around(centre: float, value: float | Pair) -> Pair:
    return value if isinstance(value, tuple) else (centre - value, centre + value)


def _between(tape: Tape, low: float, high: float) -> Buffer:
    """One uniform number a sample."""
    return tape.map("affine", tape.draw((1, 1)), high - low, low)


def _outside(tape: Tape, length: Buffer, centres: Buffer) -> Buffer:
    """0 for the cells within a stretch of this length at a random place, and 1 for the others."""
    place, room = _between(tape, -0.5, 0.5), tape.map("affine", length, -1.0, 1.0)
    distances = tape.binary("subtract", centres, tape.binary("multiply", place, room))
    return tape.binary("not_less", tape.map("abs", distances), tape.map("affine", length, 0.5))
