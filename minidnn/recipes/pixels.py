"""What the values of a data set mean, judged by their type and range, and what a model takes."""

from __future__ import annotations

import itertools
import math
from typing import Any, NamedTuple

import numpy as np

from minidnn.classify import EIGHT_BIT, PIXEL_RANGE
from minidnn.data import Dataset, storage
from minidnn.data.images import depth_for
from minidnn.errors import DataError
from minidnn.layers import Rescale
from minidnn.network import Network

# Normalising 8-bit pixels multiplies them by 1/255 to about 1/50.
LARGEST_PIXEL_SCALE = 0.05


class Values(NamedTuple):
    low: float
    high: float
    # The usual [black, white] that holds them, or None if they look like no image format's.
    pixel_range: list[int] | None

    @property
    def span(self) -> tuple[float, float]:
        """What a new network scales to run from 0 to 1."""
        if self.pixel_range and self.high > sum(self.pixel_range) / 2:
            return self.pixel_range[0], self.pixel_range[1]
        return self.low, self.high if self.high > self.low else self.low + max(abs(self.low), 1)


def measure(data: Dataset) -> Values:
    x = data.x
    extremes = np.array([(chunk.min(), chunk.max()) for chunk in storage.chunks(x)], np.float64)
    low, high = float(extremes.min()), float(extremes.max())
    if not np.isfinite(extremes).all():
        raise DataError("the training images hold NaN or infinite values")
    usual = [EIGHT_BIT] if x.dtype == np.uint8 else [[0, 1], [-1, 1], EIGHT_BIT]
    if x.dtype.kind != "f":
        usual.append([0, 65535])
    if (depth := data.reading.get("depth", 16)) < 16:
        usual.insert(0, [0, 2**depth - 1])
    holding = (limits for limits in usual if limits[0] <= low and high <= limits[1])
    return Values(low, high, next(holding, None))


def reading(data: Dataset, values: Values) -> dict[str, Any]:
    """How to read an image file so that it is like this data, also if that came as arrays."""
    is_deep = data.x.dtype.name == "uint16"
    return {
        "depth": depth_for(int(values.high) if is_deep else None),
        "ground": "auto",
        **data.reading,
    }


def scales_pixels(net: Network) -> bool:
    """Whether a recipe made it, or it starts by shrinking its input as 8-bit pixels need."""
    first = itertools.takewhile(lambda layer: not layer.get_weights(), net.layers)
    scales = [np.abs(layer.scale).max() for layer in first if isinstance(layer, Rescale)]
    return PIXEL_RANGE in net.metadata or math.prod(scales) < LARGEST_PIXEL_SCALE
