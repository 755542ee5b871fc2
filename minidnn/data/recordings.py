"""Cutting a long recording into samples."""

from __future__ import annotations

from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from minidnn import arguments
from minidnn.errors import DataError


def windows(
    x: ArrayLike, y: ArrayLike, length: int, step: int, *, groups: ArrayLike | None = None
) -> tuple[NDArray[Any], NDArray[Any]]:
    """Cut a recording into windows that cross no change of label or group.

    x: the readings, of shape (moments, channels) or (moments,).
    y: each moment's label.
    length: the moments in a window.
    step: the moments from one window's start to the next. Each stretch of one label and group
        starts a window, and what is left at its end is dropped.
    groups: each moment's person, session or file.

    Returns the windows, as (N, length, channels) in the dtype of `x`, and their N labels.
    Overlapping windows are nearly copies, so set a test part aside before cutting, by group.
    """
    length = arguments.integer("windows", "length", length)
    step = arguments.integer("windows", "step", step)
    readings, labels = np.asarray(x), np.asarray(y)
    if readings.ndim not in (1, 2) or readings.dtype.kind not in "buif":
        raise DataError(
            "windows: expected x as numbers of shape (moments, channels), "
            f"found {readings.dtype} of shape {readings.shape}"
        )
    changes = _changes("y", labels, len(readings))
    if groups is not None:
        changes |= _changes("groups", np.asarray(groups), len(readings))
    stretches = list(pairwise([0, *np.flatnonzero(changes) + 1, len(readings)]))
    starts = [at for first, end in stretches for at in range(first, end - length + 1, step)]
    if not starts:
        raise DataError(
            f"windows: no window of {length} fits, as the longest stretch of one label and group "
            f"has {max(end - first for first, end in stretches)} moments"
        )
    every = np.lib.stride_tricks.sliding_window_view(readings.reshape(len(labels), -1), length, 0)
    return np.ascontiguousarray(every.transpose(0, 2, 1)[starts]), labels[starts]


def _changes(name: str, values: NDArray[Any], moments: int) -> NDArray[np.bool_]:
    """Whether each moment but the first differs from the one before."""
    if values.shape != (moments,):
        raise DataError(
            f"windows: expected {name} for each of {moments:,} moments, found shape {values.shape}"
        )
    if (missing := np.flatnonzero(values != values)).size:
        raise DataError(f"windows: {name} is NaN at moment {missing[0]}")
    return np.asarray(values[1:] != values[:-1])
