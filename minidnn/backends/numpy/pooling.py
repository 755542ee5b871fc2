"""Pooling: gather each window through the tables, then reduce it."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from minidnn.buffers import Array, Shape
from minidnn.tables import Connections, Lists


def forward(op: Any) -> None:
    tables = Connections.unpack(op.tables)
    cells, real = _windows([axis.out2in for axis in tables.axes], tables.input_shape)
    windows = _gathered(op.x, cells)
    if op.reducer == "max":
        winner = _winning_tap(windows)
        y = np.take_along_axis(windows, winner[:, None], axis=1)
        if op.indices is not None:
            op.indices[...] = cells[winner, np.arange(cells.shape[1])[:, None]].reshape(op.y.shape)
    elif op.reducer == "sum":
        y = _masked(windows, real).sum(axis=1, dtype=np.float64) / _divisors(tables)
    else:
        y = _norm(_masked(windows, real).astype(np.float64), op.p, op.signed)
    op.y[...] = y.reshape(op.y.shape)


def grad(op: Any) -> None:
    tables = Connections.unpack(op.tables)
    readers, real = _windows([axis.in2out for axis in tables.axes], tables.output_shape)
    dy = _flat(op.dy).astype(np.promote_types(op.dy.dtype, np.float32), copy=False)
    if op.reducer == "max":
        own_position = np.arange(readers.shape[1], dtype=np.int32)[:, None]
        shares = _masked(
            _gathered(dy, readers), real & (_gathered(op.indices, readers) == own_position)
        )
    elif op.reducer == "sum":
        shares = _masked(_gathered(dy / _divisors(tables).astype(dy.dtype), readers), real)
    else:
        x = _flat(op.x)[:, None].astype(np.float64)
        ratio = (x if op.signed else np.abs(x)) / _gathered(op.y, readers)
        slope = ratio ** (op.p - 1) * (1 if op.signed else np.sign(x))
        shares = _masked(_gathered(dy, readers) * slope, real & (x != 0))
    op.dx[...] = shares.sum(axis=1).reshape(op.dx.shape)


def gather(op: Any) -> None:
    op.y[...] = np.take_along_axis(op.x, op.indices, axis=1)


def scatter(op: Any) -> None:
    samples, _, channels = op.x.shape
    total = np.zeros(op.y.shape, np.promote_types(op.y.dtype, np.float32))
    np.add.at(total, (np.arange(samples)[:, None, None], op.indices, np.arange(channels)), op.x)
    op.y[...] = total


def _flat(x: Array) -> Array:
    return x.reshape(len(x), -1, x.shape[-1])


def _gathered(x: Array, cells: Array) -> Array:
    """(batch, taps, windows, channels)."""
    return np.take(_flat(x), cells, axis=1)


def _masked(values: Array, keep: Array) -> Array:
    return values if keep.all() else np.where(keep, values, 0)


def _windows(lists: Sequence[Lists], lengths: Shape) -> tuple[Array, Array]:
    """The product of the axes' lists, as flat cells (taps, windows), and which taps are real.

    A list shorter than the longest repeats its last cell, which changes no maximum.
    """
    cells, real = np.zeros((1, 1), np.int32), np.ones((1, 1), bool)
    for axis, length in zip(lists, lengths, strict=True):
        taps = np.arange(max(axis.counts.max(), 1))[:, None]
        at = axis.starts[:-1] + np.minimum(taps, axis.counts - 1)
        along = np.append(axis.cells, 0)[at]
        shape = (len(cells) * len(taps), -1)
        cells = (cells[:, None, :, None] * length + along[:, None]).reshape(shape)
        real = (real[:, None, :, None] & (taps < axis.counts)[:, None]).reshape(shape)
    return cells, real[..., None]


def _divisors(tables: Connections) -> Array:
    per_axis = [axis.divisors.astype(np.float64) for axis in tables.axes]
    return np.reshape(functools.reduce(np.multiply.outer, per_axis), (-1, 1))


def _winning_tap(windows: Array) -> Array:
    """The first maximum, or the last NaN. Ranking the hits is much faster than argmax here."""
    taps = windows.shape[1]
    rank = np.arange(taps, dtype=np.min_scalar_type(taps))[:, None, None]
    best = windows.max(axis=1, keepdims=True)
    winner = taps - 1 - ((windows == best) * rank[::-1]).max(axis=1)
    if np.isnan(best).any():
        winner = np.where(np.isnan(best[:, 0]), (np.isnan(windows) * rank).max(axis=1), winner)
    return np.asarray(winner)


def _norm(windows: Array, p: float, signed: bool) -> Array:
    """Dividing by the largest magnitude first keeps the powers from overflowing."""
    largest = np.abs(windows).max(axis=1)
    unit = np.where(np.isfinite(largest) & (largest > 0), largest, 1)
    scaled = (windows if signed else np.abs(windows)) / unit[:, None]
    return np.asarray(unit * (scaled**p).sum(axis=1) ** (1 / p))
