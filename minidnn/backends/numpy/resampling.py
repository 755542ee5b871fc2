"""Reading between the cells: by weighted lists, or through each sample's own matrix."""

from __future__ import annotations

from typing import Any

import numpy as np

from minidnn.ops import NEAREST_OFFSET


def resample(op: Any) -> None:
    read = np.diff(op.starts) > 0  # reduceat cannot sum an empty list.
    terms = op.x.take(op.cells, axis=2) * op.weights[:, None]
    op.y[...] = 0
    op.y[:, :, read] = np.add.reduceat(terms, op.starts[:-1][read], axis=2)


def warp(op: Any) -> None:
    samples, height, width, channels = op.x.shape
    x, y = (array.reshape(samples, -1, channels) for array in (op.x, op.y))
    lengths = np.array([[height], [width]])
    centre = (lengths - 1) / 2
    own = np.indices((height, width)).reshape(2, -1) - centre
    positions = op.matrix[..., :2] @ own + op.matrix[..., 2:] + centre  # (samples, 2, cells)

    def locate(cells: Any) -> tuple[Any, Any]:
        """An index into `x`, and where the cells are inside it."""
        inside = ((cells >= 0) & (cells < lengths)).all(axis=1)
        flat = np.where(inside, cells[:, 0] * width + cells[:, 1], 0).astype(np.int64)
        return (np.arange(samples)[:, None], flat), inside[..., None]

    if op.mode == "nearest":
        index, inside = locate(np.floor(positions + NEAREST_OFFSET))
        y[...] = np.where(inside, x[index], -1 if x.dtype == np.int32 else 0)
        return
    y[...] = 0
    for corner in np.ndindex(2, 2):
        cells = np.floor(positions) + np.reshape(corner, (2, 1))
        weights = (1 - np.abs(positions - cells)).prod(axis=1)[..., None].astype(x.dtype)
        index, inside = locate(cells)
        if op.mode == "transposed":
            np.add.at(y, index, np.where(inside, weights * x, 0))
        else:
            y += np.where(inside, weights * x[index], 0)
