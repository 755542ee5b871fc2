"""Recurrent cells, a step at a time. See the layers for their formulas.

A cell takes the gates' sums from the input and from the hidden state, and the states h and c. It
returns the new states and what its gradient needs.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from minidnn.backends.numpy.maps import sigmoid
from minidnn.buffers import Array


def _step(cell: str, x: Array, hidden: Array, h: Array, c: Array) -> tuple[Array, Array, Any]:
    if cell == "gru":
        (xr, xz, xn), (hr, hz, hn) = np.hsplit(x, 3), np.hsplit(hidden, 3)
        r, z = sigmoid(xr + hr), sigmoid(xz + hz)
        n = np.tanh(xn + r * hn)
        return n + z * (h - n), c, (r, z, n, hn)
    if cell == "lstm":
        i, f, g, o = np.hsplit(x + hidden, 4)
        i, f, g, o = sigmoid(i), sigmoid(f), np.tanh(g), sigmoid(o)
        c = f * c + i * g
        return o * np.tanh(c), c, (i, f, g, o, c)
    return np.tanh(x + hidden) if cell == "tanh" else np.maximum(x + hidden, 0), c, ()


def _in_order(op: Any, *arrays: Array | None) -> list[Any]:
    """Views with the steps first, in the order that they are taken."""
    return [x if x is None else x.swapaxes(0, 1)[:: -1 if op.reverse else 1] for x in arrays]


def forward(op: Any) -> None:
    x, y, saved = _in_order(op, op.x, op.y, op.saved)
    h = c = np.zeros_like(y[0])
    for t in range(len(y)):
        h, c, kept = _step(op.cell, x[t], h @ op.weights + op.bias, h, c)
        y[t] = h
        if saved is not None:
            saved[t] = np.hstack(kept)


def grad(op: Any) -> None:
    y, saved, dy, dx, dhidden = _in_order(op, op.y, op.saved, op.dy, op.dx, op.dhidden)
    dh = dc = np.zeros_like(y[0])
    for t in reversed(range(len(y))):
        dh = dh + dy[t]
        if op.cell == "gru":
            r, z, n, hn = np.hsplit(saved[t], 4)
            dn = dh * (1 - z) * (1 - n * n)
            dr, dz = dn * hn * r * (1 - r), dh * ((y[t - 1] if t else 0) - n) * z * (1 - z)
            dx[t], dhidden[t] = np.hstack((dr, dz, dn)), np.hstack((dr, dz, dn * r))
            dh = dhidden[t] @ op.weights.T + dh * z
            continue
        if op.cell == "lstm":
            i, f, g, o, c = np.hsplit(saved[t], 5)
            squashed, before = np.tanh(c), np.hsplit(saved[t - 1], 5)[4] if t else 0
            dc = dc + dh * o * (1 - squashed * squashed)
            di, df = dc * g * i * (1 - i), dc * before * f * (1 - f)
            dx[t] = np.hstack((di, df, dc * i * (1 - g * g), dh * squashed * o * (1 - o)))
            dc = dc * f
        else:
            dx[t] = dh * (1 - y[t] * y[t]) if op.cell == "tanh" else np.where(y[t] <= 0, 0, dh)
        dh = dx[t] @ op.weights.T
