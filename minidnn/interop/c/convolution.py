"""The call of `kernels/conv.h` for a convolution: its weights' layout, and each target's tile."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from minidnn import ops
from minidnn.buffers import Array, Buffer
from minidnn.interop.c.fusion import Fused, Pooling
from minidnn.runtime.inference import values_of

WIDEST_VECTOR = 16
# Weights up to this size stay in the first cache while the pixels go by.
CACHED_BYTES = 40 * 1024


class Target(NamedTuple):
    lanes: int
    registers: int  # That a tile may fill with its sums and a row of weights.


# In the order of BY_TARGET: AVX-512, AVX, NEON, SSE or WebAssembly, and plain C.
TARGETS = (Target(16, 31), Target(8, 15), Target(4, 28), Target(4, 12), Target(1, 14))


class Axis(NamedTuple):
    """As in conv.h."""

    length: int
    outputs: int
    taps: int = 1
    stride: int = 1
    dilation: int = 1
    before: int = 0

    @property
    def origins(self) -> Array:
        return np.arange(self.outputs) * self.stride - self.before

    @property
    def padded_outputs(self) -> tuple[int, int]:
        """How many outputs at each end read padding."""
        ends = self.origins + (self.taps - 1) * self.dilation
        return int((self.origins < 0).sum()), int((ends >= self.length).sum())


def axes_of(conv: ops.Conv, pooling: Pooling) -> list[Axis]:
    """Without the outputs that the pool drops. A product of matrices is one long row."""
    sides = zip(conv.y.shape[1:4], (1, pooling.height, pooling.width), strict=True)
    outputs = [count - count % side for count, side in sides]
    sizes = conv.x.shape[1:4], outputs, conv.weights.shape[:3], *conv.window
    axes = [Axis(*axis) for axis in zip(*sizes, strict=True)]
    if pooling == Pooling() and all(axis == Axis(axis.length, axis.length) for axis in axes):
        pixels = math.prod(outputs)
        return [Axis(1, 1), Axis(1, 1), Axis(pixels, pixels)]
    return axes


def lead(axes: list[Axis], pooling: Pooling, ahead: int, x_bytes: int, y_bytes: int) -> int:
    """How far before x the result must start, if it is to overwrite no pixel that is still needed.

    The bytes are those of a pixel. Outputs come in row-major order, and up to `ahead` of a row
    are worked on together.
    """
    cells = np.ix_(*(np.clip(axis.origins, 0, axis.length - 1) for axis in axes))
    first_read = np.ravel_multi_index(cells, [axis.length for axis in axes]).ravel()
    needed = np.minimum.accumulate(first_read[::-1])[::-1]
    planes, rows, columns = np.ix_(*(np.arange(axis.outputs) for axis in axes))
    height, width = axes[1].outputs, axes[2].outputs
    pooled_rows = (planes * height + rows) // pooling.height
    last_written = (pooled_rows * width + np.minimum(columns + ahead, width) - 1) // pooling.width
    written = np.maximum.accumulate(last_written.ravel()) + 1
    return max(int((written * y_bytes - needed * x_bytes).max()), 0)


class Convolution:
    """Chooses how one convolution is computed."""

    def __init__(self, op: Fused, conv: ops.Conv) -> None:
        self.conv, self.pooling = conv, op.pooling
        self.axes = axes_of(conv, op.pooling)
        self.channels, outputs = conv.x.shape[-1], conv.y.shape[-1]
        self.depthwise = 1 < conv.groups == self.channels == outputs
        self.groups = 1 if self.depthwise else conv.groups
        self.filters, self.run = outputs // self.groups, self.channels // conv.groups
        self.rows = conv.weights.size // outputs
        width = self.axes[2]
        self.left, self.right = width.padded_outputs
        if conv.groups == width.dilation == 1 and self.left == self.right == 0:
            # The taps of a row lie side by side, and so are one.
            self.axes[2], self.run = width._replace(taps=1), self.run * width.taps
        is_small = conv.weights.nbytes <= CACHED_BYTES
        self.by_pixel = self.groups == 1 and (is_small or self.depthwise)
        has_panels = self.filters % WIDEST_VECTOR == 0 and not is_small
        self.panel = WIDEST_VECTOR if has_panels else self.filters
        self.tiles = [min(self._tiles(target))[1:] for target in TARGETS]

    def shape(self) -> dict[str, Any]:
        pixels, vectors = zip(*self.tiles, strict=True)
        fields = "channels groups filters run depthwise left right panel by_pixel"
        return {
            **dict(zip(("depth", "height", "width"), self.axes, strict=True)),
            **{field: getattr(self, field) for field in fields.split()},
            "pixels": f"BY_TARGET{pixels}",
            "vectors": f"BY_TARGET{vectors}",
            "pool_height": self.pooling.height,
            "pool_width": self.pooling.width,
            "averages": self.pooling.averages,
        }

    def constants(self) -> dict[str, Buffer | None]:
        conv = self.conv
        panels = values_of(conv.weights).reshape(self.rows, -1, self.panel).swapaxes(0, 1)
        bias = values_of(conv.bias) if conv.bias else np.zeros(conv.y.shape[-1], np.float32)
        zeros = np.zeros(self.filters if self.depthwise else self.run, np.float32)
        spare = -self.filters % WIDEST_VECTOR  # The kernel loads whole vectors.
        return {
            "weights": Buffer.constant(np.pad(panels.ravel(), (0, spare))),
            "bias": Buffer.constant(np.pad(bias.ravel(), (0, spare))),
            "zeros": Buffer.constant(zeros) if self.left or self.right else None,
        }

    def leads(self) -> dict[Buffer, int]:
        if not self.by_pixel:
            return {}
        ahead = max(pixels for pixels, _ in self.tiles)
        sizes = 4 * self.channels, 4 * self.filters
        return {self.conv.x: lead(self.axes, self.pooling, ahead, *sizes)}

    def _tiles(self, target: Target) -> list[tuple[float, int, int]]:
        """The cost of a row, the pixels and the vectors, for each tile that the target can hold."""
        columns, side = self.axes[2].outputs, self.pooling.width
        needed, tiles = -(-self.filters // target.lanes), []
        for vectors in range(1, min(needed, 8) + 1):
            width = vectors * target.lanes
            if self.panel < self.filters and width % self.panel and self.panel % width:
                continue
            most = target.registers // vectors - 1
            for pixels in range(side, min(max(most, 1), columns) + 1, side):
                whole, rest = divmod(needed, vectors)
                cycles = whole * self._cycles(target, pixels, vectors)
                cycles += self._cycles(target, pixels, rest) if rest else 0
                tiles.append((cycles * -(-columns // pixels), pixels, vectors))
        return tiles

    def _cycles(self, target: Target, pixels: int, vectors: int) -> float:
        """Of one step, with two loads and two multiply-adds a cycle, each of which takes four."""
        products = pixels * vectors
        loads = vectors + (products if self.depthwise else pixels)
        is_cached = 4 * self.rows * vectors * target.lanes <= CACHED_BYTES
        fetching = 0 if is_cached else vectors * target.lanes / 8
        return max(products / 2, loads / 2, 4, fetching) + (loads + fetching + 2) / 8
