"""Resize, in both directions."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from minidnn import arguments, layers
from minidnn.buffers import Array
from minidnn.interop.onnx import orders
from minidnn.interop.onnx.flows import Flow, UnsupportedError, taken
from minidnn.interop.onnx.nodes import Node, imports
from minidnn.interop.onnx.writer import Value, Writer, exports
from minidnn.layers.resizing import ROUNDING, grid_of

Grid = tuple[float, float]  # Output i reads the position start + i * step.


class _Change(NamedTuple):
    """Of one axis. The scale need not be new / old, since `new` is rounded down."""

    old: int
    new: int
    scale: Any
    roi: tuple[float, float] = (0, 1)


def _half_pixel(at: Array, axis: _Change) -> Any:
    return (at + 0.5) / axis.scale - 0.5


def _cropped(at: Array, axis: _Change) -> Any:
    start, stop = axis.roi
    share = at / (axis.new - 1) if axis.new > 1 else at * 0 + 0.5
    return (start + share * (stop - start)) * (axis.old - 1)


# Where in the input each output cell lies, by coordinate_transformation_mode.
_COORDINATES: dict[str, Callable[[Array, _Change], Any]] = {
    "half_pixel": _half_pixel,
    "align_corners": lambda at, axis: at * (axis.old - 1) / max(axis.new - 1, 1),
    "asymmetric": lambda at, axis: at / axis.scale,
    "pytorch_half_pixel": lambda at, axis: _half_pixel(at, axis) * (axis.new > 1),
    "half_pixel_symmetric": lambda at, axis: (
        _half_pixel(at, axis) + (axis.old - axis.new / axis.scale) / 2
    ),
    "tf_half_pixel_for_nn": lambda at, axis: (at + 0.5) / axis.scale,
    "tf_crop_and_resize": _cropped,
}
_ROUNDINGS: dict[str, Callable[[Array], Any]] = {
    "floor": np.floor,
    "ceil": np.ceil,
    "round_prefer_floor": lambda at: np.ceil(at - 0.5),
    "round_prefer_ceil": lambda at: np.floor(at + 0.5),
}


def _grid(mode: str, axis: _Change) -> Grid:
    """In float64, and with new / old for a scale that is only that, rounded."""
    is_ratio = math.isclose(axis.scale, axis.new / axis.old, rel_tol=3e-7)
    exact = axis._replace(scale=axis.new / axis.old if is_ratio else float(axis.scale))
    start, second = _COORDINATES[mode](np.arange(2.0), exact).tolist()
    return start, second - start


def _places(grid: Grid, axis: _Change) -> Array:
    return np.asarray(np.clip(grid[0] + grid[1] * np.arange(axis.new), 0, axis.old - 1))


def _mode_of(grids: list[Grid], axes: list[_Change]) -> str | None:
    """The first of the common modes that puts cells there, when scales are the sizes' ratios."""
    for mode in ("half_pixel", "align_corners", "asymmetric"):
        expected = (_grid(mode, axis._replace(scale=axis.new / axis.old)) for axis in axes)
        differences = map(np.subtract, map(_places, grids, axes), map(_places, expected, axes))
        if all(np.abs(difference).max() < ROUNDING for difference in differences):
            return mode
    return None


# Import.


@imports("Resize", "Upsample")
def _import(node: Node) -> Flow:
    node.require(keep_aspect_ratio_policy="stretch")
    # Beyond the edge a linear filter has one tap, so excluding that equals repeating the edge.
    node.ignore("cubic_coeff_a", "exclude_outside", "extrapolation_value")
    x, is_early, kind = node.flow(), node.context.opset < 11, node.attribute("mode", "nearest")
    mode = node.attribute(
        "coordinate_transformation_mode", "asymmetric" if is_early else "half_pixel"
    )
    rounding = node.attribute("nearest_mode", "floor" if is_early else "round_prefer_floor")
    if kind not in ("nearest", "linear", "bilinear"):
        raise UnsupportedError(f"mode={kind!r}")
    if mode not in _COORDINATES:
        raise UnsupportedError(f"coordinate_transformation_mode={mode!r}")
    changes = _changes(node, x, mode == "tf_crop_and_resize")
    shrinks = any(axis.scale < 1 for axis in changes.values())
    if node.attribute("antialias") and (
        shrinks or mode not in ("half_pixel", "pytorch_half_pixel")
    ):
        raise UnsupportedError("antialias=1")
    if kind != "nearest":
        # ONNX Runtime, like PyTorch, copies when the scales change no size.
        is_copy = all(axis.new == axis.old and axis.roi == (0, 1) for axis in changes.values())
        return x if is_copy else _interpolated(x, changes, mode)
    if is_early and shrinks:
        raise UnsupportedError("shrinking before opset 11")
    # Runtimes round in float32, which decides the cells that lie on a boundary.
    places = {
        at: _COORDINATES[mode](np.arange(axis.new, dtype=np.float32), axis)
        for at, axis in changes.items()
    }
    return _picked(
        x,
        {
            at: np.clip(_ROUNDINGS[rounding](places[at]), 0, axis.old - 1).astype(np.int64)
            for at, axis in changes.items()
        },
    )


