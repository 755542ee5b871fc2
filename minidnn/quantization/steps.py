"""The steps of an int8 program. Each keeps the float op's buffers, as names for its values."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from minidnn import ops
from minidnn.buffers import Array, Buffer, Storage
from minidnn.ir.tables import Connections
from minidnn.runtime.inference import values_of

LOWEST, HIGHEST = -128, 127
MULTIPLIER_BITS = 32  # As Arm's SMMLAR has it, so a multiplier stands for less than a half.
ADDEND_BITS = 16


class Grid(NamedTuple):
    """The byte q stands for scale * (q - zero). The scale is a float32."""

    scale: float
    zero: int

    @staticmethod
    def covering(low: float, high: float, finest: float = 0.0) -> Grid:
        low, high = min(low, 0.0), max(high, 0.0)
        scale = float(np.float32(max((high - low) / 255, finest, 2.0**-100 if high > low else 1)))
        return Grid(scale, round(LOWEST - low / scale))

    def quantized(self, values: Array | float) -> Array:
        with np.errstate(over="ignore"):
            steps = np.rint(np.asarray(values, np.float32) / np.float32(self.scale))
        return np.asarray(np.clip(steps + self.zero, LOWEST, HIGHEST), np.int8)

    def real(self, q: Array) -> Array:
        return np.asarray((q.astype(np.float32) - self.zero) * np.float32(self.scale))


def weight_scales(kernel: Array) -> Array:
    """For each channel of the last axis, the step that makes its largest weight 127."""
    largest = np.abs(kernel).reshape(-1, kernel.shape[-1]).max(axis=0)
    return np.asarray(np.maximum(largest / HIGHEST, 2.0**-100), np.float32)


class Convolve(ops.Op):
    """y = clip(rescale(max pool(x * weights + bias), addend)), rounded once.

    The sums are int32 steps of x's scale times `scales`. `conv` has the shapes and the window.
    """

    conv: ops.Conv
    x: Buffer
    addend: Buffer | None
    y: Buffer
    weights: Array
    scales: Array
    bias: Array
    multipliers: Array  # Of the sums, with MULTIPLIER_BITS after the point.
    addend_multiplier: int  # With ADDEND_BITS.
    pool: ops.Pool | None
    sides: tuple[int, int]  # Of the pool's windows, which lie side by side.
    limits: tuple[int, int]


class Lookup(ops.Op):
    """y = table[x + 128]. With no table the bytes stay, and only their grid changes."""

    x: Buffer
    y: Buffer
    table: Array | None
    source: ops.Op | None  # The float op, if there is more to it than a change of grid.


class Combine(ops.Op):
    """y = (k0 a + k1 b + k2 a b) / 2^shift, each less its zero. A constant operand is int8."""

    a: Buffer
    b: Buffer
    y: Buffer
    factors: tuple[int, ...]
    shift: int
    source: ops.Binary


class Average(ops.Op):
    """y = a window's sum * multiplier / 2^shift, each less its zero."""

    x: Buffer
    y: Buffer
    gain: float  # 2^shift times x's scale over y's.
    shift: int
    source: ops.Pool

    @property
    def summing_tables(self) -> Buffer:
        axes = Connections.unpack(values_of(self.source.tables)).axes
        return Buffer.constant(Connections(tuple(axis.summing() for axis in axes)).pack())

    @property
    def multipliers(self) -> Array:
        """For each window."""
        axes = Connections.unpack(values_of(self.source.tables)).axes
        divisors = functools.reduce(np.multiply.outer, (axis.divisors * 1.0 for axis in axes))
        return np.asarray(np.rint(self.gain / divisors), np.int32)


class Program(NamedTuple):
    """Float ops, then steps, then float softmaxes. Copy, Fill and max Pool ops are steps too."""

    front: Sequence[ops.Op]
    steps: Sequence[ops.Op]
    back: Sequence[ops.Softmax]
    grids: Mapping[Storage, Grid]
    inputs: Sequence[Buffer]
    int8_inputs: Sequence[Buffer]
    int8_outputs: Sequence[Buffer]
    outputs: Sequence[Buffer]
