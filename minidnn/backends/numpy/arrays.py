"""Ops that combine, sum and move whole arrays."""

from __future__ import annotations

from typing import Any

import numpy as np

from minidnn.buffers import Array
from minidnn.ops import Strided


def binary(op: Any) -> None:
    if op.function == "not_less":
        op.y[...] = ~(op.a < op.b)
    else:  # The others have NumPy's names.
        getattr(np, op.function)(op.a, op.b, out=op.y)


def _reduced_axes(op: Any) -> tuple[int, ...]:
    return tuple(axis for axis, length in enumerate(op.y.shape) if length == 1)


def reduce(op: Any) -> None:
    op.y[...] = op.x.sum(axis=_reduced_axes(op), keepdims=True, dtype=np.float64)


def reduce_max(op: Any) -> None:
    op.y[...] = op.x.max(axis=_reduced_axes(op), keepdims=True)


def matmul(op: Any) -> None:
    np.matmul(op.a, op.b, out=op.y)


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
