"""Signals and sounds, in files or in memory, brought to the shape that a network takes."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from minidnn.data.sounds import padded, read_sound
from minidnn.errors import DataError, ShapeError


def fitted_signal(signal: Any, shape: tuple[int, ...], rate: int | None) -> NDArray[np.float32]:
    """One array or source for `read_sound`, at this (length, channels). Sound has a `rate`.

    An array is cut or filled with zeros at its end, as `load` does it.
    """
    length, channels = shape
    if not isinstance(signal, np.ndarray):
        if rate is None:
            raise DataError(
                f"the model takes arrays of {shape}, and no files: it has no sample rate"
            )
        return read_sound(signal, sample_rate=rate, length=length, channels=channels)
    x = signal[:, None] if signal.ndim == 1 else signal
    if rate and x.dtype.kind != "f":
        if x.dtype.name != "int16":
            raise DataError(f"expected sound as floats from -1 to 1 or as int16, got {x.dtype}")
        x = x / np.float32(32768)
    if rate and channels == 1 and x.shape[1:] == (2,):
        x = x.mean(axis=1, keepdims=True)
    if x.shape[1:] != (channels,) or not len(x) or x.dtype.kind not in "buif":
        raise ShapeError(
            f"expected a signal of (steps, {channels}), got {x.dtype} of shape {signal.shape}"
        )
    return padded(x, length)


def is_batch(found: tuple[int, ...], channels: int, rate: int | None) -> bool:
    """Rows are signals of one channel, unless they are too short for that: mono or stereo steps."""
    return len(found) > 2 or (len(found) == 2 and channels == 1 and found[1] > (2 if rate else 1))
