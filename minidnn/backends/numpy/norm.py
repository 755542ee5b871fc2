"""Batch normalisation, on (batch, positions, channels)."""

from __future__ import annotations

from typing import Any

import numpy as np

from minidnn.buffers import Array


def _channel_sums(x: Array) -> Array:
    return np.asarray(x.sum(axis=(0, 1), dtype=np.float64))


def _standardised(op: Any) -> Array:
    return np.asarray((op.x - op.mean) / np.sqrt(op.variance + op.eps))


def moments(op: Any) -> None:
    # Two passes: the mean of squares loses the variance of values far from zero.
    op.mean[...] = op.x.mean(axis=(0, 1), dtype=np.float64)
    op.variance[...] = ((op.x - op.mean) ** 2).mean(axis=(0, 1), dtype=np.float64)


def forward(op: Any) -> None:
    op.y[...] = _standardised(op) * op.scale + op.shift


def grad_weights(op: Any) -> None:
    op.dscale[...] = _channel_sums(op.dy * _standardised(op))
    op.dshift[...] = _channel_sums(op.dy)


def grad_data(op: Any) -> None:
    dy = op.dy
    if op.dscale is not None:
        dy = dy - (op.dshift + _standardised(op) * op.dscale) / (op.x.size // op.mean.size)
    op.dx[...] = dy * (op.scale / np.sqrt(op.variance + op.eps))
