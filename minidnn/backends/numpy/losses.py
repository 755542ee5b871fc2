"""Losses. Each gives, per row, the loss and the metric, and then the loss's gradient."""

from __future__ import annotations

from typing import Any

import numpy as np

from minidnn.backends.numpy.maps import log_softmax, sigmoid
from minidnn.buffers import Array
from minidnn.ops import PROBABILITY_FLOOR

Scored = tuple[Array, Array, Array]


def _hits(y: Array, target: Array) -> Array:
    return np.asarray(y.argmax(axis=-1) == target.argmax(axis=-1))


def _softmax_cross_entropy(y: Array, target: Array, smoothing: float) -> Scored:
    smoothed = target * (1 - smoothing) + smoothing / y.shape[-1]
    logs = log_softmax(y)
    loss = -np.where(smoothed == 0, 0, smoothed * logs).sum(axis=-1)
    return loss, _hits(y, target), np.exp(logs) * smoothed.sum(axis=-1, keepdims=True) - smoothed


def _cross_entropy(y: Array, target: Array, _: float) -> Scored:
    floored = np.maximum(y, PROBABILITY_FLOOR)
    return -(target * np.log(floored)).sum(axis=-1), _hits(y, target), -target / floored


def _sigmoid_cross_entropy(y: Array, target: Array, _: float) -> Scored:
    loss = np.maximum(y, 0) - y * target + np.log1p(np.exp(-np.abs(y)))
    hits = (y > 0) == (target > 0.5)
    return loss.mean(axis=-1), hits.mean(axis=-1), (sigmoid(y) - target) / y.shape[-1]


def _mse(y: Array, target: Array, _: float) -> Scored:
    error = y - target
    return (error**2).mean(axis=-1), np.abs(error).mean(axis=-1), 2 * error / y.shape[-1]


def _mae(y: Array, target: Array, epsilon: float) -> Scored:
    error = y - target
    counted = np.where(np.abs(error) <= epsilon, 0, error)
    slope = np.sign(counted) / y.shape[-1]
    return np.abs(counted).mean(axis=-1), np.abs(error).mean(axis=-1), slope


FUNCTIONS = {
    "softmax_cross_entropy": _softmax_cross_entropy,
    "cross_entropy": _cross_entropy,
    "sigmoid_cross_entropy": _sigmoid_cross_entropy,
    "mse": _mse,
    "mae": _mae,
}


def score(op: Any) -> None:
    target, counts = op.target, np.ones(op.y.shape[:2], bool)
    if target.dtype == np.int32:
        target = (target[..., None] == np.arange(op.y.shape[-1])).astype(op.y.dtype)
        counts = target.any(axis=-1)
    loss, metric, gradient = FUNCTIONS[op.function](op.y, target, op.setting)
    weights = np.ones_like(loss) if op.weights is None else op.weights
    op.scores[:, 0] = np.where(counts, weights * loss, 0).sum(axis=1)
    op.scores[:, 1] = np.where(counts, metric, 0).sum(axis=1)
    if op.dy is not None:
        op.dy[...] = np.where(counts[..., None], gradient * (op.scale * weights)[..., None], 0)
