"""Turning, zooming, recolouring and erasing at random, in training. Arguments are torchvision's."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from minidnn import arguments, ops
from minidnn.buffers import Buffer, Shape
from minidnn.errors import ArgumentError, ShapeError
from minidnn.graph.layer import Option
from minidnn.ir import tables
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
        """Each base commutes with the changes before it, so all can be taken from `x`."""
        rows = y = x.reshape(*x.shape[:2], -1)
        for amount, base in (
            (self.saturation if x.shape[-1] == 3 else 0, _grey),
            (self.contrast, _mean_grey),
            (self.brightness, _black),
        ):
            if amount:
                low, high = _around(1, amount)
                factor = _between(tape, max(low, 0), high)
                found = base(tape, x).reshape(*(rows.shape if base is _grey else factor.shape))
                rest = tape.binary("multiply", found, tape.map("affine", factor, -1.0, 1.0))
                y = tape.binary("add", tape.binary("multiply", y, factor), rest)
        return y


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
        # Each axis has the positions of its cells' centres, from 0 to 1.
        rows = (np.arange(height)[:, None] + 0.5) / height
        columns = np.repeat((np.arange(width) + 0.5) / width, channels)
        box = _is_positive(tape, _between(tape, self.p - 1, self.p))
        if len(x.shape) == 3:
            sides = [(area, columns)]
        else:
            # (1 + t) / (1 - t) stretches one side as -t does the other, so tall and wide are even.
            most = math.sqrt(min(LONGEST_RATIO, 1 / largest)) if largest else 1.0
            t = _between(tape, (1 - most) / (1 + most), (most - 1) / (1 + most))
            root, sides = tape.map("power", area, 0.5), []
            for sign, centres in ((1.0, rows), (-1.0, columns)):
                inverse = tape.map("power", tape.map("affine", t, -sign, 1.0), -1.0)
                stretch = tape.map("affine", inverse, 2.0, -1.0)
                sides.append((tape.binary("multiply", root, stretch), centres))
        for side, centres in sides:
            box = tape.binary("multiply", box, _stretch(tape, side, tape.constant(centres)))
        return tape.binary("multiply", x.reshape(*box.shape), tape.map("affine", box, -1.0, 1.0))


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


def _is_positive(tape: Tape, x: Buffer) -> Buffer:
    """1 or 0. No difference of two positions is small enough to land on the slope between."""
    return tape.map("clip", tape.map("affine", x, 2.0**60), 0.0, 1.0)


def _stretch(tape: Tape, length: Buffer, centres: Buffer) -> Buffer:
    """1 for the cells within a stretch of this length, placed at random between 0 and 1."""
    back = tape.binary("multiply", tape.draw((1, 1)), tape.map("affine", length, 1.0, -1.0))
    past_start = tape.binary("add", centres, back)
    before_end = tape.binary("add", tape.map("affine", past_start, -1.0), length)
    return _is_positive(tape, tape.binary("multiply", past_start, before_end))


def _grey(tape: Tape, x: Buffer) -> Buffer:
    """In all three channels."""
    pixels = x.reshape(tape.batch, 1, 1, -1, 3)
    mix = tape.constant(np.repeat(LUMA, 3).reshape(1, 1, 1, 3, 3))
    return tape.emit(ops.Conv(pixels, mix, None, pixels.like(), ops.Window())).y


def _mean_grey(tape: Tape, x: Buffer) -> Buffer:
    """Whole rows are added up first, which vectorises however few the channels are."""
    rows, channels = x.reshape(*x.shape[:2], -1), x.shape[-1]
    shares = np.resize(LUMA if channels == 3 else 1 / channels, rows.shape[2])
    sums = tape.emit(ops.Reduce(rows, tape.new((1, rows.shape[2])))).y
    weighted = tape.binary("multiply", sums, tape.constant(shares / math.prod(x.shape[1:-1])))
    return tape.emit(ops.Reduce(weighted, tape.new((1, 1)))).y


def _black(tape: Tape, x: Buffer) -> Buffer:
    """min(0, the lowest value), again over whole rows first."""
    peak = tape.map("affine", x, -1.0)
    for length in (x.shape[1], math.prod(x.shape[2:])):
        peak = peak.reshape(tape.batch, 1, 1, length, -1)
        whole = Buffer.constant(tables.Connections((tables.adaptive(length, 1),)).pack())
        peak = tape.emit(ops.Pool(peak, whole, tape.new((1, 1, 1, peak.shape[4])), "max")).y
    return tape.map("affine", tape.map("relu", peak), -1.0)
