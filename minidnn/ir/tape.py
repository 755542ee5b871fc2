"""The list that layers write their forward ops to, with shorthands for the common ones."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from minidnn import ops
from minidnn.buffers import Array, Buffer, Shape, Space, broadcast_strides, row_major_strides
from minidnn.ir.tables import Lists


def with_rank(x: Buffer, rank: int) -> Buffer:
    """Adds axes of length 1 in front, but after a batch axis."""
    return x.reshape(*x.shape[: x.batched], *(1,) * (rank - len(x.shape)), *x.shape[x.batched :])


def volume(x: Buffer) -> Buffer:
    """A view with five axes: (batch, depth, height, width, channels), or those of a kernel."""
    return with_rank(x, 5)


def by_channel(x: Buffer) -> Buffer:
    """A view as (batch, positions, channels)."""
    return x.reshape(x.shape[0], -1, x.shape[-1])


class Tape:
    def __init__(self, batch: int, dtype: Any, training: bool = False) -> None:
        self.batch = batch
        self.dtype = np.dtype(dtype)
        self.training = training
        self.ops: list[ops.Op] = []
        self.layer = ""
        self.random = Buffer.new(Space.INPUT, (2,), np.uint32, name="random")
        # For a Host op: `function(memo, *output gradients)` returns its inputs' gradients.
        self.host_gradients: dict[ops.Op, Callable[..., Sequence[Array]]] = {}
        self.stopped: set[ops.Op] = set()  # They pass no gradient back.
        # (running, batch value, keep, take): applied once the step is known to be sound.
        self.blends: list[tuple[Buffer, Buffer, float, float]] = []
        self._streams = 0

    def emit(self, op: ops.AnyOp) -> ops.AnyOp:
        op.layer = self.layer
        self.ops.append(op)
        return op

    def stream(self) -> int:
        self._streams += 1
        return self._streams

    def input(self, name: str, shape: Shape, dtype: Any = None) -> Buffer:
        shape = (self.batch, *shape)
        return Buffer.new(Space.INPUT, shape, dtype or self.dtype, batched=True, name=name)

    def new(self, shape: Shape, dtype: Any = None) -> Buffer:
        """A temporary holding `shape` for each sample."""
        return Buffer.new(Space.TEMPORARY, (self.batch, *shape), dtype or self.dtype, batched=True)

    def like(self, buffer: Buffer, dtype: Any = None) -> Buffer:
        return buffer.like(dtype)

    def zeros(self, like: Buffer) -> Buffer:
        return self.emit(ops.Fill(like.like())).y

    def constant(self, values: Any) -> Buffer:
        return Buffer.constant(np.array(values, self.dtype))

    def map(self, function: str, x: Buffer, a: float = 0.0, b: float = 0.0) -> Buffer:
        return self.emit(ops.Map(function, x, self.like(x), a, b)).y

    def binary(self, function: ops.Combiner, a: Buffer, b: Buffer, tie: float = 0.5) -> Buffer:
        """Broadcasts as NumPy does, but keeps batch axes in front."""
        rank = max(len(a.shape), len(b.shape))
        a, b = with_rank(a, rank), with_rank(b, rank)
        shape = np.broadcast_shapes(a.shape, b.shape)
        y = Buffer.new(Space.TEMPORARY, shape, a.dtype, batched=a.batched or b.batched)
        return self.emit(ops.Binary(function, a, b, y, tie)).y

    def sum(self, x: Buffer, axes: Sequence[int]) -> Buffer:
        """`axes` count from 0 within a sample, and keep a length of 1."""
        return self.emit(ops.Reduce(x, self.reduced(x, axes))).y

    def mean(self, x: Buffer, axes: Sequence[int]) -> Buffer:
        total = self.sum(x, axes)
        return self.binary("divide", total, self.constant(x.size // total.size))

    def reduced(self, x: Buffer, axes: Sequence[int]) -> Buffer:
        return self.new(tuple(1 if at in axes else size for at, size in enumerate(x.shape[1:])))

    def matmul(self, a: Buffer, b: Buffer) -> Buffer:
        return self.emit(ops.MatMul(a, b, self.new((*a.shape[1:-1], b.shape[-1])))).y

    def repeated(self, x: Buffer, shape: Shape) -> Buffer:
        """`x`, of this rank with a batch axis or one of length 1, broadcast to every sample."""
        if not x.batched:
            return self.binary("add", self.emit(ops.Fill(self.new(shape))).y, x)
        source = ops.Strided(broadcast_strides(x.shape[1:]))
        return x if x.shape[1:] == shape else self.select(x, shape, source)

    def stop_gradient(self, x: Buffer) -> Buffer:
        y = self.copy(x, x.like())
        self.stopped.add(self.ops[-1])
        return y

    def copy(self, x: Buffer, y: Buffer) -> Buffer:
        size = x.size // self.batch if x.batched else x.size
        return self.emit(ops.Copy(x, y, (size,), ops.Strided((1,)), ops.Strided((1,)))).y

    def select(self, x: Buffer, shape: Shape, source: ops.Strided) -> Buffer:
        """A strided view of each sample, copied to a new buffer."""
        target = ops.Strided(row_major_strides(shape))
        return self.emit(ops.Copy(x, self.new(shape), shape, source, target)).y

    def resample(self, x: Buffer, axis: int, lists: Lists, weights: Array) -> Buffer:
        """Weighted sums of the listed cells along `axis`, which counts from 0 within a sample."""
        before, length, after = x.shape[1 : axis + 1], x.shape[axis + 1], x.shape[axis + 2 :]
        y = self.new((*before, len(lists.counts), *after))
        starts, cells = (Buffer.constant(part.astype(np.int32)) for part in lists)
        read = x.reshape(self.batch, math.prod(before), length, -1)
        written = y.reshape(*read.shape[:2], -1, read.shape[3])
        self.emit(ops.Resample(read, starts, cells, self.constant(weights), written))
        return y

    def draw(self, shape: Shape, normal: bool = False) -> Buffer:
        return self.emit(ops.Draw(self.random, self.new(shape), self.stream(), normal)).y

    def permute(self, x: Buffer, axes: Sequence[int]) -> Buffer:
        """`axes` count from 0 within a sample."""
        shape, strides = x.shape[1:], row_major_strides(x.shape[1:])
        source = ops.Strided(tuple(strides[axis] for axis in axes))
        return self.select(x, tuple(shape[axis] for axis in axes), source)

    def crop(self, x: Buffer, corner: Shape, shape: Shape) -> Buffer:
        return self.select(x, shape, _window(x, corner))

    def paste(self, x: Buffer, y: Buffer, corner: Shape) -> None:
        block = x.shape[1:]
        self.emit(ops.Copy(x, y, block, ops.Strided(row_major_strides(block)), _window(y, corner)))

    def pad(self, x: Buffer, corner: Shape, shape: Shape) -> Buffer:
        y = self.emit(ops.Fill(self.new(shape))).y
        self.paste(x, y, corner)
        return y


def _window(x: Buffer, corner: Shape) -> ops.Strided:
    strides = row_major_strides(x.shape[1:])
    return ops.Strided(strides, int(np.dot(strides, corner)))
