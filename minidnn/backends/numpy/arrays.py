"""Ops that combine, sum and move whole arrays."""

from __future__ import annotations

from typing import Any

import numpy as np

from minidnn.buffers import Array
from minidnn.ops import Strided


def binary(op: Any) -> None:
    (np.add if op.function == "add" else np.multiply)(op.a, op.b, out=op.y)


def reduce(op: Any) -> None:
    axes = tuple(axis for axis, length in enumerate(op.y.shape) if length == 1)
    op.y[...] = op.x.sum(axis=axes, keepdims=True, dtype=np.float64)


def fill(op: Any) -> None:
    op.y[...] = 0


def copy(op: Any) -> None:
    def block(array: Array, where: Strided) -> Array:
        strides = np.array([array.size // op.samples, *where.strides]) * array.itemsize
        first = array.reshape(-1)[where.start :]
        return np.lib.stride_tricks.as_strided(first, (op.samples, *op.block), strides)

    block(op.y, op.target)[...] = block(op.x, op.source)


def host(op: Any) -> None:
    for output, values in zip(op.outputs, op.function(op.memo, *op.inputs), strict=True):
        output[...] = values
