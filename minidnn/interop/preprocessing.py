"""What an export says about its images, so that another program can prepare them as we do."""

from __future__ import annotations

from typing import Any

import numpy as np

from minidnn.classify import EIGHT_BIT, PIXEL_RANGE, image_shape, reading_of
from minidnn.data.decoding import DRAFT_MARGIN
from minidnn.errors import ShapeError
from minidnn.model import Model

_MODES = {1: "L", 3: "RGB"}


def image_rule(net: Model) -> dict[str, Any] | None:
    """The rule of `classify`, in Pillow's terms. None for a network that takes no image files."""
    try:
        height, width, channels = image_shape(net)
    except ShapeError:
        return None
    pixels = net.metadata.get(PIXEL_RANGE, EIGHT_BIT)
    if channels not in _MODES or np.shape(pixels) != (2,):
        return None
    black, white = pixels
    description = (
        f"Turn each image upright, lay it over white, convert it to {_MODES[channels]!r}, and "
        f"resize it uncropped with Pillow's resize(({width}, {height}), BILINEAR). That filter "
        "antialiases: a plain bilinear resize, such as OpenCV's, changes answers. "
        f"Pixels go from {black:g} to {white:g}."
    )
    reading = reading_of(net)
    if reading["ground"] == "auto":
        description += " White strokes on a transparent ground go over black."
    if reading["depth"] != 16:
        description += " Keep a 16-bit image's own values, which that conversion would clip."
    return {
        "height": height,
        "width": width,
        "mode": _MODES[channels],
        "resize": "bilinear",
        "antialias": True,
        "crop": False,
        "jpeg_draft": DRAFT_MARGIN * max(height, width),
        **reading,
        "description": description,
    }
