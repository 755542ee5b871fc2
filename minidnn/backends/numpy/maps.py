"""Elementwise functions, and softmax."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from minidnn.buffers import Array

Function = Callable[[Array, float, float], Any]


def sigmoid(x: Array) -> Array:
    return np.asarray(1 / (1 + np.exp(-x)))


def log_softmax(x: Array) -> Array:
    shifted = x - x.max(axis=-1, keepdims=True)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True)))


def _normal_cdf(x: Array) -> Array:
    # NumPy has no erf of its own.
    return np.asarray(np.vectorize(math.erfc, otypes=[x.dtype])(-x / math.sqrt(2)) / 2)


def _normal_density(x: Array) -> Array:
    return np.asarray(np.exp(-x * x / 2) / math.sqrt(2 * math.pi))


def _hard_sigmoid(x: Array) -> Array:
    return np.asarray(np.clip(x + 3, 0, 6) / 6)


# name: (function, slope). Slopes in ops.GRADIENT_FROM_OUTPUT take y; the others take x.
FUNCTIONS: dict[str, tuple[Function, Function]] = {
    "relu": (lambda x, a, b: np.maximum(x, 0), lambda y, a, b: ~(y <= 0)),
    "sigmoid": (lambda x, a, b: sigmoid(x), lambda y, a, b: y * (1 - y)),
    "tanh": (lambda x, a, b: np.tanh(x), lambda y, a, b: 1 - y * y),
    "affine": (lambda x, a, b: x * a + b, lambda x, a, b: a),
    "clip": (np.clip, lambda x, a, b: ~((x <= a) | (x >= b))),
    "leaky_relu": (
        lambda x, a, b: np.where(x > 0, x, x * a),
        lambda x, a, b: np.where(x > 0, 1, a),
    ),
    "elu": (
        lambda x, a, b: b * np.where(x > 0, x, a * np.expm1(x)),
        lambda x, a, b: b * np.where(x > 0, 1, a * np.exp(x)),
    ),
    "gelu": (
        lambda x, a, b: x * _normal_cdf(x),
        lambda x, a, b: _normal_cdf(x) + x * _normal_density(x),
    ),
    "silu": (
        lambda x, a, b: x * sigmoid(x),
        lambda x, a, b: sigmoid(x) * (1 + x * sigmoid(-x)),
    ),
    "hard_sigmoid": (lambda x, a, b: _hard_sigmoid(x), lambda x, a, b: (np.abs(x) < 3) / 6),
    "hard_swish": (
        lambda x, a, b: x * _hard_sigmoid(x),
        lambda x, a, b: np.where(x <= -3, 0, np.where(x >= 3, 1, x / 3 + 0.5)),
    ),
    "softplus": (lambda x, a, b: np.logaddexp(x, 0), lambda x, a, b: sigmoid(x)),
    "softsign": (lambda x, a, b: x / (1 + np.abs(x)), lambda x, a, b: (1 + np.abs(x)) ** -2),
    "asinh": (lambda x, a, b: np.arcsinh(x), lambda x, a, b: 1 / np.hypot(x, 1)),
    "power": (lambda x, a, b: x**a, lambda x, a, b: a * x ** (a - 1) if a else 0),
    "exp": (lambda x, a, b: np.exp(x), lambda y, a, b: y),
    "log": (lambda x, a, b: np.log(x), lambda x, a, b: 1 / x),
    "sqrt": (lambda x, a, b: np.sqrt(x), lambda y, a, b: 0.5 / y),
    "abs": (lambda x, a, b: np.abs(x), lambda x, a, b: np.sign(x)),
    "erf": (
        lambda x, a, b: np.vectorize(math.erf, otypes=[x.dtype])(x),
        lambda x, a, b: np.exp(-x * x) * (2 / math.sqrt(math.pi)),
    ),
}


def forward(op: Any) -> None:
    op.y[...] = FUNCTIONS[op.function][0](op.x, op.a, op.b)


def grad(op: Any) -> None:
    slope = FUNCTIONS[op.function][1](op.saved, op.a, op.b)
    op.dx[...] = op.dy * slope
    if np.result_type(slope) == np.bool_ and not np.isfinite(op.dy).all():
        op.dx[~slope] = 0  # A closed gate passes nothing, where 0 * inf would be NaN.


def softmax(op: Any) -> None:
    powers = np.exp(op.x - op.x.max(axis=-1, keepdims=True))
    op.y[...] = powers / powers.sum(axis=-1, keepdims=True)


def softmax_grad(op: Any) -> None:
    op.dx[...] = op.y * (op.dy - (op.dy * op.y).sum(axis=-1, keepdims=True))
