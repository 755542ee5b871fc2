"""Holding out part of a data set, and recognising the data set later."""

from __future__ import annotations

import hashlib
import json
import operator
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from minidnn.data import storage
from minidnn.data.dataset import Dataset
from minidnn.errors import ArgumentError


def hold_out(y: ArrayLike, fraction: float, seed: int) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """Ascending indices of the samples to train on, and of those to hold out.

    Each class gives up `fraction` of its samples, rounded: at least one, but never its last.
    """
    if not 0 < fraction < 1:
        raise ArgumentError(f"the fraction to hold out must lie between 0 and 1, found {fraction}")
    labels = np.asarray(y)
    if labels.ndim != 1:
        raise ArgumentError(f"expected one label a sample, found shape {labels.shape}")
    # SHAKE's output is fixed by a standard; that of NumPy's generators may change with a release.
    noise = hashlib.shake_128(b"%d" % operator.index(seed)).digest(8 * len(labels))
    order = np.lexsort((np.frombuffer(noise, "<u8"), labels))
    _, starts, counts = np.unique(labels[order], return_index=True, return_counts=True)
    held = np.zeros(len(labels), dtype=bool)
    for start, count in zip(starts, counts, strict=True):
        quota = min(max(int(count * fraction + 0.5), 1), count - 1)
        held[order[start : start + quota]] = True
    return np.flatnonzero(~held), np.flatnonzero(held)


class Rows:
    """Some rows of an array. Only those that are indexed are read."""

    def __init__(self, x: Any, indices: ArrayLike) -> None:
        self._x = x
        self._indices = np.asarray(indices, dtype=np.intp)
        self.shape: tuple[int, ...] = (len(self._indices), *x.shape[1:])
        self.ndim = len(self.shape)
        self.dtype: np.dtype[Any] = x.dtype

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, rows: int | slice | NDArray[Any] | list[int]) -> NDArray[Any]:
        return np.asarray(self._x[self._indices[rows]])


def fingerprint(dataset: Dataset) -> str:
    """A SHA-256 of the shape, pixels, labels and class names. The test part is left out."""
    dtype = dataset.x.dtype.newbyteorder("<")
    header = [list(dataset.x.shape), dtype.str, dataset.class_names]
    digest = hashlib.sha256(json.dumps(header).encode())
    digest.update(dataset.y.astype("<i8").tobytes())
    for chunk in storage.chunks(dataset.x):
        digest.update(chunk.astype(dtype, copy=False).tobytes())
    return digest.hexdigest()
