"""What the pictures share."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from minidnn.buffers import Array
from minidnn.errors import import_extra

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

# For any text that holds a name: matplotlib would read "$5 to $9" as a formula.
PLAIN: dict[str, Any] = {"parse_math": False, "usetex": False}
DOTS_PER_INCH = 110


def new_figure(width: float, height: float, title: str = "") -> Figure:
    module = import_extra("matplotlib.figure", "plot", "drawing pictures")
    figure: Figure = module.Figure((width, height), dpi=DOTS_PER_INCH)
    figure.set_layout_engine("constrained", w_pad=0.07, h_pad=0.07)
    if title:
        figure.suptitle(title, **PLAIN)
    return figure


def draw_image(axes: Axes, image: Array) -> None:
    """An image of (height, width, channels). Values other than 8-bit ones are stretched."""
    shown = image / 255 if image.dtype == np.uint8 else stretched(image)
    shown = shown if shown.shape[2] == 3 else shown.mean(axis=2)
    axes.imshow(shown, cmap="gray", vmin=0, vmax=1, interpolation="nearest")
    axes.set_axis_off()


def stretched(values: Array) -> Array:
    """Scaled to run from 0 to 1."""
    values = values.astype(np.float64) - values.min()
    return np.asarray(values / (values.max() or 1))


def mosaic(tiles: Array, columns: int, gap: int, background: float) -> Array:
    """Tiles of (count, height, width, channels), laid out in rows."""
    count, height, width, channels = tiles.shape
    rows = math.ceil(count / columns)
    cells = np.full((rows * columns, height + gap, width + gap, channels), background)
    cells[:count, :height, :width] = tiles
    grid = cells.reshape(rows, columns, *cells.shape[1:]).swapaxes(1, 2)
    return grid.reshape(rows * (height + gap), -1, channels)[:-gap, :-gap]
