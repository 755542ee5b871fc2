"""Weighted lists, warps, and the draws that augmentation is made from."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from minidnn import ops
from minidnn.backends.conformance.sketch import Case, Sketch
from minidnn.buffers import Buffer, Shape


def _resample(sketch: Sketch, outer: int, inner: int) -> None:
    """Lists of every length from none, in any order."""
    starts = Buffer.constant(np.array([0, 0, 2, 3, 8, 8, 10], np.int32))
    cells = Buffer.constant(np.array([0, 1, 4, 4, 0, 1, 3, 3, 1, 4], np.int32))
    weights = Buffer.constant(np.linspace(-1, 2, cells.size, dtype=np.float32))
    x, y = sketch.input("x", (outer, 5, inner)), sketch.output("y", (outer, 6, inner))
    sketch.add(ops.Resample(x, starts, cells, weights, y))


def _warp(sketch: Sketch, shape: Shape) -> None:
    # Sixteenths give exact positions, some of them ties. The last sample misses its image.
    values = np.round(16 * sketch.normal(sketch.batch, 2, 3) * [0.5, 0.5, 1]) / 16 + np.eye(2, 3)
    values[-1, :, 2] = -1e12, 1e12
    x, matrix = sketch.input("x", shape), sketch.feed("matrix", values.astype(np.float32))
    labels = sketch.feed("labels", sketch.rng.integers(-1, 9, x.shape, dtype=np.int32))
    sketch.add(
        ops.Warp(x, matrix, sketch.output("y", shape)),
        ops.Warp(x, matrix, sketch.output("dx", shape), "transposed"),
        ops.Warp(x, matrix, sketch.output("nearest", shape), "nearest"),
        ops.Warp(labels, matrix, sketch.output("moved", shape, np.int32), "nearest"),
    )


def _draw(sketch: Sketch, size: int, normal: bool) -> None:
    sketch.exact = not normal
    sketch.add(ops.Draw(sketch.random(), sketch.output("y", (size,)), 2, normal))


def _motion(sketch: Sketch, **settings: Any) -> None:
    sketch.add(ops.Motion(sketch.random(), sketch.output("y", (2, 3)), 4, **settings))


def cases() -> Iterator[Case]:
    for batch, outer, inner in ((1, 1, 131), (3, 4, 1), (19, 3, 16)):
        yield Case(f"resample-{inner}", _resample, batch, outer=outer, inner=inner)
    for shape in ((5, 19, 3), (3, 70, 1), (1, 33, 4), (5, 1, 2), (4, 5, 17)):
        yield Case(f"warp-{shape[-1]}", _warp, 19, shape=shape)
    yield Case("draw-one", _draw, 19, size=1, normal=False)
    yield Case("draw-uniform", _draw, size=37, normal=False)
    yield Case("draw-normal", _draw, size=1031, normal=True)
    yield Case("motion-flip", _motion, 19, mirror=(False, True))
    ranges = {"reach": (2, 5), "half_turns": (-0.75, 1.0), "zoom": (0.5, 3.0)}
    yield Case("motion-of-all-kinds", _motion, 19, mirror=(True, False), **ranges)
