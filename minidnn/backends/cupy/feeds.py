"""Getting a run's inputs into place: from the host, or as rows of an array on the device."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from minidnn.backends.cupy import library
from minidnn.backends.cupy.device import UPLOAD_BYTES, Device
from minidnn.backends.cupy.launches import BLOCK, by_value, ceil_divide, divisor, typed, walk
from minidnn.backends.memory import ALIGNMENT
from minidnn.buffers import Array, Buffer, Shape
from minidnn.errors import BackendError, DataError, OutOfMemoryError

# The rest of the free memory is left for the network and its workspace.
SHARE_FOR_DATA = 0.5


class Staged:
    """A data set that we moved to the device. Runs fed from it answer on the host."""

    def __init__(self, array: Any) -> None:
        self.array = array
        self.shape, self.ndim, self.dtype = array.shape, array.ndim, array.dtype

    def __len__(self) -> int:
        return len(self.array)


def stage(device: Device, samples: Any) -> Any:
    """`samples` on the device in their own type, or as they were if they do not fit."""
    shape, dtype = tuple(samples.shape), np.dtype(samples.dtype).newbyteorder("=")
    sample_bytes = math.prod(shape[1:]) * dtype.itemsize
    if dtype.name not in library.enumerators("arrays.cu", "Element") or 0 in shape:
        return samples
    try:
        with device.in_use():
            if shape[0] * sample_bytes > SHARE_FOR_DATA * device.free_bytes():
                return samples
            array = device.cupy.empty(shape, dtype)
    except OutOfMemoryError:
        return samples
    step = max(UPLOAD_BYTES // sample_bytes, 1)
    for start in range(0, shape[0], step):
        some = np.asarray(samples[start : start + step])
        with device.in_use():
            device.write(array[start : start + step], some)
    return Staged(array)


class Rows(NamedTuple):
    """Rows of a device array, which a kernel copies and converts when a run is fed."""

    array: Any
    numbers: Array
    borrowed: bool  # The array is the caller's, so it is in the order of the caller's stream.

    @staticmethod
    def of(array: Any, rows: slice | Array, borrowed: bool) -> Rows:
        if isinstance(rows, slice):
            return Rows(array, np.arange(*rows.indices(len(array)), dtype=np.int64), borrowed)
        numbers = np.array(rows, np.int64)
        if numbers.size and not 0 <= numbers.min() <= numbers.max() < len(array):
            raise IndexError(f"rows {numbers.min()} to {numbers.max()} of {len(array)} samples")
        return Rows(array, numbers, borrowed)

    @property
    def size(self) -> int:
        return self.numbers.size * math.prod(self.array.shape[1:])


class Inputs:
    """The inputs of a phase in one block, smallest first, so that one upload serves a step."""

    def __init__(self, device: Device, buffers: Mapping[str, Buffer]) -> None:
        self.device = device
        # (name, False) holds an input, and (name, True) the numbers of the rows that fill it.
        slots = {(name, False): (item.size, item.dtype) for name, item in buffers.items()}
        for name, item in buffers.items():
            if item.batched:
                slots[name, True] = item.shape[0], np.dtype(np.int64)
        nbytes = {key: size * dtype.itemsize for key, (size, dtype) in slots.items()}
        self.offsets, total = {}, 0
        for key in sorted(slots, key=nbytes.__getitem__):
            self.offsets[key] = total
            total += ceil_divide(nbytes[key], ALIGNMENT) * ALIGNMENT
        self.block = device.cupy.empty(total, np.uint8)
        views = {key: device.view(self.block, self.offsets[key], *slots[key]) for key in slots}
        self.arrays = {name: views[name, False] for name in buffers}
        self.row_numbers = {name: view for (name, is_rows), view in views.items() if is_rows}

    def borrowed(self, feeds: Mapping[str, Any]) -> list[Any]:
        used = (feeds[name] for name in self.arrays)
        return [feed.array for feed in used if isinstance(feed, Rows) and feed.borrowed]

    def fill(self, feeds: Mapping[str, Any]) -> None:
        pieces = []
        for name in self.arrays:
            feed, is_rows = feeds[name], isinstance(feeds[name], Rows)
            self._check(name, feed)
            pieces.append((self.offsets[name, is_rows], feed.numbers if is_rows else feed))
        self.device.upload(self.block, sorted(pieces, key=lambda piece: piece[0]))
        for name in self.row_numbers:
            if isinstance(feeds[name], Rows):
                self._take(feeds[name].array, self.row_numbers[name], self.arrays[name])

    def _check(self, name: str, feed: Any) -> None:
        """The GPU would take a wrong size or type without a word."""
        target = self.arrays[name]
        if isinstance(feed, Rows):
            fits = name in self.row_numbers and feed.numbers.size == self.row_numbers[name].size
        else:
            fits = feed.dtype == target.dtype
        if not fits or feed.size != target.size:
            raise BackendError(f"the feed {name!r} must be {target.size} values of {target.dtype}")

    def _take(self, array: Any, rows: Any, batch: Any) -> None:
        name, settings = _taking(array.shape[1:], array.strides, array.dtype, batch.dtype)
        arguments = np.int32(batch.size), *settings, array.data, rows, batch
        self.device.kernel(name)((ceil_divide(batch.size, BLOCK),), (BLOCK,), arguments)


@functools.lru_cache(maxsize=64)
def _taking(
    sample: Shape, strides: Shape, source: np.dtype[Any], target: np.dtype[Any]
) -> tuple[str, tuple[Any, ...]]:
    """The kernel, and its arguments that describe the array. Each step asks for the same."""
    types = library.enumerators("arrays.cu", "Element")
    if source.name not in types:
        raise DataError(f"a device array must hold real numbers of a NumPy type, got {source}")
    row_stride, *within = (stride // source.itemsize for stride in strides)
    settings = divisor(math.prod(sample)), walk(sample, within), types[source.name]
    return typed("take", target), (*map(by_value, settings), np.int64(row_stride))