def _changes(node: Node, x: Flow, crops: bool) -> dict[int, _Change]:
    axes = node.attribute("axes", range(x.rank + 1))
    scales = node.setting("scales", 1 if node.context.opset < 11 else 2)
    roi = node.constant(1).reshape(2, -1).T.tolist() if crops else [[0, 1]] * len(axes)
    if crops and (scales or not 0 <= np.min(roi) <= np.max(roi) <= 1):
        raise UnsupportedError("a roi that has scales, or that reaches outside the input")
    changes = {}
    for batch, given in [(1, scales)] if scales else node.trials(3):
        for axis, number, part in zip(axes, given, roi, strict=True):
            old = (batch, *x.shape)[axis]
            scale = np.float32(number if scales else number / old)
            if scale != 1 or part != [0, 1]:
                new = int(old * scale if scales else number)
                arguments.integer(node.operator, "a size", new)
                changes[node.axis(axis, x.rank)] = _Change(old, new, scale, tuple(part))
    return changes


def _interpolated(x: Flow, changes: Mapping[int, _Change], mode: str) -> Flow:
    kept = [axis for axis in range(x.rank) if axis not in changes]
    if not kept or x.rank > 4:  # Linear filters are separable.
        for at, axis in changes.items():
            outer, inner = x.shape[:at], x.shape[at + 1 :]
            image = x.viewed(math.prod(outer), axis.old, math.prod(inner))
            x = _interpolated(image, {1: axis}, mode).viewed(*outer, axis.new, *inner)
        return x
    channels = max(kept, key=x.handy_order.__getitem__)
    spatial = [axis for axis in range(x.rank) if axis != channels]
    axes = [changes.get(at, _Change(x.shape[at], x.shape[at], 1)) for at in spatial]
    grids = [_grid(mode, changes[at]) if at in changes else (0.0, 1.0) for at in spatial]
    plain: dict[str | None, Any] = {"half_pixel": {}, "align_corners": {"align_corners": True}}
    settings = plain.get(_mode_of(grids, axes), {"grid": grids})
    layer = layers.Resize([axis.new for axis in axes], **settings)
    return x.through(layer, orders.inverse([*spatial, channels]))


def _picked(x: Flow, sources: dict[int, Array]) -> Flow:
    factors = [len(sources[at]) // old if at in sources else 1 for at, old in enumerate(x.shape)]
    repeats = all(
        np.array_equal(cells, np.arange(x.shape[axis]).repeat(factors[axis]))
        for axis, cells in sources.items()
    )
    if sources and repeats and factors[0] == 1 and x.rank <= 4:
        kinds = {2: layers.AvgUnpool1D, 3: layers.Upsample2D, 4: layers.AvgUnpool3D}
        return x.spatial(kinds[x.rank](factors[1:]))
    is_plain = all(
        np.array_equal(cells, np.arange(len(cells)) * x.shape[axis] // len(cells))
        for axis, cells in sources.items()
    )
    if sources and is_plain and 0 not in sources and x.rank <= 4:
        sizes = [len(sources[at]) if at in sources else x.shape[at] for at in range(1, x.rank)]
        return x.spatial(layers.Resize(sizes, "nearest"))
    for axis, cells in sources.items():
        x = taken(x, axis, cells)
    return x


# Export.


@exports("Resize")
def _export(writer: Writer, layer: layers.Resize, x: Value) -> Value | None:
    grids, sizes = list(grid_of(layer, x.shape)), writer.output_shape[:-1]
    axes = [_Change(old, new, new / old) for old, new in zip(x.shape, sizes, strict=False)]
    mode = _mode_of(grids, axes)
    # ONNX Runtime 1.16 moves a Transpose past the Resize of a volume, and then refuses that.
    if mode is None or len(axes) > 2:
        return None
    scales = list(map(_scale, axes))
    if layer.mode == "nearest":
        # ONNX's operator is used only where its rounding in float32 picks our cells.
        for grid, axis, scale in zip(grids, axes, scales, strict=True):
            theirs = _COORDINATES[mode](np.arange(axis.new, dtype="f4"), axis._replace(scale=scale))
            ours = np.floor(_places(grid, axis) + ROUNDING)
            if not np.array_equal(np.floor(np.clip(theirs, 0, axis.old - 1)), ours):
                return None
    kind = {"mode": "nearest", "nearest_mode": "floor"}
    return writer.map(
        "Resize",
        writer.channels_first(x),
        "",
        [1, 1, *scales],
        coordinate_transformation_mode=mode,
        **(kind if layer.mode == "nearest" else {"mode": "linear"}),
    )


def _scale(axis: _Change) -> np.float32:
    """Runtimes round the size down, so the scale must not fall short."""
    scale = np.float32(axis.scale)
    return scale if float(scale) * axis.old >= axis.new else np.nextafter(scale, np.float32(np.inf))
